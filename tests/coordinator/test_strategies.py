"""Aggregation strategies and round options, against results computed by hand."""

from collections import Counter
from typing import get_args

import jax.numpy as jnp
import numpy as np
import pytest
from coordinator.scripted_transport import ScriptedTransport, make_constant_site, run_scripted_rounds
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import trim_mean

from commonwatt.coordinator.selection import select_sites
from commonwatt.coordinator.strategies.median import compute_median
from commonwatt.coordinator.strategies.registry import STRATEGIES
from commonwatt.coordinator.strategies.trimmed_mean import compute_trimmed_mean
from commonwatt.model.optimizer import run_optimizer_steps
from commonwatt.privacy.accounting import calibrate_noise_multiplier
from commonwatt.protocol.messages import UpdateReply
from commonwatt.settings import TrainingSettings
from commonwatt.site.client_state import ClientState
from commonwatt.site.sparsification import sparsify_top_k


def make_approx(values):
    return pytest.approx(values, abs=1e-5)


def test_registry_matches_aggregation_choices():
    assert set(STRATEGIES) == set(get_args(get_args(TrainingSettings.model_fields["aggregation"].annotation)[0]))


def test_fedavg_weights_by_sample_count():
    state = run_scripted_rounds({"a": make_constant_site([1, 0, 2], 1), "b": make_constant_site([-1, 2, 2], 3)})
    assert state.weights == make_approx([-0.5, 1.5, 2])
    assert state.history[0].update_norms == make_approx({"a": 5**0.5, "b": 3})
    assert state.history[0].parameters_sent == 6


def test_fedavg_scales_oversized_update_to_median_norm():
    sites = {
        "a": make_constant_site([1, 0, 0]),
        "b": make_constant_site([1, 0, 0]),
        "c": make_constant_site([1, 0, 0]),
        "d": make_constant_site([0, 64, 0]),
    }
    state = run_scripted_rounds(sites)
    assert state.weights == make_approx([0.75, 0.25, 0])
    assert state.history[0].shrunk == ("d",)
    assert run_scripted_rounds(sites, norm_limit=0).weights == make_approx([0.75, 16, 0])


def test_fedprox_converges_between_local_optimum_and_shared_weights():
    def compute_loss(weights, batch):
        return jnp.sum((weights["w"] - 1) ** 2) / 2

    steps = [(rate, {}) for rate in np.geomspace(0.05, 1e-4, 300)]
    for mu in (0, 3):  # The gradient (w - 1) + mu w is zero at 1 / (1 + mu).
        weights = run_optimizer_steps(compute_loss, {"w": np.zeros(1, np.float32)}, steps, mu)
        assert weights["w"] == pytest.approx(1 / (1 + mu), abs=0.01)


def test_fedadam_matches_moment_formula():
    state = run_scripted_rounds({"a": make_constant_site([1, -1, 0])}, aggregation="fedadam", rounds=2)
    second_moment_1 = 0.99 * 1e-6 + 0.01
    expected_step = 0.01 * (
        0.1 / (second_moment_1**0.5 + 1e-3) + 0.19 / ((0.99 * second_moment_1 + 0.01) ** 0.5 + 1e-3)
    )
    assert state.weights == make_approx([expected_step, -expected_step, 0])


def test_adaptive_downweights_high_error_and_large_norm():
    sites = {
        "a": make_constant_site([1, 0, 0], error=0.1),
        "b": make_constant_site([0, 1, 0], error=0.2),
        "c": make_constant_site([0, 0, 4], error=0.1),
    }
    expected_weights = np.array([1, 1 / 2, 4 / 4]) / (1 + 1 / 2 + 1 / 4)
    assert run_scripted_rounds(sites, aggregation="adaptive").weights == make_approx(expected_weights)


@pytest.mark.parametrize(("aggregation", "expected"), [("median", [2, 0, 1]), ("trimmed-mean", [3, 0, 1])])
def test_robust_strategies_ignore_outliers_and_sample_counts(aggregation, expected):
    sites = {name: make_constant_site([value, 0, 1]) for name, value in zip("abcd", (0, 1, 2, 6), strict=True)}
    sites["e"] = make_constant_site([1e9, -1e9, 0], 10**6)
    assert run_scripted_rounds(sites, aggregation=aggregation).weights == make_approx(expected)


