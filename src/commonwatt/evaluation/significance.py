"""The gain of a model over a baseline, its confidence interval, and its classification."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtrit

from commonwatt.core.arrays import Floats

CONFIDENCE_LEVEL = 0.95
MIN_TEST_DAYS = 5
_RESAMPLE_COUNT = 1000
_INCONCLUSIVE_GAIN_BOUND = -1.0
"""An interval that contains both zero and this gain, which is twice the baseline's RMSE, is uninformative."""

SignificanceOutcome = Literal["better", "worse", "no clear difference", "too uncertain", "too few days"]


@dataclass(frozen=True)
class GainEstimate:
    """An RMSE skill, as `metrics.compute_skill` defines it: positive if the model beats the baseline.

    `low` and `high` bound its interval, and are NaN with fewer than `MIN_TEST_DAYS` test days.
    """

    gain: float
    low: float
    high: float

    @property
    def outcome(self) -> SignificanceOutcome:
        if np.isnan(self.low):
            return "too few days"
        if self.low > 0:
            return "better"
        if self.high < 0:
            return "worse"
        return "too uncertain" if self.low < _INCONCLUSIVE_GAIN_BOUND else "no clear difference"

    @property
    def has_informative_interval(self) -> bool:
        return self.outcome not in ("too uncertain", "too few days")


def bootstrap_gain(daily_errors_by_site: Sequence[Floats]) -> GainEstimate:
    """Estimate the gain from the geometric mean of the sites' RMSE ratios, with its confidence interval.

    Each element of `daily_errors_by_site` holds sums of squared errors, shape [day, (model, baseline)]. Sites with
    fewer than `MIN_TEST_DAYS` days count only if no site has that many.

    Errors are autocorrelated over days, so the circular block bootstrap (Politis and Romano 1992) resamples blocks of
    days. Sites share their weather, so all use the same random draws. A few weeks hold few blocks, so the interval
    uses Student's t and not percentiles.
    """
    eligible_errors = [daily_errors for daily_errors in daily_errors_by_site if len(daily_errors) >= MIN_TEST_DAYS]
    log_ratio = np.mean(
        [_compute_log_rmse_ratio(daily_errors.sum(0)) for daily_errors in eligible_errors or daily_errors_by_site]
    )
    if not eligible_errors:
        return GainEstimate(_to_gain(log_ratio), np.nan, np.nan)

    day_counts = [len(daily_errors) for daily_errors in eligible_errors]
    uniform_draws = np.random.default_rng(0).random((_RESAMPLE_COUNT, max(day_counts)))
    resampled_log_ratios = [  # [site, resample]
        _compute_log_rmse_ratio(_sum_resampled_blocks(daily_errors, uniform_draws)) for daily_errors in eligible_errors
    ]
    standard_error = np.mean(resampled_log_ratios, axis=0).std()
    block_count = np.median([day_count / _compute_block_length_days(day_count) for day_count in day_counts])
    t_quantile = stdtrit(block_count - 1, (1 + CONFIDENCE_LEVEL) / 2)
    half_width = t_quantile * standard_error * np.sqrt(block_count / (block_count - 1))
    return GainEstimate(_to_gain(log_ratio), _to_gain(log_ratio + half_width), _to_gain(log_ratio - half_width))


def _to_gain(log_rmse_ratio: float | np.floating) -> float:
    return float(0 - np.expm1(log_rmse_ratio))  # Unlike negation, this never gives -0.0.


def _compute_block_length_days(day_count: int) -> int:
    return round(day_count ** (1 / 3))


def _sum_resampled_blocks(daily_errors: Floats, uniform_draws: Floats) -> Floats:
    """Return each resample's total, shape [resample, 2]. `uniform_draws[resample, block]` sets a block's first day."""
    day_count = len(daily_errors)
    block_indices, offsets = np.divmod(np.arange(day_count), _compute_block_length_days(day_count))
    block_starts = (uniform_draws[:, block_indices] * day_count).astype(int)  # [resample, day]
    return daily_errors.T.take(block_starts + offsets, axis=1, mode="wrap").sum(2).T


def _compute_log_rmse_ratio(squared_error_sums: Floats) -> Floats:
    """Return log(model RMSE / baseline RMSE) from sums of shape [..., (model, baseline)].

    The ratio is limited to a factor of 1000 either way, so that an exact forecast, as of a constant, stays finite.
    """
    floored_sums = np.maximum(squared_error_sums, 1e-6 * squared_error_sums.max(-1, keepdims=True) + 1e-30)
    return np.log(floored_sums[..., 0] / floored_sums[..., 1]) / 2
