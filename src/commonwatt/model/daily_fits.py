"""The cache of everything that is fitted at UTC midnight, keyed by the data from before that midnight.

A *day* is a UTC day counted from 1970-01-01. A reading that is added later in the day leaves the key unchanged, and a
corrected earlier reading changes it.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from commonwatt.core.arrays import Ints
from commonwatt.core.cache import ArrayCache, Arrays, compute_digest
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import ForecastWeather, SiteInfo, SiteSeries
from commonwatt.model.daily_sums import DailySums

Indices = TypeVar("Indices", int, Ints)

WEATHER_LOOKAHEAD_S = 6 * 3600
"""How far after a target the features read its weather forecast."""

_KEY_HISTORY_DAYS = 400
"""No fit reads further back."""

fit_cache = ArrayCache("daily-fits", retention_days=2, max_memory_bytes=2**30)
_disk_cache = ArrayCache("daily-fits", retention_days=2)
"""The same entries, for those that only the next day's fit reads."""
_CONTEXT_NAME = "context_digest"


class RefitRequiredError(Exception):
    """Refits are postponed, and no outdated fit can stand in."""


@dataclass
class Postponement:
    accepts_outdated_fits: bool = True
    has_outdated_fit: bool = False


_postponement: ContextVar[Postponement | None] = ContextVar("postponement", default=None)


@contextmanager
def postpone_refits(is_allowed: bool = True, accepts_outdated_fits: bool = True) -> Iterator[Postponement]:
    """Within the block, use an outdated fit where the current one is not cached, or raise `RefitRequiredError`."""
    postponement = Postponement(accepts_outdated_fits)
    token = _postponement.set(postponement if is_allowed else None)
    try:
        yield postponement
    finally:
        _postponement.reset(token)


IdentifyData = Callable[[int], tuple]
"""From a day to the data before it, as the arguments of `compute_digest`."""


def _identify_nothing(day: int) -> tuple:
    return ()


class DailyFits:
    """The fits that depend only on the data that `identify_readings` and `identify_context` describe.

    The context, such as weather and neighbors' signals, changes for many sites at once. A fit to an earlier context is
    therefore outdated rather than invalid: it can stand in while refits are postponed.
    """

    def __init__(self, identify_readings: IdentifyData, identify_context: IdentifyData = _identify_nothing) -> None:
        self._identify_readings, self._identify_context = identify_readings, identify_context
        self._keys: dict[int, bytes] = {}
        self._contexts: dict[int, bytes] = {}

    def _get_key(self, day: int) -> bytes:
        if day not in self._keys:
            self._keys[day] = compute_digest(day, *self._identify_readings(day))
        return self._keys[day]

    def _get_context(self, day: int) -> bytes:
        if day not in self._contexts:
            self._contexts[day] = compute_digest(*self._identify_context(day))
        return self._contexts[day]

    def extend(
        self, identify_readings: IdentifyData = _identify_nothing, identify_context: IdentifyData = _identify_nothing
    ) -> "DailyFits":
        """Return the fits that also depend on the given data."""
        return DailyFits(
            lambda day: (self._get_key(day), *identify_readings(day)),
            lambda day: (self._get_context(day), *identify_context(day)),
        )

    @staticmethod
    def combine(parts: Sequence["DailyFits"]) -> "DailyFits":
        """Return the fits that depend on the data of all `parts`."""
        return DailyFits(
            lambda day: tuple(part._get_key(day) for part in parts),
            lambda day: tuple(part._get_context(day) for part in parts),
        )

    def get(self, name: Hashable, day: int, fit: Callable[[], Arrays], may_postpone: bool = True) -> Arrays:
        """Return the cached result of `fit` for `day`. The `repr` of `name` identifies `fit` and its parameters."""
        if (arrays := self._load(fit_cache, name, day, may_postpone)) is None:
            if may_postpone and _postponement.get():
                raise RefitRequiredError
            with postpone_refits(False):
                arrays = fit()
            self._store(name, day, arrays)
        return arrays

    def get_incremental(self, name: Hashable, day: int, day_row: int, fit: Callable[[DailySums], Arrays]) -> Arrays:
        """Like `get`, for a fit that continues from the previous day's `DailySums` if they are cached."""

        def fit_and_store_sums() -> Arrays:
            sums = DailySums(self.load(("sums", name), day - 1), day_row)
            arrays = fit(sums)
            self._store(("sums", name), day, sums.entries)
            return arrays

        return self.get(name, day, fit_and_store_sums)

    def _store(self, name: Hashable, day: int, arrays: Arrays) -> None:
        context = np.frombuffer(self._get_context(day), np.uint8)
        fit_cache.store(compute_digest(name, self._get_key(day)), {**arrays, _CONTEXT_NAME: context})

    def load(self, name: Hashable, day: int) -> Arrays | None:
        """Return the result of `get` if that is cached."""
        return self._load(_disk_cache, name, day, may_postpone=False)

    def _load(self, cache: ArrayCache, name: Hashable, day: int, may_postpone: bool) -> Arrays | None:
        arrays = dict(cache.load(compute_digest(name, self._get_key(day))) or {})
        if arrays and arrays.pop(_CONTEXT_NAME).tobytes() == self._get_context(day):
            return arrays
        if not (may_postpone and (postponement := _postponement.get()) and postponement.accepts_outdated_fits):
            return None
        arrays = arrays or dict(cache.load(compute_digest(name, self._get_key(day - 1))) or {})
        arrays.pop(_CONTEXT_NAME, None)
        postponement.has_outdated_fit |= bool(arrays)
        return arrays or None


