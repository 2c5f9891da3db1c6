"""Computation of a participant's update for a round: local training, clipping, noise and sparsification."""

import math
import secrets
from collections.abc import Sequence

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.core.lazy import lazy_property
from commonwatt.core.series import SiteSeries
from commonwatt.core.weight_layout import WeightLayout, has_private_adapters
from commonwatt.errors import FederationError
from commonwatt.model.registry import initialize_weights
from commonwatt.privacy.clipping import clip_by_norm
from commonwatt.privacy.mechanism import GaussianMechanism, build_mechanism
from commonwatt.privacy.randomness import KEY_BYTES
from commonwatt.privacy.signing import compute_digest
from commonwatt.protocol.messages import (
    MAX_SAMPLE_COUNT,
    MAX_VALIDATION_ERROR,
    FinishRequest,
    TrainRequest,
    UpdateReply,
)
from commonwatt.settings import TrainingSettings
from commonwatt.settings.privacy import MAX_SITES_PER_ROUND
from commonwatt.site.client_state import ClientState
from commonwatt.site.households import build_household_groups
from commonwatt.site.owner_trainer import OwnerTrainer
from commonwatt.site.site_model import SiteModel
from commonwatt.site.sparsification import sparsify_top_k


class UpdateBuilder:
    """Builds a participant's one update per round, and its sites' final models. Weights are as in `OwnerTrainer`."""

    def __init__(self, series: Sequence[SiteSeries], settings: TrainingSettings, client_state: ClientState) -> None:
        self.settings, self.client_state, self._series = settings, client_state, series
        self.mechanism = build_mechanism(settings)
        self.layout = WeightLayout.from_weights(initialize_weights(settings))
        self.trainer = OwnerTrainer(series, settings, self.layout)
        self._error_by_weights_digest: dict[bytes, float] = {}
        self._group_trainers: list[OwnerTrainer] | None = None
        if self.mechanism and settings.privacy_unit == "household":
            max_site_count = math.ceil(MAX_SITES_PER_ROUND / self.mechanism.term_count)
            self._group_trainers = [
                OwnerTrainer(group, settings, self.layout, max_site_count)
                for group in build_household_groups(series, settings)
            ]

    @property
    def idle(self) -> bool:
        """Whether the site skips rounds for lack of samples. Never true with noise, since skipping would reveal it."""
        return not self.mechanism and not self.trainer.sample_count

    def build_update(self, request: TrainRequest, noise_shares: int = 1) -> UpdateReply:
        """Return the reply to `request`. At least `noise_shares` sites add their noise to the same sum."""
        start_weights = self._assemble_start_weights(request)
        if self.mechanism:
            update = self._build_noisy_update(request, start_weights, self.mechanism, noise_shares)
        else:
            update = self._build_noiseless_update(request, start_weights)
        if request.learn and self.settings.top_k:
            indices, values, residual = sparsify_top_k(update.values, self.client_state.unsent, self.settings.top_k)
            self.client_state = self.client_state.model_copy(update={"unsent": residual})
            update = update.model_copy(update={"indices": indices, "values": values})
        return update

    def compute_clipped_sum(self, request: TrainRequest, mechanism: GaussianMechanism) -> Floats:
        """Return the sum of clipped terms before noise: one term for all sites, or one per household group.

        Each group's term depends only on that group's readings and on `request`.
        """
        start_weights, shared_size = self._assemble_start_weights(request), len(request.weights)
        if self._group_trainers is None:
            weight_delta = self._train_weights(request, start_weights)[:shared_size] - request.weights
            return clip_by_norm(weight_delta, mechanism.clip_norm)
        # Annealing is off: a term below the clip norm gets the same noise, so its signal-to-noise ratio is lower.
        group_settings = self.settings.model_copy(
            update={"local_epochs": None, "local_steps": self.settings.group_steps, "anneal": False}
        )
        clipped_sum = np.zeros(shared_size)
        for trainer in self._group_trainers:
            trained_weights = trainer.train(start_weights, request.round, group_settings)
            clipped_sum += clip_by_norm(trained_weights - start_weights, mechanism.clip_norm)
        return clipped_sum

    def build_site_models(self, request: FinishRequest, trains_baseline: bool = False) -> list[SiteModel]:
        weights = self._assemble_best_weights(request.weights, request.best_round)
        return self.trainer.build_site_models(weights, trains_baseline)

    def _assemble_best_weights(self, weights: Floats, best_round: int) -> Floats:
        """Return `weights` with the sites' private adapters as of `best_round`, if they had any."""
        weights = _validate_weights(weights, self.layout.size)
        adapters = self._get_adapters_before(best_round)
        return weights if adapters is None else np.concatenate([weights[: self.layout.encoder_size], adapters])

    def _assemble_start_weights(self, request: TrainRequest) -> Floats:
        """Return the request's weights, followed by each site's adapter in rounds where adapters are private."""
        shared_weights = _validate_weights(request.weights, self.layout.get_shared_size(self.settings, request.round))
        if not has_private_adapters(self.settings, request.round):
            return shared_weights
        adapters = self._get_adapters_before(request.round)
        if adapters is None:
            adapter = request.adapter
            if adapter is None:  # The client state was lost.
                adapter = self.layout.flatten(initialize_weights(self.settings))[len(shared_weights) :]
            _validate_weights(np.concatenate([shared_weights, adapter]), self.layout.size)
            adapters = np.tile(adapter, len(self._series))
        return np.concatenate([shared_weights, adapters])

    def _get_adapters_before(self, round_number: int) -> Floats | None:
        """Return the sites' concatenated adapters; None if there are none, or if the site count has changed."""
        adapters = self.client_state.get_adapter_before(round_number)
        expected_size = len(self._series) * (self.layout.size - self.layout.encoder_size)
        return adapters if adapters is not None and len(adapters) == expected_size else None

    def _resolve_cluster_settings(self, cluster: int | None) -> TrainingSettings:
        """Return the run's settings with the overrides that `cluster_training` holds for `cluster`."""
        cluster_training = self.settings.cluster_training or ()
        if cluster is None or cluster >= len(cluster_training):
            return self.settings
        overrides = cluster_training[cluster].model_dump(exclude_none=True)
        if "local_steps" in overrides:
            overrides.setdefault("local_epochs", None)
        return self.settings.model_copy(update=overrides)

    def _train_weights(self, request: TrainRequest, start_weights: Floats) -> Floats:
        """Return the weights after local training, and store the private adapters in `client_state`."""
        if not self.trainer.sample_count:
            return start_weights
        settings = self._resolve_cluster_settings(request.cluster)
        if settings.secure_sum and not self.mechanism:
            # With reproducible batches, the other sites' updates would cancel between two sums from the same weights.
            settings = settings.model_copy(update={"seed": secrets.randbits(128)})
        trained_weights = self.trainer.train(start_weights, request.round, settings)
        if has_private_adapters(settings, request.round) and np.isfinite(trained_weights).all():
            adapter = slice(self.layout.encoder_size, None)
            self.client_state = self.client_state.with_adapter(
                request.round, start_weights[adapter].copy(), trained_weights[adapter].copy(), request.best_round
            )
        return trained_weights

    def _build_noiseless_update(self, request: TrainRequest, start_weights: Floats) -> UpdateReply:
        best_error = None
        if request.best_weights is not None:
            best_weights = self._assemble_best_weights(request.best_weights, request.best_round)
            best_error = self._compute_validation_error(best_weights)
        update = UpdateReply(
            round=request.round,
            values=np.zeros(0, np.float32),
            sample_count=min(self.trainer.sample_count, MAX_SAMPLE_COUNT),
            validation_error=self._compute_validation_error(start_weights),
            best_error=best_error,
        )
        if not request.learn:
            return update
        trained_weights = self._train_weights(request, start_weights)
        weight_delta = trained_weights[: len(request.weights)] - request.weights
        if not np.isfinite(weight_delta).all():
            raise FederationError("its training diverged to non-finite weights, so lower --learning-rate")
        if self.settings.clip_norm:
            weight_delta = clip_by_norm(weight_delta, self.settings.clip_norm).astype(np.float32)
        trained_error = self._compute_validation_error(trained_weights) if self.settings.trace_errors else None
        return update.model_copy(
            update={"values": weight_delta, "profile": self._clustering_features, "trained_error": trained_error}
        )

    def _build_noisy_update(
        self, request: TrainRequest, start_weights: Floats, mechanism: GaussianMechanism, noise_shares: int
    ) -> UpdateReply:
        """Return an update in which every data-dependent value is noised, and `sample_count` is always 1."""
        errors = [self._compute_validation_error(start_weights) or 1.0] if self.settings.requires_site_errors else []
        values, side_values = mechanism.release(
            self.compute_clipped_sum(request, mechanism),
            [*errors, *self._clustering_features],
            noise_shares,
            secrets.token_bytes(KEY_BYTES),
        )
        return UpdateReply(
            round=request.round,
            values=values.astype(np.float32),
            sample_count=1,
            validation_error=side_values[0] if errors else None,
            profile=tuple(side_values[len(errors) :]),
        )

    def _compute_validation_error(self, weights: Floats) -> float | None:
        """Return None without validation targets, and `MAX_VALIDATION_ERROR` if the forecasts are not finite."""
        digest = compute_digest(weights.tobytes())
        if digest not in self._error_by_weights_digest:
            self._error_by_weights_digest[digest] = self.trainer.compute_validation_error(weights)
        error = self._error_by_weights_digest[digest]
        if math.isnan(error):
            return MAX_VALIDATION_ERROR if self.trainer.has_validation_targets else None
        return min(error, MAX_VALIDATION_ERROR)

    @lazy_property
    def _clustering_features(self) -> tuple[float, ...]:
        if self.settings.clusters == 1:
            return ()
        # Imported lazily because it loads SciPy, which most runs do not need.
        from commonwatt.site.heterogeneity import compute_clustering_features

        return tuple(np.mean([compute_clustering_features(series) for series in self._series], axis=0).tolist())


def _validate_weights(weights: Floats, expected_size: int) -> Floats:
    if len(weights) != expected_size or not np.isfinite(weights).all():
        raise FederationError(
            f"the weights do not fit its network (expected {expected_size} values, all finite; "
            f"received {len(weights)}), so install the same commonwatt on every machine"
        )
    return weights
