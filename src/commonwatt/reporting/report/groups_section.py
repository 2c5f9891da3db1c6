"""The "Groups" section: the forecast and the backtest of each group's total."""

from collections.abc import Sequence

import numpy as np

from commonwatt.core import metrics
from commonwatt.core.parallel import map_parallel
from commonwatt.errors import ReadingsError
from commonwatt.forecasting.groups import GroupForecaster, get_group_members
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.reporting.limit_risks import build_risk_card
from commonwatt.reporting.page import Block, Cell, CellValue, Details, StatCardRow, Table, Text, format_percent
from commonwatt.reporting.report.forecast_segments import (
    backtest_segment,
    compute_latest_forecast,
    find_first_group_origin,
    plot_forecasts_and_actuals,
    plot_next_forecast,
)
from commonwatt.reporting.report.overview_section import get_coverage_tone
from commonwatt.settings.forecast import LatencySettings
from commonwatt.training.simulation import ProgressCallback

_MAX_EXPANDED_GROUPS = 2
_COLUMNS = ["Group", "Sites", "Forecast peak, kW", "Its 90% quantile, kW", "RMSE, kW", "Inside the 80% band"]
_CAPTION = (
    "The bands come from the recent errors of the total, in which those of the sites partly cancel. "
    "Where a group has both, PV is subtracted from load. Errors are those after the training period."
)


def build_group_blocks(
    forecasters: Sequence[SiteForecaster],
    settings: LatencySettings,
    past_origin_stride: int,
    on_progress: ProgressCallback | None,
) -> list[Block]:
    groups: list[GroupForecaster] = []
    error_blocks: list[Block] = []
    forecasters_with_readings = [forecaster for forecaster in forecasters if forecaster.series.end_index]
    for name, members in get_group_members(forecasters_with_readings).items():
        try:
            groups.append(GroupForecaster(name, members, past_origin_stride))
        except ReadingsError as error:
            error_blocks.append(Text(str(error)))
    groups = [
        group
        for group in groups
        if group.series.end_index and group.can_forecast(np.array([group.series.raw_end_index]))[0]
    ]
    if not groups:
        return error_blocks
    rows_and_plots = map_parallel(
        lambda group: _build_group_row_and_plots(group, settings), groups, on_progress, "Adding up the groups"
    )
    caption = _CAPTION
    if past_origin_stride > 1:
        caption += f" The bands use one past forecast in {past_origin_stride}; those of forecast --groups use all."
    blocks = [Table(_COLUMNS, [row for row, _ in rows_and_plots], caption), *error_blocks]
    for group, (_, plots) in zip(groups, rows_and_plots, strict=True):
        blocks += [Details(group.series.info.name, plots)] if len(groups) > _MAX_EXPANDED_GROUPS else plots
    return blocks


def _build_group_row_and_plots(
    group: GroupForecaster, settings: LatencySettings
) -> tuple[list[CellValue], list[Block]]:
    series, name = group.series, group.series.info.name
    past_segment = backtest_segment(group, find_first_group_origin(group), settings.count_latency_steps(series.step_s))
    forecast = compute_latest_forecast(group.as_live(), np.array([series.raw_end_index]), 0)
    assert forecast
    next_segment = forecast.segment
    peak_lead = next_segment.mean_kw.argmax()
    peak_kw, peak_q90_kw = float(next_segment.mean_kw[peak_lead]), float(next_segment.q90_kw[peak_lead])
    row: list[CellValue] = [name, len(group.sites), peak_kw, peak_q90_kw]
    plots: list[Block] = [plot_next_forecast(next_segment, f"{name}: next forecast")]
    if risks := forecast.assess_limits(forecast.origin_s):
        plots.append(StatCardRow([build_risk_card(risk) for risk in risks]))
    if past_segment is None:
        return [*row, None, None], plots
    # Prediction intervals of zero width, as for PV at night, are not scored.
    actual_kw = np.where(past_segment.q90_kw > past_segment.q10_kw, past_segment.actual_kw, np.nan)
    rmse_kw = metrics.compute_rmse(past_segment.mean_kw, actual_kw)
    coverage = metrics.compute_coverage(past_segment.q10_kw, past_segment.q90_kw, actual_kw)
    row += [rmse_kw, Cell(format_percent(coverage), get_coverage_tone(coverage))]
    return row, [*plots, plot_forecasts_and_actuals(past_segment, f"{name}: past forecasts against the readings")]
