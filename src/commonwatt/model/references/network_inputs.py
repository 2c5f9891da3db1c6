"""The network's inputs for any anchors and leads of stacked sites. All indices are those of their grid."""

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.model.references import encoder_inputs
from commonwatt.model.references.feature_names import RIDGE_ERROR_NAMES
from commonwatt.model.references.history import HistoryFeatures
from commonwatt.model.references.network import ANCHORS_PER_SEQUENCE, KERNEL_SIZE, WARM_UP_STEPS
from commonwatt.model.references.reference_forecasts import ReferenceForecasts
from commonwatt.model.references.ridge import FittedRidge

CONTEXT_STEPS = WARM_UP_STEPS + KERNEL_SIZE - 1
"""The steps of a sequence that precede its first anchor."""
SEQUENCE_STEPS = CONTEXT_STEPS + ANCHORS_PER_SEQUENCE


class NetworkInputs:
    """The encoder's state is built for the `state_steps` of `history`, which must include all anchors."""

    def __init__(self, history: HistoryFeatures, ridge: FittedRidge, state_steps: slice = slice(None)) -> None:
        self.history, self.ridge, self.grid = history, ridge, history.grid
        sequence = history.rolling.prepend_history(encoder_inputs.build_sequence_features(history), SEQUENCE_STEPS)
        self._sequence = np.ascontiguousarray(sequence.swapaxes(1, 2))
        self._state = np.ascontiguousarray(encoder_inputs.build_state_features(history, state_steps).swapaxes(1, 2))
        self._first_state_index = history.indices[state_steps][0]

    def get_index_in_sequence(self, anchors: Ints) -> Ints:
        """Sequences start at fixed times, so that a forecast is independent of the other anchors requested."""
        return (anchors + self.grid.start_epoch_step) % ANCHORS_PER_SEQUENCE

    def slice_sequences(self, starts: Ints) -> tuple[Ints, Floats, Floats]:
        """Return the anchors, the channels [site, step, sequence, channel] and the state [site, anchor, feature].

        The values of anchors that `history` does not cover are arbitrary.
        """
        indices = starts + np.arange(-CONTEXT_STEPS, ANCHORS_PER_SEQUENCE)[:, None]
        anchors, end_index = indices[CONTEXT_STEPS:].ravel(), self.history.indices[-1] + 1
        sequence = self._sequence.take(indices - (end_index - self._sequence.shape[1]), axis=1, mode="clip")
        return anchors, sequence, self._state.take(anchors - self._first_state_index, axis=1, mode="clip")

    def build_head_inputs(
        self, anchors: Ints, leads: Ints, origins: Ints | None = None
    ) -> tuple[ReferenceForecasts, dict[str, Floats]]:
        """Return the reference forecasts for `leads` [lead, anchor], and the head's inputs as [site, ..., pair]."""
        forecasts = ReferenceForecasts(self.history, anchors, leads, origins)
        ridge_contributions, ridge_errors = self.ridge.predict(forecasts.references, anchors, leads)
        tables = {
            "references": forecasts.references,
            "spreads": forecasts.compute_spreads(),
            "context": np.concatenate([forecasts.compute_context(), np.log(ridge_errors + 0.05) + 0.5]),
            "ridge": ridge_contributions,
        }
        inputs = {name: table.reshape(*table.shape[:2], -1).swapaxes(0, 1) for name, table in tables.items()}
        ridge_error = ridge_errors[RIDGE_ERROR_NAMES.index("ridge_rmse")]
        return forecasts, inputs | {"ridge_error": ridge_error.reshape(len(ridge_error), -1)}
