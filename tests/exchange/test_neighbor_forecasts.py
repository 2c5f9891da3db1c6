"""Forecasts and nowcasts with regional signals, on towns whose shared and individual noise are known."""

from dataclasses import replace
from datetime import UTC, datetime
from functools import cache

import numpy as np
import polars as pl
import pytest
from exchange.cohort_signals import compute_cohort_signals
from factories import ROOFTOP_INFO, START_S, make_series
from scipy.signal import lfilter

import commonwatt
from commonwatt.core.metrics import compute_coverage, compute_rmse
from commonwatt.core.series import SiteInfo
from commonwatt.features.solar import compute_clear_sky
from commonwatt.forecasting.neighbors.forecaster import NeighborForecaster, attach_signals
from commonwatt.forecasting.neighbors.setup import connect_neighbors, group_live_sites, is_exchange_enabled
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.model.registry import initialize_weights
from commonwatt.settings import Settings
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.site.site_model import SiteModel

DAY_COUNT = 60
HOUR_COUNT = 24 * DAY_COUNT
ORIGINS = np.arange(40 * 24, HOUR_COUNT - 2)
SETTINGS = Settings.from_values(horizon="2h")
LOAD_INFO = SiteInfo("load", "load", "UTC", 48.1, 11.6)


def sample_shared_noise(seed):
    """Return an hourly AR(1) process with unit variance."""
    return lfilter([np.sqrt(1 - 0.93**2)], [1, -0.93], np.random.default_rng(seed).normal(size=HOUR_COUNT))


def make_load(index, weather_seed=0, start_s=START_S, **info):
    own_noise_kw = np.random.default_rng([1, index]).normal(0, 3, HOUR_COUNT)
    power_kw = 100 + 20 * np.sin((np.arange(HOUR_COUNT) + index) * np.pi / 12) + 10 * sample_shared_noise(weather_seed)
    return make_series(power_kw + own_noise_kw, replace(LOAD_INFO, name=f"load {index}", **info), start_s=start_s)


