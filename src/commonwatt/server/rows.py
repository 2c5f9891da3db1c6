"""Validation of the JSON or CSV rows that clients post, and their conversion to streams."""

import csv
import io
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Annotated, Any

import numpy as np
from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_core import from_json

from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import WEATHER_VARIABLES
from commonwatt.errors import ReadingsError
from commonwatt.readings import limits
from commonwatt.readings.database.store import SITE_INTERVAL_SPAN, StreamKey, StreamRecords, make_records
from commonwatt.server.run_loader import LoadedRun
from commonwatt.site.site_model import SiteModel

MAX_MEASUREMENT_LEAD_DAYS = 1
MAX_FORECAST_LEAD_DAYS = 46
_ALIGNMENT_TOLERANCE_S = 60
_FORECAST_VARIABLES = tuple(f"forecast_{name}" for name in WEATHER_VARIABLES)
_MESSAGE_BY_ERROR_TYPE = {
    "timezone_aware": "has no UTC offset; add one, such as +01:00",
    "extra_forbidden": "is not a known field; see /openapi.json for the fields",
    "missing": "is missing; add it",
    "model_type": 'is not an object; send rows like {"site": ..., "timestamp": ...}',
}


def _validate_available_at(available_at: datetime) -> datetime:
    if available_at.year < limits.MIN_YEAR:
        raise ValueError(f"available_at is before {limits.MIN_YEAR}; correct it")
    return available_at


AvailabilityTime = Annotated[AwareDatetime, AfterValidator(_validate_available_at)]
BoundedFloat = Annotated[float | None, Field(ge=-1e15, le=1e15)]


class RowError(ReadingsError):
    """A posted row cannot be stored."""


class BaseRow(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    site: str = Field(max_length=1000)
    timestamp: AwareDatetime = Field(description="The start of the interval, with its UTC offset.")

    def iter_stream_values(self, model: SiteModel) -> Iterator[tuple[StreamKey, int, float]]:
        """Yield the stream, the issue time (0 if there is none) and the value of each field that is set."""
        raise NotImplementedError

    def get_max_lead_days(self, variable: str) -> int:
        return MAX_FORECAST_LEAD_DAYS if variable in _FORECAST_VARIABLES else MAX_MEASUREMENT_LEAD_DAYS


class Row(BaseRow):
    temperature_c: BoundedFloat = None
    ghi_wm2: BoundedFloat = None
    humidity_pct: BoundedFloat = None
    wind_speed_ms: BoundedFloat = None
    forecast_temperature_c: BoundedFloat = None
    forecast_ghi_wm2: BoundedFloat = None
    forecast_humidity_pct: BoundedFloat = None
    forecast_wind_speed_ms: BoundedFloat = None

    @field_validator("*", mode="before")
    @classmethod
    def _reject_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool):  # Lax validation, which CSV cells need, would convert it to 0 or 1.
            raise ValueError(f"{info.field_name} is a boolean; send a number or a string")
        return value

    def iter_stream_values(self, model: SiteModel) -> Iterator[tuple[StreamKey, int, float]]:
        for variable in (*WEATHER_VARIABLES, *_FORECAST_VARIABLES):
            if (value := getattr(self, variable)) is not None:
                yield StreamKey(self.site, variable), 0, value


class Reading(Row):
    """A row of the readings format."""

    meter: str | None = Field(None, max_length=1000, description="A site is the sum of its meters.")
    customer_type: str | None = Field(None, description="Accepted but not stored: only training uses it.")
    pv_kw: BoundedFloat = Field(None, description="Accepted but not stored: only training uses it.")
    power_kw: BoundedFloat = Field(None, description="The mean over the interval.")
    energy_kwh: BoundedFloat = Field(None, description="Over one interval of the step that the site was trained on.")

    def iter_stream_values(self, model: SiteModel) -> Iterator[tuple[StreamKey, int, float]]:
        yield from super().iter_stream_values(model)
        power_kw = self.power_kw
        if power_kw is None and self.energy_kwh is not None:
            offset_s = self.timestamp.timestamp() - model.trained_until_s
            if (offset_s + _ALIGNMENT_TOLERANCE_S) % model.step_s > 2 * _ALIGNMENT_TOLERANCE_S:
                raise ValueError(
                    f"energy_kwh must cover one of the site's {model.step_s // 60}-minute intervals, and none starts "
                    "at this timestamp; send power_kw instead"
                )
            power_kw = self.energy_kwh * 3600 / model.step_s
        if power_kw is not None:
            yield StreamKey(self.site, "power_kw", self.meter or ""), 0, power_kw


