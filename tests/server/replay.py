"""Replays one hourly feeder through the service, on an injected clock. As a script, it runs until it is killed."""

import logging
import sys
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import polars as pl
from fastapi.testclient import TestClient

from commonwatt.server.api import create_app
from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.server.hosting import open_service
from commonwatt.server.routine.jobs import Routine
from commonwatt.server.routine.retrainer import Retrainer
from commonwatt.settings.routine import RoutineSettings

SETTINGS = RoutineSettings.from_values(issue_every="off", retrain_every="30d")
LATE_DAYS = (10, 50)
"""On these days, the latest 24 hours of readings arrive only on the next day."""
CORRECTION_DAY, CORRECTED_DAY = 20, 18


def get_issue_time(day):
    """Day 0 is 1 March, so clocks change on day 29."""
    return datetime(2025, 3, 1, 9, tzinfo=ZoneInfo("Europe/Brussels")) + timedelta(days=day)


def add_error(readings):
    """Return `readings` as first delivered, with 30% too much on `CORRECTED_DAY`."""
    is_wrong = pl.col("timestamp").dt.date() == get_issue_time(CORRECTED_DAY).date()
    return readings.with_columns(pl.col("power_kw") * pl.when(is_wrong).then(1.3).otherwise(1))


@contextmanager
def start_service(directory, start_time):
    """Yield the service's client, and a function that posts one day's readings and runs the jobs at 09:00."""
    clock = SimpleNamespace(now_s=start_time.timestamp())
    readings = pl.read_parquet(directory / "readings.parquet")
    with open_service(directory / "run", [], None, None, None, SETTINGS, lambda: clock.now_s) as service:
        client = TestClient(create_app(ForecastRefresher(service), None), "http://127.0.0.1")
        routine, retrainer = Routine(service, SETTINGS), Retrainer(service, SETTINGS.retrain_every)

        def replay_day(day):
            issue_time = get_issue_time(day)
            clock.now_s = issue_time.timestamp() + 5
            known = readings if day >= CORRECTION_DAY else add_error(readings)
            known = known.filter(pl.col("timestamp") < get_issue_time(day - (day in LATE_DAYS)))
            body = (known.tail(5 * 24) if day else known).write_csv()
            assert client.post("/readings", content=body, headers={"Content-Type": "text/csv"}).is_success
            routine.maintain_archive()
            retrainer.retrain_if_due()

        yield client, replay_day


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("commonwatt").setLevel(logging.INFO)
    with start_service(Path(sys.argv[1]), get_issue_time(0) - timedelta(hours=1)) as (_, replay_day):
        for day in range(60):
            replay_day(day)
