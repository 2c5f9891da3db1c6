"""The round loop: invalid replies, quorum, early stopping, rollback and restart."""

import numpy as np
import pytest
from coordinator.scripted_transport import (
    ScriptedTransport,
    make_constant_site,
    make_initial_state,
    run_scripted_rounds,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from commonwatt.coordinator.deployment.run_store import RunStore
from commonwatt.coordinator.rounds import run_rounds
from commonwatt.coordinator.state import skip_round
from commonwatt.coordinator.strategies.registry import STRATEGIES
from commonwatt.coordinator.summary import summarize_state
from commonwatt.errors import FederationError, RunError
from commonwatt.protocol import MessageError, decode_message, encode_message
from commonwatt.protocol.messages import DeclineReply, UpdateReply

VALID_SITES = {"a": make_constant_site([1, 2, 3]), "b": make_constant_site([1, 2, 3])}


def make_raw_update_site(values, **reply_fields):
    return lambda request: UpdateReply(round=request.round, values=np.float32(values), sample_count=1, **reply_fields)


@pytest.mark.parametrize(
    ("faulty_site", "expected_reason"),
    [
        (make_constant_site([np.nan, 0, 0]), "not finite"),
        (make_constant_site([np.inf, 0, 0]), "not finite"),
        (make_raw_update_site([1, 2]), "wrong shape"),
        (make_raw_update_site([1], indices=np.uint32([3])), "wrong shape"),
        (make_constant_site([9, 9, 9], sample_count=0), "sample_count=0"),
        (lambda request: b"\x00garbage", "cannot be read"),
        (lambda request: b"commonwatt message 99\n", "protocol version"),
        (lambda request: None, "timed out"),
        (
            lambda request: make_raw_update_site([9, 9, 9])(request).model_copy(update={"round": request.round + 7}),
            "timed out",
        ),
        (lambda request: DeclineReply(round=request.round, reason="maintenance"), "maintenance"),
    ],
)
def test_excludes_invalid_or_missing_update_with_reason(faulty_site, expected_reason):
    state = run_scripted_rounds(VALID_SITES | {"c": faulty_site})
    assert list(state.weights) == [1, 2, 3]
    assert expected_reason in state.history[0].left_out["c"]


@pytest.mark.parametrize("aggregation", STRATEGIES)
@pytest.mark.parametrize("magnitude", [0, 3e38])
def test_zero_and_huge_updates_keep_weights_finite(aggregation, magnitude):
    state = run_scripted_rounds(
        {name: make_constant_site([magnitude] * 3, 2**24, error=0.0) for name in "abc"},
        aggregation=aggregation,
        rounds=3,
    )
    assert np.isfinite(state.weights).all()


def test_duplicate_reply_counts_once():
    state = run_scripted_rounds(
        {"a": make_constant_site([0, 0, 2]), "b": lambda request: [make_constant_site([2, 0, 0])(request)] * 2}
    )
    assert list(state.weights) == [1, 0, 1]
    assert state.history[0].sites == 2


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.permutations(range(6)))
def test_aggregate_is_independent_of_arrival_order(order):
    class ShuffledTransport(ScriptedTransport):
        def receive(self, sites, deadline_s):
            replies = list(super().receive(sites, deadline_s))
            return (replies[index] for index in order)

    sites = {
        f"s{index}": make_constant_site(list(row), 10**index)
        for index, row in enumerate(np.random.default_rng(0).normal(size=(6, 3)))
    }
    assert (
        run_scripted_rounds(ShuffledTransport(sites)).weights.tobytes() == run_scripted_rounds(sites).weights.tobytes()
    )


def test_missed_quorum_skips_round_and_three_end_run():
    def send_update_after_first_round(request):
        return make_constant_site([1, 0, 0])(request) if request.round > 1 else None

    state = run_scripted_rounds(
        {"a": make_constant_site([1, 0, 0]), "b": send_update_after_first_round, "c": send_update_after_first_round},
        rounds=2,
    )
    assert [report.outcome for report in state.history] == ["skipped", "applied"]
    with pytest.raises(FederationError, match="b, c: timed out"):
        run_scripted_rounds({"a": make_constant_site([1, 0, 0]), "b": lambda _: None, "c": lambda _: None}, rounds=9)


