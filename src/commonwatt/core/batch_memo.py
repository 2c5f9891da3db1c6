"""Results that a batch of sites keeps for its next forecast, as long as it consists of the same sites."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class BatchMemo:
    """Belongs to one site's fits, and holds the results of a batch that starts with that site. Not thread-safe."""

    def __init__(self) -> None:
        self._identity = object()  # A reference to the memo itself would form a cycle.
        self._batch_identities: list[object] = []
        self._entries: dict[Hashable, tuple[Hashable, Any]] = {}

    @staticmethod
    def join(memos: Sequence["BatchMemo"]) -> "BatchMemo":
        """Return the memo of the batch of `memos`. It is empty unless they last formed the same batch."""
        if (identities := [memo._identity for memo in memos]) != memos[0]._batch_identities:
            for memo in memos:
                memo._batch_identities, memo._entries = [], {}
            memos[0]._batch_identities = identities
        return memos[0]

    def get(self, name: Hashable, compute: Callable[[], T], arguments: Hashable = None) -> T:
        """Return the result of `compute`, which later calls share. Only that of the latest `arguments` is kept."""
        if name not in self._entries or self._entries[name][0] != arguments:
            self._entries.pop(name, None)
            self._entries[name] = arguments, compute()
        return self._entries[name][1]
