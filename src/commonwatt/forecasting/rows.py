"""A forecaster's forecasts as arrays, and their conversion to table rows for many forecasters at once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.labels import gather_labels
from commonwatt.forecasting.exceedance import predict_with_exceedances
from commonwatt.forecasting.groups import AnyForecaster, GroupForecaster
from commonwatt.forecasting.lookback import get_actual_kw
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.forecasting.validation.status import format_status_column

_NULLABLE_COLUMNS = ("data_age_h", "actual_kw")


def format_quantile_column(level: float) -> str:
    return f"q{round(level * 100, 1):g}_kw"


@dataclass(frozen=True)
class ForecastRows:
    forecaster: AnyForecaster
    origins: Ints
    anchors: Ints
    forecasts_kw: Floats
    """[origin, lead, (mean, *levels)]"""
    flags: Ints
    """[origin, lead]"""
    extra_columns: dict[str, np.ndarray]
    is_requested: Bools | bool

    def get_layout(self) -> Hashable:
        """Return a value that is equal for the rows that `tabulate_rows` can take together."""
        return self.forecaster.series.step_s, self.forecaster.horizon, *self.extra_columns


def compute_rows(
    forecaster: AnyForecaster,
    origins: Ints,
    latency_steps: int | None,
    levels: Sequence[float],
    includes_actuals: bool = False,
    is_requested: Bools | bool = True,
) -> ForecastRows:
    """The any-time probabilities cover the leads in the mask `is_requested` [origin, lead]."""
    series, horizon = forecaster.series, forecaster.horizon
    extra_columns: dict[str, np.ndarray] = {}
    if isinstance(forecaster, GroupForecaster):
        extra_columns["sites"] = np.full(len(origins) * horizon, len(forecaster.sites))
        extra_columns["kind"] = np.full(len(origins) * horizon, forecaster.kind)
    forecasts_kw, exceedances = predict_with_exceedances(forecaster, origins, latency_steps, levels, is_requested)
    for exceedance in exceedances:
        extra_columns[exceedance.limit.column] = exceedance.interval_probability.ravel()
        extra_columns[f"{exceedance.limit.column}_any"] = exceedance.horizon_probability.repeat(horizon)
    if includes_actuals:
        if isinstance(forecaster, GroupForecaster):
            series = replace(series, power_kw=forecaster.complete_kw)
        extra_columns["actual_kw"] = get_actual_kw(series, origins, horizon).ravel()
    anchors, flags = forecaster.find_anchors(origins, latency_steps), forecaster.compute_status(origins, latency_steps)
    return ForecastRows(forecaster, origins, anchors, forecasts_kw, flags, extra_columns, is_requested)


def tabulate_rows(all_rows: Sequence[ForecastRows], levels: Sequence[float]) -> pl.DataFrame:
    """Return a row for each forecaster, origin and lead. Times are in microseconds."""
    first = all_rows[0].forecaster
    step_s, horizon, origin_counts = first.series.step_s, first.horizon, [len(rows.origins) for rows in all_rows]
    origins, anchors, forecasts_kw, flags = (
        np.concatenate([getattr(rows, name) for rows in all_rows])
        for name in ("origins", "anchors", "forecasts_kw", "flags")
    )
    start_s = np.repeat([rows.forecaster.series.start_s for rows in all_rows], origin_counts)
    issue_indices = origins + (first.issue_delay_steps if isinstance(first, SiteForecaster) else 0)
    data_age_h = np.where(anchors >= 0, (issue_indices - anchors - 1) * step_s / 3600, np.nan).astype(np.float32)
    names = pl.Series([rows.forecaster.series.info.name for rows in all_rows], dtype=pl.String)
    name_indices = np.arange(len(all_rows), dtype=np.uint32).repeat(np.multiply(origin_counts, horizon))
    value_names = "forecast_kw", *map(format_quantile_column, levels)
    name_column = "group" if isinstance(first, GroupForecaster) else "site"
    columns = {
        "origin": ((start_s + issue_indices * step_s) * 10**6).repeat(horizon),
        "timestamp": (((start_s + origins * step_s)[:, None] + np.arange(horizon) * step_s) * 10**6).ravel(),
        **dict(zip(value_names, forecasts_kw.reshape(-1, len(value_names)).T, strict=True)),
        "data_age_h": data_age_h.repeat(horizon),
        **{name: np.concatenate([rows.extra_columns[name] for rows in all_rows]) for name in all_rows[0].extra_columns},
    }
    return pl.DataFrame(
        [
            gather_labels(names.alias(name_column), name_indices),
            *(pl.Series(name, values, nan_to_null=name in _NULLABLE_COLUMNS) for name, values in columns.items()),
            format_status_column(flags),
        ]
    )
