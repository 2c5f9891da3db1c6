"""Exceedance probabilities on a suite of feeders, group intervals and shortfall flags on PV plants, scenarios on both.

    python benchmarks/congestion.py FEEDERS PV_PLANTS [--horizon 24h] [--weeks 20] [--develop] [--quick] [--plot F.html]

A suite is a directory with readings.parquet, sites.csv and split.csv (site, test_start).
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from script_utils import QUICK_TRAINING, create_parser, print_header, print_row

from commonwatt.core import metrics
from commonwatt.core.local_time import DAY_S
from commonwatt.core.parallel import map_parallel
from commonwatt.evaluation import exceedance_scoring
from commonwatt.forecasting import build_forecasters
from commonwatt.forecasting.exceedance import compute_exceedance_probabilities
from commonwatt.forecasting.groups import GroupForecaster
from commonwatt.forecasting.lookback import get_actual_kw
from commonwatt.forecasting.origins import find_first_backtest_origin
from commonwatt.forecasting.pv_shortfall import compute_pv_shortfall
from commonwatt.forecasting.scenarios import sample_scenarios_kw
from commonwatt.readings import read_sites, truncate_series
from commonwatt.reporting.page import Section, write_page
from commonwatt.reporting.reliability import plot_reliability
from commonwatt.settings.inputs import InputSettings
from commonwatt.training.simulation import train

BASELINE_DAYS = (7, 14, 28)
TITLE_BY_FIELD = {"interval_probability": "Each interval", "horizon_probability": "Any time in the horizon"}
PROBABILITY_BIN_EDGES = np.array([0, 0.02, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 1])
SCENARIO_COUNT = 100
SCENARIO_LIMIT_LEVELS = (0.8, 0.9, 0.95, 0.98, 0.995)
SCENARIO_SPACING_S = 17 * 3600
"""Coprime with 24 hours, so the origins cover every hour of the day."""
INJECTED_LOSSES = (0, 0.15, 0.3)
ORIGIN_STRIDE = 7
"""Coprime with the number of intervals in a day, so the origins cover every time of day."""


def train_forecasters(suite, arguments):
    """Train on the readings before the test period. A site's limit is the 95th percentile of those readings."""
    split = pl.read_csv(suite / "split.csv", try_parse_dates=True)
    test_start_by_site = dict(split.select("site", "test_start").rows())
    training_series, full_series = [], []
    for series in read_sites(suite / "readings.parquet", InputSettings.from_values(sites=suite / "sites.csv")):
        test_start_s = int(test_start_by_site[series.info.name].timestamp())
        if arguments.develop:
            series = truncate_series(series, test_start_s)
            test_start_s -= (60 if series.info.kind == "load" else 30) * DAY_S
        limit_kw = float(np.nanquantile(truncate_series(series, test_start_s).power_kw, 0.95))
        series = replace(series, info=replace(series.info, limit_kw=limit_kw))
        full_series.append(series)
        training_series.append(truncate_series(series, test_start_s))
    run = train(training_series, horizon=arguments.horizon, **(QUICK_TRAINING if arguments.quick else {}))
    return build_forecasters(run, full_series)


def select_test_origins(forecaster):
    return np.arange(find_first_backtest_origin(forecaster), forecaster.series.end_index, ORIGIN_STRIDE)


def collect_exceedance_cases(forecaster):
    """Return [source, case] by field. The sources are the outcome, the forecast, then one per `BASELINE_DAYS`."""
    series, horizon, origins = forecaster.series, forecaster.horizon, select_test_origins(forecaster)
    (forecast,) = compute_exceedance_probabilities(forecaster, origins)
    outcomes = exceedance_scoring.compute_exceedance_outcomes(series, forecast.limit, origins, horizon)
    baselines = [
        exceedance_scoring.compute_recent_frequency(series, forecast.limit, origins, horizon, 0, days)
        for days in BASELINE_DAYS
    ]
    sources = [outcomes, forecast, *baselines]
    return {field: np.stack([getattr(source, field).ravel() for source in sources]) for field in TITLE_BY_FIELD}


def print_reliability(probabilities, outcomes):
    print_header("Forecast probability", "Observed frequency", "Cases", label_count=0)
    reliability = metrics.compute_reliability_curve(probabilities, outcomes, PROBABILITY_BIN_EDGES)
    for probability, frequency, case_count in zip(*reliability, strict=True):
        print_row(f"{probability:.1%}", f"{frequency:.1%}", f"{case_count:,.0f}")


