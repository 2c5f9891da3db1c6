"""Progress of work that is nested too deeply for a callback parameter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("progress_listener", default=None)


@contextmanager
def report_progress_to(on_progress: Callable[[str, int, int], None]) -> Iterator[None]:
    token = _listener.set(on_progress)
    try:
        yield
    finally:
        _listener.reset(token)


def track_calls(function: Callable[P, R], stage: str, total_count: int) -> Callable[P, R]:
    """Wrap `function` so that each call, from any thread, advances `stage` for the current thread's listener."""
    on_progress, completed_counts = _listener.get(), count(1)
    if on_progress is None:
        return function
    on_progress(stage, 0, total_count)

    def call_function(*arguments: P.args, **options: P.kwargs) -> R:
        result = function(*arguments, **options)
        on_progress(stage, next(completed_counts), total_count)
        return result

    return call_function


def track_items(items: Sequence[T], stage: str) -> Iterator[T]:
    """Yield `items`, and advance `stage` after each if there are several. A pool's threads have no listener."""
    on_progress = _listener.get() if len(items) > 1 else None
    for completed_count, item in enumerate(items):
        if on_progress:
            on_progress(stage, completed_count, len(items))
        yield item