def test_early_stopping_keeps_best_round():
    state = run_scripted_rounds(
        {"a": make_constant_site([1, 0, 0], error=[1.0, 0.8, 0.7, 0.75, 0.72, 0.1])}, rounds=9, patience=2
    )
    assert (state.round, state.stopped, summarize_state(state).kept_round) == (5, "no more gain", 2)
    assert list(state.shared["encoder"]) == [2, 0]
    assert [report.validation_error for report in state.history[:4]] == [0.8, 0.7, 0.75, 0.72]


@pytest.mark.parametrize(
    ("errors", "options", "expected_round"),
    [
        ([1.0, 0.8, 0.8004], {}, 2),
        ([1.0, 0.8, 0.802], {}, 1),
        ([1.0, 0.8, 0.8004], {"anneal": False}, 1),
        ([1.0, 1.0004, 1.0004], {}, 0),
    ],
)
def test_later_weights_win_a_tie_among_trained_weights(errors, options, expected_round):
    state = run_scripted_rounds({"a": make_constant_site([1, 0, 0], error=errors)}, rounds=2, patience=2, **options)
    assert summarize_state(state).kept_round == expected_round


def test_keeps_initial_weights_without_improvement():
    state = run_scripted_rounds({"a": make_constant_site([1, 1, 1], error=[1.0, 1.1, 1.01])}, rounds=2)
    assert summarize_state(state).kept_round == 0
    assert not any(values.any() for values in state.shared.values())


def test_early_stopping_pairs_errors_under_round_robin():
    def make_site(error_scale):
        def compute_error(weights):
            return None if weights is None else error_scale * (1 + abs(float(weights[0]) - 2) / 10)

        return lambda request: make_constant_site(
            [1, 0, 0], 1, compute_error(request.weights), best_error=compute_error(request.best_weights)
        )(request)

    state = run_scripted_rounds({f"s{index}": make_site(1.05**index) for index in range(150)}, rounds=9, patience=2)
    assert (state.round, summarize_state(state).kept_round) == (5, 2)


def test_gain_below_tolerance_counts_as_convergence():
    sites = {"a": make_constant_site([1, 0, 0], error=[1.0, 0.999, 0.998, 0.997, 0.996])}
    assert run_scripted_rounds(sites, rounds=4, patience=2, tolerance=0.01).round == 3
    assert run_scripted_rounds(sites, rounds=4, patience=2).round == 4


def test_rolls_back_weights_with_high_validation_error():
    transport = ScriptedTransport({"a": make_constant_site([1, 0, 0], error=[1.0, 0.9, 5.0, 0.9, 0.8])})
    state = run_scripted_rounds(transport, rounds=4)
    assert [report.outcome for report in state.history] == ["applied", "applied", "rolled back", "applied"]
    assert [request.weights[0] for request in transport.requests["a"]] == [0, 1, 2, 1, 2]


def test_restart_skips_interrupted_round(tmp_path):
    def raise_in_second_round(request):
        if request.round == 2:
            raise KeyboardInterrupt
        return make_constant_site([1, 0, 0])(request)

    initial_state = make_initial_state(rounds=3, aggregation="fedadam")
    stored_run = RunStore(tmp_path).add(initial_state.settings)
    transport = ScriptedTransport({"a": make_constant_site([1, 0, 0]), "b": raise_in_second_round})
    with pytest.raises(KeyboardInterrupt):
        run_rounds(initial_state, transport, on_state=stored_run.save_state)
    state = run_rounds(skip_round(stored_run.load_state()), transport)
    assert [report.outcome for report in state.history] == ["applied", "skipped", "applied"]
    assert [request.round for request in transport.requests["a"]] == [1, 2, 3, 4]
    checkpoint_path = stored_run.directory / "checkpoint"
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-5])
    with pytest.raises(RunError, match="cannot be read"):
        stored_run.load_state()


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.integers(0, 400), st.integers(0, 255), st.booleans())
def test_corrupt_message_decodes_or_raises_message_error(index, byte, should_truncate):
    payload = bytearray(
        encode_message(UpdateReply(round=1, values=np.float32([1, 2]), sample_count=3, validation_error=0.5))
    )
    payload[index % len(payload)] = byte
    try:
        assert decode_message(bytes(payload[: index % len(payload)] if should_truncate else payload)).kind == "update"
    except MessageError as error:
        assert "\n" not in str(error)
