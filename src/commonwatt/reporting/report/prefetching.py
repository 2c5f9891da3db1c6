"""One evaluation of a site's networks for all the origins that the report's sections ask for.

It only saves time: an origin that is missing here is evaluated when it is needed.
"""

import numpy as np

from commonwatt.core.arrays import Ints
from commonwatt.evaluation.backtest_result import BacktestResult, backtest_site, select_test_origins
from commonwatt.forecasting.copula import is_similar_origin
from commonwatt.forecasting.exceedance import get_power_limits
from commonwatt.forecasting.groups import is_sampled_origin
from commonwatt.forecasting.lookback import compute_midnights_s, select_past_origins
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.reporting.report.forecast_segments import find_first_group_origin, select_segment_origins
from commonwatt.reporting.report.sampling import ReportSampling
from commonwatt.settings.forecast import LatencySettings

_MAX_PREFETCHED_PAIRS = 2**16
"""Bounds the memory that a site keeps. Larger requests gain little from sharing a call."""


def prefetch_and_backtest(
    site: SiteForecaster, settings: LatencySettings, sampling: ReportSampling
) -> BacktestResult | None:
    latency_steps, pair_count = (
        settings.count_latency_steps(site.series.step_s),
        sampling.count_test_pairs(site.horizon),
    )
    test_origins, _ = select_test_origins(site, latency_steps, pair_count)
    _prefetch_site(site, test_origins, latency_steps, sampling.group_origin_stride)
    return backtest_site(site, latency_steps, max_pair_count=pair_count)


def _prefetch_site(
    site: SiteForecaster, test_origins: Ints, latency_steps: int | None, group_origin_stride: int
) -> None:
    """`latency_steps` applies to `test_origins`, which are those of the site's backtest."""
    series, next_origin = site.series, site.series.raw_end_index
    if site.restated or not len(test_origins):
        return
    first_origin = min(test_origins[0], find_first_group_origin(site)) if series.info.group else test_origins[0]
    late_origins = np.append(test_origins, select_segment_origins(site, int(first_origin)))
    live_origins = [np.array([next_origin])]
    if get_power_limits(series.info):
        origins_s, origins = select_past_origins(series, site.horizon, compute_midnights_s(series, live_origins[0]))
        live_origins.append(origins[is_similar_origin(origins_s, series, next_origin)])
    if series.info.group:
        midnights_s = compute_midnights_s(series, np.array([find_first_group_origin(site), next_origin]))
        origins_s, origins = select_past_origins(series, site.horizon, midnights_s)
        live_origins.append(origins[is_sampled_origin(origins_s, group_origin_stride)])
    origins = np.concatenate(live_origins)
    anchors = np.append(site.find_anchors(late_origins, latency_steps), site.find_anchors(origins))
    anchors, origins = np.unique(np.stack([anchors, np.append(late_origins, origins)])[:, anchors >= 0], axis=1)
    if len(origins) * site.horizon <= _MAX_PREFETCHED_PAIRS:
        site.get_networks(int(anchors[0])).prefetch(anchors, site.compute_leads(origins, anchors), origins)
