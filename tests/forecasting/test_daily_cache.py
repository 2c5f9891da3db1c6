"""Live forecasts resume from cached daily fits. The oracle is the backtest, which uses no cache."""

from dataclasses import replace

import numpy as np
import pytest
from factories import FEEDER_INFO, ROOFTOP_INFO, START_S, generate_feeder_kw, generate_rooftop_kw, make_series

from commonwatt.core.cache import ArrayCache
from commonwatt.core.series import ForecastWeather
from commonwatt.features.dropouts import replace_readings
from commonwatt.forecasting.batching import prefetch_forecasts
from commonwatt.forecasting.exceedance import compute_exceedance_probabilities
from commonwatt.forecasting.neighbors.correction import NeighborCorrection
from commonwatt.forecasting.neighbors.detachment import detach_signals
from commonwatt.forecasting.neighbors.setup import connect_neighbors
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.model.daily_fits import RefitRequiredError, postpone_refits
from commonwatt.model.references import live
from commonwatt.model.references.ridge import RollingRidge
from commonwatt.model.registry import initialize_weights
from commonwatt.readings.cleaning.pipeline import truncate_series
from commonwatt.settings import TrainingSettings
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.settings.forecast import ForecastSettings
from commonwatt.site.site_model import SiteModel

DAY_COUNT = 31  # Berlin's clocks change on the 30th day.
NOON = (DAY_COUNT - 1) * 24 + 12
SETTINGS = TrainingSettings.from_values(horizon="4h")


@pytest.fixture(autouse=True)
def entries(monkeypatch):
    """An empty cache in memory, and the list of the digests that were stored in it."""
    arrays_by_digest, stored_digests = {}, []

    def store(_, digest, arrays):
        arrays_by_digest[digest] = arrays
        stored_digests.append(digest)

    monkeypatch.setattr(ArrayCache, "store", store)
    monkeypatch.setattr(ArrayCache, "load", lambda _, digest: arrays_by_digest.get(digest))
    return stored_digests


def make_feeder(seed=0, day_count=DAY_COUNT):
    power_kw = generate_feeder_kw(day_count, seed=seed)
    power_kw[NOON - 20 : NOON - 15] = np.nan
    series = make_series(power_kw, replace(FEEDER_INFO, name=f"feeder {seed}", owner="utility"))
    return replace_readings(series, series.power_kw)


def make_rooftop(seed=0):
    power_kw = generate_rooftop_kw(DAY_COUNT, seed).astype(np.float32)
    issues_wm2 = 100 * power_kw * np.random.default_rng(seed).uniform(0.7, 1.3, (2, len(power_kw))).astype(np.float32)
    series = make_series(power_kw, replace(ROOFTOP_INFO, name=f"roof {seed}"), weather={"ghi_wm2": 100 * power_kw})
    available_s = series.get_times_s(np.arange(len(power_kw))) - np.array([[24], [2]]) * 3600
    return replace(series, forecast_weather={"ghi_wm2": ForecastWeather(issues_wm2, available_s)})


def build_forecaster(series, end_index=None):
    if end_index:
        series = truncate_series(series, series.start_s + end_index * 3600)
    return SiteForecaster(SiteModel(series.info, 3600, 0, {"shared": initialize_weights(SETTINGS)}), series, SETTINGS)


def forecast_live(series, origin):
    return build_forecaster(series, origin).predict(np.array([origin]))[0]


@pytest.mark.parametrize("make_site", [make_feeder, make_rooftop])
def test_new_readings_reuse_the_fits_of_the_day_and_match_the_backtest(make_site, entries):
    series, origins = make_site(), np.arange(NOON - 12, NOON + 8, 3)
    expected_kw = build_forecaster(series).predict(origins)
    cold_kw = forecast_live(series, origins[0])
    entry_count = len(entries)
    warm_kw = [forecast_live(series, origin) for origin in origins]
    assert len(entries) == entry_count > 0
    np.testing.assert_array_equal(warm_kw[0], cold_kw)
    np.testing.assert_allclose(warm_kw, expected_kw, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("day_count", "latency_steps"), [(6, 0), (30, 26), (150, 0)])
