"""The dependence between forecast errors, over leads and between sites, as sample paths of error scores.

A path is a random linear combination of the site's recent error paths (a multiplier bootstrap). The multipliers depend
only on the time of the past origin and on the path's index, so sites whose errors were correlated get correlated paths
without a joint matrix, and a site's paths do not depend on the other sites. Only the ranks of the paths at each lead
are used: the values come from the forecast's quantiles.
"""

import zlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.lookback import ORIGIN_SPACING_S, select_window

_SLOTS_PER_DAY = DAY_S // ORIGIN_SPACING_S
_MULTIPLIER_ROW_COUNT = 512
"""Multipliers repeat after this many past origins, which must exceed the number in a lookback window."""
_PRIOR_WEIGHT_DAYS = 1
_PRIOR_COMPONENTS = ((0.3, 20 * 60), (0.55, 3 * 3600), (0.15, 2 * DAY_S))
"""The prior is a sum of first-order autoregressions: the variance of each, and its correlation time in seconds."""
_TAIL_START = 1.0


@dataclass(frozen=True)
class PastErrors:
    """The errors of a site's or group's past forecasts, at the origins of `select_past_origins`."""

    origins_s: Ints
    scores: Floats
    """[origin, lead]: roughly normal, up to a common scale. NaN without a reading, or without spread (PV at night)."""


def sample_error_paths(
    past: PastErrors, series: SiteSeries, midnight_s: int, origin: int, leads: Ints, path_count: int
) -> Floats:
    """Return scores [lead, path] at the consecutive `leads` from `origin`, given the errors known at `midnight_s`."""
    origins_s, scores, weights = _select_similar_errors(past, series, midnight_s, origin, leads)
    is_observed = ~np.isnan(scores)
    lead_weights = weights @ is_observed
    means = weights @ np.where(is_observed, scores, 0) / np.maximum(lead_weights, 1e-9)
    loadings = np.where(is_observed, scores - means, 0).T * np.sqrt(weights)  # [lead, past origin]
    variances = np.square(loadings).sum(1)
    prior_variance = _PRIOR_WEIGHT_DAYS * variances.sum() / lead_weights.sum() if variances.any() else 1

    prior_paths = _draw_prior_paths(len(leads), series.step_s, path_count)
    # Sites without a history share the prior paths of their kind, which gives the widest total.
    seed_text = series.info.name if lead_weights.max() > _PRIOR_WEIGHT_DAYS else series.info.kind
    path_order = np.random.default_rng(zlib.crc32(seed_text.encode(errors="replace"))).permutation(path_count)
    multipliers = _draw_multipliers(path_count)[origins_s // ORIGIN_SPACING_S % _MULTIPLIER_ROW_COUNT]
    scales = 1 / np.sqrt(variances + prior_variance)[:, None]
    paths = (loadings * scales).astype(np.float32) @ multipliers
    paths += (np.sqrt(prior_variance) * scales).astype(np.float32) * prior_paths.take(path_order, axis=1)
    for day_paths in np.array_split(paths, max(round(len(leads) * series.step_s / DAY_S), 1)):
        _cluster_tails(day_paths)
    return paths


def compute_origin_slot(series: SiteSeries, origin: int) -> int:
    """Return the number of `ORIGIN_SPACING_S` since the epoch. Origins in one slot have the same error paths."""
    return (series.start_s + origin * series.step_s) // ORIGIN_SPACING_S


def is_similar_origin(past_origins_s: Ints, series: SiteSeries, origin: int) -> Bools:
    """Return which past origins the paths from `origin` use: on each day, the two that enclose its time of day."""
    return (past_origins_s // ORIGIN_SPACING_S - compute_origin_slot(series, origin)) % _SLOTS_PER_DAY < 2


def _select_similar_errors(
    past: PastErrors, series: SiteSeries, midnight_s: int, origin: int, leads: Ints
) -> tuple[Ints, Floats, Floats]:
    """Return the times, scores [origin, lead] and weights in days of each past day's two nearest origins.

    Matching the time of day of `origin` keeps a PV site's nights, and a load's peak hours, at the same leads.
    """
    window, weights = select_window(past.origins_s, past.scores.shape[1] * series.step_s, midnight_s)
    origins_s = past.origins_s[window]
    rows = np.flatnonzero(is_similar_origin(origins_s, series, origin))
    weights = weights * _SLOTS_PER_DAY / 2
    return origins_s[rows], past.scores[window][np.ix_(rows, leads)], weights[rows].astype(np.float32)


def _cluster_tails(paths: Floats) -> None:
    """Scale each path's excess over `_TAIL_START` by its sum of squares, in place and for each tail.

    This concentrates the extreme ranks in few paths. Without it, low any-time probabilities of real loads are too high.
    """
    upper_excess, lower_excess = np.maximum(paths - _TAIL_START, 0), np.minimum(paths + _TAIL_START, 0)
    for excess in (upper_excess, lower_excess):
        paths += excess * (np.einsum("lp,lp->p", excess, excess) - 1)


@lru_cache(maxsize=2)
def _draw_multipliers(path_count: int) -> Floats:
    """Return standard normal values as [past origin, path]."""
    return np.random.default_rng(0).standard_normal((_MULTIPLIER_ROW_COUNT, path_count), np.float32)


@lru_cache(maxsize=8)
def _draw_prior_paths(lead_count: int, step_s: int, path_count: int) -> Floats:
    """Return standard normal paths [lead, path] with the autocorrelation of `_PRIOR_COMPONENTS`."""
    rng, paths = np.random.default_rng(1), np.zeros((lead_count, path_count), np.float32)
    for variance, correlation_time_s in _PRIOR_COMPONENTS:
        correlation, values = np.exp(-step_s / correlation_time_s), rng.standard_normal(path_count)
        for lead_values in paths:
            values = correlation * values + np.sqrt(1 - correlation**2) * rng.standard_normal(path_count)
            lead_values += np.sqrt(variance) * values
    return paths
