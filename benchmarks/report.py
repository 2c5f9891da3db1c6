"""Duration of the demo with an empty compilation cache, and of writing and opening a report for many sites.

    python benchmarks/report.py [--sites 200] [--repeats 5] [--no-demo] [--baseline SRC_DIRECTORY]
        [--baseline-sites 200] [--out F.html]

The baseline is the `src` directory of another release, which writes the same report. With fewer `--baseline-sites`, its
times are scaled in proportion to all sites. `--repeats 0` opens no browser.

Opening the report needs Playwright, and chromium on the PATH.
"""

import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import polars as pl
import report_timing
from federation_cases import concatenate_datasets
from playwright.sync_api import sync_playwright
from script_utils import COMMONWATT_COMMAND, create_parser, print_header, print_row

from commonwatt.synthetic import generate_feeders

DAYS = 35


def measure_demo_s(directory):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory / "cache")}
    command = [*COMMONWATT_COMMAND, "demo", "--out", directory / "demo"]
    start_s = time.perf_counter()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start_s


def write_inputs(site_count, directory):
    """Write half-hourly feeders with limits, in groups of 20."""
    datasets = [generate_feeders(60, days=DAYS, seed=seed) for seed in range(math.ceil(site_count / 6))]
    readings, sites = concatenate_datasets(datasets)
    limits = readings.group_by("site").agg(limit_kw=pl.col("power_kw").quantile(0.95))
    sites = sites.head(site_count).with_columns(group=pl.format("group {}", pl.int_range(pl.len()) // 20))
    sites.join(limits, on="site").write_csv(directory / "sites.csv")
    readings.join(sites, on="site", how="semi").write_parquet(directory / "readings.parquet")


def measure_baseline_s(source_directory, directory):
    """Run `report_timing.py` on the package in `source_directory`."""
    command = [sys.executable, "-c", "import report_timing; report_timing.print_times()", directory]
    environment = os.environ | {"PYTHONPATH": str(source_directory)}
    return json.loads(
        subprocess.run(command, env=environment, cwd=Path(__file__).parent, check=True, stdout=subprocess.PIPE).stdout
    )


def measure_browser_s(report_path):
    """Return the seconds to load the page and draw a site's plot in a new browser, and those to switch sites."""
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        start_s = time.perf_counter()
        page.goto(report_path.resolve().as_uri())
        page.evaluate("() => document.getElementById('picker').scrollIntoView()")
        page.wait_for_selector("#picker .main-svg")
        loaded_s = time.perf_counter()
        page.select_option("select", index=1)
        page.wait_for_selector("#picker .main-svg")
        return loaded_s - start_s, time.perf_counter() - loaded_s


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--sites", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=5, help="number of times to open the report")
    parser.add_argument("--no-demo", action="store_true")
    parser.add_argument("--baseline", type=Path, metavar="SRC_DIRECTORY", help="also time the package in there")
    parser.add_argument("--baseline-sites", type=int, help="time the baseline on this many sites, by default all")
    parser.add_argument("--out", type=Path, help="keep the report at this path")
    arguments = parser.parse_args()
    print_header("Measurement", "Value")
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if not arguments.no_demo:
            print_row("`demo`, with an empty JAX cache", f"{measure_demo_s(directory):.1f} s")
        report_path = arguments.out or directory / "report.html"
        write_inputs(arguments.sites, directory)
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(directory / "fits")):
            wall_s, cpu_s = report_timing.measure_report_s(directory, report_path)
        print_row(f"Write the report for {arguments.sites} sites", f"{wall_s:.1f} s, {cpu_s:.1f} s of CPU")
        print_row("Its size", f"{report_path.stat().st_size / 1e6:.1f} MB")
        if arguments.baseline:
            sample_count = min(arguments.baseline_sites or arguments.sites, arguments.sites)
            write_inputs(sample_count, directory)
            baseline_times_s = measure_baseline_s(arguments.baseline.resolve(), directory)
            baseline_wall_s, baseline_cpu_s = (time_s * arguments.sites / sample_count for time_s in baseline_times_s)
            label = f"scaled from {sample_count} sites" if sample_count < arguments.sites else "on all sites"
            print_row(f"The same with the baseline, {label}", f"{baseline_wall_s:.1f} s, {baseline_cpu_s:.1f} s of CPU")
            print_row("Times faster", f"{baseline_wall_s / wall_s:.1f}, {baseline_cpu_s / cpu_s:.1f} in CPU time")
        samples = [measure_browser_s(report_path) for _ in range(arguments.repeats)]
    if samples:
        load_s, switch_s = map(statistics.median, zip(*samples, strict=True))
        print_row(f"Open it and draw a site, median of {arguments.repeats}", f"{load_s:.2f} s")
        print_row("Switch sites", f"{switch_s:.2f} s")


if __name__ == "__main__":
    main()
