"""Merges a register's rows, from any number of files and in any order, and converts them to intervals of mean power."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import Fault
from commonwatt.core.time_zones import format_iso_utc
from commonwatt.errors import ReadingsError
from commonwatt.readings import limits
from commonwatt.readings.cleaning.fault_detection import find_error_codes
from commonwatt.readings.raw_channels import RawChannel
from commonwatt.readings.resampling import counters
from commonwatt.readings.resampling.interval_detection import (
    SamplingInterval,
    find_coarser_periods,
    infer_phase_s,
    infer_sampling_interval,
    infer_variable_durations,
)

MIN_GRID_STEP_S = 60
MIN_STEP_EVIDENCE_COUNT = 24
"""A register with more timestamps than this determines its own step."""
_YEAR_S = 366 * DAY_S
_MAX_HOLD_S = 3600
_MAX_CONFLICT_EXAMPLES = 3
_MIN_STEP_TIME_FRACTION = 0.1
"""A longer step that covers less of a register's time does not determine the step of the grid."""


@dataclass
class DuplicateStats:
    """Counts of repeated timestamps, accumulated over the registers of one site."""

    duplicate_count: int = 0
    """Rows that repeat both the timestamp and the value of another row."""
    conflict_count: int = 0
    """Timestamps that have different values."""
    timestamp_count: int = 0
    conflict_examples: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Register:
    """Sorted, distinct timestamps with their values in kW or kWh."""

    channel: RawChannel
    """The first of the merged channels, for its metadata."""
    timestamps_s: Ints
    values: Floats
    faults: Ints
    sampling: SamplingInterval | None


@dataclass(frozen=True)
class PowerIntervals:
    """The mean power of one register over sorted intervals."""

    channel: RawChannel
    start_s: Ints
    duration_s: int | Ints
    power_kw: Floats
    faults: Ints
    step_s: int
    """The shortest grid step that these intervals can be resampled to."""
    is_irregular: bool = False


def merge_channels(channels: list[RawChannel], stats: DuplicateStats) -> list[Register]:
    """Merge the channels of each register, and update `stats`. Duplicate rows count once; conflicts are a fault."""
    channels_by_register = defaultdict(list)
    for channel in channels:
        key = channel.meter or "", channel.register, channel.sign, channel.quantity, channel.label, channel.step_s or 0
        channels_by_register[key].append(channel)
    return [_merge_register_channels(channels_by_register[key], stats) for key in sorted(channels_by_register)]


def _merge_register_channels(channels: list[RawChannel], stats: DuplicateStats) -> Register:
    first_channel = channels[0]
    if len(channels) == 1:
        timestamps_s, values = first_channel.timestamps_s, first_channel.values
        kilo_scales = np.full(len(values), first_channel.kilo_scale)
    else:
        timestamps_s = np.concatenate([channel.timestamps_s for channel in channels])
        values = np.concatenate([channel.values for channel in channels])
        kilo_scales = np.concatenate([np.full(len(channel.values), channel.kilo_scale) for channel in channels])
    order = None  # Stays None if the timestamps are strictly increasing, and hence distinct.
    if not (timestamps_s[1:] > timestamps_s[:-1]).all():
        order = np.argsort(timestamps_s, kind="stable")
        timestamps_s, values, kilo_scales = timestamps_s[order], values[order], kilo_scales[order]
    # The step is inferred before rows without a value are dropped, because their timestamps also show it.
    distinct_s = timestamps_s if order is None else timestamps_s[_find_group_starts(timestamps_s)]
    declared_step_s = first_channel.step_s
    sampling = SamplingInterval(declared_step_s, True) if declared_step_s else infer_sampling_interval(distinct_s)
    if not (is_finite := np.isfinite(values)).all():
        timestamps_s, values, kilo_scales = timestamps_s[is_finite], values[is_finite], kilo_scales[is_finite]
        order = None if order is None else order[is_finite]
    faults: Ints = np.zeros(len(values), np.uint8)
    if len(values):
        faults[find_error_codes(values)] = Fault.ERROR_CODE
        if any(channel.kilo_scale != 1 for channel in channels):
            values = values * kilo_scales
        if order is not None:
            timestamps_s, values, faults = _deduplicate_timestamps(channels, order, timestamps_s, values, faults, stats)
    stats.timestamp_count += len(timestamps_s)
    return Register(first_channel, timestamps_s, values, faults, sampling)


