"""Settings of `forecast`, `backtest`, `nowcast`, `report` and `compare`."""

from datetime import datetime, time, timedelta
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from commonwatt.settings.base import Duration, SettingsSection
from commonwatt.settings.output import ConversionSettings

MAX_LATENCY = timedelta(days=366)
MAX_FORECAST_HORIZON = timedelta(days=7)
_DAY_AHEAD_HORIZON = timedelta(hours=49)
"""Covers two local days, of which one may have 25 hours."""


def parse_local_time(value: object) -> object:
    """Parse a string such as `10:00`, and return any other `value` unchanged."""
    try:
        return datetime.strptime(value.strip(), "%H:%M").time() if isinstance(value, str) else value
    except ValueError:
        raise ValueError("write a local time like 10:00") from None


class LatencySettings(SettingsSection):
    latency: Duration | None = Field(
        None, description="Delay with which all sites' readings arrive, such as 24h. By default, the sites file's."
    )

    @field_validator("latency")
    @classmethod
    def _validate_latency(cls, latency: timedelta | None) -> timedelta | None:
        if latency and not timedelta(0) <= latency <= MAX_LATENCY:
            raise ValueError("choose a latency from 0 to 366d")
        return latency

    def count_latency_steps(self, step_s: int) -> int | None:
        """Return the latency in intervals of `step_s`, rounded up; None if each site's own applies."""
        return None if self.latency is None else -int(-self.latency.total_seconds() // step_s)


class QuantileSettings(LatencySettings):
    quantiles: tuple[float, ...] = Field(
        (0.1, 0.5, 0.9), description="Quantile levels from 1 to 99 percent, such as 5,50,95."
    )

    @field_validator("quantiles", mode="before")
    @classmethod
    def _parse_quantiles(cls, value: object) -> tuple[float, ...]:
        """Return sorted levels in (0, 1). A number below 1 is a fraction, and any other a percentage."""
        try:
            parts = value.replace("%", "").split(",") if isinstance(value, str) else value
            numbers = [float(part) for part in parts]  # type: ignore[attr-defined]
        except (TypeError, ValueError):
            numbers = []
        levels = {round(number / 100 if number >= 1 else number, 3) for number in numbers}
        if not levels or not all(0.01 <= level <= 0.99 for level in levels):
            raise ValueError("choose levels from 1 to 99 percent, such as 5,50,95")
        return tuple(sorted(levels))


class ForecastOutputSettings(ConversionSettings, QuantileSettings):
    groups: bool = Field(False, description="Forecast the total of each group in the sites file instead of its sites.")
    horizon: Duration | None = Field(None, description="How far to forecast, up to 7d. By default, the run's horizon.")
    day_ahead: bool = Field(False, description="Forecast the local day after the origin, from midnight to midnight.")

    @property
    def required_horizon(self) -> timedelta | None:
        """The horizon that covers the requested rows; None for the run's."""
        return _DAY_AHEAD_HORIZON if self.day_ahead else self.horizon

    @field_validator("horizon")
    @classmethod
    def _validate_horizon(cls, horizon: timedelta | None) -> timedelta | None:
        if horizon is not None and not timedelta(0) < horizon <= MAX_FORECAST_HORIZON:
            raise ValueError("choose a horizon from one step to 7d")
        return horizon

    @model_validator(mode="after")
    def _validate_span(self) -> Self:
        if self.day_ahead and self.horizon:
            raise ValueError("--day-ahead and --horizon each set the period; use only one of them")
        return self


class NowcastSettings(QuantileSettings):
    """Nowcast"""

    origin: datetime | Literal["now"] | None = Field(
        None, description="A time such as 2026-03-01T10:00, or now. By default, the end of the readings."
    )

    @field_validator("origin", mode="before")
    @classmethod
    def _parse_origin(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        try:
            return "now" if value.strip().lower() == "now" else datetime.fromisoformat(value.strip().upper())
        except ValueError:
            raise ValueError(
                "write it like 2026-03-01T10:00, with an optional UTC offset such as +01:00, or now"
            ) from None


class ForecastSettings(NowcastSettings, ForecastOutputSettings):
    """Forecast"""

    scenarios: int | None = Field(
        None, ge=1, le=10_000, description="Give this many sample paths, up to 10,000, instead of mean and quantiles."
    )


class BacktestSettings(ForecastOutputSettings):
    """Backtest"""

    issue_at: time | None = Field(None, description="Keep one origin a day, at this local time, such as 10:00.")

    @field_validator("issue_at", mode="before")
    @classmethod
    def _parse_issue_at(cls, value: object) -> object:
        return parse_local_time(value)


class ReportSettings(LatencySettings):
    """Report"""

    compare: bool = Field(True, description="Also train each site alone, as a baseline for federation.")


class CompareSettings(LatencySettings):
    """Comparison"""

    holdout: Duration | None = Field(
        None, description="Length of the final test period, such as 28d. By default a quarter, up to 60d."
    )

    @field_validator("holdout")
    @classmethod
    def _validate_holdout(cls, holdout: timedelta | None) -> timedelta | None:
        if holdout is not None and holdout < timedelta(days=1):
            raise ValueError("hold out a day or more, such as 28d")
        return holdout
