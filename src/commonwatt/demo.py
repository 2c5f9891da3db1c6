"""The demo: generate a small town, train it, forecast, and write the report."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import polars as pl

from commonwatt.core.series import WEATHER_VARIABLES
from commonwatt.core.table_output import write_table
from commonwatt.forecasting import forecast
from commonwatt.reporting.report import report
from commonwatt.synthetic import BRUSSELS, generate_feeders, generate_rooftops
from commonwatt.training.run import check_run_directory
from commonwatt.training.simulation import ProgressCallback, train

_START_DATE = "2025-03-31"
_TOTAL_DAYS = 120
_TEST_DAYS = 22
_FUTURE_HOURS = 14
"""The readings end this long before the last midnight, so the next forecast starts at 10:00."""
_HORIZON = "2h"
_FEEDER_NAMES = {"f1_apartments": "apartments", "f4_high_pv": "solar_street", "f5_electric_heating": "heat_pumps"}
_ROOFTOP_NAMES = {
    f"building_{number:02}": f"{name}_roof"
    for number, name in enumerate(["bakery", "school", "depot", "pool", "market", "library", "clinic"], 1)
}
_LATE_SITES = ["bakery_roof", "library_roof", "solar_street"]
_LATENCY_HOURS = 24
_FAULTY_SITE = "school_roof"
_FAULT_DAYS = 10
_COLD_START_SITES = ["bakery_roof", "heat_pumps"]
_COLD_START_DAYS = 14


def run_demo(output_directory: Path, on_progress: ProgressCallback | None = None) -> str:
    """Write the readings, the run, a forecast and `report.html` to `output_directory`, and return the verdict."""
    run_directory = output_directory / "demo-run"
    sites_path = output_directory / "demo-sites.csv"
    check_run_directory(run_directory)
    readings, sites = _generate_demo_data()
    write_table(readings, output_directory / "demo-readings.csv")
    write_table(sites, sites_path)
    training_readings = readings.filter(_is_before_last_days(_TEST_DAYS))
    run = train(training_readings, run_directory, on_progress=on_progress, sites=sites_path, horizon=_HORIZON)
    write_table(forecast(run, readings), output_directory / "demo-forecast.csv")
    return report(run, readings, out=output_directory / "report.html", on_progress=on_progress)


def _generate_demo_data() -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the readings and the sites table of three feeders near their limits and a group of seven rooftops.

    `_FAULTY_SITE` loses a third of its output, and `_COLD_START_SITES` have only `_COLD_START_DAYS` of training data.
    """
    # With equal arguments the generators sample the same regional weather. Small clouds and load noise are per site.
    town: dict[str, Any] = {"days": _TOTAL_DAYS, "start": _START_DATE, "step_minutes": 30, "place": BRUSSELS}
    feeders = generate_feeders(400, forecast_weather=True, **town)
    rooftops = generate_rooftops(len(_ROOFTOP_NAMES), forecast_weather=True, **town)
    site, power_kw = pl.col("site"), pl.col("power_kw")
    renamed_site = site.replace_strict(_FEEDER_NAMES | _ROOFTOP_NAMES, default=None)
    readings, sites = (
        pl.concat(tables, how="diagonal_relaxed").with_columns(renamed_site)
        for tables in zip(feeders, rooftops, strict=True)
    )
    is_late = site.is_in(_LATE_SITES)
    has_arrived = _is_before_last_days(_FUTURE_HOURS / 24) & (
        ~is_late | _is_before_last_days((_FUTURE_HOURS + _LATENCY_HOURS) / 24)
    )
    # The sites have a weather forecast, and no sensors.
    readings = readings.drop(WEATHER_VARIABLES).with_columns(pl.when(has_arrived).then(power_kw))
    is_faulty = (site == _FAULTY_SITE) & ~_is_before_last_days(_FAULT_DAYS)
    readings = readings.drop_nulls("site").with_columns(pl.when(is_faulty).then(power_kw * 2 / 3).otherwise(power_kw))
    readings = readings.remove(site.is_in(_COLD_START_SITES) & _is_before_last_days(_TEST_DAYS + _COLD_START_DAYS))
    limits = (
        readings.filter(site.is_in(list(_FEEDER_NAMES.values())))
        .group_by("site")
        .agg(
            limit_kw=power_kw.quantile(0.97).round(),
            backfeed_limit_kw=pl.when(power_kw.quantile(0.1) < 0).then(-power_kw.quantile(0.03).round()),
        )
    )
    sites = sites.drop_nulls("site").join(limits, on="site", how="left")
    group = pl.when(pl.col("kind") == "pv").then(pl.lit("rooftops"))
    latency = pl.when(is_late).then(pl.lit(f"{_LATENCY_HOURS}h"))
    return readings.with_columns(pl.selectors.float().round(3)), sites.with_columns(group=group, latency=latency)


def _is_before_last_days(day_count: float) -> pl.Expr:
    return pl.col("timestamp") <= pl.col("timestamp").max() - timedelta(days=day_count)