def _find_group_starts(sorted_timestamps_s: Ints) -> Ints:
    """Return the index of the first occurrence of each distinct timestamp."""
    return np.flatnonzero(np.diff(sorted_timestamps_s, prepend=sorted_timestamps_s[0] - 1))


def _deduplicate_timestamps(
    channels: list[RawChannel], order: Ints, timestamps_s: Ints, values: Floats, faults: Ints, stats: DuplicateStats
) -> tuple[Ints, Floats, Ints]:
    """Return one timestamp, value and fault per distinct timestamp, and update `stats`.

    `order` maps each sorted row to its index in the concatenated `channels`.
    """
    group_starts = _find_group_starts(timestamps_s)
    if len(group_starts) == len(timestamps_s):
        return timestamps_s, values, faults
    minima, maxima = np.minimum.reduceat(values, group_starts), np.maximum.reduceat(values, group_starts)
    is_conflict = ~np.isclose(minima, maxima, rtol=1e-6, atol=1e-9)
    group_sizes = np.diff(group_starts, append=len(timestamps_s))
    stats.duplicate_count += int((group_sizes - 1)[~is_conflict].sum())
    stats.conflict_count += int(is_conflict.sum())
    for group in np.flatnonzero(is_conflict)[: max(_MAX_CONFLICT_EXAMPLES - len(stats.conflict_examples), 0)]:
        start = group_starts[group]
        group_values = values[start : start + group_sizes[group]]
        extremes = " and ".join(
            f"{values[row]:g} in {_format_row_location(channels, order[row])}"
            for row in (start + group_values.argmin(), start + group_values.argmax())
        )
        stats.conflict_examples.append(f"{format_iso_utc(timestamps_s[start])} is {extremes}")
    faults = np.where(is_conflict, Fault.CONFLICTING_ROWS, np.maximum.reduceat(faults, group_starts)).astype(np.uint8)
    return timestamps_s[group_starts], np.where(is_conflict, (minima + maxima) / 2, minima), faults


def _format_row_location(channels: list[RawChannel], index: int) -> str:
    """Return the file and row number of the value at `index` in the concatenated `channels`."""
    for channel in channels:
        if index < len(channel.values):
            break
        index -= len(channel.values)
    return channel.source if channel.rows is None else f"{channel.source}, row {channel.rows[index]}"


def find_dominant_sampling_interval(registers: list[Register]) -> SamplingInterval | None:
    """Return the sampling interval with the most readings in `registers`; the shorter one in a tie."""
    weights: Counter[SamplingInterval] = Counter()
    for register in registers:
        if register.sampling:
            weights[register.sampling] += len(register.timestamps_s) + 1
    return max(weights, key=lambda sampling: (weights[sampling], -sampling.step_s), default=None)


def check_time_span(site_name: str, source: str, timestamps_s: Ints, step_s: int) -> None:
    """Raise `ReadingsError` if the sorted `timestamps_s` have outliers, or need a disproportionately large grid."""
    span_s = int(timestamps_s[-1] - timestamps_s[0])
    max_length = limits.GRID_ALLOWANCE_INTERVALS + limits.MAX_INTERVALS_PER_READING * len(timestamps_s)
    has_outliers = (
        len(timestamps_s) > 20 and max(timestamps_s[3] - timestamps_s[0], timestamps_s[-1] - timestamps_s[-4]) > _YEAR_S
    )
    if span_s > limits.MAX_SPAN_YEARS * _YEAR_S or span_s // step_s > max_length or has_outliers:
        gap_index = int(np.diff(timestamps_s).argmax())
        gap_start, gap_end = map(format_iso_utc, timestamps_s[gap_index : gap_index + 2])
        raise ReadingsError(
            f"{source}: site {site_name!r} has no reading between {gap_start} and {gap_end}, and "
            f"may span at most {limits.MAX_SPAN_YEARS} years with a reading in every "
            f"{limits.MAX_INTERVALS_PER_READING} intervals; correct or remove the stray timestamps."
        )


