"""The service's forecasts, checked against `commonwatt.forecast` on the same readings."""

import io
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from prometheus_client.parser import text_string_to_metric_families

import commonwatt
from commonwatt.server.routine.jobs import Routine
from commonwatt.server.stream_conversion import read_streams_from_files
from commonwatt.settings.routine import RoutineSettings


def fetch_forecast_table(server, site, **query):
    response = server.client.get(f"/sites/{quote(site, safe='')}/forecast", params=query)
    assert response.status_code == 200, response.text
    return pl.DataFrame(response.json()).with_columns(pl.col("origin", "timestamp").str.to_datetime(time_zone="UTC"))


def assert_matches_library_forecast(server, readings, site="feeder", inputs=(), **query):
    expected = commonwatt.forecast(server.run_directory, readings.filter(site=site), **query, **dict(inputs))
    expected = expected.with_columns(pl.col("origin", "timestamp").dt.convert_time_zone("UTC"))
    assert_frame_equal(
        fetch_forecast_table(server, site, **query), expected, check_dtypes=False, rel_tol=1e-5, abs_tol=1e-5
    )


def fetch_gauges(server):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return {(sample.name, sample.labels.get("site")): sample.value for family in families for sample in family.samples}


def test_forecast_updates_with_each_reading(federation, server):
    is_last_hour = pl.col("timestamp") >= federation.end_time - timedelta(hours=1)
    server.post_table(federation.readings.filter(~is_last_hour).sample(fraction=1, shuffle=True, seed=0))
    assert_matches_library_forecast(server, federation.readings.filter(~is_last_hour))
    rows = federation.readings.filter(is_last_hour).with_columns(pl.col("timestamp").dt.to_string("%+")).to_dicts()
    assert all(server.client.post("/readings", json=row).json() == {"rows": 1} for row in rows)
    assert_matches_library_forecast(server, federation.readings)
    assert_matches_library_forecast(server, federation.readings, federation.rooftop_name)
    assert_matches_library_forecast(
        server, federation.readings, origin="2023-01-20T10:00+01:00", latency="2h", quantiles="5,95"
    )
    assert_matches_library_forecast(server, federation.readings, day_ahead="true")
    all_forecasts = pl.read_csv(io.StringIO(server.client.get("/forecasts?format=csv").text))
    np.testing.assert_allclose(
        all_forecasts["q90_kw"], commonwatt.forecast(federation.run, federation.readings)["q90_kw"], rtol=1e-5
    )


def test_sums_meter_energy_and_applies_corrections(federation, server):
    feeder = federation.readings.filter(site="feeder")
    fraction_by_meter = {"a": 0.15, "b": 0.35}
    meters = pl.concat(
        feeder.select("timestamp", "site", meter=pl.lit(name), energy_kwh=pl.col("power_kw") * fraction)
        for name, fraction in fraction_by_meter.items()
    )
    server.post_table(meters.with_columns(pl.col("energy_kwh") * 2))
    server.post_table(meters)
    assert_matches_library_forecast(server, meters)


def test_weather_is_available_from_issue_time(federation, server, tmp_path):
    power = federation.readings.filter(site=federation.rooftop_name).select("timestamp", "site", "power_kw")
    past_weather = federation.readings.filter(site=federation.rooftop_name).select(
        "timestamp", "site", "forecast_ghi_wm2"
    )
    past_weather = past_weather.with_columns(available_at=pl.col("timestamp").dt.truncate("1d") - timedelta(hours=1))
    future_rows = pl.DataFrame(
        {
            "timestamp": pl.datetime_range(
                federation.end_time, federation.end_time + timedelta(hours=8), "1h", eager=True
            )
        }
    )
    future_rows = future_rows.select(pl.col("timestamp").dt.truncate("1h"), site=pl.lit(federation.rooftop_name))
    issues = [
        future_rows.with_columns(forecast_ghi_wm2=ghi_wm2, available_at=federation.end_time + timedelta(hours=hours))
        for ghi_wm2, hours in ((20.0, -2), (900.0, 2))
    ]
    weather = pl.concat(
        [past_weather.filter(pl.col("timestamp") < future_rows["timestamp"][0]), *issues], how="vertical_relaxed"
    )
    weather.write_csv(tmp_path / "weather.csv")
    server.post_table(power)
    without_weather = fetch_forecast_table(server, federation.rooftop_name)
    server.post_table(weather.with_columns(span_minutes=60), "/weather")
    assert_matches_library_forecast(server, power, federation.rooftop_name, {"weather": tmp_path / "weather.csv"})
    assert not fetch_forecast_table(server, federation.rooftop_name).equals(without_weather)


def test_later_file_replaces_earlier_file_but_not_posted_readings(federation, server):
    corrected = federation.readings.filter(site="feeder").with_columns(
        pl.col("power_kw") + 5 * (pl.col("timestamp") == pl.col("timestamp").max())
    )
    server.post_table(corrected.tail(1))
    service = server.refresher.service
    for readings in (federation.readings.with_columns(pl.col("power_kw") / 2), federation.readings):
        for streams in read_streams_from_files(readings, service.run_loader.get_latest().builder):
            service.store.add_from_files(streams)
    assert_matches_library_forecast(server, corrected)