def test_robust_strategies_match_scipy_across_chunks():
    updates = np.random.default_rng(0).normal(size=(10, 9000))
    assert np.allclose(compute_trimmed_mean(list(updates), 0.2), trim_mean(updates, 0.2))
    assert np.allclose(compute_median(list(updates)), np.median(updates, axis=0))


def test_personalization_sends_only_encoder():
    transport = ScriptedTransport({"a": make_constant_site([1, 1, 1])})
    state = run_scripted_rounds(transport, rounds=3, personalise_from=1)
    assert state.weights == make_approx([3, 3, 1])
    assert [len(request.weights) for request in transport.requests["a"][:3]] == [3, 2, 2]
    adapters = [request.adapter for request in transport.requests["a"][:3]]
    assert [None if adapter is None else list(adapter) for adapter in adapters] == [None, [1], None]
    assert [report.parameters_sent for report in state.history] == [3, 2, 2]


def test_client_state_keeps_adapter_of_best_round():
    client_state = ClientState()
    for round_number, best_round in ((1, 0), (2, 1), (3, 2), (4, 2), (5, 2)):
        adapter_before, adapter_after = np.full((2, 1), [[round_number - 1], [round_number]], np.float32)
        client_state = client_state.with_adapter(round_number, adapter_before, adapter_after, best_round)
    assert [client_state.get_adapter_before(best_round)[0] for best_round in (2, 5, 6)] == [1, 4, 5]
    assert len(client_state.adapters) == 3


def test_similar_sites_share_cluster_and_initial_adapter():
    site_parameters = {"a": (0.1, 1, 1), "b": (0.2, 3, 3), "c": (0.8, -1, 1), "d": (0.9, -3, 1)}
    transport = ScriptedTransport(
        {
            name: make_constant_site([0, 0, adapter_update], sample_count, profile=(metric, 0))
            for name, (metric, adapter_update, sample_count) in site_parameters.items()
        }
    )
    state = run_scripted_rounds(transport, rounds=2, clusters=2, personalise_from=1)
    assert state.history[0].clusters == {"a": 0, "b": 0, "c": 1, "d": 1}
    second_round_requests = [transport.requests[name][1] for name in site_parameters]
    assert [request.cluster for request in second_round_requests] == [0, 0, 1, 1]
    assert [request.adapter[0] for request in second_round_requests] == make_approx([2.5, 2.5, -2, -2])


def test_cluster_assignments_change_only_on_refit():
    def send_drifting_profile(request):
        return make_constant_site([0, 0, 0], profile=(0.2 if request.round == 1 else 0.8,))(request)

    sites = {
        "a": make_constant_site([0, 0, 0], profile=(0.1,)),
        "b": send_drifting_profile,
        "c": make_constant_site([0, 0, 0], profile=(0.9,)),
    }
    state = run_scripted_rounds(sites, rounds=4, clusters=2, cluster_every=3)
    assert [report.clusters["b"] for report in state.history] == [0, 0, 0, 1]


def test_partial_participation_averages_selected_sites():
    transport = ScriptedTransport(
        {name: make_constant_site([value, 0, 0]) for name, value in zip("abcd", (2, 3, 4, 6), strict=True)}
    )
    state = run_scripted_rounds(transport, participation=0.5)
    selected_values = [
        value for name, value in zip("abcd", (2, 3, 4, 6), strict=True) if transport.requests[name][0].learn
    ]
    assert len(selected_values) == 2
    assert state.weights[0] == make_approx(sum(selected_values) / 2)


def test_selection_rate_matches_participation_and_dropout():
    training_settings = TrainingSettings(participation=0.5, site_dropout=0.2)
    counts = Counter(
        site for round_number in range(2000) for site in select_sites("abcd", {}, training_settings, round_number)
    )
    assert [counts[site] / 2000 for site in "abcd"] == pytest.approx([0.4] * 4, abs=0.04)


