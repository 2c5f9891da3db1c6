"""The names and order of the default network's inputs. Layer sizes, group offsets and lookups derive from them.

To add a feature, declare it here, compute it under the same name, and rerun the pretraining.

Terms: the *base* is the recent mean power for a time of day and day type, and a *residual* is a reading minus its
base. The *base shape* is the base minus its daily mean. The *amplitude* is the recent range of the readings at a time
of day, or their upper envelope for PV. *Noise* is the mean absolute change of the residual per step. A weather
*anomaly* is a value minus its long-term profile.
"""

from itertools import accumulate, chain

TARGET_PROFILE_NAMES = (
    "high",
    "low",
    "median",
    "latest",
    "short_term",
    "long_term",
    "weekly",
    "smoothed",
    "widely_smoothed",
    "smoothed_short_term",
    "smoothed_day_type",
    "other_day_type",
    "utc",
    "second_latest",
    "third_latest",
)
"""The profiles of `HistoryFeatures.lookup_profiles_kw` that serve as references."""

REFERENCE_GROUPS = {
    "target_profiles": (
        *(f"profile_{name}" for name in TARGET_PROFILE_NAMES),
        "analog_days",
        "fallback_profile",
        "previous_day_residual_1h",
        "previous_day_residual_3h",
        "previous_weeks_residual",
        "base_shape",
        "amplitude_or_clear_sky",
        "clear_sky_drift",
        "daylight_drift",
        "bridge_day",
    ),
    "latest_reading": ("latest_reading", "day_type_change", "scaled_base_shape"),
    "recent_residuals": (
        "residual",
        "residual_lag_1",
        "residual_lag_2",
        "residual_mean_3h",
        "residual_mean_8h",
        "residual_mean_24h",
        "residual_mean_72h",
    ),
    "anchor_profiles": (
        "anchor_latest",
        "anchor_short_term",
        "anchor_long_term",
        "anchor_weekly",
        "anchor_smoothed",
        "anchor_utc",
        "anchor_short_term_detrended",
        "anchor_second_latest",
        "anchor_third_latest",
        "anchor_analog_days",
        "anchor_analog_days_mean_3h",
        "level_trend",
    ),
    "similarity_weighted": (
        "similar_latest",
        "similar_short_term",
        "similar_anchor_latest",
        "similar_anchor_short_term",
        "similar_base_detail",
        "similar_anchor_base_shape",
        "similar_base_shape",
    ),
    "proportional_residuals": (
        "amplitude_slope_1_step",
        "amplitude_slope_2_steps",
        "amplitude_slope_3h",
        "amplitude_slope_24h",
        "daylight_slope_1h",
        "daylight_slope_4h",
        "clear_sky_slope_1_step",
        "clear_sky_slope_3h",
        "clear_sky_slope_24h",
    ),
    "recent_weather": (
        "temperature_anomaly_2h",
        "temperature_anomaly_24h",
        "forecast_temperature_anomaly_6h",
        "temperature_anomaly_detrended",
        "wind_anomaly_2h",
        "temperature_anomaly_daily_change",
        "ghi_anomaly_1_step",
        "forecast_ghi_anomaly_1h",
        "ghi_anomaly_change",
        "ghi_anomaly_24h",
        "forecast_ghi_anomaly_24h",
    ),
    "target_weather": (
        "target_temperature_anomaly",
        "target_temperature_anomaly_lag_5h",
        "target_wind_anomaly",
        "target_ghi_anomaly",
        "target_ghi_anomaly_around_1h",
        "target_ghi_anomaly_around_3h",
        "target_humidity_anomaly",
        "target_ghi_anomaly_daylight_mean",
        "target_ghi_anomaly_trend",
        "target_humidity_anomaly_lag_9h",
    ),
}
"""The reference forecasts by group. The network also receives each group's contribution to the ridge forecast."""

REFERENCE_NAMES = tuple(chain.from_iterable(REFERENCE_GROUPS.values()))
WEATHER_REFERENCE_NAMES = (*REFERENCE_GROUPS["recent_weather"], *REFERENCE_GROUPS["target_weather"])
GROUP_END_INDICES = tuple(accumulate(map(len, REFERENCE_GROUPS.values())))

QUANTILE_REFERENCE_NAMES = ("profile_high", "profile_low", "profile_median", "profile_latest", "latest_reading")
"""The references for which each quantile has coefficients of its own."""

SEQUENCE_CHANNEL_NAMES = (
    "residual",
    "residual_change",
    "relative_power",
    "power_change",
    "anchor_latest",
    "amplitude",
    "amplitude_slope_1_step",
    "pv_envelope_fraction",
    "clear_sky",
    "is_missing",
    "clear_sky_index",
    "forecast_clear_sky_index",
    "temperature_anomaly",
    "ghi_anomaly",
    "humidity_anomaly",
    "wind_anomaly",
)
"""The recurrent layer's inputs at each step."""

STATE_NAMES = (
    "is_pv",
    "log_step_length",
    "log_history_days",
    "has_no_history",
    "log_weekly_std",
    "weekly_mean",
    "log_noise_14d",
    "log_noise_2h",
    "log_noise_24h",
    "log_absolute_residual_24h",
    "log_absolute_residual_14d",
    "amplitude_slope_2_steps",
    "amplitude_slope_3h",
    "amplitude_slope_24h",
    "base_shape_slope",
    "daylight_slope_1h",
    "daylight_slope_4h",
    "log_daylight_noise",
    "yield_anomaly_2h",
    "yield_anomaly_8h",
    "latest_similarity_24h",
    "short_term_similarity_24h",
    "base_similarity_24h",
    "latest_similarity_5d",
    "short_term_similarity_5d",
    "base_similarity_5d",
    "envelope_slope_1d",
    "envelope_slope_4d",
    "envelope_slope_14d",
    "envelope_slope_56d",
    "log_noise_8h",
    "autoregression_1_step",
    "short_term_slope",
    "autoregression_24h",
    "weekly_slope",
    "smoothed_slope",
    "analog_skill_1d",
    "analog_skill_7d",
    "ghi_correlation",
    "earlier_ghi_correlation",
    "later_ghi_correlation",
    "time_of_day_sin",
    "time_of_day_cos",
    "is_rest_day",
    "temperature_24h",
    "has_temperature",
    "has_measured_ghi",
)
"""The site's type and recent statistics at each anchor."""

TARGET_CONTEXT_NAMES = (
    "log_lead",
    "inverse_lead",
    "lead_decay",
    "lead_daily_cos",
    "time_of_day_sin",
    "time_of_day_cos",
    "half_day_sin",
    "half_day_cos",
    "is_rest_day",
    "is_holiday",
    "is_bridge_day",
    "day_type_differs",
    "is_monday",
    "is_friday",
    "is_sunday",
    "clear_sky",
    "daylight",
    "log_profile_std",
    "log_amplitude",
    "forecast_clear_sky_index",
    "has_ghi_forecast",
    "forecast_ghi_anomaly",
    "forecast_humidity",
)
RIDGE_ERROR_NAMES = ("ridge_rmse", "base_rmse", "short_term_ridge_rmse")
CONTEXT_NAMES = (*TARGET_CONTEXT_NAMES, *(f"log_{name}" for name in RIDGE_ERROR_NAMES))
"""The head's inputs for each pair of an anchor and a lead, besides the references."""

SPREAD_NAMES = ("profile_std", "half_amplitude", "noise_2h", "noise_24h", "pv_base")
"""Measures of dispersion, from which the quantiles' offsets are built."""
