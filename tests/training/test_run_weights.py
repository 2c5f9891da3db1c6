"""The storage of a run's weights: common members, shape checks, and the migration to more inputs."""

import json
import mmap
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
from factories import make_series
from safetensors.numpy import load_file

from commonwatt import Run
from commonwatt.coordinator.summary import RunSummary
from commonwatt.errors import RunError
from commonwatt.model import references
from commonwatt.model.migration import WeightMigration
from commonwatt.model.references import network
from commonwatt.model.registry import get_architecture, initialize_weights
from commonwatt.settings import Settings
from commonwatt.site.site_model import SiteModel
from commonwatt.training import weight_spool

SETTINGS = Settings()
START = initialize_weights(SETTINGS)


def scale_weights(factor):
    return {name: factor * values for name, values in START.items()}


def save_run(path, shared, **members_by_site):
    info = make_series(np.ones(24)).info
    sites = {name: SiteModel(replace(info, name=name), 3600, 0, members) for name, members in members_by_site.items()}
    Run(SETTINGS, sites, shared, RunSummary(mode="federated", rounds=1)).save(path)


def update_manifest(path, **values):
    (path / "run.json").write_text(json.dumps(json.loads((path / "run.json").read_text()) | values))


def test_common_members_are_stored_and_loaded_once(tmp_path):
    members = {
        "a": {"shared": scale_weights(2), "start": START},
        "b": {"local": scale_weights(3), "shared": scale_weights(2), "start": scale_weights(1)},
        "private_adapter": {"shared": scale_weights(4)},
    }
    save_run(tmp_path / "run", scale_weights(2), **members)
    assert sum(len(load_file(path)) for path in tmp_path.rglob("*.safetensors")) == 4 * len(START)
    run = Run.load(tmp_path / "run")
    np.testing.assert_equal({name: model.members for name, model in run.sites.items()}, members)
    assert run.sites["a"].members["shared"] is run.sites["b"].members["shared"] is run.shared
    assert run.sites["a"].members["start"] is run.sites["b"].members["start"]

    shutil.rmtree(tmp_path / "run/sites/a")
    np.testing.assert_equal(Run.load(tmp_path / "run").sites["b"].members, members["b"])
    (tmp_path / "run/start.safetensors").unlink()
    with pytest.raises(RunError, match="damaged or incomplete"):
        Run.load(tmp_path / "run")


def test_weights_beyond_the_heap_limit_are_memory_mapped(tmp_path, monkeypatch):
    member_bytes = sum(values.nbytes for values in START.values())
    monkeypatch.setattr(weight_spool, "MAX_HEAP_BYTES", member_bytes)
    monkeypatch.setattr(weight_spool, "_FILE_BYTES", member_bytes * 3 // 2)
    members = {name: {"local": scale_weights(3 + index), "shared": START} for index, name in enumerate("abcd")}
    save_run(tmp_path / "run", START, **members)

    def load_and_count_mapped_sites():
        run = Run.load(tmp_path / "run")
        np.testing.assert_equal({name: model.members for name, model in run.sites.items()}, members)
        assert all(model.members["shared"] is run.shared for model in run.sites.values())
        own_arrays = [model.members["local"].values() for model in run.sites.values()]
        return sum(
            all(not values.flags.writeable and isinstance(values.base.base, mmap.mmap) for values in arrays)
            for arrays in own_arrays
        )

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert load_and_count_mapped_sites() == 3
    assert not list((tmp_path / "cache/commonwatt").iterdir())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "run/run.json"))
    assert load_and_count_mapped_sites() == 0


def test_format_2_loads(tmp_path):
    save_run(tmp_path / "run", START, a={"shared": scale_weights(2)})
    update_manifest(tmp_path / "run", format="commonwatt run 2", input_names=None)
    site_path = tmp_path / "run/sites/a/site.json"
    metadata = json.loads(site_path.read_text()) | {"format": 2}
    del metadata["common_members"]
    site_path.write_text(json.dumps(metadata))
    np.testing.assert_equal(Run.load(tmp_path / "run").sites["a"].members, {"shared": scale_weights(2)})


