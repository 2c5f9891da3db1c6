"""`--output-step`, `--output-unit`, `--daily` and `--format`, and reading those outputs back."""

import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from factories import generate_feeder_kw
from polars.testing import assert_frame_equal
from trained_federation import FEEDER, ROOF, get_trained_federation
from typer.testing import CliRunner

import commonwatt
from commonwatt.cli import app
from commonwatt.core.table_output import write_table
from commonwatt.forecasting.output_grid import average_between_edges, compute_local_edges_s

BERLIN = ZoneInfo("Europe/Berlin")
NOISE_KW, START = 3, datetime(2025, 9, 20, tzinfo=BERLIN)
TIMES = pl.datetime_range(START, START + timedelta(days=41), "1h", eager=True).head(40 * 24)
READINGS = pl.DataFrame({"site": "feeder", "timestamp": TIMES, "power_kw": generate_feeder_kw(40, NOISE_KW)})
ORIGIN = "2025-10-25T09:00"
"""The next day has 25 hours."""


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outputs")
    READINGS.write_csv(directory / "readings.csv")
    sites = pl.DataFrame({"site": ["feeder"], "timezone": "Europe/Berlin", "limit_kw": 133, "group": "town"})
    settings = {"rounds": 1, "local_steps": 1, "personalise": False}
    commonwatt.train(READINGS.head(34 * 24), directory / "run", sites=sites, **settings)
    return directory / "run"


@pytest.fixture(scope="module")
def daily_backtest(run_directory):
    return commonwatt.backtest(run_directory, READINGS, issue_at="09:00", day_ahead=True, daily=True)


@pytest.mark.parametrize(
    ("timezone", "day", "step_h", "expected_hours"),
    [
        ("Europe/Berlin", "2025-10-26", 1, [1] * 25),
        ("Europe/Berlin", "2025-10-26", 6, [7, 6, 6, 6]),
        ("Europe/Berlin", "2025-03-30", 2, [2, 1] + [2] * 10),
        ("Europe/Berlin", "2025-03-30", 24, [23]),
        ("Asia/Kathmandu", "2025-03-30", 12, [12, 12]),
        ("America/Havana", "2025-11-02", 24, [25]),
        ("America/Santiago", "2025-09-07", 24, [23]),
        ("Australia/Lord_Howe", "2025-04-06", 24, [24.5]),
    ],
)
def test_edges_follow_the_local_clock(timezone, day, step_h, expected_hours):
    start_s = int(datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(timezone)).timestamp())
    end_s = start_s + int(3600 * sum(expected_hours))
    edges_s = compute_local_edges_s(start_s + 1, end_s - 1, step_h * 3600, timezone)
    assert ((edges_s - start_s) / 3600).tolist() == [0, *np.cumsum(expected_hours)]


def test_average_weighs_partial_intervals_and_confines_gaps():
    means = average_between_edges(np.array([3, 6, np.nan, 9]), np.array([0, 0.5, 2, 3, 4]))
    np.testing.assert_equal(means, [3, 5, np.nan, 9])


def test_daily_totals_complete_their_days(run_directory):
    hourly = commonwatt.forecast(run_directory, READINGS, ORIGIN, horizon="40h")
    days = hourly.group_by(pl.col("timestamp").dt.date(), maintain_order=True).agg(
        pl.col("forecast_kw", "q10_kw", "q90_kw").sum(), pl.col("p_over_limit").max()
    )

    daily = commonwatt.forecast(run_directory, READINGS, ORIGIN, horizon="24h", daily=True)

    assert daily.columns[:7] == ["site", "origin", "timestamp", "end", "forecast_kwh", "q10_kwh", "q50_kwh"]
    assert (daily["end"] - daily["timestamp"]).dt.total_hours().to_list() == [15, 25]
    np.testing.assert_allclose(daily["forecast_kwh"], days["forecast_kw"], rtol=1e-5)
    # Independent errors shrink the band of a total to a fifth of the summed bands.
    width_ratio = (daily["q90_kwh"] - daily["q10_kwh"])[1] / (days["q90_kw"] - days["q10_kw"])[1]
    assert 0.15 < width_ratio < 0.55
    assert days["p_over_limit"][1] < daily["p_over_limit"][1] <= daily["p_over_limit_any"][1]


