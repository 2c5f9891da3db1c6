"""A round as a pure function from a `CoordinatorState` and a `RoundResult` to the next state."""

import math
from typing import Any

import numpy as np

from commonwatt.coordinator import clustering
from commonwatt.coordinator.round_result import RoundResult
from commonwatt.coordinator.state import BestWeights, CoordinatorState, RoundOutcome, RoundReport
from commonwatt.coordinator.strategies.registry import get_strategy
from commonwatt.core.arrays import Floats
from commonwatt.core.weight_layout import has_private_adapters
from commonwatt.privacy.clipping import compute_l2_norm
from commonwatt.privacy.mechanism import GaussianMechanism, build_mechanism
from commonwatt.settings import TrainingSettings

ROLLBACK_RATIO = 1.5
"""Weights with more than this multiple of the best validation error are discarded, with the updates based on them."""
MAX_CUMULATIVE_NOISE_STD = 0.01
"""The step is scaled down once the noise of all rounds would move a weight by more than this standard deviation."""
_NOISE_NORM_MARGIN_STDS = 6
"""Margin above the expected norm of the noise, in standard deviations of one coordinate."""
_MIN_VALIDATION_ERROR = 1e-12


def apply_round_result(state: CoordinatorState, result: RoundResult, report: RoundReport) -> CoordinatorState:
    """Return the state after a round. `report` holds its exclusions and byte counts, and is completed here."""
    settings = state.settings
    state, error_ratio = update_early_stopping(state, result)
    outcome: RoundOutcome
    if result.update is None:
        outcome = "skipped"
    elif error_ratio > ROLLBACK_RATIO:
        outcome = "rolled back"
        state = _replace_fields(state, weights=state.best.weights, moments=None)
    elif settings.secure_sum and compute_l2_norm(result.update) > _compute_max_update_norm(state, result):
        outcome = "refused"
    else:
        outcome = "applied"
        scaled_update = result.update * _compute_step_scale(settings, result)
        state = _apply_update(_update_cluster_state(state, result), scaled_update)
    report = report.model_copy(
        update={
            "outcome": outcome,
            "sites": len(result.sites),
            "update_norm": None if result.update is None else compute_l2_norm(result.update),
            "update_norms": dict(sorted(result.update_norms.items())),
            "errors_before": dict(sorted(result.trained_errors.items())),
            "shrunk": result.shrunk_sites,
            "clusters": state.clusters.of_site,
            "parameters_sent": result.parameter_count,
        }
    )
    if has_private_adapters(settings, report.round):
        state = _replace_fields(state, have_adapter=state.have_adapter.union(result.sites))
    if settings.has_noise:  # A run with noise is not validated, so its latest weights count as the best.
        state = _replace_fields(state, best=BestWeights(weights=state.weights, round=report.round + 1))
    should_stop = 0 < settings.patience <= state.rounds_without_gain
    return _replace_fields(state, history=(*state.history, report), stopped="no more gain" if should_stop else None)


def update_early_stopping(state: CoordinatorState, result: RoundResult) -> tuple[CoordinatorState, float]:
    """Record the validation errors of the current weights. Also return their ratio to those of the best weights."""
    settings, best, round_number = state.settings, state.best, state.round + 1
    errors = result.errors
    if settings.requires_site_errors:
        state = _replace_fields(state, latest_errors=state.latest_errors | errors)
    if settings.has_noise:
        return state, 1.0
    if not errors:
        if not best.errors:  # Until some weights are validated, the latest count as the best.
            state = _replace_fields(state, best=BestWeights(weights=state.weights, round=round_number))
        return state, 1.0

    error_ratio = _compute_error_ratio(errors, result.best_errors or best.errors, settings)
    if error_ratio is None:
        if best.errors:  # Nothing shows that the current weights are better, so the best weights stay.
            return state, 1.0
        error_ratio = 0.0
    if error_ratio < 1 or _is_tie_with_trained_weights(state, error_ratio):
        best = BestWeights(weights=state.weights, round=round_number, errors=errors)
    is_before_personalization = settings.personalise_from is not None and round_number <= settings.personalise_from + 1
    has_improved = error_ratio < 1 - settings.tolerance
    rounds_without_gain = 0 if is_before_personalization or has_improved else state.rounds_without_gain + 1

    mean_error = math.fsum(errors.values()) / len(errors)
    history = state.history
    if history:  # The previous round produced the weights that were validated.
        site_errors = dict(sorted(errors.items())) if settings.trace_errors else {}
        previous_report = history[-1].model_copy(update={"validation_error": mean_error, "errors_after": site_errors})
        history = (*history[:-1], previous_report)
    state = _replace_fields(
        state, best=best, rounds_without_gain=rounds_without_gain, validation_error=mean_error, history=history
    )
    return state, error_ratio


