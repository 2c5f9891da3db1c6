"""`LiveForecaster`. The oracle is `forecast`, or `read_sites`, on one frame with all readings."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from factories import generate_feeder_kw
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from trained_federation import FEEDER, ROOF, TRAINED_UNTIL, get_trained_federation

import commonwatt
from commonwatt.errors import ReadingsError, SettingsError
from commonwatt.forecasting import batching
from commonwatt.readings import read_sites
from commonwatt.readings.history import ReadingsHistory
from commonwatt.readings.site_builder import SiteBuilder
from commonwatt.settings.inputs import InputSettings

NOON = TRAINED_UNTIL + timedelta(hours=12)
TIMESTAMP = pl.col("timestamp")


def select_readings(end):
    return get_trained_federation().readings.filter(pl.col("site") != FEEDER, end > TIMESTAMP)


def test_updates_give_the_forecast_of_all_readings():
    run, readings = get_trained_federation().run, select_readings(NOON + timedelta(hours=2))
    live = commonwatt.LiveForecaster(run, readings.filter(TIMESTAMP < NOON))
    earlier = live.forecast()
    for delivery in readings.filter(TIMESTAMP >= NOON).sort("timestamp").partition_by("timestamp"):
        live.update(delivery)
        live.forecast()
    assert_frame_equal(live.forecast(quantiles=[0.2]), commonwatt.forecast(run, readings, quantiles=[0.2]))
    assert (earlier["origin"].max(), live.forecast()["origin"].max()) == (NOON, NOON + timedelta(hours=2))


def test_fleet_with_a_silent_meter_and_a_correction_gives_the_forecast_of_all_readings(monkeypatch):
    monkeypatch.setattr(batching, "_MIN_REFIT_CHUNKS_PER_CORE", 1)
    times = pl.datetime_range(NOON - timedelta(days=12), NOON + timedelta(hours=7), "1h", eager=True)
    rng = np.random.default_rng(0)
    regional_kw = generate_feeder_kw(13)[: len(times)] * rng.lognormal(0, 0.2, len(times))
    frames = [
        pl.DataFrame({"site": name, "timestamp": times, "power_kw": regional_kw * rng.lognormal(0, 0.1, len(times))})
        for name in "abcdefg"
    ]
    is_silent = (pl.col("site") == "g") & (NOON - timedelta(hours=5) <= TIMESTAMP)
    readings = pl.concat(frames).with_columns(power_kw=pl.when(is_silent).then(0).otherwise("power_kw"))
    known = readings.filter(TIMESTAMP < NOON)
    run = commonwatt.train(known, horizon="24h", rounds=1, local_steps=1, personalise=False)
    live = commonwatt.LiveForecaster(run, known)
    for index, delivery in enumerate(readings.filter(TIMESTAMP >= NOON).sort("timestamp").partition_by("timestamp")):
        if index == 4:
            correction = known.filter(site="a", timestamp=NOON).with_columns(pl.col("power_kw") * 1.5)
            delivery = pl.concat([delivery, correction])
        known = pl.concat([known, delivery]).unique(["site", "timestamp"], keep="last").sort("site", "timestamp")
        live.update(delivery)
        forecasts = live.forecast()
        assert_frame_equal(forecasts, commonwatt.forecast(run, known), rel_tol=1e-4)
    assert not np.allclose(forecasts["forecast_kw"], live.forecast(exchange=False)["forecast_kw"], rtol=1e-3)


def test_empty_delivery_changes_nothing():
    readings = select_readings(NOON).filter(site=ROOF)
    live = commonwatt.LiveForecaster(get_trained_federation().run, readings)
    expected = live.forecast()
    for empty_frame in (readings.clear(), readings.clear().to_pandas()):
        live.update(empty_frame)
        assert_frame_equal(live.forecast(), expected)


def test_new_inputs_apply_to_all_sites_and_an_error_changes_nothing():
    federation, readings = get_trained_federation(), select_readings(NOON).filter(site=ROOF)
    live = commonwatt.LiveForecaster(federation.run, readings)
    expected = live.forecast()
    conflicting = pl.concat([readings, readings.with_columns(pl.col("power_kw") + 1)])
    with pytest.raises(ReadingsError, match="conflict"):
        live.update(conflicting, sites=federation.sites.with_columns(ac_limit_kw=0.01))
    assert_frame_equal(live.forecast(), expected)
    live.update(sites=federation.sites.filter(site=ROOF).with_columns(ac_limit_kw=0.25))
    assert live.forecast()["q90_kw"].max() == 0.25 < expected["q90_kw"].max()
    with pytest.raises(SettingsError, match="weather is an input setting"):
        live.forecast(weather=readings)


ROW = st.tuples(st.sampled_from("ab"), st.integers(0, 70), *[st.none() | st.integers(1, 30)] * 2)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.lists(ROW, min_size=1, max_size=5, unique_by=lambda row: row[:2]), min_size=1, max_size=3))
def test_later_values_replace_earlier_ones_and_empty_cells_do_not(deliveries):
    def build_frame(rows):
        schema = {"site": pl.String, "hour": pl.Int64, "power_kw": pl.Float64, "temperature_c": pl.Float64}
        frame = pl.DataFrame(rows, schema, orient="row")
        return frame.with_columns(timestamp=NOON + pl.duration(hours="hour")).drop("hour")

    frames = [build_frame([(site, hour, 1 + hour % 7, hour % 5) for site in "ab" for hour in range(60)])]
    frames += [build_frame([*rows, ("a", 71, 1, 1), ("b", 71, 1, 1)]) for rows in deliveries]
    inputs = InputSettings.from_values(kind="load", timezone="UTC")
    history, builder = ReadingsHistory(), SiteBuilder(inputs, {})
    for frame in frames:
        history.add_delivery(frame, builder)
    latest = pl.concat(frames).group_by("site", "timestamp").agg(pl.all().drop_nulls().last()).sort("timestamp")
    for actual, expected in zip(history.series, read_sites(latest, inputs), strict=True):
        np.testing.assert_equal((actual.power_kw, actual.weather), (expected.power_kw, expected.weather))