def test_shorter_step_repeats_each_interval_in_the_requested_unit(run_directory):
    hourly = commonwatt.forecast(run_directory, READINGS, ORIGIN, horizon="3h")
    table = commonwatt.forecast(run_directory, READINGS, ORIGIN, horizon="3h", output_step="15min", output_unit="wh")
    for name in ("forecast", "q10", "q90"):
        np.testing.assert_allclose(table[f"{name}_wh"], 250 * hourly[f"{name}_kw"].to_numpy().repeat(4), rtol=1e-5)


def test_scenarios_of_a_group_have_the_band_of_its_daily_total(run_directory):
    options = {"origin": ORIGIN, "day_ahead": True, "daily": True, "groups": True}
    paths = commonwatt.forecast(run_directory, READINGS, scenarios=400, **options)
    (total,) = commonwatt.forecast(run_directory, READINGS, **options).rows(named=True)
    assert paths.columns == ["group", "origin", "scenario", "timestamp", "end", "energy_kwh"]
    np.testing.assert_allclose(
        np.quantile(paths["energy_kwh"], [0.1, 0.9]), [total["q10_kwh"], total["q90_kwh"]], atol=8
    )


def test_backtest_of_daily_totals_equals_the_live_forecast(run_directory, daily_backtest):
    live = commonwatt.forecast(run_directory, READINGS.head(35 * 24 + 9), ORIGIN, day_ahead=True, daily=True)
    row = daily_backtest.filter(origin=live["origin"][0])
    assert_frame_equal(row.drop("actual_kwh"), live, rel_tol=1e-3, abs_tol=2e-3)
    expected_kwh = READINGS.filter(pl.col("timestamp").dt.date() == live["timestamp"][0].date())["power_kw"].sum()
    assert row["actual_kwh"][0] == pytest.approx(expected_kwh)


def test_score_reads_daily_totals_from_json(run_directory, daily_backtest, tmp_path):
    write_table(daily_backtest, tmp_path / "daily.json")
    days = daily_backtest.drop_nulls("actual_kwh")
    errors_kw = (days["forecast_kwh"] - days["actual_kwh"]) / (days["end"] - days["timestamp"]).dt.total_hours()

    scores = commonwatt.score(tmp_path / "daily.json", READINGS)

    assert (scores["count"][0], scores["mae_kw"][0]) == (len(days), pytest.approx(errors_kw.abs().mean(), abs=1e-3))


def test_command_prints_json_and_writes_files_that_are_not_read_as_readings(run_directory):
    directory = run_directory.parent

    def run_forecast(*options):
        arguments = ["forecast", run_directory, directory, "--origin", ORIGIN, *options]
        return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout

    run_forecast("--format", "emhass", "--out", directory / "emhass.json")
    run_forecast("--output-unit", "MW", "--out", directory / "forecast.json")
    (row,) = json.loads(run_forecast("--json", "--output-unit", "W"))

    parameters = json.loads((directory / "emhass.json").read_text())
    assert row["timestamp"] == "2025-10-25T09:00:00+02:00"
    assert list(parameters) == ["load_power_forecast"]
    assert parameters["load_power_forecast"][:2] == pytest.approx([row["forecast_w"]] * 2)
    assert len(parameters["load_power_forecast"]) == 52
    for options, pattern in (
        (["--output-step", "7h"], "divide a day"),
        (["--daily", "--output-step", "1h"], "only one"),
        (["--format", "emhass", "--daily"], "--daily does not apply"),
        (["--json", "--out", directory / "x.csv"], r"ends in \.json"),
    ):
        with pytest.raises(commonwatt.CommonwattError, match=pattern):
            run_forecast(*options)


def test_emhass_parameters_equal_a_resampling_by_pandas():
    federation = get_trained_federation()
    readings = federation.readings.filter(pl.col("site").is_in([FEEDER, ROOF]))
    options = {"origin": datetime(2025, 10, 25, 12, tzinfo=UTC), "exchange": False}
    table = commonwatt.forecast(federation.run, readings, horizon="26h", **options).to_pandas()

    parameters = commonwatt.forecast_emhass(federation.run, readings, timestamps=True, output_step="1h", **options)

    for key, site in (("load_power_forecast", FEEDER), ("pv_power_forecast", ROOF)):
        expected_kw = table[table["site"] == site].resample("1h", on="timestamp")["forecast_kw"].mean()
        assert (pd.to_datetime([*parameters[key]], utc=True) == expected_kw.index).all()
        np.testing.assert_allclose([*parameters[key].values()], 1000 * expected_kw, rtol=1e-5, atol=0.1)
