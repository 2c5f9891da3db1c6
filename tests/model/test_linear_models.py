"""The models that need no network: analog days, the rolling ridge regression and persistence."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from factories import FEEDER_INFO, generate_feeder_kw, make_series
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import linear_model

from commonwatt.features.calendar_grid import CalendarGrid
from commonwatt.features.gridded_sites import GriddedSites
from commonwatt.features.solar import compute_clear_sky
from commonwatt.model.persistence import forecast_persistence
from commonwatt.model.references import analog_days
from commonwatt.model.references.history import HistoryFeatures
from commonwatt.model.references.reference_forecasts import ReferenceForecasts
from commonwatt.model.references.ridge import RollingRidge
from commonwatt.model.refitting import compute_decayed_sum


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 150), st.integers(1, 70))
def test_decayed_sum_covers_only_preceding_days(day_count, window_days):
    daily = np.random.default_rng(day_count).random((day_count, 2))
    kernel = np.append(0, 0.5 ** (np.arange(window_days) / 3))
    sums, first_day = compute_decayed_sum(daily, window_days, 3), day_count // 3
    np.testing.assert_allclose(sums[:, 1], np.convolve(daily[:, 1], kernel)[:day_count])
    np.testing.assert_allclose(compute_decayed_sum(daily, window_days, 3, first_day), sums[first_day:])


@pytest.mark.parametrize(("steps_per_day", "fits_per_day"), [(24, 12), (96, 12), (32, 4)])
def test_analog_days_match_weighted_ridge_regression(steps_per_day, fits_per_day):
    residual_kw = np.random.default_rng(steps_per_day).normal(size=30 * steps_per_day)
    innovations = residual_kw - 0.8 * np.append(0, residual_kw[:-1])
    steps_per_fit = steps_per_day // fits_per_day
    lag_steps = np.arange(1, analog_days.LOOKBACK_DAYS + 1) * steps_per_day
    anchor = 27 * steps_per_day + 3 * steps_per_fit  # The fit ends one step before it.
    fit_indices = anchor - 1 - np.arange(2 * steps_per_day)
    sample_weights = 0.5 ** (np.arange(2 * steps_per_day) // steps_per_fit * 3 / fits_per_day)
    regressors = innovations[fit_indices[:, None] - lag_steps] * analog_days._PRIOR_STD
    response = innovations[fit_indices]
    penalty = analog_days._RIDGE_PENALTY * sample_weights @ ((regressors**2).sum(1) + 0.3 * response**2)
    regression = linear_model.Ridge(penalty, fit_intercept=False).fit(regressors, response, sample_weights)

    targets = anchor + np.array([1, steps_per_day, steps_per_day + 1])
    sources = targets[:, None] - lag_steps
    expected_kw = (residual_kw[sources] * (sources <= anchor)) @ (regression.coef_ * analog_days._PRIOR_STD)
    actual_kw = analog_days.AnalogDayModel(residual_kw[None], steps_per_day).predict(targets, np.array([anchor]))[0]
    np.testing.assert_allclose(actual_kw, expected_kw, atol=1e-5)


def test_analog_days_identify_repeated_day():
    daily_kw = np.random.default_rng(0).normal(size=(30, 48))
    daily_kw[-2] = daily_kw[-5]
    evening_indices = 28 * 48 + np.arange(36, 48)
    (forecast_kw,) = analog_days.AnalogDayModel(daily_kw.reshape(1, -1), 48).predict(
        evening_indices, evening_indices[:1] - 1
    )
    assert np.corrcoef(forecast_kw, daily_kw[-2, 36:])[0, 1] > 0.8


def test_ridge_reaches_noise_floor_of_ar1_process():
    innovations = np.random.default_rng(0).normal(size=100 * 24)
    ar1_kw = 10 * pd.Series(innovations).ewm(alpha=0.1, adjust=False).mean().to_numpy()  # x = 0.9 x + innovation
    series = make_series(generate_feeder_kw(100, 0) + ar1_kw, replace(FEEDER_INFO, timezone="UTC"))
    grid = CalendarGrid(series, 100 * 24, 48)
    history = HistoryFeatures(GriddedSites([series], grid, compute_clear_sky(series.info, grid.time_s, 3600)))
    anchors = grid.offset + np.arange(70 * 24, 100 * 24 - 1)
    leads = np.ones((1, len(anchors)), int)
    forecasts = ReferenceForecasts(history, anchors, leads)
    contributions, _ = RollingRidge(history).predict(forecasts.references, anchors, leads)
    forecast_kw = forecasts.base_kw + contributions.sum(0) * forecasts.scale_kw
    assert np.std(forecast_kw - history.sites.power_kw[0, anchors + 1]) == pytest.approx(1, abs=0.07)


def test_weekly_refits_leave_the_horizon_unchanged_and_stay_close_beyond_it():
    series = make_series(generate_feeder_kw(150))
    grid = CalendarGrid(series, 150 * 24, 48)
    history = HistoryFeatures(GriddedSites([series], grid, compute_clear_sky(series.info, grid.time_s, 3600)))
    anchors = grid.offset + np.arange(100 * 24, 149 * 24)
    leads = np.repeat([[1], [10]], len(anchors), axis=1)
    references = ReferenceForecasts(history, anchors, leads).references
    daily, weekly = RollingRidge(history), RollingRidge(history)
    weekly.limit_daily_fits(1)
    expected, actual = (ridge.predict(references, anchors, leads)[0].sum(0)[0] for ridge in (daily, weekly))
    np.testing.assert_array_equal(actual[0], expected[0])
    assert 0 < np.std(actual[1] - expected[1]) < 0.3 * np.std(expected[1])


def test_persistence_repeats_last_reading_then_previous_day():
    forecast_kw = forecast_persistence(make_series(np.arange(100.0)), np.array([50]), np.array([[1, 2, 3, 24, 25]]))
    assert forecast_kw.tolist() == [[50, 50, 29, 50, 27]]
