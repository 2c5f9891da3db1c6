"""The encoder's inputs at each step. Constant offsets and factors bring each input near unit magnitude."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from commonwatt.core.array_operations import replace_nan_with_zero
from commonwatt.core.arrays import Floats
from commonwatt.features.table import order_features
from commonwatt.model.references.feature_names import SEQUENCE_CHANNEL_NAMES, STATE_NAMES
from commonwatt.model.references.history import HistoryFeatures


def build_sequence_features(history: HistoryFeatures) -> Floats:
    """Return the recurrent layer's inputs as [site, channel, step]."""
    rolling, profiles_kw = history.rolling, history.day_ahead_profiles_kw
    scale_kw, std_kw, latest_kw = history.scale_kw, history.weekly_std_kw, history.latest_kw
    zero_filled_residual_kw = replace_nan_with_zero(history.filled_kw - history.base_kw)
    if history.is_pv:
        relative_power: Floats = latest_kw / scale_kw
    else:
        relative_power = (latest_kw - history.weekly_mean_kw) / (scale_kw + std_kw)
    channels = {
        "residual": history.anchor_references["residual"],
        "residual_change": 2 * rolling.compute_difference(zero_filled_residual_kw) / scale_kw,
        "relative_power": relative_power,
        "power_change": 2 * rolling.compute_difference(latest_kw) / (scale_kw + std_kw),
        "anchor_latest": history.anchor_references["anchor_latest"],
        "amplitude": profiles_kw["amplitude"] / scale_kw / 2,
        "amplitude_slope_1_step": history.amplitude_slopes["amplitude_slope_1_step"] * 2,
        "pv_envelope_fraction": latest_kw / (np.abs(profiles_kw["high"]) + 0.1 * scale_kw) * history.is_pv,
        "clear_sky": history.clear_sky_kwm2 * 2,
        "is_missing": np.isnan(history.filled_kw),
    }
    return _stack_features(SEQUENCE_CHANNEL_NAMES, channels | history.weather.sequence_channels, scale_kw.shape)


def build_state_features(history: HistoryFeatures, steps: slice = slice(None)) -> Floats:
    """Return the site's type and recent statistics as [site, feature, step], at these `steps` of `history`."""
    grid, scale_kw, std_kw = history.grid, history.scale_kw, history.weekly_std_kw
    residual_kw = history.filled_kw - history.base_kw
    time_of_day_rad = 2 * np.pi * grid.slot[history.indices] / grid.steps_per_day
    features: dict[str, ArrayLike] = {
        "is_pv": history.is_pv,
        "log_step_length": np.log(grid.step_s / 1800),
        "log_history_days": np.log(history.history_steps / grid.steps_per_day + 0.1) - 2,
        "has_no_history": history.history_steps == 0,
        "log_weekly_std": np.log(std_kw / scale_kw + 0.1),
        "weekly_mean": history.weekly_mean_kw / (scale_kw + std_kw) / 2,
        "time_of_day_sin": np.sin(time_of_day_rad),
        "time_of_day_cos": np.cos(time_of_day_rad),
        "is_rest_day": grid.is_rest_day[grid.date_index[history.indices]],
        **_compute_noise_features(history, residual_kw),
        **_compute_slope_features(history, residual_kw),
        **_compute_analog_skill(history),
        **history.weather.compute_yield_anomalies(history.filled_kw, history.is_daylight_reading),
        **history.weather.compute_irradiance_correlations(replace_nan_with_zero(residual_kw) / scale_kw),
        **history.weather.state_features,
    }
    selected = {
        name: np.asarray(values)[..., steps] if np.ndim(values) else values for name, values in features.items()
    }
    return _stack_features(STATE_NAMES, selected, scale_kw[:, steps].shape)


def _stack_features(names: Sequence[str], features: Mapping[str, ArrayLike], shape: tuple[int, ...]) -> Floats:
    """Broadcast each feature to `shape` [site, step], and stack them. Outliers are compressed by arcsinh."""
    stacked = np.empty((shape[0], len(names), shape[1]), np.float32)
    for index, values in enumerate(order_features(names, features)):
        stacked[:, index] = values
    return np.arcsinh(stacked, out=stacked)


