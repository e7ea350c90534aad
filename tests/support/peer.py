"""A command for `--against-command`: unoptimized onnxruntime, with some Python around it.

Its own two arguments are code: `before` may change `model`, and `after` may change `outputs`.
"""

import shlex
import sys


def peer_command_line(before="", after=""):
    return shlex.join([sys.executable, __file__, before, after])


def main(before, after, path, given, results):
    import numpy as np
    import onnxruntime

    inputs = dict(np.load(given))
    names, model = {"np": np, "path": path, "is_whole": "x" in inputs}, path
    if before:  # onnx takes most of a run's time to import.
        import onnx

        names["model"] = onnx.load(path)
        names["wanted"] = [output.name for output in names["model"].graph.output]
        exec(before, names)
        model = names["model"].SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    wanted = [output.name for output in session.get_outputs()]
    names["outputs"] = dict(zip(wanted, session.run(wanted, inputs), strict=True))
    exec(after, names)
    np.savez(results, **names["outputs"])


if __name__ == "__main__":
    sys.path.pop(0)
    main(*sys.argv[1:])