def report_exceedance_scores(forecasters):
    """Print the Brier scores and the reliability tables, and return the reliability plot."""
    names = [forecaster.series.info.name for forecaster in forecasters]
    cases_by_site = dict(zip(names, map_parallel(collect_exceedance_cases, forecasters), strict=True))
    curves = {}
    for field, title in TITLE_BY_FIELD.items():
        site_cases = {name: cases[field] for name, cases in cases_by_site.items()}
        pooled_cases = np.concatenate(list(site_cases.values()), axis=1)
        print_header(
            title, "Exceeded", "Brier score", *(f"Last {days} days" for days in BASELINE_DAYS), "Over the best"
        )
        for name, (outcomes, *predictions) in (site_cases | {"All": pooled_cases}).items():
            scores = [metrics.compute_brier_score(probabilities, outcomes) for probabilities in predictions]
            ratio = 1 - metrics.compute_skill(scores[0], min(scores[1:]))
            print_row(name, f"{np.nanmean(outcomes):.1%}", *(f"{score:.4f}" for score in scores), f"{ratio:.2f}")
        curves[title] = (pooled_cases[1], pooled_cases[0])
        print_reliability(*curves[title])
    return plot_reliability("Reliability", curves)


def sample_test_scenarios(forecaster):
    """Return the paths [scenario, lead] and the readings [lead] by origin time, where no reading is missing."""
    series, leads = forecaster.series, np.arange(forecaster.horizon)
    origins = np.arange(find_first_backtest_origin(forecaster), series.end_index)
    origins = origins[series.get_times_s(origins) % SCENARIO_SPACING_S < series.step_s]
    actual_kw = get_actual_kw(series, origins, forecaster.horizon)
    is_complete = ~np.isnan(actual_kw).any(1)
    origins, actual_kw = origins[is_complete], actual_kw[is_complete]
    paths_kw = sample_scenarios_kw(forecaster, origins, 0, leads, SCENARIO_COUNT)
    return dict(zip(series.get_times_s(origins), zip(paths_kw, actual_kw, strict=True), strict=True))


def report_scenario_coverage(forecasters, site_cases):
    """Print how often the scenarios' 80% band covers the energy and the peak of a forecast's horizon.

    The total sums the paths of the sites with complete readings, at origins where most sites have them.
    """
    cases_by_origin = defaultdict(list)
    for cases in site_cases:
        for origin_s, case in cases.items():
            cases_by_origin[origin_s].append(case)
    common_cases = [cases for cases in cases_by_origin.values() if 2 * len(cases) > len(forecasters)]
    rng = np.random.default_rng(0)
    cases_by_name = {
        site.series.info.name: list(cases.values()) for site, cases in zip(forecasters, site_cases, strict=True)
    }
    cases_by_name["Each site, pooled"] = [case for cases in site_cases for case in cases.values()]
    for name, reorder in (("Summed paths", np.asarray), ("Summed after shuffling each site", rng.permutation)):
        cases_by_name[name] = [
            (sum(reorder(paths_kw) for paths_kw, _ in cases), sum(actual_kw for _, actual_kw in cases))
            for cases in common_cases
        ]
    print_header("Scenarios", "Forecasts", "80% coverage of the energy", "Of the peak")
    for name, cases in cases_by_name.items():
        if cases:
            paths_kw, actual_kw = map(np.stack, zip(*cases, strict=True))
            coverages = (
                metrics.compute_coverage(*np.quantile(reduce(paths_kw, 2), [0.1, 0.9], axis=1), reduce(actual_kw, 1))
                for reduce in (np.sum, np.max)
            )
            print_row(name, f"{len(cases):,}", *(f"{coverage:.1%}" for coverage in coverages))


def report_scenario_reliability(forecasters, site_cases):
    """Print the reliability of the fraction of scenarios over a limit, pooled over `SCENARIO_LIMIT_LEVELS`."""
    probabilities, outcomes = [], []
    for site, cases in zip(forecasters, site_cases, strict=True):
        limits_kw = np.nanquantile(site.series.power_kw[: find_first_backtest_origin(site)], SCENARIO_LIMIT_LEVELS)
        for paths_kw, actual_kw in cases.values():
            probabilities.append((paths_kw.max(1) > limits_kw[:, None]).mean(1))
            outcomes.append(actual_kw.max() > limits_kw)
    print_reliability(np.concatenate(probabilities), np.concatenate(outcomes).astype(float))


