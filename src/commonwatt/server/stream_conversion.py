"""Conversion between stored streams and raw channels, so that the service cleans readings as every command does."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import MeterAbsences, SiteSeries
from commonwatt.errors import ReadingsError
from commonwatt.readings import Sources
from commonwatt.readings.database.site_inputs import build_power_channel, read_stored_site
from commonwatt.readings.database.store import SITE_INTERVAL_SPAN, ReadingsStore, StreamKey, StreamRecords, make_records
from commonwatt.readings.meter_moves import find_meter_absences
from commonwatt.readings.meter_subsets import RawMeterSource
from commonwatt.readings.raw_channels import SiteInput
from commonwatt.readings.site_builder import SiteBuilder, SiteBuildResult
from commonwatt.readings.site_reader import (
    accept_assumptions,
    log_notes,
    read_site_inputs,
    reject_unsafe_assumptions,
)


def read_streams_from_files(sources: Sources, builder: SiteBuilder) -> Iterator[StreamRecords]:
    """Yield each site's power and weather streams from `sources`, before cleaning."""
    site_inputs = read_site_inputs(sources, builder)
    if unknown_sites := sorted(site_inputs.keys() - builder.known.keys() - builder.listed_sites.keys()):
        raise ReadingsError(
            f"The run has no site {unknown_sites[0]!r}; list it in --sites, omit its readings, or give --site-name."
        )
    notes = []
    for site_name, site_input in site_inputs.items():
        result = builder.build(site_input)
        notes += accept_assumptions(result.assumptions, is_trained_site=True)
        readings = result.read
        start_s = readings.grid.start_s + np.arange(readings.grid.length) * readings.grid.step_s
        meters_kw = np.where(readings.faults, np.nan, readings.power_kw)  # [meter, interval]
        yield {
            StreamKey(site_name, "power_kw", meter): make_records(start_s, power_kw)
            for meter, power_kw in zip(readings.meter_ids or [""], meters_kw, strict=True)
        }
        for channel in site_input.weather:
            variable = f"forecast_{channel.name}" if channel.forecast else channel.name
            span_s = SITE_INTERVAL_SPAN if channel.span_s is None else channel.span_s
            available_s = 0 if channel.available_s is None else channel.available_s
            stream = StreamKey(site_name, variable, span_s=span_s)
            yield {stream: make_records(channel.start_s, channel.values, available_s)}
    log_notes(notes)


def build_series_from_streams(
    site_name: str, store: ReadingsStore, builder: SiteBuilder, trained_step_s: int, keep_meter_source: bool = False
) -> SiteSeries:
    site_input = read_stored_site(store, site_name, trained_step_s)
    absences = _find_stored_absences(site_input, store, trained_step_s)
    series = _build_site(site_input, builder, absences).series
    if keep_meter_source and series.meters:
        return replace(series, meter_source=RawMeterSource(builder, site_input, absences))
    return series


def _find_stored_absences(site: SiteInput, store: ReadingsStore, step_s: int) -> MeterAbsences | None:
    """Look for other sites' readings of the meters that end early at `site`, or that pause for over a day."""
    end_s = max((int(channel.timestamps_s[-1]) for channel in site.channels), default=0)
    first_gap_s_by_meter = {}
    for channel in site.channels:
        times_s = channel.timestamps_s
        is_gap_start = np.append(np.diff(times_s) > DAY_S, times_s[-1] < end_s)
        if channel.meter and is_gap_start.any():
            first_gap_s_by_meter[channel.meter] = int(times_s[is_gap_start.argmax()])
    if not first_gap_s_by_meter:
        return None
    # Two days before the gap show whether another site only uses the same id.
    start_s = min(first_gap_s_by_meter.values()) - 2 * DAY_S
    other_sites = [
        SiteInput(stream.site, channels=[build_power_channel(stream, records, step_s)])
        for stream, records in store.read_meters_elsewhere(site.name, first_gap_s_by_meter, start_s).items()
    ]
    return find_meter_absences([site, *other_sites]).get(site.name)


def _build_site(
    site_input: SiteInput, builder: SiteBuilder, meter_absences: MeterAbsences | None = None
) -> SiteBuildResult:
    result = builder.build(site_input, meter_absences)
    reject_unsafe_assumptions(result.assumptions)
    return result


def build_stored_power_table(site_name: str, streams: StreamRecords, start_s: int, end_s: int) -> pl.DataFrame:
    """Return the stored power in the half-open period [`start_s`, `end_s`), uncleaned, in the readings format."""
    tables = [pl.DataFrame(schema={"timestamp": pl.Int64, "meter": pl.String, "power_kw": pl.Float64})]
    for stream, records in streams.items():
        if stream.variable == "power_kw":
            subset = records[(records["start_s"] >= start_s) & (records["start_s"] < end_s)]
            columns = {"timestamp": subset["start_s"], "meter": stream.meter or None, "power_kw": subset["value"]}
            tables.append(pl.DataFrame(columns, schema=tables[0].schema))
    timestamp = pl.from_epoch("timestamp", "s").dt.replace_time_zone("UTC")
    table = pl.concat(tables).select(timestamp, pl.lit(site_name).alias("site"), "meter", "power_kw")
    return table.sort("timestamp", "meter")
