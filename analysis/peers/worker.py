"""The process that runs a peer. It is a script, and imports nothing of qopt's.

Each line on stdin is a request in JSON, which names a folder with the `FILES`. Each answer is a
message, empty on success, and a result: after a failure, whether a tool of the peer crashed.
`run_NAME.py` holds what is particular to the peer.
"""

import json
import os
import runpy
import sys
import zipfile
from collections.abc import Callable, Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np

FILES = ("model.onnx", "inputs.npz", "outputs.npz")
Arrays = Mapping[str, Any]


def save_arrays(path: Path, arrays: Arrays) -> None:
    """`np.savez` would take an array called `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.save(stream, array, allow_pickle=False)


def _serve(name: str) -> None:
    # Whatever the peer prints must not pass for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    peer = runpy.run_path(str(Path(__file__).with_name(f"run_{name}.py")))
    prepared: dict[int, Callable[[Arrays], Arrays]] = {}

    def answer(request: dict[str, Any]) -> object:
        model, inputs, outputs = (Path(request["folder"], file) for file in FILES)
        model = model.with_name(request.get("model", model.name))
        if request["action"] != "run":
            return peer[request["action"]](model, request)
        number = request["number"]
        for old in prepared.keys() - {number, *request["kept"]}:
            del prepared[old]
        if number not in prepared:
            prepared[number] = peer["prepare"](model, request)
        with np.load(inputs) as arrays:
            save_arrays(outputs, prepared[number](dict(arrays)))
        return None

    for line in sys.stdin.buffer:
        try:
            request = json.loads(line)
            # For a model that was changed in memory, external data is looked for there.
            with chdir(request["folder"]):
                reply = ["", answer(request)]
        except Exception as error:
            reply = [
                " ".join(str(error).split()) or type(error).__name__,
                isinstance(error, ChildProcessError),
            ]
        print(json.dumps(reply), file=answers)


if __name__ == "__main__":
    _serve(sys.argv[1])
