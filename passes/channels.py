"""Moving per-channel scales behind a sum, which is possible where each sum sees only one."""

import numpy as np

from ..dialects import torch
from ..dialects.tensors import rank_of, shape_of
from ..numerics.arrays import Array, along, collapse, with_rank
from ..numerics.quantization import Quantization
from ..numerics.windows import output_major
from .rewriting import Decline

_SUMMED = "a scale or zero point varies along an axis that is summed"


def _varying_only(parameter: Array, rank: int, *axes: int) -> Array:
    """The parameter at full rank, provided that it is constant along all other axes."""
    if parameter.size > 1:
        parameter = with_rank(collapse(parameter), rank)
    if any(size > 1 and axis not in axes for axis, size in enumerate(parameter.shape)):
        raise Decline(_SUMMED)
    return with_rank(parameter, rank)


def channel_vector(parameter: Array, rank: int, axis: int) -> Array:
    """A parameter as a scalar, or as a vector along `axis`."""
    values = _varying_only(parameter, rank, axis).ravel()
    return values.reshape(()) if values.size == 1 else values


def per_output_channel(op: torch.ConvOp) -> tuple[Quantization, Quantization]:
    """Equivalent parameters with one input scale, and the weight's by output channel."""
    x, w, rank = op.x_quant, op.w_quant, rank_of(op.x)
    x_scale = channel_vector(x.real_scale, rank, 1)
    channel_vector(x.zero_point, rank, 1)
    if x.scale.size == 1 and (w.is_per_tensor or op.per_output):
        return x, w
    if x.scale.size == 1 and not op.transposed:
        return x, w.map(lambda parameter: _by_output(parameter, rank))
    first, second = shape_of(op.w)[:2]
    if first is None or second is None:
        raise Decline("the number of channels is known only at run time")
    if op.per_output and op.transposed:
        first, second = second * op.group, first // op.group

    def by_pair(parameter: Array) -> Array:
        """`[out, in / group]`."""
        pairs = _varying_only(parameter, rank, 0, 1)
        pairs = np.broadcast_to(pairs.reshape(pairs.shape[:2]), (first, second))
        return output_major(pairs, op.group, op.transposed and not op.per_output)

    scale = by_pair(w.scale)
    if x.scale.size > 1:
        by_group = np.broadcast_to(x_scale, (op.group * scale.shape[1],)).reshape(op.group, -1)
        scale = scale.astype(np.float64) * np.repeat(by_group, len(scale) // op.group, axis=0)
        x = Quantization(np.ones((), x.scale.dtype), x.zero_point)
    zero_point = by_pair(w.zero_point)
    return x, Quantization(_column(scale, rank), _column(zero_point, rank))


def _by_output(parameter: Array, rank: int) -> Array:
    is_column = parameter.shape[1:] == (1,) * (rank - 1)
    return parameter if is_column else along(channel_vector(parameter, rank, 0), 0, rank)


def _column(pairs: Array, rank: int) -> Array:
    channel_vector(pairs, 2, 0)
    return along(pairs[:, 0], 0, rank)


def product_scales(op: torch.MatMulOp) -> tuple[Array, Array]:
    """The scales of both factors, each laid out to broadcast against the product."""
    x_rank, w_rank = rank_of(op.x), rank_of(op.w)
    x, w = op.x_quant.scale, op.w_quant.scale
    if x.ndim:
        x = _varying_only(x, x_rank, *range(x_rank - 1))
        x = x.reshape(()) if x.size == 1 else x[..., 0] if w_rank == 1 else x
    if w.ndim:
        summed = max(w_rank - 2, 0)
        checked = _varying_only(w, w_rank, *(axis for axis in range(w_rank) if axis != summed))
        w = np.squeeze(checked, summed) if x_rank == 1 or w_rank <= 2 else checked
    return x, w


def check_constant_in_windows(quant: Quantization, rank: int) -> Quantization:
    """The parameters of a pool's input, which may vary only by batch and channel."""
    return quant.map(lambda parameter: collapse(_varying_only(parameter, rank, 0, 1)))
