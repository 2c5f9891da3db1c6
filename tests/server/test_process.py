"""`commonwatt serve` as a subprocess on a loopback port."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count

import httpx
import pytest

from commonwatt.errors import CommonwattError
from commonwatt.server import hosting

CLIENT_COUNT = 8


@contextmanager
def start_server(*arguments):
    command = [sys.executable, "-m", "commonwatt", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()


@pytest.fixture(scope="module")
def restarted_server(federation, tmp_path_factory):
    """Kill the service while clients post, and restart it. Yield a client and the power acknowledged by timestamp."""
    directory = tmp_path_factory.mktemp("process")
    federation.readings.write_parquet(directory / "history.parquet")
    arguments = federation.run_directory, directory / "history.parquet", "--database", directory / "db"
    last_timestamp = federation.readings.filter(site="feeder")["timestamp"].max()
    acknowledged = {}
    ready_to_kill = threading.Event()

    def post_until_disconnected(client_index):
        with suppress(httpx.TransportError):
            for request_index in count():
                timestamp = last_timestamp - timedelta(minutes=30 * (CLIENT_COUNT * request_index + client_index))
                power_kw = 10 + client_index + request_index / 64
                row = {"site": "feeder", "timestamp": timestamp.isoformat(), "power_kw": power_kw}
                assert client.post("/readings", json=row).json() == {"rows": 1}
                acknowledged[row["timestamp"]] = row["power_kw"]
                if request_index == 2:
                    assert len(client.get("/sites/feeder/forecast").raise_for_status().json()) == 12
                if len(acknowledged) > 12 * CLIENT_COUNT:
                    ready_to_kill.set()

    with start_server(*arguments) as (process, client), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        results = pool.map(post_until_disconnected, range(CLIENT_COUNT))
        ready_to_kill.wait(120)
        process.kill()
        list(results)
    with start_server(*arguments) as (process, client):
        yield client, acknowledged
        process.terminate()
        assert process.wait(60) == 0 and not (directory / "db-wal").exists()


def test_acknowledged_readings_survive_kill(restarted_server):
    client, acknowledged = restarted_server
    stored = {row["timestamp"]: row["power_kw"] for row in client.get("/sites/feeder/readings").json()}
    assert len(acknowledged) > 12 * CLIENT_COUNT and acknowledged.items() <= stored.items()


def test_explains_startup_errors(federation, restarted_server, tmp_path):
    defaults = {"host": "127.0.0.1", "port": 0, "database": tmp_path / "db", "token": None, "certificate": None}
    for options, message in [
        ({"port": restarted_server[0].base_url.port}, "another --port"),
        ({"database": federation.run_directory / "db"}, "outside it"),
        ({"certificate": tmp_path / "none.pem"}, "one PEM file"),
    ]:
        with pytest.raises(CommonwattError, match=message):
            hosting.run_server(federation.run_directory, [], on_listening=print, **defaults | options)
