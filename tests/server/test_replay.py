"""Sixty days of operation, with late and corrected readings, a clock change, a `kill -9` and a retraining."""

import signal
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from server import replay
from server.replay import CORRECTION_DAY, LATE_DAYS, get_issue_time

import commonwatt
from commonwatt.synthetic import generate_feeders

KILL_DAY, RESTART_DAY = 31, 34
"""The first retraining is due at 10:00 on day 30, so it starts on the next day."""


def train_outdated_run(directory):
    """Return the readings, and a run on those before day 0 whose site model is perturbed, so that retraining wins."""
    feeders, _ = generate_feeders(40, days=77, start="2025-02-14", step_minutes=60)
    readings = feeders.filter(site=feeders["site"][0]).select(
        pl.col("timestamp").dt.convert_time_zone("Europe/Brussels"), pl.col("power_kw").cast(float), site=pl.lit("a")
    )
    readings.write_parquet(directory / "readings.parquet")
    history = readings.filter(pl.col("timestamp") < get_issue_time(0))
    run = commonwatt.train(history, horizon="6h", rounds=1, local_steps=2, personalise=False)
    rng = np.random.default_rng(0)
    weights = {name: values * rng.uniform(0, 2, values.shape).astype(np.float32) for name, values in run.shared.items()}
    run = replace(run, sites={"a": replace(run.sites["a"], members={"shared": weights})})
    run.save(directory / "run")
    return readings, run


def backtest_days(run, readings, latency_days, days):
    """Return the backtest's day-ahead forecasts of `days`. Moving the end of training only skips earlier origins."""
    origins = list(map(get_issue_time, days))
    run = replace(run, sites={"a": replace(run.sites["a"], trained_until_s=int(origins[0].timestamp()))})
    readings = readings.filter(pl.col("timestamp") <= origins[-1])
    table = commonwatt.backtest(run, readings, timedelta(days=latency_days), issue_at="09:00", day_ahead=True)
    return table.filter(pl.col("origin").is_in(origins)).drop("actual_kw")


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGKILL.")
@pytest.mark.extended
def test_archive_equals_the_backtest_from_what_was_known(tmp_path):
    readings, first_run = train_outdated_run(tmp_path)
    with subprocess.Popen([sys.executable, replay.__file__, tmp_path], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("Retraining ") for line in process.stdout)
        finally:
            process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL

    with replay.start_service(tmp_path, get_issue_time(RESTART_DAY) - timedelta(hours=1)) as (client, replay_day):
        for day in range(RESTART_DAY, 60):
            replay_day(day)
        (tmp_path / "archive.csv").write_bytes(client.get("/sites/a/archive?format=csv").content)
        (retraining,) = client.get("/retrainings").json()
        (accuracy,) = client.get("/accuracy").json()
        scores = commonwatt.score(tmp_path / "archive.csv", tmp_path / "run.sqlite")
    second_run = commonwatt.Run.load(tmp_path / "run")

    assert (retraining["outcome"], retraining["shared_weights"]) == ("adopted", "retrained")
    assert second_run.sites["a"].trained_until_s == get_issue_time(RESTART_DAY).timestamp() - 7 * 86400
    days_by_knowledge = defaultdict(list)
    for day in range(60):
        latency_days = day - KILL_DAY if KILL_DAY < day < RESTART_DAY else int(day in LATE_DAYS)
        days_by_knowledge[day > RESTART_DAY, day >= CORRECTION_DAY, latency_days].append(day)
    expected = pl.concat(
        backtest_days(
            second_run if is_retrained else first_run,
            readings if is_corrected else replay.add_error(readings),
            latency_days,
            days,
        )
        for (is_retrained, is_corrected, latency_days), days in days_by_knowledge.items()
    ).sort("timestamp")
    archive = pl.read_csv(tmp_path / "archive.csv", try_parse_dates=True)
    archive = archive.with_columns(pl.col(pl.Datetime).dt.convert_time_zone("Europe/Brussels"))
    assert_frame_equal(archive.drop("issued_at", "timing"), expected, check_dtypes=False, rel_tol=1e-3)
    issues = archive.group_by("origin", "timing", maintain_order=True).len()
    assert issues.rows() == [
        (get_issue_time(day), "caught_up" if KILL_DAY < day < RESTART_DAY else "on_time", 23 if day == 28 else 24)
        for day in range(60)
    ]

    scored = archive.join(readings.filter(pl.col("timestamp") < get_issue_time(59)), on="timestamp")
    rmse_kw = ((scored["forecast_kw"] - scored["power_kw"]) ** 2).mean() ** 0.5
    assert (accuracy["count"], accuracy["rmse_kw"]) == (len(scored), pytest.approx(rmse_kw, rel=1e-4))
    assert scores["rmse_kw"][0] == pytest.approx(rmse_kw, rel=1e-4)
    assert commonwatt.rollback(tmp_path / "run").sites["a"].trained_until_s == get_issue_time(0).timestamp()
