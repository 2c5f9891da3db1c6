"""Quantile calibration: the distribution of a site's recent errors, refitted at each UTC midnight.

A *standardized* error or quantile is an offset from the median forecast, scaled so that q10 is -1 and q90 is 1.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints, take_or_nan
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.model.refitting import SumDays

_HALF_LIFE_DAYS = 10
_ANCHORS_PER_DAY = 48
"""Errors minutes apart are highly correlated, so anchors at finer steps are subsampled."""
_HISTOGRAM_EDGES = np.linspace(-4, 4, 81)
"""Bin edges of the error histogram, in asinh of the standardized error."""


def select_fit_anchors(series: SiteSeries, start_index: int, end_index: int) -> Ints:
    """Return the indices in `start_index:end_index` that have a reading, subsampled to `_ANCHORS_PER_DAY`."""
    steps_per_day = DAY_S // series.step_s
    anchors = np.arange(max(start_index, 0), max(end_index, 0))
    # Counting from the Unix epoch makes the subsample independent of where the series starts.
    epoch_steps = anchors + series.start_s // series.step_s
    is_sampled = (epoch_steps + epoch_steps // steps_per_day) % _get_anchor_stride(series) == 0
    return anchors[~np.isnan(series.power_kw[anchors]) & is_sampled]


def select_fit_pairs(series: SiteSeries, anchors: Ints, leads: Ints, targets: range, forecasts_kw: Floats) -> Bools:
    """Return the mask [lead, anchor] of the pairs with a reading in `targets`.

    It excludes a PV site's nights, at which `forecasts_kw` [anchor, lead, column] are zero.
    """
    pair_targets = anchors + leads[:, None]
    is_in_range = (pair_targets >= targets.start) & (pair_targets < targets.stop)
    return is_in_range & ~np.isnan(take_or_nan(series.power_kw, pair_targets)) & (forecasts_kw[..., -1] != 0).T


def standardize_errors(actual_kw: Floats, median_kw: Floats, lower_width_kw: Floats, upper_width_kw: Floats) -> Floats:
    return (actual_kw - median_kw) / np.where(actual_kw < median_kw, lower_width_kw, upper_width_kw)


def to_quantiles_kw(standardized: Floats, median_kw: Floats, lower_width_kw: Floats, upper_width_kw: Floats) -> Floats:
    """Convert `standardized` quantiles [..., level] with a median and widths [...] to kW. Accepts NumPy and JAX."""
    xp = median_kw.__array_namespace__()
    width_kw = xp.where(standardized < 0, lower_width_kw[..., None], upper_width_kw[..., None])
    return median_kw[..., None] + standardized * width_kw


def sort_quantiles(q10_kw: Floats, q50_kw: Floats, q90_kw: Floats) -> tuple[Floats, Floats, Floats]:
    """Sort quantiles that may cross with min and max, which the ONNX export supports. Accepts NumPy and JAX."""
    xp = q50_kw.__array_namespace__()
    pair_min_kw, pair_max_kw = xp.minimum(q10_kw, q50_kw), xp.maximum(q10_kw, q50_kw)
    median_kw = xp.maximum(pair_min_kw, xp.minimum(pair_max_kw, q90_kw))
    return xp.minimum(pair_min_kw, q90_kw), median_kw, xp.maximum(pair_max_kw, q90_kw)


def to_median_and_widths(q10_kw: Floats, q50_kw: Floats, q90_kw: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the median and the positive distances from it down to q10 and up to q90. Accepts NumPy and JAX."""
    xp = q50_kw.__array_namespace__()
    low_kw, median_kw, high_kw = sort_quantiles(q10_kw, q50_kw, q90_kw)
    min_width_kw = 0.05 * (high_kw - low_kw) + 1e-9
    return median_kw, xp.maximum(median_kw - low_kw, min_width_kw), xp.maximum(high_kw - median_kw, min_width_kw)


def fit_error_cdf(
    series: SiteSeries,
    standardized_errors: Floats,
    days: Ints,
    day_count: int,
    window_days: int,
    prior_days: float,
    sum_days: SumDays,
) -> Floats:
    """Return the CDF [day, edge] of the errors on the preceding `window_days`, shrunk towards the prior.

    `days` has the day of each error, whose anchors come from `select_fit_anchors`. The prior weighs `prior_days`.
    """
    bin_count, bin_width = len(_HISTOGRAM_EDGES) - 1, _HISTOGRAM_EDGES[1] - _HISTOGRAM_EDGES[0]
    # Linear binning splits each error between two bins, so that the quantiles are continuous in the readings.
    bin_coordinates = (np.arcsinh(standardized_errors) - _HISTOGRAM_EDGES[0]) / bin_width - 0.5
    bin_coordinates = bin_coordinates.clip(0, bin_count - 1.001)
    lower_bins = bin_coordinates.astype(int)
    flat_bins, upper_fraction = days * bin_count + lower_bins, bin_coordinates - lower_bins
    counts = np.bincount(
        np.concatenate([flat_bins, flat_bins + 1]),
        np.concatenate([1 - upper_fraction, upper_fraction]),
        day_count * bin_count,
    )
    # [day, bin], scaled so that a complete day sums to 1.
    daily_histograms = counts.reshape(day_count, bin_count) * _get_anchor_stride(series) / (DAY_S // series.step_s)
    histograms = sum_days(daily_histograms, window_days, _HALF_LIFE_DAYS)
    prior_weight = prior_days * (0.5 if series.info.kind == "pv" else 1)  # PV has errors only by day.
    cumulative = np.tile(prior_weight * _compute_prior_cdf(), (day_count, 1))
    cumulative[:, 1:] += histograms.cumsum(1)
    return cumulative / cumulative[:, -1:]


def compute_quantiles(error_cdf: Floats, levels: Sequence[float]) -> Floats:
    """Return the standardized quantiles [..., level] of `error_cdf` [..., edge]."""
    level_array, cdfs = np.asarray(levels), error_cdf.reshape(-1, len(_HISTOGRAM_EDGES))
    # Adding each row's number makes the rows one ascending function, since a CDF lies between 0 and 1.
    row_offsets = 2 * np.arange(len(cdfs))[:, None]
    level_array = level_array.clip(cdfs[:, :1], cdfs[:, -1:])
    edges = np.interp(level_array + row_offsets, (cdfs + row_offsets).ravel(), np.tile(_HISTOGRAM_EDGES, len(cdfs)))
    return np.sinh(edges).reshape(*error_cdf.shape[:-1], len(levels))


def compute_prior_quantiles(levels: Sequence[float]) -> Floats:
    return compute_quantiles(_compute_prior_cdf(), levels)


def _get_anchor_stride(series: SiteSeries) -> int:
    return max(DAY_S // series.step_s // _ANCHORS_PER_DAY, 1)


@cache
def _compute_prior_cdf() -> Floats:
    """Return the CDF at `_HISTOGRAM_EDGES` of a standardized Student's t distribution with 4 degrees of freedom."""
    t_values = 1.5332 * np.sinh(_HISTOGRAM_EDGES)  # 1.5332 is the distribution's 90% quantile.
    sine = t_values / np.sqrt(4 + t_values**2)
    return 0.5 + 0.75 * sine - 0.25 * sine**3