def test_mismatched_shapes_and_unknown_inputs_are_refused(tmp_path):
    save_run(tmp_path / "run", START, a={"local": {"pair": np.zeros(3)}})
    with pytest.raises(RunError, match="site 'a' does not fit"):
        Run.load(tmp_path / "run")
    update_manifest(tmp_path / "run", input_names={"state": ["moon_phase"]})
    with pytest.raises(RunError, match="input 'moon_phase', which this release lacks"):
        Run.load(tmp_path / "run")


def test_run_with_fewer_inputs_keeps_its_outputs(tmp_path, monkeypatch):
    """The stored run is the current network, and the loading release has one more input in each array."""
    save_run(tmp_path / "run", START, a={"shared": START, "local": scale_weights(0.5)})
    rng, input_names = np.random.default_rng(0), references.get_input_names(SETTINGS)
    anchor_count = network.ANCHORS_PER_SEQUENCE
    inputs = {name: rng.random((len(names), anchor_count), np.float32) for name, names in input_names.items()}
    inputs |= {"sequence": rng.random((len(input_names["sequence"]), 50), np.float32)}

    def compute_outputs(weights, inputs):
        embeddings = network.encode_anchors(weights, inputs["sequence"].T[:, None], inputs["state"].T)
        return network.apply_head(weights, embeddings, inputs | {"ridge_error": np.ones(anchor_count, np.float32)})

    def evaluate(weights, inputs):
        return jax.jit(lambda weights, inputs: compute_outputs(weights, inputs))(weights, inputs)

    expected = evaluate(scale_weights(0.5), inputs)
    new_names = {name: (*names[:2], "new", *names[2:]) for name, names in input_names.items()}
    monkeypatch.setattr(references, "get_input_names", lambda settings: new_names)
    monkeypatch.setattr(references, "initialize_weights", lambda settings: network.sample_random_weights(rng))
    constant_names = "SEQUENCE_CHANNEL_NAMES STATE_NAMES REFERENCE_NAMES REFERENCE_GROUPS SPREAD_NAMES CONTEXT_NAMES"
    for constant_name, names in zip(constant_names.split(), new_names.values(), strict=True):
        monkeypatch.setattr(network, constant_name, names)
    for name, increment in (
        ("_PREDICTOR_COUNT", 2),
        ("_MEAN_COEFFICIENT_COUNT", 2),
        ("_QUANTILE_COEFFICIENT_COUNT", 1),
    ):
        monkeypatch.setattr(network, name, getattr(network, name) + increment)
    # The ridge forecast is the sum of its groups, so the new group must contribute zero.
    new_inputs = {name: np.insert(values, 2, 0 if name == "ridge" else 7, axis=0) for name, values in inputs.items()}
    run = Run.load(tmp_path / "run")
    np.testing.assert_allclose(evaluate(run.sites["a"].members["local"], new_inputs), expected, atol=1e-5)
    assert run.sites["a"].members["shared"] is run.shared
    assert run.shared["anchor"].shape[0] == START["anchor"].shape[0] + 1


@pytest.mark.parametrize(
    ("options", "layer_name", "step_count"),
    [
        ({"convolution_channels": 2}, "convolution", 4),
        ({"cell": "lstm"}, "lstm", 1),
        ({"cell": "feedforward"}, "first", 6),
    ],
)
def test_window_network_gains_zero_rows(options, layer_name, step_count):
    settings = Settings(network="window", window_steps=6, window_inputs="measured", **options)
    stored, stored_names = initialize_weights(settings), get_architecture(settings).get_input_names(settings)
    full_settings = settings.model_copy(update={"window_inputs": "full"})
    migrated = WeightMigration(full_settings, stored_names).convert_weights(stored, "The model")
    stored_rows, rows = (
        weights[f"{layer_name}.weight"].reshape(step_count, -1, stored[f"{layer_name}.weight"].shape[1])
        for weights in (stored, migrated)
    )
    np.testing.assert_array_equal(rows[:, : stored_rows.shape[1]], stored_rows)
    assert not rows[:, stored_rows.shape[1] :].any()
