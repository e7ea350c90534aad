"""Activations, alone and fused to a product."""

from collections.abc import Callable, Iterator

from ....errors import Error
from ...building.value import Value
from .builder import Expander, Results, check_rank, expansion, in_float32

# The attributes of each function, in the order in which a fused op lists them.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "Affine", "ScaledTanh"), ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}

Activation = Callable[[Value], Value]


def named_activation(name: str, **sources: Iterator[float]) -> Activation:
    """A function that takes the parameters that it has from `sources`, as far as they last."""
    op_type = next((known for known in _PARAMETERS if known.lower() == name.lower()), None)
    if op_type is None:
        raise Error(f"activation '{name}' is not supported")
    taken = {key: next(sources[key], None) for key in _PARAMETERS[op_type] if key in sources}
    given = {key: value for key, value in taken.items() if value is not None}
    if op_type not in ("Affine", "ScaledTanh"):
        return lambda x: x.builder.op(op_type, x, **given)
    if len(given) != 2:
        raise Error(f"activation '{name}' needs an alpha and a beta")
    if op_type == "Affine":
        return lambda x: x * given["alpha"] + given["beta"]
    return lambda x: x.builder.op("Tanh", x * given["beta"]) * given["alpha"]


@expansion
@in_float32
def bias_gelu(b: Expander) -> Results:
    """`Gelu(x + bias)`."""
    x, bias = b.operands(2)
    check_rank(1, bias=bias)
    return [b.op("Gelu", x + bias)]


@expansion
@in_float32
def fast_gelu(b: Expander) -> Results:
    """`Gelu(x + bias)`, approximated with tanh."""
    x, bias = b.operands(1, 1)
    check_rank(1, bias=bias)
    return [b.op("Gelu", x.plus(bias), approximate="tanh")]


@expansion
def gelu(b: Expander) -> Results:
    """ONNX's Gelu."""
    return [b.op("Gelu", *b.operands(1))]


@expansion
@in_float32
def quick_gelu(b: Expander) -> Results:
    """`x * Sigmoid(alpha * x)`."""
    (x,) = b.operands(1)
    return [x * b.op("Sigmoid", x * b.attribute("alpha", 1.702))]


@expansion
def fused_matmul(b: Expander) -> Results:
    """A MatMul of transposed operands, times `alpha`."""
    left, right = b.operands(2)
    left, right = _transposed(b, left, "A"), _transposed(b, right, "B")
    if (alpha := b.attribute("alpha", 1.0)) == 1:
        return [left @ right]
    return [(left.widened() @ right.widened() * alpha).cast(left.dtype)]


def _transposed(b: Expander, x: Value, side: str) -> Value:
    order = list(range(x.rank))
    if b.attribute(f"transBatch{side}", 0):
        if x.rank < 3:
            raise Error(f"'transBatch{side}' needs an operand of rank 3 or more")
        order = [*order[1:-1], 0, order[-1]]
    if b.attribute(f"trans{side}", 0):
        order[-2:] = reversed(order[-2:])
    return x if order == sorted(order) else x.transpose(*order)


@expansion
@in_float32
def fused_gemm(b: Expander) -> Results:
    """A Gemm and its activation."""
    name = b.attribute("activation", "")
    sources = {
        key: iter([b.attribute(f"activation_{key}", 0.0)])
        for key in ("alpha", "beta", "gamma")
        if f"activation_{key}" in b.unread
    }
    y = b.op("Gemm", *b.operands(2, 1), **b.rest())
    return [named_activation(name, **sources)(y) if name else y]


@expansion
@in_float32
def fused_conv(b: Expander) -> Results:
    """A Conv, plus `Z`, and its activation."""
    x, w, bias, z = b.operands(2, 2)
    name, parameters = b.attribute("activation", ""), b.items("activation_params", float)
    y = b.op("Conv", x, w, bias, **b.rest()).plus(z)
    count = 2 if name == "Clip" else len(_PARAMETERS.get(name, ()))
    if len(parameters) != count:
        raise Error(f"activation '{name}' takes {count} parameters, not {len(parameters)}")
    if name == "Clip":
        return [b.op("Clip", y, *map(y.like, parameters))]
    source = iter(parameters)
    return [named_activation(name, alpha=source, beta=source, gamma=source)(y) if name else y]
