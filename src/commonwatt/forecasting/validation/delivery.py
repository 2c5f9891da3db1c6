"""The validation stage of one site: what it repairs, refuses, widens and flags at each origin."""

import math
from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.copying import replace_fields
from commonwatt.core.lazy import lazy_property
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import Fault, SiteSeries
from commonwatt.features.daily_statistics import WINDOW_DAYS, DailyStatistics, DayGrid
from commonwatt.features.dropouts import (
    append_readings,
    compute_zero_limits_kw,
    find_dropouts,
    mask_readings,
    replace_readings,
)
from commonwatt.forecasting.last_year import LastYear
from commonwatt.forecasting.validation import scale
from commonwatt.forecasting.validation.covariate_coverage import iter_missing_covariates
from commonwatt.forecasting.validation.findings import SiteFindings
from commonwatt.forecasting.validation.flat_periods import FlatPeriods, LastDayStatistics, compute_tail_weights
from commonwatt.forecasting.validation.ordinary_readings import OrdinaryRange
from commonwatt.forecasting.validation.peaks import OneOffPeaks, compute_excursion_limits_kw, find_one_off_peaks
from commonwatt.forecasting.validation.status import SHORT_HISTORY_DAYS, STALE_DAYS, Status
from commonwatt.forecasting.validation.weather_coverage import compute_weather_widening
from commonwatt.site.site_model import SiteModel

_SHORT_HISTORY_WIDENING = 0.4
"""The prediction interval widens by this fraction divided by the days of history."""
_WEATHER_LEAD_S = 3 * 3600
"""The time constant with which the weather forecast takes over from the latest readings."""
_MIN_PV_OUTPUT_FRACTION = 0.01
_MIN_PV_SPAN_S = 18 * 3600
_MAX_IDLE_PV_SPAN_S = 3 * DAY_S


class ForecastRequest(NamedTuple):
    """A batch of forecasts, as indices on the site's grid."""

    anchors: Ints
    """[origin]: the latest usable reading, or -1."""
    latest_indices: Ints
    """[origin]: the latest delivered reading, masked or not, or -1."""
    issue_indices: Ints
    targets: Ints
    """[origin, lead]"""
    end_indices: Ints
    """[origin]: the index after the last interval whose reading may be used."""
    is_live: bool
    """True if declared events without an `available_at` are known in advance."""
    is_ordinary: bool = False
    """True only for one origin right after a usable reading, where the readings give no cause for any finding."""


class _Checks(NamedTuple):
    """The arrays may end before the series does. Nothing is found in the readings after them."""

    scale: scale.ScaleCheck
    is_dropout: Bools
    flat_periods: FlatPeriods
    peaks: OneOffPeaks | None
    ordinary_range: OrdinaryRange


def validate_deliveries(sites: Sequence[tuple[SiteModel, SiteSeries]]) -> "list[ValidatedDelivery]":
    """Check each series against its model. All have the same `get_day_grid_key`."""
    all_series, scale_checks = [series for _, series in sites], list(starmap(scale.ScaleCheck, sites))
    grid, all_in_scale = DayGrid(all_series), [check.in_scale for check in scale_checks]
    zero_limits_kw = compute_zero_limits_kw(all_in_scale, grid)
    is_dropout = find_dropouts(all_in_scale, grid, zero_limits_kw)
    dropout_masks = [grid.get_site_values(is_dropout, site) for site in range(len(sites))]
    all_usable = list(map(mask_readings, all_in_scale, dropout_masks))
    days = DailyStatistics(grid.stack(usable.power_kw for usable in all_usable))
    last_day = LastDayStatistics(all_series, grid, days)
    excursion_limits_kw, margins_kw = compute_excursion_limits_kw(all_series[0].info.kind, days)
    all_peaks = find_one_off_peaks(all_usable, grid, days.daily_kw > excursion_limits_kw, margins_kw)
    limits_kw, deliveries = np.concatenate([zero_limits_kw, excursion_limits_kw, last_day.flat_limit_kw], axis=-1), []
    for site, ((model, series), usable) in enumerate(zip(sites, all_usable, strict=True)):
        # A plant under snow has a tiny daily cycle too.
        if series.info.kind == "load" and not scale.has_new_capacity(model, series):
            scale_checks[site].has_wrong_scale |= grid.get_site_values(last_day.is_scaled_down, site)
        day, day_end_index = grid.find_day(site, series.raw_end_index)
        checks = _Checks(
            scale_checks[site],
            dropout_masks[site],
            FlatPeriods(series, usable, last_day, site),
            all_peaks[site],
            OrdinaryRange(day_end_index, *limits_kw[site, day].tolist()),
        )
        despiked = usable
        if checks.peaks and checks.peaks.excess_kw.any():
            despiked = replace_readings(usable, usable.power_kw - checks.peaks.excess_kw)
        deliveries.append(ValidatedDelivery(model, series, usable, despiked, checks))
    return deliveries


