"""A thread pool with one worker per core, and background threads."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController, threadpool_limits

T = TypeVar("T")
R = TypeVar("R")

_worker_state = threading.local()


@contextmanager
def open_thread_pool(thread_count: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Yield a pool, by default of one thread per core. Pending tasks are canceled on exit, as after Ctrl-C."""
    nested_pool = ThreadPoolExecutor(count_cores())
    pool = ThreadPoolExecutor(
        thread_count or count_cores(), initializer=lambda: setattr(_worker_state, "nested_pool", nested_pool)
    )
    try:
        with threadpool_limits(1):  # The workers occupy every core; BLAS threads would oversubscribe them.
            yield pool
    finally:
        nested_pool.shutdown(cancel_futures=True)
        pool.shutdown(cancel_futures=True)


@contextmanager
def run_background_loops(loop_by_name: Mapping[str, Callable[[threading.Event], None]]) -> Iterator[None]:
    """Run each loop in a thread. On exit, set the event that it was given, and wait for it to return."""
    stop_event = threading.Event()
    threads = [threading.Thread(target=loop, args=[stop_event], name=name) for name, loop in loop_by_name.items()]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


def map_parallel(
    function: Callable[[T], R],
    items: Sequence[T],
    on_progress: Callable[[str, int, int], None] | None = None,
    stage: str = "",
) -> list[R]:
    """Apply `function` to `items` in a thread pool, and return the results in order.

    `on_progress(stage, completed_count, total_count)` is called after each result. A single item runs in the calling
    thread and reports no progress.
    """
    if len(items) == 1:
        return [function(items[0])]
    results = []
    with open_thread_pool() as pool:
        for result in pool.map(function, items):
            results.append(result)
            if on_progress:
                on_progress(stage, len(results), len(items))
    return results


def map_nested(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Like `map_parallel`, but a pool's workers share one nested pool, so that the thread count does not multiply."""
    if len(items) < 2:
        return [function(item) for item in items]
    nested_pool: ThreadPoolExecutor | None = getattr(_worker_state, "nested_pool", None)
    return list(nested_pool.map(function, items)) if nested_pool else map_parallel(function, items)


def start_in_background(function: Callable[[], R]) -> Callable[[], R]:
    """Start `function`, which should release the GIL, on another core. Return a function that gives its result."""
    future = _get_background_pool().submit(function)
    return lambda: function() if future.cancel() else future.result()


@cache
def _get_background_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(count_cores() - 1, 1), "background")


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit the BLAS of NumPy and SciPy to one thread during the block, since more slow small products."""
    return _find_thread_pools().limit(limits=1)


@cache
def _find_thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  # Loads its BLAS.

    return ThreadpoolController()


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