def _compute_noise_features(history: HistoryFeatures, residual_kw: Floats) -> dict[str, Floats]:
    rolling, profiles_kw = history.rolling, history.day_ahead_profiles_kw
    steps_per_day, count_steps, scale_kw = history.grid.steps_per_day, history.grid.count_steps, history.scale_kw
    change_kw = np.abs(rolling.compute_difference(replace_nan_with_zero(residual_kw)))
    observed_change_kw = np.where(np.isnan(history.filled_kw), np.nan, change_kw)
    magnitudes = {
        "noise_2h": history.noise["noise_2h"],
        "noise_8h": rolling.compute_mean(observed_change_kw, count_steps(8)) / scale_kw,
        "noise_24h": history.noise["noise_24h"],
        "noise_14d": rolling.compute_mean(observed_change_kw, 14 * steps_per_day) / scale_kw,
        "absolute_residual_24h": rolling.compute_mean(np.abs(residual_kw), steps_per_day) / scale_kw,
        "absolute_residual_14d": rolling.compute_mean(np.abs(residual_kw), 14 * steps_per_day) / scale_kw,
    }
    daylight_noise = rolling.compute_masked_slope(
        history.is_daylight_reading,
        change_kw / scale_kw,
        np.abs(profiles_kw["amplitude"]) / scale_kw,
        count_steps(3),
        penalty=0.1,
        hold_steps=3 * steps_per_day,
    )
    features = {f"log_{name}": np.log(values + 0.02) + 1 for name, values in magnitudes.items()}
    return features | {"log_daylight_noise": np.log(daylight_noise + 0.01) + 2.5}


def _compute_slope_features(history: HistoryFeatures, residual_kw: Floats) -> dict[str, Floats]:
    """Compute rolling regression slopes, which measure how well each regressor has explained recent readings."""
    rolling, profiles_kw = history.rolling, history.day_ahead_profiles_kw
    steps_per_day, base_kw, scale_squared = history.grid.steps_per_day, history.base_kw, history.scale_kw**2
    zero_filled_kw = replace_nan_with_zero(residual_kw)

    def fit_residual(regressor_kw: Floats, window_days: int, penalty_days: float) -> Floats:
        penalty = penalty_days * steps_per_day * scale_squared
        return 2 * rolling.compute_slope(residual_kw, regressor_kw, window_days * steps_per_day, penalty)

    features = {
        "base_shape_slope": 2 * history.base_shape_slope,
        "autoregression_1_step": fit_residual(rolling.shift_values(zero_filled_kw, 1), 2, 0.05) - 1,
        "autoregression_24h": fit_residual(rolling.shift_values(zero_filled_kw, steps_per_day), 14, 1),
        "short_term_slope": fit_residual(profiles_kw["short_term"] - base_kw, 4, 0.05),
        "weekly_slope": fit_residual(profiles_kw["weekly"] - base_kw, 14, 0.1),
        "smoothed_slope": fit_residual(profiles_kw["smoothed"] - base_kw, 14, 0.02),
    }
    for name in ("amplitude_slope_2_steps", "amplitude_slope_3h", "amplitude_slope_24h"):
        features[name] = 2 * history.amplitude_slopes[name]
    for name in ("daylight_slope_1h", "daylight_slope_4h"):
        features[name] = 3 * history.amplitude_slopes[name]
    for name, similarity in history.compute_profile_similarity(profiles_kw, 5 * steps_per_day).items():
        features[f"{name}_similarity_24h"] = 3 * history.similarity[name]
        features[f"{name}_similarity_5d"] = 3 * similarity
    for days in (1, 4, 14, 56):
        slope = rolling.compute_slope(history.filled_kw, profiles_kw["high"], days * steps_per_day, 0.1 * scale_squared)
        features[f"envelope_slope_{days}d"] = 2 * slope - 1.5
    return features


def _compute_analog_skill(history: HistoryFeatures) -> dict[str, Floats]:
    """Correlate the residual's changes with the analog-day model's one-step-ahead predictions of them."""
    rolling, profiles_kw = history.rolling, history.day_ahead_profiles_kw
    predicted = (history.one_step_analog_kw - rolling.shift_values(history.anchor_analog_kw, 1)) / history.scale_kw
    actual = (
        rolling.compute_difference(replace_nan_with_zero(history.filled_kw - profiles_kw["long_term"]))
        / history.scale_kw
    )
    return {
        f"analog_skill_{days}d": 4 * rolling.compute_correlation(actual, predicted, days * history.grid.steps_per_day)
        for days in (1, 7)
    }
