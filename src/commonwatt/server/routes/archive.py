"""Routes for the archive of scheduled forecasts, its accuracy, and the log of retrainings."""

from contextlib import suppress
from typing import Annotated

import polars as pl
from fastapi import APIRouter, Query, Response
from pydantic import AwareDatetime, BaseModel, Field

from commonwatt.errors import ReadingsError, SettingsError
from commonwatt.evaluation.scoring import score
from commonwatt.server import schemas
from commonwatt.server.routes.context import RouteContext
from commonwatt.server.routes.responses import build_table_response
from commonwatt.server.routine.archive import ForecastArchive, Schedule, Timing
from commonwatt.server.routine.retraining_log import Retraining, read_retrainings

MAX_SCORED_SITES = 200


class ArchiveQuery(schemas.ReadingsQuery):
    """`start` and `end` bound the origins."""

    schedule: Schedule = "day-ahead"


class ArchiveRow(schemas.ForecastRow):
    issued_at: AwareDatetime = Field(description="When the forecast was computed.")
    timing: Timing = Field(
        description="caught_up: computed later, from what was known at its origin. late: it may have used later data."
    )


class ScoreRow(BaseModel):
    """A row of `commonwatt score`."""

    site: str
    lead_h: float | None = Field(description="Null in the row over all leads.")
    count: int
    rmse_kw: float
    mae_kw: float
    bias_kw: float
    skill: float | None
    pinball_kw: float
    interval: float
    coverage: float


ArchiveQueryParameters = Annotated[ArchiveQuery, Query()]


def add_routes(router: APIRouter, context: RouteContext) -> None:
    service, archive = context.service, ForecastArchive(context.service.store)

    def score_site(site: str, query: ArchiveQuery) -> pl.DataFrame:
        forecasts = archive.read(site, query.schedule, *query.get_bounds_s()).filter(pl.col("timing") != "late")
        with suppress(ReadingsError):  # No reading matches a forecast yet.
            if len(forecasts):
                return score(forecasts, [service.create_forecaster(site).series])
        return pl.DataFrame(schema={"site": pl.String, "lead_h": pl.Float64})

    @router.get("/sites/{site:path}/archive", name="site_archive", response_model=list[ArchiveRow])
    def get_site_archive(site: str, query: ArchiveQueryParameters) -> Response:
        """The site's scheduled forecasts as they were issued, with times on its own clock."""
        loaded_run = service.run_loader.get_latest()
        if not service.store.get_revision(site):  # A site that was removed from the run keeps its archive.
            loaded_run.require_site(site)
        table = archive.read(site, query.schedule, *query.get_bounds_s())
        timezone = loaded_run.builder.get_overrides(site).timezone or "UTC"
        return build_table_response(
            table.with_columns(pl.col(pl.Datetime).dt.convert_time_zone(timezone)), query.format
        )

    @router.get("/archive", name="archive", response_model=list[ArchiveRow])
    def get_archive(query: ArchiveQueryParameters) -> Response:
        """The scheduled forecasts of all sites as they were issued, with times in UTC."""
        return build_table_response(archive.read(None, query.schedule, *query.get_bounds_s()), query.format)

    @router.get("/sites/{site:path}/accuracy", name="site_accuracy", response_model=list[ScoreRow])
    def get_site_accuracy(site: str, query: ArchiveQueryParameters) -> Response:
        """The output of `commonwatt score` for the site's archived forecasts that are not late."""
        service.run_loader.get_latest().require_site(site)
        return build_table_response(score_site(site, query), query.format)

    @router.get("/accuracy", name="accuracy", response_model=list[ScoreRow])
    def get_accuracy(query: ArchiveQueryParameters) -> Response:
        """Each site's accuracy over all leads."""
        site_names = service.run_loader.get_latest().run.sites
        if len(site_names) > MAX_SCORED_SITES:
            raise SettingsError(
                f"One request scores up to {MAX_SCORED_SITES} sites; use /sites/{{site}}/accuracy, or /metrics."
            )
        tables = [score_site(site, query).filter(pl.col("lead_h").is_null()) for site in site_names]
        return build_table_response(pl.concat(tables, how="diagonal_relaxed"), query.format)

    @router.get("/retrainings", name="retrainings")
    def list_retrainings() -> list[Retraining]:
        """The outcomes of the latest retrainings, newest first."""
        return read_retrainings(service.store)
