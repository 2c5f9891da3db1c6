"""`train` from an earlier run."""

import math

import numpy as np
import pytest
from scipy.stats import norm
from training.feeder_datasets import TINY_MODEL_SETTINGS, load_feeder_sites

from commonwatt import Run, train
from commonwatt.errors import SettingsError
from commonwatt.readings import truncate_series
from commonwatt.site.trainer import LocalTrainer

SETTINGS = TINY_MODEL_SETTINGS | {"rounds": 1, "personalise": False}


@pytest.mark.parametrize("mode", ["federated", "local"])
def test_training_continues_from_weights_and_settings(tmp_path, mode):
    site = load_feeder_sites()[0]
    first = train([site], tmp_path / "run", **SETTINGS, mode=mode)
    second = train([site], tmp_path / "run", start_from=tmp_path / "run", seed=1)
    assert second.settings == first.settings.model_copy(update={"seed": 1})
    expected = LocalTrainer([site], second.settings).train(first.sites[site.info.name].members["shared"], 1)
    for name, values in Run.load(tmp_path / "run").sites[site.info.name].members["shared"].items():
        np.testing.assert_allclose(values, expected[name], atol=1e-6)


def test_readings_of_start_run_do_not_count_as_unseen():
    site = load_feeder_sites()[0]
    first = train([site], **SETTINGS)
    second = train([truncate_series(site, site.start_s + 8 * 86400)], start_from=first)
    first_model, second_model = first.sites[site.info.name], second.sites[site.info.name]
    assert second_model.held_out_from_s == first_model.held_out_from_s
    assert second_model.trained_until_s == first_model.trained_until_s


def test_guarantee_covers_all_earlier_runs():
    sites = load_feeder_sites()[:1]
    run = train(sites, **SETTINGS, noise_multiplier=2)
    for _ in range(2):
        run = train(sites, start_from=run)
    privacy, mu = run.summary.privacy, math.sqrt(3) / 2
    delta = norm.cdf(mu / 2 - privacy.epsilon / mu) - math.exp(privacy.epsilon) * norm.cdf(
        -mu / 2 - privacy.epsilon / mu
    )
    assert delta == pytest.approx(1e-5)
    assert "plus those of the run that it started from" in privacy.describe()


@pytest.mark.parametrize(
    ("start_mode", "overrides", "message"),
    [
        ("federated", {"epsilon": 8}, "had no noise"),
        ("federated", {"hidden_units": 3}, "different weight shapes"),
        ("local", {"mode": "federated"}, "has no shared weights"),
    ],
)
def test_incompatible_start_run_is_refused(start_mode, overrides, message):
    run = train(load_feeder_sites()[:1], **SETTINGS, mode=start_mode)
    with pytest.raises(SettingsError, match=message):
        train("unread.csv", start_from=run, **overrides)
