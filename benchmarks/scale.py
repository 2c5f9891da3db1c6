"""Duration and peak memory of `commonwatt train` by number of sites.

    python benchmarks/scale.py [--meters READINGS.parquet] [--generated 1000] [--days 365] [--baseline SRC_DIRECTORY]
        [--baseline-sites 20 40] [--suite DIRECTORY] [options of train]

Each meter of `--meters` becomes a site. `--generated` is a number of generated sites with `--days` of half-hours each.
`--suite` is a directory with readings.parquet, sites.csv and split.csv, trained up to its test period.
`--baseline` is the `src` directory of another version, which then trains on the same files. The validation RMSE is the
geometric mean over the sites, relative to persistence. The blend is fitted to that period, so it favors more members.
With `--baseline-sites`, the baseline trains only two samples of the generated sites, in which the same fraction of the
sites takes part in a round as among all of them. Its times are extrapolated linearly, and its memory is not.
"""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import polars as pl
from script_utils import COMMONWATT_COMMAND, create_parser, print_header, print_row

from commonwatt.settings.privacy import MAX_SITES_PER_ROUND
from commonwatt.synthetic import generate_feeders


def generate_readings(site_count, days):
    """Generate sites that each sum a random tenth of 300 generated households."""
    meter_readings, _ = generate_feeders(300, days=days, per_meter=True)
    households = meter_readings.pivot("meter", index="timestamp", values="power_kw")
    household_kw = households.drop("timestamp").fill_null(0).fill_nan(0).to_numpy()  # [interval, household]
    is_member = np.random.default_rng(0).random((site_count, household_kw.shape[1])) < 0.1  # [site, household]
    return pl.concat(
        households.select("timestamp", site=pl.lit(f"site_{index}"), power_kw=pl.Series(power_kw))
        for index, power_kw in enumerate(is_member.astype(np.float32) @ household_kw.T)
    )


def measure_command(command, source_directory):
    """Return the wall time and CPU time in seconds, and the peak memory in GB."""
    environment = os.environ | ({"PYTHONPATH": str(source_directory.resolve())} if source_directory else {})
    start_s = time.perf_counter()
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"`commonwatt train` exited with code {process.returncode}.")
    return time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


def read_relative_rmse(run_directory):
    """Read the stored JSON directly, since the run may be of another version."""
    site_scores = [json.loads(path.read_bytes())["scores"] for path in run_directory.glob("sites/*/site.json")]
    ratios = [scores["rmse_kw"] / scores["persistence_rmse_kw"] for scores in site_scores if scores.get("skill")]
    return geometric_mean(filter(None, ratios))


def measure_training(label, readings, train_options, source_by_version):
    """Print a row for each version, and return its wall time and CPU time in seconds."""
    durations_by_version = {}
    size_cells = f"{readings['site'].n_unique():,}", f"{len(readings):,}"
    with tempfile.TemporaryDirectory() as directory:
        readings_path = Path(directory, "readings.parquet")
        readings.write_parquet(readings_path)
        for version, source_directory in source_by_version.items():
            run_directory = Path(directory, version)
            command = [*COMMONWATT_COMMAND, "train", readings_path, *train_options, "--out", run_directory]
            wall_s, cpu_s, peak_gb = measure_command(command, source_directory)
            cost_cells = f"{wall_s:.1f}", f"{cpu_s:.1f}", f"{peak_gb:.1f}"
            print_row(version, label, *size_cells, *cost_cells, f"{read_relative_rmse(run_directory):.4f}")
            durations_by_version[version] = np.array([wall_s, cpu_s])
    return durations_by_version


def extrapolate_baseline(label, readings, train_options, source_directory, sample_sizes):
    """Train samples of `sample_sizes` sites, and print the times that they imply for all sites."""
    names = readings["site"].unique(maintain_order=True)
    sample_options = [*train_options, f"--participation={min(MAX_SITES_PER_ROUND / len(names), 1)}"]
    # Fills the compilation cache, since compiling for the first sample only would distort the slope.
    first_site = readings.filter(pl.col("site") == names[0])
    measure_training("Warm-up", first_site, [*train_options, "--rounds=1"], {"baseline": source_directory})
    durations_s = []
    for site_count in sample_sizes:
        sample = readings.filter(pl.col("site").is_in(names[:site_count].implode()))
        durations_s.append(measure_training(label, sample, sample_options, {"baseline": source_directory})["baseline"])
    wall_s, cpu_s = np.array([len(names), 1]) @ np.polyfit(sample_sizes, durations_s, 1)
    size_cells = f"{len(names):,}", f"{len(readings):,}"
    print_row("baseline, extrapolated", label, *size_cells, f"{wall_s:.0f}", f"{cpu_s:.0f}", "", "")


def read_suite_training_readings(directory):
    readings = pl.read_parquet(directory / "readings.parquet")
    split = pl.read_csv(directory / "split.csv", try_parse_dates=True)
    split = split.cast({"site": readings.schema["site"], "test_start": readings.schema["timestamp"]})
    return readings.join(split, on="site").filter(pl.col("timestamp") < pl.col("test_start")).select(readings.columns)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--meters", type=Path)
    parser.add_argument("--suite", type=Path)
    parser.add_argument("--generated", type=int, default=1000)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--baseline", type=Path, metavar="SRC_DIRECTORY")
    parser.add_argument("--baseline-sites", type=int, nargs=2)
    arguments, train_options = parser.parse_known_args()
    if arguments.baseline_sites and not arguments.baseline:
        parser.error("--baseline-sites needs --baseline")
    if arguments.baseline and not (arguments.baseline / "commonwatt").is_dir():
        parser.error(f"{arguments.baseline} has no package commonwatt; pass a checkout's src directory")
    versions = ({"baseline": arguments.baseline} if arguments.baseline else {}) | {"current": None}
    load_options = ["--kind=load", "--timezone=Europe/Zurich", *train_options]
    print_header(
        "Version", "Data", "Sites", "Rows", "Seconds", "CPU, s", "Peak memory, GB", "Validation RMSE", label_count=2
    )
    if arguments.suite:
        suite_options = ["--sites", arguments.suite / "sites.csv", *train_options]
        measure_training(arguments.suite.name, read_suite_training_readings(arguments.suite), suite_options, versions)
    if arguments.meters:
        meters = pl.read_parquet(arguments.meters)
        meters = meters.select("timestamp", "energy_kwh", site=pl.col("meter").cast(pl.String))
        names = meters["site"].unique().sort()
        for site_count in (50, 500, len(names)):
            readings = meters.filter(pl.col("site").is_in(names[:site_count].implode()))
            measure_training("Single meters", readings, load_options, versions)
    if arguments.generated:
        readings = generate_readings(arguments.generated, arguments.days)
        label = f"Generated, {arguments.days} days each"
        if arguments.baseline_sites:
            extrapolate_baseline(label, readings, load_options, versions.pop("baseline"), arguments.baseline_sites)
        measure_training(label, readings, load_options, versions)


if __name__ == "__main__":
    main()
