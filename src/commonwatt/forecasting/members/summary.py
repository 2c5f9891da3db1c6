"""The weights of the external members at the end of each site's readings."""

from typing import NamedTuple

import numpy as np

from commonwatt.core.parallel import map_parallel
from commonwatt.forecasting.api import load_forecasters
from commonwatt.forecasting.members.weighting import compute_knot_shares
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.members.loading import MemberOption
from commonwatt.readings import Sources
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.training.run import RunLike


class MemberSummary(NamedTuple):
    """Both values are means over the leads of the run's horizon."""

    site_name: str
    member_name: str
    weight: float
    error_ratio: float
    """The member's RMSE on the sampled past forecasts over that of the networks; NaN if there are none."""


def summarize_members(run: RunLike, readings: Sources, member: MemberOption = None) -> list[MemberSummary]:
    """Return a row for each site and member. This caches the past forecasts that the next forecast needs."""
    sites = load_forecasters(run, readings, ExchangeSettings.from_values(), None, {"member": member})
    return [row for rows in map_parallel(_summarize_site, sites) for row in rows]


def _summarize_site(site: SiteForecaster) -> list[MemberSummary]:
    origin = site.series.end_index
    while site.restated:
        site, _ = site.restated.select_forecaster(site, origin, ())
    if (anchors := site.find_anchors(np.array([origin])))[0] < 0:
        return []
    (fitted,) = site.member_blender.fit_weights(site, anchors, anchors + 1)
    shares = compute_knot_shares(np.arange(1, site.horizon + 1) * site.series.step_s).mean(0)
    weights, error_ratios = (shares[shares > 0] @ table[shares > 0] for table in (fitted.weights, fitted.error_ratios))
    return [
        MemberSummary(site.series.info.name, runner.name, float(weight), float(error_ratio))
        for runner, weight, error_ratio in zip(site.member_runners, weights, error_ratios, strict=True)
    ]
