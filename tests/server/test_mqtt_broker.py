"""The service's MQTT client against a real Mosquitto, with the settings file from the manual."""

import json
import re
import subprocess
from contextlib import ExitStack, closing
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import jinja2
import numpy as np
import polars as pl
import pytest
from mosquitto import HOST, PASSWORD, USERNAME, Broker, Recorder, wait_until

import commonwatt
from commonwatt.readings.database.store import ReadingsStore, StreamKey
from commonwatt.server.mqtt import connection
from commonwatt.server.run_loader import RunLoader
from commonwatt.server.service import ForecastService
from commonwatt.server.stream_conversion import read_streams_from_files
from commonwatt.settings.mqtt import MqttSettings, load_mqtt_settings

MANUAL_PATH = Path(__file__).parents[2] / "docs/home-assistant.md"
POWER_TOPIC = "statestream/sensor/house_power/state"


@pytest.fixture
def home(federation, tmp_path, monkeypatch):
    """A service with the federation's readings, whose clock stands at their end."""
    monkeypatch.setattr(connection, "_RECONNECT_DELAYS_S", (0.05, 0.05))
    clock = SimpleNamespace(now_s=federation.end_time.timestamp())
    with closing(ReadingsStore(tmp_path / "db", lambda: clock.now_s)) as store:
        run_loader = RunLoader(federation.run_directory)
        for streams in read_streams_from_files(federation.readings, run_loader.get_latest().builder):
            store.add(streams)
        service = ForecastService(run_loader, store)

        def connect(settings):
            return connection.MqttConnection(settings, service).run_in_background(poll_interval_s=0.05)

        yield SimpleNamespace(clock=clock, store=store, connect=connect)


def load_manual_settings(directory, port, rooftop_name):
    text = re.search(r"```toml\n(.*?)```", MANUAL_PATH.read_text("utf-8"), re.S)[1]
    text = text.replace("1883", str(port)).replace('"north"', '"feeder"').replace('"school"', json.dumps(rooftop_name))
    (directory / "mqtt.toml").write_text(text)
    (directory / "mqtt-password").write_text(PASSWORD + "\n")
    return load_mqtt_settings(directory / "mqtt.toml")


def check_discovery(recorder, site_names):
    """Render each sensor's templates on its retained state, as Home Assistant would."""
    topics = [topic for topic in list(recorder.payloads) if topic.endswith("/config")]
    configs = [json.loads(recorder.payloads[topic][-1]) for topic in topics]
    assert all(re.fullmatch(r"homeassistant/sensor/[a-zA-Z0-9_-]+/config", topic) for topic in topics)
    assert len({config["unique_id"] for config in configs}) == 6 * len(site_names)
    assert {config["device"]["name"] for config in configs} == {f"{name} forecast" for name in site_names}
    for config in configs:
        assert [recorder.wait_for(entry["topic"]) for entry in config["availability"]] == [b"online"] * 2
        state = json.loads(recorder.wait_for(config["state_topic"]))
        value = jinja2.Template(config["value_template"], undefined=jinja2.StrictUndefined).render(value_json=state)
        assert "unit_of_measurement" not in config or float(value) >= 0
        if template := config.get("json_attributes_template"):
            assert len(json.loads(jinja2.Template(template).render(value_json=state))["hourly_w"]) >= 47


