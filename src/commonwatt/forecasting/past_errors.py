"""The daily fit of the copula: the scores of a site's or group's recent forecast errors."""

from functools import partial

import numpy as np
from scipy.special import ndtr

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.lazy import lazy_property
from commonwatt.forecasting.copula import PastErrors, compute_origin_slot, is_similar_origin, sample_error_paths
from commonwatt.forecasting.groups import AnyForecaster, GroupForecaster
from commonwatt.forecasting.lookback import compute_midnights_s, get_actual_kw, load_past_errors, select_past_origins
from commonwatt.forecasting.site_forecaster import SiteForecaster, iter_origin_chunks

_NORMAL_SCORES = np.linspace(-3.25, 3.25, 27)
GRID_LEVELS: list[float] = ndtr(_NORMAL_SCORES).tolist()
"""The quantile levels that approximate a forecast's distribution, from 0.06% to 99.94%."""


class PathSampler:
    """Samples error paths for a batch of new forecasts. The past forecasts are made on first use."""

    def __init__(self, forecaster: AnyForecaster, origins: Ints, latency_steps: int | None) -> None:
        self._forecaster, self._origins = forecaster, origins
        self._midnights_s = compute_midnights_s(forecaster.series, forecaster.find_anchors(origins, latency_steps) + 1)
        self._latest_paths: dict[tuple[int, int, bytes, int], Floats] = {}

    @lazy_property
    def past_errors(self) -> PastErrors:
        only_origin = int(self._origins[0]) if len(self._origins) == 1 else None
        return fit_past_errors(self._forecaster, self._midnights_s, only_origin)

    def sample_paths(self, row: int, leads: Ints, path_count: int) -> Floats:
        """Return scores [lead, path] for the origin in `row`. Only their ranks at each lead are meaningful."""
        midnight_s, origin = int(self._midnights_s[row]), int(self._origins[row])
        series = self._forecaster.series
        key = midnight_s, compute_origin_slot(series, origin), leads.tobytes(), path_count
        if key not in self._latest_paths:
            paths = sample_error_paths(self.past_errors, series, midnight_s, origin, leads, path_count)
            self._latest_paths = {key: paths}
        return self._latest_paths[key]


def fit_past_errors(forecaster: AnyForecaster, midnights_s: Ints, only_origin: int | None = None) -> PastErrors:
    """Return the errors that forecasts need on the UTC days from `midnights_s`.

    For one day, the result depends only on the horizon and on the data before that midnight. With `only_origin`,
    it comes from the cache, or else has just the quarter of the past origins that the paths from that origin use.
    """
    series, horizon = forecaster.series, forecaster.horizon
    if isinstance(forecaster, GroupForecaster):
        origins_s, errors = forecaster.get_past_errors(midnights_s)
        return PastErrors(origins_s, np.arcsinh(errors).astype(np.float32))
    compute_scores = partial(_compute_error_scores, forecaster.for_past_errors())
    origins_s, origins = select_past_origins(series, horizon, midnights_s)
    if only_origin is not None and len(origins):
        if not forecaster.is_prepared_for(int(origins[0])):
            daily_fits = forecaster.create_daily_fits()
            return PastErrors(*load_past_errors(series, horizon, int(midnights_s[0]), daily_fits, compute_scores))
        is_used = is_similar_origin(origins_s, series, only_origin)
        origins_s, origins = origins_s[is_used], origins[is_used]
    return PastErrors(origins_s, compute_scores(origins).astype(np.float32))


def compute_normal_score(quantiles_kw: Floats, power_kw: Floats) -> Floats:
    """Interpolate the normal score of `power_kw` in `quantiles_kw` [..., `GRID_LEVELS`]; infinite outside of them."""
    rank = (quantiles_kw <= power_kw[..., None]).sum(-1)
    upper_index = rank.clip(1, len(_NORMAL_SCORES) - 1)
    lower_kw, upper_kw = (
        np.take_along_axis(quantiles_kw, index[..., None], -1)[..., 0] for index in (upper_index - 1, upper_index)
    )
    fraction = (power_kw - lower_kw) / np.maximum(upper_kw - lower_kw, 1e-20)
    scores = _NORMAL_SCORES[upper_index - 1] + fraction * (_NORMAL_SCORES[1] - _NORMAL_SCORES[0])
    return np.select([rank == 0, rank == len(_NORMAL_SCORES)], [-np.inf, np.inf], scores)


def _compute_error_scores(site: SiteForecaster, origins: Ints) -> Floats:
    """Return each reading's normal score [origin, lead]; NaN if it is missing or the forecast has no spread."""
    scores = np.full((len(origins), site.horizon), np.nan)
    forecastable_rows = np.flatnonzero(site.can_forecast(origins))
    for chunk in iter_origin_chunks(len(forecastable_rows), site.horizon):
        rows = forecastable_rows[chunk]
        quantiles_kw = site.predict(origins[rows], 0, GRID_LEVELS)[..., 1:]
        actual_kw = get_actual_kw(site.series, origins[rows], site.horizon)
        is_informative = ~np.isnan(actual_kw) & (quantiles_kw[..., -1] > quantiles_kw[..., 0])
        clipped_scores = compute_normal_score(quantiles_kw, actual_kw).clip(_NORMAL_SCORES[0], _NORMAL_SCORES[-1])
        scores[rows] = np.where(is_informative, clipped_scores, np.nan)
    return scores
