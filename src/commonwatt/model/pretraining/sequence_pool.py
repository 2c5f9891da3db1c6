"""A pool of training sequences from many synthetic sites, so that one batch can mix sites."""

import numpy as np
from jax import Array

from commonwatt.core.arrays import Floats
from commonwatt.model.pretraining.series_generator import generate_series
from commonwatt.model.references.batches import LEADS_PER_ANCHOR
from commonwatt.model.references.dataset import ReferenceDataset
from commonwatt.model.references.network import ANCHORS_PER_SEQUENCE, Arrays

SEQUENCES_PER_SITE = 96
_ENCODER_INPUT_NAMES = ("sequence", "state")
_MAX_LEAD_PROBABILITY_BY_HOURS = {1: 0.4, 4: 0.08, 24: 0.46, 96: 0.06}
"""Each lead is uniform up to a maximum that is sampled from this distribution."""


def sample_site_sequences(seed: int) -> dict[str, Floats]:
    """Generate a site and return its training sequences as float16 arrays of shape [sequence, ...]."""
    series, rng = generate_series(seed), np.random.default_rng([seed, 1])
    dataset = ReferenceDataset(series, 48 * 3600 // series.step_s, SEQUENCES_PER_SITE)
    grid = dataset.grid
    max_leads = rng.choice(
        [grid.count_steps(hours) for hours in _MAX_LEAD_PROBABILITY_BY_HOURS],
        (LEADS_PER_ANCHOR, ANCHORS_PER_SEQUENCE * SEQUENCES_PER_SITE),
        p=list(_MAX_LEAD_PROBABILITY_BY_HOURS.values()),
    )
    leads = rng.integers(1, max_leads + 1)
    earliest_start = 0 if np.isnan(series.power_kw[0]) else grid.steps_per_day // 2
    starts = rng.integers(earliest_start, len(series.power_kw) - ANCHORS_PER_SEQUENCE, SEQUENCES_PER_SITE)
    (batch,) = dataset.create_batch_builder(0, grid.length).build_batches(grid.offset + starts[None], leads[None])
    return {name: _to_sequence_major(name, values.clip(-999, 999).astype(np.float16)) for name, values in batch.items()}


def _to_sequence_major(name: str, values: Floats) -> Floats:
    """Return an encoder input as [sequence, step, feature], and any other input as [sequence, ..., pair]."""
    if name in _ENCODER_INPUT_NAMES:
        return values.reshape(-1, SEQUENCES_PER_SITE, values.shape[-1]).swapaxes(0, 1)
    return np.moveaxis(values.reshape(*values.shape[:-1], -1, SEQUENCES_PER_SITE), -1, 0)


def to_batch(sequences: Arrays) -> dict[str, Array]:
    """Invert `_to_sequence_major` for each array, and convert it to float32."""
    batch = {}
    for name, values in sequences.items():
        values = values.astype(np.float32)
        if name in _ENCODER_INPUT_NAMES:
            batch[name] = values.transpose(1, 0, 2)
        else:
            batch[name] = values.transpose(*range(1, values.ndim), 0).reshape(*values.shape[1:-1], -1)
    return batch | {"state": batch["state"].reshape(-1, batch["state"].shape[-1])}


class SequencePool:
    """A ring buffer of the sequences of the latest `site_capacity` sites."""

    def __init__(self, site_capacity: int) -> None:
        self._site_capacity, self.generated_site_count = site_capacity, 0
        self._arrays: dict[str, Floats] = {}

    def add_site(self) -> None:
        start = self.generated_site_count % self._site_capacity * SEQUENCES_PER_SITE
        for name, values in sample_site_sequences(seed=self.generated_site_count).items():
            if name not in self._arrays:
                self._arrays[name] = np.empty((self._site_capacity * len(values), *values.shape[1:]), values.dtype)
            self._arrays[name][start : start + len(values)] = values
        self.generated_site_count += 1

    def sample(self, rng: np.random.Generator, sequence_count: int) -> dict[str, Floats]:
        stored_count = min(self.generated_site_count, self._site_capacity) * SEQUENCES_PER_SITE
        indices = rng.integers(stored_count, size=sequence_count)
        return {name: values[indices] for name, values in self._arrays.items()}
