"""Less frequent garbage collection, for work that creates many short-lived objects."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

RELAXED_THRESHOLD = 100_000
"""The number of new objects that triggers a collection."""

_lock = threading.Lock()


@contextmanager
def relax_garbage_collection() -> Iterator[None]:
    """Raise the threshold during the block. While one such block runs, another one changes nothing."""
    if not _lock.acquire(blocking=False):
        yield
        return
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(thresholds[0] and max(thresholds[0], RELAXED_THRESHOLD))
        yield
    finally:
        gc.set_threshold(*thresholds)
        _lock.release()