def make_roof(index, step_s=3600, **info):
    time_s = START_S + step_s * np.arange(HOUR_COUNT * 3600 // step_s)
    clearness = np.interp(time_s + step_s / 2, START_S + 1800 + 3600 * np.arange(HOUR_COUNT), sample_shared_noise(0))
    clearness = (0.65 + 0.25 * clearness + np.random.default_rng([2, index]).normal(0, 0.04, len(time_s))).clip(0.05, 1)
    power_kw = 8.5 * compute_clear_sky(ROOFTOP_INFO, time_s, step_s).plane_kwm2 * clearness
    return make_series(power_kw, replace(ROOFTOP_INFO, name=f"roof {index}", **info), step_s)


def build_forecaster(series):
    model = SiteModel(series.info, series.step_s, series.start_s, {"shared": initialize_weights(SETTINGS)})
    return SiteForecaster(model, series, SETTINGS)


def connect(series, neighbors):
    return connect_neighbors([build_forecaster(site) for site in (series, *neighbors)], ExchangeSettings())[0]


def score(forecaster, origins=ORIGINS):
    """Return the RMSE and the 80% interval's coverage at the first lead, where the site's power is positive."""
    mean_kw, q10_kw, _, q90_kw = forecaster.predict(origins, None)[:, 0].T
    actual_kw = np.where(forecaster.series.power_kw[origins] > 0.2, forecaster.series.power_kw[origins], np.nan)
    return compute_rmse(mean_kw, actual_kw), compute_coverage(q10_kw, q90_kw, actual_kw)


LATE_LOAD = make_load(0, latency_s=86400)
LIVE_LOADS = [make_load(index) for index in range(1, 11)]


@cache
def get_alone_rmse_kw():
    return score(build_forecaster(LATE_LOAD))[0]


def test_late_load_approaches_the_error_of_a_known_regional_state():
    rmse_kw, coverage = score(connect(LATE_LOAD, LIVE_LOADS))
    lowest_rmse_kw = np.hypot(10 * np.sqrt(1 - 0.93**2), 3)
    assert rmse_kw < 1.2 * lowest_rmse_kw < 0.6 * get_alone_rmse_kw()
    assert 0.74 < coverage < 0.86


@pytest.mark.parametrize(("own_step_s", "neighbor_step_s"), [(1800, 3600), (3600, 900)])
def test_late_roof_gains_from_neighbors_with_another_step(own_step_s, neighbor_step_s):
    roof, origins = make_roof(0, own_step_s, latency_s=86400), ORIGINS * 3600 // own_step_s
    rmse_kw, coverage = score(connect(roof, [make_roof(index, neighbor_step_s) for index in range(1, 6)]), origins)
    assert rmse_kw < 0.6 * score(build_forecaster(roof), origins)[0]
    assert 0.7 < coverage < 0.9


def test_load_with_pv_behind_the_meter_gains_from_a_pv_signal():
    roofs = [make_roof(index) for index in range(6)]
    net_kw = 30 - 3 * roofs[0].power_kw + np.random.default_rng(0).normal(0, 0.5, HOUR_COUNT)
    feeder = make_series(net_kw, LATE_LOAD.info)
    assert score(connect(feeder, roofs[1:]))[0] < 0.7 * score(build_forecaster(feeder))[0]


def test_unrelated_neighbors_do_no_harm():
    neighbors = [make_load(index, weather_seed=5) for index in range(1, 6)]
    assert score(connect(LATE_LOAD, neighbors))[0] < 1.02 * get_alone_rmse_kw()


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda rng, count: rng.uniform(-10, 10, count),
        lambda rng, count: 10 * np.sign(np.sin(np.arange(count) / 5)),
        lambda rng, count: np.where(np.arange(count) > count - 20 * 24, 10, 0),
    ],
    ids=["noise", "square wave", "turns hostile after gaining trust"],
)
def test_two_hostile_contributors_in_ten_leave_a_site_no_worse_than_alone(corrupt):
    live_sites = group_live_sites(LIVE_LOADS[:8])
    (signal,) = compute_cohort_signals(live_sites, 5)
    totals = signal.totals + 2 * corrupt(np.random.default_rng(0), len(signal.totals))
    (site,) = attach_signals(
        [build_forecaster(LATE_LOAD)], [replace(signal, totals=totals, counts=signal.counts + 2)], {}
    )
    assert score(site)[0] < get_alone_rmse_kw()


def test_dead_neighbors_give_the_forecast_of_the_site_alone():
    dead_loads = [make_series(series.power_kw[: 50 * 24], series.info) for series in LIVE_LOADS]
    origins = np.array([53 * 24])
    expected_kw = build_forecaster(LATE_LOAD).predict(origins, None)
    np.testing.assert_allclose(connect(LATE_LOAD, dead_loads).predict(origins, None), expected_kw, rtol=1e-5)


def test_sites_on_another_continent_or_in_another_year_change_nothing():
    distant = [make_load(index, 5, latitude=-33.9, longitude=151.2) for index in range(20, 25)]
    earlier = [make_load(index, 5, start_s=START_S - 400 * 86400) for index in range(30, 35)]
    expected_kw = connect(LATE_LOAD, LIVE_LOADS).predict(ORIGINS[-1:], None)
    actual_kw = connect(LATE_LOAD, [*distant, *earlier, *LIVE_LOADS]).predict(ORIGINS[-1:], None)
    np.testing.assert_allclose(actual_kw, expected_kw, rtol=1e-3)


@pytest.mark.parametrize("latency_h", [0, 24])
def test_backtest_equals_the_forecast_from_the_readings_that_had_arrived(latency_h):
    origin, series = 50 * 24 + 13, make_load(0, latency_s=3600 * latency_h)
    expected_kw = connect(series, LIVE_LOADS).predict(ORIGINS, None)[origin - ORIGINS[0]]
    arrived = [make_series(site.power_kw[:origin], site.info) for site in LIVE_LOADS]
    live = connect(make_series(series.power_kw[: origin - latency_h], series.info), arrived)
    np.testing.assert_allclose(live.predict(np.array([origin]), None)[0], expected_kw, rtol=1e-5)


