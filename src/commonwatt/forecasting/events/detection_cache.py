"""Level changes are detected once a day, and after each block of hours only while a change may still be reverted."""

import math
from typing import NamedTuple

import numpy as np

from commonwatt.core.cache import Arrays, compute_digest
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.events.day_blocks import find_surrounding_edges
from commonwatt.forecasting.events.detection import RETURN_DAYS, LevelHistory, detect_level_changes
from commonwatt.forecasting.events.level_change import LevelChange
from commonwatt.forecasting.events.load_levels import BLOCK_S
from commonwatt.model.daily_fits import fit_cache, identify_metadata


class LevelHistories(NamedTuple):
    entries: list[LevelHistory]
    valid_until: float
    """The first later end index at which there may be another entry."""


def get_level_histories(series: SiteSeries, end_index: int) -> LevelHistories:
    """Return `detect_level_changes` up to `end_index`."""
    if not len(series.power_kw):
        return LevelHistories([], math.inf)
    if end_index >= (final_index := len(series.power_kw) + 2 * DAY_S // series.step_s):  # The last day has ended.
        return LevelHistories(_load_or_detect(series, final_index), math.inf)
    day_start, day_end = find_surrounding_edges(series, end_index, DAY_S)
    histories = _load_or_detect(series, day_start)
    # The return of a PV site's level is found only at the end of a day.
    if not histories or histories[-1].changes[-1].end_s or series.info.kind == "pv":
        return LevelHistories(histories, day_end)
    if (day_start - histories[-1].end_index) * series.step_s > RETURN_DAYS * DAY_S:
        return LevelHistories(histories, day_end)
    block_start, block_end = find_surrounding_edges(series, end_index, BLOCK_S)
    return LevelHistories(_load_or_detect(series, block_start), block_end)


def _load_or_detect(series: SiteSeries, end_index: int) -> list[LevelHistory]:
    """Return the entries up to `end_index`, which depend on no later reading."""

    def detect_changes() -> Arrays:
        """An entry differs from the previous one only in its last change, which is stored as a row."""
        rows = [
            (entry.end_index, len(entry.changes), *_to_numbers(entry.changes[-1]))
            for entry in detect_level_changes(series)
            if entry.end_index <= end_index
        ]
        return {"rows": np.array(rows, float)}

    known = slice(max(end_index, 0))
    parts = [series.power_kw[known], *(values[known] for _, values in sorted(series.weather.items()))]
    if forecast := series.forecast_weather.get("temperature_c"):
        indices = np.arange(len(parts[0]))
        parts.append(forecast.get_latest_available(indices, series.get_times_s(indices)))
    digest = compute_digest("level changes", identify_metadata(series), series.start_s, end_index, *parts)
    histories: list[LevelHistory] = []
    rows = fit_cache.get_or_compute(digest, detect_changes)["rows"].tolist()
    for entry_end, count, start_s, factor, change_kw, end_s, has_backfeed in rows:
        timezone = series.info.timezone
        change = LevelChange(int(start_s), factor, change_kw, timezone, int(end_s) or None, bool(has_backfeed))
        earlier_changes = histories[-1].changes[: int(count) - 1] if histories else ()
        histories.append(LevelHistory(int(entry_end), (*earlier_changes, change)))
    return histories


def _to_numbers(change: LevelChange) -> tuple[float, ...]:
    return change.start_s, change.factor, change.change_kw, change.end_s or 0, change.has_backfeed
