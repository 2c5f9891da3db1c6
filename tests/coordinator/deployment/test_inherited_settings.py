"""A new run inherits the previous run's settings."""

from datetime import timedelta

import pytest

from commonwatt.coordinator.deployment.run_setup import resolve_deployment_settings, resume_or_create_run
from commonwatt.coordinator.deployment.run_store import RunStore

HOUSEHOLD_BUDGET = {"epsilon": 8, "protect": "household"}


@pytest.mark.parametrize(
    ("previous_options", "given_options", "equivalent_options"),
    [
        ({"horizon": "24h", "rounds": 3}, {"rounds": 4}, {"horizon": "24h"}),
        ({"pretrained": False}, {}, {"pretrained": False, "rounds": 8}),
        ({"pretrained": False, "rounds": 4}, {}, {"pretrained": False, "rounds": 4}),
        ({"pretrained": False}, {"pretrained": True}, {}),
        ({"secure_sum": False, "top_k": 0.1}, {}, {"secure_sum": False, "top_k": 0.1}),
        (HOUSEHOLD_BUDGET, {"noise": "strong"}, {"noise": "strong", "protect": "household"}),
        (HOUSEHOLD_BUDGET, {"noise": "none"}, {}),
        ({"epsilon": 8}, {"protect": "household"}, HOUSEHOLD_BUDGET),
        ({"network": "window", "hidden_units": 8}, {"network": "references"}, {}),
        ({"local_epochs": 2}, {"local_steps": 5}, {"local_steps": 5}),
        (
            {"preset": "feeder-personalised", "secure_sum": False},
            {"preset": "solar-gru"},
            {"preset": "solar-gru", "secure_sum": False},
        ),
    ],
)
def test_given_options_override_inherited_settings(previous_options, given_options, equivalent_options):
    previous_settings = resolve_deployment_settings(**previous_options)
    actual = resolve_deployment_settings(previous_settings=previous_settings, **given_options)
    assert actual == resolve_deployment_settings(**equivalent_options)


def test_settings_are_read_from_the_checkpoint_if_a_run_has_no_settings_file(tmp_path):
    run_store = RunStore(tmp_path)
    run, state = resume_or_create_run(run_store, resolve_deployment_settings(horizon="24h"))
    run.save_state(state)
    run.close(state)
    (run.directory / "settings.json").unlink()
    (tmp_path / "0002").mkdir()
    assert run_store.load_latest_settings().horizon == timedelta(hours=24)
