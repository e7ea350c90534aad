"""Rounding a matrix's rows in blocks, each with a scale and a zero point.

Given the second moments of a product's inputs, each rounding error is made up for by the weights
that are not rounded yet, as in GPTQ (Frantar et al., 2022).
"""

from dataclasses import dataclass

import numpy as np

from ...numerics.arrays import Array, DType

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)
_DAMPING = 0.01
_BAND_ELEMENTS = 2**21
_BATCH = 64


@dataclass
class Moments:
    """`x.T @ x`, summed over `count` input vectors."""

    total: Array
    count: int = 0

    def add(self, vectors: Array) -> None:
        vectors = vectors[np.isfinite(vectors).all(1)].astype(np.float32)
        self.total += vectors.T @ vectors
        self.count += len(vectors)


@dataclass(frozen=True)
class Blocks:
    """Codes by row, block and place; scales and zero points by row and block."""

    codes: Array
    scales: Array
    zero_points: Array


@dataclass(frozen=True)
class _Feedback:
    energies: Array
    order: Array
    """Columns with the largest inputs go first, while most others can still make up for them."""
    shares: Array
    """`shares[i, j]` of the error in the j-th column of the order goes to the later i-th."""


def round_blocks(rows: Array, bits: int, size: int, moments: Moments | None = None) -> Blocks:
    feedback, top = moments and _feedback(moments), 2**bits - 1
    height = max(_BAND_ELEMENTS // rows.shape[1], 1)
    bands = [
        _round_band(rows[start : start + height], top, size, feedback)
        for start in range(0, len(rows), height)
    ]
    return Blocks(*map(np.concatenate, zip(*bands, strict=True)))


def _feedback(moments: Moments) -> _Feedback | None:
    energies = np.diag(moments.total).astype(np.float64)
    if not np.isfinite(moments.total).all() or not energies.any():
        return None
    # Few vectors show correlations that are not there, so they are trusted less.
    doubt = _DAMPING + min(len(energies) / moments.count, 8) / 8
    damping = doubt * energies + _DAMPING * np.median(energies[energies > 0])
    rising = np.argsort(energies, kind="stable")
    damped = moments.total[np.ix_(rising, rising)] + np.diag(damping[rising])
    factor = np.linalg.cholesky(damped)
    shares = (factor / np.diag(factor))[::-1, ::-1].T
    weights = (energies + damping) / (energies + damping).max()
    return _Feedback(weights.astype(np.float32), rising[::-1], shares.astype(np.float32, order="C"))


def _in_blocks(values: Array, size: int) -> Array:
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % size)))
    return padded.reshape(len(values), -1, size)


def _steps(real: Array, scale: Array, zero_point: Array, top: int) -> Array:
    """The nearest codes, less the zero point."""
    return np.clip(np.rint(real / scale), -zero_point, top - zero_point)


def _round_band(
    rows: Array, top: int, size: int, feedback: _Feedback | None
) -> tuple[Array, Array, Array]:
    real = rows.astype(np.float32, order="C")
    blocks = _in_blocks(real, size)
    energies = feedback.energies if feedback else np.ones(real.shape[1], np.float32)
    scales, zero_points = _grids(blocks, top, rows.dtype, _in_blocks(energies[None], size))
    if feedback:
        steps = _compensated_steps(real, scales[..., 0], zero_points[..., 0], top, size, feedback)
        steps = _in_blocks(steps, size)
    else:
        steps = _steps(blocks, scales, zero_points, top)
    codes = (steps + zero_points).astype(np.uint8)
    return codes, scales[..., 0].astype(rows.dtype), zero_points[..., 0].astype(np.uint8)


def _grids(blocks: Array, top: int, dtype: DType, energies: Array) -> tuple[Array, Array]:
    """For each block, of some grids that clip more and more, the one with the least error."""
    low, high = (
        f(blocks, 2, keepdims=True, initial=0).astype(np.float64) for f in (np.min, np.max)
    )
    scales, zero_points = np.ones(low.shape, np.float32), np.zeros(low.shape, np.float32)
    errors = np.full(low.shape, np.inf)
    for shrink in _SHRINKS if top < 255 else _SHRINKS[:1]:
        # The next scale that can be stored is never 0, and does not clip where those are coarse.
        stored = ((high - low) * shrink / top).astype(dtype)
        scale = np.nextafter(stored, np.array(np.inf, dtype)).astype(np.float32)
        zero_point = np.clip(np.rint(-low * shrink / scale), 0, top).astype(np.float32)
        misses = _steps(blocks, scale, zero_point, top) - blocks / scale
        error = np.einsum("rbi,rbi,bi->rb", misses, misses, energies[0])[..., None]
        error = error * np.square(scale, dtype=np.float64)
        better = error < errors
        for best, new in ((scales, scale), (zero_points, zero_point), (errors, error)):
            np.copyto(best, new, where=better)
    return scales, zero_points


def _compensated_steps(
    rows: Array, scales: Array, zero_points: Array, top: int, size: int, feedback: _Feedback
) -> Array:
    columns, shares = rows.T[feedback.order], feedback.shares
    scales, zero_points = scales.T.copy(), zero_points.T.copy()
    errors, steps = np.empty_like(columns), np.empty_like(columns)
    for start in range(0, len(columns), _BATCH):
        # The errors of all earlier batches arrive in one matrix product.
        batch = slice(start, start + _BATCH)
        for i, wanted in enumerate(columns[batch] + shares[batch, :start] @ errors[:start], start):
            column = feedback.order[i]
            scale, zero_point = scales[column // size], zero_points[column // size]
            wanted = wanted + shares[i, start:i] @ errors[start:i]
            steps[column] = _steps(wanted, scale, zero_point, top)
            errors[i] = columns[i] - steps[column] * scale
    return steps.T
