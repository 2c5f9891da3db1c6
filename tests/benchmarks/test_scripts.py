"""Runs each script in benchmarks/ at a minimal size and checks its output. No test asserts on a measured time."""

import io
import py_compile
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from unittest import mock

import polars as pl
import pytest
from training.feeder_datasets import TINY_MODEL_SETTINGS
from typer.testing import CliRunner

from commonwatt.cli import app
from commonwatt.model.compilation import configure_jax
from commonwatt.settings import resolve_settings
from commonwatt.studies.settings import StudySettings
from commonwatt.studies.splits import generate_rooftop_splits
from commonwatt.synthetic import generate_feeders, generate_rooftops

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks use Linux process APIs")

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
QUICK_TRAIN_OPTIONS = "--rounds 1 --local-steps 1 --no-personalise"


@dataclass(frozen=True)
class ScriptCase:
    script: str
    arguments: str
    """`{suites}` is replaced by the `suites` fixture."""
    row_count: int
    """The minimum number of Markdown table rows in the output, including headers."""
    patterns: tuple[str, ...]


CASES = (
    ScriptCase(
        "attacks",
        "--sites 4 --days 12 --quick",
        14,
        (r"\| trimmed mean \| sign flipped \| \d\.\d{4} \|", r"\| defaults, secure sum \| no attack .* 1\.000 \|"),
    ),
    ScriptCase(
        "congestion",
        "{suites}/feeders {suites}/rooftops --weeks 1 --quick --plot {suites}/reliability.html",
        19,
        (r"\| All \| [\d.]+% \| 0\.\d{4} ", r"\| All \(4\) \| [\d.]+% ", r"\| The other plants \| 4 \| 0% .* 100% \|"),
    ),
    ScriptCase(
        "deployment",
        "rounds --sites 1 --days 12 --quick --no-stock",
        2,
        (r"\| commonwatt, no secure sum \| validation and 1 training step \| \d",),
    ),
    ScriptCase(
        "exchange",
        "--participants 5 --days 4 --intervals 1",
        5,
        (r"\| 5 \| direct calls \| One interval \| \d", r"\| 5 \| Flower over TLS \| One interval \| \d"),
    ),
    ScriptCase("devices", "--platforms cpu --sites 1 --days 10 --repeats 1", 2, (r"\| cpu \| \d.* 0\.0e\+00 \|",)),
    ScriptCase("interfaces", "--sites 1 --only inspect|/sites", 12, (r"\| `inspect` \| \d", r"\| `GET /sites` \| \d")),
    ScriptCase("level_changes", "{suites}/feeders --test", 1, (r"\| feeders \| \d\.\d \| 0 \| 1\.0000 \|",)),
    ScriptCase("week_ahead", "{suites}/feeders --quick", 4, (r"\| Mean \| \d\.\d{3} \| [\d.]+% \|",)),
    ScriptCase("covariates", "{suites}/feeders --quick", 4, (r"\| Ten of noise \| [+-]\d", r"\| Linear \| ")),
    ScriptCase("privacy_cost", "--households 30 --days 12 --quick", 5, (r"\| household, epsilon 8 \| \d\.\d{4} \|",)),
    ScriptCase("reading", "--rows 17520 --repeats 1", 7, (r"\| Parquet, sorted by site \| 17,520 \| \d",)),
    ScriptCase("report", "--sites 2 --repeats 1 --no-demo", 5, (r"\| Its size \| \d", r"\| Switch sites \| \d")),
    ScriptCase("scale", f"--generated 2 --days 12 {QUICK_TRAIN_OPTIONS}", 2, (r"12 days each \| 2 \| 1,152 \| \d",)),
    ScriptCase(
        "secure_sum",
        f"--sites 3 --suite {{suites}}/rooftops --repeats 1 {QUICK_TRAIN_OPTIONS}",
        5,
        (r"\| 3 \| off \| \d", r"\| 3 \| on \| \d", r"\| Off, s \| On, s \| Added \|"),
    ),
    ScriptCase("serving", "--quick", 5, (r"88 requests in .* s, 0 errors, 0 of 80 readings lost",)),
    ScriptCase("startup", "--quick", 6, (r"\| `--help` \| \d", r"\| `forecast`, 5 roofs, day ahead \| \d")),
)
EXTERNAL_REQUIREMENT_BY_SCRIPT = {
    "fleet_service": "a suite of single meters",
    "shared_fits": "the fleet that fleet_service builds",
    "refresh": "a suite of single meters, and mlforecast",
    "accuracy": "the public suites and their scorer",
    "baselines": "the public suites, their scorer and PyTorch",
    "deployment_network": "network namespaces and /dev/net/tun",
    "flower_simulation": "the public suites, PyTorch and Ray",
    "members": "the public suites, their scorer and the extra chronos",
    "throughput": "PyTorch",
    "throughput_torch": "PyTorch",
}
SMALL_NETWORK_SCRIPTS = {"attacks", "privacy_cost"}
"""They train many runs, and their tables do not depend on the network, so `QUICK_TRAINING` gets a cheaper one."""
QUICK_SCRIPTS = {"level_changes", "reading", "week_ahead"}
"""The others run only with `-m extended`."""
HELPER_MODULES = {"deployment_harness", "federation_cases", "meter_fleet", "report_timing", "script_utils"}


