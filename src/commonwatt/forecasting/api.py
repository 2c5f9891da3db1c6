"""The entry points `forecast` and `backtest`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from commonwatt.core.garbage_collection import relax_garbage_collection
from commonwatt.core.table_output import validate_output_path
from commonwatt.core.table_spool import TableSpool, open_table_spool
from commonwatt.core.text import format_name_list
from commonwatt.forecasting.events.listing import list_level_changes
from commonwatt.forecasting.expiry import describe_expired_forecasts
from commonwatt.forecasting.fleet_memo import FleetMemo
from commonwatt.forecasting.groups import AnyForecaster, build_group_forecasters, get_group_members
from commonwatt.forecasting.loading import build_forecasters
from commonwatt.forecasting.neighbors.setup import connect_neighbors
from commonwatt.forecasting.origins import get_interval_index, make_origin_resolver, select_backtest_origins
from commonwatt.forecasting.pv_shortfall import compute_pv_shortfalls
from commonwatt.forecasting.scenarios import MAX_SCENARIO_ROWS, validate_scenario_count
from commonwatt.forecasting.site_forecaster import DEFAULT_QUANTILE_LEVELS, SiteForecaster
from commonwatt.forecasting.table import assemble_forecast_table
from commonwatt.forecasting.validation.findings import describe_absent_sites, describe_level_changes
from commonwatt.members.loading import create_member_loader
from commonwatt.readings import Sources
from commonwatt.settings.exchange import DEFAULT_MIN_COHORT, ExchangeSettings
from commonwatt.settings.forecast import BacktestSettings, ForecastSettings
from commonwatt.training.run import RunLike, load_run

log = logging.getLogger("commonwatt")


def forecast(
    run: RunLike,
    readings: Sources = (),
    origin: datetime | str | None = None,
    latency: timedelta | str | None = None,
    quantiles: Sequence[float] | str = DEFAULT_QUANTILE_LEVELS,
    groups: bool = False,
    exchange: bool | None = None,
    exchange_min_cohort: int = DEFAULT_MIN_COHORT,
    horizon: timedelta | str | None = None,
    day_ahead: bool = False,
    scenarios: int | None = None,
    output_step: timedelta | str | None = None,
    output_unit: str | None = None,
    daily: bool = False,
    **inputs: Any,
) -> pl.DataFrame:
    """Return one forecast per site from `origin`: a time, "now", or by default the end of the site's latest reading.

    An `origin` without a time zone is interpreted in each site's zone. `groups` returns each group's total instead
    of its sites, and `scenarios` that many sample paths instead of the mean and the quantiles. `latency` overrides
    the sites' own, and `inputs` override the input settings stored in `run`.
    """
    settings = ForecastSettings.from_values(
        origin=origin,
        latency=latency,
        quantiles=quantiles,
        groups=groups,
        horizon=horizon,
        day_ahead=day_ahead,
        scenarios=scenarios,
        output_step=output_step,
        output_unit=output_unit,
        daily=daily,
    )
    exchange_settings = ExchangeSettings.from_values(exchange=exchange, exchange_min_cohort=exchange_min_cohort)
    return compute_forecast(run, readings, settings, exchange_settings, inputs)


@relax_garbage_collection()
def compute_forecast(
    run: RunLike,
    readings: Sources,
    settings: ForecastSettings,
    exchange_settings: ExchangeSettings,
    inputs: dict[str, Any],
    memo: FleetMemo | None = None,
) -> pl.DataFrame:
    """Return the table of `forecast`, and log its warnings."""
    sites = load_forecasters(run, readings, exchange_settings, settings.latency, inputs, settings.groups, memo)
    table = build_forecast_table(sites, settings, warns_of_status=True)
    step_s = settings.output_step_s or max(site.series.step_s for site in sites)
    if warning := describe_expired_forecasts(table, step_s, datetime.now(UTC).timestamp()):
        log.warning(warning)
    for name, shortfall in compute_pv_shortfalls([site.series for site in sites]).items():
        if shortfall.is_flagged:
            log.warning(f"Site {name!r} {shortfall.describe()}")
    return table


def build_forecast_table(
    sites: Sequence[SiteForecaster],
    settings: ForecastSettings,
    warns_of_status: bool = False,
    neighbor_ends_s: Sequence[int] = (),
) -> pl.DataFrame:
    """Return the table of `forecast` from forecasters that are already built, so that a caller can cache them."""
    all_series = [site.series for site in sites]
    resolve_origin_s = make_origin_resolver(all_series, settings.origin, settings.latency, 0, neighbor_ends_s)
    sites = [
        start_empty_series_at(site, resolve_origin_s(site.series)).as_live().with_horizon(settings.required_horizon)
        for site in sites
    ]
    forecasters: Sequence[AnyForecaster] = build_group_forecasters(sites) if settings.groups else sites
    validate_scenario_count(settings, [(item.series.step_s, item.horizon) for item in forecasters], MAX_SCENARIO_ROWS)
    return assemble_forecast_table(
        forecasters,
        lambda forecaster: get_interval_index(forecaster.series, resolve_origin_s(forecaster.series)),
        settings,
        skip_reason="no recent reading before the origin",
        warns_of_status=warns_of_status,
        scenario_count=settings.scenarios,
    )


def backtest(
    run: RunLike,
    readings: Sources,
    latency: timedelta | str | None = None,
    issue_at: time | str | None = None,
    quantiles: Sequence[float] | str = DEFAULT_QUANTILE_LEVELS,
    groups: bool = False,
    exchange: bool | None = None,
    exchange_min_cohort: int = DEFAULT_MIN_COHORT,
    horizon: timedelta | str | None = None,
    day_ahead: bool = False,
    output_step: timedelta | str | None = None,
    output_unit: str | None = None,
    daily: bool = False,
    **inputs: Any,
) -> pl.DataFrame:
    """Return a forecast from every origin after each site's training period, using only the data available then.

    `latency` overrides the sites' own. `issue_at` keeps one origin per day, at that local time in each site's zone.
    """
    settings = BacktestSettings.from_values(
        issue_at=issue_at,
        latency=latency,
        quantiles=quantiles,
        groups=groups,
        horizon=horizon,
        day_ahead=day_ahead,
        output_step=output_step,
        output_unit=output_unit,
        daily=daily,
    )
    exchange_settings = ExchangeSettings.from_values(exchange=exchange, exchange_min_cohort=exchange_min_cohort)
    return _run_backtest(run, readings, settings, exchange_settings, inputs)


def write_backtest(run: RunLike, readings: Sources, output_path: Path, **options: Any) -> tuple[pl.DataFrame, int]:
    """Write the result of `backtest` site by site. Return each site's first row, and the number of all rows."""
    validate_output_path(output_path)
    settings = BacktestSettings.from_values(**BacktestSettings.pop_fields(options))
    exchange_settings = ExchangeSettings.from_values(**ExchangeSettings.pop_fields(options))
    with open_table_spool(output_path) as spool:
        first_rows = _run_backtest(run, readings, settings, exchange_settings, options, spool)
        return first_rows, spool.write(first_rows, output_path)


