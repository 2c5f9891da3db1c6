"""Train, backtest and forecast on each JAX platform, and compare the times and the results with those of the first.

python benchmarks/devices.py [--platforms cpu cuda] [--sites 16] [--days 180] [options of train]

Each command runs `--repeats` times and the last run is timed, so that compiled code comes from the cache. The daily
fits are deleted before every run, so that no platform reads those of another.
"""

import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import polars as pl
from script_utils import create_parser, measure_command_s, print_header, print_row

from commonwatt.synthetic import generate_rooftops


def measure_on_platform(platform, directory, repeat_count, *arguments):
    cache_directory = directory / "cache"
    variables = {"JAX_PLATFORMS": platform, "JAX_COMPILATION_CACHE_DIR": str(directory / "compiled")}
    with mock.patch.dict(
        os.environ, variables, XDG_CACHE_HOME=str(cache_directory), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0"
    ):
        for _ in range(repeat_count):
            shutil.rmtree(cache_directory, ignore_errors=True)
            duration_s = measure_command_s(arguments)
    return f"{duration_s:.1f}"


def format_difference(path, reference_path):
    """Return the largest difference in any column of kW, relative to the standard deviation of the reference's mean."""
    table, reference = (pl.read_parquet(file).select(pl.col("^.*_kw$")) for file in (path, reference_path))
    return (
        f"{(table - reference).select(pl.all().abs().max()).max_horizontal()[0] / reference['forecast_kw'].std():.1e}"
    )


def compute_rmse_kw(path, readings):
    forecasts = pl.read_parquet(path).with_columns(pl.col("timestamp").dt.convert_time_zone("UTC"))
    pairs = forecasts.join(readings, on=["site", "timestamp"])
    return ((pairs["forecast_kw"] - pairs["power_kw"]) ** 2).mean() ** 0.5


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--platforms", nargs="+", default=["cpu", "cuda"])
    parser.add_argument("--sites", type=int, default=16)
    parser.add_argument("--days", type=int, default=180)
    parser.add_argument("--repeats", type=int, default=2)
    options, train_options = parser.parse_known_args()
    readings, sites = generate_rooftops(options.sites, days=options.days)
    with tempfile.TemporaryDirectory() as temporary:
        directory, reference = Path(temporary), options.platforms[0]
        sites.write_csv(directory / "sites.csv")
        readings.write_parquet(directory / "all.parquet")
        readings.filter(pl.col("timestamp") < pl.col("timestamp").quantile(0.8)).write_parquet(
            directory / "train.parquet"
        )
        print_header(
            "Platform",
            *("Train, s", "Backtest, s", "Forecast, s"),
            *("Backtest difference", "Forecast difference", "RMSE of its own run, kW"),
        )
        for platform in options.platforms:
            training = "train", directory / "train.parquet", "--sites", directory / "sites.csv", "--horizon", "24h"
            context = platform, directory, options.repeats
            durations = [measure_on_platform(*context, *training, "--out", directory / platform, *train_options)]
            differences = []
            for command in ("backtest", "forecast"):
                output_path = directory / f"{command}_{platform}.parquet"
                arguments = command, directory / reference, directory / "all.parquet", "--out", output_path
                durations.append(measure_on_platform(*context, *arguments))
                differences.append(format_difference(output_path, directory / f"{command}_{reference}.parquet"))
            output_path = directory / f"backtest_{reference}.parquet"
            if platform != reference:
                output_path = directory / "own_backtest.parquet"
                arguments = "backtest", directory / platform, directory / "all.parquet", "--out", output_path
                measure_on_platform(platform, directory, 1, *arguments)
            print_row(platform, *durations, *differences, f"{compute_rmse_kw(output_path, readings):.4f}")


if __name__ == "__main__":
    main()