def run_script(path, arguments):
    """Run `path` as `__main__` in this process, which shares JAX's import and compilation. Return its stdout."""
    with mock.patch.object(sys, "argv", [str(path), *arguments]), redirect_stdout(io.StringIO()) as stdout:
        runpy.run_path(str(path), run_name="__main__")
    return stdout.getvalue()


@pytest.fixture(autouse=True)
def benchmark_import_path(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)


@pytest.fixture
def in_process_commands(monkeypatch):
    """Make `subprocess.run` execute `commonwatt` and benchmark scripts in this process. `Popen` is unaffected."""
    run_subprocess = subprocess.run
    configure_jax()  # Otherwise a script's temporary cache directory would remain this process's compilation cache.

    def run_command(command, **options):
        program, *arguments = map(str, command)
        if program == sys.executable and arguments[:2] == ["-m", "commonwatt"]:
            result = CliRunner().invoke(app, arguments[2:], catch_exceptions=False)
            assert result.exit_code == 0, result.output
            return subprocess.CompletedProcess(command, 0, result.stdout)
        if program == sys.executable and Path(arguments[0]).parent == BENCHMARKS:
            return subprocess.CompletedProcess(command, 0, run_script(arguments[0], arguments[1:]))
        return run_subprocess(command, **options)

    monkeypatch.setattr(subprocess, "run", run_command)


@pytest.fixture(scope="module")
def suites(tmp_path_factory):
    """A directory with two generated suites, `feeders` and `rooftops`, whose last three days are the test period."""
    root = tmp_path_factory.mktemp("suites")
    feeder_readings, feeder_sites = generate_feeders(30, days=21)
    feeder_sites = feeder_sites.head(2)
    datasets = {
        "feeders": (feeder_readings.join(feeder_sites, on="site", how="semi"), feeder_sites),
        "rooftops": generate_rooftops(4, days=24),
    }
    for name, (readings, sites) in datasets.items():
        (root / name).mkdir()
        readings.write_parquet(root / name / "readings.parquet")
        sites.write_csv(root / name / "sites.csv")
        test_start = pl.lit(readings["timestamp"].max() - timedelta(days=3))
        sites.select("site", test_start=test_start, young=False).write_csv(root / name / "split.csv")
    return root


def test_every_script_is_run_or_listed():
    names = [*{case.script for case in CASES}, *EXTERNAL_REQUIREMENT_BY_SCRIPT, *HELPER_MODULES]
    assert sorted(names) == sorted(path.stem for path in BENCHMARKS.glob("*.py"))
    assert not [name for name in HELPER_MODULES if "__main__" in (BENCHMARKS / f"{name}.py").read_text("utf-8")]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.script, marks=[pytest.mark.extended] * (case.script not in QUICK_SCRIPTS))
        for case in CASES
    ],
)
def test_script_prints_expected_table(case, suites, in_process_commands, monkeypatch):
    if case.script == "report" and not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    if case.script in SMALL_NETWORK_SCRIPTS:
        for name, value in (TINY_MODEL_SETTINGS | {"rounds": 1}).items():
            monkeypatch.setitem(import_module("script_utils").QUICK_TRAINING, name, value)
    arguments = [argument.format(suites=suites) for argument in case.arguments.split()]
    output = run_script(BENCHMARKS / f"{case.script}.py", arguments)
    assert len(re.findall(r"^\| ", output, re.M)) >= case.row_count, output
    assert not re.search(r"\b(nan|inf)\b", output), output
    for pattern in case.patterns:
        assert re.search(pattern, output), output


@pytest.mark.parametrize("script", sorted(EXTERNAL_REQUIREMENT_BY_SCRIPT.keys() - {"throughput_torch"}))
def test_script_with_external_requirement_imports(script):
    assert callable(runpy.run_path(str(BENCHMARKS / f"{script}.py"))["main"])


def test_torch_trainer_compiles(tmp_path):
    py_compile.compile(str(BENCHMARKS / "throughput_torch.py"), str(tmp_path / "compiled.pyc"), doraise=True)


def test_throughput_table_has_one_row_per_window():
    build_feature_table = runpy.run_path(str(BENCHMARKS / "throughput.py"))["build_feature_table"]
    settings = resolve_settings("solar-gru")
    (split,) = generate_rooftop_splits(StudySettings(days=12), 0, 1, 1.0)
    table, window_count = build_feature_table(split.training_series, settings)
    assert len(table) - settings.window_steps == window_count > 0


def test_suite_case_ends_training_at_test_start(suites):
    case = runpy.run_path(str(BENCHMARKS / "federation_cases.py"))["load_suite_case"](suites / "rooftops")
    assert [series.end_index for series in case.training_series] == [21 * 24 - 1] * 4