class ValidatedDelivery:
    """The checks of `series` against `model`.

    `usable` is the series without dropouts and off-scale readings. `despiked` also lacks the one-off peaks: it is the
    model's input, unless the anchor is in an excursion.
    """

    def __init__(
        self, model: SiteModel, series: SiteSeries, usable: SiteSeries, despiked: SiteSeries, checks: _Checks
    ) -> None:
        self._model, self._series, self.usable, self.despiked = model, series, usable, despiked
        self._checks, self._scale, self._flat_periods, self._peaks = (
            checks,
            checks.scale,
            checks.flat_periods,
            checks.peaks,
        )
        self._steps_per_day = DAY_S // series.step_s
        self._last_status: tuple[ForecastRequest | None, Any] = None, None

    def extend(self, series: SiteSeries) -> "ValidatedDelivery | None":
        """Return the validation of `series` if that only adds readings in which the checks would find nothing."""
        checks, start_index = self._checks, self._series.raw_end_index
        is_ordinary = (
            series.is_continuation_of(self._series)
            and checks.ordinary_range.admits_readings(series, start_index, checks.scale.max_ordinary_kw)
            and not (self._peaks and self.is_in_excursion(np.array([self.usable.end_index - 1]))[0])  # It may end now.
        )
        if not is_ordinary:
            return None
        usable = series if self.usable is self._series else append_readings(self.usable, series, start_index)
        despiked = usable if self.despiked is self.usable else append_readings(self.despiked, usable, start_index)
        return ValidatedDelivery(self._model, series, usable, despiked, checks)

    def is_continuation_of(self, earlier: "ValidatedDelivery") -> bool:
        """Return whether each series that this derives is that of `earlier` with any later readings."""
        return all(
            getattr(self, name).is_continuation_of(getattr(earlier, name)) for name in ("usable", "despiked", "regular")
        )

    @lazy_property
    def regular(self) -> SiteSeries:
        """The readings to calibrate on: `usable` with a `power_kw` that lacks the excursions."""
        if not self._peaks:
            return self.usable
        power_kw = self.usable.power_kw.copy()
        power_kw[self._peaks.is_excursion.nonzero()] = np.nan
        return replace_fields(self.usable, power_kw=power_kw)

    @lazy_property
    def _reading_indices(self) -> Ints:
        return _find_values(self.usable.power_kw)

    @lazy_property
    def _delivered_indices(self) -> Ints:
        return _find_values(self._series.delivered_kw)

    @lazy_property
    def _filled_indices(self) -> Ints:
        return _find_values(self.usable.filled_kw)

    @lazy_property
    def _last_year(self) -> LastYear:
        return LastYear(self.usable)

    def find_anchors(self, end_indices: Ints) -> Ints:
        """Return the latest usable reading before each of `end_indices`, or -1."""
        return _find_previous(self._reading_indices, end_indices)

    def build_request(self, end_indices: Ints, issue_indices: Ints, targets: Ints, is_live: bool) -> ForecastRequest:
        """Describe forecasts from the readings before `end_indices`."""
        if len(end_indices) == 1 and self._is_ordinary(end_indices.item() - 1, issue_indices.item()):
            anchors = end_indices - 1
            return ForecastRequest(anchors, anchors, issue_indices, targets, end_indices, is_live, True)
        anchors, latest_indices = self.find_anchors(end_indices), _find_previous(self._delivered_indices, end_indices)
        return ForecastRequest(anchors, latest_indices, issue_indices, targets, end_indices, is_live)

    def _is_ordinary(self, index: int, issue_index: int) -> bool:
        """Return `ForecastRequest.is_ordinary`. Checking one index takes a fraction of the time of the array code."""
        usable = self.usable
        if issue_index != index + 1 or not 0 <= index < len(usable.power_kw) or math.isnan(usable.power_kw[index]):
            return False
        if any(
            index < len(values) and values[index]
            for values in (self._scale.has_wrong_scale, self._flat_periods.duration_days)
        ):
            return False
        window_kw = usable.filled_kw[max(index + 1 - WINDOW_DAYS * self._steps_per_day, 0) : index + 1]
        return len(window_kw) - int(np.count_nonzero(np.isnan(window_kw))) >= SHORT_HISTORY_DAYS * self._steps_per_day

    def is_in_excursion(self, anchors: Ints) -> Bools:
        return _take_values(self._peaks.is_excursion, anchors) if self._peaks else np.zeros(len(anchors), bool)

    def is_refused(self, end_indices: Ints) -> Bools:
        """Return whether the readings before each of `end_indices` would give a wrong forecast."""
        has_wrong_scale = _take_values(
            self._scale.has_wrong_scale, _find_previous(self._delivered_indices, end_indices)
        )
        return has_wrong_scale | self._lacks_daylight(end_indices)

    def summarize(self, request: ForecastRequest) -> SiteFindings:
        """Return the findings of a `request` with one origin."""
        status = Status(int(np.bitwise_or.reduce(self.compute_status(request), axis=None)))
        missing = tuple(
            dict(iter_missing_covariates(self._model, self._series, request.issue_indices, request.targets))
        )
        if request.is_ordinary:
            return SiteFindings(status, 0.0, None, False, missing_covariates=missing)
        (index,), refusal = request.latest_indices, None
        if has_wrong_scale := bool(_take_values(self._scale.has_wrong_scale, request.latest_indices)[0]):
            refusal = self._scale.describe_wrong_scale(index)
        elif self._lacks_daylight(request.end_indices)[0]:
            refusal = (
                f"The readings of PV site {self._series.info.name!r} hold no whole day of generation; provide earlier "
                "readings, or set its latitude, longitude and capacity_kw in the sites file."
            )
        flat_days = float(self.get_flat_days(request.latest_indices)[0])
        return SiteFindings(status, flat_days, refusal, has_wrong_scale, missing_covariates=missing)

    def _lacks_daylight(self, end_indices: Ints) -> Bools:
        """Return where a PV site's metadata and readings together leave its size or its hours of daylight unknown."""
        info = self._series.info
        if info.kind != "pv" or None not in (info.latitude, info.capacity_kw) or not len(self._reading_indices):
            return np.zeros(len(end_indices), bool)
        anchors = self.find_anchors(end_indices)
        span_s = (anchors + 1 - self._reading_indices[0]) * self._series.step_s
        output_indices = np.flatnonzero(self.usable.power_kw > _MIN_PV_OUTPUT_FRACTION * self._scale.peak_kw)
        lacks_size = (_find_previous(output_indices, anchors + 1) < 0) & (span_s < _MAX_IDLE_PV_SPAN_S)
        lacks_hours = (info.latitude is None) & (span_s < _MIN_PV_SPAN_S)
        return (anchors >= 0) & (lacks_size | lacks_hours)

    def get_flat_days(self, latest_indices: Ints) -> Floats:
        return _take_values(self._flat_periods.duration_days, latest_indices)

    def compute_status(self, request: ForecastRequest) -> Ints:
        """Return the `Status` flags [origin, lead]. Those of the latest request are kept."""
        cached_request, flags = self._last_status
        if request is not cached_request:
            flags = self._compute_flags(request)
            if len(flags) == 1:
                self._last_status = request, flags
        return flags.copy()

    def _compute_flags(self, request: ForecastRequest) -> Ints:
        flags = np.zeros(request.targets.shape, np.uint8)
        if not request.is_ordinary:
            flags += self._compute_reading_flags(request)[:, None]
        if (weather_widening := self._compute_weather_widening(request)) is not None:
            flags |= (weather_widening > 0) * np.uint8(Status.NO_WEATHER_FORECAST)
        for _, is_missing in iter_missing_covariates(self._model, self._series, request.issue_indices, request.targets):
            flags |= is_missing * np.uint8(Status.NO_COVARIATE)
        return flags

    def _compute_reading_flags(self, request: ForecastRequest) -> Ints:
        series, anchors, latest_indices = self._series, request.anchors, request.latest_indices
        is_flat = self.get_flat_days(latest_indices) > 0
        is_zero = _take_values(self._checks.is_dropout, latest_indices) & ~is_flat
        if series.faults is not None:
            is_flat |= (_take_values(series.faults, latest_indices) == Fault.STUCK) & ~is_zero
        age_s = (request.issue_indices - np.where(is_flat, latest_indices, anchors) - 1) * series.step_s
        flags = (
            Status.STALE.value * ((anchors >= 0) & (age_s > STALE_DAYS * DAY_S + series.info.latency_s))
            + Status.TRAILING_ZEROS.value * is_zero
            + Status.FLAT.value * is_flat
            + Status.SHORT_HISTORY.value * (self._count_history_days(anchors) < SHORT_HISTORY_DAYS)
        )
        return flags.astype(np.uint8)

    def _compute_weather_widening(self, request: ForecastRequest) -> Floats | None:
        return compute_weather_widening(
            self._model, self.usable, request.anchors, request.issue_indices, request.targets
        )

    def _count_history_days(self, anchors: Ints) -> Floats:
        indices, window_steps = self._filled_indices, WINDOW_DAYS * self._steps_per_day
        counts = indices.searchsorted(anchors, "right") - indices.searchsorted(anchors - window_steps, "right")
        return counts / self._steps_per_day

    def adjust_forecasts(self, forecasts_kw: Floats, request: ForecastRequest, levels: Sequence[float]) -> None:
        """Change `forecasts_kw` [origin, lead, (mean, *levels)] in place, at the origins that have a finding."""
        anchors, targets = request.anchors, request.targets
        if (shift_kw := self._last_year.compute_shift_kw(anchors, targets, forecasts_kw[..., 0])) is not None:
            forecasts_kw += shift_kw[..., None]
        weather_widening = self._compute_weather_widening(request)
        if not request.is_ordinary or weather_widening is not None:
            self._widen_intervals(forecasts_kw, request, weather_widening)
        if self._peaks and self.despiked is not self.usable:
            weights = np.maximum(compute_tail_weights(levels), 0)
            weights[0] = 1
            forecasts_kw += self._peaks.compute_expected_recurrence_kw(anchors, targets)[..., None] * weights
        if not request.is_ordinary and len(rows := self.get_flat_days(request.latest_indices).nonzero()[0]):
            forecasts_kw[rows] = self._flat_periods.blend_forecasts(
                forecasts_kw[rows], request.latest_indices[rows], targets[rows], levels
            )

    def _widen_intervals(self, forecasts_kw: Floats, request: ForecastRequest, weather_widening: Floats | None) -> None:
        anchors, targets = request.anchors, request.targets
        weather_widening = np.zeros(targets.shape, np.float32) if weather_widening is None else weather_widening
        history_days = np.minimum(np.maximum(self._count_history_days(anchors), 1), SHORT_HISTORY_DAYS)
        history_widening = (anchors >= 0) * _SHORT_HISTORY_WIDENING * (1 / history_days - 1 / SHORT_HISTORY_DAYS)
        if len(rows := (history_widening + weather_widening.sum(1)).nonzero()[0]):
            lead_s = (targets[rows] - anchors[rows, None]) * self._series.step_s
            widening = history_widening[rows, None] - weather_widening[rows] * np.expm1(-lead_s / _WEATHER_LEAD_S)
            forecasts_kw[rows] += widening[..., None] * (forecasts_kw[rows] - forecasts_kw[rows, :, :1])


def _find_values(values: Floats) -> Ints:
    return (~np.isnan(values)).nonzero()[0]


def _find_previous(sorted_indices: Ints, end_indices: Ints) -> Ints:
    return _take_values(sorted_indices, sorted_indices.searchsorted(end_indices) - 1, default=-1)


def _take_values(values: np.ndarray, indices: Ints, default: int = 0) -> np.ndarray:
    """Return `values[indices]`, with `default` for an index of -1 or past the end."""
    if len(indices) == 1:  # Several times quicker for a live forecast.
        index = indices.item()
        return values[index : index + 1] if 0 <= index < len(values) else np.array([default], values.dtype)
    is_outside, default_value = (indices < 0) | (indices >= len(values)), values.dtype.type(default)
    return np.where(is_outside, default_value, values.take(indices, mode="clip") if len(values) else default_value)
