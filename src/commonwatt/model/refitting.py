"""Shared parts of models that are refitted daily on preceding days, at a few leads called knots."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np

from commonwatt.core.array_operations import convolve_rows
from commonwatt.core.arrays import Floats, Ints

SumDays = Callable[[Floats, int, float], Floats]
"""`compute_decayed_sum`, or a `DailySums`."""

_KNOT_HOURS = np.array([1, 2, 4, 10, 20, 44])
_LATE_LEAD_S = 12 * 3600


@cache
def compute_lead_knots(step_s: int) -> Ints:
    """Return the leads, in steps, at which models are fitted. Other leads are interpolated."""
    knot_steps = np.maximum(np.round(_KNOT_HOURS * 3600 / step_s), 1)
    return np.unique(np.concatenate([[1, 2], knot_steps])).astype(int)


def find_live_knots(step_s: int, leads: Ints) -> range:
    """Return the indices of the knots to cache for a live forecast at `leads`. A short gap does not change them."""
    knots = compute_lead_knots(step_s)
    start = int(np.searchsorted(knots, leads.min(), "right")) - 1 if leads.min() * step_s > _LATE_LEAD_S else 0
    return range(start, min(int(np.searchsorted(knots, leads.max())) + 1, len(knots)))


def locate_between_knots(knots: Ints, leads: Ints) -> tuple[Ints, Ints, Floats]:
    """Return the indices of the knots below and above each lead, and the interpolation weight of the upper knot."""
    fractional_index = np.interp(np.log(leads), np.log(knots), np.arange(len(knots)))
    lower_index = fractional_index.astype(int)
    return lower_index, np.ceil(fractional_index).astype(int), (fractional_index - lower_index).astype(np.float32)


class FitSelection:
    """The fits that pairs of an anchor and a lead use: those of the anchor's day at the knots around the lead.

    `location` is a result of `locate_between_knots`, and `pair_days` broadcasts to it. `knots` may be a wider range.
    """

    def __init__(self, location: tuple[Ints, Ints, Floats], pair_days: Ints, knots: range | None = None) -> None:
        self._lower_knots, self._upper_knots, self._upper_fraction = location
        self.knots = knots or range(self._lower_knots.min(), self._upper_knots.max() + 1)
        self.days, day_rows = np.unique(pair_days, return_inverse=True)
        self._day_rows = day_rows.reshape(pair_days.shape)

    def interpolate(self, table: Floats) -> Floats:
        """Read `table` [site, knot, day, column], which covers `knots` and `days`, as [site, *pairs, column]."""
        flat_table = table.reshape(len(table), -1, table.shape[-1])
        lower, upper = (
            flat_table.take((knots - self.knots.start) * len(self.days) + self._day_rows, axis=1)
            for knots in (self._lower_knots, self._upper_knots)
        )
        return lower + self._upper_fraction[..., None] * (upper - lower)


def stack_arrays(all_arrays: Sequence[Mapping[str, Floats]]) -> dict[str, Floats]:
    """Stack the arrays of each name along a new first axis."""
    return {name: np.array([arrays[name] for arrays in all_arrays]) for name in all_arrays[0]}


def stack_fits(fits: Sequence[Mapping[str, Floats]], day_rows: Ints) -> dict[str, Floats]:
    """Return each array [day, ...] of the knots' `fits` at `day_rows`, as [knot, day, ...]."""
    return {name: np.array([fit[name][day_rows] for fit in fits]) for name in fits[0]}


def compute_decayed_sum(daily: Floats, window_days: int, half_life_days: float, first_day: int = 0) -> Floats:
    """For each day from `first_day` on, sum `daily` [day, ...] over the `window_days` before it, with decay."""
    sums = convolve_rows(daily.reshape(len(daily), -1), build_decay_kernel(window_days, half_life_days), first_day)
    return sums.reshape(-1, *daily.shape[1:])


@cache
def build_decay_kernel(window_days: int, half_life_days: float) -> tuple[float, ...]:
    """Return the weight of each lag in days. Lag 0 has none."""
    return 0.0, *(0.5 ** (age_days / half_life_days) for age_days in range(window_days))
