"""A dump's tensors as a C header. Names come from the dump's file names, never from the model."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ...numerics.arrays import Array

_OPENING = """\
/* Golden vectors from qopt. manifest.json names the layers and gives their settings. */
#ifndef QOPT_DUMP_H
#define QOPT_DUMP_H

#include <math.h>
#include <stdint.h>
"""
_TYPES = {"bool": "uint8_t", "float16": "float", "float32": "float", "float64": "double"}
_PER_LINE = 12


def write_header(path: Path, layers: list[dict[str, Any]]) -> None:
    """Write the tensors that lie beside `path`, and note each one's `symbol` in `layers`."""
    tensors = (x for layer in layers for op in layer["ops"] for x in op["tensors"].values())
    with path.open("w", encoding="ascii", newline="\n") as file:
        file.write(_OPENING)
        for tensor in tensors:
            if "symbol" not in tensor:  # Two ops may share it.
                stem = tensor["npy"].removesuffix(".npy")
                tensor["symbol"] = "_".join(["qopt", *re.findall("[A-Za-z0-9]+", stem)])
                file.writelines(_definition(tensor["symbol"], np.load(path.parent / tensor["npy"])))
        file.write("\n#endif\n")


def _definition(symbol: str, values: Array) -> Iterator[str]:
    element = _TYPES.get(values.dtype.name, f"{values.dtype.name}_t")
    yield f"\n#define {symbol}_count {values.size} /* shape {list(values.shape)} */\n"
    flat = values.ravel() if values.size else np.zeros(1, values.dtype)  # C has no empty array.
    yield f"static const {element} {symbol}[{flat.size}] = {{\n"
    for start in range(0, flat.size, _PER_LINE):
        yield f"    {', '.join(map(_literal, flat[start : start + _PER_LINE].tolist()))},\n"
    yield "};\n"


def _literal(value: int | float) -> str:
    if isinstance(value, int):
        suffix = "u" if value >= 2**63 else ""
        return "INT64_MIN" if value == -(2**63) else f"{value:d}{suffix}"
    if math.isfinite(value):
        return re.sub(r"\.?0*p", "p", value.hex())
    return "NAN" if math.isnan(value) else "-INFINITY" if value < 0 else "INFINITY"
