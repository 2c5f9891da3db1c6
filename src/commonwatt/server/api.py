"""The HTTP application: authorization, error responses, and the routes in `routes/`."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from commonwatt.core.database import DatabaseError
from commonwatt.errors import CommonwattError, MemberError, SettingsError
from commonwatt.readings.database.store import StoreError
from commonwatt.server import request_checks, rows, schemas
from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.server.joint_forecasts import JointForecastService
from commonwatt.server.metrics import PrometheusMetrics
from commonwatt.server.routes import archive, forecasts, groups, monitoring, readings, sites
from commonwatt.server.routes.context import RouteContext
from commonwatt.server.routes.responses import EscapedJsonResponse
from commonwatt.server.run_loader import UnknownSiteError

_ROUTE_MODULES = (
    readings,
    forecasts,
    groups,
    archive,
    sites,
    monitoring,
)
_STATUS_CODE_BY_ERROR = {
    UnknownSiteError: 404,
    SettingsError: 422,
    rows.RowError: 422,
    MemberError: 500,
    StoreError: 503,
    DatabaseError: 503,
}
"""Any other error is a conflict with the stored data, with status 409."""
_SECURITY_HEADERS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY", "Cache-Control": "no-store"}


def create_app(refresher: ForecastRefresher, token: str | None) -> FastAPI:
    """Build the application. If `token` is None, it accepts only requests whose Host header names loopback."""
    # FastAPI's documentation pages are disabled, because they load external scripts.
    app = FastAPI(title="commonwatt", version=version("commonwatt"), docs_url=None, redoc_url=None)
    metrics = PrometheusMetrics(refresher)

    async def authorize_request(request: Request) -> None:
        request_checks.authorize_request(request, token)

    app.include_router(
        _create_router(RouteContext(refresher.service, refresher, metrics, JointForecastService(refresher.service))),
        dependencies=[Depends(authorize_request), *([Depends(HTTPBearer(auto_error=False))] if token else [])],
        responses={
            "4XX": {"model": schemas.Problem, "description": "The request was rejected, and nothing was changed."}
        },
    )

    @app.get("/health", name="health", operation_id="health")
    def get_health() -> schemas.Health:
        """Needs no token. Returns 503 if the database cannot be read."""
        refresher.service.run_loader.get_latest()
        try:
            refresher.service.store.get_revision("")
        except StoreError:
            raise StoreError("The database cannot be read; see the service's log.") from None
        return schemas.Health(status="degraded" if refresher.service.run_loader.reload_error else "ok")

    app.add_middleware(_RequestRecorder, metrics=metrics)
    for error_type in (CommonwattError, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_type, _handle_error)
    return app


class _RequestRecorder:
    """Adds the security headers and records the duration. FastAPI's `middleware` decorator costs a task per request."""

    def __init__(self, app: ASGIApp, metrics: PrometheusMetrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_s = time.perf_counter()

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
                route_name = getattr(scope.get("route"), "name", "other")
                self._metrics.request_duration.labels(route_name, message["status"]).observe(
                    time.perf_counter() - start_s
                )
            await send(message)

        await self._app(scope, receive, send_and_record)


def _create_router(context: RouteContext) -> APIRouter:
    router = APIRouter(generate_unique_id_function=lambda route: route.name, default_response_class=EscapedJsonResponse)
    for module in _ROUTE_MODULES:
        module.add_routes(router, context)
    return router


async def _handle_error(request: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        return JSONResponse({"detail": f"The query's {rows.describe_validation_errors(error.errors())}."}, 422)
    return JSONResponse({"detail": str(error)}, _STATUS_CODE_BY_ERROR.get(type(error), 409))
