"""Adapts stored weights to a network that has gained inputs, by zero weights for those inputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from commonwatt.core.arrays import Weights
from commonwatt.errors import RunError
from commonwatt.model.registry import get_architecture, initialize_weights
from commonwatt.settings import TrainingSettings


class WeightMigration:
    """Converts weights that were trained on `stored_input_names` to the current network of `settings`."""

    def __init__(self, settings: TrainingSettings, stored_input_names: Mapping[str, Sequence[str]]) -> None:
        architecture = get_architecture(settings)
        input_names = architecture.get_input_names(settings)
        for array_name, names in stored_input_names.items():
            if unknown_names := set(names) - set(input_names.get(array_name, ())):
                raise RunError(
                    f"The run's network has the input {min(unknown_names)!r}, which this release lacks; "
                    "upgrade commonwatt or train again."
                )
        stored_names = {array_name: tuple(stored_input_names.get(array_name, ())) for array_name in input_names}
        self._network = settings.network
        self._shapes = {name: values.shape for name, values in initialize_weights(settings).items()}
        self._stored_shapes = dict(self._shapes)
        self._indices: dict[str, tuple[int, list[int]]] = {}
        """By weight array, the axis that changes and the current index of each stored entry along it."""
        current_axes = architecture.label_weight_axes(settings, input_names)
        for name, (axis, stored_labels) in architecture.label_weight_axes(settings, stored_names).items():
            if stored_labels != current_axes[name].labels:
                index_by_label = {label: index for index, label in enumerate(current_axes[name].labels)}
                self._indices[name] = axis, [index_by_label[label] for label in stored_labels]
                shape = self._shapes[name]
                self._stored_shapes[name] = (*shape[:axis], len(stored_labels), *shape[axis + 1 :])

    def convert_weights(self, weights: Weights, description: str) -> Weights:
        """Check the shapes of `weights` and migrate them. `description` names them in the error message."""
        if {name: values.shape for name, values in weights.items()} != self._stored_shapes:
            raise RunError(
                f"{description} does not fit the weight shapes of network {self._network!r}; "
                "restore the run or train again."
            )
        migrated = dict(weights)
        for name, (axis, indices) in self._indices.items():
            migrated[name] = np.zeros(self._shapes[name], np.float32)
            migrated[name].swapaxes(0, axis)[indices] = weights[name].swapaxes(0, axis)
        return migrated
