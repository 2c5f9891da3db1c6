"""Day-ahead forecasts of many meters after a new reading each: the command, and Python beside mlforecast.

    python benchmarks/refresh.py SUITE [--baseline SRC_DIRECTORY] [--baseline-sites 100] [--scored-sites 100]
        [--no-peer] [options of train]

SUITE has `readings.parquet` with a `meter` column, and `sites.csv`. The peer needs `pip install mlforecast`.
The baseline forecasts a sample of the meters, and its time beyond that for one meter is scaled to all of them.
Errors are those of forecasts at each UTC midnight of the last week, divided by each meter's standard deviation.
"""

import logging
import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from statistics import median
from unittest import mock

import polars as pl
from meter_fleet import HELD_OUT_PERIOD, STEP, read_meter_fleet
from script_utils import create_parser, measure_command_s, print_header, print_row

import commonwatt

REPEAT_COUNT, FRAME_REPEAT_COUNT = 21, 3
HORIZON_STEPS = 48
PEER_LABEL = "mlforecast with LightGBM"
LEVEL_BY_COLUMN = {"q10_kw": 0.1, "q50_kw": 0.5, "q90_kw": 0.9}


def measure_forecast_command_s(run_path, readings, source_directory=None):
    readings_path = run_path.with_name("readings.parquet")
    readings.write_parquet(readings_path)
    arguments = "forecast", run_path, readings_path, "--out", run_path.with_name("forecast.parquet")
    return measure_command_s(arguments, source_directory)


def measure_baseline_command_s(fleet, arguments, directory, train_options):
    sample = fleet.sample_sites(arguments.baseline_sites)
    run_path = sample.train(directory, train_options, arguments.baseline)
    one_site = sample.sample_sites(1).readings
    startup_s = min(measure_forecast_command_s(run_path, one_site, arguments.baseline) for _ in range(2))
    sample_s = measure_forecast_command_s(run_path, sample.readings, arguments.baseline)
    return startup_s + (sample_s - startup_s) * (len(fleet.sites) - 1) / (len(sample.sites) - 1)


def measure_refreshes_s(refresh_by_label, repeat_count):
    """Call the functions in turn with each `hidden_count`, so that the machine's noise affects them alike.

    Return by label the median and the longest wall time and the median CPU time, without the first call.
    """
    samples_s = {label: [] for label in refresh_by_label}
    for hidden_count in reversed(range(repeat_count + 1)):
        for label, refresh in refresh_by_label.items():
            start_s, start_cpu_s = time.perf_counter(), time.process_time()
            refresh(hidden_count)
            samples_s[label].append((time.perf_counter() - start_s, time.process_time() - start_cpu_s))
    durations_s = {label: list(zip(*samples[1:], strict=True)) for label, samples in samples_s.items()}
    return {label: (median(wall_s), max(wall_s), median(cpu_s)) for label, (wall_s, cpu_s) in durations_s.items()}


def select_deliveries(fleet):
    """Return the last readings, one frame per interval, indexed by the number of later intervals."""
    latest = fleet.readings["timestamp"].max()
    return [fleet.readings.filter(timestamp=latest - hidden_count * STEP) for hidden_count in range(REPEAT_COUNT + 1)]


def create_live_refresh(run, fleet):
    live = commonwatt.LiveForecaster(run, fleet.select_readings(REPEAT_COUNT + 1))
    deliveries = select_deliveries(fleet)

    def refresh_forecasts(hidden_count):
        live.update(deliveries[hidden_count])
        live.forecast()

    return refresh_forecasts


def to_peer_frame(readings):
    columns = {"unique_id": "site", "ds": pl.col("timestamp").dt.replace_time_zone(None), "y": "power_kw"}
    return readings.select(**columns).to_pandas()


def fit_peer(fleet):
    """Fit mlforecast's usual recursive model: one LightGBM for the mean and one for each quantile, on all meters."""
    from lightgbm import LGBMRegressor
    from mlforecast import MLForecast
    from mlforecast.lag_transforms import RollingMean
    from mlforecast.target_transforms import LocalStandardScaler

    objectives = {"forecast_kw": {}} | {
        column: {"objective": "quantile", "alpha": level} for column, level in LEVEL_BY_COLUMN.items()
    }
    peer = MLForecast(
        {column: LGBMRegressor(verbose=-1, **options) for column, options in objectives.items()},
        freq="30min",
        lags=[1, 2, 48, 96, 336],
        lag_transforms={48: [RollingMean(48)]},
        date_features=["hour", "minute", "dayofweek"],
        target_transforms=[LocalStandardScaler()],
    )
    return peer.fit(to_peer_frame(fleet.readings.filter(pl.col("timestamp") < fleet.training_end)))


