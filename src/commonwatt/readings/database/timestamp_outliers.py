"""Exclusion of misdated rows from a site's series. The rows remain stored, and count once enough others adjoin them."""

import numpy as np

from commonwatt.core.arrays import Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.readings import limits

_MAX_GAP_WITHIN_SEGMENT_S = 30 * DAY_S
_MAX_GAP_BETWEEN_SEGMENTS_S = 2 * 365 * DAY_S
_MIN_SEGMENT_LENGTH = 12


def find_history_bounds_s(timestamps_s: Ints, step_s: int) -> tuple[int, int]:
    """Return the first and the last of the sorted, distinct `timestamps_s` that are not outliers.

    Long gaps split the timestamps into segments. The history ends with the last segment that is not short, and extends
    backward over such segments while its grid stays within the size limit.
    """
    segments = np.split(timestamps_s, np.flatnonzero(np.diff(timestamps_s) > _MAX_GAP_WITHIN_SEGMENT_S) + 1)
    min_length = min(_MIN_SEGMENT_LENGTH, max(map(len, segments)))
    *earlier_segments, last_segment = (segment for segment in segments if len(segment) >= min_length)
    first_s, last_s, timestamp_count = last_segment[0], last_segment[-1], len(last_segment)
    for segment in reversed(earlier_segments):
        timestamp_count += len(segment)
        max_grid_length = limits.GRID_ALLOWANCE_INTERVALS + limits.MAX_INTERVALS_PER_READING * timestamp_count
        if first_s - segment[-1] > _MAX_GAP_BETWEEN_SEGMENTS_S or (last_s - segment[0]) // step_s > max_grid_length:
            break
        first_s = segment[0]
    return int(first_s), int(last_s)
