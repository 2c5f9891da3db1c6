"""What each covariate contributes to a site's forecasts, by forecasting again without it."""

from dataclasses import dataclass, replace

import numpy as np

from commonwatt.core import metrics
from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.evaluation.backtest_result import BacktestResult, sample_origins
from commonwatt.forecasting.covariates.fit_cache import get_covariate_fit
from commonwatt.forecasting.covariates.terms import Term
from commonwatt.forecasting.site_forecaster import SiteForecaster

_MAX_ORIGIN_LEAD_PAIRS = 6000


@dataclass(frozen=True)
class CovariateContribution:
    name: str
    is_future: bool
    terms: dict[Term, float]
    """Today's terms and their coefficients; empty if the covariate has no significant effect."""
    relative_rmse_increase: float | None
    """The backtest's RMSE without the covariate over that with it, minus 1; None without a backtest."""
    contribution_kw: Floats | None
    """The next forecast with the covariate minus that without it, shape [lead]; None if it has no terms."""


def compute_covariate_contributions(
    site: SiteForecaster, result: BacktestResult | None, next_origin: int
) -> list[CovariateContribution]:
    """Return one entry per covariate. Only those that the backtest or the next forecast uses cost a forecast."""
    series, fit = site.series, get_covariate_fit(site.delivery.usable)
    origins: Ints = np.array([next_origin])
    if result:
        rows = sample_origins(np.arange(len(result.origins)), site.horizon, _MAX_ORIGIN_LEAD_PAIRS)
        origins = result.origins[rows]
    first_anchors = site.find_anchors(origins[:1], result.latency_steps if result else None)
    first_day = series.get_times_s(first_anchors)[0] // DAY_S - series.start_s // DAY_S
    used_names = {
        fit.terms[column].covariate for column in np.flatnonzero(fit.coefficients[max(first_day, 0) :].any(0))
    }
    contributions = []
    for name, covariate in sorted(series.covariates.items()):
        latest = zip(fit.terms, fit.coefficients[-1].tolist(), strict=True)
        terms = {term: coefficient for term, coefficient in latest if coefficient and term.covariate == name}
        increase, contribution_kw = 0.0 if result else None, None
        if name in used_names or terms:
            others = {other: values for other, values in series.covariates.items() if other != name}
            ablated = site.with_series(replace(series, covariates=others))
            if result:
                ablated_kw = ablated.predict(origins, result.latency_steps, ())[..., 0]
                rmses_kw = (
                    metrics.compute_rmse(kw, result.actual_kw[rows]) for kw in (ablated_kw, result.mean_kw[rows])
                )
                increase = -metrics.compute_skill(*rmses_kw)
            if terms:
                with_kw, without_kw = (
                    each.predict(np.array([next_origin]), None, ())[0, :, 0] for each in (site, ablated)
                )
                contribution_kw = with_kw - without_kw
        contributions.append(CovariateContribution(name, covariate.is_future, terms, increase, contribution_kw))
    return contributions
