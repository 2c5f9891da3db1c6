"""Routes that store, return and delete readings, weather and covariates."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from commonwatt.server import covariate_rows, request_checks, rows, schemas
from commonwatt.server.routes.context import RouteContext
from commonwatt.server.routes.responses import build_table_response
from commonwatt.server.stream_conversion import build_stored_power_table

MediaType = Annotated[str, Depends(request_checks.require_media_type)]
Body = Annotated[bytes, Depends(request_checks.read_bounded_body)]


def add_routes(router: APIRouter, context: RouteContext) -> None:
    service, metrics = context.service, context.metrics

    def store_rows(route_name: str, row_type: type[rows.BaseRow], media_type: str, body: bytes) -> schemas.Stored:
        is_csv = media_type == request_checks.CSV_MEDIA_TYPE
        loaded_run = service.run_loader.get_latest()
        row_count, streams = rows.parse_rows(body, is_csv, row_type, loaded_run, service.clock())
        covariate_rows.check_covariate_counts(streams, service.store)
        service.store.add(streams)
        service.run_loader.activate_sites({stream.site for stream in streams})
        metrics.stored_rows.labels(route_name).inc(row_count)
        return schemas.Stored(rows=row_count)

    def require_known_site(site: str) -> None:
        """Accept a site of the run or of the store: a site removed from the run keeps its readings until deleted."""
        if not service.store.get_revision(site):
            service.run_loader.get_latest().require_site(site)

    @router.post("/readings", openapi_extra=schemas.build_request_body_schema(rows.Reading))
    def post_readings(media_type: MediaType, body: Body) -> schemas.Stored:
        """Store readings of any sites, atomically. A reading replaces an earlier one for the same time."""
        return store_rows("post_readings", rows.Reading, media_type, body)

    @router.post("/weather", openapi_extra=schemas.build_request_body_schema(rows.Weather))
    def post_weather(media_type: MediaType, body: Body) -> schemas.Stored:
        """Store measured weather and weather forecasts, atomically."""
        return store_rows("post_weather", rows.Weather, media_type, body)

    @router.post("/future-covariates", openapi_extra=schemas.build_request_body_schema(covariate_rows.FutureCovariates))
    def post_future_covariates(media_type: MediaType, body: Body) -> schemas.Stored:
        """Store covariates that are known ahead, atomically."""
        return store_rows("post_future_covariates", covariate_rows.FutureCovariates, media_type, body)

    @router.post("/past-covariates", openapi_extra=schemas.build_request_body_schema(covariate_rows.PastCovariates))
    def post_past_covariates(media_type: MediaType, body: Body) -> schemas.Stored:
        """Store covariates that are known only up to the origin, atomically."""
        return store_rows("post_past_covariates", covariate_rows.PastCovariates, media_type, body)

    @router.get("/sites/{site:path}/readings", response_model=list[schemas.StoredReading])
    def get_readings(site: str, query: Annotated[schemas.ReadingsQuery, Query()]) -> Response:
        """The stored power, before any cleaning."""
        require_known_site(site)
        table = build_stored_power_table(site, service.store.read(site), *query.get_bounds_s())
        return build_table_response(table, query.format)

    @router.delete("/sites/{site:path}/readings")
    def delete_readings(site: str, period: Annotated[schemas.Period, Query()]) -> schemas.Removed:
        """Delete a site's readings and weather in a period."""
        require_known_site(site)
        return schemas.Removed(values=service.store.remove(site, *period.get_bounds_s()))
