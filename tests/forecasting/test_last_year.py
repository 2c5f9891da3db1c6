"""Last year's holidays and seasons, on hourly load from 1 March 2025."""

from datetime import date

import numpy as np
from factories import generate_feeder_kw, make_series

from commonwatt.forecasting.last_year import LastYear

USUAL_KW = generate_feeder_kw(1, 0)


def get_index(year, month, day):
    return 24 * (date(year, month, day) - date(2025, 3, 1)).days


def compute_shift_kw(power_kw, origin, end=None):
    """Return the mean shift over the UTC day from `origin`, of a forecast that is the usual profile."""
    last_year = LastYear(make_series(power_kw[: end or origin]))
    shift_kw = last_year.compute_shift_kw(np.array([origin - 1]), origin + np.arange(24)[None], USUAL_KW[None])
    return 0 if shift_kw is None else shift_kw[0, 6:18].mean()


def generate_load_kw(day_count, *low_days):
    power_kw = generate_feeder_kw(day_count)
    for index in low_days:
        power_kw[index + 4 : index + 20] -= 50
    return power_kw


def test_moving_holiday_follows_its_namesake():
    ascension_2025, ascension_2026 = get_index(2025, 5, 29), get_index(2026, 5, 14)
    power_kw = generate_load_kw(480, ascension_2025)
    assert -50 < compute_shift_kw(power_kw, ascension_2026) < -30
    assert compute_shift_kw(power_kw, ascension_2026) == compute_shift_kw(power_kw, ascension_2026, len(power_kw))
    assert compute_shift_kw(power_kw, ascension_2025 + 364 * 24) == 0
    assert compute_shift_kw(power_kw[ascension_2026 - 300 * 24 :], 300 * 24) == 0


def test_ordinary_days_are_trusted_only_once_they_recur():
    closed_days = [get_index(2025, month, day) for month, day in ((6, 24), (7, 15), (8, 5), (8, 26), (9, 16))]
    next_year = [index + 364 * 24 for index in closed_days]
    assert compute_shift_kw(generate_load_kw(600, *closed_days), next_year[-1]) == 0
    assert -50 < compute_shift_kw(generate_load_kw(600, *closed_days, *next_year), next_year[-1]) < -30
