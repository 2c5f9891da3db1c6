"""The "Sites" section: one site's next forecast and its backtest."""

import numpy as np

from commonwatt.core import metrics
from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.evaluation.ablation import compute_input_importances
from commonwatt.evaluation.backtest_result import NO_EXCHANGE, BacktestResult
from commonwatt.evaluation.baselines import BASELINE_LABELS
from commonwatt.evaluation.exceedance_scoring import (
    CLIMATOLOGY_DAYS,
    compute_exceedance_outcomes,
    compute_recent_frequency,
)
from commonwatt.forecasting.pv_shortfall import PvShortfall
from commonwatt.reporting.limit_risks import LIMIT_COLORS, MIN_SHOWN_PROBABILITY, build_risk_card, get_limit_direction
from commonwatt.reporting.page import (
    Block,
    Note,
    Plot,
    StatCard,
    StatCardRow,
    Text,
    format_number,
    format_percent,
    format_time,
    make_bar_trace,
    make_line_trace,
    make_scatter_trace,
)
from commonwatt.reporting.page.plots import BLUE, GRAY, GREEN, LIGHT_BLUE, ORANGE, PURPLE, PlotTrace
from commonwatt.reporting.plain_summary import format_relative_error
from commonwatt.reporting.pv_output import plot_pv_output
from commonwatt.reporting.reliability import plot_reliability
from commonwatt.reporting.report.forecast_segments import (
    ForecastSegment,
    LatestForecast,
    backtest_segment,
    format_local_time,
    plot_forecasts_and_actuals,
    plot_next_forecast,
)
from commonwatt.reporting.report.overview_section import build_coverage_card
from commonwatt.reporting.report.sampling import ABLATED_SITE_COUNT, MAX_UNSAMPLED_SITES

_BASELINE_COLORS = {NO_EXCHANGE: LIGHT_BLUE, "local": ORANGE, "central": GREEN, "lightgbm": PURPLE, "persistence": GRAY}
_NOT_ABLATED_TEXT = (
    f"What the forecasts rely on is shown for {ABLATED_SITE_COUNT} sites, the riskiest first. To see it for this one, "
    f"write a report on {MAX_UNSAMPLED_SITES} sites or fewer."
)
_MIN_DAY_COMPLETENESS = 0.8
"""A day's peak is scored only if this fraction of its intervals have both a reading and a forecast."""


def build_site_blocks(
    forecast: LatestForecast, now_s: int, result: BacktestResult | None, shortfall: PvShortfall | None, is_ablated: bool
) -> list[Block]:
    """`now_s` is the latest origin of any site."""
    blocks = _build_next_forecast_blocks(forecast, now_s)
    if shortfall:
        blocks.append(plot_pv_output(shortfall))
    if result:
        blocks += _build_backtest_blocks(result)
        blocks += _plot_input_importances(result, forecast.segment) if is_ablated else [Text(_NOT_ABLATED_TEXT)]
    return blocks


def _build_next_forecast_blocks(forecast: LatestForecast, now_s: int) -> list[Block]:
    segment, series = forecast.segment, forecast.series
    time_s, timezone = series.get_times_s(segment.indices), series.info.timezone
    peak_lead = int(abs(segment.mean_kw).argmax())
    is_backfeed = series.info.kind == "load" and segment.mean_kw[peak_lead] < 0
    direction = "back-feed" if is_backfeed else "output" if series.info.kind == "pv" else "import"
    values_kw = segment.values_kw[peak_lead]
    peak_kw, q10_kw, _, q90_kw = (-values_kw[[0, 3, 2, 1]] if is_backfeed else values_kw).tolist()
    peak_hint = f"{format_time(time_s[peak_lead], timezone)}; band {format_number(q10_kw)} to {format_number(q90_kw)}"
    energy_kwh = float(segment.mean_kw.sum()) * series.step_s / 3600
    cards = [
        StatCard(f"Forecast peak {direction}", format_number(peak_kw, "kW"), peak_hint),
        StatCard("Forecast energy", format_number(energy_kwh, "kWh"), "over the horizon"),
        *map(build_risk_card, forecast.assess_limits(now_s)),
    ]
    probability_traces = [
        _make_horizon_bar_trace(
            segment, get_limit_direction(series.info, exceedance.limit), 100 * exceedance.interval_probability[0], color
        )
        for exceedance, color in zip(forecast.exceedances, LIMIT_COLORS, strict=False)
        if exceedance.horizon_probability[0] >= MIN_SHOWN_PROBABILITY
    ]
    blocks: list[Block] = [StatCardRow(cards), plot_next_forecast(segment)]
    if (end_s := time_s[-1] + series.step_s) <= now_s:
        text = f"It ended at {format_time(end_s, timezone)}, before the newest readings of other sites."
        blocks[:0] = [Note("This forecast is out of date.", text, "warn")]
    if probability_traces:
        blocks.append(Plot("Chance of exceeding in each interval", probability_traces, "", "%", stacked=True))
    return blocks


