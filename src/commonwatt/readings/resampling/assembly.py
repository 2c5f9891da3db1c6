"""Resamples all channels of one site to a common time grid."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.time_zones import get_utc_offsets_s
from commonwatt.errors import ReadingsError
from commonwatt.readings import limits
from commonwatt.readings.raw_channels import Assumption, RawChannel, SiteInput
from commonwatt.readings.resampling import double_counting
from commonwatt.readings.resampling.grid import TimeGrid, compute_net_power
from commonwatt.readings.resampling.interval_detection import SamplingInterval
from commonwatt.readings.resampling.registers import (
    MIN_GRID_STEP_S,
    MIN_STEP_EVIDENCE_COUNT,
    DuplicateStats,
    PowerIntervals,
    Register,
    check_time_span,
    find_dominant_sampling_interval,
    merge_channels,
    to_power_intervals,
)

_DEFAULT_STEP_S = 3600
MAX_ABSOLUTE_POWER_KW = 1e15
_MAX_CONFLICT_FRACTION = 0.25
"""If a larger fraction of timestamps conflict, the rows are different series, not corrections."""
_TOLERATED_CONFLICT_COUNT = 4


class ResampledReadings(NamedTuple):
    """A site's readings before cleaning. `power_kw` and `faults` are [meter, interval]."""

    grid: TimeGrid
    meter_ids: tuple[str, ...] | None
    power_kw: Floats
    faults: Ints
    duplicate_stats: DuplicateStats
    assumptions: list[Assumption]
    aligned_channel: RawChannel | None = None
    """A channel of the site's only register, if its values are the intervals of `grid` and have shown their step."""


def resample_site(
    site: SiteInput, timezone: str, requested_step_s: int | None, trained_step_s: int | None
) -> ResampledReadings:
    """Return the net power of each meter of `site` at `requested_step_s`, `trained_step_s` or the inferred step."""
    duplicate_stats = DuplicateStats()
    registers = merge_channels(site.channels, duplicate_stats)
    inferred_sampling = find_dominant_sampling_interval(registers)
    known_step_s = requested_step_s or trained_step_s
    if trained_step_s and _is_sparse_sample(registers, trained_step_s):
        inferred_sampling = None
    assumptions = _collect_timestamp_assumptions(site.name, inferred_sampling, duplicate_stats, known_step_s)
    sampling = _resolve_sampling_interval(site, inferred_sampling, duplicate_stats.timestamp_count, known_step_s)
    min_step_s = max(sampling.step_s, MIN_GRID_STEP_S)

    registers = [register for register in registers if len(register.timestamps_s)]
    for register in registers:
        check_time_span(site.name, register.channel.source, register.timestamps_s, min_step_s)
    utc_offset_s = int(get_utc_offsets_s(registers[0].timestamps_s[:1], timezone)[0]) if registers else 0
    register_intervals = [to_power_intervals(register, sampling, utc_offset_s) for register in registers]
    register_intervals = [intervals for intervals in register_intervals if len(intervals.start_s)]
    if not register_intervals:
        grid = TimeGrid(_find_first_timestamp_s(site), known_step_s or min_step_s, 0)
        return ResampledReadings(
            grid, None, np.zeros((1, 0), np.float32), np.zeros((1, 0), np.uint8), duplicate_stats, assumptions
        )

    grid = _build_grid(site.name, register_intervals, requested_step_s, trained_step_s, utc_offset_s)
    assumptions += _check_upsampling(site.name, register_intervals, grid.step_s)
    intervals_by_meter = defaultdict(list)
    for intervals in register_intervals:
        intervals_by_meter[intervals.channel.meter or ""].append(intervals)
    _check_grid_size(site.name, grid, register_intervals, len(intervals_by_meter))
    power_kw = np.empty((len(intervals_by_meter), grid.length), np.float32)
    faults = np.empty(power_kw.shape, np.uint8)
    for meter_index, meter_intervals in enumerate(intervals_by_meter.values()):
        power_kw[meter_index], faults[meter_index] = compute_net_power(grid, meter_intervals)
    np.clip(power_kw, -MAX_ABSOLUTE_POWER_KW, MAX_ABSOLUTE_POWER_KW, out=power_kw)
    meter_ids = tuple(intervals_by_meter) if any(intervals_by_meter) else None
    aligned_channel = _find_aligned_channel(register_intervals, grid) if len(registers) == 1 else None
    readings = ResampledReadings(grid, meter_ids, power_kw, faults, duplicate_stats, assumptions, aligned_channel)
    return _resolve_double_counting(site.name, readings)


