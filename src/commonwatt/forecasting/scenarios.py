"""Scenarios: sample paths whose values are the forecast's quantiles, in the rank order of the copula's paths."""

import math
from collections.abc import Iterable
from datetime import timedelta

import numpy as np
import polars as pl

from commonwatt.core.arrays import Floats, Ints
from commonwatt.errors import SettingsError
from commonwatt.forecasting.groups import AnyForecaster, GroupForecaster
from commonwatt.forecasting.origins import compute_requested_mask
from commonwatt.forecasting.past_errors import GRID_LEVELS, PathSampler
from commonwatt.settings.forecast import ForecastSettings

MAX_SCENARIO_ROWS = 50_000_000


def validate_scenario_count(settings: ForecastSettings, grids: Iterable[tuple[int, int]], max_row_count: int) -> None:
    """Raise `SettingsError` if the scenarios have over `max_row_count` rows.

    `grids` has the step in seconds and the run's horizon in steps of each site or group.
    """
    if not (scenario_count := settings.scenarios):
        return
    period = timedelta(days=1) if settings.day_ahead else settings.horizon
    output_step_s = settings.output_step_s or 0  # The last output interval extends the period by up to this.
    rows_per_scenario = sum(
        math.ceil(
            ((period.total_seconds() if period else horizon * step_s) + output_step_s)
            / min(step_s, output_step_s or step_s)
        )
        for step_s, horizon in grids
    )
    if scenario_count * rows_per_scenario > max_row_count:
        raise SettingsError(
            f"{scenario_count:,} scenarios of {rows_per_scenario:,} rows each exceed the limit of {max_row_count:,} "
            f"rows; ask for at most {max_row_count // rows_per_scenario:,} scenarios, a shorter horizon or fewer sites."
        )


def sample_scenarios_kw(
    forecaster: AnyForecaster, origins: Ints, latency_steps: int | None, leads: Ints, scenario_count: int
) -> Floats:
    """Return sample paths [origin, scenario, lead] at the consecutive `leads`.

    At each lead, the scenarios take the quantiles at the midpoints of `scenario_count` equal ranges of probability.
    """
    sampler = PathSampler(forecaster, origins, latency_steps)
    orders = [sampler.sample_paths(row, leads, scenario_count).argsort(1) for row in range(len(origins))]
    levels = ((np.arange(scenario_count) + 0.5) / scenario_count).clip(GRID_LEVELS[0], GRID_LEVELS[-1])
    quantiles_kw = forecaster.predict(origins, latency_steps, levels.tolist())[:, leads, 1:]
    paths_kw = np.empty_like(quantiles_kw, np.float32)
    np.put_along_axis(paths_kw, np.stack(orders), quantiles_kw, axis=2)
    return paths_kw.swapaxes(1, 2)


def build_scenario_rows(
    forecaster: AnyForecaster, origin: int, latency_steps: int | None, scenario_count: int, is_day_ahead: bool
) -> pl.DataFrame:
    """Return a row for each scenario and lead; with `is_day_ahead`, only for the local day after `origin`."""
    series, origins = forecaster.series, np.array([origin])
    leads = np.flatnonzero(compute_requested_mask(forecaster, origins, is_day_ahead))
    paths_kw = sample_scenarios_kw(forecaster, origins, latency_steps, leads, scenario_count)
    name_column = "group" if isinstance(forecaster, GroupForecaster) else "site"
    return pl.DataFrame(
        {
            name_column: pl.repeat(series.info.name, paths_kw.size, eager=True),
            "origin": (series.get_times_s(origins) * 10**6).repeat(paths_kw.size),
            "scenario": np.arange(scenario_count, dtype=np.int32).repeat(len(leads)),
            "timestamp": np.tile(series.get_times_s(origin + leads) * 10**6, scenario_count),
            "power_kw": paths_kw.ravel(),
        }
    )