def test_large_federation_uses_round_robin_by_default():
    sites = [f"s{index}" for index in range(120)]
    selections = [select_sites(sites, {}, TrainingSettings(), round_number) for round_number in range(1, 13)]
    assert {len(selection) for selection in selections} == {50}
    assert Counter(site for selection in selections for site in selection) == dict.fromkeys(sites, 5)
    for overrides in ({"participation": 1}, {"epsilon": 8}):
        assert len(select_sites(sites, {}, TrainingSettings(**overrides), 1)) == 120


def test_worst_selection_picks_highest_errors():
    training_settings = TrainingSettings(participation=0.5, selection="worst")
    assert select_sites("abcd", {"a": 0.1, "b": 0.4, "c": 0.2, "d": 0.3}, training_settings, 1) == ["b", "d"]


def test_simulated_dropout_skips_rounds_without_failing():
    state = run_scripted_rounds({"a": make_constant_site([1, 0, 0])}, rounds=40, site_dropout=0.5)
    applied_count = sum(report.outcome == "applied" for report in state.history)
    assert 10 < applied_count < 30
    assert state.weights[0] == make_approx(applied_count)


def test_top_k_sends_largest_values_and_keeps_residual():
    indices, values, residual = sparsify_top_k(np.array([3.0, -2, 1, 0]), None, 0.25)
    assert (list(indices), list(values), list(residual)) == ([0], [3], [0, -2, 1, 0])
    indices, values, residual = sparsify_top_k(np.array([3.0, -2, 1, 0]), residual, 0.25)
    assert (list(indices), list(values), list(residual)) == ([1], [-4], [3, 0, 2, 0])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.floats(0.01, 1))
def test_top_k_conserves_sum_of_updates(seed, fraction):
    updates, received_sum, residual = np.random.default_rng(seed).normal(size=(5, 30)), np.zeros(30), None
    for update in updates:
        indices, values, residual = sparsify_top_k(update, residual, fraction)
        received_sum[indices] += values
    assert received_sum + residual == make_approx(updates.sum(0))


def test_sparse_update_is_zero_at_missing_indices():
    def send_sparse_update(request):
        return UpdateReply(round=request.round, values=np.float32([2]), indices=np.uint32([1]), sample_count=1)

    state = run_scripted_rounds({"a": send_sparse_update, "b": make_constant_site([2, 0, 0])}, top_k=0.3)
    assert state.weights == make_approx([1, 1, 0])
    assert state.history[0].parameters_sent == 4


def test_async_rounds_weight_updates_by_staleness():
    state = run_scripted_rounds(
        {"a": make_constant_site([1, 0, 0]), "b": make_constant_site([0, 1, 0])}, rounds=3, async_buffer=1
    )
    assert state.weights == make_approx([1 + 2**-0.5, 2**-0.5, 0])


def test_epsilon_scales_step_by_cumulative_noise():
    sites = {name: make_constant_site([0.1, 0, 0]) for name in "abcd"}
    common_settings = {"rounds": 9, "secure_sum": False}
    cumulative_noise_std = 0.4 * calibrate_noise_multiplier(2, 1e-5, 9) / 4**0.5 * 9**0.5
    assert run_scripted_rounds(sites, epsilon=2, **common_settings).weights[0] == pytest.approx(
        0.9 * (0.01 / cumulative_noise_std) ** 2, rel=1e-4
    )
    assert run_scripted_rounds(sites, epsilon=1e6, **common_settings).weights[0] == make_approx(0.9)
    assert run_scripted_rounds(sites, noise="strong", **common_settings).weights[0] == make_approx(0.9)


def test_trace_errors_records_errors_before_and_after_aggregation():
    state = run_scripted_rounds(
        {"a": make_constant_site([1, 0, 0], error=[0.9, 0.5], trained_error=0.4)}, trace_errors=True
    )
    assert (state.history[0].errors_before, state.history[0].errors_after) == ({"a": 0.4}, {"a": 0.5})
