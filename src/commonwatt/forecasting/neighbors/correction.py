"""A site's regression of its forecast residuals on the regional signals, with the quantiles that go with it.

There is one ridge regression per knot of data age (anchor to signal) and lead (signal to target), refitted at each
UTC midnight from the readings that have arrived. Its output is scaled by a gain from 0 to 1: the factor that would have
been best for its recent out-of-sample corrections. A signal therefore counts only as far as it has helped this site.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.cache import Arrays
from commonwatt.core.lazy import lazy_property
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.calibration import (
    fit_error_cdf,
    select_fit_anchors,
    select_fit_pairs,
    standardize_errors,
    to_median_and_widths,
)
from commonwatt.forecasting.neighbors.features import (
    FEATURE_LOOKBACK_DAYS,
    FEATURE_PENALTIES,
    PairFeatures,
    SignalFeatures,
)
from commonwatt.forecasting.neighbors.regional_mean import RegionalMean
from commonwatt.forecasting.neighbors.signal_tables import AlignedSignal, fit_signal_tables
from commonwatt.model.daily_fits import DailyFits, get_day, get_midnight_index
from commonwatt.model.daily_sums import DailySums
from commonwatt.model.refitting import (
    FitSelection,
    SumDays,
    compute_decayed_sum,
    compute_lead_knots,
    locate_between_knots,
    stack_fits,
)

_REGRESSION_DAYS, _REGRESSION_HALF_LIFE_DAYS = 56, 45
_GAIN_DAYS, _GAIN_HALF_LIFE_DAYS = 28, 6
_GAIN_PRIOR, _GAIN_PRIOR_DAYS = 0.5, 0.1
_AGE_KNOTS_H = (1, 4, 12, 24, 48, 96, 192)
LOOKBACK_DAYS = _REGRESSION_DAYS + _GAIN_DAYS + _AGE_KNOTS_H[-1] // 24 + 3
"""How far before its first anchor a correction needs the site's own forecasts."""
_OTHER_KIND_PENALTY_FACTOR = 3
_FULL_BAND_SKILL = 0.2
"""The quantiles move from the site's own to the corrected ones as the share of explained variance rises to this."""
_BAND_PRIOR_DAYS = 3
REGIONAL_SHARE_INDEX = list(FEATURE_PENALTIES).index("mapped_forecast")

PredictOwn = Callable[[Ints, Ints, int], Floats]
"""From anchors, leads [lead] and the data age to the uncalibrated forecast [anchor, lead, (mean, q10, q50, q90)]."""


class FitGroup(NamedTuple):
    """The pairs at the indices `rows`, which share a knot of data age."""

    age_knot: int
    rows: Ints
    selection: FitSelection


