"""The entry point `score`: errors of any table in the forecast format, by site and lead."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from commonwatt.core import metrics
from commonwatt.core.arrays import Floats
from commonwatt.core.series import SiteSeries
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError
from commonwatt.evaluation.forecast_tables import ForecastTable, load_forecast_table
from commonwatt.forecasting.lookback import get_actual_kw
from commonwatt.forecasting.output_limits import compute_pv_ceiling_kw
from commonwatt.model.persistence import forecast_persistence
from commonwatt.readings import Sources, read_sites
from commonwatt.settings.inputs import InputSettings
from commonwatt.settings.output import get_unit_scale, is_energy_unit

log = logging.getLogger("commonwatt")


def score(forecasts: Any, readings: Sources, **inputs: Any) -> pl.DataFrame:
    """Score `forecasts`, a CSV, JSON or Parquet file or a frame, against `readings`, which `inputs` say how to read.

    Each site has a row over all leads, whose `lead_h` is null, and a row for each lead. Intervals without a reading
    or a forecast are left out, as are a PV site's nights. Skill is relative to persistence from the same readings.
    Errors are those of the mean power in kW, whatever the unit of `forecasts`.
    """
    forecast_table = load_forecast_table(forecasts)
    if forecast_table.name_column != "site":
        raise ReadingsError("Readings belong to sites; to score a group, rename group to site and pass its total.")
    if "scenario" in forecast_table.rows.columns:
        raise ReadingsError("Scenarios have no mean or quantiles to score; forecast without --scenarios.")
    tables = forecast_table.rows.partition_by("site", as_dict=True, include_key=False)
    sites = {series.info.name: series for series in read_sites(readings, InputSettings.from_values(**inputs))}
    rows = [
        row
        for (name,), table in tables.items()
        if name in sites
        for row in _score_site(replace(forecast_table, rows=table), sites[name])
    ]
    scored_names = {row["site"] for row in rows}
    unscored = format_name_list([name for (name,) in tables if name not in scored_names])
    if not rows:
        raise ReadingsError(f"No reading matches a forecast of {unscored}; check the site names and the period.")
    if unscored:
        log.warning(f"No reading matches a forecast of {unscored}.")
    return pl.DataFrame(rows, schema_overrides={"lead_h": pl.Float64}).fill_nan(None)


def _score_site(forecasts: ForecastTable, series: SiteSeries) -> list[dict[str, Any]]:
    table, name, step_s = forecasts.rows, series.info.name, series.step_s
    origin_s, time_s = table["origin"].to_numpy(), table["timestamp"].to_numpy()
    first_targets, remainders_s = np.divmod(time_s - series.start_s, step_s)
    has_ends = "end" in table.columns
    duration_s = table["end"].to_numpy() - time_s if has_ends else np.full(len(table), step_s)
    is_coarser = not has_ends and np.gcd.reduce(np.diff(np.unique(time_s - origin_s))) > step_s
    if remainders_s.any() or (duration_s % step_s).any() or is_coarser:
        raise ReadingsError(
            f"The forecasts of site {name!r} do not have the {step_s // 60}-minute intervals of its readings; give "
            "--step the forecasts' step if that is longer, or forecast at a multiple of the readings' step."
        )
    age_h = table["data_age_h"].fill_null(0).to_numpy() if "data_age_h" in table.columns else np.zeros(1)
    known_ends = (origin_s - np.round(age_h * 3600).astype(int) - series.start_s) // step_s
    anchors, lengths = np.minimum(known_ends, first_targets) - 1, duration_s // step_s
    is_covered = (anchors >= 0) & (first_targets + lengths <= len(series.power_kw))
    if not is_covered.any():
        return []
    # A row spans one or more intervals of the readings. `targets` holds those of all rows, each row's from its offset.
    lengths = lengths[is_covered]
    offsets = lengths.cumsum() - lengths
    targets = (first_targets[is_covered] - offsets).repeat(lengths) + np.arange(lengths.sum())
    anchors = anchors[is_covered].repeat(lengths)

    def average_by_row(values: Floats) -> Floats:
        return np.add.reduceat(values[:, 0].astype(float), offsets) / lengths

    scale = get_unit_scale(forecasts.unit) * (3600 / duration_s[is_covered] if is_energy_unit(forecasts.unit) else 1)
    table = table.filter(is_covered).with_columns(
        pl.col("forecast", *forecasts.quantile_columns.values()) * pl.lit(scale),
        actual=average_by_row(get_actual_kw(series, targets, 1)),
        persistence=average_by_row(forecast_persistence(series, anchors, (targets - anchors)[:, None])),
        lead_h=(pl.col("timestamp") - pl.col("origin")) / 3600,
    )
    if series.info.kind == "pv":
        table = table.filter(average_by_row(compute_pv_ceiling_kw(series, anchors, targets, 1)) > 0)
    table = table.filter((pl.col("actual") + pl.col("forecast")).is_not_nan())
    parts = [((None,), table), *table.sort("lead_h").group_by("lead_h", maintain_order=True)] if len(table) else []
    return [
        {"site": name, "lead_h": lead_h} | _compute_metrics(part, forecasts.quantile_columns)
        for (lead_h,), part in parts
    ]


def _compute_metrics(table: pl.DataFrame, quantile_columns: dict[float, str]) -> dict[str, Any]:
    """`coverage` is that of the widest interval among the quantile columns, whose nominal value is `interval`."""
    actual_kw, forecast_kw = table["actual"].to_numpy(), table["forecast"].to_numpy()
    rmse_kw = metrics.compute_rmse(forecast_kw, actual_kw)
    scores = {
        "count": len(table),
        "rmse_kw": rmse_kw,
        "mae_kw": metrics.compute_mae(forecast_kw, actual_kw),
        "bias_kw": metrics.compute_bias(forecast_kw, actual_kw),
        "skill": metrics.compute_skill(rmse_kw, metrics.compute_rmse(table["persistence"].to_numpy(), actual_kw)),
    }
    quantiles_kw = {level: table[name].to_numpy() for level, name in quantile_columns.items()}
    if quantiles_kw:
        losses_kw = [metrics.compute_pinball_loss(values, actual_kw, level) for level, values in quantiles_kw.items()]
        scores["pinball_kw"] = float(np.mean(losses_kw))
    if len(quantiles_kw) > 1:
        low, high = min(quantiles_kw), max(quantiles_kw)
        scores["interval"] = round(high - low, 3)
        scores["coverage"] = metrics.compute_coverage(quantiles_kw[low], quantiles_kw[high], actual_kw)
    return scores
