"""Query and response models. Their class and field names are public, in `/openapi.json`."""

import math
import re
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar, get_args

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from commonwatt.errors import SettingsError
from commonwatt.evaluation.gain_split import GainSplit
from commonwatt.evaluation.significance import GainEstimate, SignificanceOutcome
from commonwatt.server.request_checks import CSV_MEDIA_TYPE, JSON_MEDIA_TYPE
from commonwatt.settings.forecast import ForecastSettings, NowcastSettings
from commonwatt.settings.output import OutputFormat

ResponseFormat = Literal["json", "csv"]
SettingsT = TypeVar("SettingsT", ForecastSettings, NowcastSettings)


def _make_forecast_field(name: str) -> Any:
    return Field(None, max_length=500, description=ForecastSettings.model_fields[name].description)


class ForecastQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    origin: str | None = _make_forecast_field("origin")
    latency: str | None = _make_forecast_field("latency")
    quantiles: str | None = _make_forecast_field("quantiles")
    horizon: str | None = _make_forecast_field("horizon")
    day_ahead: str | None = _make_forecast_field("day_ahead")
    scenarios: str | None = _make_forecast_field("scenarios")
    output_step: str | None = _make_forecast_field("output_step")
    output_unit: str | None = _make_forecast_field("output_unit")
    daily: str | None = _make_forecast_field("daily")
    format: OutputFormat = "json"

    @property
    def is_for_emhass(self) -> bool:
        return self.format not in get_args(ResponseFormat)

    def to_settings(self, settings_type: type[SettingsT]) -> SettingsT:
        values = self.model_dump(exclude={"format"}, exclude_none=True)
        if self.origin:  # URL decoding turns the + of a UTC offset into a space.
            values["origin"] = re.sub(r"(:\d\d) (\d\d:?\d\d)$", r"\1+\2", self.origin)
        try:
            return settings_type.from_values(**values)
        except SettingsError as error:
            raise SettingsError(str(error).removeprefix("--")) from None  # Query parameters have no dashes.


class Period(BaseModel):
    model_config = ConfigDict(extra="forbid")

    start: AwareDatetime = Field(description="The first timestamp, such as 2026-03-01T00:00:00Z.")
    end: AwareDatetime = Field(description="The first timestamp after the period.")

    def get_bounds_s(self) -> tuple[int, int]:
        return int(self.start.timestamp()), int(self.end.timestamp())


class ReadingsQuery(Period):
    start: AwareDatetime = Field(datetime(1970, 1, 1, tzinfo=UTC), description="The first timestamp.")
    end: AwareDatetime = Field(datetime(9999, 1, 1, tzinfo=UTC), description="The first timestamp after the period.")
    format: ResponseFormat = "json"


class ForecastRow(BaseModel):
    """A row of the forecast format, with a field like `q10_kw` for each quantile and the exceedance probabilities.

    With `output_unit` or `daily`, the suffix `_kw` of each field is that of the unit instead.
    """

    model_config = ConfigDict(extra="allow")

    site: str
    origin: AwareDatetime
    timestamp: AwareDatetime = Field(description="The start of the interval.")
    forecast_kw: float = Field(description="The mean.")
    data_age_h: float | None = Field(description="From the end of the latest usable reading to the origin.")
    status: str = Field(description="ok, or the findings of validation joined by +, such as stale+short_history.")


class StoredReading(BaseModel):
    timestamp: AwareDatetime
    site: str
    meter: str | None
    power_kw: float


class Gain(BaseModel):
    gain: float = Field(description="The share of the RMSE that is saved.")
    low: float | None = Field(description="The 95% confidence interval, which needs five days of readings.")
    high: float | None
    finding: SignificanceOutcome


class Gains(BaseModel):
    """On the readings after training. The parts compound to the total."""

    total: Gain | None = Field(description="Against the site alone.")
    shared_weights: Gain | None
    exchange: Gain | None = Field(description="Null if the site has no signals.")

    @classmethod
    def from_split(cls, split: GainSplit | None) -> "Gains | None":
        def convert(estimate: GainEstimate | None) -> Gain | None:
            if estimate is None:
                return None
            low, high = (None if math.isnan(bound) else bound for bound in (estimate.low, estimate.high))
            return Gain(gain=estimate.gain, low=low, high=high, finding=estimate.outcome)

        return cls(**{name: convert(estimate) for name, estimate in vars(split).items()}) if split else None


class Site(BaseModel):
    site: str
    kind: Literal["load", "pv"]
    timezone: str
    step_minutes: int
    read_until: AwareDatetime | None = Field(description="The end of the latest usable reading.")
    trained: bool = Field(description="False for an added site, which the shared model forecasts until a retraining.")
    problem: str | None = Field(description="Why the site has no forecast.")
    gains: Gains | None = Field(description="Null until there are readings after training, and they are scored.")


class Stored(BaseModel):
    rows: int = Field(description="The number of rows committed to disk.")


class Removed(BaseModel):
    values: int


class Health(BaseModel):
    status: Literal["ok", "degraded"] = Field(
        description="Degraded: RUN cannot be loaded, and an earlier run is in use."
    )


class Problem(BaseModel):
    detail: str = Field(description="The cause and the remedy.")


def build_request_body_schema(row_type: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI request body of a route that parses its rows itself, to limit the body's size first."""
    content = {
        JSON_MEDIA_TYPE: {"schema": {"type": "array", "items": row_type.model_json_schema()}},
        CSV_MEDIA_TYPE: {
            "schema": {"type": "string", "description": "The same fields as columns, under a header row."}
        },
    }
    return {"requestBody": {"required": True, "content": content}}


def build_query_schema(query_type: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI description of a query that the route parses itself. All of its fields are optional."""
    parameters = []
    for name, schema in query_type.model_json_schema()["properties"].items():
        description = {"description": schema["description"]} if "description" in schema else {}
        parameters.append({"name": name, "in": "query", "required": False, "schema": schema, **description})
    return {"parameters": parameters}