def test_readings_in_and_forecasts_out_across_a_broker_restart(federation, home, tmp_path, caplog):
    broker, step_s = Broker(tmp_path), federation.run.sites["feeder"].step_s
    settings = load_manual_settings(tmp_path, broker.port, federation.rooftop_name)
    expected = commonwatt.forecast(federation.run, federation.readings, federation.end_time, horizon="48h")
    stale_topic, rooftop_topic = "commonwatt/sites/old/status", f"commonwatt/sites/{quote(federation.rooftop_name, '')}"

    def get_latest_reading():
        return home.store.read("feeder")[StreamKey("feeder", "power_kw")][-1]

    def send_row(recorder, power_kw):
        """Wait until the row is stored, and so until every earlier message is processed."""
        row = {"site": "feeder", "timestamp": (federation.end_time - timedelta(seconds=step_s)).isoformat()}
        recorder.publish("commonwatt/readings", json.dumps(row | {"power_kw": power_kw}))
        wait_until(lambda: get_latest_reading()["value"] == power_kw)

    with ExitStack() as client_stack:
        client_stack.enter_context(home.connect(settings))
        wait_until(lambda: "is unreachable" in caplog.text)
        with broker.run() as recorder:
            parameters = json.loads(recorder.wait_for("commonwatt/emhass"))
            rows = pl.DataFrame(json.loads(recorder.wait_for(f"{rooftop_topic}/forecast")))
            expected_kw = expected.filter(site=federation.rooftop_name)["forecast_kw"].to_numpy()
            np.testing.assert_allclose(rows["forecast_kw"], expected_kw, atol=1e-3)
            expected_w = 1000 * expected.filter(site="feeder")["forecast_kw"].to_numpy().reshape(96, -1).mean(1)
            np.testing.assert_allclose(parameters["load_power_forecast"][:95], expected_w[:95], rtol=1e-3)
            check_discovery(recorder, ["feeder", federation.rooftop_name])

            message_count = len(recorder.payloads["commonwatt/emhass"])
            recorder.publish("homeassistant/status", "online")
            wait_until(lambda: len(recorder.payloads["commonwatt/emhass"]) > message_count)

        with broker.run() as recorder:  # It has lost the session and the retained messages.
            recorder.wait_for("commonwatt/emhass")
            with Recorder(broker.plaintext_port) as late_recorder:
                assert late_recorder.wait_for("commonwatt/emhass") == recorder.wait_for("commonwatt/emhass")
            recorder.publish(POWER_TOPIC, "9500.0", retain=True)
            send_row(recorder, 9.25)
            home.clock.now_s += step_s
            wait_until(lambda: get_latest_reading().tolist() == (federation.end_time.timestamp(), 0, 9.5))
            next_origin = (federation.end_time + timedelta(seconds=step_s)).timestamp()
            recorder.wait_for(
                "commonwatt/sites/feeder/summary",
                lambda payload: datetime.fromisoformat(json.loads(payload)["origin"]).timestamp() == next_origin,
            )
            client_stack.close()
            recorder.wait_for("commonwatt/status", b"offline".__eq__)

            # The broker queues this row. The restarted service publishes no site, and so deletes their messages.
            row = {"site": "feeder", "timestamp": federation.end_time.isoformat(), "power_kw": 8.5}
            recorder.publish("commonwatt/readings", json.dumps(row))
            recorder.publish(stale_topic, "online", retain=True)
            with home.connect(settings.model_copy(update={"sites": ()})):
                wait_until(lambda: get_latest_reading()["value"] == 8.5)
                for topic in (stale_topic, f"{rooftop_topic}/forecast", "commonwatt/emhass"):
                    recorder.wait_for(topic, b"".__eq__)
    assert PASSWORD not in caplog.text


def test_tls_verifies_the_broker_and_a_wrong_password_is_reported(home, tmp_path, caplog):
    certificate_path, password_path = tmp_path / "broker.pem", tmp_path / "password"
    key_options = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-"]
    name_options = ["-subj", "/CN=broker", "-addext", f"subjectAltName=IP:{HOST}"]
    certificate_path.write_bytes(
        subprocess.check_output(["openssl", "req", "-x509", *key_options, *name_options], stderr=subprocess.DEVNULL)
    )
    broker = Broker(tmp_path, certificate_path)
    values = {"host": HOST, "port": broker.port, "username": USERNAME, "password_file": password_path, "sites": ()}
    password_path.write_text("wrong horse")
    with broker.run() as recorder:
        with home.connect(MqttSettings(tls=True, **values)):
            wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
        with home.connect(MqttSettings(ca_file=certificate_path, **values)):
            wait_until(lambda: "refused the connection (Not authorized)" in caplog.text)
        password_path.write_text(PASSWORD)
        with home.connect(MqttSettings(ca_file=certificate_path, **values)):
            assert recorder.wait_for("commonwatt/status") == b"online"
    assert "horse" not in caplog.text
