"""The gain over a site alone, split into the parts of the shared weights and of the neighbor exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from commonwatt.evaluation.backtest_result import NO_EXCHANGE, BacktestResult, backtest_site, estimate_gain
from commonwatt.evaluation.significance import GainEstimate, bootstrap_gain
from commonwatt.forecasting.site_forecaster import SiteForecaster


@dataclass(frozen=True)
class GainSplit:
    """The parts compound: `1 - total` is `(1 - shared_weights) * (1 - exchange)`."""

    total: GainEstimate | None
    """The forecasts against training alone, which has no signals. None without that baseline."""
    shared_weights: GainEstimate | None
    """The forecasts without signals against training alone. None without that baseline."""
    exchange: GainEstimate | None
    """The forecasts against those without signals. None if no site has signals."""


def split_gain(results: Sequence[BacktestResult]) -> GainSplit:
    """Split the gain of those `results` that have the baseline "local", or of all of them if none has."""
    results = [result for result in results if "local" in result.baselines_kw] or results
    total = estimate_gain(results, "local")
    if not any(NO_EXCHANGE in result.baselines_kw for result in results):
        return GainSplit(total, total, None)
    no_exchange_results = [
        replace(result, mean_kw=result.baselines_kw.get(NO_EXCHANGE, result.mean_kw)) for result in results
    ]
    exchange_errors = [
        result.compute_daily_squared_errors(no_exchange.mean_kw)
        for result, no_exchange in zip(results, no_exchange_results, strict=True)
    ]
    return GainSplit(total, estimate_gain(no_exchange_results, "local"), bootstrap_gain(exchange_errors))


def measure_site_gain(forecaster: SiteForecaster) -> GainSplit | None:
    """Return a deployed site's split on its readings after training, or None if it has none.

    This trains nothing: the site alone is the ensemble of its stored members that use no shared weights.
    """
    result = backtest_site(forecaster.without_members(), None, unseen_only=True)
    if result is None:
        return None
    model = forecaster.model
    members = model.get_local_members()
    if members and forecaster.settings.mode == "federated":
        result.add_baseline(
            "local", SiteForecaster(replace(model, members=members), result.series, forecaster.settings)
        )
    return split_gain([result])
