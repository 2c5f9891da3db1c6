"""The events that a user has declared: the model sees the site without them, and its forecasts are converted back.

In an event, power is `factor` times the usual power plus `change_kw`. Where the user gives neither, they are estimated
from the event's readings so far. The readings of a long event are converted to the usual level while it lasts, so that
the model has recent ones. All others are masked.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commonwatt.core.arrays import Floats, Ints, take_or_nan
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import DeclaredEvent, SiteSeries
from commonwatt.forecasting.events.event_size import estimate_event_size
from commonwatt.forecasting.events.restatement import transform_readings
from commonwatt.forecasting.output_limits import clip_to_output_limits, compute_output_limits
from commonwatt.forecasting.validation.delivery import ForecastRequest
from commonwatt.forecasting.validation.findings import SiteFindings
from commonwatt.forecasting.validation.flat_periods import compute_tail_weights
from commonwatt.forecasting.validation.status import Status

_MAX_SHORT_DURATION_S = DAY_S
_MIN_INVERTIBLE_FACTOR = 0.1
_SETTLING_S = 14 * DAY_S
"""After this time an event with no end is not flagged, and if it has no size, it is left to the detection."""


@dataclass(frozen=True)
class _SizedEvent:
    event: DeclaredEvent
    start_index: int
    factors: Floats
    """[reading since `start_index`]: the size as known at that reading, or NaN. A stated size has one element."""
    changes_kw: Floats

    def get_size(self, latest_indices: Ints) -> tuple[Floats, Floats]:
        indices = np.minimum(latest_indices - self.start_index, len(self.factors) - 1)
        indices = indices.clip(0) if self.event.has_size else indices
        return take_or_nan(self.factors, indices), take_or_nan(self.changes_kw, indices)


class DeclaredEvents:
    """A `Restatement` for `series.events`. A version begins where an event is declared late, or a long one ends."""

    includes_level_changes = False

    def __init__(self, series: SiteSeries) -> None:
        self._series = series
        reading_times_s = series.get_times_s(np.flatnonzero(~np.isnan(series.power_kw)))
        self._events = sorted(series.events, key=lambda event: event.start_s)
        periods_s = [_compute_effective_period_s(event, reading_times_s, series.step_s) for event in self._events]
        self._from_s, self._until_s = np.array(periods_s).T
        self._masked_from_s = np.array([event.end_s if _is_long(event) else -np.inf for event in self._events])
        self._version_starts_s = np.unique([-np.inf, *self._from_s, *self._until_s, *self._masked_from_s])
        self._versions: dict[int, tuple[SiteSeries, list[_SizedEvent]]] = {}

    def select_versions(self, request: ForecastRequest) -> Ints:
        return np.searchsorted(self._version_starts_s, self._series.get_times_s(request.issue_indices), "right") - 1

    def build_series(self, version: int) -> SiteSeries:
        return self._get_version(version)[0]

    def _get_version(self, version: int) -> tuple[SiteSeries, list[_SizedEvent]]:
        if version not in self._versions:
            self._versions[version] = self._restate(self._version_starts_s[version])
        return self._versions[version]

    def _restate(self, time_s: float) -> tuple[SiteSeries, list[_SizedEvent]]:
        """Return the series at the usual level, and the events that count, as of `time_s`."""
        series, length = self._series, len(self._series.power_kw)
        factors, changes_kw, is_masked = np.ones(length), np.zeros(length), np.zeros(length, bool)

        def to_usual_level(power_kw: Floats) -> Floats:
            # Zeros stay, so that validation recognizes a dropout.
            usual_kw = np.where(power_kw == 0, 0, power_kw - changes_kw)
            if series.info.kind == "pv":
                usual_kw = np.where(power_kw > 0, usual_kw.clip(0), power_kw)
            return usual_kw / np.where(is_masked | ~(factors >= _MIN_INVERTIBLE_FACTOR), np.nan, factors)

        sized_events = []
        for number in np.flatnonzero((self._from_s <= time_s) & (time_s < self._until_s)):
            event = self._events[number]
            start = int(np.clip((event.start_s - series.start_s) // series.step_s, 0, length))
            end = int(np.clip(np.ceil((event.end_s - series.start_s) / series.step_s), 0, length))
            period = slice(start, end)
            is_partial = _compute_overlap(event, series, np.arange(start, end)) < 1
            if event.has_size:
                size = np.array([[1 if event.factor is None else event.factor], [event.change_kw or 0]], float)
            else:
                readings_kw = np.where(is_partial, np.nan, series.delivered_kw[period])
                usual_kw = to_usual_level(series.power_kw)[:start]
                size = estimate_event_size(series, usual_kw, readings_kw, factors[period], changes_kw[period])
            sized_events.append(_SizedEvent(event, start, *size))
            factors[period] *= size[0]
            changes_kw[period] = changes_kw[period] * size[0] + size[1]
            is_masked[period] |= is_partial | (time_s >= self._masked_from_s[number])
        return transform_readings(series, to_usual_level), sized_events

    def _find_overlaps(self, version: int, request: ForecastRequest) -> list[tuple[_SizedEvent, Floats]]:
        """Return the events that are known and touch a target, with their share [origin, lead] of each interval."""
        series, overlaps = self._series, []
        first_s, last_s = series.get_times_s(np.array([request.targets.min(), request.targets.max() + 1]))
        for sized in self._get_version(version)[1]:
            event = sized.event
            if event.start_s < last_s and event.end_s > first_s:
                default_s = -np.inf if request.is_live else event.start_s
                available_s = default_s if event.available_s is None else event.available_s
                is_known = series.get_times_s(request.issue_indices)[:, None] >= available_s
                overlaps.append((sized, is_known * _compute_overlap(event, series, request.targets)))
        return overlaps

    def adjust_forecasts(
        self, version: int, forecasts_kw: Floats, request: ForecastRequest, levels: Sequence[float]
    ) -> Floats:
        if not (overlaps := self._find_overlaps(version, request)):
            return forecasts_kw
        series, tail_weights = self._series, compute_tail_weights(levels)
        is_active = forecasts_kw.any(-1, keepdims=True) | (series.info.kind == "load")
        for sized, overlap in overlaps:
            factors, changes_kw = (values[:, None, None] for values in sized.get_size(request.latest_indices))
            # While the size is unknown, the outer quantile on the side of zero reaches it.
            outage_kw = forecasts_kw * (1 - (-np.sign(forecasts_kw) * tail_weights).clip(0))
            event_kw = np.where(np.isnan(factors), outage_kw, factors * forecasts_kw + changes_kw * is_active)
            forecasts_kw = forecasts_kw + overlap[..., None] * (event_kw - forecasts_kw)
        if series.info.kind == "pv":
            return forecasts_kw.clip(0).astype(np.float32)
        limits = compute_output_limits(series, request.latest_indices, request.targets[:, 0], request.targets.shape[1])
        return clip_to_output_limits(forecasts_kw, limits).astype(np.float32)

    def adjust_status(self, version: int, flags: Ints, request: ForecastRequest) -> Ints:
        issue_times_s = self._series.get_times_s(request.issue_indices)[:, None]
        for sized, overlap in self._find_overlaps(version, request) if flags.size else ():
            is_temporary = (sized.event.end_s < np.inf) | (issue_times_s < sized.event.start_s + _SETTLING_S)
            flags = flags | ((overlap > 0) & is_temporary) * flags.dtype.type(Status.EVENT)
        return flags

    def adjust_findings(self, version: int, findings: SiteFindings, request: ForecastRequest) -> SiteFindings:
        return findings


def _is_long(event: DeclaredEvent) -> bool:
    return event.end_s - event.start_s > _MAX_SHORT_DURATION_S


def _compute_effective_period_s(event: DeclaredEvent, reading_times_s: Ints, step_s: int) -> tuple[float, float]:
    """Return the half-open period of the origins at which `event` restates the history."""
    from_s = event.available_s if event.available_s is not None and event.available_s > event.start_s else -np.inf
    if len(reading_times_s) and event.start_s < reading_times_s[0] + step_s:
        # The event's readings are all that shows the site's level, until there is a later one.
        later_times_s = reading_times_s[reading_times_s >= event.end_s]
        from_s = max(from_s, later_times_s[0] + step_s if len(later_times_s) else np.inf)
    is_expiring = event.end_s == np.inf and not event.has_size
    return from_s, event.start_s + _SETTLING_S if is_expiring else np.inf


def _compute_overlap(event: DeclaredEvent, series: SiteSeries, indices: Ints) -> Floats:
    """Return the fraction of each interval in `indices` that lies in `event`."""
    start_s = series.get_times_s(indices)
    overlap_s = np.minimum(start_s + series.step_s, event.end_s) - np.maximum(start_s, event.start_s)
    return overlap_s.clip(0) / series.step_s
