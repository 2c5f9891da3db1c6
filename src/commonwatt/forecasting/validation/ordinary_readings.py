"""Recognition of new readings in which validation would find nothing, so that it need not run again."""

import math
from typing import NamedTuple

import numpy as np

from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries

_ROUNDING_MARGIN = 1.01


class OrdinaryRange(NamedTuple):
    """The checks' limits for one UTC day, which ends before the index `end_index`. A NaN limit does not apply."""

    end_index: int
    zero_limit_kw: float
    excursion_limit_kw: float
    flat_limit_kw: float
    """For the standard deviation of the day up to a reading."""

    def admits_readings(self, series: SiteSeries, start_index: int, max_magnitude_kw: float) -> bool:
        """Return whether all readings of `series` from `start_index` on are in this range, and none is masked."""
        end_index, steps_per_day = series.raw_end_index, DAY_S // series.step_s
        if end_index > self.end_index or (series.faults is not None and any(series.faults[start_index:end_index])):
            return False
        for index, power_kw in enumerate(series.power_kw[start_index:end_index].tolist(), start_index):
            if (
                abs(power_kw) <= self.zero_limit_kw
                or abs(power_kw) > max_magnitude_kw
                or power_kw > self.excursion_limit_kw
            ):
                return False
            if (
                _compute_std_kw(series, slice(max(index + 1 - steps_per_day, 0), index + 1))
                < _ROUNDING_MARGIN * self.flat_limit_kw
            ):
                return False
        return True


def _compute_std_kw(series: SiteSeries, indices: slice) -> float:
    values_kw = series.delivered_kw[indices].astype(float)
    if math.isnan(square_sum := values_kw @ values_kw):
        values_kw = values_kw[~np.isnan(values_kw)]
        square_sum = values_kw @ values_kw
    count = max(len(values_kw), 1)
    return math.sqrt(max(square_sum / count - (sum(values_kw.tolist()) / count) ** 2, 0))
