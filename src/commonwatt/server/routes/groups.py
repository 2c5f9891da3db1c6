"""Routes that list the groups and forecast their totals."""

from fastapi import APIRouter, Response
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from commonwatt.forecasting.groups import GroupKind, build_group_info, get_group_kind
from commonwatt.server.routes.context import RouteContext
from commonwatt.server.routes.forecasts import (
    ForecastQueryParameters,
    add_forecast_route,
    build_emhass_response,
    build_forecast_response,
)
from commonwatt.settings.forecast import ForecastSettings

_KIND_DESCRIPTION = "net_load is the group's load minus its PV."


class Group(BaseModel):
    group: str
    kind: GroupKind = Field(description=_KIND_DESCRIPTION)
    sites: list[str]
    limit_kw: float | None
    backfeed_limit_kw: float | None


class GroupForecastRow(BaseModel):
    """A row of the forecast format for a group's total, with quantiles and exceedance probabilities as for a site."""

    model_config = ConfigDict(extra="allow")

    group: str
    origin: AwareDatetime
    timestamp: AwareDatetime = Field(description="The start of the interval.")
    forecast_kw: float = Field(description="The mean.")
    sites: int = Field(description="The number of sites in the total. A load without readings is left out.")
    kind: GroupKind = Field(description=_KIND_DESCRIPTION)


def add_routes(router: APIRouter, context: RouteContext) -> None:
    joint_service = context.joint_service

    @router.get("/groups", name="groups")
    def list_groups() -> list[Group]:
        """The groups of the sites file, with their sites and limits."""
        groups = []
        for name, site_infos in joint_service.list_groups().items():
            info = build_group_info(name, site_infos)
            groups.append(
                Group(
                    group=name,
                    kind=get_group_kind(site_infos),
                    sites=[site_info.name for site_info in site_infos],
                    limit_kw=info.limit_kw,
                    backfeed_limit_kw=info.backfeed_limit_kw,
                )
            )
        return groups

    @add_forecast_route(router, "/groups/{group:path}/forecast", "group_forecast", GroupForecastRow)
    def get_group_forecast(group: str, query: ForecastQueryParameters) -> Response:
        """The output of `commonwatt forecast --groups` for this group on the stored readings."""
        site_names = [info.name for info in joint_service.list_groups().get(group, ())]
        if query.is_for_emhass and site_names:
            return build_emhass_response(context, query, site_names)
        table = joint_service.forecast_group(group, query.to_settings(ForecastSettings))
        response = build_forecast_response(context, table, query, site_names)
        if "sites" in table.columns and (missing_count := len(site_names) - table["sites"][0]) > 0:
            warning = f"The total excludes {missing_count:,} of the group's sites, for lack of readings."
            response.headers.append("Commonwatt-Warning", warning)
        return response
