"""The test for a change of a PV site's level.

A day's *level* is its output over that expected in the same hours. With measured irradiance, the expectation is that
times the site's yield in recent bright hours. Without it, it is the clear-sky envelope of the site's own output, and a
low day counts only if it has the envelope's shape. Clouds and snow distort the shape, which raises a level's error.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.series import SiteSeries
from commonwatt.features.solar import compute_clear_sky
from commonwatt.forecasting.events.day_blocks import DayBlocks, Window, get_preceding_days
from commonwatt.forecasting.events.level_change import LevelChange

_WINDOW_DAYS, _MIN_HISTORY_DAYS, _MAX_EVIDENCE_DAYS = 28, 14, 14
_RECENCY_WEIGHTS = (0.5 ** (np.arange(_WINDOW_DAYS, 0, -1) / 5)).astype(np.float32)
_MIN_LEVEL = 0.15
"""Lower output is an outage or snow cover."""
_MAX_DISTORTION, _MAX_CLEAR_DISTORTION = 0.4, 0.1
_MAX_SNOW_TEMPERATURE_C, _SNOW_ERROR_FACTOR = 3, 2.1
_MIN_DAY_SIZE, _MIN_SIZE, _MIN_ONE_DAY_SIZE, _MAX_COUNTED_SIZE = 0.15, 0.27, 0.42, 0.8
"""Sizes are absolute log levels. Snow gives the largest, so they add no significance."""
_MIN_Z, _MIN_SCREENING_Z = 3.5, 3
_MIN_EXCESS_OVER_PRECEDENT = 1.15
_CLEAR_DAY_LEVEL = 0.93
"""A clear day's output as a fraction of the envelope, which takes each hour from its best day."""


@dataclass(frozen=True)
class PvComparison:
    """A `Comparison` of log levels [day]. Their standard errors are infinite for a day without evidence."""

    log_levels: Floats
    low_errors: Floats
    """The errors as evidence that the level is this low."""
    high_errors: Floats
    is_lower_bound: bool
    """True if clouds may have lowered any day's level."""

    @property
    def weights(self) -> Floats:
        return np.where(self.log_levels < -_MIN_DAY_SIZE, self.low_errors, self.high_errors) ** -2

    def fit_size(self, days: slice) -> tuple[float, float]:
        log_levels, weights = self.log_levels[days], self.weights[days]
        if not weights.any():
            return np.nan, 0
        size = weights @ log_levels / weights.sum()
        if self.is_lower_bound:
            size = log_levels[np.isfinite(self.high_errors[days])].max()
        return float(np.exp(size)), 0

    def find_old_level(self, change: LevelChange) -> Bools:
        errors = self.low_errors if change.factor > 1 else self.high_errors
        return (np.abs(self.log_levels - np.log(change.factor)) - np.abs(self.log_levels) > errors)[:, None]


