"""A peer for `--against-command 'python examples/run_qopt.py TARGET'`.

It runs the model in qopt itself, with the arithmetic of a built-in target or a target file. So it
stands in for a back end that is not installed, or not built yet.
"""

import sys

import numpy as np

import qopt

if __name__ == "__main__":
    target, model, inputs, outputs = sys.argv[1:]
    try:
        lowered = qopt.lower(qopt.load(model), target)
        # One run does not repay compiling.
        results = qopt.Interpreter(lowered, engine="numpy").run(dict(np.load(inputs)))
    except qopt.Error as error:
        sys.exit(str(error))
    np.savez(outputs, **results)
