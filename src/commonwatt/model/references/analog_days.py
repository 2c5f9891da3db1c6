"""Analog-day forecasts: the current day as a linear combination of earlier days, fitted to the latest hours.

A cold day, a holiday or a day on a new tariff has a distinct shape. Earlier days that match the current day so far
are likely to match its remainder too.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from commonwatt.core.array_operations import convolve_rows
from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.batches import group_indices
from commonwatt.features.calendar_grid import CalendarGrid
from commonwatt.features.rolling import WHOLE_GRID, RollingStatistics
from commonwatt.model.refitting import build_decay_kernel

LOOKBACK_DAYS = 21
_MAX_FITS_PER_DAY = 12
_FIT_WINDOW_DAYS, _HALF_LIFE_DAYS = 2, 1 / 3
_AR1_COEFFICIENT = 0.8
"""The fit uses the innovations of this autoregression, so that one long excursion cannot dominate it."""
_RIDGE_PENALTY = 0.07
_LAG_DAYS = np.arange(LOOKBACK_DAYS + 1)
_PRIOR_STD = np.sqrt(0.1 * 0.5 ** (_LAG_DAYS[1:] / 7))
"""The prior standard deviation of each earlier day's weight."""


class AnalogDayModel:
    """`residual_kw` [site, step] covers whole days from the grid index `offset` on, and contains no NaN.

    The model is fitted for the grid indices `anchors`, and the one before them. `known_fits` has each site's first
    fits from an earlier model with the same start, and the others are appended to it.
    """

    def __init__(
        self,
        residual_kw: Floats,
        steps_per_day: int,
        offset: int = 0,
        anchors: slice = WHOLE_GRID.steps,
        known_fits: Sequence[list[Floats]] = (),
    ) -> None:
        fits_per_day = math.gcd(steps_per_day, _MAX_FITS_PER_DAY)
        self._steps_per_day, self._steps_per_fit = steps_per_day, steps_per_day // fits_per_day
        self._offset = offset
        self._lagged_kw = _stack_daily_lags(residual_kw, steps_per_day)[..., 1:]
        end_index = anchors.stop - offset if anchors.stop else residual_kw.shape[-1]
        residual_kw = residual_kw[:, : -(-end_index // steps_per_day) * steps_per_day]
        self._fits = fits = range((anchors.start - offset) // self._steps_per_fit, end_index // self._steps_per_fit + 1)
        if not known_fits:
            self._day_weights = _fit_day_weights(residual_kw, steps_per_day, fits_per_day, fits)
            return
        for sites in group_indices(map(len, known_fits)):
            if new_fits := fits[len(known_fits[sites[0]]) :]:
                new_weights = _fit_day_weights(residual_kw[sites], steps_per_day, fits_per_day, new_fits)
                for site, weights in zip(sites, new_weights, strict=True):
                    known_fits[site].extend(weights)
        self._day_weights = np.array([site_fits[: len(fits)] for site_fits in known_fits])

    def predict(self, targets: Ints, anchors: Ints) -> Floats:
        """Return the residual in kW as [site, *targets.shape], from the latest fit at each target's anchor."""
        lagged_kw = self._gather_lags(targets)
        leads = targets - anchors
        for lag_days in _LAG_DAYS[1:][_LAG_DAYS[1:] * self._steps_per_day < leads.max(initial=0)]:
            lagged_kw[..., lag_days - 1] *= leads <= lag_days * self._steps_per_day  # Masks values after the anchor.
        return self._apply_weights(lagged_kw, anchors)

    def predict_steps(self, indices: Ints) -> tuple[Floats, Floats]:
        """Return `predict` at `indices`, with these as the anchors and with the indices before them."""
        lagged_kw = self._gather_lags(indices)
        return self._apply_weights(lagged_kw, indices), self._apply_weights(lagged_kw, np.maximum(indices - 1, 0))

    def _gather_lags(self, targets: Ints) -> Floats:
        """Return [site, *targets.shape, lag]."""
        dates, slots = np.divmod(targets - self._offset, self._steps_per_day)
        return np.ascontiguousarray(self._lagged_kw[:, slots, dates])

    def _apply_weights(self, lagged_kw: Floats, anchors: Ints) -> Floats:
        fit_rows = (anchors + 1 - self._offset) // self._steps_per_fit - self._fits.start
        return np.einsum("...k,...k->...", lagged_kw, self._day_weights.take(fit_rows, axis=1))


def fit_analog_days(
    residual_kw: Floats, grid: CalendarGrid, rolling: RollingStatistics, known_fits: Sequence[list[Floats]]
) -> AnalogDayModel:
    """Return the model for the anchors at `rolling.steps`, over which `residual_kw` [site, step] extends."""
    steps, steps_per_day = rolling.steps, grid.steps_per_day
    history_steps = (LOOKBACK_DAYS + _FIT_WINDOW_DAYS + 1) * steps_per_day
    known_kw = rolling.prepend_history(residual_kw, history_steps)
    start_index = max(steps.start - history_steps, 0)
    offset = start_index // steps_per_day * steps_per_day
    padded_kw = np.zeros((len(known_kw), grid.length - offset), known_kw.dtype)
    padded_kw[:, start_index - offset :][:, : known_kw.shape[1]] = known_kw
    return AnalogDayModel(padded_kw, steps_per_day, offset, steps, known_fits)


def _stack_daily_lags(values: Floats, steps_per_day: int) -> Floats:
    """Return a [site, slot, date, lag] view that holds the value `lag` days before each date."""
    daily = values.reshape(len(values), -1, steps_per_day)
    latest_first = np.zeros((len(values), steps_per_day, daily.shape[1] + LOOKBACK_DAYS), values.dtype)
    latest_first[..., :-LOOKBACK_DAYS] = daily.swapaxes(1, 2)[..., ::-1]
    return sliding_window_view(latest_first, len(_LAG_DAYS), axis=2)[:, :, ::-1]


def _fit_day_weights(residual_kw: Floats, steps_per_day: int, fits_per_day: int, fits: range) -> Floats:
    """Return [site, fit, lag]: the ridge regression of the hours before each fit on the same hours of earlier days."""
    innovations = residual_kw - _AR1_COEFFICIENT * WHOLE_GRID.shift_values(residual_kw, 1)
    lag_count, lookback_fits = len(_LAG_DAYS), LOOKBACK_DAYS * fits_per_day
    # [site, fit of day, step of fit, date, lag]
    all_lagged = _stack_daily_lags(innovations, steps_per_day).reshape(
        len(innovations), fits_per_day, steps_per_day // fits_per_day, -1, lag_count
    )
    products = np.zeros(
        (len(innovations), lookback_fits + all_lagged.shape[3] * fits_per_day + 1, lag_count), innovations.dtype
    )
    by_date = products[:, lookback_fits:-1].reshape(len(innovations), -1, fits_per_day, lag_count)
    by_date[:] = np.einsum("nfsd,nfsdl->ndfl", all_lagged[..., 0], all_lagged)
    kernel = build_decay_kernel(_FIT_WINDOW_DAYS * fits_per_day, _HALF_LIFE_DAYS * fits_per_day)
    autocovariances = convolve_rows(products[:, : lookback_fits + fits.stop], kernel, fits.start)

    # Entry (i, j) of the Gram matrix is the autocovariance at lag |i - j|, as of min(i, j) days earlier.
    lags = np.roll(_LAG_DAYS, -1)  # Lag 0, the regression target, comes last.
    fit_offsets = (LOOKBACK_DAYS - np.minimum.outer(lags, lags)) * fits_per_day
    windows = sliding_window_view(np.ascontiguousarray(autocovariances.transpose(2, 0, 1)), len(fits), axis=2)
    gram = windows[np.abs(lags[:, None] - lags), :, fit_offsets]  # [lag, lag, site, fit]

    scales = np.append(_PRIOR_STD, 1).astype(gram.dtype)
    gram *= np.outer(scales, scales)[..., None, None]
    diagonal = np.einsum("ll...->l...", gram)
    diagonal[:-1] += _RIDGE_PENALTY * (sum(diagonal[:-1]) + 0.3 * diagonal[-1]) + 1e-30
    weights = np.moveaxis(_solve_normal_equations(gram[:-1]), 0, -1) * _PRIOR_STD
    return np.ascontiguousarray(weights, np.float32)


def _solve_normal_equations(systems: Floats) -> Floats:
    """Solve `systems` [row, (*columns, right-hand side), ...] in place. Positive definite matrices need no pivoting.

    Eliminating in all systems at once is several times faster than a LAPACK call for each.
    """
    for row in range(len(systems)):
        systems[row, row + 1 :] /= systems[row, row]
        systems[row + 1 :, row + 1 :] -= systems[row + 1 :, row, None] * systems[row, row + 1 :]
    solutions = systems[:, -1]
    for row in reversed(range(1, len(systems))):
        solutions[:row] -= systems[:row, row] * solutions[row]
    return solutions
