"""`linalg`. A named op carries its body in the generic form, so only its maps are listed here."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir.affine import AffineDimExpr, AffineExpr

from ....dialects.tensors import dtype_of
from ....errors import Error
from ....numerics.arrays import is_narrow_float
from .builder import MlirBuilder, Value, sizes_of
from .foreign import Foreign, reads
from .generic import read_loops
from .loops import Access, counters, loops_in, reduced

_PRODUCTS = {
    "dot": "k,k,",
    "matvec": "mk,k,m",
    "vecmat": "k,kn,n",
    "matmul": "mk,kn,mn",
    "matmul_transpose_a": "km,kn,mn",
    "matmul_transpose_b": "mk,nk,mn",
    "quantized_matmul": "mk,kn,,,mn",
    "mmt4d": "mkxz,nkyz,mnxy",
    "batch_mmt4d": "bmkxz,bnkyz,bmnxy",
    "batch_matvec": "bmk,bk,bm",
    "batch_vecmat": "bk,bkn,bn",
    "batch_matmul": "bmk,bkn,bmn",
    "batch_matmul_transpose_a": "bkm,bkn,bmn",
    "batch_matmul_transpose_b": "bmk,bnk,bmn",
    "batch_reduce_matmul": "bmk,bkn,mn",
    "quantized_batch_matmul": "bmk,bkn,,,bmn",
}
_ELEMENTWISE = re.compile(
    "fill|copy|map|elementwise|add|sub|mul|div|div_unsigned|max|min|powf|select|abs|ceil|erf|exp|"
    "floor|log|negf|reciprocal|round|rsqrt|sqrt|square|tanh"
)
_WINDOWED = re.compile(
    r"(?:(depthwise_)?conv_([123])d(?:_(n[a-z]+)_([a-z]+))?(_q)?"
    r"|pooling_(n[a-z]+)_(?:sum|max|min)(?:_unsigned)?)"
)
_SPATIAL = "dhw"


def is_structured(name: str) -> bool:
    name = name.removeprefix("linalg.")
    others = ("generic", "contract", "transpose", "broadcast", "reduce")
    return name in (*_PRODUCTS, *others) or any(
        x.fullmatch(name) for x in (_ELEMENTWISE, _WINDOWED)
    )


def read_structured(b: MlirBuilder, op: Foreign) -> list[Any]:
    if not op.op.results:
        raise Error("only the form on tensors is supported")
    # The body says what these do, and the maps say which loops reduce.
    op.understood.update(("cast", "kind", "iterator_types"))
    if maps := op.get("indexing_maps", None):
        return read_loops(b, op, maps[0].num_dims, [tuple(map.results) for map in maps])
    accesses = _accesses(op.name.removeprefix("linalg."), op)
    return read_loops(b, op, len(loops_in(sum(accesses, ()))), accesses)


def _accesses(name: str, op: Foreign) -> list[Access]:
    ranks = [len(sizes_of(x)) for x in op.operands]
    every = counters(*range(max(ranks)))
    if _ELEMENTWISE.fullmatch(name):
        return [every if rank else () for rank in ranks]
    if name in _PRODUCTS:
        return _by_letters(_PRODUCTS[name].split(","))
    if name == "transpose":
        return [counters(*np.argsort(op.get("permutation")).tolist()), every]
    if name in ("broadcast", "reduce"):
        dropped = op.get("dimensions")
        fewer = tuple(index for loop, index in enumerate(every) if loop not in dropped)
        count = len(op.op.results)
        return [fewer, every] if name == "broadcast" else [every] * count + [fewer] * count
    if not (match := _WINDOWED.fullmatch(name)):
        raise Error("attribute 'indexing_maps' is missing")
    is_depthwise, rank, image, kernel, has_zero_points, pooled = match.groups()
    if pooled:
        image = result = pooled
        kernel = "".join(letter for letter in image if letter in _SPATIAL)
    elif not image:
        image = kernel = result = _SPATIAL[-int(rank) :]
    else:
        multiplier = "m" if "m" in kernel else ""
        result = image + multiplier if is_depthwise else image.replace("c", "f")
    steps = [np.ravel(op.get(key, 1)).tolist() for key in ("strides", "dilations")]
    x, w, y = window_accesses(image, kernel, result, *steps)
    return [x, w, *[()] * (2 * bool(has_zero_points)), y]


def _by_letters(operands: Sequence[str]) -> list[Access]:
    letters = list(dict.fromkeys("".join(operands)))
    return [counters(*map(letters.index, operand)) for operand in operands]


def window_accesses(
    image: str, kernel: str, result: str, strides: Sequence[int], dilations: Sequence[int]
) -> list[Access]:
    """Each operand has a letter for each axis. The loops are the result's axes, then the others."""
    spatial = [letter for letter in image if letter in _SPATIAL]
    taps = "".join(letter.upper() if letter in spatial else letter for letter in kernel)
    y, w, x = _by_letters([result, taps, image])
    strides, dilations = (np.broadcast_to(v, len(spatial)).tolist() for v in (strides, dilations))

    def index(letter: str, counter: AffineExpr) -> AffineExpr:
        if letter not in spatial:
            return counter
        axis, tap = spatial.index(letter), w[taps.index(letter.upper())]
        assert isinstance(tap, AffineDimExpr)
        return counter * strides[axis] + tap * dilations[axis]

    return [tuple(map(index, image, x)), w, y]


@reads("linalg", "softmax")
def _softmax(b: MlirBuilder, op: Foreign) -> Value:
    x, axis = op.operands[0], op.get("dimension")
    if not is_narrow_float(dtype_of(x)):
        return b("Softmax", x, axis=axis)
    powers = b("Exp", b("Sub", x, reduced(b, "ReduceMax", x, axis)))
    return b("Div", powers, reduced(b, "ReduceSum", powers, axis))
