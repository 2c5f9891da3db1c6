"""Times one report for `report.py`. It uses only the public API, so that it also runs on an earlier release."""

import json
import sys
import time
from pathlib import Path

import polars as pl
from script_utils import QUICK_TRAINING

from commonwatt import report, train

TEST_DAYS = 8


def measure_report_s(directory, report_path):
    """Return the wall-clock and CPU seconds of a report on the readings and the sites file in `directory`."""
    readings = pl.read_parquet(directory / "readings.parquet")
    history = readings.filter(pl.col("timestamp") < pl.col("timestamp").max() - pl.duration(days=TEST_DAYS))
    run = train(history, sites=directory / "sites.csv", horizon="24h", **QUICK_TRAINING)
    # This compiles the networks. Its readings differ, so the timed report finds no fit in a cache.
    first_site = readings.filter(site=readings["site"][0])
    report(run, first_site.with_columns(pl.col("power_kw") * 1.01), out=report_path, compare=False)
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    report(run, readings, out=report_path, compare=False)
    return time.perf_counter() - start_s, time.process_time() - start_cpu_s


def print_times():
    """Print the result of `measure_report_s` as JSON, for the directory in the first command-line argument."""
    directory = Path(sys.argv[1])
    print(json.dumps(measure_report_s(directory, directory / "baseline.html")))