def _is_tie_with_trained_weights(state: CoordinatorState, error_ratio: float) -> bool:
    """Return whether the current weights replace the best ones although their error is up to `tolerance` higher.

    Under `anneal`, quantiles keep improving once the RMSE is level. Early stopping bounds a sequence of such ties.
    """
    settings, best = state.settings, state.best
    is_applicable = settings.anneal and settings.patience > 0 and best.round > 1
    return is_applicable and error_ratio < 1 + settings.tolerance and not np.array_equal(state.weights, best.weights)


def _compute_error_ratio(
    errors: dict[str, float], best_errors: dict[str, float], settings: TrainingSettings
) -> float | None:
    """Compare the sites that are in both mappings, or return None if there are none.

    The comparison is paired because errors vary far more between sites than between rounds.
    """
    common_keys = sorted(errors.keys() & best_errors.keys())
    if not common_keys:
        return None
    return get_strategy(settings).compute_error_ratio(
        np.maximum([errors[key] for key in common_keys], _MIN_VALIDATION_ERROR),
        np.maximum([best_errors[key] for key in common_keys], _MIN_VALIDATION_ERROR),
    )


def _compute_max_update_norm(state: CoordinatorState, result: RoundResult) -> float:
    """Return the bound on the norm of the mean update under the secure sum, which hides the individual updates."""
    settings = state.settings
    if mechanism := build_mechanism(settings):
        noise_std = _compute_aggregate_noise_std(mechanism, result)
        return mechanism.clip_norm + noise_std * (math.sqrt(len(state.weights)) + _NOISE_NORM_MARGIN_STDS)
    if settings.clip_norm:
        return settings.clip_norm * 1.001 + 1e-4  # Tolerance for rounding errors.
    applied_norms = [
        report.update_norm for report in state.history if report.outcome == "applied" and report.update_norm
    ]
    return (settings.norm_limit or math.inf) * max(applied_norms, default=compute_l2_norm(state.weights) + 1)


def _compute_step_scale(settings: TrainingSettings, result: RoundResult) -> float:
    """Return the factor on the step under `epsilon`. It is small with few sites, whose mean update is mostly noise.

    The gain from a step is linear in its length and the loss from its noise is quadratic, so the optimal length is
    proportional to 1 / variance.
    """
    mechanism = build_mechanism(settings)
    if mechanism is None or settings.epsilon is None or settings.server_learning_rate:
        return 1.0
    cumulative_noise_std = _compute_aggregate_noise_std(mechanism, result) * math.sqrt(settings.rounds)
    return min(1.0, MAX_CUMULATIVE_NOISE_STD / cumulative_noise_std) ** 2


def _compute_aggregate_noise_std(mechanism: GaussianMechanism, result: RoundResult) -> float:
    """Return the standard deviation of the noise in one coordinate of the mean update."""
    sum_noise_std = mechanism.noise_std * math.sqrt(result.noise_variance_multiple)
    return sum_noise_std / (mechanism.term_count * len(result.sites))


def _update_cluster_state(state: CoordinatorState, result: RoundResult) -> CoordinatorState:
    settings = state.settings
    if settings.clusters == 1:
        return state
    should_refit = state.round % settings.cluster_every == 0
    clusters = clustering.update_clusters(state.clusters, result.profiles, settings.clusters, should_refit)
    if result.adapter_updates:
        shared_adapter = state.weights[state.layout.encoder_size :]
        clusters = clustering.compute_cluster_adapters(clusters, shared_adapter, result.adapter_updates)
    return _replace_fields(state, clusters=clusters)


def _apply_update(state: CoordinatorState, update: Floats) -> CoordinatorState:
    """Step the leading `len(update)` weights, and clip the result to the finite range of float32."""
    strategy = get_strategy(state.settings)
    step, moments = strategy.compute_step(update, state.moments)
    learning_rate = state.settings.server_learning_rate or strategy.default_learning_rate
    weights = state.weights.astype(np.float64)
    weights[: len(step)] += learning_rate * step
    float32_max = np.finfo(np.float32).max
    return _replace_fields(state, weights=weights.clip(-float32_max, float32_max).astype(np.float32), moments=moments)


def _replace_fields(state: CoordinatorState, **changes: Any) -> CoordinatorState:
    return state.model_copy(update=changes)
