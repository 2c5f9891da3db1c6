"""The regressors that can be derived from a covariate, and their values as known at a given time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.series import Covariate, SiteSeries
from commonwatt.features.calendar_grid import CalendarGrid
from commonwatt.forecasting.covariates.daily_profile import DailyProfile, sum_earlier_days

BUMP_SPACING_HOURS = 3
_QUANTILE_WINDOW_DAYS = 56
_QUANTILE_SAMPLES_PER_DAY = 24
_QUANTILE_LEVELS = np.linspace(0.01, 0.99, 50)
_CLIP_MARGIN_RANGES = 4
"""A value is clipped this many times the range from the 1st to the 99th percentile outside that range."""
_MEAN_HALF_LIFE_DAYS = 120


class Term(NamedTuple):
    """One regressor: a transform of a covariate, averaged over lags, and multiplied by a gain."""

    covariate: str
    lags_s: tuple[int, ...] = (0,)
    """Ascending. A negative lag is a later value of a future covariate."""
    transform: Literal["linear", "distance", "step", "hinge"] = "linear"
    knot: float = 0.0
    gain: Literal["constant", "profile", "around_hour", "from_hour"] = "constant"
    """`profile` is the site's usual power, by which every term of a PV site is multiplied."""
    hour: int = 0
    is_working_days_only: bool = False


@dataclass(frozen=True)
class CovariateDistribution:
    """A covariate's statistics over the days before each UTC day."""

    lower_bound: Floats
    upper_bound: Floats
    mean: Floats


def compute_distribution(covariate: Covariate, grid: CalendarGrid) -> tuple[Floats, CovariateDistribution]:
    """Also return the quantiles [day, level] from the 1st to the 99th percentile, which are NaN without values."""
    indices = np.arange(grid.length).reshape(-1, grid.steps_per_day)
    indices = indices[:, :: max(grid.steps_per_day // _QUANTILE_SAMPLES_PER_DAY, 1)]
    # The previous day stands in for a value that is not yet available.
    day_end_s = grid.time_s[indices[:, :1]] + grid.steps_per_day * grid.step_s
    samples = covariate.get_latest_available(indices - grid.offset, day_end_s)
    late_samples = covariate.get_latest_available(indices - grid.offset - grid.steps_per_day, day_end_s)
    samples = np.where(np.isnan(samples), late_samples, samples)

    padded = np.pad(samples, ((_QUANTILE_WINDOW_DAYS, 0), (0, 0)), constant_values=np.nan)[:-1]
    windows = np.sort(sliding_window_view(padded, _QUANTILE_WINDOW_DAYS, axis=0).reshape(len(samples), -1))
    last_ranks = np.maximum((~np.isnan(windows)).sum(1, keepdims=True) - 1, 0)
    quantiles = np.take_along_axis(windows, (last_ranks * _QUANTILE_LEVELS).round().astype(int), 1)
    margin = _CLIP_MARGIN_RANGES * (quantiles[:, -1] - quantiles[:, 0])
    lower_bound = np.where(margin > 0, quantiles[:, 0] - margin, -np.inf)
    upper_bound = np.where(margin > 0, quantiles[:, -1] + margin, np.inf)
    samples = samples.clip(lower_bound[:, None], upper_bound[:, None])
    totals, counts = (
        sum_earlier_days(x.sum(1), _MEAN_HALF_LIFE_DAYS) for x in (np.nan_to_num(samples), samples == samples)
    )
    mean = np.divide(totals, counts, out=np.full(len(totals), np.nan), where=counts > 0).astype(np.float32)
    return quantiles, CovariateDistribution(lower_bound, upper_bound, mean)


class TermEvaluator:
    """All indices refer to `grid`, whose UTC days are those of `distributions`."""

    def __init__(
        self, series: SiteSeries, grid: CalendarGrid, distributions: Mapping[str, CovariateDistribution]
    ) -> None:
        self._series, self._grid, self._distributions = series, grid, distributions
        self._power_profile = DailyProfile(grid, grid.pad(series.power_kw)[:, None])

    def evaluate_history(self, terms: Sequence[Term]) -> Floats:
        """Return the `terms` [grid index, term] as known at the end of each interval."""
        indices = np.arange(self._grid.length)
        return self.evaluate(terms, indices, indices - 1, self._grid.time_s + self._grid.step_s)

    def evaluate(self, terms: Sequence[Term], targets: Ints, anchors: Ints, as_of_s: Ints) -> Floats:
        """Return the `terms` [..., term] at `targets`; NaN where most of a term's lags are unknown at `as_of_s`."""
        grid, day_count = self._grid, len(next(iter(self._distributions.values())).mean)
        days = np.minimum((anchors + 1) // grid.steps_per_day, day_count - 1)

        @cache
        def get_values(name: str, lag_s: int) -> Floats:
            indices, distribution = targets - grid.offset - lag_s // grid.step_s, self._distributions[name]
            values = self._series.covariates[name].get_latest_available(indices, as_of_s)
            return values.clip(distribution.lower_bound[days], distribution.upper_bound[days])

        @cache
        def get_usual_kw() -> Floats:
            return self._power_profile.lookup(targets, anchors)[..., 0]

        @cache
        def get_hours() -> Floats:
            return ((grid.slot[targets] + 0.5) * grid.step_s / 3600).astype(np.float32)

        def evaluate_term(term: Term) -> Floats:
            mean = self._distributions[term.covariate].mean[days]
            values = _average_lags([_transform(term, get_values(term.covariate, lag_s), mean) for lag_s in term.lags_s])
            if term.gain == "profile" or self._series.info.kind == "pv":
                # Without centering, the term would explain changes of the profile instead of the covariate's.
                values = (values - _transform(term, mean, mean)) * get_usual_kw()
            if term.gain == "around_hour":
                values = values * (1 - np.abs((get_hours() - term.hour + 12) % 24 - 12) / BUMP_SPACING_HOURS).clip(0)
            elif term.gain == "from_hour":
                values = values * (get_hours() >= term.hour)
            return values * ~grid.is_rest_day[grid.date_index[targets]] if term.is_working_days_only else values

        return np.ascontiguousarray(np.moveaxis(np.array([evaluate_term(term) for term in terms], np.float32), 0, -1))


def _transform(term: Term, values: Floats, mean: Floats) -> Floats:
    """Apply the transform of `term`. NaN stays NaN."""
    if term.transform == "distance":
        return np.abs(values - mean)
    if term.transform == "hinge":
        return np.maximum(values - np.float32(term.knot), 0)
    return (values > term.knot) + 0 * values if term.transform == "step" else values


def _average_lags(values_by_lag: list[Floats]) -> Floats:
    if len(values_by_lag) == 1:
        return values_by_lag[0]
    values = np.array(values_by_lag)
    is_known = ~np.isnan(values)
    counts = is_known.sum(0, dtype=np.float32)
    return np.where(2 * counts >= len(values), values.sum(0, where=is_known) / np.maximum(counts, 1), np.nan)
