"""A causal linear filter that makes a site's readings nearly white, so that least squares is efficient and testable."""

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.features import rolling
from commonwatt.features.calendar_grid import CalendarGrid
from commonwatt.forecasting.covariates.daily_profile import DailyProfile, sum_earlier_days

_HALF_LIFE_DAYS = 60
_SCALE_WINDOW_DAYS = 14
_MAX_DAILY_VARIANCE = 1.5
"""A day whose standardized variance exceeds this is weighted down to it, so that no outage decides the fit."""


class WhiteningFilter:
    """Removes the daily profile and an autoregression, and divides by the usual error at that time of day."""

    def __init__(self, grid: CalendarGrid, power_kw: Floats) -> None:
        self._grid, self._is_missing = grid, np.isnan(power_kw)
        anomalies_kw = self._compute_anomalies(power_kw[:, None])
        self._coefficients = self._fit_autoregression(anomalies_kw)
        is_valid = anomalies_kw[:, 0] != 0  # Excludes gaps, and a PV site's nights.
        is_valid[1:] &= ~self._is_missing[:-1]
        errors_kw = np.where(is_valid, self._subtract_autoregression(anomalies_kw).ravel(), np.nan)
        self._weights = self._compute_weights(errors_kw)
        self.readings = np.nan_to_num(errors_kw).reshape(self._weights.shape) * self._weights
        """The filtered readings as [UTC day, step]; 0 where there is none."""

    def apply(self, values: Floats) -> Floats:
        """Filter `values` [grid index, series] into [UTC day, step, series]."""
        return self._subtract_autoregression(self._compute_anomalies(values)) * self._weights[..., None]

    def _compute_anomalies(self, values: Floats) -> Floats:
        values = np.where(self._is_missing[:, None], np.float32(np.nan), values)
        profile = DailyProfile(self._grid, values).lookup_history()
        anomalies = values - profile
        # Also removes the rounding errors of a constant's profile.
        return np.where(np.abs(anomalies) > 1e-5 * np.abs(profile), anomalies, np.float32(0))

    def _compute_predictors(self, anomalies: Floats) -> list[Floats]:
        """Return the two previous values and the previous UTC day's mean, broadcastable to [day, step, series]."""
        shape = (-1, self._grid.steps_per_day, anomalies.shape[1])
        padded = np.pad(anomalies, ((2, 0), (0, 0)))
        daily_means = np.pad(anomalies.reshape(shape).mean(1, keepdims=True)[:-1], ((1, 0), (0, 0), (0, 0)))
        return [padded[1:-1].reshape(shape), padded[:-2].reshape(shape), daily_means]

    def _fit_autoregression(self, anomalies_kw: Floats) -> Floats:
        """Return the coefficients [day, predictor] from the days before each."""
        predictors = np.concatenate(np.broadcast_arrays(*self._compute_predictors(anomalies_kw)), 2, dtype=float)
        targets = anomalies_kw.reshape(len(predictors), -1, 1)
        products = sum_earlier_days(predictors.swapaxes(1, 2) @ np.dstack([predictors, targets]), _HALF_LIFE_DAYS)
        penalties = (1e-3 * products[:, :1, :1] + 1e-30) * np.eye(predictors.shape[2])
        return np.linalg.solve(products[..., :-1] + penalties, products[..., -1:])[..., 0].astype(np.float32)

    def _subtract_autoregression(self, anomalies: Floats) -> Floats:
        errors = anomalies.reshape(len(self._coefficients), self._grid.steps_per_day, -1).copy()
        for coefficients, predictor in zip(self._coefficients.T, self._compute_predictors(anomalies), strict=True):
            errors -= coefficients[:, None, None] * predictor
        return errors

    def _compute_weights(self, errors_kw: Floats) -> Floats:
        grid, magnitudes_kw = self._grid, np.abs(errors_kw)
        overall_kw = rolling.compute_mean(magnitudes_kw, _SCALE_WINDOW_DAYS * grid.steps_per_day)
        usual_kw = DailyProfile(grid, magnitudes_kw[:, None], _HALF_LIFE_DAYS).lookup_history()[:, 0]
        scale_kw = usual_kw + 0.3 * overall_kw
        is_valid = ((scale_kw > 0) & ~np.isnan(errors_kw)).reshape(-1, grid.steps_per_day)
        weights = np.divide(
            1, scale_kw.reshape(is_valid.shape), out=np.zeros(is_valid.shape, np.float32), where=is_valid
        )
        squares = (np.nan_to_num(errors_kw).reshape(weights.shape) * weights) ** 2
        variances = squares.sum(1, keepdims=True) / np.maximum(is_valid.sum(1, keepdims=True), 1)
        return (weights / np.sqrt(np.maximum(variances / _MAX_DAILY_VARIANCE, 1))).astype(np.float32)