def _find_aligned_channel(register_intervals: list[PowerIntervals], grid: TimeGrid) -> RawChannel | None:
    (intervals,) = register_intervals
    has_grid_step = isinstance(intervals.duration_s, int) and intervals.duration_s == grid.step_s
    is_aligned = has_grid_step and len(intervals.start_s) > MIN_STEP_EVIDENCE_COUNT and not intervals.channel.cumulative
    return intervals.channel if is_aligned else None


def _is_sparse_sample(registers: list[Register], step_s: int) -> bool:
    """Return whether `registers` have too few readings to show a step, and all are multiples of `step_s` apart."""
    return all(
        len(register.timestamps_s) <= 3 and not (np.diff(register.timestamps_s) % step_s).any()
        for register in registers
    )


def _check_upsampling(site_name: str, register_intervals: list[PowerIntervals], step_s: int) -> list[Assumption]:
    max_duration_s = max(
        intervals.step_s if intervals.is_irregular else int(np.max(intervals.duration_s))
        for intervals in register_intervals
    )
    if max_duration_s <= step_s:
        return []
    cause = f"Site {site_name!r} has readings of {max_duration_s // 60} minutes"
    return [Assumption(f"{cause}; each is divided evenly among its intervals of {step_s // 60} minutes.")]


def _resolve_sampling_interval(
    site: SiteInput, inferred: SamplingInterval | None, timestamp_count: int, requested_step_s: int | None
) -> SamplingInterval:
    """Return `inferred`, or else the requested or the default step. Reject a step longer than a day."""
    if inferred and inferred.step_s >= DAY_S and timestamp_count <= 3 and site.channels[0].quantity == "power":
        inferred = None  # A few isolated power readings are not daily totals.
    sampling = inferred or SamplingInterval(requested_step_s or _DEFAULT_STEP_S, regular=True)
    if sampling.step_s > DAY_S:
        raise ReadingsError(
            f"{site.channels[0].source}: the readings of site {site.name!r} are {sampling.step_s / DAY_S:.0f} days "
            "apart; export them by the hour or finer, or give --date-order if day and month are swapped."
        )
    return sampling


def _find_first_timestamp_s(site: SiteInput) -> int:
    """Return the earliest timestamp of the power channels, or else of the weather channels, or else 0."""
    arrays = [channel.timestamps_s for channel in site.channels] or [channel.start_s for channel in site.weather]
    return min((int(timestamps_s.min()) for timestamps_s in arrays), default=0)


def _resolve_double_counting(site_name: str, readings: ResampledReadings) -> ResampledReadings:
    """Merge meters that replace each other, and flag a total that is given alongside its meters.

    Without the merge, cleaning would impute a decommissioned meter and add it to its replacement.
    """
    meter_ids, power_kw = readings.meter_ids, readings.power_kw
    if not meter_ids or len(meter_ids) < 2:
        return readings
    if double_counting.is_replacement_sequence(power_kw):
        newest_id = meter_ids[np.isfinite(power_kw).argmax(1).argmax()]
        message = f"The meters of site {site_name!r} do not overlap in time; each is assumed to replace the one before."
        readings.assumptions.append(Assumption(message))
        return readings._replace(
            meter_ids=(newest_id,) if newest_id else None,
            power_kw=double_counting.sum_ignoring_nan(list(power_kw))[None],
            faults=readings.faults.max(0)[None],
        )
    if "" in meter_ids:
        unnamed_index = meter_ids.index("")
        if double_counting.is_sum_of_parts(power_kw[unnamed_index], list(np.delete(power_kw, unnamed_index, 0))):
            message = (
                f"Site {site_name!r} has readings with no meter that are the sum of its meters, and would count twice; "
                "give only the total or only the meters."
            )
            readings.assumptions.append(Assumption(message, unsafe=True))
    return readings


