"""A user's aggregation strategy."""

import json
from pathlib import Path

import numpy as np
import pytest
from training.feeder_datasets import TINY_MODEL_SETTINGS, load_feeder_sites

from commonwatt import Run, train
from commonwatt.coordinator.deployment.run_setup import resolve_deployment_settings
from commonwatt.coordinator.strategies import AggregationStrategy, FedAvg, registry
from commonwatt.errors import FederationError, RunError, SettingsError
from commonwatt.model.registry import initialize_weights
from commonwatt.settings import TrainingSettings
from commonwatt.site.trainer import LocalTrainer

SETTINGS = TINY_MODEL_SETTINGS | {"rounds": 1, "personalise": False}
STRATEGY_SOURCE = """
from pathlib import Path
from commonwatt.coordinator.strategies import AggregationStrategy

Path("imported").touch()

class LastSite(AggregationStrategy):
    def aggregate(self, updates, max_update_count, settings):
        return updates[-1].values
"""


class Constant(AggregationStrategy):
    def __init__(self, values):
        self.values = values

    def aggregate(self, updates, max_update_count, settings):
        return self.values


class ZeroStep(FedAvg):
    def compute_step(self, update, moments):
        return 0 * update, None


class ErrorWeighted(Constant):
    requires_site_errors = True


@pytest.fixture
def strategy_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("last_site.py").write_text(STRATEGY_SOURCE)


@pytest.mark.usefixtures("strategy_file")
def test_strategy_from_file_aggregates_and_stored_run_imports_nothing(monkeypatch):
    sites = load_feeder_sites()[:2]
    run = train(sites, "run", **SETTINGS, aggregation="last_site.py:LastSite")
    expected = LocalTrainer(sites[1:], run.settings).train(initialize_weights(run.settings), 1)
    for name, values in run.shared.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-6)

    Path("imported").unlink()
    monkeypatch.setattr(registry, "_custom_strategies", {})
    assert Run.load("run").settings.aggregation == "custom:updates:LastSite"
    with pytest.raises(SettingsError, match=r"pass --aggregation FILE\.py:LastSite again"):
        train(sites, start_from="run")
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["settings"]["aggregation"] = "last_site:LastSite"
    Path("run/run.json").write_text(json.dumps(manifest))
    with pytest.raises(RunError):
        Run.load("run")
    with pytest.raises(SettingsError):  # As a site parses a coordinator's plan.
        TrainingSettings.from_values(aggregation="last_site:LastSite")
    assert not Path("imported").exists()
    assert (
        resolve_deployment_settings(aggregation="last_site:LastSite", secure_sum=False).aggregation_inputs == "updates"
    )


def test_server_optimizer_runs_under_secure_sum_with_noise():
    run = train(load_feeder_sites()[:3], **SETTINGS, aggregation=ZeroStep, epsilon=8)
    assert run.summary.secure_sum
    assert run.summary.history[0].outcome == "applied"
    assert all(np.array_equal(run.shared[name], values) for name, values in initialize_weights(run.settings).items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"aggregation": Constant(0), "secure_sum": True}, "Constant needs each site's update, which the secure sum"),
        ({"aggregation": ErrorWeighted(0), "epsilon": 8, "secure_sum": False}, "which a privacy budget keeps"),
        ({"aggregation": Constant}, "a class that takes no arguments"),
        ({"aggregation": "absent.py:Strategy"}, "Cannot load"),
        ({"aggregation": "math:pi"}, "is not a strategy"),
    ],
)
def test_unusable_strategy_is_refused(options, message):
    with pytest.raises(SettingsError, match=message):
        train("unread.csv", **options)


def test_invalid_aggregate_is_refused():
    with pytest.raises(FederationError, match=r"Constant.aggregate returned .* the wrong shape \(2,\)"):
        train(load_feeder_sites()[:1], **SETTINGS, aggregation=Constant(np.zeros(2)))
