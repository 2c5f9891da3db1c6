"""Access to stacked features by name, so that no code depends on a feature's index."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from commonwatt.core.array_operations import take_steps
from commonwatt.core.arrays import Floats, Ints

T = TypeVar("T")


class FeatureTable:
    """Named series of equal shape, stored as one [feature, ..., step] array so that one call indexes all of them.

    Their first value is that of the step `start_index`.
    """

    def __init__(self, features: Mapping[str, Floats], start_index: int = 0) -> None:
        self.names, self._start_index = tuple(features), start_index
        self.values = np.array(list(features.values()))
        self._row_by_name = self.label_rows(self.values)

    def __getitem__(self, name: str) -> Floats:
        return self._row_by_name[name]

    def label_rows(self, rows: Floats) -> dict[str, Floats]:
        """Key `rows` [feature, ...], which were computed from `values`, by this table's names."""
        return dict(zip(self.names, rows, strict=True))

    def take(self, indices: Ints) -> dict[str, Floats]:
        """Return each feature's values at the steps `indices`."""
        return self.label_rows(take_steps(self.values, indices - self._start_index))


def order_features(names: Sequence[str], features: Mapping[str, T]) -> list[T]:
    """Return the values of `features` in the order of `names`. Both must hold exactly the same names."""
    if features.keys() != set(names):
        missing, undeclared = sorted(set(names) - set(features)), sorted(set(features) - set(names))
        raise ValueError(f"Computed features differ from the declared names: {missing=}, {undeclared=}.")
    return [features[name] for name in names]