def _build_backtest_blocks(result: BacktestResult) -> list[Block]:
    past_segment = backtest_segment(result.forecaster, int(result.origins[0]), result.latency_steps)
    blocks: list[Block] = [_build_accuracy_cards(result)]
    if past_segment:
        blocks.append(plot_forecasts_and_actuals(past_segment))
    if result.forecaster.horizon > 1:
        blocks.append(_plot_rmse_by_lead(result))
    blocks += [_plot_rmse_by_hour(result), _plot_calibration(result), *_plot_exceedance_reliability(result)]
    if past_segment:
        blocks += _plot_daily_peaks(past_segment)
    return blocks


def _build_accuracy_cards(result: BacktestResult) -> StatCardRow:
    mae_kw = metrics.compute_mae(result.mean_kw, result.actual_kw)
    bias_kw = metrics.compute_bias(result.mean_kw, result.actual_kw)
    mape = metrics.compute_mape(result.mean_kw, result.actual_kw)
    period = " to ".join(format_local_time(result.series, origin, "%d %b %Y") for origin in result.origins[[0, -1]])
    mape_hint = "of all readings"
    if mape.excluded_fraction:
        mape_hint = f"without the {format_percent(mape.excluded_fraction)} near zero"
    return StatCardRow(
        [
            StatCard("Typically off", format_relative_error(result.relative_error), period),
            StatCard("RMSE", format_number(result.rmse_kw, "kW"), "root mean squared error"),
            StatCard("Mean absolute error", format_number(mae_kw, "kW"), f"bias {format_number(bias_kw, 'kW')}"),
            StatCard("Mean percentage error", format_percent(mape.percent / 100, 1), mape_hint),
            build_coverage_card("Inside the 80% band", result.coverage),
        ]
    )


def _build_grouped_rmse_traces(result: BacktestResult, group_indices: Ints, x: Floats) -> list[PlotTrace]:
    """Return lines of the model's and each baseline's RMSE by group.

    `group_indices` broadcasts to shape [origin, lead], and indexes `x`.
    """

    def make_trace(name: str, forecast_kw: Floats, color: str, *, dashed: bool) -> PlotTrace:
        rmse_kw = metrics.compute_grouped_rmse(forecast_kw, result.actual_kw, group_indices, len(x))
        return make_line_trace(name, x, rmse_kw, color, dashed=dashed, markers=len(x) <= 8)

    baseline_traces = [
        make_trace(label[0].upper() + label[1:], result.baselines_kw[baseline], _BASELINE_COLORS[baseline], dashed=True)
        for baseline, label in {NO_EXCHANGE: "without neighbors", **BASELINE_LABELS}.items()
        if baseline in result.baselines_kw
    ]
    return [make_trace("This model", result.mean_kw, BLUE, dashed=False), *baseline_traces]


def _plot_rmse_by_lead(result: BacktestResult) -> Plot:
    leads = np.arange(result.forecaster.horizon)
    traces = _build_grouped_rmse_traces(result, leads, (leads + 1) * result.series.step_s / 3600)
    return Plot("Error by lead", traces, "Hours ahead", "RMSE, kW", from_zero=True)


