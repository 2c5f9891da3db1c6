"""Score the ensemble with an external member against the default ensemble and against that member alone.

    python benchmarks/members.py BENCH SUITE... [--member chronos:amazon/chronos-2] [--origins 200] [--runs DIR]

BENCH is the directory of the suites' scorer. `--runs` stores the trained runs in DIR, and reuses those that exist.
Each run is trained for 24 hours, and the next-hour case scores the first hour of its forecasts.
"""

import sys
from importlib import import_module
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
from script_utils import create_parser, print_header, print_row

import commonwatt
from commonwatt.core.local_time import DAY_S
from commonwatt.forecasting.api import load_forecasters
from commonwatt.forecasting.members.requests import select_sample_origins
from commonwatt.settings.exchange import ExchangeSettings

METRICS = ("rmse", "pinball")


def get_grid_offset(site, series):
    """Return the index in `series` of the first interval of the scorer's `site`."""
    return (int(site.frame.index[0].timestamp()) - series.start_s) // series.step_s


def select_origins(site, series, count):
    """Return `count` test origins of `site`, as indices on the scorer's grid.

    They are the first of the daily origins on which members are weighted, so that each member forecast serves twice.
    If the test period has too few days, random origins are added. A PV site's origins are in daylight.
    """
    candidates = site.origins()
    if site.kind == "pv":
        candidates = candidates[site.frame.clear_sky.to_numpy()[candidates] > 10]
    days = np.arange(int(site.test_start.timestamp()) // DAY_S, series.raw_end_s // DAY_S + 1)
    daily = np.intersect1d(select_sample_origins(series, days) - get_grid_offset(site, series), candidates)[:count]
    others = np.random.default_rng(0).permutation(np.setdiff1d(candidates, daily))
    return np.union1d(daily, others[: count - len(daily)])


def load_case(suite, directory, is_young, arguments):
    """Return the scored sites with full or young histories, each with its forecaster."""
    readings, is_training = suite.readings(directory, is_young)
    run = arguments.runs and arguments.runs / f"{directory.name}-24h-{'young' if is_young else 'full'}"
    if not (run and run.exists()):
        run = commonwatt.train(readings[is_training], run, sites=directory / "sites.csv", horizon="24h")
    forecasters = load_forecasters(run, readings, ExchangeSettings.from_values(), None, {"member": arguments.member})
    forecaster_by_name = {forecaster.series.info.name: forecaster for forecaster in forecasters}
    return [(site, forecaster_by_name[site.name]) for site in suite.sites(directory, is_young) if site.scored]


def score_cases(suite, sites, origin_count):
    """Return, by horizon, the mean scores of the default ensemble, the member alone and their blend."""
    scores = {"1h": [], "24h": []}
    for site, forecaster in sites:
        scored_origins = select_origins(site, forecaster.series, -(-origin_count // len(sites)))
        origins = scored_origins + get_grid_offset(site, forecaster.series)
        anchors = forecaster.find_anchors(origins)
        blend_kw = forecaster.predict(origins)
        leads = forecaster.compute_leads(origins, anchors)
        (member_kw,) = forecaster.member_blender.predict_members(forecaster, anchors, leads, origins)
        member_kw = forecaster.apply_output_limits(member_kw, anchors, origins)
        forecasts_kw = forecaster.without_members().predict(origins), member_kw, blend_kw
        for horizon, rows in scores.items():
            step_count = pd.Timedelta(horizon) // site.step
            rows.append([suite.score(site, scored_origins, values_kw[:, :step_count]) for values_kw in forecasts_kw])
    return {horizon: list(map(suite.mean, zip(*rows, strict=True))) for horizon, rows in scores.items()}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("bench", type=Path)
    parser.add_argument("suites", nargs="+", type=Path)
    parser.add_argument("--member", default="chronos:amazon/chronos-2")
    parser.add_argument("--origins", type=int, default=200)
    parser.add_argument("--runs", type=Path)
    arguments = parser.parse_args()
    sys.path.append(str(arguments.bench))
    suite = import_module("suite")

    ratio_titles = [f"{metric} over {baseline}" for metric in METRICS for baseline in ("default", "member")]
    print_header("Suite", "Case", *ratio_titles, "80% coverage", "Default's coverage")
    all_ratios = []
    for directory, is_young in product(arguments.suites, (False, True)):
        if is_young and not pd.read_csv(directory / "split.csv").young.any():
            continue
        sites = load_case(suite, directory, is_young, arguments)
        for horizon, (default, member, blend) in score_cases(suite, sites, arguments.origins).items():
            ratios = [blend[metric] / baseline[metric] for metric in METRICS for baseline in (default, member)]
            all_ratios.append(ratios)
            cells = [*(f"{ratio:.3f}" for ratio in ratios), f"{blend['coverage']:.1%}", f"{default['coverage']:.1%}"]
            print_row(directory.name, f"{horizon} {'young' if is_young else 'full'}", *cells)
    print_row(
        "Geometric mean", "", *(f"{geometric_mean(ratios):.3f}" for ratios in zip(*all_ratios, strict=True)), "", ""
    )


if __name__ == "__main__":
    main()