def test_only_pv_is_forecast_without_readings(federation, server):
    response = server.client.get("/sites/feeder/forecast")
    assert (response.status_code, "/readings" in response.json()["detail"]) == (409, True)
    origin = fetch_forecast_table(server, federation.rooftop_name)["origin"][0]
    assert timedelta(0) <= datetime.now(UTC) - origin < timedelta(hours=2)
    assert {row["site"] for row in server.client.get("/forecasts").json()} == {federation.rooftop_name}


def test_misdated_rows_do_not_change_the_forecast(federation, server):
    feeder = federation.readings.filter(site="feeder")
    server.post_table(feeder)
    for offset, row_count in {"2mo": 1, "1y": 1, "2y": 3, "-1y": 1, "-23y": 48}.items():
        server.post_table(feeder.tail(row_count).with_columns(pl.col("timestamp").dt.offset_by(offset)))
    assert_matches_library_forecast(server, feeder)

    resumed = feeder.tail(12).with_columns(pl.col("timestamp").dt.offset_by("2mo"))
    server.post_table(resumed)
    assert fetch_forecast_table(server, "feeder")["origin"][0] == resumed["timestamp"][-1] + timedelta(minutes=30)


def test_responses_escape_control_characters_in_site_names(federation, server):
    name, model = "a\x1b[2J\x9b", federation.run.sites["feeder"]
    replace(federation.run, sites={name: replace(model, info=replace(model.info, name=name))}).save(
        server.run_directory
    )
    server.post_table(federation.readings.filter(site="feeder").with_columns(site=pl.lit(name)))
    server.refresher.refresh_stale_sites()
    for route in ("/sites", "/forecasts", "/forecasts?format=csv", "/metrics", "/"):
        text = server.client.get(route).text.partition("<script>")[0]
        assert r"a\u001b[2J\u009b" in text.replace("\\\\", "\\") and set(text).isdisjoint("\x1b\x9b")
    assert server.client.get("/sites").json()[0]["site"] == name


def test_reloads_new_run_and_keeps_it_when_unreadable(federation, server):
    server.post_table(federation.readings)
    original_forecast = fetch_forecast_table(server, "feeder")
    model = federation.run.sites["feeder"]
    scaled_weights = {name: 0.8 * values for name, values in next(iter(model.members.values())).items()}
    retrained_run = replace(federation.run, sites={"feeder": replace(model, members={"shared": scaled_weights})})
    retrained_run.save(server.run_directory)
    assert_matches_library_forecast(server, federation.readings)
    retrained_forecast = fetch_forecast_table(server, "feeder")
    assert not retrained_forecast.equals(original_forecast)
    assert server.client.get(f"/sites/{quote(federation.rooftop_name, safe='')}/forecast").status_code == 404

    shutil.rmtree(server.run_directory)
    assert server.client.get("/health").json() == {"status": "degraded"}
    assert fetch_gauges(server)["commonwatt_run_reload_failed", None] == 1
    assert fetch_forecast_table(server, "feeder").equals(retrained_forecast)
    federation.run.save(server.run_directory)
    assert server.client.get("/health").json() == {"status": "ok"}
    assert fetch_forecast_table(server, "feeder").equals(original_forecast)


def test_drift_scores_the_archive_and_detects_fault(federation, server):
    def measure_drift():
        server.clock.now_s += 3600
        server.refresher.refresh_stale_sites()
        gauges = fetch_gauges(server)
        return {name: gauges[f"commonwatt_drift_{name}", "feeder"] for name in ("rmse_kw", "coverage", "error_ratio")}

    feeder = federation.readings.filter(site="feeder")
    server.clock.now_s = federation.end_time.timestamp() - 20 * 3600
    server.post_table(feeder)
    routine = Routine(server.refresher.service, RoutineSettings.from_values(issue_at="off", issue_every="4h"))
    server.clock.now_s += 20 * 3600
    routine.maintain_archive()
    assert fetch_gauges(server)["commonwatt_sites_behind", None] == 2
    normal_drift = measure_drift()
    archive = pl.read_csv(server.client.get("/archive?schedule=regular&format=csv").content, try_parse_dates=True)
    scored = archive.filter(site="feeder").join(feeder, on="timestamp")
    rmse_kw = ((scored["forecast_kw"] - scored["power_kw"]) ** 2).mean() ** 0.5
    coverage = scored["power_kw"].is_between(scored["q10_kw"], scored["q90_kw"]).mean()
    error_ratio = rmse_kw / federation.run.sites["feeder"].scores["rmse_kw"]
    assert normal_drift == pytest.approx(
        {"rmse_kw": rmse_kw, "coverage": coverage, "error_ratio": error_ratio}, rel=1e-3
    )
    federation.run.save(server.run_directory)
    assert measure_drift() == normal_drift

    server.post_table(feeder.tail(100).with_columns(pl.col("power_kw") * np.random.default_rng(0).uniform(0, 4, 100)))
    faulty_drift = measure_drift()
    assert (
        faulty_drift["error_ratio"] > 2 * normal_drift["error_ratio"]
        and faulty_drift["coverage"] < normal_drift["coverage"]
    )
    assert "got worse since training" in server.client.get("/").text
