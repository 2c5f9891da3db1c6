"""The probability that a site or a group exceeds its power limits.

For one interval it is interpolated from the calibrated quantiles. For the whole horizon it is the fraction of the
scenarios that exceed the limit in any interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.series import SiteInfo
from commonwatt.forecasting.groups import AnyForecaster
from commonwatt.forecasting.past_errors import GRID_LEVELS, PathSampler, compute_normal_score
from commonwatt.forecasting.site_forecaster import iter_origin_chunks

_SAMPLE_PATH_COUNT = 1000


@dataclass(frozen=True)
class PowerLimit:
    column: str
    label: str
    power_kw: float
    sign: int
    """1 for an upper limit, -1 for a lower limit."""

    def compute_exceedance_indicator(self, power_kw: Floats) -> Floats:
        """Return 1 where `power_kw` is beyond the limit, 0 where it is not, and NaN where it is NaN."""
        return np.heaviside(self.sign * (power_kw - self.power_kw), 0)


@dataclass(frozen=True)
class ExceedanceForecast:
    limit: PowerLimit
    interval_probability: Floats
    """[origin, lead]: the probability of an exceedance in each interval."""
    horizon_probability: Floats
    """[origin]: the probability of at least one exceedance within the horizon."""


def get_power_limits(info: SiteInfo) -> list[PowerLimit]:
    """Return the site's limits. Back-feed is negative power for a load site and positive power for a PV site."""
    limits = []
    if info.limit_kw is not None:
        limits.append(PowerLimit("p_over_limit", "Limit", info.limit_kw, 1))
    if info.backfeed_limit_kw is not None:
        sign = 1 if info.kind == "pv" else -1
        limits.append(PowerLimit("p_over_backfeed", "Back-feed limit", sign * abs(info.backfeed_limit_kw), sign))
    return limits


def get_predicted_levels(info: SiteInfo, levels: Sequence[float]) -> Sequence[float]:
    """Return the levels with which `predict_with_exceedances` calls `predict`."""
    return _add_grid_levels(levels) if get_power_limits(info) else levels


def _add_grid_levels(levels: Sequence[float]) -> list[float]:
    return np.union1d(levels, GRID_LEVELS).tolist()


def compute_exceedance_probabilities(
    forecaster: AnyForecaster, origins: Ints, latency_steps: int | None = 0
) -> list[ExceedanceForecast]:
    """Return one `ExceedanceForecast` for each of the forecaster's limits."""
    has_limits = bool(get_power_limits(forecaster.series.info))
    return predict_with_exceedances(forecaster, origins, latency_steps, ())[1] if has_limits else []


def predict_with_exceedances(
    forecaster: AnyForecaster,
    origins: Ints,
    latency_steps: int | None,
    levels: Sequence[float],
    is_requested: Bools | bool = True,
) -> tuple[Floats, list[ExceedanceForecast]]:
    """Return the result of `predict`, and an `ExceedanceForecast` for each limit over the leads in `is_requested`."""
    if not (limits := get_power_limits(forecaster.series.info)):
        return forecaster.predict(origins, latency_steps, levels), []
    sampler = PathSampler(forecaster, origins, latency_steps)
    if len(origins) > 1:
        _ = sampler.past_errors  # Forecasting the earliest origins first prepares the forecaster only once.
    forecasts_kw, interval_probabilities = predict_with_interval_probabilities(
        forecaster, limits, origins, latency_steps, levels
    )
    requested_mask = np.broadcast_to(is_requested, interval_probabilities.shape[1:])
    interval_probabilities *= requested_mask

    # These are the bounds for any copula. Where they nearly meet, as at 0 and 1, no paths are needed.
    horizon_probabilities, upper_bounds = interval_probabilities.max(2), np.minimum(interval_probabilities.sum(2), 1)
    for row in np.flatnonzero((upper_bounds - horizon_probabilities > 1 / _SAMPLE_PATH_COUNT).any(0)).tolist():
        leads = np.flatnonzero(requested_mask[row])
        paths = sampler.sample_paths(row, leads, _SAMPLE_PATH_COUNT)
        fractions = [
            _compute_exceeding_fraction(paths, probabilities, limit.sign)
            for limit, probabilities in zip(limits, interval_probabilities[:, row, leads], strict=True)
        ]
        horizon_probabilities[:, row] = np.clip(fractions, horizon_probabilities[:, row], upper_bounds[:, row])
    exceedance_fields = zip(limits, interval_probabilities, horizon_probabilities, strict=True)
    return forecasts_kw, [ExceedanceForecast(*fields) for fields in exceedance_fields]


def predict_with_interval_probabilities(
    forecaster: AnyForecaster,
    limits: list[PowerLimit],
    origins: Ints,
    latency_steps: int | None,
    levels: Sequence[float],
) -> tuple[Floats, Floats]:
    """Return the forecasts at `levels` and the exceedance probabilities [limit, origin, lead], from one pass."""
    all_levels = _add_grid_levels(levels)
    level_indices = np.searchsorted(all_levels, [*levels, *GRID_LEVELS])
    output_columns, grid_columns = np.split(np.append(0, level_indices + 1), [1 + len(levels)])
    forecasts_kw = np.empty((len(origins), forecaster.horizon, len(output_columns)), np.float32)
    probabilities = np.empty((len(limits), len(origins), forecaster.horizon), np.float32)
    for rows in iter_origin_chunks(len(origins), forecaster.horizon):
        values_kw = forecaster.predict(origins[rows], latency_steps, all_levels)
        forecasts_kw[rows] = values_kw[..., output_columns]
        for limit_index, limit in enumerate(limits):
            # Negating the power turns a lower limit into an upper one.
            oriented_kw = limit.sign * values_kw[..., grid_columns[:: limit.sign]]
            limit_scores = compute_normal_score(oriented_kw, np.asarray(limit.sign * limit.power_kw))
            probabilities[limit_index, rows] = ndtr(-limit_scores)
    return forecasts_kw, probabilities


def _compute_exceeding_fraction(paths: Floats, lead_probabilities: Floats, sign: int) -> float:
    """Return the fraction of `paths` [lead, path] that are, at any lead, in the tail with that lead's probability.

    A tail's edge is a ramp two ranks wide. The result is then continuous, so a backtest equals the live forecast.
    """
    leads, path_count = np.flatnonzero(lead_probabilities), paths.shape[1]
    oriented_paths = sign * paths[leads]
    edge_ranks = (path_count * (1 - lead_probabilities[leads, None].astype(float)) + [-1.5, 0.5]).clip(
        0, path_count - 1
    )
    lower_ranks = edge_ranks.astype(int).clip(max=path_count - 2)
    sorted_paths = np.sort(oriented_paths, axis=1)
    below, above = (np.take_along_axis(sorted_paths, ranks, 1) for ranks in (lower_ranks, lower_ranks + 1))
    starts, ends = (below + (edge_ranks - lower_ranks) * (above - below)).astype(np.float32).T[..., None]
    ramp_positions = (oriented_paths - starts) / np.maximum(ends - starts, 1e-9)
    return float(ramp_positions.max(0, initial=0).clip(max=1).mean())