def to_power_intervals(register: Register, site_sampling: SamplingInterval, utc_offset_s: int) -> PowerIntervals:
    """Convert `register` to mean power. `site_sampling` applies if it has too few readings to infer a step from."""
    channel, timestamps_s, values, faults = register.channel, register.timestamps_s, register.values, register.faults
    has_own_step = channel.step_s or len(timestamps_s) > MIN_STEP_EVIDENCE_COUNT
    sampling = register.sampling if register.sampling and has_own_step else site_sampling
    if sampling.step_s >= DAY_S > site_sampling.step_s:  # A tariff that applies to one interval per day.
        sampling = site_sampling
    if channel.quantity == "counter":
        return _convert_counter_to_power(register, max(sampling.step_s, MIN_GRID_STEP_S), utc_offset_s)
    step_s, is_end_labeled = sampling.step_s, channel.label == "end"
    duration_s: int | Ints = step_s
    if not sampling.regular:
        duration_s = _compute_hold_durations(register, step_s, is_end_labeled)
    elif timestamps_s[0] % min(step_s, 60) or not (np.diff(timestamps_s) == step_s).all():
        energies_kwh = np.where(faults, 0, values) if channel.quantity == "energy" else None
        durations_s = (
            None if channel.step_s else infer_variable_durations(timestamps_s, step_s, is_end_labeled, energies_kwh)
        )
        if durations_s is None:
            timestamps_s, values, faults = _round_timestamps_to_step(register, step_s, utc_offset_s)
        else:
            steps_s, counts = np.unique(durations_s, return_counts=True)
            is_common = steps_s * counts >= _MIN_STEP_TIME_FRACTION * durations_s.sum()
            duration_s, step_s = durations_s, int(steps_s[is_common].max(initial=step_s))
    power_kw = values if channel.quantity == "power" else values * (3600 / duration_s)
    start_s = timestamps_s - duration_s if is_end_labeled else timestamps_s
    return PowerIntervals(
        channel, start_s, duration_s, power_kw, faults, max(step_s, MIN_GRID_STEP_S), not sampling.regular
    )


def _convert_counter_to_power(register: Register, step_s: int, utc_offset_s: int) -> PowerIntervals:
    is_valid = register.faults == 0
    timestamps_s, total_kwh = register.timestamps_s[is_valid], register.values[is_valid].astype(np.float64)
    if not len(timestamps_s):
        return PowerIntervals(register.channel, timestamps_s, step_s, total_kwh, register.faults[:0], step_s)
    phase_s = infer_phase_s(timestamps_s, step_s, utc_offset_s)
    start_s, energy_kwh, faults = counters.compute_interval_energies(timestamps_s, total_kwh, step_s, phase_s)
    grid_step_s = step_s
    # A period with a longer step, such as Home Assistant's hourly statistics before its states, is not a gap.
    for first_s, last_s, period_step_s in find_coarser_periods(timestamps_s, step_s):
        faults[(start_s >= first_s) & (start_s < last_s) & (faults == Fault.COUNTER_GAP)] = 0
        if last_s - first_s >= _MIN_STEP_TIME_FRACTION * step_s * len(start_s):
            grid_step_s = max(grid_step_s, period_step_s)
    return PowerIntervals(register.channel, start_s, step_s, energy_kwh * (3600 / step_s), faults, grid_step_s)


def _compute_hold_durations(register: Register, step_s: int, is_end_labeled: bool) -> Ints:
    """Return how many seconds each value of an irregular register holds: up to the adjacent reading, with a limit."""
    spacings_s = np.diff(register.timestamps_s)
    edge_spacing_s = np.median(spacings_s) if len(spacings_s) else step_s
    spacings_s = np.insert(spacings_s, 0 if is_end_labeled else len(spacings_s), edge_spacing_s)
    # Zero may hold for a day, because a change-of-value log of a PV plant has no rows at night.
    return np.minimum(spacings_s, np.where(register.values == 0, DAY_S, max(_MAX_HOLD_S, 2 * step_s)))


def _round_timestamps_to_step(register: Register, step_s: int, utc_offset_s: int) -> tuple[Ints, Floats, Ints]:
    """Return timestamps, values and faults with jitter removed. Colliding powers are averaged; energies are summed."""
    phase_s = infer_phase_s(register.timestamps_s, step_s, utc_offset_s)
    timestamps_s = (register.timestamps_s + (step_s // 2 - phase_s)) // step_s * step_s + phase_s
    if (timestamps_s[1:] > timestamps_s[:-1]).all():
        return timestamps_s, register.values, register.faults
    group_starts = _find_group_starts(timestamps_s)
    values = np.add.reduceat(register.values, group_starts)
    if register.channel.quantity == "power":
        values = values / np.diff(group_starts, append=len(timestamps_s))
    return timestamps_s[group_starts], values, np.maximum.reduceat(register.faults, group_starts)
