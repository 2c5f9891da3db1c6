"""Infers the sampling interval and phase of sorted, distinct timestamps."""

from dataclasses import dataclass

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S

_STANDARD_STEPS_S = np.array([1, 2, 5, 10, 15, 20, 30, 60, 120, 180, 240, 360, 480, 720, 1440]) * 60
_MIN_IRREGULAR_STEP_S = 900
_JITTER_TOLERANCE = 0.1
_MIN_MATCHING_FRACTION = 0.8
_MIN_SEGMENT_LENGTH = 24
"""At least this many consecutive equal spacings indicate a change of step; fewer indicate gaps."""
_MIN_ENERGY_SEGMENT_LENGTH = 6
"""The size of energy values shows their interval, so that fewer spacings suffice."""
_MIN_RESUMED_SEGMENT_LENGTH = 3
_MAX_PERIODIC_LOSS_S = 3 * DAY_S
_REFERENCE_DAYS = np.array([*range(-7, 0), *range(1, 8)])


@dataclass(frozen=True)
class SamplingInterval:
    step_s: int
    regular: bool
    """False for irregular timestamps, as in a change-of-value log; `step_s` is then the step to average over."""


def infer_sampling_interval(timestamps_s: Ints) -> SamplingInterval | None:
    """Return the sampling interval of `timestamps_s`, or None if there are fewer than two."""
    if len(timestamps_s) < 2:
        return None
    spacings_s = np.diff(timestamps_s)
    shortest_s = int(spacings_s.min())
    if DAY_S % shortest_s == 0 and 2 * np.count_nonzero(spacings_s == shortest_s) > len(spacings_s):
        return SamplingInterval(shortest_s, regular=True)
    spacings_s = spacings_s[:: len(spacings_s) // 100_000 + 1]
    if (median_s := int(np.median(spacings_s))) > 2 * DAY_S:
        return SamplingInterval(median_s, regular=True)
    unique_spacings_s, counts = np.unique(spacings_s, return_counts=True)
    shortest_common_s = int(unique_spacings_s[counts >= counts.max() / 2][0])
    log_distances = np.abs(np.log(_STANDARD_STEPS_S / np.quantile(spacings_s, 0.4)))
    nearest_standard_s = int(_STANDARD_STEPS_S[log_distances.argmin()])
    candidates: list[tuple[int, float]] = [(shortest_common_s, 0)]  # (step_s, tolerance as a fraction of the step)
    # If a meter omits zeros, the step may be rarer than its multiples.
    divisor_s = int(np.gcd.reduce(unique_spacings_s))
    if counts[unique_spacings_s == divisor_s].sum() > len(spacings_s) / 20:
        candidates.append((divisor_s, 0))
    candidates.append((nearest_standard_s, _JITTER_TOLERANCE))
    for step_s, tolerance in candidates:
        nearest_multiples_s = np.maximum(np.round(spacings_s / step_s), 1) * step_s
        is_match = np.abs(spacings_s - nearest_multiples_s) <= tolerance * step_s
        if DAY_S % step_s == 0 and step_s % 60 == 0 and is_match.mean() >= _MIN_MATCHING_FRACTION:
            return SamplingInterval(step_s, regular=True)
    return SamplingInterval(max(_MIN_IRREGULAR_STEP_S, nearest_standard_s), regular=False)


def infer_variable_durations(
    timestamps_s: Ints, step_s: int, is_end_labeled: bool, energies_kwh: Floats | None
) -> Ints | None:
    """Return each interval's duration in seconds if some segment has a step other than `step_s`, else None.

    `energies_kwh` holds the value at each of `timestamps_s`, or is None if the values are power.
    """
    spacings_s = np.diff(timestamps_s)
    run_starts = np.flatnonzero(np.diff(spacings_s, prepend=0))
    run_lengths = np.diff(run_starts, append=len(spacings_s))
    run_steps_s = spacings_s[run_starts]
    run_spans_s = run_lengths * run_steps_s
    is_standard = (run_steps_s <= 3600) & np.isin(run_steps_s, _STANDARD_STEPS_S)
    # Lost readings cannot shorten a spacing, so a shorter step needs to fill only one interval of `step_s`.
    is_subdivision = (run_steps_s < step_s) & (step_s % run_steps_s == 0) & (run_spans_s >= step_s)
    is_segment = is_standard & ((run_lengths >= _MIN_SEGMENT_LENGTH) | is_subdivision)
    if energies_kwh is not None:
        is_multiple = is_standard & (run_steps_s > step_s) & (run_steps_s % step_s == 0)
        may_be_loss = is_multiple & (run_lengths >= _MIN_ENERGY_SEGMENT_LENGTH) & (run_spans_s <= _MAX_PERIODIC_LOSS_S)
        for run in np.flatnonzero(may_be_loss):
            rows = run_starts[run] + is_end_labeled + np.arange(run_lengths[run])
            if ratio := _compute_energy_ratio(timestamps_s, energies_kwh, rows, step_s):
                is_segment[run] = ratio**2 > run_steps_s[run] / step_s
    if not (run_steps_s[is_segment] != step_s).any():
        return None
    is_segment |= (run_steps_s == step_s) & (run_lengths >= _MIN_RESUMED_SEGMENT_LENGTH)
    segment_starts = run_starts[is_segment] + is_end_labeled
    segment_indices = np.maximum(np.searchsorted(segment_starts, np.arange(len(timestamps_s)), "right") - 1, 0)
    max_durations_s = np.pad(spacings_s, (1, 0) if is_end_labeled else (0, 1), "edge")
    return np.minimum(run_steps_s[is_segment][segment_indices], max_durations_s)


def find_coarser_periods(timestamps_s: Ints, step_s: int) -> list[tuple[int, int, int]]:
    """Return the first time, the last time and the step of each long run at a multiple of `step_s`, up to an hour."""
    spacings_s = np.diff(timestamps_s)
    run_starts = np.flatnonzero(np.diff(spacings_s, prepend=0))
    run_ends, run_steps_s = np.append(run_starts[1:], len(spacings_s))[: len(run_starts)], spacings_s[run_starts]
    is_coarser = (run_steps_s > step_s) & (run_steps_s % step_s == 0) & (3600 % run_steps_s == 0)
    runs = np.flatnonzero(is_coarser & (run_ends - run_starts >= _MIN_SEGMENT_LENGTH))
    return [
        (int(timestamps_s[run_starts[run]]), int(timestamps_s[run_ends[run]]), int(run_steps_s[run])) for run in runs
    ]


def _compute_energy_ratio(timestamps_s: Ints, energies_kwh: Floats, rows: Ints, step_s: int) -> float | None:
    """Return the size of `energies_kwh[rows]` relative to intervals of `step_s` at the same times on nearby days.

    It is near 1 if the readings between `rows` are lost. Return None if there is nothing to compare.
    """
    reference_s = timestamps_s[rows] + DAY_S * _REFERENCE_DAYS[:, None]  # [day, row]
    indices = np.minimum(np.searchsorted(timestamps_s, reference_s), len(timestamps_s) - 2)
    is_reference = (timestamps_s[indices] == reference_s) & (timestamps_s[indices + 1] == reference_s + step_s)
    reference_kwh = float((np.abs(energies_kwh[indices]) * is_reference).sum())
    return float((np.abs(energies_kwh[rows]) * is_reference).sum()) / reference_kwh if reference_kwh else None


def infer_phase_s(timestamps_s: Ints, step_s: int, utc_offset_s: int) -> int:
    """Return the most common value of `timestamps_s` modulo `step_s`, rounded to the minute.

    If fewer than half of the timestamps share a phase, return the phase of the local clock.
    """
    phases_s, counts = np.unique(timestamps_s[:: len(timestamps_s) // 200 + 1] % step_s, return_counts=True)
    if 2 * counts.max() < counts.sum():
        return -utc_offset_s % step_s
    mode_s = int(phases_s[counts.argmax()])
    return mode_s if step_s < 60 else round(mode_s / 60) * 60 % step_s
