"""The Prometheus metrics of the service."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily

from commonwatt.core.text import escape_control_characters
from commonwatt.server.drift import DRIFT_WINDOW_DAYS
from commonwatt.server.forecast_refresher import ForecastRefresher, SiteForecastStatus

_SITE_GAUGES: dict[str, tuple[str, Callable[[SiteForecastStatus], float | None]]] = {
    "forecast_available": ("1 if the site has a forecast.", lambda status: status.forecast is not None),
    "latest_reading_timestamp_seconds": ("End of the latest usable reading.", lambda status: status.read_until_s),
}
_DRIFT_GAUGES = {
    "scored": "Number of scored forecast intervals",
    "rmse_kw": "RMSE of the forecasts, all leads",
    "bias_kw": "Mean of forecast minus reading",
    "error_ratio": "RMSE divided by the validation RMSE",
    "coverage": "Share of readings inside the 80% band",
}


class PrometheusMetrics:
    def __init__(self, refresher: ForecastRefresher) -> None:
        self._refresher = refresher
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.stored_rows = Counter("commonwatt_rows", "Rows stored, by route.", ["route"], registry=self._registry)
        self.request_duration = Histogram(
            "commonwatt_request_seconds", "Request duration.", ["route", "status"], registry=self._registry
        )

    def render_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        run_loader = self._refresher.service.run_loader
        stale_sites = self._refresher.find_stale_sites()
        statuses = self._refresher.get_statuses()
        yield GaugeMetricFamily(
            "commonwatt_run_loaded_timestamp_seconds", "When the run was loaded.", run_loader.get_latest().loaded_at_s
        )
        yield GaugeMetricFamily(
            "commonwatt_run_reload_failed", "1 if RUN is unreadable now.", bool(run_loader.reload_error)
        )
        yield GaugeMetricFamily("commonwatt_sites_behind", "Sites whose metrics are being updated.", len(stale_sites))
        refit_count = len(self._refresher.service.refit_queue)
        yield GaugeMetricFamily("commonwatt_sites_awaiting_refit", "Sites whose daily refit is postponed.", refit_count)
        exchange = self._refresher.service.get_exchange_status()
        if exchange.signals_until:
            yield GaugeMetricFamily(
                "commonwatt_signals_timestamp_seconds", "End of the latest sum.", exchange.signals_until.timestamp()
            )
        if exchange.connected is not None:
            yield GaugeMetricFamily("commonwatt_coordinator_connected", "1 if it is reachable.", exchange.connected)
        for name, (description, get_value) in _SITE_GAUGES.items():
            yield _build_site_gauge(name, description, {status.info.name: get_value(status) for status in statuses})
        for name, description in _DRIFT_GAUGES.items():
            value_by_site = {status.info.name: getattr(status.drift, name) for status in statuses if status.drift}
            yield _build_site_gauge(
                f"drift_{name}", f"{description}, over the latest {DRIFT_WINDOW_DAYS} days of readings.", value_by_site
            )


def _build_site_gauge(name: str, description: str, value_by_site: dict[str, float | None]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"commonwatt_{name}", description, labels=["site"])
    for site, value in value_by_site.items():
        if value is not None:
            family.add_metric([escape_control_characters(site)], value)
    return family
