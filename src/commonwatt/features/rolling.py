"""Causal rolling statistics: each value depends only on its own step and a bounded window before it."""

from functools import lru_cache

import numpy as np

from commonwatt.core.array_operations import replace_nan_with_zero
from commonwatt.core.arrays import Bools, Floats

_MAX_MATRIX_STEPS = 100
"""Up to this many steps, a matrix product is several times quicker than a cumulative sum."""


class RollingStatistics:
    """Statistics along the last axis of arrays that cover the grid indices `steps`.

    Here that is the whole grid. The subclasses in `rolling_state` resume the statistics at a later step.
    """

    steps = slice(0, None)

    def compute_sum(self, values: Floats, window_steps: int) -> Floats:
        """Compute the rolling sum. `values` must not contain NaN."""
        if window_steps == 1:
            return values.astype(np.float32)
        if (step_count := values.shape[-1]) <= _MAX_MATRIX_STEPS:
            sums = values.astype(np.float32, copy=False) @ _build_window_matrix(
                step_count, min(window_steps, step_count)
            )
        else:
            sums = np.add.accumulate(values, axis=-1, dtype=np.float64)
            sums[..., window_steps:] -= sums[..., :-window_steps].copy()
            sums = sums.astype(np.float32)
        self._add_earlier_sums(sums, values, window_steps)
        return sums

    def _add_earlier_sums(self, sums: Floats, values: Floats, window_steps: int) -> None:
        """Add to `sums`, in place, the part of each window that precedes `steps`."""

    def _get_earlier_values(self, values: Floats, count: int, mask: Bools | None = None) -> Floats:
        """Return the last `count` values before `steps`, of those at which `mask` is true."""
        return np.zeros((*values.shape[:-1], count), values.dtype)

    def prepend_history(self, values: Floats, step_count: int) -> Floats:
        """Return `values` with the `step_count` values before `steps`, or as many of them as the grid has."""
        earlier = self._get_earlier_values(values, step_count)[..., max(step_count - self.steps.start, 0) :]
        return np.concatenate([earlier, values], axis=-1) if earlier.size else values

    def shift_values(self, values: Floats, lag_steps: int) -> Floats:
        """Delay `values` by `lag_steps`. Values before the grid are zero."""
        earlier = self._get_earlier_values(values, lag_steps)
        return np.concatenate([earlier, values], axis=-1)[..., : values.shape[-1]]

    def compute_difference(self, values: Floats) -> Floats:
        return values - self.shift_values(values, 1)

    def compute_mean(self, values: Floats, window_steps: int, default: float | Floats = 0.0) -> Floats:
        """Compute the rolling mean, ignoring NaN. A window with no value gives `default`."""
        count = self.compute_sum((~np.isnan(values)).astype(np.float32), window_steps)
        total = self.compute_sum(replace_nan_with_zero(values), window_steps)
        return np.where(count > 0, total / np.maximum(count, 1), default)

    def compute_slope(self, values: Floats, regressor: Floats, window_steps: int, penalty: float | Floats) -> Floats:
        """Compute the rolling ridge regression slope of `values` on `regressor`. NaN values are ignored."""
        cross_products, squares = _multiply_present(values, regressor)
        return self.compute_sum(cross_products, window_steps) / (self.compute_sum(squares, window_steps) + penalty)

    def compute_correlation(self, x: Floats, y: Floats, window_steps: int) -> Floats:
        """Compute the rolling uncentered correlation, shrunk to zero where `x` or `y` is far below unit magnitude.

        Neither may contain NaN.
        """
        x_squares, y_squares = self.compute_sum(x**2, window_steps) + 0.1, self.compute_sum(y**2, window_steps) + 0.1
        return self.compute_sum(x * y, window_steps) / np.sqrt(x_squares * y_squares)

    def compute_masked_slope(
        self, mask: Bools, values: Floats, regressor: Floats, window_steps: int, penalty: float, hold_steps: int
    ) -> Floats:
        """Apply `compute_slope` to the steps where `mask` is true. The last slope is held for `hold_steps`."""
        padded_mask = np.concatenate([np.ones((*mask.shape[:-1], window_steps), bool), mask], axis=-1)
        masked_counts = np.cumsum(padded_mask).reshape(padded_mask.shape)[..., window_steps:]
        window_starts = np.flatnonzero(padded_mask)[masked_counts - window_steps]  # Into the flattened array.

        def sum_masked(terms: Floats) -> Floats:
            earlier = self._get_earlier_values(terms, window_steps, mask)
            terms = np.concatenate([earlier, np.where(mask, terms, 0)], axis=-1, dtype=np.float64)
            cumulative = np.add.accumulate(terms, axis=-1)
            return (cumulative[..., window_steps:] - (cumulative - terms).take(window_starts)).astype(np.float32)

        cross_products, squares = map(sum_masked, _multiply_present(values, regressor))
        return cross_products / (squares + penalty) * (self.compute_sum(mask.astype(np.float32), hold_steps) > 0)


@lru_cache(64)
def _build_window_matrix(step_count: int, window_steps: int) -> Floats:
    """Return [source step, step]: 1 where the source is in the step's window."""
    return np.ascontiguousarray((np.tri(step_count) - np.tri(step_count, k=-window_steps)).T, np.float32)


def _multiply_present(values: Floats, regressor: Floats) -> tuple[Floats, Floats]:
    """Return `values * regressor` and `regressor**2`, with zeros where `values` is NaN."""
    if np.count_nonzero(is_missing := np.isnan(values)):
        values, regressor = np.where(is_missing, 0, values), np.where(is_missing, 0, regressor)
    return values * regressor, np.broadcast_to(regressor, values.shape) ** 2


def compute_max(values: Floats, window_steps: int) -> Floats:
    """Compute the rolling maximum along the last axis. NaN counts as zero."""
    *sites, length = values.shape
    # A window covers the end of one block of `window_steps` and the start of the next.
    blocks = np.full((*sites, length // window_steps + 2, window_steps), -np.inf, values.dtype)
    blocks.reshape(*sites, -1)[..., window_steps:][..., :length] = replace_nan_with_zero(values)
    from_start = np.maximum.accumulate(blocks[..., 1:, :], axis=-1).reshape(*sites, -1)
    to_end = np.maximum.accumulate(blocks[..., ::-1], axis=-1)[..., ::-1].reshape(*sites, -1)
    return np.maximum(from_start[..., :length], to_end[..., 1 : length + 1])


WHOLE_GRID = RollingStatistics()
compute_sum, compute_mean = WHOLE_GRID.compute_sum, WHOLE_GRID.compute_mean
