"""The intervals in which a PV site produces nothing because it is night."""

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.features.solar import find_night

_HISTORY_DAYS = 28
_MAX_NIGHT_FRACTION_OF_PEAK = 0.002


def compute_night_mask(series: SiteSeries, anchors: Ints, targets: Ints, peak_kw: Floats) -> Bools:
    """Return whether each of `targets` [origin, lead] is at night, using no reading after `anchors` [origin].

    With coordinates, night follows from the solar position. Without them, it is any time of day whose readings in
    the last four weeks were negligible relative to the site's recent `peak_kw` [origin, 1].
    """
    info = series.info
    if info.latitude is not None and info.longitude is not None:
        indices = np.arange(targets.min(), targets.max() + 1)
        return find_night(info, series.get_times_s(indices), series.step_s)[targets - indices[0]]
    steps_per_day = DAY_S // series.step_s
    power_kw = np.append(series.filled_kw, np.float32(np.nan))  # Index -1 reads NaN.
    latest_same_time = targets + (anchors[:, None] - targets) // steps_per_day * steps_per_day
    max_kw = np.full(targets.shape, np.nan, np.float32)
    for lag_days in range(_HISTORY_DAYS):
        max_kw = np.fmax(max_kw, power_kw[np.maximum(latest_same_time - lag_days * steps_per_day, -1)])
    return max_kw <= _MAX_NIGHT_FRACTION_OF_PEAK * peak_kw
