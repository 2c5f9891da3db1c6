"""A site's metadata, readings and weather on a regular time grid: the input of features, training and forecasts."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, Protocol, runtime_checkable

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.lazy import lazy_property

WEATHER_VARIABLES = ("temperature_c", "ghi_wm2", "humidity_pct", "wind_speed_ms")
MAX_COVARIATE_LEAD_DAYS = 16
"""Covariates have no effect on a target that is further from the latest reading."""

_TAIL_LENGTH = 2048
"""The last reading is first sought among so many intervals, since a search of a year is slow."""

ConventionValue = bool | int | str | tuple[int, int]
Conventions = dict[str, dict[str, ConventionValue]]
"""How a site's files are read, such as their date order: by layout id, then by the name of the convention."""
MeterAbsences = Mapping[str, Sequence[tuple[int, int]]]
"""By meter id, the half-open periods in Unix seconds in which the meter belongs to another site."""


class Fault(IntEnum):
    """The reason why an interval is masked. In arrays of fault codes, zero means no fault."""

    COUNTER_GAP = 1
    COUNTER_RESET = 2
    CONFLICTING_ROWS = 3
    ERROR_CODE = 4
    SPIKE = 5
    OUT_OF_RANGE = 6
    STUCK = 7
    METERS_MISSING = 8


@dataclass(frozen=True)
class SiteInfo:
    """A site's metadata: one row of the sites file. Its `repr` is part of the checkpoint fingerprint."""

    name: str
    kind: Literal["load", "pv"] = "load"
    timezone: str = "UTC"
    latitude: float | None = None
    longitude: float | None = None
    country: str | None = None
    capacity_kw: float | None = None
    ac_limit_kw: float | None = None
    tilt_deg: float | None = None
    azimuth_deg: float | None = None
    limit_kw: float | None = None
    backfeed_limit_kw: float | None = None
    group: str | None = None
    latency_s: int = field(default=0, repr=False)
    """How late the site's readings arrive. Only a site with 0 is live, and contributes to the neighbor exchange."""
    owner: str | None = field(default=None, repr=False)
    group_limit_kw: float | None = field(default=None, repr=False)
    group_backfeed_limit_kw: float | None = field(default=None, repr=False)
    """The limits on the total of `group`."""

    @property
    def owner_name(self) -> str:
        """The owner; by default each site is its own."""
        return self.owner or self.name


@dataclass(frozen=True)
class ForecastWeather:
    """Forecasts of one weather variable. Arrays are [issue, interval], from the oldest issue to the newest."""

    values: Floats
    available_s: Ints | None = None
    """The Unix time at which each value became available; None if all values are always available."""

    def get_latest_available(self, indices: Ints, time_s: Ints) -> Floats:
        """Return the newest value available at `time_s` for each grid index; NaN if none or if out of bounds."""
        clipped_indices = np.clip(indices, 0, self.values.shape[1] - 1)
        result = np.full(np.broadcast(indices, time_s).shape, np.nan, np.float32)
        for issue, values in enumerate(self.values):
            is_available = (clipped_indices == indices) & np.isfinite(values[clipped_indices])
            if self.available_s is not None:
                is_available = is_available & (self.available_s[issue, clipped_indices] <= time_s)
            np.copyto(result, values[clipped_indices], where=is_available)
        return result


@dataclass(frozen=True)
class Covariate(ForecastWeather):
    """One column of a covariates table. Its arrays start with the site's grid, and may be longer."""

    is_future: bool = True
    """False for a past covariate, whose `available_s` is never before the end of its interval."""

    def select(self, intervals: slice) -> "Covariate":
        available_s = None if self.available_s is None else self.available_s[:, intervals]
        return Covariate(self.values[:, intervals], available_s, self.is_future)


@dataclass(frozen=True)
class DeclaredEvent:
    """A row of the events file, in Unix seconds. Power in it is `factor` times the usual power plus `change_kw`."""

    start_s: int
    end_s: float
    """Infinite if the event has no end."""
    factor: float | None = None
    change_kw: float | None = None
    available_s: int | None = None

    @property
    def has_size(self) -> bool:
        return self.factor is not None or self.change_kw is not None


@dataclass(frozen=True)
class Meters:
    """A site's individual meters before cleaning, sorted by id. `power_kw` is [meter, interval] on its grid."""

    ids: tuple[str, ...]
    power_kw: Floats
    customer_types: tuple[str | None, ...]
    pv_kw: Floats
    in_event: Bools | None = None
    """Mask of the intervals covered by the events file, kept for `aggregate_meters`."""
    absences: MeterAbsences = field(default_factory=dict)