def test_too_few_owners_are_reported_once_and_own_sites_need_no_minimum(caplog):
    assert not isinstance(connect(LATE_LOAD, LIVE_LOADS[:4]), NeighborForecaster)
    assert len(caplog.records) == 1 and "5 owners" in caplog.text
    owned = connect(make_load(0, latency_s=86400, owner="fleet"), [make_load(1, owner="fleet")])
    assert score(owned)[0] < 0.7 * get_alone_rmse_kw()


@pytest.mark.parametrize(("run_options", "expected"), [({}, True), ({"mode": "local"}, False), ({"epsilon": 8}, False)])
def test_default_follows_the_run(run_options, expected):
    run_settings = Settings.from_values(**run_options)
    assert is_exchange_enabled(ExchangeSettings(), run_settings) == expected
    assert is_exchange_enabled(ExchangeSettings(exchange=not expected), run_settings) != expected


@pytest.fixture(scope="module")
def town(tmp_path_factory):
    """A run and readings of five live roofs, a roof with a 24-hour latency, and one without readings."""
    sites_path = tmp_path_factory.mktemp("town") / "sites.csv"
    rows = [f"roof {index},pv,UTC,48.1,11.6,10,{'24 H' if index == 0 else ''},4" for index in range(7)]
    sites_path.write_text("\n".join(["site,kind,timezone,latitude,longitude,capacity_kw,Latency,limit_kw", *rows]))
    timestamps = pl.Series((START_S + 3600 * np.arange(HOUR_COUNT)) * 1000).cast(pl.Datetime("ms", "UTC"))
    readings = pl.concat(
        pl.DataFrame({"site": f"roof {index}", "timestamp": timestamps, "power_kw": make_roof(index).power_kw})
        for index in range(6)
    )
    return commonwatt.train(readings, sites=sites_path, horizon="2h", rounds=1, local_steps=1), readings


def test_nowcast_covers_the_missing_day_of_late_and_unmetered_roofs(town):
    run, readings = town
    table = commonwatt.nowcast(run, readings)
    assert table["site"].to_list() == ["roof 0"] * 24 + ["roof 6"] * 24
    assert set(table["origin"]) == {datetime.fromtimestamp(START_S + 3600 * HOUR_COUNT, UTC)}
    assert table["timestamp"].to_list() == 2 * readings["timestamp"][-24:].to_list()
    assert table["data_age_h"].unique(maintain_order=True).to_list() == [24, None]
    neighbor_mean_kw = np.mean([make_roof(index).power_kw[-24:] for index in range(1, 6)], axis=0)
    for index, tolerance in ((0, 1.25), (6, 2)):
        rows, actual_kw = table.filter(site=f"roof {index}"), make_roof(index).power_kw[-24:]
        assert compute_rmse(rows["forecast_kw"].to_numpy(), actual_kw) < tolerance * compute_rmse(
            neighbor_mean_kw, actual_kw
        )
        assert np.mean((rows["p_over_limit"].to_numpy() > 0.5) == (actual_kw > 4)) > 0.9


def test_forecast_honors_the_latency_column_and_its_override(town):
    run, readings = town
    arrived = readings.filter((pl.col("site") != "roof 0") | (pl.col("timestamp") < readings["timestamp"][-24]))
    table = commonwatt.forecast(run, arrived, exchange=False)
    assert table["origin"].n_unique() == 1 and table.filter(site="roof 0")["data_age_h"][0] == 24
    assert commonwatt.forecast(run, readings, latency="0", exchange=False)["data_age_h"].max() == 0
    assert set(commonwatt.nowcast(run, readings, latency="0", exchange=False)["site"]) == {"roof 6"}
