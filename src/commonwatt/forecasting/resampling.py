"""Forecast rows at an output step on the local clock.

Means average exactly. Quantiles do not, because errors partly cancel over time, so those of a longer interval come from
the averaged sample paths.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.forecasting.exceedance import get_power_limits
from commonwatt.forecasting.groups import AnyForecaster
from commonwatt.forecasting.output_grid import MAX_CLOCK_CHANGE_S, average_between_edges, compute_local_edges_s
from commonwatt.forecasting.scenarios import sample_scenarios_kw
from commonwatt.forecasting.site_forecaster import iter_origin_chunks
from commonwatt.forecasting.validation.status import format_status_column

_PATH_COUNT = 400
_MAX_PATH_VALUES_PER_CHUNK = 2**23


@dataclass(frozen=True)
class OutputIntervals:
    """The output intervals of each origin. The first starts at the origin, and the last completes the horizon."""

    forecaster: AnyForecaster
    """With a horizon that covers the intervals. It does not depend on the origins, so a backtest equals live use."""
    origins: Ints
    edges_s: list[Ints]

    @classmethod
    def create(cls, forecaster: AnyForecaster, origins: Ints, step_s: int, is_day_ahead: bool) -> "OutputIntervals":
        series, horizon_s = forecaster.series, forecaster.horizon * forecaster.series.step_s
        all_edges_s = []
        for start_s in series.get_times_s(origins).tolist():
            end_s = start_s + horizon_s
            if is_day_ahead:
                start_s, end_s = compute_local_edges_s(start_s, end_s, DAY_S, series.info.timezone)[1:3]
            all_edges_s.append(np.maximum(compute_local_edges_s(start_s, end_s, step_s, series.info.timezone), start_s))
        if not is_day_ahead:
            margin_s = step_s + (MAX_CLOCK_CHANGE_S if 3600 % step_s else 0)
            forecaster = forecaster.with_horizon(timedelta(seconds=horizon_s + margin_s))
        return cls(forecaster, origins, all_edges_s)

    def get_edges(self, row: int) -> Floats:
        """Return the edges of the origin at index `row` as fractional leads."""
        series = self.forecaster.series
        return (self.edges_s[row] - series.start_s) / series.step_s - self.origins[row]

    def compute_requested_mask(self) -> Bools:
        """Return which leads [origin, lead] overlap an output interval."""
        bounds = np.array([self.get_edges(row)[[0, -1]] for row in range(len(self.origins))])
        leads = np.arange(self.forecaster.horizon)
        return (leads + 1 > bounds[:, :1]) & (leads < bounds[:, 1:])


def resample_forecast_rows(
    table: pl.DataFrame, intervals: OutputIntervals, latency_steps: int | None, column_by_level: dict[float, str]
) -> pl.DataFrame:
    """Convert `table`, which has a row for each origin and lead of `intervals.forecaster`, to the output intervals."""
    forecaster, origins = intervals.forecaster, intervals.origins
    limits = get_power_limits(forecaster.series.info)
    averaged_columns: list[str] = [name for name in ("forecast_kw", "actual_kw") if name in table.columns]
    probability_columns = [f"{limit.column}{suffix}" for limit in limits for suffix in ("", "_any")]
    native = {
        name: table[name].to_numpy().reshape(len(origins), -1)
        for name in (*averaged_columns, *column_by_level.values(), *probability_columns)
    }
    status_flags = forecaster.compute_status(origins, latency_steps)
    all_spans = [_get_lead_spans(intervals.get_edges(row)) for row in range(len(origins))]
    needs_paths = any((ends - starts > 1).any() for starts, ends in all_spans)
    path_iterator = _iter_paths_kw(forecaster, origins, latency_steps)
    parts: list[dict[str, np.ndarray]] = []
    for row, (starts, ends) in enumerate(all_spans):
        edges = intervals.get_edges(row)
        part: dict[str, np.ndarray] = {
            name: average_between_edges(native[name][row], edges) for name in averaged_columns
        }
        part |= {"source_row": row * forecaster.horizon + starts}
        part |= {"status": _reduce_spans(np.bitwise_or, status_flags[row], starts, ends)}
        if needs_paths:
            paths_kw = next(path_iterator)
            quantiles_kw = np.quantile(average_between_edges(paths_kw, edges), [*column_by_level], 0, method="hazen")
            for name, values_kw in zip(column_by_level.values(), quantiles_kw, strict=True):
                part[name] = np.where(ends - starts > 1, values_kw, native[name][row, starts])
            for limit in limits:
                is_exceeded = limit.sign * paths_kw > limit.sign * limit.power_kw
                probabilities = native[limit.column][row]
                upper_bounds = _reduce_spans(np.add, probabilities, starts, ends)
                part[limit.column] = np.clip(
                    _reduce_spans(np.logical_or, is_exceeded, starts, ends).mean(0),
                    _reduce_spans(np.maximum, probabilities, starts, ends),
                    np.minimum(upper_bounds, native[f"{limit.column}_any"][row, 0]),
                )
        parts.append(part)
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    table = table[columns.pop("source_row")].with_columns(
        format_status_column(columns.pop("status")),
        *(pl.Series(name, values, pl.Float32, nan_to_null=True) for name, values in columns.items()),
    )
    return _set_intervals(table, intervals.edges_s)


def resample_scenario_rows(table: pl.DataFrame, intervals: OutputIntervals) -> pl.DataFrame:
    """Convert `table`, which has a row for each scenario and lead of one origin, to the output intervals."""
    horizon, edges = intervals.forecaster.horizon, intervals.get_edges(0)
    paths_kw = average_between_edges(table["power_kw"].to_numpy().reshape(-1, horizon), edges)
    table = table[np.arange(0, len(table), horizon).repeat(len(edges) - 1)]
    table = table.with_columns(power_kw=paths_kw.ravel().astype(np.float32))
    return _set_intervals(table, intervals.edges_s * len(paths_kw))


def _iter_paths_kw(forecaster: AnyForecaster, origins: Ints, latency_steps: int | None) -> Iterator[Floats]:
    """Yield the sample paths [path, lead] of each origin."""
    leads = np.arange(forecaster.horizon)
    for rows in iter_origin_chunks(len(origins), len(leads) * _PATH_COUNT, _MAX_PATH_VALUES_PER_CHUNK):
        yield from sample_scenarios_kw(forecaster, origins[rows], latency_steps, leads, _PATH_COUNT)


def _get_lead_spans(edges: Floats) -> tuple[Ints, Ints]:
    """Return the first lead that each interval between `edges` overlaps, and the lead after its last."""
    return np.floor(edges[:-1]).astype(int), np.ceil(edges[1:]).astype(int)


def _reduce_spans(ufunc: np.ufunc, values: np.ndarray, starts: Ints, ends: Ints) -> np.ndarray:
    """Reduce `values[..., start:end]` for each pair of `starts` and `ends`. The spans may overlap."""
    padded = np.concatenate([values, values[..., -1:]], axis=-1)  # `reduceat` needs each end to be a valid index.
    return ufunc.reduceat(padded, np.stack([starts, ends], 1).ravel(), axis=-1)[..., ::2]


def _set_intervals(table: pl.DataFrame, all_edges_s: Sequence[Ints]) -> pl.DataFrame:
    starts_us, ends_us = (
        np.concatenate([edges_s[bounds] for edges_s in all_edges_s]) * 10**6 for bounds in (slice(-1), slice(1, None))
    )
    table = table.with_columns(timestamp=starts_us)
    return table.insert_column(table.get_column_index("timestamp") + 1, pl.Series("end", ends_us))