@runtime_checkable
class MeterSource(Protocol):
    """A site's meters before they are resampled to a common grid."""

    @property
    def meter_ids(self) -> list[str]: ...

    def read_meters(self, meter_ids: Collection[str]) -> "SiteSeries":
        """Return the series that the site would have if it had only the meters in `meter_ids`."""


@dataclass(frozen=True)
class SiteSeries:
    """A site's cleaned time series. Index i is the interval that starts at `start_s + i * step_s`.

    All arrays have the same length, and values are float32. The grid extends past the last reading as far as the
    weather forecasts do. `power_kw` and `filled_kw` are causal: no value depends on a later reading.
    The arrays must not be modified.
    """

    info: SiteInfo
    start_s: int
    step_s: int
    power_kw: Floats
    """Readings after fault detection; NaN where missing or masked."""
    filled_kw: Floats
    """`power_kw` with the first hours of each gap imputed from the daily profile. A model input, never a target."""
    is_trainable: Bools
    """Mask of the readings that are valid training targets. It is not causal, so forecasts must not use it."""
    weather: dict[str, Floats] = field(default_factory=dict)
    """Measured weather keyed by the names in `WEATHER_VARIABLES`; NaN where missing."""
    forecast_weather: dict[str, ForecastWeather] = field(default_factory=dict)
    """Weather forecasts keyed by the names in `WEATHER_VARIABLES`."""
    meters: Meters | None = None
    masked: dict[str, int] = field(default_factory=dict)
    """The number of intervals masked by cleaning, by reason."""
    faults: Ints | None = None
    """Each interval's `Fault`, or zero."""
    rejected_kw: Floats | None = None
    """The readings that fault detection masked, and NaN elsewhere; None if there are none."""
    notes: tuple[str, ...] = ()
    """User-facing messages about the reader's assumptions and the problems it detected."""
    timezone_known: bool = True
    """False if no input specified the site's time zone, so that `info.timezone` is the default."""
    conventions: Conventions = field(default_factory=dict)
    meter_source: MeterSource | None = None
    """Set only if `read_sites` was called with `keep_meter_sources`."""
    covariates: dict[str, Covariate] = field(default_factory=dict)
    """The future and past covariates, by column name. Neither their names nor their values leave the site."""
    excludes_covariate_effect: bool = False
    """True if the estimated effect of `covariates` has been subtracted from the readings."""
    events: tuple[DeclaredEvent, ...] = ()

    def get_times_s(self, indices: Ints) -> Ints:
        """Return the Unix start time of the interval at each grid index."""
        return self.start_s + indices.astype(np.int64) * self.step_s

    def is_continuation_of(self, earlier: "SiteSeries") -> bool:
        """Return whether this is `earlier` with any later readings. Weather and covariates are not compared."""
        if earlier._identity in self._continued_identities:  # Several stages ask this of the same two series.
            return True
        if (self.info, self.start_s, self.step_s) != (earlier.info, earlier.start_s, earlier.step_s):
            return False
        known = slice(earlier.raw_end_index)
        for new, old in (
            (self.power_kw, earlier.power_kw),
            (self.faults, earlier.faults),
            (self.rejected_kw, earlier.rejected_kw),
        ):
            if new is not old and (new is None or old is None or new[known].tobytes() != old[known].tobytes()):
                return False
        self.mark_as_continuation_of(earlier)
        return True

    def mark_as_continuation_of(self, earlier: "SiteSeries") -> None:
        """Spare `is_continuation_of` the comparison."""
        self._continued_identities.append(earlier._identity)

    @lazy_property
    def _identity(self) -> object:
        """Stands for this series without keeping its arrays alive."""
        return object()

    @lazy_property
    def _continued_identities(self) -> list[object]:
        return []

    @property
    def delivered_kw(self) -> Floats:
        """The readings before fault detection."""
        return self.power_kw if self.rejected_kw is None else np.fmax(self.power_kw, self.rejected_kw)

    @lazy_property
    def end_index(self) -> int:
        """The index after the last unmasked reading; 0 if there is none."""
        if len(self.power_kw) and math.isfinite(self.power_kw[-1]):
            return len(self.power_kw)
        for start in (max(len(self.power_kw) - _TAIL_LENGTH, 0), 0):
            if len(observed_offsets := np.isfinite(self.power_kw[start:]).nonzero()[0]):
                return start + int(observed_offsets[-1]) + 1
        return 0

    @lazy_property
    def raw_end_index(self) -> int:
        """The index after the last reading, masked or not."""
        if (end_index := self.end_index) == len(self.power_kw):
            return end_index
        fault_offsets = np.empty(0, int) if self.faults is None else self.faults[end_index:].nonzero()[0]
        return end_index + int(fault_offsets[-1]) + 1 if len(fault_offsets) else end_index

    @lazy_property
    def raw_end_s(self) -> int:
        return self.start_s + self.raw_end_index * self.step_s
