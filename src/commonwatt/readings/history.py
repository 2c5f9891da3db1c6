"""Readings that stay in memory, so that a new delivery is read without the earlier ones."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import TypeVar

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.copying import replace_fields
from commonwatt.core.garbage_collection import relax_garbage_collection
from commonwatt.core.series import MeterAbsences, SiteSeries
from commonwatt.readings.meter_moves import find_meter_absences
from commonwatt.readings.raw_channels import RawChannel, SiteInput, WeatherChannel
from commonwatt.readings.site_builder import SiteBuilder, SiteBuildResult
from commonwatt.readings.site_reader import (
    accept_assumptions,
    add_unmetered_sites,
    log_notes,
    read_site_inputs,
)
from commonwatt.readings.sources import Sources

Channel = TypeVar("Channel", RawChannel, WeatherChannel)

_TIME_RANGE_S = 2**40
_MAX_UNMERGED_CHANNELS = 16


class ReadingsHistory:
    """`series` is what `read_sites` gives for all deliveries, except that a value replaces an earlier delivery's."""

    def __init__(self) -> None:
        self._builder: SiteBuilder | None = None
        self._input_by_site: dict[str, SiteInput] = {}
        self._absences_by_site: dict[str, MeterAbsences] = {}
        self._result_by_site: dict[str, SiteBuildResult] = {}
        self._logged_notes: set[str] = set()

    @property
    def series(self) -> list[SiteSeries]:
        return [result.series for result in self._result_by_site.values()]

    @relax_garbage_collection()
    def add_delivery(self, sources: Sources, builder: SiteBuilder) -> None:
        """Rebuild the sites in `sources`, or all of them if `builder` is a new one. An error changes nothing."""
        delivered = read_site_inputs(sources, builder)
        is_current = builder is self._builder
        readings_by_site = {
            name: builder.extend_readings(self._result_by_site[name], site)
            for name, site in delivered.items()
            if is_current and name in self._result_by_site
        }
        input_by_site = self._input_by_site | {
            name: _merge_inputs(self._input_by_site.get(name), site, is_appended=bool(readings_by_site.get(name)))
            for name, site in delivered.items()
        }
        all_inputs = dict(input_by_site)
        notes, absences_by_site = add_unmetered_sites(all_inputs, builder), find_meter_absences(all_inputs.values())
        result_by_site = {}
        for name, site in sorted(all_inputs.items()):
            result, absences = self._result_by_site.get(name), absences_by_site.get(name)
            if result is None or name in delivered or not is_current or absences != self._absences_by_site.get(name):
                readings = readings_by_site.get(name)
                extended = result and readings and builder.extend_result(result, site, readings)
                result = extended or builder.build(site, absences, readings)
                notes += accept_assumptions(result.assumptions, name in builder.known)
            result_by_site[name] = result
        self._builder, self._input_by_site = builder, input_by_site
        self._absences_by_site, self._result_by_site = dict(absences_by_site), result_by_site
        log_notes([note for note in notes if note not in self._logged_notes])
        self._logged_notes.update(notes)


def _merge_inputs(earlier: SiteInput | None, later: SiteInput, is_appended: bool) -> SiteInput:
    """Return a new input. It keeps only the assumptions of `later`, since the others have been reported.

    Readings that are only appended replace no value, so their channels are merged only now and then.
    """
    if earlier is None:
        return later
    channels = earlier.channels + later.channels
    if not is_appended or len(channels) > _MAX_UNMERGED_CHANNELS:
        channels = _merge_channels(earlier.channels, later.channels, attrgetter("register_key"), _merge_register)
    return replace_fields(
        earlier,
        channels=channels,
        weather=_merge_channels(earlier.weather, later.weather, _get_weather_key, _merge_weather),
        kind=earlier.kind or later.kind,
        timezone=earlier.timezone or later.timezone,
        assumptions=later.assumptions,
    )


def _merge_channels(
    earlier: Sequence[Channel],
    later: Sequence[Channel],
    get_key: Callable[[Channel], Hashable],
    merge: Callable[[list[Channel], int], Channel],
) -> list[Channel]:
    """Return one channel for each key. `merge` gets those with that key, and how many of them are `earlier`."""
    if not earlier and not later:
        return []
    channels_by_key: dict[Hashable, list[Channel]] = defaultdict(list)
    for channel in earlier:
        channels_by_key[get_key(channel)].append(channel)
    earlier_counts = {key: len(channels) for key, channels in channels_by_key.items()}
    for channel in later:
        channels_by_key[get_key(channel)].append(channel)
    return [
        merge(channels, earlier_counts.get(key, 0)) if len(channels) > 1 else channels[0]
        for key, channels in channels_by_key.items()
    ]


def _get_weather_key(channel: WeatherChannel) -> Hashable:
    return channel.name, channel.span_s, channel.forecast, channel.available_s is None, channel.is_archive


def _merge_register(channels: list[RawChannel], earlier_count: int) -> RawChannel:
    times_s = np.concatenate([channel.timestamps_s for channel in channels])
    values = np.concatenate([channel.values for channel in channels])
    rows = _select_rows(times_s, values, sum(len(channel.values) for channel in channels[:earlier_count]))
    return replace_fields(channels[-1], timestamps_s=times_s[rows], values=values[rows], rows=None, revisions=None)


def _merge_weather(channels: list[WeatherChannel], earlier_count: int) -> WeatherChannel:
    times_s = keys = np.concatenate([channel.start_s for channel in channels])
    values, available_s = np.concatenate([channel.values for channel in channels]), None
    if channels[0].available_s is not None:
        available_s = np.concatenate([channel.available_s for channel in channels])
        keys = np.unique(available_s, return_inverse=True)[1] * _TIME_RANGE_S + times_s
    rows = _select_rows(keys, values, sum(len(channel.values) for channel in channels[:earlier_count]))
    available_s = None if available_s is None else available_s[rows]
    return replace_fields(channels[-1], start_s=times_s[rows], values=values[rows], available_s=available_s)


def _select_rows(keys: Ints, values: Floats, earlier_count: int) -> Ints | slice:
    """Return the rows in the order of `keys`, less those of the first `earlier_count` that a later value replaces."""
    if (keys[1:] > keys[:-1]).all():
        return slice(None)
    is_kept, overlap = np.ones(len(keys), bool), np.flatnonzero(keys >= keys[earlier_count:].min(initial=keys.max()))
    overlap_keys, is_later, has_value = keys[overlap], overlap >= earlier_count, ~np.isnan(values[overlap])
    is_replaced = np.isin(overlap_keys, overlap_keys[is_later & has_value])
    is_kept[overlap] = np.where(is_later, has_value | ~np.isin(overlap_keys, overlap_keys[~is_later]), ~is_replaced)
    return np.flatnonzero(is_kept)[np.argsort(keys[is_kept], kind="stable")]
