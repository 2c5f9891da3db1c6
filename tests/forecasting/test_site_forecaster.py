from dataclasses import replace

import numpy as np
import pytest
from factories import ROOFTOP_INFO, generate_feeder_kw, generate_rooftop_kw, make_series

from commonwatt.core.metrics import compute_coverage, compute_rmse
from commonwatt.errors import RunError
from commonwatt.forecasting.networks import MAX_HISTORY_DAYS
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.model.registry import initialize_weights
from commonwatt.settings import TrainingSettings
from commonwatt.site.personalization import personalize_model
from commonwatt.site.site_model import SiteModel
from commonwatt.site.trainer import LocalTrainer

SETTINGS = TrainingSettings.from_values(horizon="24h")
INITIAL_WEIGHTS = initialize_weights(SETTINGS)


def make_forecaster(series):
    return SiteForecaster(
        SiteModel(series.info, series.step_s, series.start_s, {"shared": INITIAL_WEIGHTS}), series, SETTINGS
    )


def test_forecasts_from_three_days_of_readings():
    series = make_series(generate_feeder_kw(3))
    forecast_kw = make_forecaster(series).predict(np.array([72]))[0, :, 0]
    assert compute_rmse(forecast_kw, generate_feeder_kw(1, 0)) < 6  # The daily cycle's standard deviation is 21 kW.


def test_error_approaches_noise_and_interval_covers_80_percent():
    series, origins = make_series(generate_feeder_kw(28)), np.arange(14 * 24, 27 * 24)
    forecast_kw = make_forecaster(series).predict(origins)
    actual_kw = series.power_kw[origins[:, None] + np.arange(24)]
    assert np.std(forecast_kw[..., 0] - actual_kw) < 1.15 * 3
    assert compute_coverage(forecast_kw[..., 1], forecast_kw[..., 3], actual_kw) == pytest.approx(0.8, abs=0.05)


def test_subsampled_calibration_is_independent_of_requested_origins():
    noise_kw = np.random.default_rng(0).uniform(-6, 6, 80 * 288)
    series = make_series(100 + 30 * np.sin(np.arange(len(noise_kw)) * np.pi / 144) + noise_kw, step_s=300)
    model = SiteModel(series.info, 300, series.start_s, {"shared": INITIAL_WEIGHTS})
    origins, settings = np.arange(66 * 288, 79 * 288, 7), TrainingSettings.from_values(horizon="10min")
    forecast_kw = SiteForecaster(model, series, settings).predict(origins, levels=(0.25, 0.75))
    actual_kw = series.power_kw[origins[:, None] + np.arange(2)]
    # On uniform noise the Student's t prior alone has coverage 0.39, and it retains over a third of the weight.
    assert 0.42 < compute_coverage(forecast_kw[..., 1], forecast_kw[..., 2], actual_kw) < 0.55
    single_origin_kw = SiteForecaster(model, series, settings).predict(origins[-1:], levels=(0.25, 0.75))
    np.testing.assert_allclose(single_origin_kw, forecast_kw[-1:], atol=1e-3)


def test_interval_covers_seasonal_drift_of_stale_readings():
    days = np.arange(450 * 24) / 24
    series = make_series(
        generate_feeder_kw(450) + 3 * np.sin(2 * np.pi * days / 365) + 2 * np.sin(2 * np.pi * days / 50)
    )
    origins = np.arange(130 * 24, 449 * 24, 49)
    forecast_kw = make_forecaster(series).predict(origins, 90 * 24)
    actual_kw = series.power_kw[origins[:, None] + np.arange(24)]
    assert 0.75 < compute_coverage(forecast_kw[..., 1], forecast_kw[..., 3], actual_kw) < 0.95


@pytest.mark.parametrize("level_kw", [0.0, 5.0, -3e6])
def test_constant_series_gives_constant_forecast(level_kw):
    forecast_kw = make_forecaster(make_series(np.full(20 * 24, level_kw))).predict(np.array([20 * 24]))
    np.testing.assert_allclose(forecast_kw, level_kw, rtol=0.02, atol=0.001)


@pytest.mark.parametrize("has_coordinates", [True, False])
def test_pv_is_zero_at_night_and_within_ac_limit(has_coordinates):
    info = replace(ROOFTOP_INFO, ac_limit_kw=4.0, **({} if has_coordinates else {"latitude": None, "longitude": None}))
    series = make_series(generate_rooftop_kw(20).clip(0, 4), info)
    forecast_kw = make_forecaster(series).predict(np.array([20 * 24]), levels=(0.01, 0.99))[0]
    assert forecast_kw.min() == 0 and forecast_kw.max() == 4
    assert not forecast_kw[:4].any() and not forecast_kw[19:].any() and forecast_kw[8:14, 0].all()


def test_negative_load_requires_backfeed_history_or_limit():
    power_kw = np.random.default_rng(0).exponential(1, 20 * 24) ** 3
    power_kw[15 * 24] = -0.1
    origins = np.array([15 * 24, 15 * 24 + 1])
    before_kw, after_kw = make_forecaster(series := make_series(power_kw)).predict(origins, levels=(0.001,))
    assert before_kw.min() == 0 > after_kw.min()
    series_with_limit = replace(series, info=replace(series.info, backfeed_limit_kw=5.0))
    assert make_forecaster(series_with_limit).predict(origins[:1], levels=(0.001,)).min() < 0


def test_readings_beyond_max_history_have_no_effect():
    days = MAX_HISTORY_DAYS + 60
    site = make_forecaster(
        make_series(generate_feeder_kw(days) + np.random.default_rng(1).normal(size=days * 24).cumsum())
    )
    cropped_kw = site.predict(np.array([days * 24]))[0]
    uncropped_kw = site.predict(np.array([24, days * 24]))[1]
    np.testing.assert_allclose(cropped_kw, uncropped_kw, atol=1e-3)


def test_drops_failed_shared_model_and_round_trips_the_rest(tmp_path):
    corrupted_weights = {name: values * 3 for name, values in INITIAL_WEIGHTS.items()}
    model = personalize_model(LocalTrainer([make_series(generate_feeder_kw(20))], SETTINGS), corrupted_weights)
    assert set(model.members) == {"start", "local"} and "failed this site's validation" in model.note
    model.save(tmp_path)
    loaded = SiteModel.load(tmp_path)
    np.testing.assert_equal(vars(loaded), vars(model))
    (tmp_path / "members.safetensors").write_bytes(b"")
    with pytest.raises(RunError, match="damaged"):
        SiteModel.load(tmp_path)
