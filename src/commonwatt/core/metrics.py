"""Forecast metrics. Each ignores the cases whose actual is NaN, and is NaN if no case remains."""

from typing import NamedTuple

import numpy as np

from commonwatt.core.arrays import Floats, Ints

NEAR_ZERO_FRACTION = 0.05
"""MAPE excludes actuals whose magnitude is below this fraction of the 99th percentile of the magnitudes."""


class MapeResult(NamedTuple):
    percent: float
    excluded_fraction: float
    """The fraction of the actuals that were too close to zero to divide by."""


def compute_rmse(forecast: Floats, actual: Floats) -> float:
    return _average_observed(np.square(forecast - actual, dtype=np.float64), actual) ** 0.5


def compute_grouped_rmse(forecast: Floats, actual: Floats, group_indices: Ints, group_count: int) -> Floats:
    """Return the RMSE of each group, shape [group_count]. `group_indices` broadcasts to the shape of `actual`."""
    is_observed = ~np.isnan(actual)
    observed_groups = np.broadcast_to(group_indices, actual.shape)[is_observed]
    case_counts = np.bincount(observed_groups, minlength=group_count)
    squared_error_sums = np.bincount(observed_groups, np.square(forecast - actual)[is_observed], group_count)
    return np.sqrt(squared_error_sums / np.where(case_counts, case_counts, np.nan))


def compute_mae(forecast: Floats, actual: Floats) -> float:
    return _average_observed(np.abs(forecast - actual), actual)


def compute_relative_error(forecast: Floats, actual: Floats) -> float:
    """Return the mean absolute error as a fraction of the mean magnitude of `actual`; NaN if that is zero."""
    mean_magnitude = _average_observed(np.abs(actual), actual)
    return compute_mae(forecast, actual) / mean_magnitude if mean_magnitude else np.nan


def compute_bias(forecast: Floats, actual: Floats) -> float:
    """Return the mean of `forecast - actual`, which is positive if the forecasts are too high."""
    return _average_observed(forecast - actual, actual)


def compute_mape(forecast: Floats, actual: Floats) -> MapeResult:
    is_observed = ~np.isnan(actual)
    absolute_error = np.abs(forecast - actual)[is_observed]
    magnitude = np.abs(actual[is_observed])
    if not magnitude.any():
        return MapeResult(np.nan, 1.0)
    is_included = magnitude > NEAR_ZERO_FRACTION * np.quantile(magnitude, 0.99)
    percent = 100 * float(np.mean(absolute_error[is_included] / magnitude[is_included]))
    return MapeResult(percent, 1 - float(is_included.mean()))


def compute_r2(forecast: Floats, actual: Floats) -> float:
    """Return the coefficient of determination, or NaN if `actual` is constant."""
    actual_std = compute_rmse(np.full(actual.shape, _average_observed(actual, actual)), actual)
    return 1 - (compute_rmse(forecast, actual) / actual_std) ** 2 if actual_std else np.nan


def compute_skill(error: float, baseline_error: float) -> float:
    """Return `1 - error / baseline_error`: positive if the baseline is worse, NaN if `baseline_error` is zero."""
    return 1 - error / baseline_error if baseline_error else np.nan


def compute_pinball_loss(quantile: Floats, actual: Floats, level: float) -> float:
    residual = actual - quantile
    return _average_observed(np.maximum(level * residual, (level - 1) * residual), actual)


def compute_coverage(low: Floats, high: Floats, actual: Floats) -> float:
    """Return the fraction of `actual` inside the closed prediction interval from `low` to `high`."""
    return _average_observed((low <= actual) & (actual <= high), actual)


def compute_brier_score(probability: Floats, outcome: Floats) -> float:
    """Return the mean squared error of `probability`. `outcome` is 1, 0, or NaN where it is unknown."""
    return compute_rmse(probability, outcome) ** 2


def compute_reliability_curve(probability: Floats, outcome: Floats, bin_edges: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the mean probability, the observed frequency and the case count of each non-empty probability bin."""
    is_observed = ~np.isnan(outcome)
    bin_indices = np.searchsorted(bin_edges[1:-1], probability[is_observed], side="right")
    case_counts = np.bincount(bin_indices).astype(float)
    has_cases = case_counts > 0
    mean_probability, observed_frequency = (
        np.bincount(bin_indices, values[is_observed])[has_cases] / case_counts[has_cases]
        for values in (probability, outcome)
    )
    return mean_probability, observed_frequency, case_counts[has_cases]


def _average_observed(values: np.ndarray, actual: Floats) -> float:
    observed_values = values[~np.isnan(actual)]
    return float(observed_values.mean(dtype=np.float64)) if observed_values.size else np.nan
