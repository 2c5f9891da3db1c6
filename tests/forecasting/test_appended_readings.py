"""Each stage that extends its result by new readings. The oracle is the same stage on all readings."""

from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from factories import FEEDER_INFO, ROOFTOP_INFO, START_S
from hypothesis import given, settings
from hypothesis import strategies as st
from pretrained_forecasters import FEEDER_KW, ROOFTOP_KW, make_clean_series, make_forecaster

from commonwatt.core.series import SiteInfo
from commonwatt.exchange.incremental import TermCache
from commonwatt.exchange.terms import compute_terms
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.forecasting.site_memo import SiteMemo
from commonwatt.forecasting.validation.delivery import validate_deliveries
from commonwatt.model.references import live
from commonwatt.readings import read_sites, site_builder
from commonwatt.readings.cleaning.pipeline import append_ordinary_readings
from commonwatt.readings.history import ReadingsHistory
from commonwatt.settings.inputs import InputSettings

KNOWN_COUNT = len(FEEDER_KW) - 60
FACTORS = st.sampled_from([1, 1, 1, 0, 0.001, 0.01, 3, 1000, np.nan])
RUNS = st.lists(st.tuples(FACTORS, st.sampled_from([1, 2, 7, 30])), min_size=1, max_size=6)


def iter_growing_series(runs, is_pv=False):
    """Yield a series with one reading more each time. `runs` has factors on the usual power, and their lengths."""
    power_kw, info = (ROOFTOP_KW, ROOFTOP_INFO) if is_pv else (FEEDER_KW, FEEDER_INFO)
    factors = np.repeat(*zip(*runs, strict=True))[:60]
    for count in range(len(factors) + 1):
        yield make_clean_series(
            power_kw[: KNOWN_COUNT + count] * np.append(np.ones(KNOWN_COUNT), factors[:count]), info
        )


def describe_delivery(delivery, origin, allows_shortcut):
    origins = np.array([origin])
    request = delivery.build_request(origins, origins, origins[:, None] + np.arange(24), False)
    if not allows_shortcut:
        request = request._replace(anchors=delivery.find_anchors(origins), is_ordinary=False)
    forecasts_kw = np.tile(np.float32([100, 90, 100, 110]), (1, 24, 1))
    delivery.adjust_forecasts(forecasts_kw, request, (0.1, 0.5, 0.9))
    all_series = delivery.usable, delivery.despiked, delivery.regular
    readings_kw = [(series.power_kw, series.filled_kw) for series in all_series]
    return readings_kw, request.anchors, forecasts_kw, vars(delivery.summarize(request))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(RUNS, st.booleans())
def test_extended_validation_and_terms_equal_those_of_all_readings(runs, is_pv):
    all_series, term_cache = list(iter_growing_series(runs, is_pv)), TermCache()
    model = make_forecaster(all_series[0].power_kw, all_series[0].power_kw, all_series[0].info).model
    delivery, slots = None, range(START_S // 3600, START_S // 3600 + len(FEEDER_KW))
    for series, expected in zip(
        all_series, validate_deliveries([(model, series) for series in all_series]), strict=True
    ):
        delivery = (delivery and delivery.extend(series)) or validate_deliveries([(model, series)])[0]
        origin = len(series.power_kw)
        np.testing.assert_equal(describe_delivery(delivery, origin, True), describe_delivery(expected, origin, False))
        np.testing.assert_equal(term_cache.get_terms([[series]], 3600, slots), compute_terms([[series]], 3600, slots))


@pytest.mark.parametrize("is_pv", [False, True])
def test_memo_is_reused_for_ordinary_readings_and_gives_the_same_forecasts(is_pv):
    all_series = list(iter_growing_series([(1, 3), (3, 3), (1, 2), (np.nan, 1), (0, 1), (1, 6)], is_pv))
    corrected_kw = all_series[-1].power_kw * np.where(np.arange(len(all_series[-1].power_kw)) == KNOWN_COUNT, 0.5, 1)
    weather = {"temperature_c": np.random.default_rng(0).normal(size=len(corrected_kw)).astype(np.float32)}
    all_series += [make_clean_series(corrected_kw, all_series[0].info)]
    all_series += [replace(all_series[-1], weather=weather)]
    first, memo, reuse_count = make_forecaster(all_series[0].power_kw, info=all_series[0].info), SiteMemo(), 0
    for series in all_series:
        origins = np.array([len(series.power_kw)])
        site, expected = (SiteForecaster(first.model, series, first.settings, (), item) for item in (memo, None))
        np.testing.assert_allclose(site.predict(origins), expected.predict(origins), rtol=1e-4, atol=1e-4)
        reuse_count += site._caches["networks"]._dataset._live_day == 0
    assert 10 <= reuse_count < len(all_series) - 2


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 2, 0, 15, 70, 1000, np.nan]), st.sampled_from([1, 7, 8, 9, 30])), max_size=8
    ),
    st.integers(1, 3),
)
def test_appended_cleaning_equals_that_of_all_readings(runs, step_count):
    varying_kw = 1 + np.arange(100) % 5 / 10
    raw_kw = np.concatenate([varying_kw, *(np.full(count, value) for value, count in runs), varying_kw[:12]])
    all_series = [make_clean_series(raw_kw[:end]) for end in range(90, len(raw_kw) + 1, step_count)]
    appended_count = 0
    for earlier, expected in pairwise(all_series):
        known_kw = raw_kw[: len(expected.power_kw)].astype(np.float32)
        if np.isfinite(known_kw[-step_count:]).all() and (actual := append_ordinary_readings(earlier, known_kw)):
            np.testing.assert_equal(asdict(actual), asdict(expected))
            appended_count += 1
    assert appended_count >= 3


