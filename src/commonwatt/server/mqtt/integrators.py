"""Conversion of a sensor's irregular samples to the mean power of a site's intervals.

Many senders, Home Assistant among them, publish only changes, so silence may mean either a constant value or an outage.
A value therefore expires. Only an idle sensor, at zero power or with a constant counter, is trusted for longer: while
another sensor of its site reports, or once its next sample shows that nothing happened in between.
"""

import math
from abc import ABC, abstractmethod

from commonwatt.core.local_time import DAY_S

_MIN_COVERAGE = 0.5
"""The fraction of an interval that samples must cover for it to have a reading."""
_MAX_IDLE_S = DAY_S
_MAX_RESUMING_FRACTION = 0.05
"""A power sensor that resumes below this fraction of its peak was idle, as PV is before dawn."""
_RESET_FRACTION = 0.9
"""A counter that falls below this fraction of its total was reset. A smaller decrease is negative energy."""


class Integrator(ABC):
    """Accumulates energy in the intervals that start at `phase_s` plus multiples of `step_s`."""

    def __init__(self, step_s: int, phase_s: int, expiry_s: float) -> None:
        self._step_s, self._phase_s, self._expiry_s = step_s, phase_s, expiry_s
        self._value: float | None = None
        self._is_available = False
        self.sample_time_s = -math.inf
        self._position_s = -math.inf
        """The time up to which energy is accounted for."""
        self._sums_by_start_s: dict[int, tuple[float, float]] = {}
        """The energy in kW·s, and the covered seconds."""

    @abstractmethod
    def add_sample(self, time_s: float, value: float) -> None:
        """Add a `value` in kW or kWh. `time_s` must not precede `sample_time_s`."""

    @abstractmethod
    def add_undated_sample(self, now_s: float, value: float) -> None:
        """Add a retained `value`, whose age is unknown."""

    @abstractmethod
    def advance(self, now_s: float, site_sample_time_s: float) -> None:
        """Account for the silence up to `now_s`. `site_sample_time_s` is the time of the site's latest sample."""

    def mark_unavailable(self, time_s: float) -> None:
        self.advance(time_s, -math.inf)
        self._is_available = False

    def pop_readings(self) -> dict[int, float]:
        """Remove the complete intervals, and return the mean kW of those with enough coverage by their start."""
        starts_s = [start_s for start_s in self._sums_by_start_s if start_s + self._step_s <= self._position_s]
        sums = {start_s: self._sums_by_start_s.pop(start_s) for start_s in starts_s}
        return {
            start_s: energy_kws / covered_s
            for start_s, (energy_kws, covered_s) in sums.items()
            if covered_s >= _MIN_COVERAGE * self._step_s
        }

    def _integrate(self, end_s: float, power_kw: float) -> None:
        """Account for a constant `power_kw` from the position up to `end_s`."""
        while self._position_s < end_s:
            start_s = int(self._position_s - self._phase_s) // self._step_s * self._step_s + self._phase_s
            next_position_s = min(end_s, start_s + self._step_s)
            duration_s = next_position_s - self._position_s
            energy_kws, covered_s = self._sums_by_start_s.get(start_s, (0, 0))
            self._sums_by_start_s[start_s] = energy_kws + power_kw * duration_s, covered_s + duration_s
            self._position_s = next_position_s

    def _integrate_idle_period(self, end_s: float) -> None:
        self._integrate(min(end_s, self.sample_time_s + _MAX_IDLE_S), 0)

    def _set_sample(self, time_s: float, value: float) -> None:
        self._value, self._is_available, self.sample_time_s = value, True, time_s
        self._position_s = max(self._position_s, time_s)


class PowerIntegrator(Integrator):
    """Each sample holds until the next one, or until it expires."""

    _peak_kw = 0.0

    def add_sample(self, time_s: float, value: float) -> None:
        self.advance(time_s, time_s if abs(value) <= _MAX_RESUMING_FRACTION * self._peak_kw else -math.inf)
        self._peak_kw = max(self._peak_kw, abs(value))
        self._set_sample(time_s, value)

    def add_undated_sample(self, now_s: float, value: float) -> None:
        if value == 0 and not self._is_available:
            self._set_sample(now_s - self._expiry_s, value)  # Expired, so it counts only as idle.
            self._position_s = max(self._position_s, now_s)

    def advance(self, now_s: float, site_sample_time_s: float) -> None:
        if self._is_available and self._value is not None:
            self._integrate(min(now_s, self.sample_time_s + self._expiry_s), self._value)
            if self._value == 0:
                self._integrate_idle_period(min(now_s, site_sample_time_s + self._expiry_s))


class CounterIntegrator(Integrator):
    """The energy between two samples is spread evenly, unless they are further apart than the expiry."""

    _last_increment_kwh = 0.0
    _total_before_reset_kwh = math.inf

    def add_sample(self, time_s: float, value: float) -> None:
        has_resumed = value >= self._total_before_reset_kwh  # The sender wrote zero while it was offline.
        if value != self._value:
            self._total_before_reset_kwh = math.inf
        if self._value is not None and not has_resumed:
            if 0 <= value < _RESET_FRACTION * self._value:
                self._total_before_reset_kwh = self._value
            elif time_s > self._position_s:
                self._add_increment(time_s, value - self._value)
            elif value != self._value:
                return  # No time has passed, so the next sample includes this increment.
        self._set_sample(time_s, value)

    def _add_increment(self, time_s: float, increment_kwh: float) -> None:
        if time_s - self.sample_time_s > self._expiry_s:
            if abs(increment_kwh) > 2 * self._last_increment_kwh or time_s - self.sample_time_s > _MAX_IDLE_S:
                return
            self._integrate(time_s - self._step_s, 0)
        elif increment_kwh:
            self._last_increment_kwh = abs(increment_kwh)
        self._integrate(time_s, increment_kwh * 3600 / (time_s - self._position_s))

    def add_undated_sample(self, now_s: float, value: float) -> None:
        if self._value is None:
            self._set_sample(now_s - self._expiry_s, value)  # Expired, so an increment of unknown duration is skipped.
            self._position_s = now_s
        self._is_available = value == self._value

    def advance(self, now_s: float, site_sample_time_s: float) -> None:
        if self._is_available and site_sample_time_s > self.sample_time_s + self._expiry_s:
            self._integrate_idle_period(min(now_s, site_sample_time_s))
