"""The restatement of a site's history after a detected level change or outage."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.events.detection import RETURN_DAYS, LevelHistory
from commonwatt.forecasting.events.level_change import restate_readings
from commonwatt.forecasting.events.restatement import transform_readings
from commonwatt.forecasting.output_limits import clip_to_output_limits, compute_output_limits
from commonwatt.forecasting.validation.delivery import ForecastRequest
from commonwatt.forecasting.validation.findings import SiteFindings
from commonwatt.forecasting.validation.status import Status

_UNCERTAIN_DAYS = 7
_WIDENING = {"load": 0.2, "pv": 0.1}
"""The prediction interval widens by this fraction divided by the days since the change."""
_RETURN_PROBABILITY = 0.08
"""Quantiles further out than this, divided by the root of the days since the change, move towards the old level."""
_MAX_AC_LIMIT_RATIO = 1.1


class LevelChanges:
    """A `Restatement` with a version for each of `histories` and for the end of each of `outages`, after version 0."""

    includes_level_changes = True

    def __init__(
        self, series: SiteSeries, usable: SiteSeries, histories: Sequence[LevelHistory], outages: Sequence[slice]
    ) -> None:
        self._series, self._is_masked, self._outages = series, np.isnan(usable.power_kw), outages
        changes_by_index = {entry.end_index: entry.changes for entry in histories}
        self._histories = [LevelHistory(np.iinfo(int).min, ())]
        for end_index in sorted({*changes_by_index, *(outage.stop + 1 for outage in outages)}):
            changes = changes_by_index.get(end_index, self._histories[-1].changes)
            self._histories.append(LevelHistory(end_index, changes))
        self._later_end_indices = np.array([history.end_index for history in self._histories[1:]])
        self._versions: dict[int, SiteSeries] = {}

    def select_versions(self, request: ForecastRequest) -> Ints:
        return self._later_end_indices.searchsorted(request.end_indices, "right")

    def build_series(self, version: int) -> SiteSeries:
        if version not in self._versions:
            self._versions[version] = self._restate_series(version)
        return self._versions[version]

    def _restate_series(self, version: int) -> SiteSeries:
        series, history = self._series, self._histories[version]
        # Without the readings of later versions, a backtest calibrates each day only in the versions that use it.
        end_index = self._histories[version + 1].end_index if version + 1 < len(self._histories) else np.inf
        is_deleted = np.arange(len(series.power_kw)) >= end_index
        for outage in self._outages:
            is_deleted[outage] |= outage.stop < history.end_index

        def restate_power_kw(power_kw: Floats) -> Floats:
            # Masked readings stay as they are, so that validation recognizes them again.
            restated_kw = np.where(self._is_masked, power_kw, restate_readings(series, power_kw, history.changes))
            return np.where(is_deleted, np.nan, restated_kw)

        restated = transform_readings(series, restate_power_kw)
        for change in history.changes if series.info.ac_limit_kw else ():
            new_kw = series.power_kw[(change.start_s - series.start_s) // series.step_s : history.end_index]
            if change.end_s is None and (new_kw > _MAX_AC_LIMIT_RATIO * (series.info.ac_limit_kw or 0)).any():
                restated = replace(restated, info=replace(series.info, ac_limit_kw=None))
        return restated

    def _count_uncertain_days(self, version: int, request: ForecastRequest) -> Floats:
        """Return the days [origin] of readings since the latest change; infinite once it is established or over."""
        changes = self._histories[version].changes
        if not changes or changes[-1].end_s:
            return np.full(len(request.anchors), np.inf)
        days = (self._series.get_times_s(request.anchors + 1) - changes[-1].start_s) / DAY_S
        return np.where(days <= _UNCERTAIN_DAYS, days.clip(1), np.inf)

    def adjust_forecasts(
        self, version: int, forecasts_kw: Floats, request: ForecastRequest, levels: Sequence[float]
    ) -> Floats:
        days = self._count_uncertain_days(version, request)
        if not len(rows := np.flatnonzero(np.isfinite(days))):
            return forecasts_kw
        days, mean_kw, offsets = days[rows, None, None], forecasts_kw[rows, :, :1], np.append(0.5, levels) - 0.5
        new_kw = mean_kw + (forecasts_kw[rows] - mean_kw) * (1 + _WIDENING[self._series.info.kind] / days)
        old_kw = self._histories[version].changes[-1].to_old_level(new_kw)
        outer_kw = np.where(offsets < 0, np.minimum(new_kw, old_kw), np.maximum(new_kw, old_kw))
        new_kw += (1 - (0.5 - np.abs(offsets)) * np.sqrt(days) / _RETURN_PROBABILITY).clip(0) * (outer_kw - new_kw)
        origins, horizon = request.targets[rows, 0], request.targets.shape[1]
        limits = compute_output_limits(self.build_series(version), request.anchors[rows], origins, horizon)
        forecasts_kw = forecasts_kw.copy()
        forecasts_kw[rows] = clip_to_output_limits(new_kw, limits)
        return forecasts_kw

    def adjust_status(self, version: int, flags: Ints, request: ForecastRequest) -> Ints:
        is_uncertain = np.isfinite(self._count_uncertain_days(version, request))
        return flags | is_uncertain[:, None] * flags.dtype.type(Status.LEVEL_CHANGE)

    def adjust_findings(self, version: int, findings: SiteFindings, request: ForecastRequest) -> SiteFindings:
        changes = self._histories[version].changes
        recent_s = self._series.get_times_s(request.end_indices)[0] - RETURN_DAYS * DAY_S
        recent_changes = tuple(change for change in changes if (change.end_s or change.start_s) >= recent_s)
        return replace(findings, level_changes=changes, recent_level_changes=recent_changes)