def test_a_new_day_adds_to_the_fits_of_the_previous_day(day_count, latency_steps, monkeypatch):
    def build_site(end_index):
        all_series = [make_feeder(seed, day_count + 1) for seed in range(2)]
        sites = [build_forecaster(series, end_index) for series in all_series]
        return connect_neighbors(sites, ExchangeSettings.from_values())[0]

    origins = day_count * 24 + np.array([-40, -16, 8])
    expected_kw = build_site(None).predict(np.append(origins[0] - 200, origins).clip(1), latency_steps)[1:]
    build_site(origins[0]).predict(origins[:1], latency_steps)
    monkeypatch.setattr(RollingRidge, "_fit_knot", None)
    monkeypatch.setattr(NeighborCorrection, "features", None)
    for origin, origin_kw in zip(origins[1:], expected_kw[1:], strict=True):
        np.testing.assert_allclose(
            build_site(origin).predict(np.array([origin]), latency_steps)[0], origin_kw, rtol=1e-4
        )


def test_past_errors_for_any_time_probabilities_are_cached_and_extended(entries):
    series = replace(make_feeder(), info=replace(FEEDER_INFO, limit_kw=131))
    origins = NOON - np.array([32, 31, 8])
    (expected,) = compute_exceedance_probabilities(build_forecaster(series), origins)
    actual, entry_counts = [], []
    for origin in origins:
        (exceedance,) = compute_exceedance_probabilities(build_forecaster(series, origin), np.array([origin]))
        actual.append(exceedance.horizon_probability[0])
        entry_counts.append(len(entries))
    assert entry_counts[0] == entry_counts[1]
    assert (expected.horizon_probability > expected.interval_probability.max(1) + 0.02).all()
    np.testing.assert_allclose(actual, expected.horizon_probability, atol=1e-3)


def test_past_errors_after_a_gap_come_from_the_site_alone():
    neighbor = make_series(generate_feeder_kw(DAY_COUNT, seed=1), make_feeder(1).info)
    sites = [build_forecaster(series, NOON) for series in (make_feeder(), neighbor)]
    site = connect_neighbors(sites, ExchangeSettings.from_values())[0]
    origins = NOON - np.array([21, 17])  # Before and in the gap.
    (before_kw, in_gap_kw), alone_kw = site.for_past_errors().predict(origins), detach_signals(site).predict(origins)
    np.testing.assert_array_equal(in_gap_kw, alone_kw[1])
    corrected_kw = site.predict(origins)
    np.testing.assert_allclose(before_kw, corrected_kw[0], rtol=1e-5)
    assert np.abs(corrected_kw - alone_kw).max((1, 2)).min() > 0.01


def test_corrected_reading_or_weather_invalidates_the_fits():
    series = make_rooftop()
    original_kw, is_corrected = forecast_live(series, NOON), np.arange(len(series.power_kw)) == NOON - 48
    for corrected in (
        replace(series, power_kw=np.where(is_corrected, 0.1, series.power_kw)),
        replace(series, weather={"ghi_wm2": np.where(is_corrected, 10, series.weather["ghi_wm2"])}),
    ):
        expected_kw = build_forecaster(corrected, NOON).predict(np.array([NOON - 200, NOON]))[1]
        assert np.abs(expected_kw - original_kw).max() > 1e-3
        np.testing.assert_allclose(forecast_live(corrected, NOON), expected_kw, atol=1e-4)


