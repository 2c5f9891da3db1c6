"""The entry point `plot`: a Plotly figure of any table in the forecast format."""

import html
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError, SettingsError
from commonwatt.evaluation.forecast_tables import ForecastTable, load_forecast_table
from commonwatt.forecasting.lookback import take_or_nan
from commonwatt.forecasting.output_grid import average_between_edges
from commonwatt.readings import Sources, read_sites
from commonwatt.reporting.page.plots import BLACK, BLUE, PlotTrace, make_band_trace, make_line_trace
from commonwatt.settings.base import Duration, SettingsSection
from commonwatt.settings.forecast import NowcastSettings
from commonwatt.settings.inputs import InputSettings
from commonwatt.settings.output import get_unit_scale, is_energy_unit

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MAX_PANEL_COUNT = 12
_MAX_SCENARIO_COUNT = 100
_PANEL_HEIGHT_PX, _MARGINS_PX = 280, 140
_HISTORY_S = DAY_S


class _LeadSettings(SettingsSection):
    lead: Duration | None = None


def plot(
    forecasts: Any,
    readings: Sources | None = None,
    site: str | None = None,
    origin: datetime | str | None = None,
    lead: timedelta | str | None = None,
    **inputs: Any,
) -> "Figure":
    """Plot `forecasts`, a file or a frame, with a panel for each site or group, or only for `site`.

    Where forecasts overlap, each interval shows the latest one that is at least `lead` old; `origin` selects a single
    forecast instead. The readings come from `readings`, which `inputs` say how to read, or else from `actual_kw`.
    """
    from plotly.subplots import make_subplots

    table = load_forecast_table(forecasts)
    rows_by_name = _select_rows(table, site, origin, lead)
    input_settings = InputSettings.from_values(**inputs)
    all_series = [] if readings is None else read_sites(readings, input_settings)
    series_by_name = {series.info.name: series for series in all_series if table.name_column == "site"}
    if readings is not None and rows_by_name.keys().isdisjoint(series_by_name):
        raise ReadingsError(
            f"The readings have no site {format_name_list(rows_by_name)}; check the names, or omit the readings."
        )
    titles = [html.escape(name, quote=False) for name in rows_by_name]  # plotly.js interprets some HTML tags.
    figure = make_subplots(len(titles), 1, subplot_titles=titles, vertical_spacing=0.28 / len(titles))
    legend_names: set[str] = set()
    for panel, (name, rows) in enumerate(rows_by_name.items(), 1):
        for trace in _build_traces(table, rows, series_by_name.get(name)):
            legend = {"name": trace.name, "legendgroup": trace.name, "showlegend": trace.name not in legend_names}
            figure.add_scatter(
                x=trace.x, y=trace.y, marker_color=trace.color, **legend, **trace.style, row=panel, col=1
            )
            legend_names.add(trace.name)
    figure.update_yaxes(title_text=table.unit)
    figure.update_xaxes(title_text=f"Time ({table.timezone})" if table.timezone else "Time", row=len(titles))
    height_px = _MARGINS_PX + _PANEL_HEIGHT_PX * len(titles)
    return figure.update_layout(template="plotly_white", hovermode="x unified", height=height_px, margin_t=50)


def _select_rows(
    table: ForecastTable, site: str | None, origin: datetime | str | None, lead: timedelta | str | None
) -> dict[str, pl.DataFrame]:
    """Return the rows to draw by site or group, sorted by time."""
    rows, name_column = table.rows, table.name_column
    names = rows[name_column].unique(maintain_order=True).to_list()
    if site is not None and str(site) not in names:
        raise SettingsError(f"The forecasts have no {name_column} {site!r}; choose from {format_name_list(names)}.")
    if site is None and len(names) > _MAX_PANEL_COUNT:
        raise SettingsError(
            f"A figure holds {_MAX_PANEL_COUNT} {name_column}s, and the forecasts have {len(names):,}; "
            "pass site, or filter the frame."
        )
    rows = rows if site is None else rows.filter(pl.col(name_column) == str(site))
    if isinstance(time := NowcastSettings.from_values(origin=origin).origin, datetime):
        utc_offset_s = (
            (pl.col("local_s") - pl.col("timestamp")).sort_by("timestamp").first().over(name_column, "origin")
        )
        origin_s = pl.col("origin") + (0 if time.tzinfo else utc_offset_s)
        rows = rows.filter(origin_s == time.replace(tzinfo=time.tzinfo or UTC).timestamp())
    if min_lead := _LeadSettings.from_values(lead=lead).lead:
        rows = rows.filter(pl.col("timestamp") - pl.col("origin") >= min_lead.total_seconds())
    if rows.is_empty():
        raise SettingsError("No forecast is left to plot; check the table, and the arguments origin and lead.")
    if "end" in rows.columns and rows["origin"].n_unique() > 1:  # First intervals start at any origin, but end alike.
        rows = rows.filter(pl.col("timestamp") == pl.col("timestamp").min().over(name_column, "end"))
    rows = rows.filter(pl.col("origin") == pl.col("origin").max().over(name_column, "timestamp"))
    parts = rows.partition_by(name_column, as_dict=True)
    return {name: part.sort("timestamp") for (name,), part in parts.items()}


