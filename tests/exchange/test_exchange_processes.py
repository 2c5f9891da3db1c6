"""A coordinator and serving participants over TLS on loopback, compared with the exchange on one machine."""

import json
import re
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import httpx
import numpy as np
import polars as pl
import pytest
from coordinator.deployment.harness import SMALL_MODEL_SETTINGS, TIMEOUT_S, find_unused_port, run_in_thread, wait_until
from exchange.cohort_signals import compute_cohort_signals
from exchange.loopback_exchange import assert_equal_signals
from fastapi.testclient import TestClient

import commonwatt
from commonwatt.coordinator.deployment.federation import Federation
from commonwatt.coordinator.deployment.run_setup import resolve_deployment_settings
from commonwatt.coordinator.deployment.service import serve_coordinator
from commonwatt.coordinator.deployment.status import format_status, read_status
from commonwatt.coordinator.exchange.store import ExchangeStore
from commonwatt.forecasting.neighbors.setup import group_live_sites
from commonwatt.protocol import decode_message
from commonwatt.readings import read_sites
from commonwatt.server.api import create_app
from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.server.hosting import open_service
from commonwatt.settings.deployment import ConnectionSettings, CoordinatorServiceSettings, MembershipOptions
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.settings.inputs import InputSettings
from commonwatt.settings.privacy import SitePolicy
from commonwatt.site.exchange_participant import ExchangeParticipant
from commonwatt.synthetic import generate_rooftops

SITES_BY_OWNER = {"a": ["a"], "b": ["b"], "c": ["c"], "d": ["d"], "pair": ["east", "west"], "late": ["late"]}
VALUE_COLUMNS = ("forecast_kw", "q10_kw", "q90_kw")
HOUR = timedelta(hours=1)


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    """Seven rooftops of six owners and their run. The live history ends at `start`, in the morning."""
    directory = tmp_path_factory.mktemp("town")
    owner_by_site = {site: owner for owner, sites in SITES_BY_OWNER.items() for site in sites}
    readings, sites = generate_rooftops(len(owner_by_site), days=24)
    names = pl.col("site").cast(pl.String).replace(dict(zip(sites["site"], owner_by_site, strict=True)))
    sites.with_columns(names).with_columns(
        owner=pl.col("site").replace(owner_by_site), latency=pl.when(site="late").then(pl.lit("24h"))
    ).write_csv(directory / "sites.csv")
    readings = readings.select(pl.col("timestamp").dt.convert_time_zone("UTC"), names, pl.col("power_kw").cast(float))
    last_day = readings.filter(pl.col("timestamp") > pl.col("timestamp").max() - 24 * HOUR)
    start = last_day.sort("power_kw")["timestamp"][-1] - 3 * HOUR
    arrival = pl.col("timestamp") + pl.when(site="late").then(24 * HOUR).otherwise(0 * HOUR)

    def select_readings(end_time, owner=None, start_time=None):
        selected = readings.filter(arrival < end_time, arrival >= (start_time or readings["timestamp"].min()))
        return selected.filter(pl.col("site").is_in(SITES_BY_OWNER[owner])) if owner else selected

    training = {"rounds": 1, "local_steps": 1, "personalise": False}
    run = commonwatt.train(select_readings(start), sites=directory / "sites.csv", **training)
    return SimpleNamespace(run=run, start=start, select_readings=select_readings, sites_file=directory / "sites.csv")


