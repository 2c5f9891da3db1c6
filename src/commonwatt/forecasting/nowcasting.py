"""The entry point `nowcast`: estimates for the intervals between a site's latest reading and the origin."""

import copy
import logging
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import polars as pl

from commonwatt.core.local_time import DAY_S
from commonwatt.core.parallel import map_parallel
from commonwatt.errors import ReadingsError
from commonwatt.forecasting.api import load_forecasters, start_empty_series_at
from commonwatt.forecasting.origins import get_interval_index, make_origin_resolver
from commonwatt.forecasting.rows import compute_rows, tabulate_rows
from commonwatt.forecasting.site_forecaster import DEFAULT_QUANTILE_LEVELS, SiteForecaster, resolve_latency_steps
from commonwatt.forecasting.table import concatenate_tables
from commonwatt.forecasting.validation.findings import SiteFindings, describe_findings, reject_wrong_scale
from commonwatt.readings import Sources
from commonwatt.settings.exchange import DEFAULT_MIN_COHORT, ExchangeSettings
from commonwatt.settings.forecast import NowcastSettings
from commonwatt.training.run import RunLike

log = logging.getLogger("commonwatt")

_MAX_SPAN_S = 7 * DAY_S
_UNMETERED_SPAN_S = DAY_S


def nowcast(
    run: RunLike,
    readings: Sources,
    origin: datetime | str | None = None,
    latency: timedelta | str | None = None,
    quantiles: Sequence[float] | str = DEFAULT_QUANTILE_LEVELS,
    exchange: bool | None = None,
    exchange_min_cohort: int = DEFAULT_MIN_COHORT,
    **inputs: Any,
) -> pl.DataFrame:
    """Return, in the forecast format, what each late site has most likely done since its latest reading.

    The rows end at `origin`, by default the end of the newest readings among the sites, and cover at most seven days.
    A PV site without readings gets the last 24 hours. Sites that are up to date have no rows.
    """
    settings = NowcastSettings.from_values(origin=origin, latency=latency, quantiles=quantiles)
    exchange_settings = ExchangeSettings.from_values(exchange=exchange, exchange_min_cohort=exchange_min_cohort)
    return build_nowcast_table(load_forecasters(run, readings, exchange_settings, settings.latency, inputs), settings)


def build_nowcast_table(
    sites: Sequence[SiteForecaster], settings: NowcastSettings, neighbor_ends_s: Sequence[int] = ()
) -> pl.DataFrame:
    """Return the table of `nowcast` from forecasters that are already built."""
    all_series = [site.series for site in sites]
    resolve_origin_s = make_origin_resolver(all_series, settings.origin, settings.latency, _MAX_SPAN_S, neighbor_ends_s)
    results = map_parallel(lambda site: _build_nowcast_rows(site, resolve_origin_s(site.series), settings), sites)
    for message in describe_findings({name: site for _, findings in results for name, site in findings.items()}):
        log.warning(message)
    if not (tables := [table for table, _ in results if table is not None]):
        raise ReadingsError(
            "Nothing to nowcast: no site has intervals between its latest reading and the origin; "
            "pass a later --origin, such as now, or give the late sites a latency in the sites file."
        )
    return concatenate_tables(tables, all_series)


def _build_nowcast_rows(
    site: SiteForecaster, origin_s: int, settings: NowcastSettings
) -> tuple[pl.DataFrame | None, dict[str, SiteFindings]]:
    site = start_empty_series_at(site, origin_s - _UNMETERED_SPAN_S)
    series = site.series
    origins = get_interval_index(series, origin_s)
    latency_steps = resolve_latency_steps(series, settings.count_latency_steps(series.step_s))
    anchor = int(site.find_anchors(origins, latency_steps)[0])
    step_count = min(int(origins[0]) - anchor - 1, (_MAX_SPAN_S if anchor >= 0 else _UNMETERED_SPAN_S) // series.step_s)
    # A nowcast is a forecast from its first interval that is issued only after its last one.
    first_targets = origins - step_count
    latency_steps -= step_count
    delayed = copy.copy(site)
    delayed.horizon = delayed.issue_delay_steps = step_count
    # A site that is up to date has no rows, but its readings inform the others.
    findings = delayed.collect_findings(int(first_targets[0]), latency_steps)
    reject_wrong_scale(findings)
    if step_count <= 0 or not site.can_forecast(first_targets, latency_steps)[0]:
        return None, {name: site for name, site in findings.items() if site.refusal}
    rows = compute_rows(delayed, first_targets, latency_steps, settings.quantiles)
    return tabulate_rows([rows], settings.quantiles), findings
