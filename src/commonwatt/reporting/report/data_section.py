"""The "Data" section: the quality of the readings, and the heterogeneity of the sites."""

from collections.abc import Sequence

import numpy as np

from commonwatt.core.series import SiteSeries
from commonwatt.reporting.page import (
    Block,
    Cell,
    CellValue,
    Details,
    Plot,
    Table,
    Text,
    format_number,
    format_percent,
    make_line_trace,
    make_time_cell,
)
from commonwatt.reporting.readings_summary import ReadingsSummary
from commonwatt.reporting.site_alerts import build_period_table, find_newest_end_s
from commonwatt.site.heterogeneity import HeterogeneityMetrics, compute_daily_profile, measure_sites

_MISSING_RATIO_WARNING_THRESHOLD = 0.1
_MAX_PROFILES = 8


def build_data_blocks(all_series: Sequence[SiteSeries], summaries: Sequence[ReadingsSummary]) -> list[Block]:
    if not all_series:
        return []
    metrics_by_site, newest_end_s = measure_sites(all_series), find_newest_end_s(summaries)
    quality_table = Table(
        ["Site", "Missing or masked", "First reading", "Latest reading", "Step, min", "Weather", "Masked intervals"],
        [_build_quality_row(series, newest_end_s) for series in all_series],
        "Data quality, from each site's first reading to the newest reading of any site. Missing and masked intervals "
        "are never learnt from or scored.",
    )
    period_table = build_period_table(summaries)
    periods = [Details("When readings were missing or masked", [period_table])] if period_table.rows else []
    notes = [Text(note) for note in dict.fromkeys(note for series in all_series for note in series.notes)]
    assumptions = [Details(f"What was assumed in reading the files ({len(notes)})", notes)] if notes else []
    heterogeneity_table = Table(
        ["Site", "Shape divergence", "Meters with PV", "Customer mix"],
        [
            [
                Cell(name, is_picker_link=True),
                f"{metrics.load_shape_divergence:.3f}",
                format_percent(metrics.pv_penetration),
                format_number(metrics.customer_mix_entropy),
            ]
            for name, metrics in metrics_by_site.items()
            if np.isfinite(metrics.load_shape_divergence)
        ],
        "Heterogeneity, each from 0 to 1. Shape divergence compares a site's average day with that of all sites of its "
        "kind here. Customer mix is the entropy of its meters' types. The last two need readings by meter.",
    )
    return [
        quality_table,
        *periods,
        *assumptions,
        *_plot_daily_profiles(all_series, metrics_by_site),
        heterogeneity_table,
    ]


def _build_quality_row(series: SiteSeries, newest_end_s: int) -> list[CellValue]:
    info, observed_indices = series.info, np.flatnonzero(np.isfinite(series.power_kw))
    first_s, latest_s, missing_ratio = None, None, 1.0
    if len(observed_indices):
        first_s, latest_s = series.get_times_s(np.array([observed_indices[0], series.raw_end_index - 1])).tolist()
        expected_count = (newest_end_s - info.latency_s - first_s) // series.step_s
        missing_ratio = 1 - len(observed_indices) / expected_count
    weather_kinds = ["measured"] * bool(series.weather) + ["forecast"] * bool(series.forecast_weather)
    missing_text = "<0.1%" if 0 < missing_ratio < 0.0005 else format_percent(missing_ratio, 1)
    return [
        Cell(info.name, is_picker_link=True),
        Cell(missing_text, "warn" if missing_ratio > _MISSING_RATIO_WARNING_THRESHOLD else "plain"),
        make_time_cell(first_s, info.timezone),
        make_time_cell(latest_s, info.timezone),
        series.step_s // 60,
        ", ".join(weather_kinds) or "none",
        "; ".join(f"{reason}: {count:,}" for reason, count in series.masked.items()) or "none",
    ]


def _plot_daily_profiles(
    all_series: Sequence[SiteSeries], metrics_by_site: dict[str, HeterogeneityMetrics]
) -> list[Block]:
    """Return a plot for each kind of site, with the `_MAX_PROFILES` most divergent profiles."""
    plots: list[Block] = []
    for kind, title in (("load", "The average day of the loads"), ("pv", "The average day of the PV systems")):
        kind_series = [series for series in all_series if series.info.kind == kind and series.end_index]
        if not kind_series:
            continue
        kind_series.sort(key=lambda series: -metrics_by_site[series.info.name].load_shape_divergence)
        traces = [
            make_line_trace(series.info.name, np.arange(24), 100 * compute_daily_profile(series))
            for series in kind_series[:_MAX_PROFILES]
        ]
        site_count = len(kind_series)
        caption = f"The {_MAX_PROFILES} least typical of {site_count}." if site_count > _MAX_PROFILES else ""
        plots.append(Plot(title, traces, "Local hour", "Share of the day, %", caption))
    return plots