@pytest.mark.parametrize(("horizon", "max_resume_count"), [(24, 8), (3, 22)])
def test_silent_meter_reuses_its_forecasts(monkeypatch, horizon, max_resume_count):
    first, memo, resumed_origins = make_forecaster(FEEDER_KW[:-5]), SiteMemo(), []
    all_origins = len(first.series.power_kw) + np.arange(0, 72, 2)[:, None]

    def predict(origins, memo):
        site = SiteForecaster(first.model, first.series, first.settings, (), memo)
        return site.with_horizon(timedelta(hours=horizon)).predict(origins)

    def resume_inputs(requests, *arguments, resume=live._resume_inputs):
        resumed_origins.append(requests[0].origins)
        return resume(requests, *arguments)

    expected_kw = [predict(origins, None) for origins in all_origins]
    monkeypatch.setattr(live, "_resume_inputs", resume_inputs)
    np.testing.assert_allclose([predict(origins, memo) for origins in all_origins], expected_kw, rtol=1e-5)
    assert len(resumed_origins) <= max_resume_count


DELIVERY = st.tuples(
    st.sampled_from([0, 0, 0, 0, 2, -1]),
    st.lists(st.sampled_from([1.1, 2.3, 0.0, -999.0, None]), min_size=1, max_size=3),
)


@pytest.mark.parametrize("known_sites", [{}, {"a": SiteInfo("a")}])
@pytest.mark.parametrize(("column", "label"), [("power_kw", "start"), ("Energy (Wh)", "end")])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(DELIVERY, min_size=1, max_size=6))
def test_appended_deliveries_equal_one_file(column, label, known_sites, deliveries):
    def build_frame(start_index, values):
        times = [
            datetime(2025, 3, 1, tzinfo=UTC) + timedelta(minutes=15 * (start_index + i)) for i in range(len(values))
        ]
        return pl.DataFrame({"site": "a", "timestamp": times, column: pl.Series(values, dtype=pl.Float64)})

    frames, end_index = [build_frame(0, 1 + np.arange(200) * 7 % 11 / 10)], 200
    for offset, values in deliveries:
        frames.append(build_frame(end_index + offset, [*values, 1.5]))
        end_index += offset + len(values) + 1
    inputs = InputSettings.from_values(kind="load", timezone="UTC", label=label, counter=False)
    history, builder = ReadingsHistory(), site_builder.SiteBuilder(inputs, known_sites)
    for frame in frames:
        history.add_delivery(frame, builder)
    latest = pl.concat(frames).group_by("site", "timestamp").agg(pl.all().drop_nulls().last()).sort("timestamp")
    (actual,), (expected,) = history.series, read_sites(latest, inputs, known_sites)
    np.testing.assert_equal(asdict(actual) | {"conventions": None}, asdict(expected) | {"conventions": None})


def test_readings_that_continue_the_grid_are_not_resampled_again(monkeypatch):
    times = pl.datetime_range(datetime(2025, 3, 1), datetime(2025, 3, 4), "1h", time_zone="UTC", eager=True)
    frame = pl.DataFrame({"site": "a", "timestamp": times, "power_kw": FEEDER_KW[: len(times)]})
    history, builder = ReadingsHistory(), site_builder.SiteBuilder(InputSettings.from_values(kind="load"), {})
    history.add_delivery(frame.head(40), builder)
    with monkeypatch.context() as patch:
        patch.setattr(site_builder, "resample_site", None)
        for row in frame.slice(40).iter_slices(1):
            history.add_delivery(row, builder)
    history.add_delivery(frame.head(2).with_columns(power_kw=pl.lit(99.0)), builder)
    np.testing.assert_allclose(history.series[0].power_kw, [99, 99, *FEEDER_KW[2 : len(times)]], rtol=1e-6)
