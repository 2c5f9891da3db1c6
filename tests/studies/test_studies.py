"""End-to-end tests of both studies at a minimal size."""

from unittest.mock import Mock

import polars as pl
import pytest
from typer.testing import CliRunner

from commonwatt.cli import app
from commonwatt.errors import SettingsError
from commonwatt.studies import experiment_runner, regressors, splits
from commonwatt.studies.study import PAPERS, run_study
from commonwatt.synthetic import generate_feeders, generate_rooftops

MINIMAL_SETTINGS = {"hidden_units": 4, "rounds": 2}
DEFAULT_MODEL_SETTINGS = {"rounds": 1, "local_steps": 1, "personalise": False}
UNSAFE_SITE_NAME = "=<script>/1"


def write_study_inputs(directory, readings, sites):
    readings.write_parquet(directory / "readings.parquet")
    sites.write_csv(directory / "sites.csv")
    return {"readings": directory / "readings.parquet", "sites": directory / "sites.csv", "out": directory / "out"}


def read_result_values(directory):
    table = pl.read_csv(directory / "results.csv", schema_overrides={"setting": pl.String})
    assert table.columns == ["experiment", "setting", "seed", "metric", "value"]
    assert table["value"].is_finite().all()
    assert not table.drop("value").is_duplicated().any()
    return {(experiment, setting, metric): value for experiment, setting, _, metric, value in table.rows()}


@pytest.fixture(scope="module", autouse=True)
def cheap_baselines():
    """Replace the regressors, which `test_scoring` covers, by ridge, and train the default model for one step."""
    train = experiment_runner.train

    def fit_ridge(name, seed, windows, targets):
        return pytest.importorskip("sklearn.linear_model").Ridge().fit(windows, targets).predict

    def train_briefly(sites, **values):
        return train(sites, **values if "network" in values else values | DEFAULT_MODEL_SETTINGS)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(regressors, "_fit_regressor", fit_ridge)
        patch.setattr(experiment_runner, "train", train_briefly)
        yield


@pytest.fixture(scope="module")
def solar_study(tmp_path_factory):
    pytest.importorskip("sklearn")
    paths = write_study_inputs(tmp_path_factory.mktemp("solar_study"), *generate_rooftops(3, days=9))
    return paths, run_study("muscat", **paths, **MINIMAL_SETTINGS)


@pytest.fixture(scope="module")
def feeder_study(tmp_path_factory):
    names = {
        "f1_apartments": UNSAFE_SITE_NAME,
        "f4_high_pv": "f4_high_pv",
        "f5_electric_heating": "f5_electric_heating",
    }
    frames = [
        frame.filter(pl.col("site").is_in(list(names))).with_columns(pl.col("site").replace(names))
        for frame in generate_feeders(60, days=9, step_minutes=60)
    ]
    paths = write_study_inputs(tmp_path_factory.mktemp("feeders"), *frames)
    return paths, run_study("feeders", **paths, **MINIMAL_SETTINGS)


@pytest.mark.extended
def test_solar_study_runs_on_user_readings(solar_study):
    paths, results = solar_study
    values = read_result_values(paths["out"])
    expected = "models clients dropout local_epochs aggregation noise seasons capacity communication"
    assert list(dict.fromkeys(experiment for experiment, _, _ in values)) == expected.split()
    unmeasured = [claim.experiment for claim in PAPERS["muscat"].claims if not claim.evaluate(results).values]
    assert unmeasured == ["non_iid", "seasons"]
    # Three sites send a GRU of 4 units on 5 inputs, and its head of 4 outputs, in each of two rounds.
    assert values["models", "fl_gru", "parameters_sent"] == 3 * 2 * (3 * 4 * (5 + 4 + 1) + 4 * 5)
    assert values["communication", "fl_gru", "bytes"] > 2 * 4 * values["models", "fl_gru", "parameters_sent"]
    assert values["models", "local_gru", "parameters_sent"] == 0
    assert values["noise", "0.1", "epsilon"] > values["noise", "2.0", "epsilon"]


