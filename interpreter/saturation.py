"""Pair saturation: what x86 kernels without VNNI lose by adding neighbouring products in int16."""

import numpy as np

from ..numerics.accumulators import PAIR_RANGE, paired, saturating_pairs
from ..numerics.arrays import Array
from ..numerics.windows import Window
from . import sliding

_PRODUCTS_AT_ONCE = 2**21


def _unsigned(codes: Array) -> Array:
    """Signed activations are shifted to uint8 first."""
    return codes.astype(np.int16) + (128 if codes.dtype == np.int8 else 0)


def _matrix_loss(x: Array, w: Array) -> Array:
    """Only the few pairs whose weights are large enough can saturate, so only they are computed."""
    columns, pairs = np.nonzero(saturating_pairs(w).T)
    loss = np.zeros((w.shape[1], len(x)), np.int32)
    if not len(pairs):
        return loss.T
    x_even, x_odd = paired(x.T)
    w_even, w_odd = (half[pairs, columns, None].astype(np.int32) for half in paired(w))
    affected, starts = np.unique(columns, return_index=True)
    step = max(_PRODUCTS_AT_ONCE // len(pairs), 1)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        sums = x_even[pairs, rows] * w_even + x_odd[pairs, rows] * w_odd
        loss[affected, rows] = np.add.reduceat(np.clip(sums, *PAIR_RANGE) - sums, starts)
    return loss.T


def _batched_loss(x: Array, w: Array) -> Array:
    batch = np.broadcast_shapes(x.shape[:-2], w.shape[:-2])
    x, w = np.broadcast_to(x, batch + x.shape[-2:]), np.broadcast_to(w, batch + w.shape[-2:])
    loss = np.zeros((*batch, x.shape[-2], w.shape[-1]), np.int32)
    for index in np.ndindex(batch):
        loss[index] = _matrix_loss(x[index], w[index])
    return loss


def matmul_loss(x: Array, w: Array) -> Array:
    """What to add to the exact product, with any shape of the same size."""
    return _batched_loss(np.atleast_2d(_unsigned(x)), w[:, None] if w.ndim == 1 else w)


def conv_loss(x: Array, w: Array, x_zero_point: Array | None, group: int, window: Window) -> Array:
    """What to add to the exact convolution. Padding takes part, with the zero point's code."""
    weight = sliding.forward_weight(w, group, window)
    fill = _unsigned(np.zeros((), x.dtype) if x_zero_point is None else x_zero_point.ravel())
    canvas, axes = sliding.forward_canvas(_unsigned(x), w.shape[2:], window, fill)
    matrix = sliding.filter_matrix(weight, group)
    return sliding.multiply_patches(canvas, axes, group, lambda rows: _batched_loss(rows, matrix))
