"""`compare`: the federated model against every baseline, on a holdout period at the end of each site's readings."""

import json
import logging
from dataclasses import dataclass
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from commonwatt.coordinator.strategies.custom import register_aggregation_option
from commonwatt.core.local_time import DAY_S
from commonwatt.core.parallel import map_parallel
from commonwatt.core.series import SiteSeries
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError, SettingsError
from commonwatt.evaluation import baselines
from commonwatt.evaluation.backtest_result import BacktestResult, backtest_site, estimate_gain
from commonwatt.evaluation.gain_split import GainSplit, split_gain
from commonwatt.evaluation.significance import GainEstimate
from commonwatt.evaluation.verdict import build_backtest_verdict
from commonwatt.forecasting.loading import build_forecasters
from commonwatt.forecasting.neighbors.setup import connect_neighbors
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.readings import Sources, read_sites, truncate_series
from commonwatt.settings import resolve_settings
from commonwatt.settings.exchange import DEFAULT_MIN_COHORT, ExchangeSettings
from commonwatt.settings.forecast import CompareSettings
from commonwatt.training.run import Run
from commonwatt.training.simulation import ProgressCallback, train

log = logging.getLogger("commonwatt")

_HOLDOUT_FRACTION = 0.25
_MAX_HOLDOUT_DAYS = 60


@dataclass(frozen=True, repr=False)
class Comparison:
    run: Run
    """The federated run, trained without the holdout period."""
    forecasters: list[SiteForecaster]
    results: list[BacktestResult]
    compare_settings: CompareSettings

    @property
    def verdict(self) -> str:
        return str(build_backtest_verdict(self.results, self.run.summary.kept_round))

    @property
    def split(self) -> GainSplit:
        """The gain over training alone across the sites, and its parts."""
        return split_gain(self.results)

    @property
    def table(self) -> pl.DataFrame:
        """A row for each site and baseline. `gain` is the federated model's RMSE skill against that baseline.

        The rows of the baseline "local" also have the parts of that gain.
        """
        rows = [
            {
                "site": result.series.info.name,
                "rival": baseline,
                "days": result.day_count,
                "rmse_kw": result.rmse_kw,
                "rival_rmse_kw": result.compute_baseline_rmse_kw(baseline),
                **_build_gain_columns(estimate),
                **_build_part_columns(split_gain([result]) if baseline == "local" else GainSplit(None, None, None)),
            }
            for result in self.results
            for baseline in baselines.BASELINE_LABELS
            if (estimate := estimate_gain([result], baseline))
        ]
        types = {name: pl.Float64 if "gain" in name else pl.String for name in _build_part_columns(self.split)}
        return pl.DataFrame(rows, schema_overrides=types).fill_nan(None)

    def to_json(self) -> str:
        split = self.split
        overall = _build_gain_columns(split.total) | _build_part_columns(split)
        return json.dumps({"verdict": self.verdict, **overall, "sites": self.table.to_dicts()}, indent=1)

    def __repr__(self) -> str:
        return f"Comparison({self.verdict!r})"


def compare(
    readings: Sources,
    holdout: timedelta | str | None = None,
    latency: timedelta | str | None = None,
    preset: str | None = None,
    config: Path | str | None = None,
    on_progress: ProgressCallback | None = None,
    exchange: bool | None = None,
    exchange_min_cohort: int = DEFAULT_MIN_COHORT,
    **settings: Any,
) -> Comparison:
    """Train in federated, local and central mode without the last `holdout` of each site, and backtest on that period.

    `latency`, `exchange` and `exchange_min_cohort` are those of `backtest`, and the other arguments those of `train`.
    """
    compare_settings = CompareSettings.from_values(holdout=holdout, latency=latency)
    exchange_settings = ExchangeSettings.from_values(exchange=exchange, exchange_min_cohort=exchange_min_cohort)
    training_settings = resolve_settings(preset, config, **register_aggregation_option(settings))
    if training_settings.mode != "federated":
        raise SettingsError(f"compare trains in every mode; remove --mode {training_settings.mode}.")
    full_series = read_sites(readings, training_settings)
    training_series = [
        truncate_series(series, _compute_holdout_start_s(series, compare_settings.holdout)) for series in full_series
    ]
    if not any(series.end_index for series in training_series):
        raise ReadingsError("No readings precede the holdout period; give a shorter --holdout, or more readings.")
    run = train(training_series, on_progress=on_progress, **training_settings.model_dump())
    forecasters = connect_neighbors(build_forecasters(run, full_series), exchange_settings, compare_settings.latency)

    def backtest_holdout(forecaster: SiteForecaster) -> BacktestResult | None:
        latency_steps = compare_settings.count_latency_steps(forecaster.series.step_s)
        return backtest_site(forecaster, latency_steps, unseen_only=True)

    optional_results = map_parallel(backtest_holdout, forecasters)
    results = [result for result in optional_results if result]
    if not results:
        raise ReadingsError("No site has readings to test on; give more readings, or a shorter --latency.")
    untested_sites = [
        forecaster.series.info.name
        for forecaster, result in zip(forecasters, optional_results, strict=True)
        if not result
    ]
    if untested_sites:
        log.warning(f"Skipped the sites with no readings to test on: {format_name_list(untested_sites)}.")
    baselines.add_retrained_baseline(results, training_settings, "local", on_progress)
    baselines.add_retrained_baseline(results, training_settings, "central", on_progress)
    if find_spec("lightgbm"):
        baselines.add_lightgbm_baseline(results)
    else:
        log.warning("Skipped the LightGBM baseline, because lightgbm is not installed; install the extra 'baselines'.")
    return Comparison(run, forecasters, results, compare_settings)


def _build_gain_columns(estimate: GainEstimate | None, prefix: str = "") -> dict[str, float | str | None]:
    values = (estimate.gain, estimate.low, estimate.high) if estimate else (np.nan,) * 3
    columns = {
        f"{prefix}{name}": None if np.isnan(value) else value
        for name, value in zip(("gain", "gain_low", "gain_high"), values, strict=True)
    }
    return {**columns, f"{prefix}finding": estimate.outcome if estimate else None}


def _build_part_columns(split: GainSplit) -> dict[str, float | str | None]:
    weights_columns = _build_gain_columns(split.shared_weights, "shared_weights_")
    return weights_columns | _build_gain_columns(split.exchange, "exchange_")


def _compute_holdout_start_s(series: SiteSeries, holdout: timedelta | None) -> int:
    """Return the Unix time at which the holdout starts. Its default length depends on the span of the readings."""
    first_index = int(np.isfinite(series.power_kw).argmax()) if series.end_index else 0
    span_s = (series.end_index - first_index) * series.step_s
    holdout_s = holdout.total_seconds() if holdout else min(_HOLDOUT_FRACTION * span_s, _MAX_HOLDOUT_DAYS * DAY_S)
    return series.start_s + series.end_index * series.step_s - int(holdout_s)
