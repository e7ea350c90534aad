"""A command for `--against-command`: unoptimized onnxruntime, with some Python around it.

Its own two arguments are code: `before` may change `model`, and `after` `outputs`.
"""

import shlex
import sys


def peer_command_line(before="", after=""):
    return shlex.join([sys.executable, __file__, before, after])


def main(before, after, path, given, results):
    import numpy as np
    import onnx
    import onnxruntime

    names = {"np": np, "model": onnx.load(path), "path": path}
    names["ops"] = [node.op_type for node in names["model"].graph.node]
    names["wanted"] = [output.name for output in names["model"].graph.output]
    exec(before, names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(names["model"].SerializeToString(), options)
    values = session.run(names["wanted"], dict(np.load(given)))
    names["outputs"] = dict(zip(names["wanted"], values, strict=True))
    exec(after, names)
    np.savez(results, **names["outputs"])


if __name__ == "__main__":
    sys.path.pop(0)
    main(*sys.argv[1:])
