"""Deletion of the forecasts and readings that are past their retention period."""

import numpy as np

from commonwatt.readings.database.store import ReadingsStore
from commonwatt.readings.database.timestamp_outliers import find_history_bounds_s
from commonwatt.server.routine.archive import ForecastArchive
from commonwatt.settings.routine import RoutineSettings

_NOMINAL_STEP_S = 3600
"""The step affects only the start of a history, which is not used here."""


def apply_retention(store: ReadingsStore, settings: RoutineSettings) -> None:
    now_s, archive = int(store.clock()), ForecastArchive(store)
    archive.expire("day-ahead", now_s - int(settings.keep_day_ahead.total_seconds()))
    archive.expire("regular", now_s - int(settings.keep_regular.total_seconds()))
    retention_s = int(settings.keep_readings.total_seconds())
    for site in store.find_sites_with_values_before(now_s - retention_s):
        # Counting from the end of the history keeps a silent site's history, and that of a replay of old data.
        store.expire(site, min(now_s, _find_history_end_s(store, site)) - retention_s)


def _find_history_end_s(store: ReadingsStore, site: str) -> int:
    """Return the time of the latest power that is not misdated, or without any power, of the latest weather."""
    streams = store.read(site)
    power_records = [records for stream, records in streams.items() if stream.variable == "power_kw"]
    times_s = [records["start_s"] for records in power_records or streams.values()]
    return find_history_bounds_s(np.unique(np.concatenate(times_s)), _NOMINAL_STEP_S)[1] if times_s else 0
