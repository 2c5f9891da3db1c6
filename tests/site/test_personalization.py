"""Which private members a site trains, and the features that participants keep."""

import numpy as np
import pytest
from factories import generate_feeder_kw, make_series
from training.feeder_datasets import TINY_MODEL_SETTINGS, load_feeder_sites

from commonwatt import train
from commonwatt.model.optimizer import run_optimizer_steps
from commonwatt.model.registry import get_architecture, initialize_weights
from commonwatt.settings import resolve_settings
from commonwatt.site.feature_budget import FeatureBudget
from commonwatt.site.personalization import personalize_model
from commonwatt.site.site_model import SiteModel
from commonwatt.site.trainer import LocalTrainer, TrainingSplit
from commonwatt.training import simulation

SETTINGS = resolve_settings(local_steps=1)
START = initialize_weights(SETTINGS)
SERIES = make_series(generate_feeder_kw(20))


@pytest.fixture(scope="module")
def trainer():
    return LocalTrainer([SERIES], SETTINGS)


@pytest.fixture(scope="module")
def better_weights(trainer):
    """Weights fitted to the validation period, where they therefore beat `START`."""
    split, rng = trainer.datasets[0], np.random.default_rng(0)
    steps = [(1e-4, next(split.examples.iter_batches(split.split_index, SERIES.end_index, rng))) for _ in range(4)]
    return run_optimizer_steps(get_architecture(SETTINGS).get_loss_function(SETTINGS), START, steps)


def test_site_that_gains_from_shared_weights_trains_no_member(trainer, better_weights):
    model = personalize_model(trainer, better_weights)
    assert model.scores["shared_rmse_kw"] < 0.995 * model.scores["start_rmse_kw"]
    assert list(model.members) == ["shared", "start"]
    assert model.get_local_members() == {}


@pytest.fixture(scope="module")
def worse_weights():
    return START | {"adapter.out.bias": START["adapter.out.bias"] + 1}


def test_site_that_gains_nothing_trains_personal_member(trainer):
    assert list(personalize_model(trainer, START).members) == ["personal", "shared"]


def test_personal_member_that_loses_validation_is_scored_and_omitted(trainer, monkeypatch):
    monkeypatch.setattr(trainer, "train", lambda *_: START | {"adapter.out.bias": START["adapter.out.bias"] + 0.05})
    model = personalize_model(trainer, START)
    assert list(model.members) == ["shared"]
    assert model.scores["personal_rmse_kw"] > model.scores["shared_rmse_kw"] == pytest.approx(model.scores["rmse_kw"])


def test_site_that_loses_from_shared_weights_trains_local_member(trainer, worse_weights):
    model = personalize_model(trainer, worse_weights)
    assert model.scores["start_rmse_kw"] < 0.98 * model.scores["shared_rmse_kw"]
    assert "local" in model.members


@pytest.mark.parametrize(
    ("step_s", "days", "expected_step_count"),
    [(3600, 20, 3), (3600, 230, 12), (1800, 230, 12), (900, 230, 25), (300, 400, 32)],
)
def test_local_step_count_follows_history_and_resolution(step_s, days, expected_step_count):
    split = TrainingSplit(make_series(np.ones(days * 86400 // step_s), step_s=step_s), resolve_settings())
    assert split.count_local_steps(split.settings) == expected_step_count


def test_local_mode_trains_every_member(better_weights):
    model = personalize_model(LocalTrainer([SERIES], SETTINGS.to_single_party("local")), better_weights)
    assert list(model.members) == ["local", "personal", "shared", "start"]


def test_baseline_is_stored_outside_the_ensemble(trainer, better_weights, worse_weights, tmp_path):
    personalize_model(trainer, better_weights, trains_baseline=True).save(tmp_path)
    model = SiteModel.load(tmp_path)
    assert list(model.members) == ["shared", "start"]
    assert model.scores["rmse_kw"] == personalize_model(trainer, better_weights).scores["rmse_kw"]
    assert {"local_rmse_kw", "personal_rmse_kw"} <= model.scores.keys()
    expected_members = {"local": personalize_model(trainer, worse_weights).members["local"], "start": START}
    np.testing.assert_equal(model.get_local_members(), expected_members)


def test_feature_budget_bounds_cached_features_and_changes_no_result(monkeypatch):
    sites, settings = load_feeder_sites(), TINY_MODEL_SETTINGS | {"participation": 0.34, "rounds": 4}
    expected_run, participants, cached_counts = train(sites, **settings), [], []

    def create_participant(*arguments, create=simulation.Participant, **options):
        participants.append(create(*arguments, **options))
        return participants[-1]

    def count_cached_sites(*_):
        builders = filter(None, (participant._update_builder for participant in participants))
        cached_counts.append(sum("examples" in vars(item.trainer.site_trainers[0].datasets[0]) for item in builders))

    monkeypatch.setattr(simulation, "Participant", create_participant)
    monkeypatch.setattr(simulation, "FeatureBudget", lambda: FeatureBudget(sites[0].end_index))
    run = train(sites, on_progress=count_cached_sites, **settings)
    assert cached_counts[1:5] == [1] * 4
    np.testing.assert_equal(run.shared, expected_run.shared)
