"""The intervals of an output step on a site's local clock, and the averaging of a forecast over them."""

import math

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import to_local_time_s

MAX_CLOCK_CHANGE_S = 2 * 3600
_UTC_OFFSET_RESOLUTION_S = 900


def compute_local_edges_s(start_s: int, end_s: int, step_s: int, timezone: str) -> Ints:
    """Return the times at which the local clock enters a new multiple of `step_s`, which must divide a day.

    The first is at or before `start_s`, and the last is at or after `end_s`. A repeated hour has intervals of its own
    if `step_s` divides it. Otherwise the interval that contains a clock change is longer or shorter, as its day is.
    """
    resolution_s, margin_s = math.gcd(step_s, _UTC_OFFSET_RESOLUTION_S), step_s + MAX_CLOCK_CHANGE_S
    time_s = np.arange((start_s - margin_s) // resolution_s - 1, (end_s + margin_s) // resolution_s + 2) * resolution_s
    local_s = to_local_time_s(time_s, timezone)
    is_edge = np.diff(np.maximum.accumulate(local_s // step_s)) > 0
    if 3600 % step_s == 0:
        is_edge |= local_s[1:] % step_s == 0
    edges_s = time_s[1:][is_edge]
    return edges_s[np.searchsorted(edges_s, start_s, "right") - 1 : np.searchsorted(edges_s, end_s) + 1]


def average_between_edges(values: Floats, edges: Floats) -> Floats:
    """Return the means of `values` [..., interval] between consecutive `edges`, which are fractional indices.

    Each value is constant over its interval. A mean that includes a NaN is NaN.
    """
    cuts = np.union1d(edges, np.arange(math.ceil(edges[0]), edges[-1]))
    segments = values[..., cuts[:-1].astype(int)] * np.diff(cuts)
    return np.add.reduceat(segments, np.searchsorted(cuts, edges[:-1]), axis=-1) / np.diff(edges)
