"""What is wrong with one site's readings, and since when. It is small, so the service keeps one for each site."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from commonwatt.core.arrays import Bools
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import Fault, SiteInfo, SiteSeries

MISSING_REASON = "missing"
_MAX_PERIODS = 20
_MIN_PV_OUTPUT_FRACTION = 0.005
"""Output below this fraction of the site's peak counts as none."""
_MIN_IDLE_PV_S = 36 * 3600
"""A night, a whole day and most of the next night."""


class UnusablePeriod(NamedTuple):
    """Intervals that are missing or masked for one `reason`, each less than a day after the previous one."""

    reason: str
    start_s: int
    end_s: int
    interval_count: int


@dataclass(frozen=True)
class ReadingsSummary:
    """Times are in Unix seconds."""

    info: SiteInfo
    end_s: int | None = None
    """The end of the latest reading, masked or not."""
    idle_since_s: int | None = None
    """The end of a PV site's last output, if its readings go on for `_MIN_IDLE_PV_S` after that."""
    constant_since_s: int | None = None
    """The start of the run of equal readings that ends with the latest."""
    latest_kw: float = np.nan
    periods: tuple[UnusablePeriod, ...] = ()
    """The latest `_MAX_PERIODS`, newest first."""
    period_count: int = 0


def summarize_readings(series: SiteSeries) -> ReadingsSummary:
    if not (end_index := series.raw_end_index):
        return ReadingsSummary(series.info)
    delivered_kw = series.delivered_kw[:end_index]
    delivered_indices = np.flatnonzero(~np.isnan(delivered_kw))
    constant_since_s, latest_kw = None, np.nan
    if len(delivered_indices):
        latest_kw = float(delivered_kw[delivered_indices[-1]])
        run_start = _find_end_index(delivered_kw[delivered_indices] != latest_kw)
        constant_since_s = series.start_s + int(delivered_indices[run_start]) * series.step_s
    periods = sorted(_find_unusable_periods(series, end_index), key=lambda period: -period.end_s)
    return ReadingsSummary(
        series.info,
        series.start_s + end_index * series.step_s,
        _find_idle_start_s(series, end_index),
        constant_since_s,
        latest_kw,
        tuple(periods[:_MAX_PERIODS]),
        len(periods),
    )


def _find_end_index(mask: Bools) -> int:
    """Return the index after the last true value, or 0."""
    return len(mask) - int(mask[::-1].argmax()) if mask.any() else 0


def _find_idle_start_s(series: SiteSeries, end_index: int) -> int | None:
    if series.info.kind != "pv" or not series.end_index:
        return None
    peak_kw = max(float(np.nanmax(series.power_kw)), 0)
    start_index = _find_end_index(series.delivered_kw > _MIN_PV_OUTPUT_FRACTION * peak_kw)
    start_index = start_index or int(np.isfinite(series.power_kw).argmax())
    is_idle = (end_index - start_index) * series.step_s >= _MIN_IDLE_PV_S
    return series.start_s + start_index * series.step_s if is_idle else None


def _find_unusable_periods(series: SiteSeries, end_index: int) -> list[UnusablePeriod]:
    is_unusable = np.isnan(series.power_kw[:end_index])
    faults = np.zeros(end_index, np.uint8) if series.faults is None else series.faults[:end_index]
    is_missing = is_unusable & (faults == 0)
    is_missing[: is_missing.argmin()] = False  # The grid may start before the readings.
    if series.info.kind == "pv":  # Many inverters log nothing at night, which is imputed as zero.
        is_missing &= series.filled_kw[:end_index] != 0
    mask_by_reason = {MISSING_REASON: is_missing}
    for code in np.unique(faults[faults > 0]):
        mask_by_reason[f"masked: {Fault(code).name.lower().replace('_', ' ')}"] = faults == code
    periods = []
    for reason, mask in mask_by_reason.items():
        times_s = series.get_times_s(np.flatnonzero(mask))
        for part in np.split(times_s, np.flatnonzero(np.diff(times_s) >= DAY_S) + 1) if len(times_s) else ():
            periods.append(UnusablePeriod(reason, int(part[0]), int(part[-1]) + series.step_s, len(part)))
    return periods
