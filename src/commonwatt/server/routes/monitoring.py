"""Routes for the dashboard, the metrics and the state of the exchange."""

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse, PlainTextResponse

from commonwatt.server.dashboard import render_dashboard
from commonwatt.server.exchange_status import Exchange
from commonwatt.server.routes.context import RouteContext


def add_routes(router: APIRouter, context: RouteContext) -> None:
    service, refresher, metrics = context.service, context.refresher, context.metrics

    @router.get("/exchange", name="exchange")
    def get_exchange() -> Exchange:
        """The state of the neighbor exchange, and of the connection to a coordinator."""
        return service.get_exchange_status()

    @router.get("/metrics", response_class=PlainTextResponse)
    def get_metrics() -> Response:
        """The metrics, in the Prometheus text format."""
        return Response(metrics.render_text(), media_type="text/plain; version=0.0.4")

    @router.get("/", name="page", response_class=HTMLResponse)
    def get_dashboard(site: str = "", find: str = "", content_only: bool = False) -> str:
        """The dashboard. It lists the riskiest sites whose name or group contains `find`, and also plots `site`."""
        return render_dashboard(refresher, site, find, has_scripts=not content_only)