class _PvLevels(ABC):
    """A `LevelTest` for PV."""

    search_days: int

    def __init__(self, series: SiteSeries) -> None:
        self._series, self.days = series, DayBlocks(series, 3600)

    def find_candidate_windows(self, power_kw: Floats, precedent_kw: Floats) -> list[Window]:
        blocks_kw = self.days.compute_means(power_kw)
        self._is_present, self._blocks_kw = ~np.isnan(blocks_kw), np.fmax(blocks_kw, 0)
        self._has_history = get_preceding_days(self._blocks_kw.any(1), _WINDOW_DAYS).sum(1) >= _MIN_HISTORY_DAYS
        comparison = self._compare_each_day()
        # A run is a sequence of days with evidence that deviate in one direction.
        days = np.flatnonzero(comparison.weights * self._has_history)
        sizes, weights = comparison.log_levels[days], comparison.weights[days]
        signs = np.sign(sizes) * (np.abs(sizes) > _MIN_DAY_SIZE)
        run_starts = np.maximum.accumulate(np.where(np.diff(signs, prepend=0) != 0, np.arange(len(days)), 0))
        sums = np.cumsum([np.append(0, weights), np.append(0, weights * sizes)], axis=1)
        total_weights, totals = sums[:, 1:] - sums[:, run_starts]
        is_candidate = np.abs(totals) > np.maximum(
            _MIN_SCREENING_Z * total_weights**0.5, 0.8 * _MIN_SIZE * total_weights
        )
        is_candidate &= (signs != 0) & (days - days[run_starts] < _MAX_EVIDENCE_DAYS)
        return list(map(Window, days[run_starts[is_candidate]].tolist(), (days[is_candidate] + 1).tolist()))

    def is_significant(self, window: Window) -> bool:
        comparison = self.compare(window.start_day, window.end_day)
        size, weights = np.log(comparison.fit_size(slice(None))[0]), comparison.weights
        min_size = _MIN_SIZE if np.count_nonzero(weights) > 1 else _MIN_ONE_DAY_SIZE
        if not (abs(size) >= min_size and min(abs(size), _MAX_COUNTED_SIZE) * np.sqrt(weights.sum()) >= _MIN_Z):
            return False
        # The end of a fault or of a dull month is no increase.
        earlier, later = self._compute_highest_yields(window) if size > 0 else (0, 1)
        return bool(later > _MIN_EXCESS_OVER_PRECEDENT * earlier)

    def _measure_days(self, days: slice, expected_kw: Floats, clear_kw: Floats, weights: Floats) -> Floats:
        """Return the log level, the distortion and the weighted share of clear-sky energy, as [3, day]."""
        observed_kw, expected_kw = weights * self._blocks_kw[days], weights * expected_kw
        ones = np.ones(self.days.block_count, np.float32)
        observed, expected = observed_kw @ ones + 1e-12, expected_kw @ ones + 1e-12
        levels = observed / expected
        distortions = np.abs(observed_kw - levels[:, None] * expected_kw) @ ones / observed
        distortions[(levels < _MIN_LEVEL) | (distortions > _MAX_DISTORTION)] = np.inf
        return np.array([np.log(levels), distortions, expected / (clear_kw @ ones + 1e-6)])

    @abstractmethod
    def _compare_each_day(self) -> PvComparison:
        """Compare each day with those before it."""

    @abstractmethod
    def compare(self, start_day: int, end_day: int) -> PvComparison: ...

    @abstractmethod
    def _compute_highest_yields(self, window: Window) -> tuple[float, float]:
        """Return the highest output per irradiance in the months before `window`, and in it."""


class IrradianceLevels(_PvLevels):
    """For a site with measured irradiance."""

    search_days = 4

    def __init__(self, series: SiteSeries) -> None:
        super().__init__(series)
        self._irradiance = np.fmax(self.days.compute_means(series.weather["ghi_wm2"]), 0)
        self._clear_irradiance = _compute_envelope(self._irradiance, 1)
        self._clearness = clearness = np.minimum(self._irradiance / (self._clear_irradiance + 1), 1)
        self._brightness = clearness * clearness * clearness
        self._may_have_snow = np.ones(len(clearness), bool)
        if "temperature_c" in series.weather:
            is_mild = self.days.compute_means(series.weather["temperature_c"]).mean(1) > _MAX_SNOW_TEMPERATURE_C
            self._may_have_snow[1:] = ~(is_mild[1:] & is_mild[:-1])
        self._may_follow_snow = _compute_envelope(self._may_have_snow, 1) | self._may_have_snow

    def _compare_each_day(self) -> PvComparison:
        # Days of snow or outage get little weight in the yield.
        energies = self._blocks_kw.sum(1)
        highest = np.maximum(_compute_envelope(energies, 1), energies) + 1e-9
        weights = self._brightness * self._is_present * (energies / highest)[:, None] ** 2
        output, irradiance = (
            _RECENCY_WEIGHTS @ get_preceding_days(weights * values, _WINDOW_DAYS)
            for values in (self._blocks_kw, self._irradiance)
        )
        self._yields = output / (irradiance + 1e-3)
        return self._compare(slice(None), self._yields)

    def compare(self, start_day: int, end_day: int) -> PvComparison:
        return self._compare(slice(start_day, end_day), self._yields[start_day])

    def _compare(self, days: slice, yields: Floats) -> PvComparison:
        expected_kw, clear_kw = yields * self._irradiance[days], yields * self._clear_irradiance[days]
        weights = self._is_present[days] * self._clearness[days]
        log_levels, distortions, shares = self._measure_days(days, expected_kw, clear_kw, weights)
        errors = np.where(shares > 0.08, 0.03 + 0.25 * distortions + 0.02 / shares, np.inf)
        # Snow lowers a cold day's level, and raises that of the days after it.
        low_errors, high_errors = (
            errors * np.where(mask[days], _SNOW_ERROR_FACTOR, 1)
            for mask in (self._may_have_snow, self._may_follow_snow)
        )
        return PvComparison(log_levels, low_errors, high_errors, False)

    def _compute_highest_yields(self, window: Window) -> tuple[float, float]:
        days = np.arange(max(window.start_day - 2 * _WINDOW_DAYS, 0), window.end_day)
        weights = self._brightness[days] * self._is_present[days]
        irradiation = (weights * self._irradiance[days]).sum(1)
        yields = (weights * self._blocks_kw[days]).sum(1) / (irradiation + 1e-3)
        is_precedent = (irradiation > 0.4 * irradiation.max()) & (days < window.start_day)
        return yields[is_precedent].max(initial=0), yields[days >= window.start_day].max()

    def compute_modulation(self, indices: Ints) -> Floats:
        return self._series.weather["ghi_wm2"][indices]


