"""Training and validation on all sites of one participant, which yield one weight vector and one error."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from commonwatt.core.arrays import Floats, Weights
from commonwatt.core.lazy import lazy_property
from commonwatt.core.parallel import map_nested
from commonwatt.core.series import SiteSeries
from commonwatt.core.weight_layout import WeightLayout
from commonwatt.settings import TrainingSettings
from commonwatt.settings.privacy import MAX_SITES_PER_ROUND
from commonwatt.site.personalization import personalize_model
from commonwatt.site.site_model import SiteModel
from commonwatt.site.trainer import LocalTrainer

R = TypeVar("R")


class OwnerTrainer:
    """Federated averaging within a participant: each site trains its own copy, and the copies are averaged.

    Weights are flat vectors: the encoder, followed by either one adapter for all sites or one private adapter per site.
    At most `max_site_count` sites train in a round, validate, or keep their features in memory.
    """

    def __init__(
        self,
        series: Sequence[SiteSeries],
        settings: TrainingSettings,
        layout: WeightLayout,
        max_site_count: int = MAX_SITES_PER_ROUND,
    ) -> None:
        self._layout, self._max_site_count = layout, max_site_count
        partitions = [series] if settings.mode == "central" else [[site_series] for site_series in series]
        self.site_trainers = [LocalTrainer(partition, settings) for partition in partitions]

    @lazy_property
    def sample_count(self) -> int:
        return sum(self._map_sites(lambda index: self.site_trainers[index].sample_count))

    @property
    def has_validation_targets(self) -> bool:
        return bool(self._validation_indices)

    def train(self, weights: Floats, round_number: int, settings: TrainingSettings) -> Floats:
        """Return the sample-weighted mean of the sites' trained weights; `weights` itself if no site has samples."""
        indices = self._select_training_sites(round_number, settings.seed)
        if not indices:
            return weights

        def train_site(index: int) -> Floats:
            start_arrays = self._get_site_weights(weights, index)
            return self._layout.flatten(self.site_trainers[index].train(start_arrays, round_number, settings))

        site_vectors = self._map_sites(train_site, indices)
        sample_counts = [self.site_trainers[index].sample_count for index in indices]
        mean_vector = np.average(site_vectors, axis=0, weights=sample_counts).astype(np.float32)
        if len(weights) == self._layout.size:
            return mean_vector
        encoder_size = self._layout.encoder_size
        adapters = weights[encoder_size:].reshape(len(self.site_trainers), -1).copy()
        adapters[indices] = [vector[encoder_size:] for vector in site_vectors]
        return np.concatenate([mean_vector[:encoder_size], adapters.ravel()])

    def compute_validation_error(self, weights: Floats) -> float:
        """Return the mean of the validation sites' errors; NaN if there are none."""
        errors = self._map_sites(
            lambda index: self.site_trainers[index].compute_validation_error(self._get_site_weights(weights, index)),
            self._validation_indices,
        )
        return float(np.mean(errors)) if errors else np.nan

    def release_features(self) -> None:
        for trainer in self.site_trainers:
            trainer.release_features()

    def build_site_models(self, weights: Floats, trains_baseline: bool = False) -> list[SiteModel]:
        return self._map_sites(
            lambda index: personalize_model(
                self.site_trainers[index], self._get_site_weights(weights, index), trains_baseline
            )
        )

    @lazy_property
    def _validation_indices(self) -> list[int]:
        """The sites that validate. They are the same in every round, so that the rounds' errors are comparable."""
        indices = [index for index, trainer in enumerate(self.site_trainers) if trainer.has_validation_targets]
        return sorted(np.random.default_rng(0).permutation(indices)[: self._max_site_count].tolist())

    def _select_training_sites(self, round_number: int, seed: int) -> list[int]:
        def has_samples(index: int) -> bool:
            return any(self._map_sites(lambda index: self.site_trainers[index].sample_count, [index]))

        shuffled_indices = np.random.default_rng([seed, round_number]).permutation(len(self.site_trainers)).tolist()
        return sorted(islice(filter(has_samples, shuffled_indices), self._max_site_count))

    def _get_site_weights(self, weights: Floats, index: int) -> Weights:
        if len(weights) != self._layout.size:
            encoder, adapters = np.split(weights, [self._layout.encoder_size])
            weights = np.concatenate([encoder, adapters.reshape(len(self.site_trainers), -1)[index]])
        return self._layout.unflatten(weights)

    def _map_sites(self, function: Callable[[int], R], indices: Sequence[int] | None = None) -> list[R]:
        """Apply `function` to the sites at `indices`, by default all, and free the features that are not cached."""
        is_over_limit = len(self.site_trainers) > self._max_site_count
        cached_indices = self._validation_indices if is_over_limit else range(len(self.site_trainers))

        def apply_function(index: int) -> R:
            result = function(index)
            if index not in cached_indices:
                self.site_trainers[index].release_features()
            return result

        return map_nested(apply_function, range(len(self.site_trainers)) if indices is None else indices)
