"""Storage of the readings that arrive over MQTT: sensors' samples, and rows as `POST /readings` takes them."""

import logging
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from commonwatt.core.local_time import DAY_S
from commonwatt.errors import CommonwattError, SettingsError
from commonwatt.readings.database.store import MeterConflictError, StreamKey, make_records
from commonwatt.server import rows
from commonwatt.server.mqtt.integrators import CounterIntegrator, Integrator, PowerIntegrator
from commonwatt.server.mqtt.payloads import PayloadError, parse_sample
from commonwatt.server.service import ForecastService
from commonwatt.settings.mqtt import MqttSettings, TopicSettings
from commonwatt.settings.output import get_unit_scale, is_energy_unit
from commonwatt.site.site_model import SiteModel

log = logging.getLogger("commonwatt")

MAX_PAYLOAD_BYTES = 256 * 2**10
MAX_MESSAGES_PER_MINUTE = 6000
"""The limit for each topic."""
_MIN_DEFAULT_EXPIRY_S = 20 * 60
_WARNING_INTERVAL_S = 3600
_MAX_PENDING_AGE_S = 2 * DAY_S


@dataclass(frozen=True, eq=False)
class _Sensor:
    settings: TopicSettings
    timezone: str
    integrator: Integrator

    @classmethod
    def create(cls, settings: TopicSettings, model: SiteModel) -> "_Sensor":
        default_expiry_s = max(2 * model.step_s, _MIN_DEFAULT_EXPIRY_S)
        expiry_s = settings.expire_after.total_seconds() if settings.expire_after else default_expiry_s
        integrator_type = CounterIntegrator if is_energy_unit(settings.unit) else PowerIntegrator
        integrator = integrator_type(model.step_s, model.trained_until_s % model.step_s, expiry_s)
        return cls(settings, model.info.timezone, integrator)

    def add_payload(self, payload: bytes, is_retained: bool, now_s: float) -> None:
        time_s, value = parse_sample(payload, self.settings, self.timezone, now_s)
        if value is None:
            self.integrator.mark_unavailable(time_s)
        elif is_retained and not self.settings.time_field:
            self.integrator.add_undated_sample(now_s, value * get_unit_scale(self.settings.unit))
        elif time_s > self.integrator.sample_time_s or not self.settings.time_field:
            self.integrator.add_sample(time_s, value * get_unit_scale(self.settings.unit))


class _SensorSum:
    """The sensors whose sum is one stream. An interval has a reading once it has one from each of them."""

    def __init__(self) -> None:
        self.sensors: list[_Sensor] = []
        self._parts_kw: dict[int, dict[_Sensor, float]] = defaultdict(dict)

    def collect_readings(self, now_s: float) -> dict[int, float]:
        """Return the kW of the intervals that are complete and not yet discarded, by their start."""
        latest_sample_s = max(sensor.integrator.sample_time_s for sensor in self.sensors)
        for sensor in self.sensors:
            # A dated sample may arrive late, so the service's clock says nothing about its sensor.
            sensor.integrator.advance(latest_sample_s if sensor.settings.time_field else now_s, latest_sample_s)
            for start_s, power_kw in sensor.integrator.pop_readings().items():
                self._parts_kw[start_s][sensor] = power_kw * sensor.settings.factor
        readings_kw = {
            start_s: sum(parts_kw.values())
            for start_s, parts_kw in self._parts_kw.items()
            if len(parts_kw) == len(self.sensors)
        }
        self.discard(
            [start_s for start_s in self._parts_kw.keys() - readings_kw if start_s < now_s - _MAX_PENDING_AGE_S]
        )
        return readings_kw

    def discard(self, starts_s: Sequence[int]) -> None:
        for start_s in starts_s:
            del self._parts_kw[start_s]


