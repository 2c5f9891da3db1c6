"""The retained messages with each site's forecast from the current interval, and with the forecasts for EMHASS."""

import json
import logging
import math
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice

import polars as pl

from commonwatt.core.series import SiteInfo
from commonwatt.core.table_output import format_json
from commonwatt.errors import CommonwattError
from commonwatt.forecasting.emhass import EmhassInput, build_emhass_parameters, compute_emhass_series
from commonwatt.server.mqtt.discovery import build_discovery_messages
from commonwatt.server.mqtt.topics import OFFLINE, ONLINE, Topics
from commonwatt.server.service import ForecastService, SiteVersion
from commonwatt.settings.forecast import ForecastSettings
from commonwatt.settings.mqtt import MqttSettings
from commonwatt.settings.output import EMHASS_HORIZON

log = logging.getLogger("commonwatt")

Messages = dict[str, str]
"""Payloads by topic. An empty payload deletes the retained message."""

_MAX_HOURLY_COUNT = 48
"""Keeps a sensor's attributes far below the 16 KiB that Home Assistant's recorder stores."""
_DAILY_HORIZON = timedelta(hours=26)
"""Reaches into tomorrow from any time of a 25-hour day."""


class ForecastPublisher:
    """Builds the messages of a site whenever its data changes or an interval begins. Not thread-safe."""

    def __init__(self, settings: MqttSettings, service: ForecastService) -> None:
        self._settings, self._service, self._topics = settings, service, Topics(settings.prefix)
        self._emhass_step_s = int(settings.emhass_step.total_seconds())
        self._published_states: dict[str, tuple[SiteVersion, int] | None] = {}
        self._emhass_inputs: dict[str, EmhassInput] = {}
        self._emhass_origin_s = 0
        self._error_messages: dict[str, str] = {}

    def add_published_site(self, site_name: str) -> None:
        """Record that the broker retains messages for `site_name`, so that they are deleted if it is not served."""
        self._published_states.setdefault(site_name, None)

    def iter_updates(self, should_stop: Callable[[], bool]) -> Iterator[Messages]:
        now = datetime.fromtimestamp(self._service.clock() // 60 * 60, UTC)
        now_s, listed_names = int(now.timestamp()), self._settings.sites
        versions = self._service.get_versions()
        versions = (
            versions if listed_names is None else {name: versions[name] for name in listed_names if name in versions}
        )
        has_changed = False
        for name in self._published_states.keys() - versions.keys():
            del self._published_states[name]
            self._emhass_inputs.pop(name, None)
            has_changed = True
            yield dict.fromkeys(self._build_site_messages(name, "", ""), "")
        for name, version in versions.items():
            if should_stop():
                return
            model = version.loaded_run.run.sites[name]
            state = version, (now_s - model.trained_until_s) // model.step_s
            if self._published_states.get(name) != state:
                self._published_states[name], has_changed = state, True
                yield self._build_site_messages(name, *self._forecast_site(model.info, now))
        # Every UTC offset is a multiple of 15 minutes, so this precedes or equals each local boundary of that step.
        emhass_origin_s = now_s - now_s % math.gcd(self._emhass_step_s, 900)
        if has_changed or emhass_origin_s != self._emhass_origin_s:
            self._emhass_origin_s = emhass_origin_s
            yield self._build_emhass_messages(now, is_complete=len(self._emhass_inputs) == len(versions) > 0)

    def _forecast_site(self, info: SiteInfo, now: datetime) -> tuple[str, str]:
        """Return the payloads of the `forecast` and `summary` topics, which are empty if there is no forecast."""

        def forecast(**values: object) -> pl.DataFrame:
            return self._service.forecast(info.name, ForecastSettings.from_values(origin=now, **values))

        self._emhass_inputs.pop(info.name, None)
        try:
            table = forecast(horizon=self._settings.horizon)
            daily = forecast(horizon=_DAILY_HORIZON, daily=True)
            emhass_table = table if self._settings.horizon >= EMHASS_HORIZON else forecast(horizon=EMHASS_HORIZON)
        except CommonwattError as error:
            if self._error_messages.get(info.name) != str(error):
                log.warning(f"Site {info.name!r} has no forecast to publish. {error}")
            self._error_messages[info.name] = str(error)
            return "", ""
        self._emhass_inputs[info.name] = EmhassInput(info, emhass_table)
        (hourly_w,) = compute_emhass_series([self._emhass_inputs[info.name]], now, 3600).values()
        today, tomorrow, *_ = daily.iter_rows(named=True)
        summary = {
            "origin": table["origin"][0].isoformat(),
            "status": table["status"][0],
            "power_now_w": round(1000 * table["forecast_kw"][0], 1),
            "energy_rest_of_today_kwh": round(today["forecast_kwh"], 3),
            "energy_tomorrow_kwh": round(tomorrow["forecast_kwh"], 3),
            "energy_tomorrow_q10_kwh": round(tomorrow["q10_kwh"], 3),
            "energy_tomorrow_q90_kwh": round(tomorrow["q90_kwh"], 3),
            "hourly_w": dict(islice(hourly_w.items(), _MAX_HOURLY_COUNT)),
        }
        return format_json(table), json.dumps(summary)

    def _build_site_messages(self, site_name: str, forecast_payload: str, summary_payload: str) -> Messages:
        prefix = self._settings.discovery_prefix
        payloads = {"forecast": forecast_payload, "summary": summary_payload}
        payloads["status"] = ONLINE if forecast_payload else OFFLINE
        messages = build_discovery_messages(prefix, self._topics, site_name) if prefix else {}
        return messages | {self._topics.format_site_topic(site_name, leaf): text for leaf, text in payloads.items()}

    def _build_emhass_messages(self, now: datetime, is_complete: bool) -> Messages:
        """A sum that lacks a site would mislead the optimizer, so there is then no message."""
        inputs = [*self._emhass_inputs.values()]
        return {
            f"{self._settings.prefix}/{name}": (
                json.dumps(build_emhass_parameters(inputs, now, self._emhass_step_s, has_timestamps))
                if is_complete
                else ""
            )
            for name, has_timestamps in (("emhass", False), ("emhass-timestamps", True))
        }