def _plot_rmse_by_hour(result: BacktestResult) -> Plot:
    traces = _build_grouped_rmse_traces(result, result.local_time_s % DAY_S // 3600, np.arange(24.0))
    return Plot("Error by hour of the day", traces, "Local hour", "RMSE, kW", from_zero=True)


def _plot_calibration(result: BacktestResult) -> Plot:
    is_observed = ~np.isnan(result.actual_kw)
    levels = np.array(list(result.quantiles_kw))
    fractions_below = [  # A reading equal to the quantile counts as half.
        np.heaviside(quantile_kw - result.actual_kw, 0.5)[is_observed].mean()
        for quantile_kw in result.quantiles_kw.values()
    ]
    traces = [
        make_line_trace("Ideal", [0, 100], [0, 100], GRAY, dashed=True),
        make_line_trace("This model", 100 * levels, 100 * np.array(fractions_below), markers=True),
    ]
    caption = "A line flatter than the ideal means bands that are too narrow; a steeper one, too wide."
    return Plot("Calibration", traces, "Quantile, %", "Readings below it, %", caption)


def _plot_exceedance_reliability(result: BacktestResult) -> list[Block]:
    """Return the reliability diagram of the limits that were exceeded in the backtest, if any was."""
    series, origins, horizon = result.series, result.origins, result.forecaster.horizon
    cases_by_limit, score_sentences = {}, []
    for limit, probabilities in result.exceedance_probabilities.items():
        outcomes = compute_exceedance_outcomes(series, limit, origins, horizon).interval_probability
        if not np.nansum(outcomes):
            continue
        climatology = compute_recent_frequency(series, limit, origins, horizon, result.latency_steps)
        model_score = metrics.compute_brier_score(probabilities, outcomes)
        climatology_score = metrics.compute_brier_score(climatology.interval_probability, outcomes)
        label = f"{get_limit_direction(series.info, limit)} limit"
        cases_by_limit[label] = probabilities, outcomes
        score_sentences.append(
            f"{label}: Brier score {format_number(model_score)}, against {format_number(climatology_score)}"
        )
    caption = (
        f"{'. '.join(score_sentences)} for how often it was exceeded at that time in the last {CLIMATOLOGY_DAYS} days. "
        "Lower is better."
    )
    return [plot_reliability("Were the chances of exceeding right?", cases_by_limit, caption)] if cases_by_limit else []


def _plot_daily_peaks(segment: ForecastSegment) -> list[Block]:
    """Return plots of the error in the size and in the timing of each local day's peak."""
    step_s, actual_kw, mean_kw = segment.forecaster.series.step_s, segment.actual_kw, segment.mean_kw
    scored_indices = np.flatnonzero(np.isfinite(actual_kw + mean_kw))
    dates = segment.local_times[scored_indices].astype("datetime64[D]")
    indices_by_day = [
        indices
        for indices in np.split(scored_indices, np.flatnonzero(np.diff(dates)) + 1)
        if len(indices) >= _MIN_DAY_COMPLETENESS * DAY_S / step_s
    ]
    if not indices_by_day:
        return []
    actual_peak_indices, forecast_peak_indices = (
        np.array([indices[power_kw[indices].argmax()] for indices in indices_by_day])
        for power_kw in (actual_kw, mean_kw)
    )

    actual_peak_kw, forecast_peak_kw = actual_kw[actual_peak_indices], mean_kw[forecast_peak_indices]
    range_kw = [min(actual_peak_kw.min(), forecast_peak_kw.min()), max(actual_peak_kw.max(), forecast_peak_kw.max())]
    mae_kw = metrics.compute_mae(forecast_peak_kw, actual_peak_kw)
    size_plot = Plot(
        "Daily peak: size",
        [
            make_line_trace("Ideal", range_kw, range_kw, GRAY, dashed=True),
            make_scatter_trace("A day", actual_peak_kw, forecast_peak_kw),
        ],
        "Actual peak, kW",
        "Forecast peak, kW",
        f"Off by {format_number(mae_kw, 'kW')} on average. A mean forecast is smoother than the readings, so its peaks "
        "tend to be lower: judge a limit by the chance of exceeding it.",
    )

    delay_h = (forecast_peak_indices - actual_peak_indices) * step_s / 3600
    unique_delays_h, day_counts = np.unique(delay_h, return_counts=True)
    timing_plot = Plot(
        "Daily peak: timing",
        [make_bar_trace("Days", unique_delays_h, day_counts)],
        "Hours by which it was forecast late",
        "Days",
        f"Within an hour on {format_percent(float(np.mean(abs(delay_h) <= 1)))} of {len(indices_by_day)} days.",
    )
    return [size_plot, timing_plot]


def _plot_input_importances(result: BacktestResult, next_segment: ForecastSegment) -> list[Block]:
    importances = compute_input_importances(result, int(next_segment.indices[0]))
    ranked_importances = sorted(importances, key=lambda importance: -importance.relative_rmse_increase)
    importance_trace = make_bar_trace(
        "Error",
        [importance.name for importance in ranked_importances],
        [100 * importance.relative_rmse_increase for importance in ranked_importances],
    )
    caption = "The rest comes from the site's usual pattern for that time and kind of day."
    plots: list[Block] = [
        Plot(
            "What the forecasts rely on", [importance_trace], "", "Rise in RMSE without it, %", caption, horizontal=True
        )
    ]
    contribution_traces = [
        _make_horizon_bar_trace(next_segment, importance.name, importance.contribution_kw)
        for importance in importances
        if importance.contribution_kw.any()
    ]
    if contribution_traces:
        caption = "The forecast less the one made without that input."
        plots.append(Plot("What moves the next forecast", contribution_traces, "", "kW", caption, stacked=True))
    return plots


def _make_horizon_bar_trace(segment: ForecastSegment, name: str, values: Floats, color: str | None = None) -> PlotTrace:
    """Return a bar for each interval of `segment`. Up to four bars get text labels, which a time axis renders badly."""
    if len(values) > 4:
        return make_bar_trace(name, segment.local_times, values, color)
    labels = [local_time.strftime("%a %H:%M") for local_time in segment.local_times.tolist()]
    return make_bar_trace(name, labels, values, color)
