"""Model poisoning: two of ten sites send scaled or sign-flipped updates."""

from functools import cache
from statistics import fmean

import numpy as np
import pytest
from training.feeder_datasets import FAST_TRAINING_SETTINGS, load_feeder_sites

from commonwatt import train
from commonwatt.coordinator.state import create_initial_state
from commonwatt.model import references
from commonwatt.model.registry import initialize_weights
from commonwatt.protocol.messages import FinishRequest
from commonwatt.readings import read_sites
from commonwatt.settings import resolve_settings
from commonwatt.settings.inputs import InputSettings
from commonwatt.site.client_state import ClientState
from commonwatt.site.update_builder import UpdateBuilder
from commonwatt.synthetic import generate_rooftops


@cache
def load_rooftop_sites():
    return read_sites([generate_rooftops(10, days=20)[0]], InputSettings(timezone="Asia/Muscat", kind="pv"))


@pytest.fixture(scope="module", autouse=True)
def shared_features():
    """Compute each site's features once for all runs, whose settings differ only in the aggregation."""
    build_dataset, dataset_by_site = references.build_dataset, {}

    def get_dataset(series, *arguments):
        if series.info.name not in dataset_by_site:
            dataset_by_site[series.info.name] = build_dataset(series, *arguments)
        return dataset_by_site[series.info.name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(references, "build_dataset", get_dataset)
        yield


@cache
def compute_honest_site_error(attack_factor, **settings):
    """Return the shared model's validation RMSE relative to persistence, averaged over the eight honest sites."""
    build_honest_update = UpdateBuilder.build_update
    attacker_names = [site.info.name for site in load_rooftop_sites()[:2]]

    def build_poisoned_update(self, request, noise_shares=1):
        update = build_honest_update(self, request, noise_shares)
        is_attacker = self.trainer.site_trainers[0].datasets[0].series.info.name in attacker_names
        return update.model_copy(update={"values": update.values * attack_factor}) if is_attacker else update

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(UpdateBuilder, "build_update", build_poisoned_update)
        run = train(load_rooftop_sites(), **FAST_TRAINING_SETTINGS | settings)
    honest_scores = [model.scores for name, model in run.sites.items() if name not in attacker_names]
    return fmean(scores["rmse_kw"] / scores["persistence_rmse_kw"] for scores in honest_scores)


@pytest.mark.parametrize("secure_sum", [False, True])
@pytest.mark.parametrize("attack_factor", [1000, -10])
def test_default_aggregation_is_no_worse_than_initial_model(attack_factor, secure_sum):
    initial_error = compute_honest_site_error(1, rounds=1, server_learning_rate=1e-9)
    assert compute_honest_site_error(attack_factor, secure_sum=secure_sum) < 1.01 * initial_error


@pytest.mark.parametrize("attack_factor", [1000, -10])
def test_trimmed_mean_stays_close_to_run_without_attack(attack_factor):
    assert compute_honest_site_error(attack_factor, aggregation="trimmed-mean") < 1.02 * compute_honest_site_error(1)


def test_site_drops_poisoned_shared_model():
    settings = resolve_settings(**FAST_TRAINING_SETTINGS | {"personalise": True})
    state = create_initial_state(settings, initialize_weights(settings))
    poisoned_weights = state.weights + np.random.default_rng(0).normal(size=len(state.weights)).astype(np.float32)
    builder = UpdateBuilder(load_feeder_sites()[:1], settings, ClientState())
    (model,) = builder.build_site_models(FinishRequest(round=2, plan=state.plan, weights=poisoned_weights))
    assert "shared" not in model.members
    assert model.scores["skill"] > 0
