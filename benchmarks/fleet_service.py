"""How long `commonwatt serve` takes to refresh every day-ahead forecast after each site posts a reading.

    python benchmarks/fleet_service.py SUITE [--sites 10000] [--distinct 25] [--baseline SRC_DIRECTORY]
        [options of train]

SUITE is as for `refresh.py`. The fleet consists of copies of `--distinct` meters, each copy with its own name, owner,
location, weights and stored readings. The copies of a meter are scattered over one cell of a grid of 0.25 degrees, so
the exchange has the cohorts and regional means of a real fleet of that density.

Fitting 10,000 sites takes hours, and is not what this script measures: through `shared_fits.py`, the copies of a meter
read one set of daily fits. "First forecasts" includes only the fits of the distinct meters, so it is close to a restart
with a filled cache. The baseline serves only the distinct meters.
"""

import math
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import httpx
import numpy as np
import polars as pl
import shared_fits
from meter_fleet import STEP, read_meter_fleet
from script_utils import COMMONWATT_COMMAND, build_environment, create_parser, print_header, print_row

import commonwatt

ROWS_PER_REQUEST = 100
SERVE_COMMAND = [sys.executable, shared_fits.__file__, "serve", "--issue-at", "off", "--issue-every", "off"]


def copy_sites(table, copy_count):
    return pl.concat(table.with_columns(site=f"{index}_" + pl.col("site")) for index in range(copy_count))


def scatter_sites(sites, copy_count):
    """Return `copy_count` copies of `sites`, at random positions in one grid cell per site."""
    grid_cells = np.array(divmod(np.arange(len(sites)), math.isqrt(len(sites))))
    origin_cell = np.round(np.array(sites.select("latitude", "longitude").row(0)) / shared_fits.CELL_DEG)[:, None]
    # The margin keeps a site in its cell after the exchange has rounded its coordinates.
    offsets = np.random.default_rng(0).uniform(-0.45, 0.45, (2, copy_count * len(sites)))
    latitude, longitude = shared_fits.CELL_DEG * (np.tile(origin_cell + grid_cells, copy_count) + offsets)
    return copy_sites(sites, copy_count).with_columns(latitude=latitude, longitude=longitude)


def copy_run(fleet, run_path, copy_count):
    run, sites = commonwatt.Run.load(run_path), scatter_sites(fleet.sites, copy_count)
    models = {}
    for name, latitude, longitude in sites.select("site", "latitude", "longitude").iter_rows():
        model = run.sites[name.partition("_")[2]]
        models[name] = replace(model, info=replace(model.info, name=name, latitude=latitude, longitude=longitude))
    sites.write_csv(run_path.with_name("sites.csv"))
    replace(run, sites=models, sent={}).save(run_path.with_name("copies"))
    return run_path.with_name("copies")


def wait_until_fresh(client):
    """Poll the metrics, for at most a twentieth of the time."""
    while True:
        start_s = time.perf_counter()
        backlog = re.findall(r"^commonwatt_sites_(?:behind|awaiting_refit) (\S+)", client.get("/metrics").text, re.M)
        if not any(map(float, backlog)):
            return
        time.sleep(min(max(20 * (time.perf_counter() - start_s), 0.1), 5))


def read_memory_gb(process, field_name):
    return int(re.search(rf"{field_name}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e9


def measure_service(label, serve_command, run_path, readings, source_directory=None):
    """Print a row. A refresh lasts from the first post until all forecasts are fresh."""
    history_end = readings["timestamp"].max() - STEP
    history_path = run_path.with_name("history.parquet")
    readings.filter(pl.col("timestamp") <= history_end).write_parquet(history_path)
    delivery, command = (
        readings.filter(pl.col("timestamp") > history_end),
        [*serve_command, run_path, history_path, "--port", "0"],
    )
    launch_s = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=build_environment(source_directory)
    ) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            listening_s = time.perf_counter() - launch_s
            with httpx.Client(base_url=url, timeout=3600, trust_env=False) as client:
                wait_until_fresh(client)
                first_forecasts_s = time.perf_counter() - launch_s
                for rows in delivery.iter_slices(ROWS_PER_REQUEST):
                    headers = {"Content-Type": "text/csv"}
                    client.post("/readings", content=rows.write_csv(), headers=headers).raise_for_status()
                wait_until_fresh(client)
                refresh_s = time.perf_counter() - launch_s - first_forecasts_s
            memory_gb = [f"{read_memory_gb(process, name):.1f}" for name in ("VmHWM", "RssAnon")]
        finally:
            process.terminate()
    site_count = readings["site"].n_unique()
    times = (f"{value:.1f}" for value in (listening_s, first_forecasts_s, refresh_s, 1000 * refresh_s / site_count))
    print_row(label, f"{site_count:,}", *times, *memory_gb)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--sites", type=int, default=10_000)
    parser.add_argument("--distinct", type=int, default=25)
    parser.add_argument("--baseline", type=Path, metavar="SRC_DIRECTORY")
    arguments, train_options = parser.parse_known_args()
    fleet, copy_count = (
        read_meter_fleet(arguments.suite).sample_sites(arguments.distinct),
        arguments.sites // arguments.distinct,
    )
    print_header(
        *("Version", "Sites", "Listening after, s", "First forecasts after, s", "Refresh, s", "Per site, ms"),
        *("Peak memory, GB", "Final memory without mapped files, GB"),
    )
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, XDG_CACHE_HOME=directory):
        run_path = copy_run(fleet, fleet.train(Path(directory, "current"), train_options), copy_count)
        measure_service("current", SERVE_COMMAND, run_path, copy_sites(fleet.readings, copy_count))
        if arguments.baseline:
            run_path = fleet.train(Path(directory, "baseline"), train_options, arguments.baseline)
            measure_service("baseline", [*COMMONWATT_COMMAND, "serve"], run_path, fleet.readings, arguments.baseline)


if __name__ == "__main__":
    main()