class ServingFederation:
    def __init__(self, directory, town, stack):
        self.directory, self._town, self._stack = directory, town, stack
        self.federation = Federation.create(directory / "hub", f"127.0.0.1:{find_unused_port()}")

    def invite(self, owner):
        """Write the owner's invitation, history and run."""
        run = self._town.run
        self.federation.invite(owner, self.directory / f"{owner}.invite")
        self._town.select_readings(self._town.start, owner).write_csv(self.directory / f"{owner}.csv")
        replace(run, sites={site: run.sites[site] for site in SITES_BY_OWNER[owner]}).save(self.directory / owner)

    def start_service_thread(self, owner, exchange=True, min_cohort=5, **policy):
        """Return a client of a service in this process."""
        membership = MembershipOptions(self.directory / f"{owner}.invite", ConnectionSettings(), SitePolicy(**policy))
        settings = ExchangeSettings(exchange=exchange, exchange_min_cohort=min_cohort)
        readings = [str(self.directory / f"{owner}.csv")]
        service = self._stack.enter_context(open_service(self.directory / owner, readings, None, settings, membership))
        return TestClient(create_app(ForecastRefresher(service), None), "http://127.0.0.1")

    def spawn_service_process(self, owner):
        """Return the process and its client."""
        arguments = owner, f"{owner}.csv", "--invite", f"{owner}.invite", "--exchange", "--port", "0"
        process = self.spawn_command("serve", *arguments)
        url = re.search(r"http://\S+", process.stdout.readline()).group()
        return process, self._stack.enter_context(httpx.Client(base_url=url, timeout=TIMEOUT_S, trust_env=False))

    def spawn_command(self, *arguments):
        command = [sys.executable, "-m", "commonwatt", *arguments]
        process = subprocess.Popen(command, cwd=self.directory, stdout=subprocess.PIPE, text=True)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def post_hour(self, clients, hour_index):
        start_time = self._town.start + hour_index * HOUR
        for owner, client in clients.items():
            content = self._town.select_readings(start_time + HOUR, owner, start_time).write_csv()
            client.post("/readings", content=content, headers={"Content-Type": "text/csv"}).raise_for_status()

    def wait_for_signals(self, clients, hour_count):
        expected_time = f"{self._town.start + hour_count * HOUR:%Y-%m-%dT%H:%M:%SZ}"
        for client in clients.values():
            wait_until(lambda client=client: client.get("/exchange").json()["signals_until"] == expected_time)


