"""Recent forecasts with known outcomes, from which the dependence between errors is estimated.

The estimates change at UTC midnight and depend only on earlier readings, so a backtest and a live forecast give the
same values. The past forecasts use zero latency, so delayed readings and missing readings give the same values too.
"""

from collections.abc import Callable

import numpy as np

from commonwatt.core.arrays import Floats, Ints, take_or_nan
from commonwatt.core.cache import Arrays
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.model.daily_fits import DailyFits, get_day

_WINDOW_DAYS = 35
_HALF_LIFE_DAYS = 14
ORIGIN_SPACING_S = 3 * 3600
"""Past origins are the multiples of this in Unix time, so that all sites have the same ones whatever their step."""


def get_actual_kw(series: SiteSeries, origins: Ints, horizon: int) -> Floats:
    """Return the readings as [origin, lead], with NaN where there is none."""
    return take_or_nan(series.power_kw, origins[:, None] + np.arange(horizon))


def compute_midnights_s(series: SiteSeries, end_indices: Ints) -> Ints:
    """Return the last UTC midnight at or before the start of each of `end_indices`."""
    return get_day(series, end_indices) * DAY_S


def select_past_origins(series: SiteSeries, horizon: int, midnights_s: Ints) -> tuple[Ints, Ints]:
    """Return the origins in the windows before `midnights_s`, as Unix times and as indices on the grid of `series`."""
    first_s, last_s = midnights_s.min() - _WINDOW_DAYS * DAY_S, midnights_s.max() - horizon * series.step_s
    origins_s = np.arange(first_s, last_s + 1, ORIGIN_SPACING_S)
    origins_s = origins_s[origins_s >= series.start_s + series.step_s]
    return origins_s, (origins_s - series.start_s) // series.step_s


def load_past_errors(
    series: SiteSeries, horizon: int, midnight_s: int, daily_fits: DailyFits, compute_errors: Callable[[Ints], Floats]
) -> tuple[Ints, Floats]:
    """Return the times of the past origins for one day, and `compute_errors` [origin, lead] at them, from the cache."""
    day = midnight_s // DAY_S

    def fit_day() -> Arrays:
        origins_s, origins = select_past_origins(series, horizon, np.array([midnight_s]))
        if (earlier := daily_fits.load("past errors", day - 1)) is None:
            return {"origins_s": origins_s, "errors": compute_errors(origins).astype(np.float32)}
        # A forecast from a single origin uses the cached fits of its day.
        new_rows = [compute_errors(np.array([origin])) for origin in origins[~np.isin(origins_s, earlier["origins_s"])]]
        kept_rows = earlier["errors"][np.isin(earlier["origins_s"], origins_s)]
        return {"origins_s": origins_s, "errors": np.concatenate([kept_rows, *new_rows], dtype=np.float32)}

    arrays = daily_fits.get("past errors", day, fit_day)
    return arrays["origins_s"], arrays["errors"]


def select_window(origins_s: Ints, horizon_s: int, midnight_s: int) -> tuple[slice, Floats]:
    """Return the slice of `origins_s` whose horizons ended in the window before `midnight_s`, and weights in days."""
    rows = slice(*np.searchsorted(origins_s, [midnight_s - _WINDOW_DAYS * DAY_S, midnight_s - horizon_s + 1]))
    age_days = (midnight_s - origins_s[rows]) / DAY_S
    return rows, 0.5 ** (age_days / _HALF_LIFE_DAYS) * ORIGIN_SPACING_S / DAY_S