def create_site_fits(series: SiteSeries) -> DailyFits:
    """Return the fits that depend on the metadata, the readings and the weather of `series`."""
    return DailyFits(partial(_identify_readings, series), partial(_identify_weather, series))


def get_day(series: SiteSeries, indices: Indices) -> Indices:
    """Return the day of each index of `series`."""
    return (indices + series.start_s // series.step_s) // (DAY_S // series.step_s)


def get_midnight_index(series: SiteSeries, day: int) -> int:
    """Return the index of `series` at which `day` starts. It may lie outside the series."""
    return day * (DAY_S // series.step_s) - series.start_s // series.step_s


def get_history_slice(series: SiteSeries, day: int) -> slice:
    """Return the indices of `series` on which the fits of `day` can depend."""
    return slice(*(max(get_midnight_index(series, edge), 0) for edge in (day - _KEY_HISTORY_DAYS, day)))


def _identify_readings(series: SiteSeries, day: int) -> tuple:
    history = get_history_slice(series, day)
    power_kw, start_s = series.power_kw[history], series.start_s + history.start * series.step_s
    return identify_metadata(series), start_s, power_kw, series.filled_kw[history][np.isnan(power_kw)]


def identify_metadata(series: SiteSeries) -> tuple:
    """Return all that a fit can use of `series` but its arrays and its start."""
    return _describe_site(series.info), series.step_s, sorted(series.weather), sorted(series.forecast_weather)


@lru_cache(2**15)
def _describe_site(info: SiteInfo) -> str:
    return repr(replace(info, name=""))


def get_weather_digest(series: SiteSeries, day: int) -> bytes:
    """Return a digest of the weather on which the fits of `day` depend."""
    parts = _identify_weather(series, day)
    return compute_digest(identify_metadata(series), *parts) if parts else b""


def _identify_weather(series: SiteSeries, day: int) -> tuple:
    parts = [values[get_history_slice(series, day)] for _, values in sorted(series.weather.items())]
    for _, forecast in sorted(series.forecast_weather.items()):
        parts += identify_forecasts(series, forecast, day, WEATHER_LOOKAHEAD_S)
    return tuple(parts)


def identify_forecasts(series: SiteSeries, forecast: ForecastWeather, day: int, lookahead_s: int) -> tuple:
    """Return the values up to `lookahead_s` into `day` that are available at its start, whatever issues follow."""
    history = get_history_slice(series, day)
    indices = slice(history.start, history.stop + lookahead_s // series.step_s + 1)
    if forecast.available_s is None:
        values = forecast.values[:, indices].ravel()
        return np.flatnonzero(is_known := ~np.isnan(values)), values[is_known]
    values, available_s = forecast.values[:, indices].T, forecast.available_s[:, indices].T
    is_known = ~np.isnan(values) & (available_s < day * DAY_S + series.step_s)
    return np.nonzero(is_known)[0], values[is_known], available_s[is_known]
