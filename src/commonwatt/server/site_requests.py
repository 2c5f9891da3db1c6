"""Validation of the requests that add and remove sites."""

from itertools import islice
from typing import Annotated, Any

import polars as pl
from pydantic import ConfigDict, Field, ValidationError, create_model

from commonwatt.errors import CommonwattError, ReadingsError, SettingsError
from commonwatt.readings.database.site_definitions import SiteDefinition
from commonwatt.readings.sites_file import NUMERIC_COLUMN_RANGES, TEXT_COLUMNS, read_sites_file
from commonwatt.server.added_sites import MAX_ADDED_SITES, define_new_sites
from commonwatt.server.rows import RowError, describe_validation_errors, iter_row_fields
from commonwatt.server.run_loader import LoadedRun
from commonwatt.settings.frames import InputFrame
from commonwatt.settings.inputs import InputSettings

MAX_SITES_PER_REQUEST = 1000

_Text = Annotated[str | None, Field(max_length=200)]


class SiteConflictError(CommonwattError):
    """The run or the sites file defines the site, so a request cannot change it."""


_METADATA_FIELDS: dict[str, Any] = {
    **dict.fromkeys(NUMERIC_COLUMN_RANGES, (float | None, None)),
    **dict.fromkeys(TEXT_COLUMNS, (_Text, None)),
}
_SiteMetadata: Any = create_model("SiteMetadata", **_METADATA_FIELDS)


class NewSite(_SiteMetadata):
    """A row of the sites file, and optionally the site's step."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    site: str = Field(min_length=1, max_length=200)
    kind: _Text = Field(None, description="load or pv. By default inferred from the readings.")
    timezone: _Text = Field(None, description="Required, unless all sites of the run have the same.")
    step: _Text = Field(None, description="Such as 15min. By default that of the readings. Required for energy_kwh.")


def parse_new_sites(body: bytes, is_csv: bool, loaded_run: LoadedRun) -> dict[str, SiteDefinition]:
    """Return the definitions in `body`. Raise at the first one that is invalid or conflicts with `loaded_run`."""
    rows = list(islice(iter_row_fields(body, is_csv), MAX_SITES_PER_REQUEST + 1))
    if not 0 < len(rows) <= MAX_SITES_PER_REQUEST:
        raise RowError(f"A request holds from 1 to {MAX_SITES_PER_REQUEST:,} sites; send more in parts.")
    sites, step_s_by_site = [], {}
    for row_number, fields in enumerate(rows, 1):
        try:
            sites.append(site := NewSite.model_validate(fields))
            if step := InputSettings.from_values(step=site.step).step:
                step_s_by_site[site.site.strip()] = int(step.total_seconds())
        except (ValidationError, SettingsError) as error:
            is_schema_error = isinstance(error, ValidationError)
            cause = describe_validation_errors(error.errors()) if is_schema_error else str(error).strip("-.")  # type: ignore[union-attr]
            raise RowError(f"Row {row_number}: {cause}. Nothing was stored.") from None
    definitions = define_new_sites(loaded_run.stored_run, loaded_run.builder, _parse_metadata(sites))
    for name, definition in definitions.items():
        if name in loaded_run.file_site_names or (name in loaded_run.run.sites and name not in loaded_run.added_sites):
            raise SiteConflictError(f"The run or the sites file already has site {name!r}; edit the sites file.")
        if "timezone" not in definition.fields:
            raise RowError(f"Site {name!r} has no timezone; add one, such as Europe/Brussels. Nothing was stored.")
        if name in step_s_by_site:
            definitions[name] = definition._replace(step_s=step_s_by_site[name], is_step_fixed=True)
    if len(loaded_run.added_sites.keys() | definitions.keys()) > MAX_ADDED_SITES:
        raise SiteConflictError(f"Requests can add up to {MAX_ADDED_SITES:,} sites; list others in the sites file.")
    return definitions


def _parse_metadata(sites: list[NewSite]) -> dict[str, dict[str, Any]]:
    """Apply the checks of the sites file."""
    frame = pl.DataFrame([site.model_dump(exclude={"step"}) for site in sites], infer_schema_length=None)
    try:
        frame = frame.select(column for column in frame if column.dtype != pl.Null)
        fields_by_site = read_sites_file(InputFrame("posted sites", frame))
    except ReadingsError as error:
        raise RowError(f"{error} Nothing was stored.") from None
    if not fields_by_site:
        raise RowError("The site's name is blank; fill it in. Nothing was stored.")
    return fields_by_site
