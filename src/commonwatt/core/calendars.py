"""Weekends and public holidays of a country, from the `holidays` library.

`country` is an ISO 3166-1 code, optionally followed by an ISO 3166-2 subdivision: `GB` or `GB-SCT`.
"""

from calendar import isleap
from datetime import date, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from commonwatt.core.arrays import Bools, Ints
from commonwatt.core.time_zones import get_timezone_country, resolve_timezone_alias

if TYPE_CHECKING:
    from holidays import HolidayBase

_SATURDAY = 5
_SUBDIVISION_BY_TIMEZONE = {
    "America/Anchorage": "US-AK",
    "America/Edmonton": "CA-AB",
    "America/Halifax": "CA-NS",
    "America/Moncton": "CA-NB",
    "America/Montreal": "CA-QC",
    "America/Phoenix": "US-AZ",
    "America/Regina": "CA-SK",
    "America/St_Johns": "CA-NL",
    "America/Toronto": "CA-ON",
    "America/Vancouver": "CA-BC",
    "America/Winnipeg": "CA-MB",
    "Atlantic/Azores": "PT-20",
    "Atlantic/Canary": "ES-CN",
    "Atlantic/Madeira": "PT-30",
    "Australia/Adelaide": "AU-SA",
    "Australia/Brisbane": "AU-QLD",
    "Australia/Broken_Hill": "AU-NSW",
    "Australia/Canberra": "AU-ACT",
    "Australia/Darwin": "AU-NT",
    "Australia/Hobart": "AU-TAS",
    "Australia/Melbourne": "AU-VIC",
    "Australia/Perth": "AU-WA",
    "Australia/Sydney": "AU-NSW",
    "Europe/Belfast": "GB-NIR",
    "Europe/London": "GB-ENG",
    "Europe/Zurich": "CH-ZH",
    "Pacific/Honolulu": "US-HI",
}
"""Zones that roughly match one subdivision, or whose national calendar lacks holidays that most regions observe."""


class DayTypes(NamedTuple):
    """Masks of shape [day]."""

    is_weekend: Bools
    is_holiday: Bools
    is_rest_day: Bools
    """Holidays and weekends, except the weekend days that a country declares to be working days."""


def normalize_country_code(text: str) -> str:
    """Return `text` in upper case, or raise `ValueError` if there is no calendar for that country or subdivision."""
    code, _, subdivision = text.upper().partition("-")
    calendar = _create_calendar(code, None) if code.isalpha() and len(code) <= 3 else None
    if calendar is None:
        raise ValueError(f"country cannot be {text!r}; write its ISO code, such as BE")
    if subdivision and _create_calendar(code, subdivision) is None:
        choices = ", ".join([code, *(f"{code}-{name}" for name in calendar.subdivisions)])
        raise ValueError(f"country cannot be {text!r}; write one of {choices}")
    return text.upper()


def compute_day_types(epoch_days: Ints, country: str | None, timezone: str) -> DayTypes:
    """Classify the ascending `epoch_days`, counted from 1970-01-01.

    `timezone` supplies the subdivision if `country` has none. If `country` is None there are no holidays, and the
    weekend is that of the time zone's country.
    """
    dates = epoch_days.astype("datetime64[D]")
    years = range(dates[0].item().year, dates[-1].item().year + 1)
    calendar_country = country or get_timezone_country(timezone)
    masks = np.concatenate([_compute_year_masks(year, calendar_country, timezone) for year in years], axis=1)
    day_types = DayTypes(*masks[:, (dates - np.datetime64(date(years[0], 1, 1))).astype(int)])
    return day_types if country else DayTypes(day_types.is_weekend, np.zeros(len(dates), bool), day_types.is_weekend)


def get_holiday_names(epoch_days: Ints, country: str | None, timezone: str) -> list[str]:
    """Return the name of the holiday on each of `epoch_days`, or an empty string."""
    return [_get_holiday_name(day, country, timezone) for day in epoch_days.astype("datetime64[D]").tolist()]


@lru_cache(maxsize=8192)
def _get_holiday_name(day: date, country: str | None, timezone: str) -> str:
    calendar = _select_calendar(country, timezone) if country else None
    return "" if calendar is None else calendar.get(day, "").removesuffix(" (estimated)")


@lru_cache(maxsize=1024)
def _compute_year_masks(year: int, country: str | None, timezone: str) -> Bools:
    """Return the fields of `DayTypes` as [field, day of year]."""
    days = [date(year, 1, 1) + timedelta(offset) for offset in range(365 + isleap(year))]
    calendar = _select_calendar(country, timezone) if country else None
    if calendar is None:
        is_weekend = [day.weekday() >= _SATURDAY for day in days]
        return np.array([is_weekend, [False] * len(days), is_weekend])
    is_holiday = [day in calendar for day in days]
    return np.array(
        [list(map(calendar.is_weekend, days)), is_holiday, [not calendar.is_working_day(day) for day in days]]
    )


def _select_calendar(country: str, timezone: str) -> "HolidayBase | None":
    """Return the subdivision's calendar, or else the country's: a stored run may name an unknown subdivision."""
    code, _, subdivision = country.partition("-")
    national_calendar = _create_calendar(code, None)
    if national_calendar is None:
        return None
    default = _SUBDIVISION_BY_TIMEZONE.get(timezone) or _SUBDIVISION_BY_TIMEZONE.get(
        resolve_timezone_alias(timezone), ""
    )
    default_code, _, default_subdivision = default.partition("-")
    if not subdivision and default_code == national_calendar.country:
        subdivision = default_subdivision
    regional_calendar = _create_calendar(code, subdivision) if subdivision else None
    return national_calendar if regional_calendar is None else regional_calendar


def _create_calendar(code: str, subdivision: str | None) -> "HolidayBase | None":
    import holidays

    try:
        return holidays.country_holidays(code, subdiv=subdivision)
    except NotImplementedError:
        return None
