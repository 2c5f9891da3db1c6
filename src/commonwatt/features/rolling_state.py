"""The state of rolling statistics at one step, from which they continue without the earlier values.

Code that is written against `RollingStatistics` runs once on the whole grid with a `StateRecorder`, and from then on
only on the newest steps with `ResumedStatistics`. The state is a sequence with one entry per call, so both runs must
make the same calls in the same order: no call may depend on the values. Arrays are [site, ..., step].
"""

import math

import numpy as np

from commonwatt.core.arrays import Bools, Floats
from commonwatt.features.rolling import RollingStatistics


class StateRecorder(RollingStatistics):
    """Records one site's state before the grid index `resume_index`, for up to `max_step_count` further steps."""

    def __init__(self, resume_index: int, max_step_count: int) -> None:
        self.resume_index, self.max_step_count = resume_index, max_step_count
        self._entries: list[Floats] = []

    def get_state(self) -> Floats:
        return np.concatenate([entry.ravel() for entry in self._entries], dtype=np.float32)

    def _add_earlier_sums(self, sums: Floats, values: Floats, window_steps: int) -> None:
        latest_first = _take_last(values[..., : self.resume_index], window_steps - 1)[..., ::-1]
        earlier_sums = np.cumsum(latest_first, axis=-1, dtype=np.float64)[..., ::-1]
        self._entries.append(earlier_sums[..., : self.max_step_count])

    def _get_earlier_values(self, values: Floats, count: int, mask: Bools | None = None) -> Floats:
        earlier = values[..., : self.resume_index]
        self._entries.append(_take_last(earlier if mask is None else earlier[mask[..., : self.resume_index]], count))
        return super()._get_earlier_values(values, count)


class ResumedStatistics(RollingStatistics):
    """Continues over the grid indices `steps` from `states` [site, entry], as recorded with `max_step_count`."""

    def __init__(self, states: Floats, steps: slice, max_step_count: int) -> None:
        assert steps.stop - steps.start <= max_step_count
        self.steps, self._states, self.max_step_count = steps, states, max_step_count
        self._offset = 0

    def _add_earlier_sums(self, sums: Floats, values: Floats, window_steps: int) -> None:
        earlier_sums = self._get_earlier_values(values, min(window_steps - 1, self.max_step_count))
        sums[..., : earlier_sums.shape[-1]] += earlier_sums[..., : sums.shape[-1]]

    def _get_earlier_values(self, values: Floats, count: int, mask: Bools | None = None) -> Floats:
        start = self._offset
        self._offset += math.prod(values.shape[1:-1]) * count
        return self._states[:, start : self._offset].reshape(*values.shape[:-1], count)


def _take_last(values: Floats, count: int) -> Floats:
    """Return the last `count` values along the last axis, preceded by zeros if there are fewer."""
    last_values = np.zeros((*values.shape[:-1], count), values.dtype)
    if available_count := min(count, values.shape[-1]):
        last_values[..., -available_count:] = values[..., -available_count:]
    return last_values
