"""Ensemble weights and quantile calibration per lead, fitted to a site's recent errors.

Both are refitted at each UTC midnight from the forecasts of the preceding days, which are recomputed from the
readings. They depend on nothing else, so a backtest and a live forecast give the same values.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.cache import Arrays
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.calibration import (
    compute_quantiles,
    fit_error_cdf,
    select_fit_anchors,
    select_fit_pairs,
    standardize_errors,
    to_median_and_widths,
    to_quantiles_kw,
)
from commonwatt.model.blending import compute_ensemble_weights
from commonwatt.model.daily_fits import DailyFits, get_day, get_midnight_index
from commonwatt.model.daily_sums import DailySums
from commonwatt.model.refitting import (
    FitSelection,
    SumDays,
    compute_decayed_sum,
    compute_lead_knots,
    find_live_knots,
    locate_between_knots,
    stack_arrays,
    stack_fits,
)

ENSEMBLE_WINDOW_DAYS = 21
CALIBRATION_WINDOW_DAYS = 35
LOOKBACK_DAYS = ENSEMBLE_WINDOW_DAYS + CALIBRATION_WINDOW_DAYS + 3
"""How far before its first anchor a calibrator forecasts: both windows in whole days, at leads of up to two days."""
_ENSEMBLE_HALF_LIFE_DAYS = 10
_PRIOR_WEIGHT_DAYS = 8.0
_VARIANCE_DOUBLING_DAYS = {"load": 30, "pv": 200}
"""Days without readings after which seasonal and behavioral drift doubles the error variance."""
_DRIFT_START_DAYS, _DRIFT_END_DAYS = 4, 183


PredictPast = Callable[[Ints, Ints], Floats]
"""From anchors and leads [lead] to the members' forecasts [member, anchor, lead, (mean, q10, q50, q90)]."""


class EnsembleCalibrator:
    """Fits each lead on first use, for anchors from index `first_anchor` on.

    Only readings from `held_out_index` on determine the member weights, since the members were trained on the rest.
    """

    def __init__(self, series: SiteSeries, first_anchor: int, held_out_index: int, daily_fits: DailyFits) -> None:
        self._series, self._daily_fits = series, daily_fits
        self._held_out_index = held_out_index
        self._knots = compute_lead_knots(series.step_s)
        self._steps_per_day = DAY_S // series.step_s
        first_origin_day = int(get_day(series, np.array(first_anchor + 1)))
        self._start_day = first_origin_day - ENSEMBLE_WINDOW_DAYS - CALIBRATION_WINDOW_DAYS
        self._start_index = get_midnight_index(series, self._start_day)
        # Before the calibration's window, only the member weights need forecasts.
        calibration_start_index = get_midnight_index(series, first_origin_day - CALIBRATION_WINDOW_DAYS)
        self._first_target = min(max(self._start_index, held_out_index), calibration_start_index)
        self._day_count = max(len(series.power_kw) - self._start_index, 0) // self._steps_per_day + 1
        self._fit_by_knot: dict[int, Arrays] = {}
        """`member_weights` [day, member], and `error_cdf` [day, edge] from `fit_error_cdf`."""

    def get_fits(self, selection: FitSelection, is_live: bool, predict_past: PredictPast) -> Arrays:
        """Return `member_weights` and `error_cdf` as [knot, day, ...]. Those for one live anchor are cached."""
        if not is_live or self._fit_by_knot:
            return self._get_fits(selection.knots, selection.days, predict_past)
        day = selection.days.item()
        fit = partial(self._fit_day, selection.knots, day, predict_past)
        return self._daily_fits.get_incremental(("calibration", selection.knots), day, day - self._start_day, fit)

    def _get_fits(self, knots: range, days: Ints, predict_past: PredictPast) -> Arrays:
        if unfitted_knots := [knot for knot in knots if knot not in self._fit_by_knot]:
            targets = range(self._first_target, self._series.end_index)
            fits = self._fit_knots(unfitted_knots, targets, predict_past, compute_decayed_sum)
            self._fit_by_knot.update(zip(unfitted_knots, fits, strict=True))
        return stack_fits([self._fit_by_knot[knot] for knot in knots], days - self._start_day)

    def _fit_day(self, knots: range, day: int, predict_past: PredictPast, sums: DailySums) -> Arrays:
        """Return `_get_fits` for one `day`."""
        end_index = get_midnight_index(self._series, day)
        targets = range(end_index - self._steps_per_day if sums.is_resumed else self._first_target, end_index)
        return stack_fits(self._fit_knots(list(knots), targets, predict_past, sums), np.array([day - self._start_day]))

    def _fit_knots(
        self, knots: list[int], target_range: range, predict_past: PredictPast, sum_days: SumDays
    ) -> list[Arrays]:
        leads, power_kw = self._knots[knots], self._series.power_kw
        anchors = select_fit_anchors(self._series, target_range.start - leads.max(), target_range.stop - 1)
        forecasts_kw, fits = predict_past(anchors, leads), []
        is_sample = select_fit_pairs(self._series, anchors, leads, target_range, forecasts_kw[0])
        for column, lead in enumerate(leads):
            rows = np.flatnonzero(is_sample[column])
            targets, lead_kw = anchors[rows] + lead, forecasts_kw[:, :, column].take(rows, axis=1)
            fits.append(self._fit_lead(lead_kw, power_kw[targets], targets - self._start_index, lead, sum_days))
        return fits

    def _fit_lead(
        self, forecasts_kw: Floats, actual_kw: Floats, target_offsets: Ints, lead: int, sum_days: SumDays
    ) -> Arrays:
        """Fit one lead to `forecasts_kw` [member, target, 4]. `target_offsets` count steps from `_start_index`."""
        member_weights = self._fit_member_weights((forecasts_kw[..., 0] - actual_kw).T, target_offsets, sum_days)
        origin_days = np.maximum(target_offsets - lead + 1, 0) // self._steps_per_day
        _, *quantiles_kw = _blend_forecasts(forecasts_kw, member_weights.take(origin_days, axis=0))
        errors = standardize_errors(actual_kw, *to_median_and_widths(*quantiles_kw))
        target_days = target_offsets // self._steps_per_day
        error_cdf = fit_error_cdf(
            self._series, errors, target_days, self._day_count, CALIBRATION_WINDOW_DAYS, _PRIOR_WEIGHT_DAYS, sum_days
        )
        return {"member_weights": member_weights, "error_cdf": error_cdf}

    def _fit_member_weights(self, errors_kw: Floats, target_offsets: Ints, sum_days: SumDays) -> Floats:
        """Return the weights [day, member] from the members' `errors_kw` [target, member] on the preceding days."""
        grid_errors_kw: Floats = np.zeros((self._day_count * self._steps_per_day, errors_kw.shape[1]))
        grid_errors_kw[target_offsets] = errors_kw
        grid_errors_kw[: max(self._held_out_index - self._start_index, 0)] = 0
        daily_errors_kw = grid_errors_kw.reshape(self._day_count, self._steps_per_day, -1)
        daily_products = daily_errors_kw.swapaxes(1, 2) @ daily_errors_kw  # [day, member, member]
        return compute_ensemble_weights(sum_days(daily_products, ENSEMBLE_WINDOW_DAYS, _ENSEMBLE_HALF_LIFE_DAYS))


