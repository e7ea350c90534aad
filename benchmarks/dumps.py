"""Judge torch-mlir's linalg of ResNet-18, as it is and with one layer that rounds down."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import models
import onnx

import qopt
from support.torch_mlir import TO_LINALG, imported, lowered, with_one_floor


def main() -> int:
    found = []
    with TemporaryDirectory() as folder:
        model, dump = Path(folder, "model.onnx"), Path(folder, "linalg.mlir")
        text = lowered(imported(onnx.load(models.model("resnet18", "qdq")), model), TO_LINALG)[0]
        for name, version in (("as lowered", text), ("with a floor", with_one_floor(text, 9))):
            dump.write_text(version)
            start = time.perf_counter()
            report = qopt.check(qopt.load(model), against=dump, quiet=True).to_json()
            found.append([x["name"] for x in report["layers"] if x["verdict"] == "wrong"])
            print(f"{name:14}{time.perf_counter() - start:6.1f} s  {report['verdict']} {found[-1]}")
    return int(found != [[], ["layer1.1.add"]])


if __name__ == "__main__":
    sys.exit(main())
