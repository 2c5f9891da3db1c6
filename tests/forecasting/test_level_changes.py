"""Level changes: their detection, and the forecasts from a restated history."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from factories import ROOFTOP_INFO, START_S, generate_feeder_kw, generate_rooftop_kw, make_series
from pretrained_forecasters import forecast_table, make_clean_series, make_forecaster

from commonwatt.features.solar import compute_clear_sky
from commonwatt.forecasting.events import detection_cache
from commonwatt.forecasting.events.detection import detect_level_changes

MIDNIGHT = 18 * 24 - 1  # The start of 19 March in Berlin.
FEEDER_KW, USUAL_KW = generate_feeder_kw(26), generate_feeder_kw(26, 0)
ROOFTOP_KW = generate_rooftop_kw(26)
GHI_WM2 = np.float32(100 * ROOFTOP_KW)


def change_level(power_kw, start_index, factor=1, change_kw=0, end_index=None):
    changed_kw = power_kw.copy()
    changed_kw[start_index:end_index] = changed_kw[start_index:end_index] * factor + change_kw
    return changed_kw


@pytest.mark.parametrize(("hour", "factor", "change_kw"), [(0, 2, 0), (14, 0.5, 0), (9, 1, 60), (0, 1, -40)])
def test_finds_time_and_size_of_a_load_change(hour, factor, change_kw):
    histories = detect_level_changes(make_series(change_level(FEEDER_KW, MIDNIGHT + hour, factor, change_kw)))
    assert histories[0].end_index == MIDNIGHT + (48 if hour else 24)
    (change,) = histories[-1].changes
    assert change.start_s == START_S + 3600 * (MIDNIGHT + hour) and change.end_s is None
    assert (change.factor, change.change_kw) == pytest.approx((factor, change_kw), rel=0.03)


def test_detection_uses_no_later_reading():
    power_kw = change_level(change_level(FEEDER_KW, MIDNIGHT - 90, 2), MIDNIGHT + 5, 2, end_index=MIDNIGHT + 80)
    histories = detect_level_changes(make_series(power_kw))
    assert [change.end_s for change in histories[-1].changes] == [None, START_S + 3600 * (MIDNIGHT + 80)]
    assert histories[-1].end_index == MIDNIGHT + 90  # Three whole blocks of three hours later.
    for end_index in range(MIDNIGHT - 90, len(power_kw), 12):
        known = detect_level_changes(make_series(power_kw[:end_index]))
        known, expected = (
            [entry for entry in entries if entry.end_index <= end_index] for entries in (known, histories)
        )
        assert known == expected


def test_cached_detection_finds_a_return_within_the_day_and_skips_other_readings(monkeypatch):
    power_kw, return_index = change_level(FEEDER_KW, MIDNIGHT + 5, 2, end_index=MIDNIGHT + 80), MIDNIGHT + 90
    histories, detected_lengths = detect_level_changes(make_series(power_kw)), []
    assert histories[-1].end_index == return_index

    def record_and_detect(series):
        detected_lengths.append(len(series.power_kw))
        return detect_level_changes(series)

    monkeypatch.setattr(detection_cache, "detect_level_changes", record_and_detect)
    monkeypatch.setattr(detection_cache, "fit_cache", DictionaryCache())
    for end_index in (*range(MIDNIGHT, MIDNIGHT + 30), *range(return_index - 3, return_index + 3)):
        known, valid_until = detection_cache.get_level_histories(make_series(power_kw[:end_index]), end_index)
        assert known == [entry for entry in histories if entry.end_index < valid_until] and valid_until > end_index
    assert [length for length in detected_lengths if length < MIDNIGHT + 30] == [MIDNIGHT, MIDNIGHT + 24]


class DictionaryCache(dict):
    def get_or_compute(self, digest, compute):
        return self[digest] if digest in self else self.setdefault(digest, compute())


def test_peaks_outages_heat_and_weekends_are_no_changes():
    hours = np.arange(len(FEEDER_KW))
    is_event = (hours >= MIDNIGHT) & (hours < MIDNIGHT + 72)
    is_weekend = (hours + 1) // 24 % 7 < 2
    for power_kw, weather in (
        (change_level(FEEDER_KW, MIDNIGHT + 8, 3, end_index=MIDNIGHT + 18), {}),
        (np.where(is_event, 20, FEEDER_KW), {}),
        (FEEDER_KW * (1 + 0.5 * is_event), {"temperature_c": np.float32(20 + 10 * is_event)}),
        (FEEDER_KW * np.where(is_weekend | is_event, 0.4, 1), {}),
    ):
        assert not detect_level_changes(make_series(power_kw, weather=weather))


@pytest.mark.parametrize("factor", [2, 0.5])
def test_tells_a_pv_change_from_a_cloudy_spell(factor):
    power_kw = change_level(ROOFTOP_KW, MIDNIGHT, factor)
    (change,) = detect_level_changes(make_series(power_kw, ROOFTOP_INFO, weather={"ghi_wm2": GHI_WM2}))[-1].changes
    assert change.factor == pytest.approx(factor, rel=0.02) and "on 2025-03-19" in change.describe()
    weather = {"ghi_wm2": change_level(GHI_WM2, MIDNIGHT, factor)}
    assert not detect_level_changes(make_series(power_kw, ROOFTOP_INFO, weather=weather))


def test_pv_without_irradiance_tells_a_loss_from_clouds_by_their_shape():
    clear_kw = 9 * compute_clear_sky(ROOFTOP_INFO, START_S + 3600 * np.arange(26 * 24), 3600).plane_kwm2
    (change,) = detect_level_changes(make_series(change_level(clear_kw, MIDNIGHT, 0.5), ROOFTOP_INFO))[-1].changes
    assert change.factor == pytest.approx(0.5, rel=0.1)
    clouds = np.random.default_rng(0).uniform(0.1, 0.9, len(clear_kw) - MIDNIGHT)
    assert not detect_level_changes(make_series(change_level(clear_kw, MIDNIGHT, clouds), ROOFTOP_INFO))


def test_forecast_follows_a_change_and_reports_it(caplog):
    origin = MIDNIGHT + 24
    power_kw = change_level(FEEDER_KW, MIDNIGHT, 0.5)
    table = forecast_table(power_kw[:origin])
    np.testing.assert_allclose(table["forecast_kw"], 0.5 * USUAL_KW[origin : origin + 24], atol=3)
    assert set(table["status"]) == {"level_change"}
    assert "'feeder' (to 0.51 times its earlier level on 2025-03-19)" in caplog.text

    site, columns = make_forecaster(power_kw), ["forecast_kw", "q10_kw", "q50_kw", "q90_kw"]
    np.testing.assert_allclose(site.predict(np.array([origin]))[0], table[columns].to_numpy(), atol=1e-2)
    predict_kw, inputs = site.build_forecast_function(origin)
    np.testing.assert_allclose(jax.jit(predict_kw)(inputs), table[columns].to_numpy(), atol=1e-2)
    # The old level may return.
    assert (site.predict(np.array([origin]), levels=[0.995])[0, :, 1] > 0.95 * USUAL_KW[origin : origin + 24]).all()


def test_restatement_is_undone_when_the_level_returns(caplog):
    origin = MIDNIGHT + 5 * 24
    table = forecast_table(change_level(FEEDER_KW, MIDNIGHT, change_kw=70, end_index=origin - 24)[:origin])
    np.testing.assert_allclose(table["forecast_kw"], USUAL_KW[origin : origin + 24], atol=5)
    assert set(table["status"]) == {"ok"} and "on 2025-03-19, and back on 2025-03-23" in caplog.text


def test_extended_pv_plant_is_neither_masked_nor_clipped():
    info, power_kw = replace(ROOFTOP_INFO, ac_limit_kw=9), change_level(ROOFTOP_KW, MIDNIGHT, 4)
    assert make_clean_series(power_kw, info).masked == {"out of range": 4}
    table = forecast_table(power_kw, ROOFTOP_KW, info, weather={"ghi_wm2": GHI_WM2})
    assert table["forecast_kw"].max() == pytest.approx(4 * ROOFTOP_KW.reshape(-1, 24).max(1).mean(), rel=0.25)


def test_pv_outage_is_no_history_once_it_is_over():
    origins, is_off = np.array([MIDNIGHT + 48, MIDNIGHT + 120]), (np.arange(len(ROOFTOP_KW)) - MIDNIGHT) // 96 == 0
    off_kw, missing_kw = (
        make_forecaster(np.where(is_off, value, ROOFTOP_KW), ROOFTOP_KW, ROOFTOP_INFO).predict(origins)[..., 0]
        for value in (0, np.nan)
    )
    assert off_kw[0].max() < 0.7 * missing_kw[0].max()
    np.testing.assert_allclose(off_kw[1], missing_kw[1], atol=0.15)
