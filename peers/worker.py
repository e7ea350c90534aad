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
PLAIN_FILE = "outputs.bin"
Arrays = Mapping[str, Any]
Layout = list[tuple[str, str, tuple[int, ...]]]
"""The name, type and shape of each array in the `PLAIN_FILE`, which answers a run that wrote it."""


def save_arrays(path: Path, arrays: Arrays) -> None:
    """`np.savez` would take an array called `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.save(stream, array, allow_pickle=False)


def _save_plain(path: Path, arrays: Arrays) -> Layout:
    """One after the other, with no header or checksum."""
    with path.open("wb") as stream:
        for array in arrays.values():
            stream.write(np.ascontiguousarray(array).reshape(-1).data)
    return [(name, array.dtype.str, array.shape) for name, array in arrays.items()]


def load_plain(path: Path, layout: Layout) -> dict[str, Any]:
    arrays = {name: np.empty(shape, dtype) for name, dtype, shape in layout}
    with path.open("rb") as stream:
        for array in arrays.values():
            if stream.readinto(array.reshape(-1).data) != array.nbytes:
                raise EOFError("the peer's results are cut short")
    return arrays


def _is_plain(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype.kind in "biuf"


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
            results = prepared[number](dict(arrays))
        if name != "outside" and results and all(map(_is_plain, results.values())):
            return _save_plain(outputs.with_name(PLAIN_FILE), results)
        return save_arrays(outputs, results)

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
