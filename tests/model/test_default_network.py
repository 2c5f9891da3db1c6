from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from commonwatt.model.pretraining import sequence_pool
from commonwatt.model.pretraining.__main__ import main as pretrain
from commonwatt.model.pretraining.series_generator import generate_series
from commonwatt.model.references import PRETRAINED_WEIGHTS_PATH, network
from commonwatt.model.references.dataset import ReferenceDataset
from commonwatt.readings import truncate_series

PRETRAINED_WEIGHTS = load_file(PRETRAINED_WEIGHTS_PATH)
UNSEEN_SEEDS = st.integers(10**6, 2 * 10**6)


def compute_forecast_kw(series, anchors, leads):
    return ReferenceDataset(series, int(leads.max()), 16).predict([PRETRAINED_WEIGHTS], anchors, leads, anchors + 1)[0]


@settings(max_examples=8, derandomize=True, deadline=None)
@given(UNSEEN_SEEDS, st.floats(0.02, 0.99))
def test_forecast_is_causal(seed, anchor_fraction):
    series = generate_series(seed)
    anchor, steps_per_day = int(anchor_fraction * len(series.power_kw)), 86400 // series.step_s
    leads = np.array([[1, 2, steps_per_day - 1, steps_per_day, steps_per_day + 1, 2 * steps_per_day]])
    truncated = truncate_series(series, series.start_s + (anchor + 1) * series.step_s)
    full_kw = compute_forecast_kw(series, np.array([anchor]), leads)
    truncated_kw = compute_forecast_kw(replace(truncated, filled_kw=truncated.power_kw), np.array([anchor]), leads)
    assert np.isfinite(full_kw).all()
    np.testing.assert_allclose(full_kw, truncated_kw, atol=2e-4)


@settings(max_examples=3, derandomize=True, deadline=None)
@given(UNSEEN_SEEDS)
def test_forecast_is_scale_equivariant(seed):
    series = generate_series(seed)
    info = replace(series.info, capacity_kw=series.info.capacity_kw and 1000 * series.info.capacity_kw)
    scaled = replace(series, info=info, power_kw=1000 * series.power_kw, filled_kw=1000 * series.filled_kw)
    anchors = np.arange(series.end_index - 20, series.end_index)
    leads = np.full((20, 1), 3)
    np.testing.assert_allclose(
        compute_forecast_kw(scaled, anchors, leads) / 1000, compute_forecast_kw(series, anchors, leads), atol=2e-3
    )


def test_pretrained_weights_outperform_ridge_on_unseen_series():
    untrained_weights = network.sample_random_weights(np.random.default_rng(0))  # These give the ridge forecast.
    error_ratios = []
    for series in map(generate_series, range(10**6, 10**6 + 12)):
        anchors = np.flatnonzero(np.isfinite(series.power_kw[:-2]))[200::5]
        leads, actual_kw = np.full((len(anchors), 1), 2), series.power_kw[anchors + 2]
        members = [PRETRAINED_WEIGHTS, untrained_weights]
        forecasts_kw = ReferenceDataset(series, 2, 16).predict(members, anchors, leads, anchors + 1)[:, :, 0, 0]
        pretrained_error_kw, ridge_error_kw = np.nanstd(forecasts_kw - actual_kw, axis=1)
        error_ratios.append(pretrained_error_kw / ridge_error_kw)
    assert np.mean(error_ratios) < 0.98


@pytest.mark.extended
def test_pretraining_reduces_loss_and_preserves_weight_shapes(tmp_path):
    pretrain(steps=25, series=2, out=tmp_path / "weights.safetensors")
    trained_weights = load_file(tmp_path / "weights.safetensors")
    expected_shapes = {name: values.shape for name, values in PRETRAINED_WEIGHTS.items()}
    assert {name: values.shape for name, values in trained_weights.items()} == expected_shapes
    batch = sequence_pool.to_batch(sequence_pool.sample_site_sequences(0))
    initial_loss = network.compute_loss(network.sample_random_weights(np.random.default_rng(0)), batch)
    final_loss = network.compute_loss(trained_weights, batch)
    assert final_loss < initial_loss != pytest.approx(final_loss)
