"""The exchange among the sites of one process, which `forecast`, `backtest` and `nowcast` use by default."""

import logging
from collections.abc import Iterable, Sequence
from datetime import timedelta

from commonwatt.core.series import SiteSeries
from commonwatt.core.text import format_name_list
from commonwatt.forecasting.fleet_memo import FleetMemo
from commonwatt.forecasting.neighbors.forecaster import NeighborForecaster, attach_signals
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.settings import TrainingSettings
from commonwatt.settings.exchange import ExchangeSettings

log = logging.getLogger("commonwatt")


def is_exchange_enabled(settings: ExchangeSettings, run_settings: TrainingSettings) -> bool:
    """By default the exchange is off for a run that was trained to keep its sites apart, or under noise."""
    if settings.exchange is None:
        return run_settings.mode != "local" and not run_settings.has_noise
    return settings.exchange


def group_live_sites(sites: Iterable[SiteSeries], latency: timedelta | None = None) -> dict[str, list[SiteSeries]]:
    """Return the sites with readings and no latency, by owner. `latency` overrides the sites' own."""
    sites_by_owner: dict[str, list[SiteSeries]] = {}
    for series in sites:
        if series.end_index and not (series.info.latency_s if latency is None else latency):
            sites_by_owner.setdefault(series.info.owner_name, []).append(series)
    return sites_by_owner


def connect_neighbors(
    sites: Sequence[SiteForecaster],
    settings: ExchangeSettings,
    latency: timedelta | None = None,
    memo: FleetMemo | None = None,
) -> list[SiteForecaster]:
    """Return `sites` with the signals of the live ones among them attached, and name those that have none."""
    if not sites or not is_exchange_enabled(settings, sites[0].settings):
        return list(sites)
    live_sites = group_live_sites((site.series for site in sites), latency)
    memo = memo or FleetMemo()
    cohort_signals = memo.get_cohort_signals(settings.exchange_min_cohort).update_signals(live_sites)
    connected = attach_signals(sites, cohort_signals, live_sites, memo.term_cache.get_terms)
    means_by_site = {site.series.info.name: site.means for site in connected if isinstance(site, NeighborForecaster)}
    memo.reuse_mean_forecasts(means_by_site)
    if alone := [site.series.info.name for site in connected if site.series.info.name not in means_by_site]:
        log.warning(
            f"Forecasting {format_name_list(alone)} alone: the neighbor exchange needs live sites of "
            f"{settings.exchange_min_cohort} owners nearby, or another live site of the same owner."
        )
    return connected
