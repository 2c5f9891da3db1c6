"""The conversion of MQTT messages to stored readings, on an injected clock and without a broker."""

import json
from contextlib import closing
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest

from commonwatt.errors import SettingsError
from commonwatt.readings.database.store import ReadingsStore, StreamKey
from commonwatt.server.mqtt.ingestion import MAX_MESSAGES_PER_MINUTE, MAX_PAYLOAD_BYTES, ReadingsIngester
from commonwatt.server.mqtt.payloads import parse_sample
from commonwatt.server.run_loader import RunLoader
from commonwatt.server.service import ForecastService
from commonwatt.settings.mqtt import MqttSettings, TopicSettings, load_mqtt_settings

START_S = int(datetime(2026, 3, 1, tzinfo=UTC).timestamp())


@pytest.fixture
def create_ingester(federation, tmp_path):
    """Return a factory of ingesters for the site `feeder`. Their times are in steps from `START_S`."""
    step_s, clock = federation.run.sites["feeder"].step_s, SimpleNamespace(now_s=START_S)

    def create(*topics):
        readings = [{"topic": "a", "site": "feeder", "unit": "kW"} | topic for topic in topics]
        ingester = ReadingsIngester(MqttSettings(host="127.0.0.1", readings=readings), service)

        def send(step, payload=None, topic="a", is_retained=False):
            clock.now_s = START_S + step * step_s
            if payload is not None:
                ingester.handle_message(topic, str(payload).encode(), is_retained)
            ingester.store_complete_intervals()

        def get_readings():
            records = store.read("feeder").get(StreamKey("feeder", "power_kw"), ())
            return {(record["start_s"] - START_S) // step_s: record["value"] for record in records}

        return SimpleNamespace(send=send, get_readings=get_readings, ingester=ingester, store=store, step_s=step_s)

    with closing(ReadingsStore(tmp_path / "db", lambda: clock.now_s)) as store:
        service = ForecastService(RunLoader(federation.run_directory), store)
        yield create


@pytest.mark.parametrize(
    ("messages", "expected_kw"),
    [
        pytest.param([(0, 1000), (0.75, 5000), (0.75, 5000), (1, None)], {0: 2}, id="weighted by time"),
        pytest.param([(0, 1000), (0.99, None)], {}, id="incomplete interval"),
        pytest.param([(0, 1000), (9, 3000), (10, None)], {0: 1, 1: 1, 9: 3}, id="expiry"),
        pytest.param([(0, 1000), (1.2, "unavailable"), (2.2, -3000), (3, None)], {0: 1, 2: -3}, id="unavailable"),
        pytest.param([(0, 1000), (0.5, "on"), (0.6, "1e99"), (0.7, "{}"), (1, None)], {0: 1}, id="invalid"),
        pytest.param([(0, 900), (1, 0), (6, 2)], {0: 0.9, 1: 0, 2: 0, 3: 0, 4: 0, 5: 0}, id="PV night"),
        pytest.param([(0, 900), (1, 0), (6, 800)], {0: 0.9, 1: 0, 2: 0}, id="outage after zero"),
        pytest.param([(0, 1000, "a", True), (1, None)], {}, id="retained"),
    ],
)
def test_power_samples(create_ingester, messages, expected_kw):
    sensor = create_ingester({"unit": "w"})
    for message in messages:
        sensor.send(*message)
    assert sensor.get_readings() == pytest.approx(expected_kw)


@pytest.mark.parametrize(
    ("messages", "expected_kwh"),
    [
        pytest.param([(0, 100), (0.5, 101), (0.5, 101), (1.5, 105), (2, 106)], {0: 3, 1: 3}, id="interpolation"),
        pytest.param([(0, 100), (1, 102), (2, 0.5), (3, 3.5)], {0: 2, 2: 3}, id="reset"),
        pytest.param([(0, 100), (1, 102), (1.5, 0), (2, 104), (3, 107)], {0: 2, 2: 3}, id="zero while offline"),
        pytest.param([(0, 100), (0.5, "unknown"), (2, 104)], {0: 2, 1: 2}, id="short outage"),
        pytest.param([(0, 100), (1, 102), (9, 120), (10, 123)], {0: 2, 9: 3}, id="long outage"),
        pytest.param([(0, 100), (1, 101), (5, 102)], {0: 1, 1: 0, 2: 0, 3: 0, 4: 1}, id="idle"),
        pytest.param([(0, 100), (1, 98)], {0: -2}, id="net counter"),
        pytest.param([(0, 50, "a", True), (1, 100), (2, 103)], {1: 3}, id="retained"),
    ],
)
def test_counter_samples(create_ingester, messages, expected_kwh):
    sensor = create_ingester({"unit": "kWh"})
    for message in messages:
        sensor.send(*message)
    energies_kwh = {index: power_kw * sensor.step_s / 3600 for index, power_kw in sensor.get_readings().items()}
    assert energies_kwh == pytest.approx(expected_kwh)


def test_silent_export_sensor_is_zero_while_the_import_sensor_reports(create_ingester):
    site = create_ingester({}, {"topic": "export", "factor": -1})
    site.send(0, 0, "export", is_retained=True)
    for step in range(5):
        site.send(step, 2)
    site.send(5, 0)
    site.send(5, 3, "export")
    site.send(6)
    assert site.get_readings() == {0: 2, 1: 2, 2: 2, 3: 2, 4: 2, 5: -3}


def test_dated_samples_count_once_whenever_they_arrive(create_ingester):
    sensor = create_ingester({"field": "meter.1.8.0", "time_field": "time", "unit": "Wh"})
    for step, total_wh in ((0, 5000), (1, 6000), (0, 5000), (1, 6000), (2, 9000), (500, 9500)):
        sensor.send(50, json.dumps({"time": START_S + step * sensor.step_s, "meter": {"1.8.0": total_wh}}))
    np.testing.assert_allclose(
        [*sensor.get_readings().items()], [(0, 3600 / sensor.step_s), (1, 10800 / sensor.step_s)]
    )
    assert sensor.ingester.get_qos_by_topic()["a"] == 1


@pytest.mark.parametrize("utc_hour", [0, 1])
def test_naive_time_in_a_repeated_hour_is_the_nearer_one(utc_hour):
    topic = TopicSettings(topic="a", site="a", unit="W", field="ENERGY.Power.1", time_field="Time")
    time_s = datetime(2026, 10, 25, utc_hour, 30, tzinfo=UTC).timestamp()
    payload = b'{"Time": "2026-10-25T02:30:00", "ENERGY": {"Power": [1, "7.5"]}}'
    assert parse_sample(payload, topic, "Europe/Berlin", time_s + 2) == (time_s, 7.5)


def test_retained_rows_undo_no_correction_or_deletion(create_ingester):
    site = create_ingester()

    def send_row(power_kw, is_retained):
        row = {"site": "feeder", "timestamp": "2026-03-01T00:00Z", "power_kw": power_kw}
        site.send(1, json.dumps(row), "commonwatt/readings", is_retained)
        return site.get_readings()

    assert [send_row(1, True), send_row(2, False), send_row(1, True)] == [{0: 1}, {0: 2}, {0: 2}]
    site.store.remove("feeder", START_S, START_S + 1)
    assert send_row(1, True) == {}


def test_oversized_and_excess_messages_are_ignored_and_logged_once(create_ingester, caplog):
    site = create_ingester({}, {"topic": "b"})
    site.send(0, 1)
    site.send(0, "7" + " " * MAX_PAYLOAD_BYTES)
    for index in range(MAX_MESSAGES_PER_MINUTE + 5):
        site.ingester.handle_message("b", b"2" if index < MAX_MESSAGES_PER_MINUTE else b"50", False)
    site.send(1)
    assert site.get_readings() == {0: 3}
    assert ["256 KiB" in caplog.messages[0], "6,000 messages" in caplog.messages[1], len(caplog.messages)] == [1, 1, 2]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("port = 1", "host is missing"),
        ('host = "mqtt://user:secret@127.0.0.1"', "move them to username and password_file"),
        ('host = "127.0.0.1"\npassword = "secret"', "did you mean 'password_file'"),
        ('host = "127.0.0.1"\nemhass_step = "7min"', ": emhass_step cannot be 7min"),
        ('host = "127.0.0.1"\n[[readings]]\ntopic = "a"\nsite = "a"', "number 1: unit is missing"),
        ('host = "127.0.0.1"\n[[readings]]\ntopic = "a/#"\nsite = "a"\nunit = "W"', "without the wildcards"),
    ],
)
def test_invalid_settings_are_refused(tmp_path, text, pattern):
    (path := tmp_path / "mqtt.toml").write_text(text)
    with pytest.raises(SettingsError, match=pattern) as error:
        load_mqtt_settings(path)
    assert "secret" not in str(error.value)
