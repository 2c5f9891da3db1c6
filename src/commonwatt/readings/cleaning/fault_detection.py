"""Detects implausible readings. Fault codes are causal: none depends on a later reading.

The thresholds are deliberately loose: masking a real peak harms a forecast more than keeping an outlier.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view

from commonwatt.core.array_operations import find_runs
from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import Fault, SiteInfo

FAULT_LOOKBACK_DAYS = 28
_HOUR_S = 3600
_SPIKE_FACTOR = 20
_SPIKE_FLOOR_KW = 60
"""A vacant home can jump to any multiple of its standby power, so no power that a household can draw is a spike."""
_LEVEL_SHIFT_DURATION_S = 3 * _HOUR_S
_MIN_PV_CAPACITY_FRACTION, _MAX_PV_CAPACITY_FRACTION = -0.05, 1.5
"""The valid range of PV output, from standby consumption at night to cloud-edge enhancement."""
_MAX_PV_EXTENSION_FACTOR = 10
_ERROR_CODE_LOOKBACK_READINGS = 1000
_ALL_NINES_CODES = (99, 99.9, 99.99, 999, 999.9, 999.99, 9999, 9999.9, 99999, 999999, 9999999, 99999999)
_ERROR_CODES = np.array(
    [*_ALL_NINES_CODES[3:], *np.negative(_ALL_NINES_CODES), 32767, -32768, 65535, 2**31, -(2**31), 2**32], np.float32
)


class _StuckRun(NamedTuple):
    """The indices of a run of one repeated value. It becomes detectable, and is masked, from `mask_start`."""

    start: int
    mask_start: int
    end: int


def find_error_codes(values: Floats) -> Ints:
    """Return the indices of sentinels such as -999 in `values`, which are in the file's unit.

    A sentinel within 25% of the range of recent readings is treated as a reading.
    """
    low, high = (values[0],) * 2 if len(values) == 1 else (np.minimum.reduce(values), np.maximum.reduce(values))
    if low > -99 and high < 999:
        return np.empty(0, int)
    with np.errstate(over="ignore"):
        is_code = np.isin(values.astype(np.float32), _ERROR_CODES)
    code_indices = np.flatnonzero(is_code)
    if not len(code_indices):
        return code_indices
    readings = pl.Series(np.where(is_code, np.nan, values), nan_to_null=True)
    recent_min = readings.rolling_min(_ERROR_CODE_LOOKBACK_READINGS, min_samples=1).to_numpy()[code_indices]
    recent_max = readings.rolling_max(_ERROR_CODE_LOOKBACK_READINGS, min_samples=1).to_numpy()[code_indices]
    codes = values[code_indices]
    margins = abs(codes) / 4
    is_plausible = (codes >= recent_min - margins) & (codes <= recent_max + margins)
    return code_indices[~is_plausible]


def detect_faults(power_kw: Floats, step_s: int, info: SiteInfo, *, is_submeter: bool = False) -> tuple[Ints, Bools]:
    """Return each interval's `Fault` or zero, and a non-causal mask that covers each stuck run from its start.

    `is_submeter` means that `power_kw` is one of several meters of the site. The site's capacity then does not apply,
    and longer constant runs are accepted.
    """
    faults = np.zeros(len(power_kw), np.uint8)
    is_stuck = np.zeros(len(power_kw), bool)
    is_observed = np.isfinite(power_kw)
    if np.count_nonzero(is_observed):
        # Days are counted from the first reading, so that the result is independent of the start of the grid.
        span = slice(int(is_observed.argmax()), None)
        _mark_faults(power_kw[span], step_s, info, is_submeter, faults[span], is_stuck[span])
    return faults, is_stuck


def is_ordinary_load(power_kw: Floats, start_index: int, step_s: int) -> bool:
    """Return True only if the readings of a load from `start_index` on change nothing in `detect_faults`.

    They must be finite, and the one before them must have no fault.
    """
    length_limit = _get_base_length_limit(step_s)
    values_kw = power_kw[max(start_index - length_limit - 1, 0) :].tolist()
    return len(values_kw) - len(power_kw) + start_index > length_limit and all(
        abs(values_kw[index]) <= max(_SPIKE_FLOOR_KW, _SPIKE_FACTOR / 2 * abs(values_kw[index - 1]))
        and values_kw[index - length_limit : index].count(values_kw[index - 1]) < length_limit
        for index in range(length_limit + 1, len(values_kw))
    )


def _mark_faults(
    power_kw: Floats, step_s: int, info: SiteInfo, is_submeter: bool, faults: Ints, is_stuck: Bools
) -> None:
    """Write the results of `detect_faults` to `faults` and `is_stuck` in place."""
    is_pv = info.kind == "pv"
    if spike_indices := _find_spikes(np.abs(power_kw), step_s, is_pv):
        faults[spike_indices] = Fault.SPIKE
    pv_peak_kw = None
    if is_pv:
        if info.capacity_kw and not is_submeter:
            pv_peak_kw = np.full(len(power_kw), info.capacity_kw, np.float32)
            faults[_find_pv_excess(power_kw, step_s, info.capacity_kw)] = Fault.OUT_OF_RANGE
        else:
            pv_peak_kw = _compute_recent_peak(np.where(faults, 0, power_kw), step_s)
        faults[power_kw < _MIN_PV_CAPACITY_FRACTION * np.maximum(pv_peak_kw, 1)] = Fault.OUT_OF_RANGE
    valid_kw = np.where(faults, np.nan, power_kw) if np.count_nonzero(faults) else power_kw
    for start, mask_start, end in _find_stuck_runs(valid_kw, step_s, pv_peak_kw, is_submeter):
        is_stuck[start:end] = True
        faults[mask_start:end][np.isfinite(valid_kw[mask_start:end])] = Fault.STUCK


def _find_pv_excess(power_kw: Floats, step_s: int, capacity_kw: float) -> Ints:
    """Return the indices of readings too high for `capacity_kw`.

    Once such readings have persisted with varying values, the plant has been extended and they are valid.
    """
    indices = np.flatnonzero(power_kw > _MAX_PV_CAPACITY_FRACTION * capacity_kw)
    is_plausible = power_kw[indices] <= _MAX_PV_EXTENSION_FACTOR * capacity_kw
    evidence_indices = indices[is_plausible & (np.diff(power_kw[indices], prepend=0) != 0)]
    window_starts = np.searchsorted(evidence_indices, indices - FAULT_LOOKBACK_DAYS * DAY_S // step_s)
    evidence_counts = np.searchsorted(evidence_indices, indices, "right") - window_starts
    return indices[~is_plausible | (evidence_counts <= max(_LEVEL_SHIFT_DURATION_S // step_s, 4))]


def _compute_daily_peaks(values: Floats, steps_per_day: int) -> Floats:
    """Return each day's maximum; zero if it is negative or the day has no readings."""
    return np.fmax(np.fmax.reduceat(values, np.arange(0, len(values), steps_per_day)), 0)


