"""Settings of the service's daily routine: scheduled forecasts, retention and retraining."""

from datetime import time, timedelta
from typing import Literal

from pydantic import Field, field_validator

from commonwatt.settings.base import Duration, SettingsSection
from commonwatt.settings.forecast import parse_local_time

_MAX_PERIOD = timedelta(days=36_500)
_MIN_READINGS_RETENTION = timedelta(days=28)


class RoutineSettings(SettingsSection):
    """Daily operation"""

    issue_at: time | Literal["off"] = Field(
        "09:00", validate_default=True, description="Local time at which each site's day-ahead forecast is archived."
    )
    issue_every: Duration | Literal["off"] = Field(
        "1h", validate_default=True, description="Period at which a forecast over the run's horizon is archived."
    )
    retrain_every: Duration | None = Field(
        None, description="Retrain from the database at this period, such as 7d. By default it never retrains."
    )
    keep_day_ahead: Duration = Field("400d", validate_default=True, description="Retention of day-ahead forecasts.")
    keep_regular: Duration = Field("14d", validate_default=True, description="Retention of --issue-every's forecasts.")
    keep_readings: Duration = Field(
        "3650d", validate_default=True, description="Retention of readings and weather, from a site's latest reading."
    )

    @field_validator("issue_at", mode="before")
    @classmethod
    def _parse_issue_at(cls, value: object) -> object:
        return value if value == "off" else parse_local_time(value)

    @field_validator("issue_every")
    @classmethod
    def _validate_issue_period(cls, period: timedelta | str) -> timedelta | str:
        if isinstance(period, timedelta) and (
            not period or period % timedelta(minutes=1) or timedelta(days=1) % period
        ):
            raise ValueError("choose whole minutes that divide a day, such as 15min or 1h, or off")
        return period

    @field_validator("retrain_every", "keep_day_ahead", "keep_regular")
    @classmethod
    def _validate_period(cls, period: timedelta | None) -> timedelta | None:
        if period is not None and not timedelta(0) < period <= _MAX_PERIOD:
            raise ValueError(f"choose a period from 1s to {_MAX_PERIOD.days}d, such as 7d")
        return period

    @field_validator("keep_readings")
    @classmethod
    def _validate_readings_retention(cls, period: timedelta) -> timedelta:
        if not _MIN_READINGS_RETENTION <= period <= _MAX_PERIOD:
            raise ValueError(
                f"forecasts need history; choose from {_MIN_READINGS_RETENTION.days}d to {_MAX_PERIOD.days}d"
            )
        return period
