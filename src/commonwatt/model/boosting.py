"""LightGBM on a site's lagged readings, the calendar, the sun and the weather: a baseline, and an external member.

`anchors`, `leads` and `origins` have the shape [example]. `signals` are on the site's grid, and known up to the origin.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from commonwatt.core.arrays import Floats, Ints, take_or_nan
from commonwatt.core.local_time import DAY_S, to_local_time_s
from commonwatt.core.series import SiteSeries
from commonwatt.features.solar import compute_clear_sky

if TYPE_CHECKING:
    from lightgbm import Booster

_MIN_EXAMPLES = 200
_ANOMALY_DECAY_S = 4 * 3600
_MAX_BOOSTING_ROUNDS = 400
_EARLY_STOPPING_ROUNDS = 20
_LIGHTGBM_PARAMETERS = {
    "learning_rate": 0.07,
    "min_data_in_leaf": 40,
    "feature_fraction": 0.7,
    "num_threads": 1,
    "verbose": -1,
}


def fit_booster(
    series: SiteSeries, targets: Ints, leads: Ints, latency_steps: int, signals: Sequence[Floats] = ()
) -> "Booster | None":
    """Train on the examples whose anchor has a reading. Return None if they are too few."""
    import lightgbm

    has_anchor = ~np.isnan(take_or_nan(series.power_kw, targets - leads))
    targets, leads = targets[has_anchor], leads[has_anchor]
    is_validation = targets * series.step_s // DAY_S % 5 == 4  # Every fifth day is held out for early stopping.
    if len(targets) < _MIN_EXAMPLES or is_validation.all() or not is_validation.any():
        return None
    anchors = targets - leads
    features, base_kw = _build_features(series, anchors, leads, anchors + 1 + latency_steps, signals)
    residual_kw = series.power_kw[targets] - base_kw
    return lightgbm.train(
        _LIGHTGBM_PARAMETERS,
        lightgbm.Dataset(features[~is_validation], residual_kw[~is_validation]),
        _MAX_BOOSTING_ROUNDS,
        [lightgbm.Dataset(features[is_validation], residual_kw[is_validation])],
        callbacks=[lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)],
    )


def predict_boosted_kw(
    booster: "Booster", series: SiteSeries, anchors: Ints, leads: Ints, origins: Ints, signals: Sequence[Floats] = ()
) -> Floats:
    features, base_kw = _build_features(series, anchors, leads, origins, signals)
    forecast_kw = base_kw + np.asarray(booster.predict(features, num_threads=1))
    return forecast_kw.clip(0, series.info.ac_limit_kw) if series.info.kind == "pv" else forecast_kw


def _build_features(
    series: SiteSeries, anchors: Ints, leads: Ints, origins: Ints, signals: Sequence[Floats]
) -> tuple[Floats, Floats]:
    """Return the features, shape [example, feature], and the base forecast that the trees correct, shape [example].

    `anchors`, `leads` and `origins` have shape [example]. The base forecast is the mean of the latest seven days at the
    target's time of day, plus the anomaly at the anchor, which decays with the lead.
    """
    steps_per_day = DAY_S // series.step_s
    steps_per_week = 7 * steps_per_day
    targets = anchors + leads
    daily_lags = np.arange(7)[:, None] * steps_per_day
    latest_same_time = targets + (-leads // steps_per_day) * steps_per_day  # At or before the anchor.
    target_history_kw = take_or_nan(series.power_kw, latest_same_time - daily_lags)  # [day, example]
    anchor_history_kw = take_or_nan(series.power_kw, anchors - steps_per_day - daily_lags)  # [day, example]
    recent_kw = take_or_nan(series.power_kw, anchors - np.arange(6)[:, None])  # [lag, example]
    last_week_kw = take_or_nan(series.power_kw, targets + (-leads // steps_per_week) * steps_per_week)

    target_profile_kw, anchor_profile_kw = (
        np.ma.masked_invalid(history_kw).mean(0).filled(np.nan) for history_kw in (target_history_kw, anchor_history_kw)
    )
    anomaly_kw = recent_kw[0] - anchor_profile_kw
    base_kw = target_profile_kw + np.nan_to_num(anomaly_kw) * np.exp(-leads * series.step_s / _ANOMALY_DECAY_S)
    base_kw = np.where(np.isnan(base_kw), recent_kw[0], base_kw)

    first_index = anchors.min()
    time_s = series.get_times_s(np.arange(first_index, targets.max() + 1))
    local_time_s = to_local_time_s(time_s, series.info.timezone)[targets - first_index]
    clear_sky_kwm2 = compute_clear_sky(series.info, time_s, series.step_s).plane_kwm2
    columns = [
        leads,
        local_time_s % DAY_S,
        local_time_s // DAY_S % 7,
        *clear_sky_kwm2[np.stack([targets, anchors]) - first_index],
    ]
    columns += [base_kw, anomaly_kw, *(recent_kw[1:] - recent_kw[0])]
    columns += [
        reference_kw - base_kw
        for reference_kw in (recent_kw[0], target_profile_kw, last_week_kw, *target_history_kw[:2])
    ]
    columns += [take_or_nan(values, anchors) for values in series.weather.values()]
    for weather_forecast in series.forecast_weather.values():
        at_target, at_anchor = (
            weather_forecast.get_latest_available(indices, series.get_times_s(origins))
            for indices in (targets, anchors)
        )
        columns += [at_target, at_target - at_anchor]
    for signal in signals:
        latest_indices = np.minimum(origins - 1, targets)
        latest = take_or_nan(signal, latest_indices)
        columns += [latest, latest - take_or_nan(signal, latest_indices - steps_per_day)]
    return np.column_stack(columns).astype(np.float32), base_kw