class EnvelopeLevels(_PvLevels):
    """For a site without measured irradiance. The envelope ends `search_days` earlier, before an unnoticed change."""

    search_days = 7

    def _compare_each_day(self) -> PvComparison:
        return self._compare(slice(None), _compute_envelope(self._blocks_kw, self.search_days + 1))

    def compare(self, start_day: int, end_day: int) -> PvComparison:
        first_day, end_day = max(start_day - _WINDOW_DAYS, 0), min(end_day, len(self._blocks_kw))
        irradiation = self._compute_clear_sky(first_day, end_day).sum(1, keepdims=True)
        yields = self._blocks_kw[first_day:end_day] / irradiation
        envelope = _compute_envelope(yields, self.search_days + 1)[start_day - first_day]
        return self._compare(slice(start_day, end_day), envelope * irradiation[start_day - first_day :])

    def _compare(self, days: slice, envelope_kw: Floats) -> PvComparison:
        clear_kw = _CLEAR_DAY_LEVEL * envelope_kw
        log_levels, distortions, shares = self._measure_days(days, clear_kw, clear_kw, self._is_present[days])
        # Haze dims a whole day evenly, but nothing in the sky raises one far above the envelope.
        is_clear = (shares > 0.8) & (distortions < _MAX_CLEAR_DISTORTION)
        low_errors = np.where(is_clear, 0.2 + distortions, np.inf)
        return PvComparison(log_levels, low_errors, np.where(shares > 0.8, 0.05 + 0.25 * distortions, np.inf), True)

    def _compute_highest_yields(self, window: Window) -> tuple[float, float]:
        first_day = max(window.start_day - 4 * _WINDOW_DAYS, 0)
        peaks_kw = self._blocks_kw[first_day : window.end_day].max(1)
        yields = peaks_kw / self._compute_clear_sky(first_day, window.end_day).max(1)
        start = window.start_day - first_day
        return yields[: start - self.search_days].max(), yields[start:].max()

    def _compute_clear_sky(self, first_day: int, end_day: int) -> Floats:
        """Return the irradiance [day, hour] on the panels; a constant for a site without coordinates."""
        times_s = self._series.get_times_s(self.days.day_starts[first_day:end_day, None]) + 3600 * np.arange(24)
        return compute_clear_sky(self._series.info, times_s.ravel() + 1200, 1200).plane_kwm2.reshape(-1, 24) + 1e-3

    def compute_modulation(self, indices: Ints) -> Floats:
        return np.ones(len(indices), np.float32)


def _compute_envelope(values: np.ndarray, lag_days: int) -> np.ndarray:
    """Return the maximum of `values` [day, ...] over the 16 days up to `lag_days` earlier."""
    envelope = np.zeros_like(values)
    envelope[lag_days:] = values[:-lag_days]
    for shift in (1, 2, 4, 8):
        envelope[shift:] = np.maximum(envelope[shift:], envelope[:-shift])
    return envelope
