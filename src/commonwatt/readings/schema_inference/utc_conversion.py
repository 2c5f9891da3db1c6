"""Convert a timeline's wall-clock times to Unix times, once the site's time zone is known."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.time_zones import find_nonexistent_times, get_utc_offsets_s, to_utc
from commonwatt.readings.conventions import ConventionResolver, Guess
from commonwatt.readings.raw_channels import Assumption, IntervalLabel
from commonwatt.readings.schema_inference.datetime_parsing import MISSING_TIME, is_missing_time
from commonwatt.readings.schema_inference.row_groups import RowSelection
from commonwatt.readings.schema_inference.timeline import Timeline
from commonwatt.readings.schema_inference.vendor_layouts import NATIVE_LAYOUT, VendorLayout

_NOON_S = DAY_S // 2


@dataclass(frozen=True)
class UtcTimestamps:
    timestamp_s: Ints
    kept_rows: RowSelection
    """The requested rows that are not padding, as indices into the request. Each has an element of `timestamp_s`."""
    assumptions: list[Assumption]


class _LabelEvidence(NamedTuple):
    first_s: int
    last_s: int
    starts_after_one_step: bool
    """Whether the first time is one step, of at most an hour, after midnight."""
    row_count: int
    is_native: bool
    source: str

    @property
    def implies_end_labels(self) -> bool:
        has_common_step = not self.is_native and round(self.first_s % DAY_S / 60) in (15, 30)
        return self.starts_after_one_step and (has_common_step or (self.last_s + 1) % DAY_S <= 1)


def infer_interval_label(
    timeline: Timeline, layout: VendorLayout, label_option: IntervalLabel | None, resolver: ConventionResolver
) -> tuple[IntervalLabel, list[Assumption]]:
    """Return whether the timestamps are interval starts or ends.

    `label_option` (`--label`) takes precedence, except for slots. If nothing declares the label, days that run from
    00:15 to 00:00 imply interval ends.
    """
    is_native = layout is NATIVE_LAYOUT
    declared_label = timeline.label if timeline.slot_s else label_option or timeline.label or layout.label
    if timeline.label and not (timeline.slot_s or label_option):  # Part of a day lacks the 24:00 that declares it.
        resolver.resolve_by_vote("timestamp label", Guess(timeline.label, is_conclusive=True))
    if declared_label or (is_native and timeline.offset_s is not None):
        return declared_label or "start", []
    first_s, last_s = int(timeline.wall_s.min()), int(timeline.wall_s.max())
    step_s = round(first_s % DAY_S / 60) * 60  # if the first timestamp ends the first interval of its day
    starts_after_one_step = 0 < step_s <= 3600 and bool(
        timeline.wall_s.min(where=timeline.wall_s > first_s, initial=last_s) == first_s + step_s
    )
    evidence = _LabelEvidence(
        first_s, last_s, starts_after_one_step, len(timeline.wall_s), is_native, timeline.table.source
    )
    guess = resolver.resolve("timestamp label", _infer_label_from_days, evidence)
    return guess.value, list(guess.assumptions)


def _infer_label_from_days(tables: list[_LabelEvidence]) -> Guess:
    """Infer interval ends if `tables` imply them as a whole, or if those that do hold most of the rows."""
    whole = min(tables)._replace(last_s=max(table.last_s for table in tables))
    end_tables = [table for table in tables if table.implies_end_labels]
    has_majority = 2 * sum(table.row_count for table in end_tables) > sum(table.row_count for table in tables)
    if whole.implies_end_labels or has_majority:
        example = whole if whole.implies_end_labels else end_tables[0]
        hour, minute = divmod(round(example.first_s % DAY_S / 60), 60)
        cause = f"{example.source}: the first day starts at {hour:02}:{minute:02}"
        message = f"{cause}, so timestamps are read as interval ends; override with --label."
        return Guess("end", assumptions=[Assumption(message, is_overridable=True)])
    message = "Timestamps are read as interval starts by default; override with --label end."
    return Guess("start", assumptions=[] if whole.is_native else [Assumption(message, is_overridable=True)])


def convert_rows_to_utc(
    timeline: Timeline,
    rows: RowSelection,
    values: Floats | None,
    timezone: str | None,
    resolver: ConventionResolver | None = None,
) -> UtcTimestamps:
    """Return the Unix times of `rows`, with `timezone` applied to those that have no UTC offset.

    `values` has one reading per row of `rows`, and is used to drop padding rows. If it is None, all rows are kept.
    """
    wall_s, source = np.ascontiguousarray(timeline.wall_s[rows]), timeline.table.source
    offset_s = timeline.get_utc_offsets(rows)
    if timeline.standard_offset_s is not None and timezone:
        monthly_s = timeline.wall_s[0] + 30 * DAY_S * np.arange(12)
        if timeline.standard_offset_s not in get_utc_offsets_s(monthly_s, timezone):
            offset_s = timeline.standard_offset_s
    if offset_s is not None and not isinstance(offset_s, np.ndarray):
        return UtcTimestamps(wall_s - offset_s if offset_s else wall_s, slice(None), [])
    is_naive = np.array(True) if offset_s is None else is_missing_time(offset_s)
    if offset_s is not None and not is_naive.any():
        return UtcTimestamps(wall_s - offset_s, slice(None), [])
    assumptions = []
    timezone = timeline.get_row_timezone(rows) or timezone
    if timezone is None:
        cause = f"{source}: the timestamps have no time zone (inspect shows them as UTC)"
        assumptions.append(Assumption(f"{cause}; give --timezone, such as Europe/Brussels.", unsafe=True))
        timezone = "UTC"

    kept_rows: RowSelection = slice(None)
    dst_slot_s = None
    if values is not None:
        if timeline.slot_s:
            dst_slot_s = _compute_dst_slot_timestamps(wall_s, np.isfinite(values), timeline.slot_s, timezone)
        is_padding = _find_padding_rows(wall_s, values, timezone, dst_slot_s, has_slots=bool(timeline.slot_s))
        if is_padding is not None:
            kept_rows = np.flatnonzero(~is_padding)
            if not len(kept_rows):
                return UtcTimestamps(wall_s[:0], kept_rows, assumptions)

    # Slots that are already resolved go through `to_utc` as noon, when no DST transition occurs.
    local_s = wall_s
    if dst_slot_s is not None:
        local_s = np.where(is_missing_time(dst_slot_s), wall_s, wall_s // DAY_S * DAY_S + _NOON_S)
    timestamp_s, ignores_dst = to_utc(local_s[kept_rows], timezone)
    if resolver and values is not None:
        # Zeros in the skipped hour may be padding, so they are no evidence about the layout's other files.
        is_evident = ignores_dst and np.nan_to_num(values[find_nonexistent_times(wall_s, timezone)]).any()
        guess = Guess(True, is_conclusive=True) if is_evident else Guess(None)
        if resolver.resolve_by_vote("standard time flag", guess).value and not ignores_dst:
            monthly_s = wall_s[0] + 30 * DAY_S * np.arange(12)
            timestamp_s = wall_s[kept_rows] - get_utc_offsets_s(monthly_s, timezone).min()
    if dst_slot_s is not None:
        timestamp_s = np.where(is_missing_time(dst_slot_s[kept_rows]), timestamp_s, dst_slot_s[kept_rows])
    if ignores_dst:
        offset_hours = (local_s[kept_rows][0] - timestamp_s[0]) / 3600
        cause = (
            f"{source} has times that {timezone} skips when daylight saving time starts, "
            f"so it is read as UTC{offset_hours:+g} all year"
        )
        assumptions.append(Assumption(f"{cause}; remove those rows if its clock does change."))
    if isinstance(offset_s, np.ndarray):
        timestamp_s = np.where(is_naive[kept_rows], timestamp_s, (wall_s - offset_s)[kept_rows])
    return UtcTimestamps(timestamp_s, kept_rows, assumptions)


def _find_padding_rows(
    wall_s: Ints, values: Floats, timezone: str, dst_slot_s: Ints | None, has_slots: bool
) -> Bools | None:
    """Mask the rows that only pad a day to a fixed length, or return None if there are none.

    These are empty slots, and the hour that is skipped when DST starts if its `values` are all empty or zero.
    """
    nonexistent_rows = find_nonexistent_times(wall_s, timezone)
    if dst_slot_s is not None:
        nonexistent_rows = nonexistent_rows[is_missing_time(dst_slot_s[nonexistent_rows])]
    if not len(nonexistent_rows) and not has_slots:
        return None
    is_padding = np.isnan(values) & has_slots
    if len(nonexistent_rows):
        # A PV plant's zeros at night may be real, so outside slots zeros are padding only after nonzero readings.
        preceding_values = values[max(nonexistent_rows[0] - 4, 0) : nonexistent_rows[0]]
        can_pad_with_zeros = has_slots or np.nan_to_num(preceding_values).any()
        is_zero_padded = can_pad_with_zeros and not np.nan_to_num(values[nonexistent_rows]).any()
        is_padding[nonexistent_rows] = is_zero_padded or np.isnan(values[nonexistent_rows]).all()
    return is_padding if is_padding.any() else None


def _compute_dst_slot_timestamps(wall_s: Ints, has_value: Bools, slot_s: int, timezone: str) -> Ints | None:
    """Return Unix times for the slots of DST transition days that have 23 or 25 hours of values.

    Such slots count the time elapsed since midnight, not the wall clock. The result has the shape of `wall_s`, with
    `MISSING_TIME` in all other rows; it is None if there are no such days.
    """
    row_midnight_s = wall_s // DAY_S * DAY_S  # (row,)
    midnights_s = np.unique(row_midnight_s)  # (day,)
    previous_noon_utc_s = to_utc(midnights_s - DAY_S + _NOON_S, timezone)[0]
    day_lengths_s = to_utc(midnights_s + _NOON_S, timezone)[0] - previous_noon_utc_s
    timestamp_s = np.full(len(wall_s), MISSING_TIME)
    for day in np.flatnonzero(day_lengths_s != DAY_S):
        midnight_s, day_length_s = midnights_s[day], int(day_lengths_s[day])
        elapsed_s = wall_s - midnight_s
        is_in_day = (row_midnight_s == midnight_s) & has_value
        if day_length_s > DAY_S:
            # The last slots of a 25-hour day have the same wall times as the first slots of the next day. Of each
            # duplicate, the row nearest to the end of the long day belongs to it.
            overflow_rows = np.flatnonzero((elapsed_s >= DAY_S) & (elapsed_s < day_length_s) & has_value)
            overflow_slot_count = len(np.unique(wall_s[overflow_rows]))
            has_next_day = ((row_midnight_s == midnight_s + DAY_S) & (elapsed_s >= day_length_s) & has_value).any()
            if has_next_day and len(overflow_rows) == overflow_slot_count:
                continue
            row_distances = np.abs(overflow_rows - np.flatnonzero(is_in_day).max(initial=0))
            is_in_day[overflow_rows[np.argsort(row_distances, kind="stable")[:overflow_slot_count]]] = True
        midnight_utc_s = midnight_s - get_utc_offsets_s(previous_noon_utc_s[day : day + 1], timezone)[0]
        slot_starts_s, slot_indices = np.unique(elapsed_s[is_in_day], return_inverse=True)
        if is_in_day.any() and slot_starts_s[-1] + slot_s == day_length_s:
            timestamp_s[is_in_day] = midnight_utc_s + elapsed_s[is_in_day]
        elif len(slot_starts_s) * slot_s == day_length_s:  # a 23-hour day, whichever hour the file omits
            timestamp_s[is_in_day] = midnight_utc_s + slot_indices * slot_s
    return None if is_missing_time(timestamp_s).all() else timestamp_s