def _build_traces(table: ForecastTable, rows: pl.DataFrame, series: SiteSeries | None) -> list[PlotTrace]:
    intervals = rows.unique("timestamp", keep="first", maintain_order=True)
    start_s = intervals["timestamp"].to_numpy()
    default_step_s = np.diff(start_s).min() if len(start_s) > 1 else series.step_s if series else 3600
    end_s = intervals["end"].to_numpy() if "end" in rows.columns else start_s + default_step_s
    utc_offsets_s = intervals["local_s"].to_numpy() - start_s

    def to_axis(time_s: Ints) -> np.ndarray:
        indices = np.maximum(np.searchsorted(start_s, time_s, "right") - 1, 0)
        return (time_s + utc_offsets_s[indices]).astype("datetime64[s]")

    # A point without a value at the start of each gap interrupts the lines.
    gap_indices = np.flatnonzero(start_s[1:] > end_s[:-1]) + 1
    x = to_axis(np.insert(start_s, gap_indices, end_s[gap_indices - 1]))

    def to_points(values: ArrayLike) -> Floats:
        return np.insert(np.asarray(values, float), gap_indices, np.nan)

    traces = []
    quantiles = [*table.quantile_columns.items()]
    for (low_level, low_name), (high_level, high_name) in zip(
        quantiles[: len(quantiles) // 2], quantiles[::-1], strict=False
    ):
        label = f"{100 * (high_level - low_level):.3g}% band"
        traces.append(make_band_trace(label, x, to_points(intervals[low_name]), to_points(intervals[high_name])))
    if "scenario" in rows.columns:
        for path in rows.partition_by("scenario")[:_MAX_SCENARIO_COUNT]:
            trace = make_line_trace("Scenarios", to_axis(path["timestamp"].to_numpy()), path["forecast"], BLUE)
            traces.append(replace(trace, style=trace.style | {"opacity": 0.2, "hoverinfo": "skip"}))
    else:
        traces.append(make_line_trace("Forecast", x, to_points(intervals["forecast"]), BLUE))
    if series:
        edges_s = _get_reading_edges_s(start_s, end_s)
        traces.append(
            make_line_trace("Readings", to_axis(edges_s[:-1]), _average_readings(series, edges_s, table.unit), BLACK)
        )
    elif "actual" in rows.columns:
        traces.append(make_line_trace("Readings", x, to_points(intervals["actual"]), BLACK))
    return traces


def _get_reading_edges_s(start_s: Ints, end_s: Ints) -> Ints:
    """Return the edges of the forecast's intervals, and of intervals as long in its gaps and the day before it."""
    step_s = int(np.sort(end_s - start_s)[len(start_s) // 2])
    gaps_s = [
        np.arange(first_s, last_s, step_s)
        for first_s, last_s in zip(end_s[:-1], start_s[1:], strict=True)
        if first_s < last_s
    ]
    history_s = np.arange(start_s[0], start_s[0] - _HISTORY_S - 1, -step_s)
    return np.unique(np.concatenate([history_s, start_s, end_s, *gaps_s]))


def _average_readings(series: SiteSeries, edges_s: Ints, unit: str) -> Floats:
    edges = (edges_s - series.start_s) / series.step_s
    indices = np.arange(int(np.floor(edges[0])), int(np.ceil(edges[-1])))
    mean_kw = average_between_edges(take_or_nan(series.power_kw, indices), edges - indices[0])
    return mean_kw * (np.diff(edges_s) / 3600 if is_energy_unit(unit) else 1) / get_unit_scale(unit)
