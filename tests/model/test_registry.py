import os
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
from factories import generate_feeder_kw, make_series

from commonwatt.model import compilation
from commonwatt.model.registry import ARCHITECTURE_MODULES, get_architecture
from commonwatt.settings import TrainingSettings, resolve_settings

FEATURE_LAST_INPUTS = ("sequence", "state", "windows")
PRINT_JAX_CONFIGURATION = """
import jax
initial = dict(jax.config.values)
import commonwatt.model.optimizer, commonwatt.model.references, commonwatt.model.window
print(all(jax.config.values[name] == value for name, value in initial.items()))
commonwatt.model.compilation.compile_function(abs)(1.0)
print(jax.config.jax_compilation_cache_dir)
"""


def test_every_network_setting_is_registered():
    assert set(ARCHITECTURE_MODULES) == set(get_args(TrainingSettings.model_fields["network"].annotation))


@pytest.mark.parametrize(
    ("options", "expected_pretrained"),
    [
        ({}, True),
        ({"pretrained": False}, False),
        ({"network": "window"}, False),
        ({"network": "window", "window_inputs": "full"}, False),
    ],
    ids=str,
)
def test_architecture_describes_its_inputs_and_weights(options, expected_pretrained):
    settings, series = resolve_settings(**options), make_series(generate_feeder_kw(4))
    architecture = get_architecture(settings)
    dataset = architecture.build_dataset(series, settings, series.end_index)
    batch = next(dataset.iter_batches(0, series.end_index, np.random.default_rng(0)))
    for input_name, feature_names in architecture.get_input_names(settings).items():
        feature_count = batch[input_name].shape[-1 if input_name in FEATURE_LAST_INPUTS else 0]
        assert len(set(feature_names)) == len(feature_names) == feature_count
    assert architecture.is_pretrained(settings) == expected_pretrained


@pytest.mark.parametrize("has_user_cache", [False, True])
def test_cache_is_enabled_on_first_call_unless_configured(tmp_path, has_user_cache):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    expected_directory = tmp_path / "user" if has_user_cache else tmp_path / "commonwatt" / "jax"
    if has_user_cache:
        environment["JAX_COMPILATION_CACHE_DIR"] = str(expected_directory)
    output = subprocess.check_output([sys.executable, "-c", PRINT_JAX_CONFIGURATION], env=environment, text=True)
    assert output.splitlines() == ["True", str(expected_directory)]
    assert has_user_cache or any(expected_directory.iterdir())


def test_function_compiles_without_an_option_that_xla_rejects(monkeypatch):
    monkeypatch.setattr(compilation, "_SMALL_MATRIX_OPTION", ("xla_removed_option", ""))
    assert compilation.compile_function(abs, has_small_matrices=True)(-2.0) == 2
