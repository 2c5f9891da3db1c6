"""Count the level changes found in real readings, measure their effect on errors, and inject changes to find.

python benchmarks/level_changes.py SUITE... [--test]

It uses each suite's training period, or with `--test` its test period. Errors are those of the pretrained weights, from
origins seven hours apart, with detection over without it, as a mean over all sites.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from script_utils import create_parser, print_header, print_row

from commonwatt.forecasting.events.detection import detect_level_changes
from commonwatt.forecasting.lookback import get_actual_kw
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.model.registry import initialize_weights
from commonwatt.readings import read_sites
from commonwatt.readings.cleaning.pipeline import truncate_series
from commonwatt.settings import TrainingSettings
from commonwatt.settings.inputs import InputSettings
from commonwatt.site.site_model import SiteModel

DAY_S = 86400
INJECTIONS = {"x2": (2, 0), "x0.5": (0.5, 0), "x0.7": (0.7, 0), "+50% of the mean": (1, 0.5)}


def compute_error_ratios(site, first_index):
    """Return the RMSE with detection over that without, for the first hour and for 24 hours."""
    series, steps_per_hour = site.series, 3600 // site.series.step_s
    origins = np.arange(first_index, series.end_index, 7 * steps_per_hour)
    origins = origins[site.can_forecast(origins)]
    undetecting = site.with_series(series)
    undetecting.detects_level_changes = False
    errors_kw = [
        item.predict(origins)[..., 0] - get_actual_kw(series, origins, site.horizon) for item in (site, undetecting)
    ]
    return [
        np.sqrt(np.divide(*(np.nanmean(values_kw[:, :lead_count] ** 2) for values_kw in errors_kw)))
        for lead_count in (steps_per_hour, site.horizon)
    ]


def measure_delay_days(series, factor, added_fraction, rng):
    """Return the days until a change that is injected at a random time is found; infinite beyond a week."""
    steps_per_day = DAY_S // series.step_s
    start = int(rng.integers(21 * steps_per_day, max(series.end_index - 7 * steps_per_day, 21 * steps_per_day + 1)))
    series = truncate_series(series, series.start_s + start * series.step_s + 7 * DAY_S)
    power_kw = series.power_kw.copy()
    recent_kw = power_kw[start - 14 * steps_per_day : start]
    power_kw[start:] = factor * power_kw[start:] + added_fraction * np.abs(np.nan_to_num(recent_kw)).mean()
    histories = detect_level_changes(replace(series, power_kw=power_kw))
    delays = [(entry.end_index - start) / steps_per_day for entry in histories if not entry.changes[-1].end_s]
    return min((delay for delay in delays if delay > 0), default=np.inf)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("suites", type=Path, nargs="+")
    parser.add_argument("--test", action="store_true")
    parser.add_argument("--injections", type=int, default=40)
    options = parser.parse_args()
    settings = TrainingSettings.from_values(horizon="24h")
    members = {"shared": initialize_weights(settings)}
    injections = {} if options.test else INJECTIONS
    print_header("Suite", "Site-years", "Changes", "RMSE, 1h", "RMSE, 24h", *injections)
    for suite in options.suites:
        split = pl.read_csv(suite / "split.csv", try_parse_dates=True)
        test_start_s = dict(split.select("site", pl.col("test_start").dt.epoch("s")).rows())
        all_series = read_sites(suite / "readings.parquet", InputSettings.from_values(sites=suite / "sites.csv"))
        years, change_count, ratios, usable_series = 0, 0, [], []
        for series in all_series:
            first_index = (test_start_s[series.info.name] - series.start_s) // series.step_s * options.test
            series = series if options.test else truncate_series(series, test_start_s[series.info.name])
            site = SiteForecaster(SiteModel(series.info, series.step_s, series.start_s, members), series, settings)
            usable_series.append(site.delivery.usable)
            histories = [entry for entry in detect_level_changes(site.delivery.usable) if entry.end_index > first_index]
            years += np.isfinite(series.power_kw[first_index:]).sum() * series.step_s / DAY_S / 365
            change_count += len({entry.changes[-1].start_s for entry in histories})
            ratios.append(
                compute_error_ratios(site, max(first_index, 7 * DAY_S // series.step_s))
                if site.restated and series.end_index > first_index
                else [1, 1]
            )
        cells, rng = [], np.random.default_rng(0)
        for factor, added_fraction in injections.values():
            cases = [usable_series[number % len(usable_series)] for number in range(options.injections)]
            if added_fraction and cases[0].info.kind == "pv":
                cells.append("")
                continue
            delays = np.array([measure_delay_days(series, factor, added_fraction, rng) for series in cases])
            cells.append(f"{np.mean(delays <= 2):.0%} / {np.mean(delays < np.inf):.0%}")
        print_row(suite.name, f"{years:.1f}", change_count, *(f"{ratio:.4f}" for ratio in np.mean(ratios, 0)), *cells)


if __name__ == "__main__":
    main()
