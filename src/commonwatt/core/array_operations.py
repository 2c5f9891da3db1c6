"""Replacements for NumPy operations whose overhead dominates on short arrays."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints

_ROWS_PER_BLOCK = 48


def replace_nan_with_zero(values: Floats) -> Floats:
    """Replace NaN with zero."""
    values = np.array(values)
    np.copyto(values, 0, where=np.isnan(values))
    return values


def take_steps(values: np.ndarray, indices: Ints) -> np.ndarray:
    """Return `values[..., indices]`."""
    length = values.shape[-1]
    if values.size > 2 * length and indices.size > 16 and -length <= indices.min() <= indices.max() < length:
        return values.take(indices, axis=-1, mode="wrap")  # Twice as quick as checking the bounds in each row.
    return values.take(indices, axis=-1)


def find_runs(mask: Bools) -> tuple[Ints, Ints]:
    """Return the first index of each run of true values, and the index after its last."""
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    (edges,) = (padded[1:] != padded[:-1]).nonzero()
    return edges[::2], edges[1::2]


def convolve_rows(rows: Floats, kernel: tuple[float, ...], first_row: int = 0) -> Floats:
    """For each of `rows` [..., row, column] from `first_row` on, sum `kernel[lag]` times the row `lag` before it.

    `rows` must be finite.
    """
    weights, max_lag = _build_band_matrix(kernel, rows.dtype), len(kernel) - 1
    sums = np.empty_like(rows[..., first_row:, :], order="C")
    for start in range(first_row, rows.shape[-2], _ROWS_PER_BLOCK):
        block, lag_count = sums[..., start - first_row :, :][..., :_ROWS_PER_BLOCK, :], min(start, max_lag)
        count = block.shape[-2]
        block_weights = weights[:count, max_lag - lag_count : max_lag + count]
        np.matmul(block_weights, rows[..., start - lag_count : start + count, :], out=block)
    return sums


@lru_cache
def _build_band_matrix(kernel: tuple[float, ...], dtype: np.dtype) -> Floats:
    """Return weights as [row of block, source row]. Source rows start `len(kernel) - 1` before the block."""
    lags = np.arange(_ROWS_PER_BLOCK)[:, None] - np.arange(1 - len(kernel), _ROWS_PER_BLOCK)
    return np.pad(kernel, 1).take(lags + 1, mode="clip").astype(dtype)


def stack_at_offsets(arrays: Iterable[Floats], offsets: Sequence[int], length: int) -> Floats:
    """Return float32 rows of `length` in which each of `arrays` starts at its offset, with NaN elsewhere."""
    stacked = np.full((len(offsets), length), np.nan, np.float32)
    for row, offset, values in zip(stacked, offsets, arrays, strict=True):
        values = values[max(-offset, 0) : max(length - offset, 0)]
        row[max(offset, 0) : max(offset, 0) + len(values)] = values
    return stacked
