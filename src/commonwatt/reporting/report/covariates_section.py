"""The "Covariates" section: how each covariate acts on each site, and what it contributes to the forecasts."""

from collections.abc import Mapping, Sequence

import numpy as np

from commonwatt.core.parallel import map_parallel
from commonwatt.evaluation.backtest_result import BacktestResult
from commonwatt.evaluation.covariate_contributions import CovariateContribution, compute_covariate_contributions
from commonwatt.forecasting.site_forecaster import SiteForecaster, resolve_latency_steps
from commonwatt.reporting.page import (
    Block,
    CellValue,
    Details,
    Plot,
    Table,
    format_number,
    format_percent,
    make_line_trace,
    to_local_datetimes,
)

_COLUMNS = ["Site", "Covariate", "Known", "RMSE without it", "Effect"]
_CAPTION = (
    "RMSE without it compares the backtest with one that lacks this covariate. A covariate is used only while its "
    "effect on the earlier readings is significant."
)
_MAX_EXPANDED_PLOTS = 2
_MAX_PLOTS = 50


def build_covariate_blocks(
    forecasters: Sequence[SiteForecaster], result_by_site: Mapping[str, BacktestResult]
) -> list[Block]:
    sites = [site for site in forecasters if site.series.covariates and site.delivery.usable.end_index]

    def compute_contributions(site: SiteForecaster) -> list[CovariateContribution]:
        return compute_covariate_contributions(site, result_by_site.get(site.series.info.name), _get_next_origin(site))

    rows: list[list[CellValue]] = []
    plots = []
    for site, contributions in zip(sites, map_parallel(compute_contributions, sites), strict=True):
        series = site.series
        times_s = series.get_times_s(_get_next_origin(site) + np.arange(site.horizon))
        times, traces = to_local_datetimes(times_s, series.info.timezone), []
        for item in contributions:
            known = "ahead" if item.is_future else "up to the origin"
            increase = format_percent(item.relative_rmse_increase, 1, signed=True)
            rows.append(
                [series.info.name, item.name, known, increase, _describe_effect(item, series.info.kind == "pv")]
            )
            if item.contribution_kw is not None:
                traces.append(make_line_trace(item.name, times, item.contribution_kw))
        if traces:
            plots.append(Plot(f"{series.info.name}: contribution to the next forecast", traces, y_title="kW"))
    if len(plots) > _MAX_EXPANDED_PLOTS:
        return [Table(_COLUMNS, rows, _CAPTION), Details("Contributions to the next forecasts", plots[:_MAX_PLOTS])]
    return [Table(_COLUMNS, rows, _CAPTION), *plots] if rows else []


def _get_next_origin(site: SiteForecaster) -> int:
    return site.series.raw_end_index + resolve_latency_steps(site.series, None)


def _describe_effect(contribution: CovariateContribution, is_pv: bool) -> str:
    terms = contribution.terms
    if not terms:
        return "not used"
    is_proportional = is_pv or any(term.gain == "profile" for term in terms)
    traits = {
        "nonlinear": any(term.transform != "linear" for term in terms),
        "proportional to the usual power": is_proportional,
        "depends on the time of day": any(term.gain in ("around_hour", "from_hour") for term in terms),
        "depends on the type of day": any(term.is_working_days_only for term in terms),
    }
    labels = [label for label, applies in traits.items() if applies]
    if not labels:
        labels.append(f"{format_number(sum(terms.values()), 'kW')} per unit")
    if (max_lag_s := max(term.lags_s[-1] for term in terms)) > 0:
        labels.append(f"delayed by up to {max_lag_s / 3600:g} h")
    return ", ".join(labels)