def _compute_recent_peak(power_kw: Floats, step_s: int) -> Floats:
    """Return, for each interval, the maximum over the `FAULT_LOOKBACK_DAYS` days before its day."""
    steps_per_day = DAY_S // step_s
    daily_peaks_kw = _compute_daily_peaks(power_kw, steps_per_day)
    padded_peaks_kw = np.concatenate([np.zeros(FAULT_LOOKBACK_DAYS, np.float32), daily_peaks_kw[:-1]])
    recent_peaks_kw = sliding_window_view(padded_peaks_kw, FAULT_LOOKBACK_DAYS).max(1)  # [day]
    return np.repeat(recent_peaks_kw, steps_per_day)[: len(power_kw)]


def _find_spikes(magnitude_kw: Floats, step_s: int, is_pv: bool) -> list[int]:
    """Return the indices of readings above `_SPIKE_FACTOR` times the recent peak.

    Once such readings persist with distinct values, they are a level shift and are no longer spikes.
    """
    if not np.count_nonzero(magnitude_kw > _SPIKE_FLOOR_KW):
        return []
    steps_per_day = DAY_S // step_s
    daily_peaks_kw = _compute_daily_peaks(magnitude_kw, steps_per_day).tolist()
    max_streak_length = max(_LEVEL_SHIFT_DURATION_S // step_s, 4)
    spike_indices: list[int] = []
    streak_values_kw: set[float] = set()
    for day, peak_kw in enumerate(daily_peaks_kw):
        if peak_kw <= _SPIKE_FLOOR_KW or (day and peak_kw <= _SPIKE_FACTOR * daily_peaks_kw[day - 1]):
            continue
        recent_peak_kw = max(daily_peaks_kw[max(day - FAULT_LOOKBACK_DAYS, 0) : day], default=0)
        # The first daytime output of a PV plant can be any multiple of its night-time readings.
        if peak_kw <= _SPIKE_FACTOR * recent_peak_kw or (is_pv and (day < 2 or not recent_peak_kw)):
            continue
        daily_peaks_kw[day] = 0  # Recomputed below without the spikes.
        day_start = day * steps_per_day
        for index, value_kw in enumerate(magnitude_kw[day_start : day_start + steps_per_day].tolist(), day_start):
            if recent_peak_kw and value_kw > max(_SPIKE_FACTOR * recent_peak_kw, _SPIKE_FLOOR_KW):
                if not spike_indices or index - spike_indices[-1] > 2:
                    streak_values_kw.clear()
                streak_values_kw.add(value_kw)
                if len(streak_values_kw) <= max_streak_length:
                    spike_indices.append(index)
                    continue
            if value_kw > daily_peaks_kw[day]:
                daily_peaks_kw[day], recent_peak_kw = value_kw, max(recent_peak_kw, value_kw)
    return spike_indices


def _get_base_length_limit(step_s: int) -> int:
    """Return the length up to which no run of one repeated value is stuck."""
    return max(6 * _HOUR_S // step_s, 8)


def _find_stuck_runs(power_kw: Floats, step_s: int, pv_peak_kw: Floats | None, is_submeter: bool) -> list[_StuckRun]:
    """Return the runs of one repeated value that are abnormally long for this series. `pv_peak_kw` is None for load."""
    steps_per_day = DAY_S // step_s
    base_length_limit = _get_base_length_limit(step_s)
    is_repeat = power_kw[1:] == power_kw[:-1]
    if b"\1" * base_length_limit not in is_repeat.tobytes():
        return []
    starts, ends = find_runs(is_repeat)  # [run]
    ends = ends + 1
    is_long = ends - starts > base_length_limit // 2
    starts, ends = starts[is_long], ends[is_long]
    lengths = ends - starts
    length_limits = np.full(len(starts), max(steps_per_day, base_length_limit) if is_submeter else base_length_limit)
    if pv_peak_kw is not None:
        # An inverter may clip for hours, and snow may cover an array for days.
        is_idle = power_kw[starts] <= 0.02 * pv_peak_kw[starts]
        length_limits = np.maximum(length_limits, np.where(is_idle, 3 * steps_per_day, steps_per_day // 2))
    length_limits = np.where(starts < 3 * steps_per_day, np.maximum(length_limits, steps_per_day), length_limits)
    stuck_runs = []
    for run_index in np.flatnonzero(lengths > length_limits):
        start, end = int(starts[run_index]), int(ends[run_index])
        lookback_start = max(start - FAULT_LOOKBACK_DAYS * steps_per_day, 0)
        if is_submeter and (
            start == 0 or abs(power_kw[start]) <= np.nanmean(np.abs(power_kw[lookback_start : start + 1])) / 2
        ):
            continue  # A vacant home.
        # Street lights and low-resolution meters have constant runs every day. The third-longest recent run sets the
        # limit, so that two earlier faults do not raise it.
        recent_runs = slice(int(np.searchsorted(ends, lookback_start, "right")), run_index)
        longest_lengths = np.sort(lengths[recent_runs])[-3:]
        typical_length = int(longest_lengths[0]) if len(longest_lengths) == 3 else 0
        length_limit = max(int(length_limits[run_index]), 2 * typical_length)
        if start == 0:
            # A leading run is never masked, because only a later change shows that the series is not constant.
            if end < len(power_kw):
                stuck_runs.append(_StuckRun(start, end, end))
        elif end - start > length_limit:
            stuck_runs.append(_StuckRun(start, start + length_limit, end))
    return stuck_runs
