"""A fleet of single meters for the live benchmarks."""

from dataclasses import dataclass
from datetime import timedelta

import polars as pl
from script_utils import measure_command_s

STEP = timedelta(minutes=30)
HELD_OUT_PERIOD = timedelta(days=7)


@dataclass(frozen=True)
class MeterFleet:
    readings: pl.DataFrame
    sites: pl.DataFrame

    @property
    def training_end(self):
        """A UTC midnight, so that the last half day of readings lies within one UTC day."""
        return self.readings.select(pl.col("timestamp").max().dt.truncate("1d")).item() - HELD_OUT_PERIOD

    def select_readings(self, hidden_count):
        """Return the readings without each site's last `hidden_count`."""
        return self.readings.filter(pl.col("timestamp") <= pl.col("timestamp").max() - hidden_count * STEP)

    def sample_sites(self, count):
        """Return `count` evenly spaced sites."""
        sites = self.sites.gather_every(max(len(self.sites) // count, 1)).head(count)
        return MeterFleet(self.readings.join(sites, on="site", how="semi"), sites)

    def train(self, directory, train_options, source_directory=None):
        """Train a day-ahead run in `directory`, and return its path."""
        directory.mkdir(parents=True, exist_ok=True)
        self.sites.write_csv(directory / "sites.csv")
        self.readings.filter(pl.col("timestamp") < self.training_end).write_parquet(directory / "training.parquet")
        options = "--sites", directory / "sites.csv", "--horizon", "24h", "--out", directory / "run", *train_options
        measure_command_s(["train", directory / "training.parquet", *options], source_directory)
        return directory / "run"


def read_meter_fleet(suite_directory):
    """Make a site of each half-hourly meter of a suite, with the metadata of its feeder."""
    rows = pl.read_parquet(suite_directory / "readings.parquet").with_columns(pl.col("meter").cast(pl.String))
    power_kw = pl.col("power_kw") if "power_kw" in rows.columns else 2 * pl.col("energy_kwh")
    feeders = pl.read_csv(suite_directory / "sites.csv").select("site", "kind", "latitude", "longitude", "timezone")
    sites = rows.select("site", "meter").unique().join(feeders, on="site").drop("site").rename({"meter": "site"})
    readings = rows.select(pl.col("timestamp").dt.convert_time_zone("UTC"), site="meter", power_kw=power_kw)
    return MeterFleet(readings, sites.sort("site"))
