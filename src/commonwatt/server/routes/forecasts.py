"""Routes that return current forecasts and nowcasts."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from types import GenericAlias
from typing import Annotated, Any

import polars as pl
from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from commonwatt.errors import ReadingsError, SettingsError
from commonwatt.forecasting.emhass import EmhassInput, build_emhass_parameters, split_emhass_settings
from commonwatt.forecasting.expiry import describe_expired_forecasts
from commonwatt.server import schemas
from commonwatt.server.routes.context import RouteContext
from commonwatt.server.routes.responses import EscapedJsonResponse, build_table_response
from commonwatt.settings.forecast import ForecastSettings, NowcastSettings


async def _parse_query(request: Request) -> schemas.ForecastQuery:
    """FastAPI's `Query` inspects each field's type on every request, which takes longer than a cached forecast."""
    try:
        return schemas.ForecastQuery.model_validate(dict(request.query_params))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


ForecastQueryParameters = Annotated[schemas.ForecastQuery, Depends(_parse_query)]


def add_forecast_route(router: APIRouter, path: str, name: str, row_type: type[BaseModel]) -> Callable[[Any], Any]:
    """Return the decorator for a route that takes `ForecastQueryParameters` and returns rows of `row_type`."""
    query_schema = schemas.build_query_schema(schemas.ForecastQuery)
    return router.get(path, name=name, response_model=GenericAlias(list, row_type), openapi_extra=query_schema)


def build_forecast_response(
    context: RouteContext, table: pl.DataFrame, query: schemas.ForecastQuery, site_names: Sequence[str]
) -> Response:
    """Encode `table`, with a warning if it has expired. Its step is by default the longest of `site_names`."""
    response, models = build_table_response(table, query.format), context.service.run_loader.get_latest().run.sites
    site_step_s = max((models[name].step_s for name in site_names if name in models), default=0)
    step_s = query.to_settings(ForecastSettings).output_step_s or site_step_s
    if warning := describe_expired_forecasts(table, step_s, context.service.clock()):
        response.headers["Commonwatt-Warning"] = warning
    return response


def build_emhass_response(context: RouteContext, query: schemas.ForecastQuery, site_names: Sequence[str]) -> Response:
    """Sum the forecasts of `site_names`. If one has none, its error is raised, because the sum would mislead."""
    service = context.service
    settings, origin, step_s = split_emhass_settings(query.to_settings(ForecastSettings), service.clock())
    tables = {name: service.forecast(name, settings) for name in service.prefetch_sites(site_names, settings)}
    models = service.run_loader.get_latest().run.sites
    inputs = [EmhassInput(models[name].info, tables[name]) for name in site_names]
    return EscapedJsonResponse(build_emhass_parameters(inputs, origin, step_s, query.format == "emhass-timestamps"))


def add_routes(router: APIRouter, context: RouteContext) -> None:
    service, joint_service = context.service, context.joint_service

    @add_forecast_route(router, "/sites/{site:path}/forecast", "site_forecast", schemas.ForecastRow)
    def get_site_forecast(site: str, query: ForecastQueryParameters) -> Response:
        """The output of `commonwatt forecast` for this site on the stored readings."""
        if query.is_for_emhass:
            return build_emhass_response(context, query, [site])
        settings = query.to_settings(ForecastSettings)
        compute_table = joint_service.sample_site_scenarios if settings.scenarios else service.forecast
        return build_forecast_response(context, compute_table(site, settings), query, [site])

    @add_forecast_route(router, "/sites/{site:path}/nowcast", "site_nowcast", schemas.ForecastRow)
    def get_site_nowcast(site: str, query: ForecastQueryParameters) -> Response:
        """The output of `commonwatt nowcast` for this site: estimates from its latest reading to the origin."""
        if query.is_for_emhass:
            raise SettingsError("EMHASS takes a forecast, not a nowcast; set format to json or csv.")
        return build_table_response(service.forecast(site, query.to_settings(NowcastSettings)), query.format)

    @add_forecast_route(router, "/forecasts", "all_forecasts", schemas.ForecastRow)
    def get_all_forecasts(query: ForecastQueryParameters) -> Response:
        """The forecast of every site that has one, with times in UTC."""
        if query.is_for_emhass:
            return build_emhass_response(context, query, sorted(service.run_loader.get_latest().run.sites))
        settings = query.to_settings(ForecastSettings)
        tables = joint_service.sample_all_scenarios(settings) if settings.scenarios else []
        site_names, table_by_site = [] if settings.scenarios else list(service.run_loader.get_latest().run.sites), {}
        for site in service.prefetch_sites(site_names, settings):
            with suppress(ReadingsError):
                table_by_site[site] = service.forecast(site, settings)
        tables += [table_by_site[site] for site in sorted(table_by_site)]
        if not tables:
            raise ReadingsError(
                "No site has a reading that a forecast can use; /sites says why. Post some to /readings."
            )
        utc_times = pl.col(pl.Datetime).dt.convert_time_zone("UTC")
        # Only tables in one time zone can be concatenated, and converting each table takes longer than encoding it.
        parts = (pl.concat(part, how="diagonal") for _, part in groupby(tables, lambda table: table["origin"].dtype))
        table = pl.concat([part.with_columns(utc_times) for part in parts], how="diagonal")
        return build_forecast_response(context, table, query, [table["site"][0]])
