"""The objects that routes use."""

from dataclasses import dataclass

from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.server.joint_forecasts import JointForecastService
from commonwatt.server.metrics import PrometheusMetrics
from commonwatt.server.service import ForecastService


@dataclass(frozen=True)
class RouteContext:
    service: ForecastService
    refresher: ForecastRefresher
    metrics: PrometheusMetrics
    joint_service: JointForecastService
