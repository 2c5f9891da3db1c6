"""Training and forecasting time compared with PyTorch FedAvg, Flower's simulation, LightGBM and Chronos-2.

    python benchmarks/baselines.py BENCH SUITE [--python BASELINES_PYTHON] [--without chronos pytorch flower]

BENCH is the directory of the suites' scorer. BASELINES_PYTHON, by default this one, has lightgbm, and unless they are
omitted, chronos-forecasting, torch and flwr[simulation]. commonwatt's times are for whole commands. The baselines'
times exclude startup and reading, and FedAvg's also the rounds after its best. `train` and LightGBM alternate
`--repeats` times, and their medians are printed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from script_utils import create_parser, print_header, print_row

CHRONOS_ORIGIN_COUNT = 96


def run_json_command(*command, **environment):
    """Run `command`, and parse the first line of its output that is a JSON object."""
    output = subprocess.check_output(command, text=True, env=os.environ | environment, stderr=subprocess.DEVNULL)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def measure_lightgbm(sites, steps_per_hour):
    import peers
    import suite

    start_s = time.perf_counter()
    forecasts = [peers.lightgbm([site], steps_per_hour, True)[site.name] for site in sites]
    duration_s = time.perf_counter() - start_s
    scores = [suite.score(site, site.origins(), forecast) for site, forecast in zip(sites, forecasts, strict=True)]
    return {"duration_s": duration_s, "rmse": suite.mean(scores)["rmse"]}


def measure_chronos(sites, steps_per_hour):
    """Return the seconds per origin by horizon, and the suite's number of origins."""
    import peers
    from chronos import Chronos2Pipeline

    result = {"origin_count": sum(len(site.origins()) for site in sites)}
    pipeline, origins = Chronos2Pipeline.from_pretrained("amazon/chronos-2"), sites[0].origins()[:CHRONOS_ORIGIN_COUNT]
    peers.chronos(pipeline, sites[0], origins[:2], steps_per_hour)  # Warm-up.
    for horizon, horizon_steps in (("1h", steps_per_hour), ("24h", 24 * steps_per_hour)):
        start_s = time.perf_counter()
        peers.chronos(pipeline, sites[0], origins, horizon_steps)
        result[horizon] = (time.perf_counter() - start_s) / len(origins)
    return result


def measure_peer(name, bench_directory, suite_directory):
    """Runs under BASELINES_PYTHON."""
    sys.path.insert(0, str(bench_directory))
    import suite

    sites = [site for site in suite.sites(suite_directory, young=False) if site.scored]
    steps_per_hour = round(3600 / sites[0].step.total_seconds())
    return {"lightgbm": measure_lightgbm, "chronos": measure_chronos}[name](sites, steps_per_hour)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("bench", type=Path)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--without", nargs="+", choices=["chronos", "pytorch", "flower"], default=[])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        print(json.dumps(measure_peer(arguments.peer, arguments.bench, arguments.suite)))
        return
    scorer = (sys.executable, arguments.bench / "score.py", arguments.suite, "--json")
    peer_command = (arguments.python, __file__, arguments.bench, arguments.suite, "--peer")
    warm_runs, lightgbm_runs, day_ahead = [], [], None
    with tempfile.TemporaryDirectory() as cache_directory:
        cold = run_json_command(*scorer, XDG_CACHE_HOME=cache_directory)
        for _ in range(arguments.repeats):
            warm_runs.append(run_json_command(*scorer, XDG_CACHE_HOME=cache_directory))
            lightgbm_runs.append(run_json_command(*peer_command, "lightgbm"))
        if "chronos" not in arguments.without:
            day_ahead = run_json_command(*scorer, "--horizon", "24h", XDG_CACHE_HOME=cache_directory)
    train_s, lightgbm_s = (
        median(run["train_s"] for run in warm_runs),
        median(run["duration_s"] for run in lightgbm_runs),
    )
    rows = {
        "`commonwatt train`": (train_s, warm_runs[0]["rmse"]),
        "`commonwatt train`, the first on a machine": (cold["train_s"], cold["rmse"]),
        "LightGBM per site, with its forecasts": (lightgbm_s, lightgbm_runs[0]["rmse"]),
    }
    flower_script = Path(__file__).with_name("flower_simulation.py")
    fedavg_variants = {
        "pytorch": ("PyTorch FedAvg", []),
        "flower": ("The same in Flower's simulation", [flower_script]),
    }
    for name, (label, wrapper) in fedavg_variants.items():
        if name not in arguments.without:
            result = run_json_command(arguments.python, *wrapper, arguments.bench / "torch_fedavg.py", arguments.suite)
            rows[f"{label}, to its best round ({result['best_round']})"] = (result["seconds_to_best"], result["rmse"])
    print_header("Next hour", "Seconds", "Times commonwatt's", "RMSE")
    for name, (seconds, rmse) in rows.items():
        print_row(name, f"{seconds:.1f}", f"{seconds / train_s:.2f}", f"{rmse:.4f}")
    if day_ahead:
        chronos = run_json_command(*peer_command, "chronos")
        print_header("Per origin", "`commonwatt backtest`, ms", "Chronos-2, ms", "Ratio")
        for horizon, case in (("1h", warm_runs[0]), ("24h", day_ahead)):
            backtest_s, chronos_s = case["backtest_s"] / chronos["origin_count"], chronos[horizon]
            print_row(horizon, f"{backtest_s * 1000:.2f}", f"{chronos_s * 1000:.0f}", f"{chronos_s / backtest_s:.0f}")


if __name__ == "__main__":
    main()
