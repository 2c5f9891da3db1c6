"""Routes that list, add and remove sites."""

from datetime import UTC, datetime

from fastapi import APIRouter

from commonwatt.readings.database.site_definitions import write_site_definitions
from commonwatt.server import request_checks, schemas
from commonwatt.server.routes.context import RouteContext
from commonwatt.server.routes.readings import Body, MediaType
from commonwatt.server.site_requests import NewSite, SiteConflictError, parse_new_sites


def add_routes(router: APIRouter, context: RouteContext) -> None:
    service, refresher = context.service, context.refresher

    @router.get("/sites", name="sites")
    def list_sites() -> list[schemas.Site]:
        """The sites of the run, and those that were added."""
        trained_sites = service.run_loader.get_latest().stored_run.sites
        return [
            schemas.Site(
                site=status.info.name,
                kind=status.info.kind,
                timezone=status.info.timezone,
                step_minutes=status.step_s // 60,
                read_until=datetime.fromtimestamp(status.read_until_s, UTC) if status.read_until_s else None,
                trained=status.info.name in trained_sites,
                problem=status.error_message,
                gains=schemas.Gains.from_split(refresher.gain_monitor.get_split(status.info.name)),
            )
            for status in refresher.get_statuses()
        ]

    @router.post("/sites", openapi_extra=schemas.build_request_body_schema(NewSite))
    def post_sites(media_type: MediaType, body: Body) -> schemas.Stored:
        """Add sites, atomically. Posting an added site again replaces its fields."""
        is_csv = media_type == request_checks.CSV_MEDIA_TYPE
        definitions = parse_new_sites(body, is_csv, service.run_loader.get_latest())
        write_site_definitions(service.store, definitions)
        service.run_loader.update_sites()
        return schemas.Stored(rows=len(definitions))

    @router.delete("/sites/{site:path}")
    def delete_site(site: str) -> schemas.Removed:
        """Delete a site that is in neither the run nor the sites file, with its readings and archived forecasts."""
        loaded_run = service.run_loader.get_latest()
        if site in loaded_run.stored_run.sites or site in loaded_run.file_site_names:
            raise SiteConflictError(
                f"The run or the sites file has site {site!r}; remove it there first, or delete only its readings."
            )
        if not service.store.get_revision(site):
            loaded_run.require_site(site)
        removed_count = service.store.remove_site(site)
        service.run_loader.update_sites()
        return schemas.Removed(values=removed_count)
