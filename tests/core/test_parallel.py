"""Nested thread pools."""

import threading
import time
from concurrent.futures import CancelledError

import pytest

from commonwatt.core import parallel


def test_closing_a_pool_cancels_its_pending_nested_tasks(monkeypatch):
    monkeypatch.setattr(parallel, "count_cores", lambda: 1)
    task_started, started_indices = threading.Event(), []

    def run_task(index):
        started_indices.append(index)
        task_started.set()
        time.sleep(0.2)

    with parallel.open_thread_pool() as pool:
        future = pool.submit(parallel.map_nested, run_task, range(100))
        task_started.wait()
    with pytest.raises((CancelledError, RuntimeError)):
        future.result()
    assert len(started_indices) < 100
