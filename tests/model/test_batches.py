import jax
import numpy as np
import pytest
from factories import ROOFTOP_INFO, generate_feeder_kw, generate_rooftop_kw, make_series

from commonwatt.model.references import initialize_weights, network
from commonwatt.model.references.dataset import ReferenceDataset
from commonwatt.settings import resolve_settings

ROOFTOP = ReferenceDataset(make_series(generate_rooftop_kw(12), ROOFTOP_INFO), 2, 2)
BUILDER = ROOFTOP.create_batch_builder(0, ROOFTOP.grid.length)
STARTS = ROOFTOP.grid.offset + np.array([[30, 100], [60, 200], [150, 170]])
LEADS = np.random.default_rng(0).integers(1, 3, (3, 2, 64))


def test_batch_is_independent_of_its_block():
    for index, batch in enumerate(BUILDER.build_batches(STARTS, LEADS)):
        (expected,) = BUILDER.build_batches(STARTS[[index]], LEADS[[index]])
        assert batch.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(batch[name], values, atol=1e-5, err_msg=name)


def test_omitting_masked_pairs_preserves_loss():
    (full_batch,) = BUILDER.build_batches(STARTS[:1], LEADS[:1])
    pairs = np.flatnonzero(full_batch["mask"])
    assert 40 < len(pairs) < 90
    (batch,) = BUILDER.build_batches(STARTS[:1], LEADS[0].ravel()[None, None, pairs], pairs[None] % 64)
    compute_losses = jax.jit(lambda weights, *batches: [network.compute_loss(weights, batch) for batch in batches])
    loss, expected_loss = map(float, compute_losses(initialize_weights(resolve_settings()), batch, full_batch))
    assert loss == pytest.approx(expected_loss, rel=1e-5)


def test_pv_batches_have_half_the_pairs_and_prefer_daylight():
    feeder = ReferenceDataset(make_series(generate_feeder_kw(12)), 2, 2)
    feeder_masks, rooftop_masks = (
        np.array([batch["mask"] for batch in dataset.iter_batches(0, 12 * 24, np.random.default_rng(0), 7)])
        for dataset in (feeder, ROOFTOP)
    )
    assert (feeder_masks.shape, rooftop_masks.shape) == ((7, 128), (7, 64))
    assert rooftop_masks.mean() > 0.7