@pytest.mark.extended
def test_feeder_study_runs_on_user_readings(feeder_study):
    paths, results = feeder_study
    values = read_result_values(paths["out"])
    expected = "regimes heterogeneity privacy participation top_k cell communication"
    assert list(dict.fromkeys(experiment for experiment, _, _ in values)) == expected.split()
    unmeasured = [claim.setting for claim in PAPERS["feeders"].claims if not claim.evaluate(results).values]
    assert unmeasured == ["personalised/f6_sparse_rural", "personalised_different"]
    sent = {name: values["communication", name, "parameters_per_feeder_round"] for name in ("fedavg", "personalised")}
    assert sent["fedavg"] - sent["personalised"] == 2 * (4 * 4 + 4)  # the adapter's two layers
    dense_count = values["top_k", "100%", "parameters_sent"]
    assert values["top_k", "10%", "parameters_sent"] == pytest.approx(dense_count / 10, 0.02)
    assert ("regimes", f"local/{UNSAFE_SITE_NAME}", "rmse") in values
    assert UNSAFE_SITE_NAME not in (paths["out"] / "report.html").read_text()


@pytest.mark.extended
def test_resumed_study_reruns_only_corrupt_trials(solar_study, monkeypatch):
    paths, _ = solar_study
    before = read_result_values(paths["out"])
    corrupt_path = next(
        path for path in (paths["out"] / "trials").glob("network-*") if '"epsilon"' not in path.read_text()
    )
    corrupt_path.write_text(corrupt_path.read_text()[:100])
    train_spy = Mock(wraps=experiment_runner.train)
    monkeypatch.setattr(experiment_runner, "train", train_spy)
    run_study("muscat", **paths, **MINIMAL_SETTINGS)
    after = read_result_values(paths["out"])
    assert train_spy.call_count == 1
    assert all(after[key] == pytest.approx(before[key], 1e-3) for key in before if key[2] != "training_seconds")


def test_trial_cache_misses_on_different_readings(tmp_path):
    def compute_rmse(seed):
        paths = write_study_inputs(tmp_path, *generate_rooftops(2, days=9, seed=seed))
        results = run_study("muscat", **paths, **MINIMAL_SETTINGS, experiments="seasons")
        return results["seasons"]["dec-feb"][0].metrics["rmse"]

    assert compute_rmse(1) != compute_rmse(2)


@pytest.mark.parametrize(
    ("name", "experiment", "row"),
    [("muscat", "seasons", ("dust", "rmse")), ("feeders", "heterogeneity", ("feeder/f4_high_pv", "pv_penetration"))],
)
def test_study_command_on_generated_sites(name, experiment, row, tmp_path, monkeypatch):
    if name == "feeders":  # Only the rooftops' seasons need two generated years.
        monkeypatch.setattr(splits, "TEST_DAYS", 14)
        monkeypatch.setattr(splits, "_count_generated_days", lambda settings: 42)
    size_options = ["--quick", "--hidden-units", "4", "--rounds", "1", "--days", "6", "--seed", "5"]
    result = CliRunner().invoke(
        app, ["study", name, *size_options, "--experiments", experiment, "--out", str(tmp_path)]
    )
    assert result.exit_code == 0, result.output
    assert 0 < read_result_values(tmp_path)[experiment, *row] < 1
    assert set(pl.read_csv(tmp_path / "results.csv")["seed"]) == {5}
    assert "Too small to conclude anything" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("oman", {}, "choose muscat or feeders"),
        ("muscat", {"experiments": "models,cell"}, "no experiment 'cell'; choose from models"),
        ("muscat", {"timezone": "UTC"}, "--timezone applies only to input files; add --readings"),
        ("muscat", {"ev_share": 0.2}, "--ev-share applies only to generated feeders"),
        ("feeders", {"days": 0}, "--days cannot be 0"),
    ],
)
def test_rejects_invalid_options_before_writing(name, options, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        run_study(name, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
