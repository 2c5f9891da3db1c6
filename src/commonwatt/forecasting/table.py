"""Assembly of the forecast table: one row per site or group, origin and lead."""

import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, groupby
from typing import cast

import numpy as np
import polars as pl

from commonwatt.core.arrays import Ints
from commonwatt.core.progress import track_calls
from commonwatt.core.series import SiteSeries
from commonwatt.core.table_spool import TableSpool
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError, RefusedDeliveryError
from commonwatt.forecasting.batching import map_forecasters
from commonwatt.forecasting.groups import AnyForecaster, get_common_timezone
from commonwatt.forecasting.origins import compute_requested_mask
from commonwatt.forecasting.output_units import convert_unit
from commonwatt.forecasting.resampling import OutputIntervals, resample_forecast_rows, resample_scenario_rows
from commonwatt.forecasting.rows import ForecastRows, compute_rows, format_quantile_column, tabulate_rows
from commonwatt.forecasting.scenarios import build_scenario_rows
from commonwatt.forecasting.validation.findings import SiteFindings, describe_findings, reject_wrong_scale
from commonwatt.settings.forecast import ForecastOutputSettings

log = logging.getLogger("commonwatt")

_TIME_COLUMNS = ("origin", "timestamp", "end")

_Part = ForecastRows | pl.DataFrame
"""One forecaster's result: rows in kW that are still to be tabulated, or a finished table."""


def assemble_forecast_table(
    forecasters: Sequence[AnyForecaster],
    select_origins: Callable[[AnyForecaster], Ints],
    settings: ForecastOutputSettings,
    skip_reason: str,
    warns_of_status: bool = False,
    includes_actuals: bool = False,
    scenario_count: int | None = None,
    spool: TableSpool | None = None,
) -> pl.DataFrame:
    """Return the rows of all `forecasters`, with times in their common time zone, or else in UTC.

    A forecaster with no usable origin is skipped; the warning or error gives validation's refusal, or else says that
    it has `skip_reason`. Readings in the wrong unit at a forecaster's last origin raise `RefusedDeliveryError`.
    With a `scenario_count`, the rows are sample paths from a single origin. With a `spool`, each forecaster's rows go
    there, and only the first is returned.
    """

    def build_table(forecaster: AnyForecaster, origins: Ints) -> tuple[_Part | None, dict[str, SiteFindings]]:
        latency_steps = settings.count_latency_steps(forecaster.series.step_s)
        if not len(origins):
            return None, {}
        findings = forecaster.collect_findings(int(origins[-1]), latency_steps)
        reject_wrong_scale(findings)
        is_usable = forecaster.can_forecast(origins, latency_steps)
        if not is_usable.any():
            return None, {name: site for name, site in findings.items() if site.refusal}
        if len(origins) > 1 and len(later_gaps := np.flatnonzero(is_usable[:-1] & ~is_usable[1:])):
            skipped = forecaster.collect_findings(int(origins[later_gaps[0] + 1]), latency_steps)
            for refusal in filter(None, (site.refusal for site in skipped.values())):
                log.warning(f"Some origins are skipped. {refusal}")
        part = _build_part(forecaster, origins[is_usable], settings, includes_actuals, scenario_count)
        if len(origins) > 1:  # The arrays of many origins are freed at once.
            (part,) = _tabulate_parts([part], settings)
        if spool:
            part = spool.add(*_tabulate_parts([part], settings))
        return part, findings if warns_of_status else {}

    build_tracked_table = track_calls(build_table, "Forecasting", len(forecasters))
    results = map_forecasters(build_tracked_table, forecasters, select_origins, settings)
    tables = _tabulate_parts([part for part, _ in results if part is not None], settings)
    messages = describe_findings({name: site for _, findings in results for name, site in findings.items()})
    if not tables and messages:
        raise RefusedDeliveryError(messages[0])
    if not tables:
        raise ReadingsError(f"Nothing to forecast: the sites have {skip_reason}; provide readings for that period.")
    all_series = [forecaster.series for forecaster in forecasters]
    is_skipped = [table is None and not findings for table, findings in results]
    if skipped_names := [series.info.name for series in compress(all_series, is_skipped)]:
        log.warning(f"Skipped, with {skip_reason}: {format_name_list(skipped_names)}.")
    for message in messages:
        log.warning(message)
    return concatenate_tables(tables, all_series)


def _build_part(
    forecaster: AnyForecaster,
    origins: Ints,
    settings: ForecastOutputSettings,
    includes_actuals: bool,
    scenario_count: int | None,
) -> _Part:
    """Return the rows of one forecaster, at the output step or else at its own."""
    step_s, levels = forecaster.series.step_s, settings.quantiles
    latency_steps = settings.count_latency_steps(step_s)
    if settings.output_step_s is None:
        if not scenario_count:
            is_requested = not settings.day_ahead or compute_requested_mask(forecaster, origins, True)
            return compute_rows(forecaster, origins, latency_steps, levels, includes_actuals, is_requested)
        table = build_scenario_rows(forecaster, int(origins[0]), latency_steps, scenario_count, settings.day_ahead)
        return convert_unit(table, settings.resolved_unit, step_s)
    intervals = OutputIntervals.create(forecaster, origins, settings.output_step_s, settings.day_ahead)
    if scenario_count:
        table = build_scenario_rows(intervals.forecaster, int(origins[0]), latency_steps, scenario_count, False)
        table = resample_scenario_rows(table, intervals)
    else:
        is_requested = intervals.compute_requested_mask()
        rows = compute_rows(intervals.forecaster, origins, latency_steps, levels, includes_actuals, is_requested)
        column_by_level = {level: format_quantile_column(level) for level in levels}
        table = resample_forecast_rows(tabulate_rows([rows], levels), intervals, latency_steps, column_by_level)
    return convert_unit(table, settings.resolved_unit, step_s)


def _tabulate_parts(parts: Sequence[_Part], settings: ForecastOutputSettings) -> list[pl.DataFrame]:
    """Return tables in the output unit. Consecutive rows of one layout become one table, which is much quicker."""
    tables: list[pl.DataFrame] = []
    for layout, group in groupby(parts, lambda part: isinstance(part, ForecastRows) and part.get_layout()):
        if not layout:
            tables += cast(Iterable[pl.DataFrame], group)
            continue
        all_rows = list(cast(Iterable[ForecastRows], group))
        table = tabulate_rows(all_rows, settings.quantiles)
        if settings.day_ahead:
            table = table.filter(np.concatenate([rows.is_requested for rows in all_rows], axis=None))
        tables.append(convert_unit(table, settings.resolved_unit, all_rows[0].forecaster.series.step_s))
    return tables


def concatenate_tables(tables: Sequence[pl.DataFrame], all_series: Sequence[SiteSeries]) -> pl.DataFrame:
    timestamp_type = pl.Datetime("us", get_common_timezone(all_series))
    table = pl.concat(tables, how="diagonal", rechunk=False)
    # Operations on series are many times quicker than expressions for one site's forecast.
    columns = sorted(table.get_columns(), key=lambda column: column.name == "status")
    return pl.DataFrame([column.cast(timestamp_type) if column.name in _TIME_COLUMNS else column for column in columns])