def test_corrected_reading_of_a_neighbor_invalidates_the_correction():
    def forecast(neighbor, origins):
        sites = [build_forecaster(make_feeder(), NOON), build_forecaster(neighbor, NOON)]
        return connect_neighbors(sites, ExchangeSettings.from_values())[0].predict(np.array(origins))[-1]

    neighbor = make_feeder(1)
    original_kw = forecast(neighbor, [NOON])
    neighbor.power_kw[NOON - 100 : NOON - 50] = make_feeder().power_kw[NOON - 100 : NOON - 50]
    expected_kw = forecast(neighbor, [NOON - 200, NOON])
    assert np.abs(expected_kw - original_kw).max() > 1e-2
    np.testing.assert_allclose(forecast(neighbor, [NOON]), expected_kw, atol=1e-3)


def test_batch_gives_the_forecasts_of_single_sites(monkeypatch):
    all_series = [make_feeder(0), make_rooftop(0), make_feeder(1), make_rooftop(1)]
    expected_kw = [forecast_live(series, NOON) for series in all_series]
    batch_sizes, start_batch = [], live.start_batch
    monkeypatch.setattr(live, "start_batch", lambda batch: batch_sizes.append(len(batch)) or start_batch(batch))
    sites = [build_forecaster(series, NOON) for series in all_series]
    prefetch_forecasts(sites, [NOON] * 4, ForecastSettings.from_values())
    np.testing.assert_allclose([site.predict(np.array([NOON]))[0] for site in sites], expected_kw, rtol=1e-5)
    assert batch_sizes == [2, 2]


def test_large_batch_with_common_and_own_members_gives_the_forecasts_of_the_backtest():
    series, shared = make_feeder(), initialize_weights(SETTINGS)
    variants = [{name: values * factor for name, values in shared.items()} for factor in (1, 0.99, 0.98)]
    dataset = build_forecaster(series).get_networks(NOON - 200).build_call(np.array([NOON]), None, None).dataset
    anchors, leads = np.array([NOON - 200, NOON]), np.tile([1, 5, 9], (2, 1))
    expected_kw = dataset.predict(variants, anchors, leads, anchors + 1)[:, 1:]
    requests = [  # The first block has more distinct members than one call takes.
        dataset.build_live_request(
            [variants[0], *map(dict, variants[1 : 1 + count])], anchors[1:], leads[1:], anchors[1:] + 1
        )
        for count in [2] * 40 + [0, 1] * 15
    ]
    for request, wait_for_result in zip(requests, live.start_live(requests), strict=True):
        np.testing.assert_allclose(wait_for_result(), expected_kw[: len(request.state.members)], rtol=1e-4)


def test_batch_with_neighbors_and_different_first_readings_gives_the_forecasts_of_single_sites():
    def build_sites():
        all_series = [make_feeder(seed) for seed in range(3)]
        all_series[1] = make_series(all_series[1].power_kw[29:], all_series[1].info, start_s=START_S + 29 * 3600)
        all_series[2].power_kw[NOON - 3 :] = 0
        sites = [build_forecaster(truncate_series(series, START_S + NOON * 3600)) for series in all_series]
        return connect_neighbors(sites, ExchangeSettings.from_values())

    origins = np.array([[NOON], [NOON - 29], [NOON]])
    expected_kw = [site.predict(origin) for site, origin in zip(build_sites(), origins, strict=True)]
    sites = build_sites()
    prefetch_forecasts(sites, origins.ravel().tolist(), ForecastSettings.from_values())
    for site, origin, site_kw in zip(sites, origins, expected_kw, strict=True):
        site.create_batch = None
        np.testing.assert_allclose(site.predict(origin), site_kw, rtol=1e-5)


def test_postponed_refit_uses_the_fits_of_the_previous_day(entries):
    series = make_feeder()
    with postpone_refits(), pytest.raises(RefitRequiredError):
        forecast_live(series, NOON)
    forecast_live(series, NOON - 24)
    entry_count = len(entries)
    with postpone_refits() as postponement:
        provisional_kw = forecast_live(series, NOON)
    assert postponement.has_outdated_fit and len(entries) == entry_count
    assert 0 < np.abs(provisional_kw - forecast_live(series, NOON)).max() < 1.5  # The noise is 3 kW.
