"""The connection to the broker, and the thread that stores complete intervals and publishes forecasts."""

import logging
import ssl
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from paho.mqtt import client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from commonwatt.core.local_time import DAY_S
from commonwatt.core.sockets import is_loopback
from commonwatt.errors import CommonwattError, SettingsError
from commonwatt.server.mqtt.ingestion import MAX_PAYLOAD_BYTES, ReadingsIngester
from commonwatt.server.mqtt.publication import ForecastPublisher, Messages
from commonwatt.server.mqtt.topics import OFFLINE, ONLINE, Topics
from commonwatt.server.service import ForecastService
from commonwatt.settings.mqtt import MqttSettings

log = logging.getLogger("commonwatt")

_POLL_INTERVAL_S = 1.0
_RECONNECT_DELAYS_S = 1, 30
_SESSION_EXPIRY_S = 7 * DAY_S
_MAX_PACKET_BYTES = 16 * MAX_PAYLOAD_BYTES
"""The broker discards a larger packet. A smaller one that exceeds the payload limit is received, and so is logged."""


class MqttConnection:
    """Keeps connecting until it is closed, and publishes every retained message again after each connection."""

    def __init__(self, settings: MqttSettings, service: ForecastService) -> None:
        self._settings, self._topics = settings, Topics(settings.prefix)
        self._ingester = ReadingsIngester(settings, service)
        self._publisher = ForecastPublisher(settings, service)
        self._port = settings.port or (8883 if settings.uses_tls else 1883)
        self._birth_topic = f"{settings.discovery_prefix}/status" if settings.discovery_prefix else None
        self._retained: Messages = {self._topics.status: ONLINE}
        self._retained_site_names: SimpleQueue[str] = SimpleQueue()
        self._needs_republishing = threading.Event()
        self._stop_event = threading.Event()
        self._last_problem: str | None = None
        self._client = _create_client(settings)
        self._client.will_set(self._topics.status, OFFLINE, qos=1, retain=True)
        self._client.on_connect = self._handle_connect
        self._client.on_connect_fail = lambda *_: self._log_problem(f"is unreachable ({sys.exception()})")
        self._client.on_disconnect = self._handle_disconnect
        self._client.on_subscribe = self._handle_subscribe
        self._client.on_message = self._handle_message

    @contextmanager
    def run_in_background(self, poll_interval_s: float = _POLL_INTERVAL_S) -> Iterator[None]:
        properties = Properties(PacketTypes.CONNECT)
        properties.SessionExpiryInterval, properties.MaximumPacketSize = _SESSION_EXPIRY_S, _MAX_PACKET_BYTES
        self._client.connect_async(self._settings.host, self._port, clean_start=False, properties=properties)
        self._client.loop_start()
        thread = threading.Thread(target=self._run_loop, args=[poll_interval_s], name="mqtt-publisher")
        thread.start()
        try:
            yield
        finally:
            self._stop_event.set()
            thread.join()
            self._client.disconnect(ReasonCode(PacketTypes.DISCONNECT, "Disconnect with will message"))
            self._client.loop_stop()
            self._ingester.store_complete_intervals()

    def _run_loop(self, poll_interval_s: float) -> None:
        while not self._stop_event.is_set():
            with _log_failure():
                self._ingester.store_complete_intervals()
                while not self._retained_site_names.empty():
                    self._publisher.add_published_site(self._retained_site_names.get())
                for messages in self._publisher.iter_updates(self._stop_event.is_set):
                    changes = {topic: text for topic, text in messages.items() if self._retained.get(topic) != text}
                    self._retained |= changes
                    self._publish(changes)
            if self._needs_republishing.is_set():
                self._needs_republishing.clear()
                self._publish(self._retained)
            self._stop_event.wait(poll_interval_s)

    def _publish(self, messages: Messages) -> None:
        """QoS 0 queues nothing during an outage, and suffices because a new connection publishes everything."""
        for topic, payload in messages.items():
            if self._client.is_connected():
                self._client.publish(topic, payload, retain=True)

    def _handle_connect(self, client: mqtt.Client, _data: Any, _flags: Any, reason: ReasonCode, _props: Any) -> None:
        if reason.is_failure:
            self._log_problem(f"refused the connection ({reason})")
            return
        if self._last_problem:
            log.warning(f"Connected to the MQTT broker at {self._settings.host}:{self._port}.")
        self._last_problem = None
        qos_by_topic = self._ingester.get_qos_by_topic() | {self._topics.site_status_filter: 0}
        client.subscribe([*qos_by_topic.items(), *([(self._birth_topic, 0)] if self._birth_topic else [])])
        self._needs_republishing.set()

    def _handle_subscribe(self, _client: Any, _data: Any, _id: int, reasons: list[ReasonCode], _props: Any) -> None:
        if failures := [str(reason) for reason in reasons if reason.is_failure]:
            log.warning(f"The MQTT broker refused a subscription ({failures[0]}); allow it in the broker's ACL.")

    def _handle_disconnect(self, _client: Any, _data: Any, _flags: Any, reason: ReasonCode, _props: Any) -> None:
        self._ingester.mark_unavailable()
        if not self._stop_event.is_set() and not self._last_problem:
            self._log_problem(f"closed the connection ({reason})")

    def _handle_message(self, _client: Any, _data: Any, message: mqtt.MQTTMessage) -> None:
        with _log_failure():
            if message.topic == self._birth_topic:
                if message.payload == ONLINE.encode():
                    self._needs_republishing.set()
                elif not message.retain:
                    self._ingester.mark_unavailable()
            elif not mqtt.topic_matches_sub(self._topics.site_status_filter, message.topic):
                self._ingester.handle_message(message.topic, bytes(message.payload), message.retain)
            elif message.retain:
                self._retained_site_names.put(self._topics.parse_site_name(message.topic))

    def _log_problem(self, problem: str) -> None:
        if problem != self._last_problem:
            log.warning(
                f"The MQTT broker at {self._settings.host}:{self._port} {problem}; retrying. "
                "If this lasts, check the address, the TLS settings and the credentials in the --mqtt file."
            )
        self._last_problem = problem


def _create_client(settings: MqttSettings) -> mqtt.Client:
    client = mqtt.Client(CallbackAPIVersion.VERSION2, client_id=settings.prefix, protocol=mqtt.MQTTv5)
    client.reconnect_delay_set(*_RECONNECT_DELAYS_S)
    if settings.username:
        client.username_pw_set(settings.username, _read_password(settings))
    if settings.uses_tls:
        try:
            context = ssl.create_default_context(cafile=settings.ca_file)
            if settings.certificate:
                context.load_cert_chain(settings.certificate, password="")  # Never prompt for a passphrase.
        except OSError as error:
            raise SettingsError(
                f"Cannot load ca_file or certificate ({error}); give PEM files, with an unencrypted key in certificate."
            ) from None
        client.tls_set_context(context)
    elif not is_loopback(settings.host):
        log.warning("Without tls = true in the --mqtt file, the password and the readings are sent unencrypted.")
    return client


def _read_password(settings: MqttSettings) -> str | None:
    try:
        path = settings.password_file
        return path.read_text("utf-8-sig", "replace").rstrip("\r\n") if path else None
    except OSError as error:
        raise SettingsError(f"Cannot read password_file ({error.strerror}); correct it in the --mqtt file.") from None


@contextmanager
def _log_failure() -> Iterator[None]:
    """Keep the calling thread alive."""
    try:
        yield
    except CommonwattError as error:
        log.warning(error)
    except Exception:
        log.exception("The MQTT client failed to process a message or a forecast.")
