"""The mapping between a network's named weights and one flat vector, and the prefix of it that sites share."""

from collections.abc import Mapping
from itertools import accumulate
from math import prod
from typing import Any, Protocol, Self

import numpy as np

from commonwatt.core.arrays import ADAPTER_PREFIX, Floats, Weights


class PersonalizationSettings(Protocol):
    """The part of the training settings that determines which weights are shared."""

    @property
    def personalise_from(self) -> int | None:
        """The last round in which adapters are shared, or None if they always are."""


class WeightLayout:
    """Orders the encoder's arrays by name, then the adapter's. Coordinator and sites derive it independently."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        ordered_names = sorted(shapes, key=lambda name: (name.startswith(ADAPTER_PREFIX), name))
        self.shapes = {name: shapes[name] for name in ordered_names}
        self._end_offsets = list(accumulate(map(prod, self.shapes.values())))
        self.size = self._end_offsets[-1]
        self.encoder_size = sum(prod(shape) for name, shape in shapes.items() if not name.startswith(ADAPTER_PREFIX))

    @classmethod
    def from_weights(cls, weights: Weights) -> Self:
        return cls({name: array.shape for name, array in weights.items()})

    def flatten(self, weights: Weights) -> Floats:
        return np.concatenate([np.ravel(weights[name]) for name in self.shapes], dtype=np.float32)

    def get_vector(self, weights: Weights) -> Floats:
        """Like `flatten`, but return the vector itself if `weights` are the views that `unflatten` made of it."""
        vector: Any = next(iter(weights.values())).base
        is_view = isinstance(vector, np.ndarray) and all(values.base is vector for values in weights.values())
        return vector if is_view and vector.shape == (self.size,) else self.flatten(weights)

    def unflatten(self, vector: Floats) -> Weights:
        """Invert `flatten`. `vector` may be a NumPy array or a traced JAX array."""
        array_namespace: Any = vector.__array_namespace__()
        parts = array_namespace.split(vector, self._end_offsets[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def get_shared_size(self, settings: PersonalizationSettings, round_number: int) -> int:
        """Return the number of leading vector entries that are exchanged in round `round_number`."""
        return self.encoder_size if has_private_adapters(settings, round_number) else self.size


def has_private_adapters(settings: PersonalizationSettings, round_number: int) -> bool:
    return settings.personalise_from is not None and round_number > settings.personalise_from
