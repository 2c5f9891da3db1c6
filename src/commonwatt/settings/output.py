"""Settings of the step, the unit and the format in which forecasts are written."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from commonwatt.settings.base import Duration, SettingsSection

UnitName = Literal["W", "kW", "MW", "Wh", "kWh", "MWh"]
OutputFormat = Literal["csv", "json", "emhass", "emhass-timestamps"]

EMHASS_STEP = timedelta(minutes=30)
"""The default of EMHASS's `optimization_time_step`."""
EMHASS_HORIZON = timedelta(hours=26)
"""EMHASS refuses a list that is shorter than its day, which may have 25 hours, and accepts a longer one."""


def _normalize_unit_case(unit: Any) -> Any:
    return next((name for name in get_args(UnitName) if name.lower() == str(unit).lower()), unit)


def _validate_step(step: timedelta) -> timedelta:
    if step <= timedelta(0) or step % timedelta(minutes=1) or timedelta(days=1) % step:
        raise ValueError("choose whole minutes that divide a day, such as 15min or 1h")
    return step


Unit = Annotated[UnitName, BeforeValidator(_normalize_unit_case)]
OutputStep = Annotated[Duration, AfterValidator(_validate_step)]


def is_energy_unit(unit: str) -> bool:
    return unit.lower().endswith("h")


def get_unit_scale(unit: str) -> float:
    """Return the size of `unit` in kW, or in kWh if it is a unit of energy."""
    return {"w": 1e-3, "k": 1.0, "m": 1e3}[unit[0].lower()]


class ConversionSettings(SettingsSection):
    output_step: OutputStep | None = Field(
        None,
        description="Length of a row's interval on the local clock, such as 1h or 1d. By default, the site's step.",
    )
    output_unit: Unit | None = Field(None, description="Unit of the output: a mean power, or the interval's energy.")
    daily: bool = Field(False, description="Give the total of each local day, in kWh.")

    @property
    def output_step_s(self) -> int | None:
        step = timedelta(days=1) if self.daily else self.output_step
        return None if step is None else int(step.total_seconds())

    @property
    def resolved_unit(self) -> UnitName:
        return self.output_unit or ("kWh" if self.daily else "kW")

    @model_validator(mode="after")
    def _validate_daily(self) -> Self:
        if self.daily and self.output_step:
            raise ValueError("--daily and --output-step each set the step; use only one of them")
        return self


class FormatSettings(SettingsSection):
    """Forecast"""

    format: OutputFormat | None = Field(
        None, description="A table, or the parameters of EMHASS. By default CSV, or the format of --out."
    )
