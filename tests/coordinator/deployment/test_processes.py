"""The coordinator and site commands as separate processes."""

import json
import re
import threading
from collections import Counter

import numpy as np
import polars as pl
import pytest
from coordinator.deployment.harness import SMALL_MODEL_SETTINGS, TIMEOUT_S

import commonwatt
from commonwatt.protocol import decode_message
from commonwatt.site.participant import Participant


@pytest.mark.extended
def test_site_processes_match_simulated_forecasts(harness):
    # Without pretraining, a round is certain to improve on the initial weights.
    settings = {"rounds": 2, "local_steps": 4, "seed": 3, "pretrained": False, "secure_sum": False}
    readings = [harness.data_directory / f"{name}.csv" for name in "abc"]
    pl.read_csv(harness.data_directory / "sites.csv").head(3).write_csv(sites_file := harness.directory / "abc.csv")
    # Training first fills the on-disk compilation cache for the subprocesses.
    simulated_run = commonwatt.train(readings, sites=sites_file, **settings)
    harness.invite(*"abc")
    coordinator = harness.spawn_coordinator_process(**settings)
    site_process = harness.spawn_site_process("a", "--no-require-secure-sum")
    site_futures = [harness.start_site_thread(name, require_secure_sum=False) for name in "bc"]
    assert "Round 2 of 2 is over" in harness.wait_for_output(coordinator)
    assert re.search(r"Joining (helped|made|added)", harness.wait_for_output(site_process))
    for future in site_futures:
        future.result(TIMEOUT_S)
    for name, readings_path in zip("abc", readings, strict=True):
        run = commonwatt.Run.load(harness.directory / name)
        assert list(run.sites) == [name]
        assert run.summary.kept_round == simulated_run.summary.kept_round > 0
        for key, array in simulated_run.shared.items():
            np.testing.assert_allclose(run.shared[key], array, atol=1e-5)
        deployed, expected = (
            commonwatt.forecast(trained_run, readings_path, origin="2023-01-21T08:00Z")
            .filter(site=name)
            .select("forecast_kw", "q10_kw", "q90_kw")
            .to_numpy()
            for trained_run in (run, simulated_run)
        )
        assert expected.max() > 0
        np.testing.assert_allclose(deployed, expected, rtol=1e-4)


@pytest.mark.extended
def test_run_survives_killed_site_and_killed_coordinator(harness, monkeypatch):
    """`c` and the coordinator are processes. `a` blocks round 2 for the first kill, and round 3 for the second."""
    round_reached, round_released = ({round_number: threading.Event() for round_number in (2, 3)} for _ in range(2))
    weights_by_round, handle_request = {}, Participant.handle_request

    def handle_request_blocking(self, payload):
        request = decode_message(payload)
        if self.name == "a" and request.kind == "train":
            weights_by_round[request.round] = request.weights
        if self.name == "a" and (request.kind, request.round) in (("open", 2), ("train", 3)):
            round_reached[request.round].set()
            assert round_released[request.round].wait(TIMEOUT_S)
        return handle_request(self, payload)

    monkeypatch.setattr(Participant, "handle_request", handle_request_blocking)
    harness.invite(*"abc")
    settings = SMALL_MODEL_SETTINGS | {"rounds": 5}
    coordinator, site_process = harness.spawn_coordinator_process(**settings), harness.spawn_site_process("c")
    site_futures = [harness.start_site_thread(name) for name in "ab"]

    harness.wait_until(round_reached[2].is_set)
    site_process.kill()
    site_process.wait()
    site_process = harness.spawn_site_process("c")
    round_released[2].set()

    harness.wait_until(round_reached[3].is_set)
    coordinator.kill()
    coordinator.wait()
    interrupted_state, status = harness.federation.runs.find_latest().load_state(), harness.get_status()
    assert (status.round, status.running, status.finished) == (2, False, False)
    round_released[3].set()

    assert "Resuming run 1 after round 2" in harness.wait_for_output(harness.spawn_coordinator_process(**settings))
    harness.wait_for_output(site_process)
    runs = [site.result(TIMEOUT_S) for site in site_futures] + [commonwatt.Run.load(harness.directory / "c")]
    final_state = harness.federation.runs.find_latest().load_state()
    assert (final_state.run_id, final_state.round, harness.get_status().finished) == (interrupted_state.run_id, 5, True)
    assert [(report.outcome, report.sites) for report in final_state.history[2:]] == [
        ("skipped", 0),
        *[("applied", 3)] * 2,
    ]
    assert final_state.history[0].outcome == "applied"
    np.testing.assert_array_equal(weights_by_round[4], interrupted_state.weights)
    for run in runs:
        assert run.summary.secure_sum
        np.testing.assert_array_equal(final_state.layout.flatten(run.shared), final_state.best.weights)
    log_paths = list((harness.directory / "state").rglob("sent.jsonl"))
    assert len(log_paths) == 3
    for log_path in log_paths:
        entries = map(json.loads, log_path.read_text().splitlines())
        assert set(Counter(entry["round"] for entry in entries if entry["kind"] == "masked").values()) == {1}