class Weather(Row):
    """Measured or forecast weather, at any step."""

    span_minutes: int | None = Field(
        None,
        ge=0,
        le=1440,
        description="The values are means over this many minutes from the timestamp, or instants if 0. "
        "By default they belong to the site's interval with that timestamp.",
    )
    available_at: AvailabilityTime | None = Field(
        None, description="When the forecast was issued. Without it, a forecast replaces the one before."
    )

    def iter_stream_values(self, model: SiteModel) -> Iterator[tuple[StreamKey, int, float]]:
        span_s = SITE_INTERVAL_SPAN if self.span_minutes is None else 60 * self.span_minutes
        available_s = int(self.available_at.timestamp()) if self.available_at else 0
        for stream, _, value in super().iter_stream_values(model):
            is_forecast = stream.variable in _FORECAST_VARIABLES
            yield stream._replace(span_s=span_s), available_s if is_forecast else 0, value


def parse_rows(
    body: bytes, is_csv: bool, row_type: type[BaseRow], loaded_run: LoadedRun, now_s: float
) -> tuple[int, StreamRecords]:
    """Return the number of rows in `body` and their records. Raise `RowError` at the first invalid row."""
    records_by_stream = defaultdict(list)
    row_number, model_by_site = 0, ChainMap(loaded_run.run.sites, loaded_run.inactive_sites)
    for row_number, fields in enumerate(iter_row_fields(body, is_csv), 1):
        try:
            row = row_type.model_validate(fields)
            if row.site not in model_by_site:
                raise ValueError(
                    f"the run has no site {row.site!r}; GET /sites lists those that it has, and POST /sites adds one"
                )
            if row.timestamp.year < limits.MIN_YEAR:
                raise ValueError(f"timestamp is before {limits.MIN_YEAR}; check the sender's clock")
            if isinstance(row, Reading) and row.power_kw is None and row.energy_kwh is not None:
                _require_known_step(loaded_run, row.site)
            start_s = round(row.timestamp.timestamp())
            for stream, available_s, value in row.iter_stream_values(model_by_site[row.site]):
                max_lead_days = row.get_max_lead_days(stream.variable)
                if start_s > now_s + max_lead_days * DAY_S:
                    raise ValueError(
                        f"{stream.variable} is over {max_lead_days * 24} hours ahead; check the sender's clock"
                    )
                records_by_stream[stream].append((start_s, value, available_s))
        except ValueError as error:
            cause = describe_validation_errors(error.errors()) if isinstance(error, ValidationError) else error
            raise RowError(f"Row {row_number}: {cause}. Nothing was stored.") from None
    return row_number, {stream: make_records(*np.array(records).T) for stream, records in records_by_stream.items()}


def _require_known_step(loaded_run: LoadedRun, site_name: str) -> None:
    definition = loaded_run.added_sites.get(site_name)
    if site_name not in loaded_run.stored_run.sites and not (definition and definition.is_step_fixed):
        raise ValueError("energy_kwh needs the site's step; send power_kw, or add the site with a step in POST /sites")


def iter_row_fields(body: bytes, is_csv: bool) -> Iterator[Any]:
    return _iter_csv_rows(body) if is_csv else iter(_parse_json_rows(body))


def _parse_json_rows(body: bytes) -> list[Any]:
    try:
        rows = from_json(body)
    except ValueError as error:
        raise RowError(f"The body is not JSON ({error}); send a list of rows, or CSV as text/csv.") from None
    return rows if isinstance(rows, list) else [rows]


def _iter_csv_rows(body: bytes) -> Iterator[dict[str, str]]:
    try:
        for row in csv.DictReader(io.StringIO(body.decode("utf-8-sig"), newline=""), restkey="a cell past the header"):
            yield {name: cell for name, cell in row.items() if cell and cell != "NaN"}
    except (UnicodeDecodeError, csv.Error) as error:
        raise RowError(f"The body is not CSV ({error}); send UTF-8 text with a header row.") from None


def describe_validation_errors(errors: Sequence[Any]) -> str:
    """Describe one of pydantic's `errors` as a clause. An unknown field comes first: it may explain a missing one."""
    error = min(errors, key=lambda error: error["type"] != "extra_forbidden")
    if error["type"] == "value_error":
        return error["msg"].removeprefix("Value error, ")
    field = str(error["loc"][-1])[:100] if error["loc"] else "it"
    default_message = f"is wrong: {error['msg'][0].lower()}{error['msg'][1:]}"
    return f"{field} {_MESSAGE_BY_ERROR_TYPE.get(error['type'], default_message)}"
