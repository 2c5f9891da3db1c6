"""Conversion of a forecast table from kW to another unit of power, or to the energy of each interval."""

import polars as pl

from commonwatt.settings.output import get_unit_scale, is_energy_unit


def convert_unit(table: pl.DataFrame, unit: str, step_s: int) -> pl.DataFrame:
    """Rename and scale the `_kw` columns of `table`, whose times are in microseconds.

    Energy comes with the column `end`, which is `step_s` after `timestamp` unless `table` has it.
    """
    if unit == "kW":
        return table
    scale = pl.lit(1 / get_unit_scale(unit), pl.Float64)
    names = {name: name.removesuffix("kw") + unit.lower() for name in table.columns if name.endswith("_kw")}
    if is_energy_unit(unit):
        if "end" not in table.columns:
            ends_us = (table["timestamp"] + step_s * 10**6).alias("end")
            table = table.clone().insert_column(table.get_column_index("timestamp") + 1, ends_us)
        scale *= (pl.col("end") - pl.col("timestamp")) / (3600 * 10**6)
        names = {name: new_name.replace("power_", "energy_") for name, new_name in names.items()}
    return table.with_columns((pl.col(*names) * scale).cast(pl.Float32)).rename(names)
