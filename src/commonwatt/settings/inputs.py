"""Settings for parsing readings. They are stored with a run."""

import codecs
import difflib
import re
import zoneinfo
from datetime import timedelta
from functools import cache
from typing import Any, Literal, get_args

from pydantic import Field, field_validator

from commonwatt.settings.base import Duration, SettingsSection
from commonwatt.settings.frames import TablePath, TablePattern

ReadingUnit = Literal["W", "kW", "MW", "Wh", "kWh", "MWh"]


def normalize_timezone_name(text: str) -> str:
    """Return the IANA name for `text`: a zone name in any letter case, or a UTC offset in whole hours."""
    key = text.strip().replace(" ", "_").lower()
    if offset := re.fullmatch(r"(?:utc|gmt)?([+-])0?(\d|1[0-2])(?::?00)?", key):
        # The Etc zones use the POSIX sign convention: Etc/GMT-1 is UTC+1.
        return f"Etc/GMT{'-' if offset[1] == '+' else '+'}{offset[2]}"
    names = _load_timezone_names()
    if key in names:
        return names[key]
    suggestions = [candidate for candidate in names if candidate.endswith("/" + key)]
    suggestions += difflib.get_close_matches(key, names, 1)
    example = names[suggestions[0]] if suggestions else "Europe/Brussels"
    raise ValueError(f"{text!r} is not a time zone; write it like {example}")


@cache
def _load_timezone_names() -> dict[str, str]:
    """Return the IANA names, keyed by their lowercase form."""
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"Factory", "localtime"}}


class InputSettings(SettingsSection):
    """Input"""

    sites: TablePath | None = Field(
        default=None, description="CSV with each site's kind, location, time zone and capacity."
    )
    weather: TablePattern | None = Field(
        default=None,
        description="A weather file, directory or glob; or open-meteo, which sends site locations to that service.",
    )
    weather_is: Literal["measured", "forecast"] | None = Field(
        default=None, description="Whether the weather files hold measurements, or forecasts that are known ahead."
    )
    future_covariates: TablePattern | None = Field(
        default=None, description="Table of timestamp and columns that are known ahead, such as prices or school terms."
    )
    past_covariates: TablePattern | None = Field(
        default=None, description="Table of timestamp and columns that are known only up to the origin."
    )
    events: TablePath | None = Field(
        default=None, description="CSV of site, start and end: past and planned outages and transfers."
    )
    timezone: str | None = Field(default=None, description="Time zone of the sites, such as Europe/Brussels.")
    kind: Literal["load", "pv"] | None = Field(default=None, description="What the readings measure.")
    unit: ReadingUnit | None = Field(default=None, description="Unit of the readings.")
    counter: bool | None = Field(default=None, description="Whether the readings are a cumulative meter counter.")
    label: Literal["start", "end"] | None = Field(
        default=None, description="Which end of its interval a timestamp marks."
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = Field(default=None, description="Order of day, month and year.")
    decimal: Literal["point", "comma"] | None = Field(default=None, description="The decimal separator.")
    encoding: str | None = Field(default=None, description="Encoding of text files that are not UTF-8, such as cp1250.")
    header_row: int | None = Field(
        default=None, ge=0, le=1000, description="Number of the header row; 0 if there is none."
    )
    sheet: str | None = Field(default=None, description="The sheet of a workbook to read.")
    time_column: str | None = Field(default=None, description="Column with the timestamps, or DATE,TIME for two.")
    value_column: str | None = Field(default=None, description="Columns to sum, as A,B; a leading minus subtracts one.")
    site_column: str | None = Field(
        default=None, description="Column that names the sites; 'each' for a column per site."
    )
    site_name: str | None = Field(default=None, description="Site name for all files that specify none.")
    step: Duration | None = Field(default=None, description="Downsample the readings to this step, such as 15min.")

    @field_validator("timezone")
    @classmethod
    def _normalize_timezone(cls, timezone: str | None) -> str | None:
        return None if timezone is None else normalize_timezone_name(timezone)

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        from charset_normalizer.utils import iana_name

        try:
            "a".encode(encoding)  # Rejects binary codecs, such as base64.
            return iana_name(codecs.lookup(encoding).name.removesuffix("-sig"))
        except (LookupError, ValueError):
            raise ValueError(f"{encoding!r} is not a text encoding; write it like cp1250") from None

    @field_validator("unit", mode="before")
    @classmethod
    def _normalize_unit_case(cls, unit: Any) -> Any:
        return next((name for name in get_args(ReadingUnit) if name.lower() == str(unit).lower()), unit)

    @field_validator("kind", "label", "date_order", "decimal", "weather_is", mode="before")
    @classmethod
    def _normalize_choice_case(cls, choice: Any) -> Any:
        return choice.lower() if isinstance(choice, str) else choice

    @field_validator("step")
    @classmethod
    def _validate_step(cls, step: timedelta | None) -> timedelta | None:
        if step is not None and (not step or step % timedelta(minutes=1) or timedelta(days=1) % step):
            raise ValueError("choose whole minutes that divide a day, such as 15min or 1h")
        return step