@pytest.fixture
def deployment(tmp_path, town, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with ExitStack() as stack:
        yield ServingFederation(tmp_path, town, stack)


def get_values(client, site, route="forecast"):
    rows = client.get(f"/sites/{site}/{route}").raise_for_status().json()
    return np.array([[row[column] for column in VALUE_COLUMNS] for row in rows])


@pytest.mark.extended
def test_six_participants_match_one_machine_through_a_kill_of_each_end(town, deployment, monkeypatch):
    """The coordinator and `a` are processes. Both are killed in a sum, after all have sent their masked terms."""
    is_armed, is_blocked, is_released = threading.Event(), threading.Event(), threading.Event()
    handle_request = ExchangeParticipant.handle_request

    def block_confirmation(self, payload):
        if is_armed.is_set() and decode_message(payload).kind == "confirm":
            is_blocked.set()
            assert is_released.wait(TIMEOUT_S)
        return handle_request(self, payload)

    monkeypatch.setattr(ExchangeParticipant, "handle_request", block_confirmation)
    for owner in SITES_BY_OWNER:
        deployment.invite(owner)
    clients = {owner: deployment.start_service_thread(owner) for owner in SITES_BY_OWNER if owner != "a"}
    # No coordinator runs yet, and a forecast does not wait for one.
    alone_values = get_values(clients["late"], "late")
    assert clients["late"].get("/exchange").json()["connected"] is False
    coordinator = deployment.spawn_command("coordinator", "serve", "hub")
    participant, clients["a"] = deployment.spawn_service_process("a")
    deployment.wait_for_signals(clients, 0)
    assert np.abs(get_values(clients["late"], "late") - alone_values).max() > 0.01

    is_armed.set()
    deployment.post_hour(clients, 0)
    assert is_blocked.wait(TIMEOUT_S)
    for process in (coordinator, participant):
        process.kill()
        process.wait()
    is_released.set()
    _, clients["a"] = deployment.spawn_service_process("a")
    deployment.spawn_command("coordinator", "serve", "hub")
    deployment.wait_for_signals(clients, 1)
    deployment.post_hour(clients, 1)
    deployment.wait_for_signals(clients, 2)

    readings = town.select_readings(town.start + 2 * HOUR)
    live_sites = group_live_sites(read_sites(readings, InputSettings(sites=town.sites_file)))
    with closing(ExchangeStore(deployment.federation.directory)) as store:
        assert_equal_signals(store.read_signals(), compute_cohort_signals(live_sites, 5))
    expected_table = commonwatt.forecast(town.run, readings)
    for owner, sites in SITES_BY_OWNER.items():
        for site in sites:
            expected_values = expected_table.filter(site=site).select(VALUE_COLUMNS).to_numpy()
            assert expected_values.min() > 0
            np.testing.assert_allclose(get_values(clients[owner], site), expected_values, rtol=1e-4)

    status = read_status(deployment.federation)
    assert (len(status.exchange.participants), status.exchange.contributors, status.exchange.regions) == (6, 5, 1)
    assert f"Signals: up to {town.start + 2 * HOUR:%Y-%m-%d %H:%M} UTC" in format_status(status)
    for owner in SITES_BY_OWNER:
        log_lines = (deployment.directory / "state/commonwatt/sites" / owner / "sent.jsonl").read_text().splitlines()
        input_counts = Counter(entry["round"] for entry in map(json.loads, log_lines) if entry["kind"] == "masked")
        assert list(input_counts.values()) == ([] if owner == "late" else [1, 1, 1])


def test_services_train_on_schedule_and_exchange_only_if_they_opt_in(town, deployment):
    for owner in ("a", "b", "c", "d", "pair"):
        deployment.invite(owner)
    town.run.save(deployment.directory / "b")  # Most of its sites have no readings in this service.
    clients = {owner: deployment.start_service_thread(owner, min_cohort=3) for owner in ("a", "b", "pair")}
    absent_clients = {
        "c": deployment.start_service_thread("c", exchange=None),
        "d": deployment.start_service_thread("d", max_epsilon=8),
    }
    deployment.post_hour(clients, 0)
    settings = resolve_deployment_settings(**SMALL_MODEL_SETTINGS, rounds=1, personalise=False, horizon="2h")
    options, stop_event = CoordinatorServiceSettings(retrain_every="7d"), threading.Event()
    coordinator = run_in_thread(serve_coordinator, deployment.federation, settings, options, stop_event)
    try:
        wait_until(lambda: coordinator.done() or read_status(deployment.federation).finished)
        deployment.post_hour(clients, 1)
        deployment.wait_for_signals(clients, 2)
        status = read_status(deployment.federation)
    finally:
        stop_event.set()
        coordinator.result(TIMEOUT_S)

    assert (status.run, status.exchange.participants) == (1, ("a", "b", "pair"))
    assert status.exchange.next_training.timestamp() == pytest.approx(
        deployment.federation.runs.find_latest().closed_at_s + 7 * 86400, abs=1
    )
    new_run = commonwatt.Run.load(deployment.directory / "pair")
    assert (new_run.settings.network, list(new_run.sites)) == ("window", ["east", "west"])
    assert new_run.sites["east"].trained_until_s == (town.start + HOUR).timestamp()  # Includes the posted reading.
    assert len(get_values(clients["pair"], "east")) == len(get_values(clients["b"], "b")) == 2
    assert commonwatt.Run.load(deployment.directory / "b").sites.keys() == town.run.sites.keys()
    for owner, client in absent_clients.items():
        exchange_status = client.get("/exchange").json()
        assert (exchange_status["signals_until"], exchange_status["contributed_until"]) == (None, None)
        assert ("declines the exchange" in (exchange_status["problem"] or "")) == (owner == "d")


def test_service_of_all_sites_matches_forecast_and_follows_a_neighbors_reading(town, tmp_path):
    town.run.save(tmp_path / "run")
    town.select_readings(town.start).write_csv(tmp_path / "history.csv")
    readings = town.select_readings(town.start + HOUR)
    with open_service(tmp_path / "run", [str(tmp_path / "history.csv")], None, None, None) as service:
        client = TestClient(create_app(ForecastRefresher(service), None), "http://127.0.0.1")
        earlier_origin = client.get("/sites/late/forecast").json()[0]["origin"]
        new_readings = readings.filter(pl.col("timestamp") >= town.start)
        client.post("/readings", content=new_readings.write_csv(), headers={"Content-Type": "text/csv"})
        assert client.get("/sites/late/forecast").json()[0]["origin"] > earlier_origin
        assert client.get("/exchange").json()["mode"] == "local"
        assert client.get("/sites/a/nowcast").status_code == 409
        readings = pl.concat([town.select_readings(town.start), new_readings])
        for route, compute_table in (("forecast", commonwatt.forecast), ("nowcast", commonwatt.nowcast)):
            expected_values = compute_table(town.run, readings).filter(site="late").select(VALUE_COLUMNS).to_numpy()
            np.testing.assert_allclose(get_values(client, "late", route), expected_values, rtol=1e-4, atol=1e-6)
