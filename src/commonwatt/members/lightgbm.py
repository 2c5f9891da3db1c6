"""The member `lightgbm`: gradient-boosted trees, refitted weekly to the history in the request."""

from collections.abc import Mapping, Sequence

import lightgbm
import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.core.cache import ArrayCache, Arrays, compute_digest
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import ForecastWeather, SiteSeries
from commonwatt.members.interface import MemberRequest
from commonwatt.model.boosting import fit_booster, predict_boosted_kw

_TRAINING_DAYS = 182
_REFIT_INTERVAL_S = 7 * DAY_S
_LATENCY_RESOLUTION_S = 6 * 3600
_EXAMPLES_PER_READING = 8
_MAX_EXAMPLES = 20_000

_booster_cache = ArrayCache("boosters", retention_days=14)


class LightGBMMember:
    history_days = _TRAINING_DAYS + 8
    is_thread_safe = True
    cache_key = lightgbm.__version__

    def predict(self, requests: Sequence[MemberRequest]) -> list[Floats | None]:
        boosters: dict[bytes, lightgbm.Booster | None] = {}
        return [_predict_request(request, boosters) for request in requests]


def _predict_request(request: MemberRequest, boosters: dict[bytes, lightgbm.Booster | None]) -> Floats | None:
    start_s, step_s, end_index = int(request.times_s[0]), request.step_s, len(request.history_kw)
    end_s = start_s + end_index * step_s
    # The last day is excluded, so that covariates that arrive late do not change the training data.
    training_end_s = (end_s - DAY_S) // _REFIT_INTERVAL_S * _REFIT_INTERVAL_S
    start, end = (
        max((time_s - start_s) // step_s, 0) for time_s in (training_end_s - _TRAINING_DAYS * DAY_S, training_end_s)
    )
    series, signals = _to_series(request, slice(start, end))
    # The age of the readings matters only through the signals, which are newer.
    latency_s = round(min(request.origin_s - end_s, DAY_S) / _LATENCY_RESOLUTION_S) * _LATENCY_RESOLUTION_S
    latency_steps = latency_s // step_s if signals else 0
    forecast_columns = [column.values for column in series.forecast_weather.values()]
    digest = compute_digest(
        lightgbm.__version__,
        (series.info, series.start_s, step_s, request.step_count, latency_steps, len(series.weather), len(signals)),
        series.power_kw,
        *series.weather.values(),
        *forecast_columns,
        *signals,
    )
    if digest not in boosters:
        stored = _booster_cache.get_or_compute(digest, lambda: _fit(series, signals, request.step_count, latency_steps))
        text = stored["text"].tobytes().decode()
        boosters[digest] = lightgbm.Booster(model_str=text) if text else None
    if (booster := boosters[digest]) is None:
        return None
    series, signals = _to_series(request, slice(0, None))
    leads = np.arange(1, request.step_count + 1)
    anchors, origins = (np.full(len(leads), index) for index in (end_index - 1, (request.origin_s - start_s) // step_s))
    return predict_boosted_kw(booster, series, anchors, leads, origins, signals)


def _fit(series: SiteSeries, signals: Sequence[Floats], step_count: int, latency_steps: int) -> Arrays:
    """Return the booster in LightGBM's text format, which is empty if there are too few readings."""
    rng, candidates = np.random.default_rng(0), np.flatnonzero(series.is_trainable)
    targets = rng.permutation(candidates.repeat(_EXAMPLES_PER_READING))[:_MAX_EXAMPLES]
    leads = (rng.random(len(targets)) ** 2 * step_count).astype(int) + 1  # The first leads differ most.
    booster = fit_booster(series, targets, leads, latency_steps, signals)
    return {"text": np.frombuffer(booster.model_to_string().encode() if booster else b"", np.uint8)}


def _to_series(request: MemberRequest, period: slice) -> tuple[SiteSeries, list[Floats]]:
    """Return `period` of the request and its signals. The booster takes covariates as if they were weather."""

    def select(*mappings: Mapping[str, Floats]) -> dict[str, Floats]:
        columns = [mapping[name][period] for mapping in mappings for name in sorted(mapping)]
        return {str(index): values for index, values in enumerate(columns)}

    power_kw = request.history_kw[period]
    known_ahead = select(request.weather_forecast, request.future_covariates)
    series = SiteSeries(
        request.site,
        int(request.times_s[period.start]),
        request.step_s,
        power_kw,
        power_kw,
        ~np.isnan(power_kw),
        select(request.weather, request.past_covariates),
        {name: ForecastWeather(values[None]) for name, values in known_ahead.items()},
    )
    return series, list(select(request.neighbor_signals).values())
