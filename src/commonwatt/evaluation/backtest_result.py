"""A site's forecasts over a test period, with the actuals and the baselines' forecasts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from commonwatt.core import metrics
from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S, to_local_time_s
from commonwatt.core.series import SiteSeries
from commonwatt.evaluation import significance
from commonwatt.forecasting.exceedance import PowerLimit, get_power_limits, predict_with_interval_probabilities
from commonwatt.forecasting.lookback import get_actual_kw
from commonwatt.forecasting.neighbors.detachment import detach_signals
from commonwatt.forecasting.neighbors.forecaster import NeighborForecaster
from commonwatt.forecasting.origins import find_first_backtest_origin
from commonwatt.forecasting.site_forecaster import SiteForecaster, resolve_latency_steps
from commonwatt.model.persistence import forecast_persistence

SCORED_QUANTILE_LEVELS = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)
NO_EXCHANGE = "no_exchange"
"""The key of the forecasts without signals in `baselines_kw`, which only a site with signals has."""
MAX_ORIGIN_LEAD_PAIRS = 30_000
_MAX_TEST_DAYS = 120


@dataclass(frozen=True)
class BacktestResult:
    """The backtest of one site. Arrays of power have shape [origin, lead]."""

    forecaster: SiteForecaster
    origins: Ints
    latency_steps: int
    uses_validation_period: bool
    """Whether the test period includes the one that training used for early stopping and member selection."""
    mean_kw: Floats
    quantiles_kw: dict[float, Floats]
    actual_kw: Floats
    """NaN where there is no reading, and at night for a PV site."""
    exceedance_probabilities: dict[PowerLimit, Floats]
    """By limit, the probability of exceeding it in each interval."""
    baselines_kw: dict[str, Floats]
    """Each baseline's mean forecast, under its key in `baselines.BASELINE_LABELS` or under `NO_EXCHANGE`."""

    @property
    def series(self) -> SiteSeries:
        return self.forecaster.series

    @cached_property
    def local_time_s(self) -> Ints:
        """The local time of each target, shape [origin, lead]."""
        targets = self.origins[:, None] + np.arange(self.forecaster.horizon)
        time_s = self.series.get_times_s(targets.ravel())
        return to_local_time_s(time_s, self.series.info.timezone).reshape(targets.shape)

    @property
    def day_count(self) -> int:
        """The number of local days with a scored reading."""
        return len(self.compute_daily_squared_errors(self.mean_kw))

    @property
    def rmse_kw(self) -> float:
        return metrics.compute_rmse(self.mean_kw, self.actual_kw)

    @property
    def relative_error(self) -> float:
        return metrics.compute_relative_error(self.mean_kw, self.actual_kw)

    @property
    def coverage(self) -> float:
        """The fraction of the readings inside the 80% prediction interval."""
        return metrics.compute_coverage(self.quantiles_kw[0.1], self.quantiles_kw[0.9], self.actual_kw)

    def add_baseline(self, baseline: str, forecaster: SiteForecaster) -> None:
        self.baselines_kw[baseline] = forecaster.predict(self.origins, self.latency_steps, ())[..., 0]

    def compute_baseline_rmse_kw(self, baseline: str) -> float:
        return metrics.compute_rmse(self.baselines_kw[baseline], self.actual_kw)

    def compute_daily_squared_errors(self, baseline_kw: Floats) -> Floats:
        """Return the sums of squared errors of each local day with a reading, shape [day, (model, baseline)]."""
        is_observed = ~np.isnan(self.actual_kw)
        _, day_indices = np.unique(self.local_time_s[is_observed] // DAY_S, return_inverse=True)
        squared_errors = (
            np.square((forecast_kw - self.actual_kw)[is_observed], dtype=np.float64)
            for forecast_kw in (self.mean_kw, baseline_kw)
        )
        return np.column_stack([np.bincount(day_indices, values) for values in squared_errors])


def estimate_gain(results: Sequence[BacktestResult], baseline: str) -> significance.GainEstimate | None:
    """Return the gain over `baseline` across the `results` that have it, or None if none does."""
    daily_errors_by_site = [
        result.compute_daily_squared_errors(result.baselines_kw[baseline])
        for result in results
        if baseline in result.baselines_kw
    ]
    return significance.bootstrap_gain(daily_errors_by_site) if daily_errors_by_site else None


def select_test_origins(
    forecaster: SiteForecaster, latency_steps: int | None, max_pair_count: int, *, unseen_only: bool = False
) -> tuple[Ints, bool]:
    """Return a sample of the origins after the training period, and whether it includes the validation period.

    It does if those cover less than `significance.MIN_TEST_DAYS`, unless `unseen_only` is set.
    """
    series = forecaster.series
    first_origin = find_first_backtest_origin(forecaster)
    min_test_steps = significance.MIN_TEST_DAYS * DAY_S // series.step_s
    validation_start_s = forecaster.model.held_out_from_s
    uses_validation_period = False
    if series.end_index - first_origin < min_test_steps and validation_start_s is not None and not unseen_only:
        first_origin = max((validation_start_s - series.start_s) // series.step_s, 1)
        uses_validation_period = True
    first_origin = max(first_origin, series.end_index - _MAX_TEST_DAYS * DAY_S // series.step_s)
    origins = sample_origins(np.arange(first_origin, series.end_index), forecaster.horizon, max_pair_count)
    return origins[forecaster.find_anchors(origins, latency_steps) >= 0], uses_validation_period


def backtest_site(
    forecaster: SiteForecaster,
    latency_steps: int | None,
    *,
    unseen_only: bool = False,
    max_pair_count: int = MAX_ORIGIN_LEAD_PAIRS,
) -> BacktestResult | None:
    """Backtest `forecaster` at the origins of `select_test_origins`. Return None if no reading can be scored."""
    series, horizon = forecaster.series, forecaster.horizon
    latency_steps = resolve_latency_steps(series, latency_steps)
    origins, uses_validation_period = select_test_origins(
        forecaster, latency_steps, max_pair_count, unseen_only=unseen_only
    )
    if not len(origins):
        return None

    anchors = forecaster.find_anchors(origins, latency_steps)
    actual_kw = get_actual_kw(series, origins, horizon)
    if series.info.kind == "pv":
        actual_kw[forecaster.compute_upper_bound_kw(anchors, origins) <= 0] = np.nan
    if np.isnan(actual_kw).all():
        return None

    if limits := get_power_limits(series.info):
        forecasts_kw, probabilities = predict_with_interval_probabilities(
            forecaster, limits, origins, latency_steps, SCORED_QUANTILE_LEVELS
        )
    else:
        forecasts_kw, probabilities = forecaster.predict(origins, latency_steps, SCORED_QUANTILE_LEVELS), np.empty(0)
    mean_kw, *quantiles_kw = np.moveaxis(forecasts_kw, 2, 0)
    persistence_kw = forecast_persistence(series, anchors, forecaster.compute_leads(origins, anchors))
    result = BacktestResult(
        forecaster=forecaster,
        origins=origins,
        latency_steps=latency_steps,
        uses_validation_period=uses_validation_period,
        mean_kw=mean_kw,
        quantiles_kw=dict(zip(SCORED_QUANTILE_LEVELS, quantiles_kw, strict=True)),
        actual_kw=actual_kw,
        exceedance_probabilities=dict(zip(limits, probabilities, strict=True)),
        baselines_kw={"persistence": persistence_kw},
    )
    if isinstance(forecaster, NeighborForecaster):
        result.add_baseline(NO_EXCHANGE, detach_signals(forecaster))
    return result


def sample_origins(origins: Ints, horizon: int, max_origin_lead_pairs: int) -> Ints:
    """Return a sorted, reproducible sample of at most `max_origin_lead_pairs // horizon` of `origins`.

    It has one random origin from each of that many equal parts. A regular stride would tie each lead to certain times
    of day, and a simple random sample would cover the days unevenly.
    """
    count = max_origin_lead_pairs // horizon
    if count >= len(origins):
        return origins
    edges = np.arange(count + 1) * len(origins) // max(count, 1)
    return origins[np.random.default_rng(0).integers(edges[:-1], edges[1:])]