def select_calibration_fits(series: SiteSeries, anchors: Ints, leads: Ints) -> FitSelection:
    location = locate_between_knots(compute_lead_knots(series.step_s), leads)
    live_knots = find_live_knots(series.step_s, leads) if len(anchors) == 1 else None
    return FitSelection(location, get_day(series, anchors[:, None] + 1), live_knots)


def compute_coefficients(
    series: SiteSeries, leads: Ints, selection: FitSelection, fits_by_site: Sequence[Arrays], levels: Sequence[float]
) -> tuple[Floats, Floats]:
    """Return the arguments of `combine_member_forecasts` for sites with the kind and the step of `series`.

    They are the member weights [site, anchor, lead, member] and the standardized quantiles [site, anchor, lead, level].
    """
    fits = stack_arrays(fits_by_site)
    columns = fits["member_weights"], compute_quantiles(fits["error_cdf"], levels)
    interpolated = selection.interpolate(np.concatenate(columns, axis=-1, dtype=np.float32))
    member_weights, quantiles = np.split(interpolated, [columns[0].shape[-1]], axis=-1)
    return member_weights, quantiles * _compute_drift_factor(series, leads)[..., None]


def _compute_drift_factor(series: SiteSeries, leads: Ints) -> Floats:
    """Return the factor on the error spread beyond the calibrated leads: a random walk, capped at half a year."""
    drift_days = (leads / (DAY_S // series.step_s)).clip(_DRIFT_START_DAYS, _DRIFT_END_DAYS) - _DRIFT_START_DAYS
    return np.sqrt(1 + drift_days / _VARIANCE_DOUBLING_DAYS[series.info.kind], dtype=np.float32)


def combine_member_forecasts(forecasts_kw: Floats, member_weights: Floats, standardized_quantiles: Floats) -> Floats:
    """Blend and calibrate `forecasts_kw` [member, ..., 4] into [..., (mean, *levels)], with non-crossing quantiles.

    `member_weights` is [..., member] and `standardized_quantiles` is [..., level]. Accepts NumPy and JAX arrays.
    """
    xp = forecasts_kw.__array_namespace__()
    mean_kw, *quantiles_kw = _blend_forecasts(forecasts_kw, member_weights)
    calibrated_kw = to_quantiles_kw(standardized_quantiles, *to_median_and_widths(*quantiles_kw))
    return xp.concatenate([mean_kw[..., None], calibrated_kw], axis=-1)


def _blend_forecasts(forecasts_kw: Floats, member_weights: Floats) -> Floats:
    """Return the weighted sum of the members as [(mean, q10, q50, q90), ...]."""
    xp = forecasts_kw.__array_namespace__()
    return sum(  # type: ignore[return-value]
        xp.moveaxis(member_kw, -1, 0) * member_weights[..., member] for member, member_kw in enumerate(forecasts_kw)
    )