@cache
def _compute_knots(step_s: int) -> tuple[Ints, Ints]:
    """Return the knots of lead and of data age, in steps."""
    return np.append(0, compute_lead_knots(step_s)), np.append(0, np.array(_AGE_KNOTS_H) * 3600 // step_s)


def select_correction_fits(series: SiteSeries, anchors: Ints, signal_indices: Ints, targets: Ints) -> list[FitGroup]:
    knot_leads, knot_ages = _compute_knots(series.step_s)
    age_knots = np.searchsorted(np.sqrt(knot_ages[:-1] * knot_ages[1:]), signal_indices - anchors)
    groups = []
    for age_knot in np.flatnonzero(np.bincount(age_knots)).tolist():
        rows = np.flatnonzero(age_knots == age_knot)
        leads = targets[rows] - signal_indices[rows]
        lower_knots, upper_knots, upper_fraction = locate_between_knots(knot_leads[1:], np.maximum(leads, 1))
        lower_knots, upper_knots = (np.where(leads > 0, knots + 1, 0) for knots in (lower_knots, upper_knots))
        selection = FitSelection((lower_knots, upper_knots, upper_fraction), get_day(series, anchors[rows] + 1))
        groups.append(FitGroup(age_knot, rows, selection))
    return groups


class NeighborCorrection:
    """Serves anchors from `first_anchor` on, and fits each knot on first use. The first of `means` shapes the band.

    `site_fits` is the cache for what depends on the site's own forecasts.
    """

    def __init__(
        self, series: SiteSeries, means: Sequence[RegionalMean], site_fits: DailyFits, first_anchor: int, end_index: int
    ) -> None:
        self._series, self._means = series, means
        self.first_anchor, self.end_index = first_anchor, end_index
        self._steps_per_day = DAY_S // series.step_s
        self._site_fits = site_fits.extend(lambda _: tuple(mean.kind for mean in means))
        first_day, last_day = get_day(series, first_anchor + 1), get_day(series, end_index)
        self._first_target = get_midnight_index(series, first_day - _REGRESSION_DAYS - _GAIN_DAYS)
        self._days = range(max(first_day - LOOKBACK_DAYS, series.start_s // DAY_S), last_day + 1)
        self._start_index, self._day_count = get_midnight_index(series, self._days.start), len(self._days)
        self._lead_knots, self._age_knots = _compute_knots(series.step_s)
        self._fits: dict[tuple[int, int], Arrays] = {}
        """By age and lead knot: `coefficients` [day, feature] with the gain, `band_weights` and `error_cdf`."""

    @lazy_property
    def _penalties(self) -> Floats:
        factors = [1 if mean.kind == self._series.info.kind else _OTHER_KIND_PENALTY_FACTOR for mean in self._means]
        return np.outer(factors, list(FEATURE_PENALTIES.values())).ravel()

    def get_fits(self, group: FitGroup, is_live: bool, predict_own: PredictOwn) -> Arrays:
        """Return the arrays of `_fits` as [lead knot, day, ...]. Those for one live anchor are cached."""
        knots, days = group.selection.knots, group.selection.days
        if not is_live or self._fits:
            return self._get_fits(group.age_knot, knots, days, predict_own)
        day = days.item()
        fit = partial(self._fit_day, group.age_knot, knots, day, predict_own)
        name, day_row = ("correction", group.age_knot, knots), day - self._days.start
        return self._get_daily_fits(0).get_incremental(name, day, day_row, fit)

    def _get_days(self, indices: Ints) -> Ints:
        return (indices - self._start_index) // self._steps_per_day

    def _get_daily_fits(self, signal_lead_days: int) -> DailyFits:
        """Return the cache for what also depends on the signals up to `signal_lead_days` after a fit's day."""
        means = self._means
        return self._site_fits.extend(
            identify_context=lambda day: tuple(mean.get_digest(day + signal_lead_days) for mean in means)
        )

    def get_signal_tables(self, day: int, table_days: range) -> list[Arrays]:
        """Return each mean's cached tables on `table_days`, for one anchor on `day`."""
        daily_fits = self._get_daily_fits(table_days[-1] - day)
        return [
            daily_fits.get(
                ("signal tables", mean.kind, len(table_days)),
                day,
                partial(fit_signal_tables, self._series, mean, table_days),
                may_postpone=False,
            )
            for mean in self._means
        ]

    @lazy_property
    def features(self) -> list[SignalFeatures]:
        return self._build_features(self._days)

    def _build_features(self, days: range) -> list[SignalFeatures]:
        for mean in self._means:
            mean.prepare((days.start - 1) * DAY_S)
        return [
            SignalFeatures(AlignedSignal(self._series, mean, days), fit_signal_tables(self._series, mean, days))
            for mean in self._means
        ]

    def _get_fits(self, age_knot: int, lead_knots: range, days: Ints, predict_own: PredictOwn) -> Arrays:
        if knots := [knot for knot in lead_knots if (age_knot, knot) not in self._fits]:
            targets = range(self._first_target, min(self._series.end_index, self.end_index))
            fits = self._fit_knots(age_knot, knots, targets, self.features, predict_own, compute_decayed_sum)
            self._fits.update({(age_knot, knot): fit for knot, fit in zip(knots, fits, strict=True)})
        return stack_fits([self._fits[age_knot, knot] for knot in lead_knots], days - self._days.start)

    def _fit_day(self, age_knot: int, lead_knots: range, day: int, predict_own: PredictOwn, sums: DailySums) -> Arrays:
        """Return `_get_fits` for one `day`."""
        end_index = get_midnight_index(self._series, day)
        if sums.is_resumed:
            targets = range(end_index - self._steps_per_day, end_index)
            first_anchor = targets.start - self._age_knots[age_knot] - self._lead_knots[lead_knots[-1]]
            first_day = int(get_day(self._series, first_anchor + 1))
            all_features = self._build_features(range(first_day - FEATURE_LOOKBACK_DAYS, day + 1))
        else:
            targets, all_features = range(self._first_target, end_index), self.features
        fits = self._fit_knots(age_knot, list(lead_knots), targets, all_features, predict_own, sums)
        return stack_fits(fits, np.array([day - self._days.start]))

    def _fit_knots(
        self,
        age_knot: int,
        lead_knots: list[int],
        target_range: range,
        all_features: Sequence[SignalFeatures],
        predict_own: PredictOwn,
        sum_days: SumDays,
    ) -> list[Arrays]:
        age = int(self._age_knots[age_knot])
        leads = age + self._lead_knots[lead_knots]
        first_anchor = max(target_range.start - leads.max(), min(part.find_first_anchor() for part in all_features))
        all_anchors = select_fit_anchors(self._series, first_anchor, target_range.stop - leads.min())
        all_own_kw = predict_own(all_anchors, leads, age)
        columns, rows = np.nonzero(select_fit_pairs(self._series, all_anchors, leads, target_range, all_own_kw))
        anchors, own_kw = all_anchors[rows], all_own_kw.reshape(-1, 4).take(rows * len(leads) + columns, axis=0)
        targets = anchors + leads[columns]
        features, fits = compute_features(all_features, anchors, anchors + age, targets, own_kw[:, 0]), []
        for pairs in starmap(slice, pairwise(np.searchsorted(columns, np.arange(len(leads) + 1)))):
            lead_features = PairFeatures(features.values_kw[pairs], features.quantile_offsets_kw[pairs])
            fits.append(self._fit(anchors[pairs], targets[pairs], own_kw[pairs], lead_features, sum_days))
        return fits

    def _fit(self, anchors: Ints, targets: Ints, own_kw: Floats, features: PairFeatures, sum_days: SumDays) -> Arrays:
        has_signal = features.values_kw.any(1)
        residuals_kw = np.where(has_signal, self._series.power_kw[targets] - own_kw[:, 0], 0)
        anchor_days = self._get_days(anchors + 1)

        def sum_products(columns_kw: Floats, window_days: int, half_life_days: float) -> tuple[Floats, Floats]:
            """Return the Gram matrix [day, column, column] of the preceding days, and its last entry per day."""
            grid = np.zeros((self._day_count * self._steps_per_day, columns_kw.shape[1]))
            grid[targets - self._start_index] = columns_kw
            daily = grid.reshape(self._day_count, self._steps_per_day, -1)
            gram = sum_days(daily.swapaxes(1, 2) @ daily, window_days, half_life_days)
            day_counts = sum_days(daily.any((1, 2)).astype(float), window_days, half_life_days)
            return gram, gram[:, -1, -1] / np.maximum(day_counts, 1e-9) + 1e-20

        columns_kw = np.column_stack([features.values_kw, residuals_kw])
        gram, daily_error_kw2 = sum_products(columns_kw, _REGRESSION_DAYS, _REGRESSION_HALF_LIFE_DAYS)
        normal_matrix = gram[:, :-1, :-1] * (1 + 1e-6 * np.eye(len(self._penalties)))
        normal_matrix += daily_error_kw2[:, None, None] * np.diag(self._penalties)
        coefficients = np.linalg.solve(normal_matrix, gram[:, :-1, -1:])[..., 0]

        pair_coefficients = coefficients.astype(np.float32).take(anchor_days, axis=0)
        corrections_kw = np.einsum("pf,pf->p", pair_coefficients, features.values_kw)
        gram, daily_error_kw2 = sum_products(
            np.column_stack([corrections_kw, residuals_kw]), _GAIN_DAYS, _GAIN_HALF_LIFE_DAYS
        )
        prior_kw2 = _GAIN_PRIOR_DAYS * daily_error_kw2
        gains = ((gram[:, 0, 1] + _GAIN_PRIOR * prior_kw2) / (gram[:, 0, 0] + prior_kw2)).clip(0, 1)
        skill = (2 * gains * gram[:, 0, 1] - gains**2 * gram[:, 0, 0]) / (gram[:, 1, 1] + prior_kw2)
        coefficients *= gains[:, None]

        pair_gains = gains.astype(np.float32)[anchor_days]
        mean_kw = own_kw[:, 0] + pair_gains * corrections_kw
        band_kw = mix_bands(mean_kw, own_kw, features, pair_gains * pair_coefficients[:, REGIONAL_SHARE_INDEX])
        errors = standardize_errors(self._series.power_kw[targets], *band_kw)[has_signal]
        target_days = self._get_days(targets[has_signal])
        error_cdf = fit_error_cdf(
            self._series, errors, target_days, self._day_count, _GAIN_DAYS, _BAND_PRIOR_DAYS, sum_days
        )
        band_weights = (skill / _FULL_BAND_SKILL).clip(0, 1)
        return {"coefficients": coefficients, "band_weights": band_weights, "error_cdf": error_cdf}


def compute_features(
    all_features: Sequence[SignalFeatures], anchors: Ints, signal_indices: Ints, targets: Ints, own_mean_kw: Floats
) -> PairFeatures:
    parts = [features.compute(anchors, signal_indices, targets, own_mean_kw) for features in all_features]
    return PairFeatures(np.concatenate([part.values_kw for part in parts], axis=-1), parts[0].quantile_offsets_kw)


def mix_bands(mean_kw: Floats, own_kw: Floats, features: PairFeatures, share: Floats) -> tuple[Floats, Floats, Floats]:
    """Return a median and widths around `mean_kw`, mixing the own and the regional band as the two means are mixed.

    `share` is the coefficient at `REGIONAL_SHARE_INDEX`.
    """
    share = share.clip(0, 1)
    quantiles_kw = (
        mean_kw + (1 - share) * (own_kw[..., 1 + level] - own_kw[..., 0]) + share * offsets_kw
        for level, offsets_kw in enumerate(np.moveaxis(features.quantile_offsets_kw, -1, 0))
    )
    return to_median_and_widths(*quantiles_kw)
