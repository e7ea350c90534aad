"""A mixture of experts whose weights are quantized."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ....errors import Error
from ...building.value import Value
from .builder import Expander, Results, check_rank, check_shape, expansion

_ROW_BLOCK = 16
"""A scale for a whole row is repeated for blocks of this many codes."""


def _gates(b: Expander, logits: Value, weights: Value | None, experts: int) -> Value:
    """For each token, every expert's share. It is 0 for all but the `k` best."""
    k, normalizes = b.attribute("k", 1), b.flag("normalize_routing_weights")
    if not 1 <= k <= experts:
        raise Error(f"'k' must lie between 1 and {experts}")
    # Of equal experts onnxruntime takes the last, and TopK the first.
    backwards = np.arange(experts, dtype=np.int64)[::-1].copy()
    best, places = b.ops("TopK", 2, b.op("Gather", logits, backwards, axis=1), b.vector(k))
    chosen = experts - 1 - places
    if weights is None:
        shares = b.op("Softmax", best)
    else:
        shares = b.op("GatherElements", weights.widened(), chosen, axis=1)
        if normalizes:
            total = b.op("ReduceSum", shares, b.vector(1))
            shares = shares.like(0).where(total.equals(0), shares / total)
    return b.op("ScatterElements", logits.like(0).expand_as(logits), chosen, shares, axis=1)


def _layer(b: Expander, settings: dict[str, int], *operands: Any) -> Callable[[int, Value], Value]:
    """Applies one expert's matrix and bias."""
    codes, scales, bias, zero_points = operands
    if scales is None or any(x is not None and x.constant is None for x in operands):
        raise Error("the experts' weights, scales and biases must be constants")
    check_rank(3, weights=codes)
    (experts, rows, size), bits = codes.shape, settings["bits"]
    length, block_size = size * 8 // bits, settings["block_size"] or _ROW_BLOCK
    if length % block_size:
        raise Error(f"rows of {length} codes do not divide into blocks of {block_size}")
    blocks = length // block_size
    check_shape("bias", bias, experts, rows)
    if settings["block_size"]:
        check_shape("scales", scales, experts, rows, blocks)
        check_shape("zero_points", zero_points, experts, rows, -(-blocks * bits // 8))
    elif zero_points is None:
        check_shape("scales", scales, experts, rows)
    else:
        raise Error("zero points are supported only with a block_size")

    def apply(expert: int, x: Value) -> Value:
        own_scales = scales.constant[expert].astype(x.dtype).reshape(rows, -1)
        return b.op(
            "MatMulNBits",
            x,
            codes.constant[expert].reshape(rows, blocks, -1),
            np.broadcast_to(own_scales, (rows, blocks)).copy(),
            zero_points and zero_points.pick(expert),
            None,
            bias and bias.constant[expert].astype(x.dtype),
            **settings | {"K": length, "N": rows, "block_size": block_size},
        )

    return apply


def _swiglu(b: Expander, width: int) -> Callable[[Value], Value]:
    """The gate's and the linear part's `width` elements alternate."""
    if (b.attribute("activation_type", "relu"), b.attribute("swiglu_fusion", 0)) != ("swiglu", 1):
        raise Error("only the activation 'swiglu' with a swiglu_fusion of 1 is supported")
    alpha, beta = b.attribute("activation_alpha", 1.0), b.attribute("activation_beta", 0.0)
    limit = b.attribute("swiglu_limit", math.inf)

    def apply(x: Value) -> Value:
        gate, linear = (
            b.op("Gather", x, np.arange(first, width, 2, dtype=np.int64), axis=1)
            for first in (0, 1)
        )
        if limit < math.inf:
            gate = b.op("Min", gate, x.like(limit))
            linear = b.op("Clip", linear, x.like(-limit), x.like(limit))
        return gate * b.op("Sigmoid", gate * alpha) * (linear + beta)

    return apply


def _product_settings(b: Expander) -> dict[str, int]:
    bits, block_size = b.attribute("expert_weight_bits", 4), b.attribute("block_size", 0)
    if bits not in (2, 4, 8):
        raise Error(f"'expert_weight_bits' = {bits} is not supported")
    b.only_default(quant_type="int", use_sparse_mixer=0, swiglu_limit_after_activation=0)
    b.only_default(**{f"fc{layer}_expert_weight_bits": bits for layer in (1, 2, 3)})
    if b.attribute("weights_prepacked", -1) not in (-1, 0):
        raise Error("prepacked weights are not supported")
    # The schema lets blocks of 8 bits have int8 activations at every level.
    level = b.attribute("accuracy_level", 0)
    rounds_input = block_size and (level == 4 or bits == 8)
    return {"bits": bits, "block_size": block_size, "accuracy_level": 4 if rounds_input else 0}


@expansion
def quantized_experts(b: Expander) -> Results:
    """For each expert, two MatMulNBits around a SwiGLU. The `k` best results are mixed."""
    b.require(5)
    given = b.operands(3, 12)
    x, logits, weights, settings = given[0], given[1], given[14], _product_settings(b)
    if any(given[index] is not None for index in (8, 9, 10, 13)):
        raise Error("a third matrix is not supported")
    first, second = (
        _layer(b, settings, *given[start : start + 3], given[zero])
        for start, zero in ((2, 11), (5, 12))
    )
    experts, width, _ = given[2].shape
    check_shape("fc2_experts_weights", given[5], experts, x.shape[-1], None)
    check_shape("router_probs", logits, None, experts)
    check_shape("router_weights", weights, None, experts)
    gates, swiglu = _gates(b, logits.widened(), weights, experts), _swiglu(b, width)
    tokens = x.widened().reshape(-1, x.size(-1))
    total: Value | None = None
    for expert in range(experts):
        gate = gates.cut(1, expert, expert + 1)
        share = gate * second(expert, swiglu(first(expert, tokens)))
        total = share.where(gate > 0, 0).plus(total)
    assert total
    return [b.op("Reshape", total, b.op("Shape", x)).cast(x.dtype)]