def create_peer_refresh(fleet, origins):
    """Return the peer's refresh function and its forecasts from `origins`."""
    peer, known_until, tables = fit_peer(fleet), fleet.training_end, []
    for origin in [*origins, fleet.readings["timestamp"].max() - REPEAT_COUNT * STEP]:
        if origin > known_until:
            peer.update(
                to_peer_frame(fleet.readings.filter(pl.col("timestamp").is_between(known_until, origin, "left")))
            )
        known_until = origin
        tables.append(pl.from_pandas(peer.predict(HORIZON_STEPS)))
    new_rows = list(map(to_peer_frame, select_deliveries(fleet)))

    def refresh_forecasts(hidden_count):
        peer.update(new_rows[hidden_count])
        peer.predict(HORIZON_STEPS)

    timestamp = pl.col("ds").dt.replace_time_zone("UTC").dt.cast_time_unit("us")
    return refresh_forecasts, pl.concat(tables[:-1]).with_columns(site="unique_id", timestamp=timestamp)


def compute_errors(forecasts, sample):
    rows = forecasts.with_columns(pl.col("timestamp").dt.convert_time_zone("UTC")).join(
        sample.readings, on=["site", "timestamp"]
    )
    actual_kw = pl.col("power_kw")
    pinball_kw = pl.mean_horizontal(
        pl.max_horizontal(level * (actual_kw - pl.col(column)), (level - 1) * (actual_kw - pl.col(column)))
        for column, level in LEVEL_BY_COLUMN.items()
    )
    by_site = rows.group_by("site").agg(
        rmse=((pl.col("forecast_kw") - actual_kw) ** 2).mean().sqrt(), pinball=pinball_kw.mean(), std=actual_kw.std()
    )
    errors = by_site.filter(pl.col("std") > 0).select((pl.col("rmse", "pinball") / pl.col("std")).mean())
    return [f"{error:.3f}" for error in errors.row(0)]


def run_benchmark(fleet, arguments, directory, train_options):
    run_path = fleet.train(directory, train_options)
    print_header(f"`commonwatt forecast`, {len(fleet.sites)} meters", "Seconds")
    for label, hidden_count in (
        ("First run", HORIZON_STEPS + REPEAT_COUNT + 2),
        ("A day later", REPEAT_COUNT + 2),
        ("After a new reading each", REPEAT_COUNT + 1),
    ):
        print_row(label, f"{measure_forecast_command_s(run_path, fleet.select_readings(hidden_count)):.1f}")
    if arguments.baseline:
        print_row(
            "Baseline", f"{measure_baseline_command_s(fleet, arguments, directory / 'baseline', train_options):.1f}"
        )

    run, sample = commonwatt.Run.load(run_path), fleet.sample_sites(arguments.scored_sites)
    origins = [fleet.training_end + timedelta(days=day) for day in range(HELD_OUT_PERIOD.days)]
    local_origin = fleet.readings.select(pl.lit(origins[0]).dt.convert_time_zone(fleet.sites["timezone"][0])).item()
    forecasts = commonwatt.backtest(run, sample.readings, issue_at=local_origin.time())
    errors = compute_errors(forecasts.filter(pl.col("origin").dt.convert_time_zone("UTC") <= origins[-1]), sample)
    refresh_by_label, errors_by_label = {"`LiveForecaster`": create_live_refresh(run, fleet)}, {}
    if not arguments.no_peer:
        refresh_by_label[PEER_LABEL], forecasts = create_peer_refresh(fleet, origins)
        errors_by_label[PEER_LABEL] = compute_errors(forecasts, sample)
    times_by_label = measure_refreshes_s(refresh_by_label, REPEAT_COUNT)
    frames = [fleet.select_readings(hidden_count) for hidden_count in range(FRAME_REPEAT_COUNT + 1)]
    frame_refresh = {"`forecast` on all readings": lambda hidden_count: commonwatt.forecast(run, frames[hidden_count])}
    times_by_label |= measure_refreshes_s(frame_refresh, FRAME_REPEAT_COUNT)
    print_header("A refresh in one process", "Median, s", "Longest, s", "CPU, s", "RMSE", "Pinball loss")
    for label, times_s in times_by_label.items():
        print_row(label, *(f"{time_s:.2f}" for time_s in times_s), *errors_by_label.get(label, errors))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--sites", type=int, default=100_000, help="use at most this many meters")
    parser.add_argument("--baseline", type=Path, metavar="SRC_DIRECTORY")
    parser.add_argument("--baseline-sites", type=int, default=100)
    parser.add_argument("--scored-sites", type=int, default=100)
    parser.add_argument("--no-peer", action="store_true")
    arguments, train_options = parser.parse_known_args()
    logging.getLogger("commonwatt").setLevel(logging.ERROR)  # Each refresh would repeat the warnings.
    fleet = read_meter_fleet(arguments.suite).sample_sites(arguments.sites)
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, XDG_CACHE_HOME=directory):
        run_benchmark(fleet, arguments, Path(directory), train_options)


if __name__ == "__main__":
    main()
