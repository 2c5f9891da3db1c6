"""A baseline that a site can train alone: LightGBM, fitted once to the training period."""

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.series import SiteSeries
from commonwatt.model.boosting import fit_booster, predict_boosted_kw

_MAX_EXAMPLES = 40_000


def forecast_lightgbm_kw(
    series: SiteSeries, training_end_index: int, anchors: Ints, leads: Ints, latency_steps: int
) -> Floats | None:
    """Train on the targets before `training_end_index`, and forecast `leads` steps after each of `anchors`.

    `anchors` has shape [origin]; `leads` and the result have shape [origin, lead]. Return None with too few readings.
    """
    horizon = leads.shape[1]
    candidate_targets = np.flatnonzero(series.is_trainable[:training_end_index])
    pair_count = len(candidate_targets) * horizon
    pair_indices = np.random.default_rng(0).choice(pair_count, min(pair_count, _MAX_EXAMPLES), replace=False)
    training_leads = pair_indices % horizon + 1 + latency_steps
    booster = fit_booster(series, candidate_targets[pair_indices // horizon], training_leads, latency_steps)
    if booster is None:
        return None
    origins = (anchors + leads[:, 0]).repeat(horizon)
    return predict_boosted_kw(booster, series, anchors.repeat(horizon), leads.ravel(), origins).reshape(leads.shape)
