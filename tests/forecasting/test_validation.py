"""The validation stage: its repairs, refusals and `status` values, and their causality."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import jax
import numpy as np
import polars as pl
import pytest
from factories import FEEDER_INFO, ROOFTOP_INFO, START_S, generate_feeder_kw
from pretrained_forecasters import (
    DAY_COUNT,
    FEEDER_KW,
    ROOFTOP_KW,
    forecast_table,
    make_clean_series,
    make_forecaster,
)
from trained_federation import FEEDER, ROOF, SOLAR_FEEDER, get_trained_federation

from commonwatt import backtest, forecast, nowcast, report
from commonwatt.core.series import ForecastWeather
from commonwatt.errors import RefusedDeliveryError
from commonwatt.exchange.terms import compute_source_terms
from commonwatt.forecasting import build_forecast_table
from commonwatt.forecasting.validation.status import format_status_column
from commonwatt.settings.forecast import ForecastSettings

HOME_PROFILE_KW = 0.3 + 1.4 * np.exp(-((np.arange(24) - 18) ** 2) / 3) + 0.5 * np.exp(-((np.arange(24) - 6) ** 2) / 2)
HOME_KW = np.tile(HOME_PROFILE_KW, DAY_COUNT) * np.random.default_rng(0).lognormal(0, 0.15, DAY_COUNT * 24)
UNLOCATED_INFO = replace(ROOFTOP_INFO, latitude=None, longitude=None, capacity_kw=None)


def replace_tail(power_kw, hour_count, tail_kw):
    return np.append(power_kw[:-hour_count], np.broadcast_to(tail_kw, hour_count))


def compute_mean_width_kw(table):
    return (table["q90_kw"] - table["q10_kw"]).mean()


def test_normal_readings_are_unchanged(caplog):
    for power_kw, info in ((FEEDER_KW, FEEDER_INFO), (HOME_KW, FEEDER_INFO), (ROOFTOP_KW, ROOFTOP_INFO)):
        site = make_forecaster(power_kw, power_kw, info)
        origins = np.arange(7 * 24, len(power_kw) + 1)
        assert site.delivery.despiked is site.delivery.regular is site.series
        assert site.can_forecast(origins).all() and not site.compute_status(origins).any()
    assert set(forecast_table(FEEDER_KW)["status"]) == {"ok"} and not caplog.text


@pytest.mark.parametrize("hour_count", [1, 5, 20])
def test_trailing_zeros_are_an_incomplete_delivery(hour_count, caplog):
    table = forecast_table(replace_tail(FEEDER_KW, hour_count, 0))
    np.testing.assert_allclose(table["forecast_kw"], generate_feeder_kw(1, 0), atol=6)
    assert table.select("status", "data_age_h").unique().rows() == [("trailing_zeros", hour_count)]
    assert "'feeder' are zeros" in caplog.text


def test_daily_zeros_are_readings():
    site = make_forecaster(np.where(np.arange(len(FEEDER_KW)) % 24 > 16, 0, FEEDER_KW))
    origins = np.arange(9 * 24, len(FEEDER_KW) + 1)
    assert (site.find_anchors(origins) == origins - 1).all() and not site.compute_status(origins).any()


def test_trailing_zeros_give_no_exchange_terms():
    slots = range(START_S // 3600 + len(FEEDER_KW) - 5, START_S // 3600 + len(FEEDER_KW))
    terms = compute_source_terms([make_clean_series(replace_tail(FEEDER_KW, 3, 0))], 3600, slots)
    assert np.isnan(terms).tolist() == [False, False, True, True, True]


RELEASE_0_1_MODEL = {"statistics": None, "scores": {"rmse_kw": 3.2}}


@pytest.mark.parametrize("model_fields", [{}, RELEASE_0_1_MODEL])
@pytest.mark.parametrize(
    ("factor", "hour_count", "unit"),
    [(1000, len(FEEDER_KW), "W or Wh"), (1000, 10, "W or Wh"), (0.001, len(FEEDER_KW), "MW"), (0.001, 30, "MW")],
)
def test_wrong_unit_is_refused(factor, hour_count, unit, model_fields):
    with pytest.raises(RefusedDeliveryError, match=f"unit is {unit}.*--unit.*capacity_kw"):
        forecast_table(replace_tail(FEEDER_KW, hour_count, factor * FEEDER_KW[-hour_count:]), model_fields=model_fields)


@pytest.mark.parametrize("factor", [1000, 0.001])
@pytest.mark.parametrize("info", [ROOFTOP_INFO, UNLOCATED_INFO])
def test_wrong_unit_of_pv_is_refused(factor, info):
    with pytest.raises(RefusedDeliveryError, match="--unit"):
        forecast_table(factor * ROOFTOP_KW, ROOFTOP_KW, info)


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_new_capacity_overrides_the_trained_scale(factor):
    site = make_forecaster(factor * FEEDER_KW)
    site = site.with_series(replace(site.series, info=replace(FEEDER_INFO, capacity_kw=150 * factor)))
    table = build_forecast_table([site], ForecastSettings.from_values())
    assert table["forecast_kw"].mean() == pytest.approx(100 * factor, rel=0.03)


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_older_readings_in_a_wrong_unit_are_masked(factor):
    table = forecast_table(np.append(factor * FEEDER_KW[:-240], FEEDER_KW[-240:]))
    np.testing.assert_allclose(table["forecast_kw"], generate_feeder_kw(1, 0), atol=6)


@pytest.mark.parametrize(
    "power_kw",
    [
        10 * FEEDER_KW,
        FEEDER_KW / 10,
        replace_tail(FEEDER_KW, 1, 100_000),
        replace_tail(FEEDER_KW, 12, 123_456),
        replace_tail(FEEDER_KW, 72, np.random.default_rng(0).uniform(0, 0.1, 72)),
    ],
    ids=["grown", "shrunk", "spike", "error code", "off with meter noise"],
)
def test_other_changes_of_scale_are_not_refused(power_kw):
    assert make_forecaster(power_kw).can_forecast(np.arange(24, len(power_kw) + 1)).all()


def test_pv_with_only_a_night_is_refused_unless_located():
    with pytest.raises(RefusedDeliveryError, match=r"no whole day of generation.*latitude"):
        forecast_table(np.zeros(5), ROOFTOP_KW, UNLOCATED_INFO)
    assert forecast_table(np.zeros(5), ROOFTOP_KW, ROOFTOP_INFO)["q90_kw"].max() > 2


def test_one_day_of_history_widens_the_interval(caplog):
    table = forecast_table(FEEDER_KW[:24])
    assert set(table["status"]) == {"short_history"} and "fewer than 7 days" in caplog.text
    assert compute_mean_width_kw(table) > 1.5 * compute_mean_width_kw(forecast_table(FEEDER_KW))


def test_weather_forecast_that_ends_early_widens_the_interval(caplog):
    def forecast_with_weather(hour_count):
        temperature_c = np.full((1, len(FEEDER_KW) + 24), np.nan, np.float32)
        temperature_c[:, : len(FEEDER_KW) + hour_count] = 10
        power_kw = np.append(FEEDER_KW, np.full(24, np.nan))
        return forecast_table(power_kw, forecast_weather={"temperature_c": ForecastWeather(temperature_c)})

    covered = forecast_with_weather(24)
    assert not caplog.text
    partial = forecast_with_weather(10)
    assert partial["status"].to_list() == ["ok"] * 10 + ["no_weather_forecast"] * 14
    assert compute_mean_width_kw(partial[:10]) == pytest.approx(compute_mean_width_kw(covered[:10]), rel=1e-3)
    assert compute_mean_width_kw(partial[10:]) > 1.25 * compute_mean_width_kw(covered[10:])
    assert "forecast_temperature_c" in caplog.text


@pytest.mark.parametrize(("hours_ago", "hour_count", "charge_kw"), [(13, 3, 7), (4, 3, 11), (13, 8, 7), (37, 3, 3.6)])
def test_one_off_peak_is_not_a_level_change(hours_ago, hour_count, charge_kw):
    power_kw = HOME_KW.copy()
    power_kw[-hours_ago:][:hour_count] += charge_kw
    forecast_kw, usual_kw = (forecast_table(values, HOME_KW)["forecast_kw"] for values in (power_kw, HOME_KW))
    is_charging_time = np.isin(np.arange(24), (np.arange(hour_count) - hours_ago) % 24)
    np.testing.assert_allclose(forecast_kw, usual_kw + 0.02 * charge_kw * is_charging_time, rtol=0.15)


def test_level_shift_is_not_a_peak():
    site = make_forecaster(replace_tail(FEEDER_KW, 48, FEEDER_KW[-48:] + 80))
    assert site.delivery.despiked is site.series


def test_lasting_zero_is_followed_and_named(caplog):
    table = forecast_table(replace_tail(FEEDER_KW, 5 * 24, 0))
    assert table["q10_kw"].max() == 0 and table["forecast_kw"].max() < 3 and table["q90_kw"].min() > 60
    assert set(table["status"]) == {"flat"} and "flat at 'feeder' for 5 days" in caplog.text


def test_stuck_meter_is_named_but_not_followed():
    table = forecast_table(replace_tail(FEEDER_KW, 5 * 24, 120))
    np.testing.assert_allclose(table["forecast_kw"], generate_feeder_kw(1, 0), atol=8)
    assert set(table["status"]) == {"flat"} and table["q90_kw"].min() >= 119.99


def test_vacant_home_is_followed():
    table = forecast_table(replace_tail(HOME_KW, 96, np.random.default_rng(1).normal(0.2, 0.03, 96)), HOME_KW)
    assert table["forecast_kw"].mean() == pytest.approx(0.2, rel=0.1) and set(table["status"]) == {"flat"}


def test_first_interval_follows_a_flat_level_that_drifts():
    drifting_kw = np.linspace(110, 80, 96)
    table = forecast_table(replace_tail(FEEDER_KW, 96, drifting_kw))
    assert table["status"][0] == "flat" and table["forecast_kw"][0] == pytest.approx(80, abs=3)


def test_weekends_of_an_office_are_not_flat():
    is_weekend = np.arange(len(HOME_KW)) // 24 % 7 < 2
    site = make_forecaster(
        np.where(is_weekend, np.random.default_rng(1).normal(0.2, 0.03, len(HOME_KW)), HOME_KW), HOME_KW
    )
    assert not site.compute_status(np.arange(7 * 24, len(HOME_KW) + 1)).any()


def test_backtest_equals_forecasts_from_truncated_readings():
    power_kw = FEEDER_KW.copy()
    power_kw[214:219] += 300  # A peak across UTC midnight.
    power_kw[300:304] = power_kw[400:480] = 0
    origins = np.array([30, 217, 230, 302, 320, 470, 490])
    site = make_forecaster(power_kw)
    statuses = format_status_column(site.compute_status(origins)[:, 0]).to_list()
    assert statuses == ["short_history", "ok", "ok", "trailing_zeros", "ok", "flat", "ok"]
    for origin, backtest_kw, status in zip(origins, site.predict(origins), statuses, strict=True):
        table = forecast_table(power_kw[:origin])
        np.testing.assert_allclose(table.select("^.*_kw$").to_numpy(), backtest_kw, atol=0.01)
        assert set(table["status"]) == {status}


def test_traceable_forecast_includes_the_adjustments():
    site = make_forecaster(replace_tail(FEEDER_KW, 72, 0))
    predict_kw, inputs = site.build_forecast_function(len(FEEDER_KW))
    np.testing.assert_allclose(jax.jit(predict_kw)(inputs), site.predict(np.array([len(FEEDER_KW)]))[0], atol=0.01)


def test_every_entry_point_refuses_a_wrong_unit(tmp_path):
    federation = get_trained_federation()
    readings = federation.readings.filter(site=FEEDER).with_columns(pl.col("power_kw") * 1000)
    for function in (forecast, backtest, nowcast, lambda *inputs: report(*inputs, out=tmp_path / "report.html")):
        with pytest.raises(RefusedDeliveryError, match="site 'feeder'"):
            function(federation.directory / "run", readings)


def test_missing_and_silent_sites_are_named(tmp_path, caplog):
    federation, end = get_trained_federation(), datetime(2025, 10, 9, tzinfo=UTC)
    site_end = pl.when(site=ROOF).then(end - timedelta(days=4)).otherwise(end)
    readings = federation.readings.filter(pl.col("timestamp") < site_end, pl.col("site") != SOLAR_FEEDER)
    forecast(federation.run, readings)
    report(federation.run, readings, out=tmp_path / "report.html", compare=False)
    assert f"no readings of {SOLAR_FEEDER!r}" in caplog.text and f"{ROOF!r} for 4 days" in caplog.text
    page = (tmp_path / "report.html").read_text()
    assert "which the run was trained on" in page and "silent for 4 days while others report" in page


def test_weather_forecast_under_a_measured_name_is_flagged():
    federation = get_trained_federation()
    readings = federation.readings.filter(site=ROOF).with_columns(ghi_wm2="forecast_ghi_wm2").drop("^forecast_.*$")
    assert (
        forecast(federation.run, readings, origin="2025-10-27T10:00")["status"]
        .str.contains("no_weather_forecast")
        .all()
    )
