"""Grouping of items that a vectorized function can process together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

BATCH_SITE_COUNT = 64
"""Enough sites to amortize NumPy's overhead per call, and few enough for the processor's cache."""


def group_indices(keys: Iterable[Hashable], max_count: int = BATCH_SITE_COUNT) -> list[list[int]]:
    """Return the indices of `keys` in groups of at most `max_count` with an equal key."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return [
        indices[start : start + max_count]
        for indices in indices_by_key.values()
        for start in range(0, len(indices), max_count)
    ]


def map_batches(
    function: Callable[[list[T]], Iterable[R]],
    items: Sequence[T],
    get_key: Callable[[T], Hashable],
    max_count: int = BATCH_SITE_COUNT,
) -> list[R]:
    """Apply `function` to batches of `items` with an equal key, and return its results in the order of `items`."""
    result_by_index: dict[int, R] = {}
    for indices in group_indices(map(get_key, items), max_count):
        result_by_index.update(zip(indices, function([items[index] for index in indices]), strict=True))
    return [result_by_index[index] for index in range(len(items))]
