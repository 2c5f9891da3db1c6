"""The forecast report: one page with each site's next forecast, its backtest, and whether joining helped."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from commonwatt.core.output_guard import protect_inputs
from commonwatt.core.parallel import map_parallel
from commonwatt.core.table_output import validate_output_path
from commonwatt.evaluation import baselines
from commonwatt.evaluation.backtest_result import BacktestResult
from commonwatt.forecasting.loading import build_forecasters
from commonwatt.forecasting.neighbors.forecaster import NeighborForecaster
from commonwatt.forecasting.neighbors.setup import connect_neighbors
from commonwatt.forecasting.origins import get_interval_index, make_origin_resolver
from commonwatt.forecasting.pv_shortfall import compute_pv_shortfalls
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.forecasting.validation.findings import (
    SiteFindings,
    describe_absent_sites,
    reject_wrong_scale,
)
from commonwatt.readings import Sources
from commonwatt.reporting.limit_risks import build_risk_blocks, rank_risks
from commonwatt.reporting.page import Block, Note, Picker, Section, write_page
from commonwatt.reporting.plain_summary import build_attention_cards
from commonwatt.reporting.pv_output import build_pv_output_blocks
from commonwatt.reporting.readings_summary import ReadingsSummary, summarize_readings
from commonwatt.reporting.report import data_section, groups_section, overview_section, training_section
from commonwatt.reporting.report.covariates_section import build_covariate_blocks
from commonwatt.reporting.report.forecast_segments import LatestForecast, compute_latest_forecast
from commonwatt.reporting.report.prefetching import prefetch_and_backtest
from commonwatt.reporting.report.sampling import ReportSampling
from commonwatt.reporting.report.site_section import build_site_blocks
from commonwatt.reporting.report.summary_section import build_summary_blocks
from commonwatt.reporting.site_alerts import build_period_table, collect_site_warnings
from commonwatt.settings.base import format_duration
from commonwatt.settings.exchange import DEFAULT_MIN_COHORT, ExchangeSettings
from commonwatt.settings.forecast import LatencySettings, ReportSettings
from commonwatt.training.run import Run, RunLike, load_run
from commonwatt.training.simulation import ProgressCallback

__all__ = ["report", "write_report"]

_MODE_LABELS = {
    "federated": "trained in a federation",
    "local": "trained alone",
    "central": "trained on pooled readings",
}


@protect_inputs()
def report(
    run: RunLike,
    readings: Sources | None = None,
    *,
    out: Path | str,
    latency: timedelta | str | None = None,
    compare: bool = True,
    on_progress: ProgressCallback | None = None,
    exchange: bool | None = None,
    exchange_min_cohort: int = DEFAULT_MIN_COHORT,
    **inputs: Any,
) -> str:
    """Write the report to `out`, and return its verdict. Without `readings`, it shows only what `run` recorded.

    With `compare`, the sites of a federated run, or a sample of them, are also trained alone,
    to test whether joining helped.
    """
    settings = ReportSettings.from_values(latency=latency, compare=compare)
    exchange_settings = ExchangeSettings.from_values(exchange=exchange, exchange_min_cohort=exchange_min_cohort)
    validate_output_path(Path(out), [".html"])
    run = load_run(run)
    forecasters = [] if readings is None else build_forecasters(run, readings, **inputs)
    reject_wrong_scale(_collect_latest_findings(forecasters))
    forecasters = connect_neighbors(forecasters, exchange_settings, settings.latency)
    sampling = ReportSampling(len(forecasters))

    optional_results = map_parallel(
        lambda site: prefetch_and_backtest(site, settings, sampling), forecasters, on_progress, "Backtesting"
    )
    results = [result for result in optional_results if result]
    if settings.compare and run.summary.mode == "federated":
        retrainable_results = sampling.select_retrained([result for result in results if baselines.can_retrain(result)])
        baselines.add_retrained_baseline(retrainable_results, run.settings, "local", on_progress)
    return str(write_report(Path(out), run, forecasters, results, settings, on_progress, settings.compare))


def write_report(
    output_path: Path,
    run: Run,
    forecasters: Sequence[SiteForecaster],
    results: Sequence[BacktestResult],
    settings: LatencySettings,
    on_progress: ProgressCallback | None = None,
    compare: bool = True,
) -> Note:
    """Write the report on `forecasters` and their backtest `results` to `output_path`, and return its verdict."""
    all_series = [forecaster.series for forecaster in forecasters]
    result_by_site = {result.series.info.name: result for result in results}
    shortfall_by_site = compute_pv_shortfalls(all_series)
    resolve_origin_s = make_origin_resolver(all_series, None, settings.latency)

    def forecast_site(site: SiteForecaster) -> LatestForecast | None:
        """`settings.latency` applies only to the backtest, but it replaces the site's own latency."""
        origins = get_interval_index(site.series, resolve_origin_s(site.series))
        return compute_latest_forecast(site.as_live(), origins, None if settings.latency is None else 0)

    forecast_by_site = {
        forecast.series.info.name: forecast
        for forecast in map_parallel(forecast_site, forecasters, on_progress, "Forecasting")
        if forecast
    }
    now_s = max((forecast.origin_s for forecast in forecast_by_site.values()), default=0)
    risks = [risk for forecast in forecast_by_site.values() for risk in forecast.assess_limits(now_s)]
    summaries = [summarize_readings(series) for series in all_series]
    warnings = collect_site_warnings(summaries, _collect_latest_findings(forecasters), shortfall_by_site)

    sampling = ReportSampling(len(forecasters))
    ablated_names = sampling.select_ablated([*(risk.info.name for risk in rank_risks(risks)), *result_by_site])

    def build_blocks(summary: ReadingsSummary) -> list[Block]:
        name = summary.info.name
        blocks: list[Block] = [Note("There is no forecast.", "The site has too few usable readings.", "warn")]
        if forecast := forecast_by_site.get(name):
            blocks = build_site_blocks(
                forecast, now_s, result_by_site.get(name), shortfall_by_site.get(name), name in ablated_names
            )
        return [*warnings.build_site_blocks(name), *blocks, build_period_table([summary])]

    site_names = [series.info.name for series in all_series]
    site_blocks = map_parallel(build_blocks, summaries, on_progress, "Describing each site")
    if results:
        verdict, overview_blocks = overview_section.build_backtest_overview(run, results, compare)
    else:
        verdict, overview_blocks = overview_section.build_validation_overview(run, linked_sites=site_names)
    metered_names = {summary.info.name for summary in summaries if summary.end_s}
    missing_names = [name for name in run.sites if forecasters and name not in metered_names]
    info_by_name = run.info_by_name | {s.info.name: s.info for s in all_series}
    pv_names = [name for name, info in info_by_name.items() if info.kind == "pv"]
    alert_blocks = [
        *warnings.build_overview_blocks(build_risk_blocks(risks)),
        *(Note("Check the readings.", text, "warn") for text in describe_absent_sites(missing_names, [])),
        *build_pv_output_blocks(pv_names, shortfall_by_site, warnings.alert_by_site),
    ]
    if run.member_names:
        text = (
            f"This report excludes the external members ({', '.join(run.member_names)}); "
            "to evaluate them, run backtest with --issue-at, and then score."
        )
        alert_blocks.append(Note("Networks only.", text, "warn"))
    attention_cards = build_attention_cards(risks, {*warnings.site_names, *missing_names}, len(info_by_name))
    horizon_text = format_duration(run.settings.horizon)
    uses_exchange = any(isinstance(forecaster, NeighborForecaster) for forecaster in forecasters)
    privacy_blocks = training_section.build_privacy_blocks(
        run, shows_readings=bool(forecasters), uses_exchange=uses_exchange
    )
    sections = [
        Section(
            "Summary", build_summary_blocks(verdict, results, horizon_text, attention_cards if forecasters else [])
        ),
        Section("To watch", alert_blocks),
        Section("Sites", [Picker("Site", dict(zip(site_names, site_blocks, strict=True)))] if site_names else []),
        Section(
            "Groups",
            groups_section.build_group_blocks(forecasters, settings, sampling.group_origin_stride, on_progress),
        ),
        Section("Accuracy", [verdict, *overview_blocks] if results else overview_blocks),
        Section("Covariates", build_covariate_blocks(forecasters, result_by_site)),
        Section("Data", data_section.build_data_blocks(all_series, summaries)),
        Section("Training", training_section.build_training_blocks(run)),
        Section("Privacy", privacy_blocks),
    ]
    subtitle = _format_subtitle(run, len(forecasters) or len(run.sites), settings.latency)
    write_page(output_path, "Forecast report", subtitle, sections)
    return verdict


def _collect_latest_findings(forecasters: Sequence[SiteForecaster]) -> dict[str, SiteFindings]:
    return {
        name: findings
        for site in forecasters
        if site.series.raw_end_index
        for name, findings in site.collect_findings(site.series.raw_end_index).items()
    }


def _format_subtitle(run: Run, site_count: int, latency: timedelta | None) -> str:
    parts = [f"{site_count:,} site{'s' * (site_count > 1)}", f"up to {format_duration(run.settings.horizon)} ahead"]
    if latency:
        parts.append(f"tested with readings {format_duration(latency)} late")
    return " · ".join([*parts, _MODE_LABELS[run.summary.mode]])