def report_group_coverage(forecasters):
    """Print the daytime coverage of the prediction intervals for the total of all sites, and of each half."""
    print_header("Group", "80% coverage", "98% coverage", "Coverage of summed 80% intervals", "Width over those")
    groups = {"All": forecasters, "Every other site": forecasters[::2], "The rest": forecasters[1::2]}
    for name, members in groups.items():
        group = GroupForecaster(name, members)
        origins = select_test_origins(group)
        # Each array is [origin, lead].
        _, q01_kw, q10_kw, q90_kw, q99_kw = np.moveaxis(group.predict(origins, 0, (0.01, 0.1, 0.9, 0.99)), 2, 0)
        origins_s = group.series.get_times_s(origins)
        summed_kw = sum(site.predict((origins_s - site.series.start_s) // site.series.step_s) for site in members)
        _, summed_q10_kw, _, summed_q90_kw = np.moveaxis(summed_kw, 2, 0)
        actual_kw = get_actual_kw(replace(group.series, power_kw=group.complete_kw), origins, group.horizon)
        actual_kw[actual_kw <= 0] = np.nan
        intervals = (q10_kw, q90_kw), (q01_kw, q99_kw), (summed_q10_kw, summed_q90_kw)
        coverages = (f"{metrics.compute_coverage(*interval, actual_kw):.1%}" for interval in intervals)
        width_ratio = (q90_kw - q10_kw).sum() / (summed_q90_kw - summed_q10_kw).sum()
        print_row(f"{name} ({len(members)})", *coverages, f"{width_ratio:.2f}")


def report_shortfall_flags(sites, week_count):
    """Print the fraction of plant-weeks flagged, with each of `INJECTED_LOSSES` applied to the last ten days."""
    last_end_s = max(series.get_times_s(np.array(series.end_index)) for series in sites)
    week_ends_s = last_end_s - np.arange(week_count) * 7 * DAY_S
    print_header("PV reference", "Plant-weeks", "Flagged without loss", "With 15% loss", "With 30% loss")
    for reference, group in (("The other plants", "all"), ("Measured irradiance", None)):
        flags = []  # [plant-week, loss]
        for end_s in week_ends_s:
            histories = [truncate_series(replace(site, info=replace(site.info, group=group)), end_s) for site in sites]
            for series in histories:
                is_recent = np.arange(len(series.power_kw)) >= series.end_index - 10 * DAY_S // series.step_s
                shortfalls = [
                    compute_pv_shortfall(replace(series, power_kw=series.power_kw * (1 - loss * is_recent)), histories)
                    for loss in INJECTED_LOSSES
                ]
                if all(shortfalls):
                    flags.append([shortfall.is_flagged for shortfall in shortfalls])
        print_row(reference, len(flags), *(f"{fraction:.0%}" for fraction in np.mean(flags, axis=0)))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("feeders", type=Path)
    parser.add_argument("pv_plants", type=Path)
    parser.add_argument("--horizon", default="24h")
    parser.add_argument("--weeks", type=int, default=20, help="number of final weeks to check for PV shortfalls")
    parser.add_argument("--develop", action="store_true", help="test on the end of the training period instead")
    parser.add_argument("--quick", action="store_true", help="one training step, and no personalisation")
    parser.add_argument("--plot", type=Path, help="write the reliability plot to this HTML file")
    arguments = parser.parse_args()
    feeder_forecasters = train_forecasters(arguments.feeders, arguments)
    plot = report_exceedance_scores(feeder_forecasters)
    feeder_cases = map_parallel(sample_test_scenarios, feeder_forecasters)
    report_scenario_reliability(feeder_forecasters, feeder_cases)
    report_scenario_coverage(feeder_forecasters, feeder_cases)
    pv_forecasters = train_forecasters(arguments.pv_plants, arguments)
    report_scenario_coverage(pv_forecasters, map_parallel(sample_test_scenarios, pv_forecasters))
    report_group_coverage(pv_forecasters)
    report_shortfall_flags([forecaster.series for forecaster in pv_forecasters], arguments.weeks)
    if arguments.plot:
        sections = [Section("Exceedance probabilities", [plot])]
        write_page(arguments.plot, "Congestion", f"Horizon {arguments.horizon}", sections)


if __name__ == "__main__":
    main()
