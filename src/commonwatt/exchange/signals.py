"""Regional signals: the revealed sums of the exchange, as time series by location."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from commonwatt.core.array_operations import replace_nan_with_zero
from commonwatt.core.arrays import Floats, Ints

EARTH_RADIUS_KM = 6371.0
LOCATION_RESOLUTION_DEG = 0.02
"""Coordinates are rounded to this grid, about 2 km, before they leave a site."""
INTERVALS_S = (900, 1800, 3600)
"""The possible lengths of a slot. Slot k starts at Unix time `k * interval_s`."""


@dataclass(frozen=True, order=True)
class SignalKey:
    """What a term or a signal describes: one kind of site at one location."""

    kind: Literal["load", "pv"]
    area: str = ""
    """Empty if the coordinates are known. Otherwise the sites' group or time zone, and the coordinates are 0."""
    latitude: float = 0.0
    longitude: float = 0.0


@dataclass(frozen=True)
class RegionalSignal:
    """Sums of terms for consecutive slots. The mean term of slot `first_slot + i` is `totals[i] / counts[i]`."""

    key: SignalKey
    interval_s: int
    first_slot: int
    totals: Floats
    counts: Ints
    """The number of owners in each sum; 0 where no sum was revealed, and then the total is 0 too."""

    @classmethod
    def from_slots(cls, key: SignalKey, interval_s: int, slots: Ints, totals: Floats, counts: Ints) -> "RegionalSignal":
        """Build a signal from sums at the ascending slot numbers `slots`."""
        dense_totals, dense_counts = (np.zeros(slots[-1] + 1 - slots[0], dtype) for dtype in (np.float32, np.int32))
        dense_totals[slots - slots[0]], dense_counts[slots - slots[0]] = totals, counts
        return cls(key, interval_s, int(slots[0]), dense_totals, dense_counts)

    @property
    def end_slot(self) -> int:
        return self.first_slot + len(self.counts)


def round_coordinate(coordinate_deg: float) -> float:
    return round(round(coordinate_deg / LOCATION_RESOLUTION_DEG) * LOCATION_RESOLUTION_DEG, 2)


def to_cartesian_km(keys: Iterable[SignalKey]) -> Floats:
    """Return Earth-centered positions as [key, 3]. Within a region, their distances are surface distances."""
    latitude, longitude = np.radians([(key.latitude, key.longitude) for key in keys]).reshape(-1, 2).T
    directions = np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)
    return EARTH_RADIUS_KM * np.stack(directions, axis=1)


def average_into_slots(values: Floats, start_s: int, step_s: int, interval_s: int, slots: range) -> Floats:
    """Resample the last axis, whose value i starts at `start_s + i * step_s`, using none that ends after its slot.

    A slot gets the mean of the values that end within it. If `step_s` exceeds `interval_s`, it gets the last value
    that has ended. The result is NaN where those values are.
    """
    slot_ends_s = (np.arange(slots.start, slots.stop, dtype=np.int64) + 1) * interval_s
    window_ends_s = np.stack([slot_ends_s - max(interval_s, step_s), slot_ends_s])
    begins, ends = ((window_ends_s - start_s) // step_s).clip(0, values.shape[-1])
    if values.size and step_s >= interval_s:
        return np.where(ends > begins, values.take(begins, axis=-1, mode="clip"), np.nan)
    sums, counts = np.zeros((2, *values.shape[:-1], values.shape[-1] + 1))
    np.cumsum(replace_nan_with_zero(values), axis=-1, dtype=float, out=sums[..., 1:])
    np.cumsum(~np.isnan(values), axis=-1, out=counts[..., 1:])
    value_counts = counts[..., ends] - counts[..., begins]
    return (sums[..., ends] - sums[..., begins]) / np.where(value_counts > 0, value_counts, np.nan)