def _run_backtest(
    run: RunLike,
    readings: Sources,
    settings: BacktestSettings,
    exchange_settings: ExchangeSettings,
    inputs: dict[str, Any],
    spool: TableSpool | None = None,
) -> pl.DataFrame:
    sites = load_forecasters(run, readings, exchange_settings, settings.latency, inputs, settings.groups)
    sites = [site.with_horizon(settings.required_horizon) for site in sites]
    changes_by_site = {site.series.info.name: list_level_changes(site, site.model.trained_until_s) for site in sites}
    for message in describe_level_changes(changes_by_site):
        log.warning(message)
    latency_clause = ", or none as old as --latency" if settings.latency else ""
    return assemble_forecast_table(
        build_group_forecasters(sites) if settings.groups else sites,
        lambda forecaster: select_backtest_origins(forecaster, settings.issue_at),
        settings,
        skip_reason=f"no readings after the training period{latency_clause}",
        includes_actuals=True,
        spool=spool,
    )


def load_forecasters(
    run: RunLike,
    readings: Sources,
    exchange: ExchangeSettings,
    latency: timedelta | None,
    inputs: dict[str, Any],
    has_groups: bool = False,
    memo: FleetMemo | None = None,
) -> list[SiteForecaster]:
    """Build the forecasters with their neighbors' signals, and warn of the run's missing and silent sites.

    The option `member` is removed from `inputs`, and adds external members to those of the run.
    """
    run = load_run(run)
    member_runners = create_member_loader(inputs.pop("member", None)).load(run.member_names)
    sites = build_forecasters(run, readings, member_runners, **inputs)
    for message in describe_absent_sites(run.sites, [site.series for site in sites]):
        log.warning(message)
    site_names = {site.series.info.name for site in sites}
    for group in get_group_members(sites) if has_groups else ():
        missing = [name for name, model in run.sites.items() if model.info.group == group and name not in site_names]
        if missing:
            log.warning(f"The total of group {group!r} excludes {format_name_list(missing)}, for lack of readings.")
    for site in sites:
        site.memo = memo.by_site[site.series.info.name] if memo else None
    return connect_neighbors(sites, exchange, latency, memo)


def start_empty_series_at(site: SiteForecaster, time_s: int) -> SiteForecaster:
    """Return `site`, with its grid moved to the interval of `time_s` if it is empty and so has no meaningful start."""
    series = site.series
    return site if len(series.power_kw) else site.with_series(replace(series, start_s=time_s - time_s % series.step_s))