class ReadingsIngester:
    """Thread-safe. A bad message is logged, at most once an hour for its topic, and changes nothing."""

    def __init__(self, settings: MqttSettings, service: ForecastService) -> None:
        self._service = service
        self._lock = threading.Lock()
        self._row_types: dict[str, type[rows.Row]] = {
            f"{settings.prefix}/readings": rows.Reading,
            f"{settings.prefix}/weather": rows.Weather,
        }
        self._sensors_by_topic: dict[str, list[_Sensor]] = {}
        self._sums: dict[StreamKey, _SensorSum] = defaultdict(_SensorSum)
        self._minute = 0
        self._message_counts: Counter[str] = Counter()
        self._warning_times_s: dict[str, float] = {}
        models = service.run_loader.get_latest().run.sites
        for name in (*(topic.site for topic in settings.readings), *(settings.sites or ())):
            if name not in models:
                raise SettingsError(f"The run has no site {name!r}; correct its name in the --mqtt file.")
        for topic in settings.readings:
            sensor = _Sensor.create(topic, models[topic.site])
            self._sensors_by_topic.setdefault(topic.topic, []).append(sensor)
            self._sums[StreamKey(topic.site, "power_kw", topic.meter)].sensors.append(sensor)

    def get_qos_by_topic(self) -> dict[str, int]:
        """A broker queues QoS 1 while the service is away. An undated sample would then get the wrong time."""
        return dict.fromkeys(self._row_types, 1) | {
            topic: int(all(sensor.settings.time_field for sensor in sensors))
            for topic, sensors in self._sensors_by_topic.items()
        }

    def handle_message(self, topic: str, payload: bytes, is_retained: bool) -> None:
        if topic not in self._sensors_by_topic and topic not in self._row_types:
            return  # The broker keeps the subscriptions of earlier settings.
        now_s, failure = self._service.clock(), f"Ignored a message on {topic!r}"
        with self._lock, self._log_errors(failure):
            self._check_limits(topic, payload, now_s)
            for sensor in self._sensors_by_topic.get(topic, ()):
                with self._log_errors(failure):  # One missing field must not affect the other sensors.
                    sensor.add_payload(payload, is_retained, now_s)
            if topic in self._row_types and payload:
                self._store_rows(self._row_types[topic], payload, is_retained, now_s)

    def mark_unavailable(self) -> None:
        """Stop holding undated values, because changes to them may be missed."""
        with self._lock:
            for sensors in self._sensors_by_topic.values():
                for sensor in sensors:
                    if not sensor.settings.time_field:
                        sensor.integrator.mark_unavailable(self._service.clock())

    def store_complete_intervals(self) -> None:
        """If the database cannot be written, the readings are kept for the next call."""
        with self._lock:
            for stream, sensor_sum in self._sums.items():
                if readings_kw := sensor_sum.collect_readings(self._service.clock()):
                    with self._log_errors(f"Cannot store the MQTT readings of site {stream.site!r}"):
                        try:
                            self._service.store.add({stream: make_records([*readings_kw], [*readings_kw.values()])})
                        except MeterConflictError:
                            sensor_sum.discard([*readings_kw])
                            raise
                        sensor_sum.discard([*readings_kw])

    def _check_limits(self, topic: str, payload: bytes, now_s: float) -> None:
        if now_s // 60 != self._minute:
            self._minute, self._message_counts = int(now_s // 60), Counter()
        self._message_counts[topic] += 1
        if self._message_counts[topic] > MAX_MESSAGES_PER_MINUTE:
            raise PayloadError(f"the topic exceeds {MAX_MESSAGES_PER_MINUTE:,} messages a minute; publish less often")
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise PayloadError(f"it exceeds {MAX_PAYLOAD_BYTES // 2**10} KiB; send the rows in parts")

    def _store_rows(self, row_type: type[rows.Row], payload: bytes, is_retained: bool, now_s: float) -> None:
        _, streams = rows.parse_rows(payload, False, row_type, self._service.run_loader.get_latest(), now_s)
        if is_retained:  # It is replayed at each connection, so like a file it must not undo corrections or deletions.
            self._service.store.add_from_files(streams)
        else:
            self._service.store.add(streams)
        self._service.run_loader.activate_sites({stream.site for stream in streams})

    @contextmanager
    def _log_errors(self, failure: str) -> Iterator[None]:
        try:
            yield
        except CommonwattError as error:
            now_s = self._service.clock()
            if now_s - self._warning_times_s.get(failure, -math.inf) >= _WARNING_INTERVAL_S:
                self._warning_times_s[failure] = now_s
                log.warning(f"{failure}: {str(error).removesuffix('.')}.")
