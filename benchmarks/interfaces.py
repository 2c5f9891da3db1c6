"""The CPU time of every command that runs on one machine and of every HTTP route, at one size and at ten times that.

    python benchmarks/interfaces.py [--sites 5] [--days 21] [--grow sites|days] [--only PATTERN]

A ratio above 10 means that the cost grows faster than the input. Everything runs in this process, after a warm-up that
imports and compiles; `startup.py` times those. Commands start without daily fits.
`demo` and `study` are omitted: they are fixed series of the trainings and backtests that are timed here.
"""

import logging
import os
import re
import shutil
import tempfile
import time
from contextlib import chdir
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import polars as pl
from fastapi.testclient import TestClient
from script_utils import create_parser, print_header, print_row
from typer.testing import CliRunner

from commonwatt.cli import app
from commonwatt.model.compilation import configure_jax
from commonwatt.server.api import create_app
from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.server.hosting import open_service
from commonwatt.server.routine.jobs import Routine
from commonwatt.settings.routine import RoutineSettings
from commonwatt.synthetic import generate_rooftops

GROWTH = 10
TRAINING = "--sites sites.csv --horizon 3h --rounds 1 --local-steps 2 --no-personalise"
COMMANDS = {
    "train": f"training.parquet --out run {TRAINING}",
    "inspect": "readings.csv --sites sites.csv",
    "forecast": "run readings.csv --out forecast.csv",
    "forecast --groups": "run readings.csv --out groups.csv",
    "forecast --scenarios 50": "run readings.csv --out scenarios.csv",
    "nowcast": "run readings.csv --latency 6h --origin {end} --out nowcast.csv",
    "backtest": "run readings.csv --out backtest.csv",
    "score": "backtest.csv readings.csv",
    "report": "run readings.csv --out report.html",
    "compare": f"readings.csv {TRAINING}",
    "export": "run --out models",
    "rollback": "run",
    "audit": f"readings.csv {TRAINING} --trials 20",
    "audit --exchange": "readings.csv --sites sites.csv",
    "coordinator init": "federation --address 127.0.0.1:9092",
    "coordinator invite": "federation {site} --out invitation.json",
    "coordinator status": "federation",
    "coordinator revoke": "federation {site}",
}
REQUESTS = (
    *(f"GET /sites/{{site}}/{name}" for name in ("forecast", "forecast?scenarios=50", "forecast?format=emhass")),
    *(f"GET /sites/{{site}}/{name}" for name in ("nowcast?origin=now", "readings", "archive", "accuracy")),
    *(f"GET /{name}" for name in ("forecasts", "forecasts?scenarios=50", "groups", "groups/all/forecast")),
    *(f"GET /{name}" for name in ("archive", "accuracy", "retrainings", "sites", "exchange", "metrics", "health", "")),
    *(f"POST /{name}" for name in ("readings", "weather", "future-covariates", "past-covariates")),
    *(
        "GET /openapi.json",
        "POST /sites",
        "DELETE /sites/new",
        "DELETE /sites/{site}/readings?start=2000-01-01T00:00Z&end=2100-01-01T00:00Z",
    ),
)


def measure_cpu_s(function, *arguments, **options):
    start_s = time.process_time()
    return function(*arguments, **options), time.process_time() - start_s


def measure_commands(values, pattern):
    for name, arguments in COMMANDS.items():
        if name == "rollback":
            shutil.copytree("run", ".run.rollback")
        if re.search(pattern, name) or name == "train" or (name == "backtest" and re.search(pattern, "score")):
            with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
                result, cpu_s = measure_cpu_s(CliRunner().invoke, app, f"{name} {arguments.format(**values)}")
            if result.exit_code:
                raise SystemExit(f"{name} failed: {result.exception!r}\n{result.output}")
            yield name, cpu_s


def measure_routes(readings, values, pattern):
    """Each site has two day-ahead forecasts in the archive. A request follows a new reading of every site.

    Of two such GET requests the second is timed, so that the daily fits exist.
    """
    clock, settings = SimpleNamespace(now_s=values["end_s"] - 2 * 86400), RoutineSettings.from_values(issue_every="off")
    context = open_service(Path("run"), ["readings.csv"], None, None, None, clock=lambda: clock.now_s)
    service, cpu_s = measure_cpu_s(context.__enter__)
    yield "serve, until it listens", cpu_s
    refresher, routine = ForecastRefresher(service), Routine(service, settings)
    clock.now_s = values["end_s"] + 3 * 3600
    routine.maintain_archive()
    latest = readings.filter(pl.col("timestamp") == pl.col("timestamp").max()).select("site", "timestamp", "power_kw")
    bodies = {
        "/readings": latest,
        "/weather": latest.select("site", "timestamp", temperature_c=20),
        "/future-covariates": latest.select("site", "timestamp", price=1),
        "/past-covariates": latest.select("site", "timestamp", flow=1),
        "/sites": pl.DataFrame({"site": ["new"]}),
    }
    with TestClient(create_app(refresher, None), "http://127.0.0.1", headers={"Content-Type": "text/csv"}) as client:
        refresher.refresh_stale_sites()
        for request in (request for request in REQUESTS if re.search(pattern, request)):
            method, path = request.format(**values).split()
            content = bodies[path].write_csv() if method == "POST" else None
            for _ in range(2 if method == "GET" and "openapi" not in path else 1):
                client.post("/readings", content=latest.write_csv())
                response, cpu_s = measure_cpu_s(client.request, method, path, content=content)
            if not response.is_success:
                raise SystemExit(f"{request} failed: {response.text}")
            yield request.partition("?start")[0], cpu_s
    context.__exit__(None, None, None)


def measure_size(site_count, day_count, pattern):
    """Return the CPU seconds by command or request. A fifth of the days follows the training period."""
    readings, sites = generate_rooftops(site_count, days=day_count)
    end_time = readings["timestamp"].max()
    values = {"site": sites["site"][0], "end": end_time.isoformat(), "end_s": end_time.timestamp()}
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        sites.with_columns(group=pl.lit("all"), limit_kw=0.7 * pl.col("capacity_kw")).write_csv("sites.csv")
        readings.write_csv("readings.csv")
        readings.filter(pl.col("timestamp") < end_time - timedelta(day_count / 5)).write_parquet("training.parquet")
        cpu_s_by_name = dict(measure_commands(values, pattern))
        if any(re.search(pattern, request) for request in REQUESTS):
            with mock.patch.dict(os.environ, XDG_CACHE_HOME=directory):
                cpu_s_by_name.update(measure_routes(readings, values, pattern))
    return cpu_s_by_name


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--sites", type=int, default=5)
    parser.add_argument("--days", type=int, default=21)
    parser.add_argument("--grow", choices=["sites", "days"], default="sites")
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for commands and requests")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    configure_jax()  # The cache of compiled code stays in the user's cache directory.
    small_size = options.sites, options.days
    large_size = [
        count * GROWTH ** (name == options.grow) for name, count in zip(("sites", "days"), small_size, strict=True)
    ]
    _, small, large = (measure_size(*size, options.only) for size in (small_size, small_size, large_size))
    print_header(
        "Command or request", *(f"{sites} sites, {days} days, ms" for sites, days in (small_size, large_size)), "Ratio"
    )
    for name, cpu_s in small.items():
        print_row(f"`{name}`", f"{1000 * cpu_s:,.0f}", f"{1000 * large[name]:,.0f}", f"{large[name] / cpu_s:.1f}")


if __name__ == "__main__":
    main()
