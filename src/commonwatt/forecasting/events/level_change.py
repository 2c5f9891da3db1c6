"""A detected change of a site's level, and the restatement of readings that follows from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.core.local_time import to_local_time_s
from commonwatt.core.series import SiteSeries


@dataclass(frozen=True)
class LevelChange:
    """From `start_s`, power is `factor` times the earlier power plus `change_kw`. Times are Unix seconds."""

    start_s: int
    factor: float
    change_kw: float
    timezone: str
    end_s: int | None = None
    """When the earlier level returned."""
    has_backfeed: bool = False
    """If False, subtracting power makes no reading negative."""

    def to_new_level(self, power_kw: Floats) -> Floats:
        return self.factor * power_kw + self.change_kw

    def to_old_level(self, power_kw: Floats) -> Floats:
        return (power_kw - self.change_kw) / self.factor

    @lru_cache(2**12)  # noqa: B019
    def describe(self) -> str:
        """Return the size and the local dates, such as `to 2.01 times its earlier level on 2025-03-10`."""
        digits = max(3, len(f"{abs(self.change_kw):.0f}"))
        size = f"by {self.change_kw:+,.{digits}g} kW"
        if self.factor != 1:
            size = f"to {self.factor:.2f} times its earlier level" + f" and {size}" * bool(self.change_kw)
        times_s = to_local_time_s(np.array([self.start_s, self.end_s or self.start_s]), self.timezone)
        start_date, end_date = times_s.astype("datetime64[s]").astype("datetime64[D]")
        return f"{size} on {start_date}" + f", and back on {end_date}" * bool(self.end_s)


def restate_readings(series: SiteSeries, power_kw: Floats, changes: Sequence[LevelChange]) -> Floats:
    """Return `power_kw`, which is on the grid of `series`, at the level that holds after `changes`."""
    power_kw = power_kw.copy()
    for change in changes:
        start = (change.start_s - series.start_s) // series.step_s
        if change.end_s is None:
            period, convert = slice(start), change.to_new_level
        else:
            period, convert = slice(start, (change.end_s - series.start_s) // series.step_s), change.to_old_level
        floor_kw = -np.inf if change.has_backfeed else np.minimum(power_kw[period], 0)
        power_kw[period] = np.maximum(convert(power_kw[period]), floor_kw)
    return power_kw
