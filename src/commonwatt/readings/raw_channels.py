"""The output types of every reader: channels of timestamped values, with the file's metadata."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.series import Conventions

if TYPE_CHECKING:
    from commonwatt.readings.conventions import Inference

SiteKind = Literal["load", "pv"]
IntervalLabel = Literal["start", "end"]
Quantity = Literal["power", "energy", "counter"]


@dataclass(frozen=True)
class Assumption:
    """An inference about the input, or a problem detected in it. `inspect` lists all of them."""

    text: str
    """The user-facing message, including the remedy."""
    unsafe: bool = False
    """Whether commands other than `inspect` must reject the input."""
    is_overridable: bool = False
    """Whether this is a default that an option can override. It is not logged again for the sites of a run."""


@dataclass(frozen=True)
class SiteOverrides:
    """Site metadata from the sites file, the options or a run, which takes precedence over inference."""

    kind: SiteKind | None = None
    timezone: str | None = None


SiteOverrideLookup = Callable[[str], SiteOverrides]


@dataclass(frozen=True)
class RawChannel:
    """One register of one meter in one file. Timestamps are Unix seconds, in file order."""

    source: str
    timestamps_s: Ints
    values: Floats
    unit: str
    cumulative: bool = False
    """Whether `values` are readings of a cumulative energy counter."""
    sign: int = 1
    """The factor of `values` in the net power of the meter: 1 or -1."""
    label: IntervalLabel = "start"
    """Which end of its interval a timestamp marks."""
    step_s: int | None = None
    """The length of an interval, if the file states it."""
    meter: str | None = None
    register: str = ""
    generated: bool = False
    """Whether the file identifies the channel as PV generation."""
    exported: bool = False
    """Whether the channel is a meter's export register, which is treated as generation if it is alone in a file."""
    rows: Ints | None = None
    """The row number of each value in the file, for messages."""
    revisions: Ints | None = None
    """The precedence of each value over other values for its interval, if the file states it. Requires `step_s`."""

    @property
    def register_key(self) -> Hashable:
        """A value that is equal for channels whose rows can be concatenated."""
        flow = self.meter, self.register, self.sign, self.generated, self.exported
        return flow, self.unit, self.cumulative, self.label, self.step_s

    @property
    def quantity(self) -> Quantity:
        return "counter" if self.cumulative else "energy" if self.unit.endswith("h") else "power"

    @property
    def kilo_scale(self) -> float:
        """The factor that converts `values` to kW or kWh."""
        return {"W": 1e-3, "k": 1.0, "M": 1e3}[self.unit[0]]


@dataclass(frozen=True)
class WeatherChannel:
    """One weather variable. Each value is the mean over `span_s` seconds from its start, or an instant if that is 0."""

    name: str
    start_s: Ints
    span_s: int | None
    """None if each value applies to the site's interval with the same timestamp."""
    values: Floats
    forecast: bool = False
    available_s: Ints | None = None
    is_archive: bool = False
    """Whether the source publishes only observations or reanalysis, so that the values cannot be forecasts."""


@dataclass(frozen=True)
class CovariateChannel:
    """One covariate in one table, in file order. A time may occur once for each `available_s`."""

    name: str
    is_future: bool
    times_s: Ints
    values: Floats
    available_s: Ints | None = None
    """A time before 1971 stands for an empty cell."""
    label: IntervalLabel = "start"
    is_daily: bool = False
    """Whether the table has dates without a time of day."""
    span_s: int | None = None
    """The longest duration of a row, if it is not to be inferred."""


@dataclass
class SiteInput:
    """The channels and metadata read for one site, before resampling."""

    name: str
    named: bool = True
    """False if `name` is derived from the file name."""
    channels: list[RawChannel] = field(default_factory=list)
    weather: list[WeatherChannel] = field(default_factory=list)
    kind: SiteKind | None = None
    """Inferred from the column headers."""
    timezone: str | None = None
    """Inferred from the timestamps or the vendor layout."""
    customer_types: dict[str, str] = field(default_factory=dict)
    pv_kw: dict[str, float] = field(default_factory=dict)
    read_as: list[str] = field(default_factory=list)
    """Descriptions of how each file was interpreted, for `inspect`."""
    assumptions: list[Assumption] = field(default_factory=list)
    undated: str | None = None
    """`name` without its date part, if it is derived from the file name."""
    inferences: list["Inference"] = field(default_factory=list)
    """The conventions that reading the table requested, until `reconciliation` replaces them with `conventions`."""
    conventions: Conventions = field(default_factory=dict)
    covariates: list[CovariateChannel] = field(default_factory=list)
    """Those posted to a service."""
    unused_columns: dict[str, bool] = field(default_factory=dict)
    """The columns that no reader used, and whether each is in a table of the native layout."""

    def merge(self, other: "SiteInput") -> None:
        """Add the channels and metadata of `other` in place. The kind `load` takes precedence over `pv`."""
        self.channels += other.channels
        self.weather += other.weather
        self.covariates += other.covariates
        self.unused_columns |= other.unused_columns
        self.kind = "load" if other.kind == "load" else self.kind or other.kind
        self.named = self.named or other.named
        self.timezone = self.timezone or other.timezone
        self.customer_types |= other.customer_types
        self.pv_kw |= other.pv_kw
        self.read_as += other.read_as
        self.assumptions += other.assumptions
        for layout_id, values in other.conventions.items():
            self.conventions.setdefault(layout_id, {}).update(values)