def _collect_timestamp_assumptions(
    site_name: str, sampling: SamplingInterval | None, stats: DuplicateStats, requested_step_s: int | None
) -> list[Assumption]:
    assumptions = []
    if sampling is None and stats.timestamp_count and not requested_step_s:
        message = f"Site {site_name!r} has one timestamp, so a step of one hour is assumed; override with --step."
        assumptions.append(Assumption(message, is_overridable=True))
    if sampling and not sampling.regular and not requested_step_s:
        message = (
            f"Site {site_name!r} has irregular timestamps, so its readings are averaged over "
            f"{sampling.step_s // 60} minutes; override with --step."
        )
        assumptions.append(Assumption(message, is_overridable=True))
    if stats.conflict_count:
        unsafe = stats.conflict_count > max(_MAX_CONFLICT_FRACTION * stats.timestamp_count, _TOLERATED_CONFLICT_COUNT)
        remedy = (
            "remove the wrong rows, or give --site-column if they are different sites" if unsafe else "they are masked"
        )
        examples = "; ".join(stats.conflict_examples[: 1 if unsafe else None])
        message = f"Rows of site {site_name!r} conflict at {stats.conflict_count} timestamp(s) ({examples}); {remedy}."
        assumptions.append(Assumption(message, unsafe))
    return assumptions


def _build_grid(
    site_name: str,
    register_intervals: list[PowerIntervals],
    requested_step_s: int | None,
    trained_step_s: int | None,
    utc_offset_s: int,
) -> TimeGrid:
    """Return the shortest grid that covers all intervals.

    It is aligned with the longest register that already has its step, or else with the local clock.
    """
    step_s = math.lcm(*(intervals.step_s for intervals in register_intervals))
    fixed_duration = [intervals for intervals in register_intervals if isinstance(intervals.duration_s, int)]
    if requested_step_s:
        if any(intervals.step_s > requested_step_s for intervals in fixed_duration):
            raise ReadingsError(
                f"Site {site_name!r} has a step of {step_s // 60} minutes, longer than the requested "
                f"{requested_step_s // 60}; give a --step at least as long."
            )
        step_s = requested_step_s
    elif trained_step_s and step_s < DAY_S:
        step_s = trained_step_s
    same_step_starts_s = [intervals.start_s for intervals in fixed_duration if intervals.duration_s == step_s]
    phase_s = int(max(same_step_starts_s, key=len)[0]) if same_step_starts_s else -utc_offset_s
    first_s = min(int(intervals.start_s[0]) for intervals in register_intervals)
    end_s = max(int(intervals.start_s[-1] + np.ravel(intervals.duration_s)[-1]) for intervals in register_intervals)
    start_s = first_s - (first_s - phase_s) % step_s
    return TimeGrid(start_s, step_s, length=-((start_s - end_s) // step_s))


def _check_grid_size(
    site_name: str, grid: TimeGrid, register_intervals: list[PowerIntervals], meter_count: int
) -> None:
    """Raise `ReadingsError` if the [meter, interval] array would be far larger than the number of readings."""
    reading_count = sum(len(intervals.start_s) for intervals in register_intervals)
    max_size = 10 * limits.GRID_ALLOWANCE_INTERVALS + limits.MAX_INTERVALS_PER_READING * reading_count
    if meter_count * grid.length > max_size:
        raise ReadingsError(
            f"The {meter_count} meter(s) of site {site_name!r} fill less than one interval in "
            f"{limits.MAX_INTERVALS_PER_READING} of their common span; correct the stray timestamps, or the column of "
            "meter ids."
        )
