"""Summarizes how each source is interpreted, with the assumptions made and the data faults detected."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S, to_local_time_s
from commonwatt.core.series import Fault
from commonwatt.core.time_zones import format_iso_utc
from commonwatt.errors import ReadingsError
from commonwatt.readings.conventions import GuessOverrides
from commonwatt.readings.io import discovery, table_loading
from commonwatt.readings.meter_moves import find_meter_absences
from commonwatt.readings.raw_channels import Assumption, SiteInput
from commonwatt.readings.site_builder import SiteBuilder, SiteBuildResult
from commonwatt.readings.site_reader import find_similar_site_names
from commonwatt.readings.sources import Source, Sources, read_source, read_sources
from commonwatt.readings.table_reader import NoReadingsError
from commonwatt.readings.weather import alignment, stations
from commonwatt.settings.inputs import InputSettings

_PLOT_POINT_COUNT = 48


@dataclass
class InspectionResult:
    """JSON-serializable summaries of the inspected sources."""

    sites: list[dict[str, Any]] = field(default_factory=list)
    weather: list[dict[str, Any]] = field(default_factory=list)
    """One summary per station in the files that contain only weather."""
    errors: list[str] = field(default_factory=list)
    """Error messages for the files and sites that could not be read."""


def inspect_sources(sources: Sources, settings: InputSettings) -> InspectionResult:
    """Summarize `sources`. Unlike `read_sites`, this continues after an ambiguity or an unreadable file."""
    builder = SiteBuilder(settings, {})
    result = InspectionResult()

    def try_read_source(
        source: discovery.InputFile | Source, builder: SiteBuilder, guesses: GuessOverrides
    ) -> list[SiteInput]:
        try:
            try:
                return read_source(source, builder, guesses)
            except NoReadingsError:
                summaries = _summarize_weather_file(source, settings) if isinstance(source, discovery.InputFile) else []
                if not summaries:
                    raise
                result.weather += summaries
        except ReadingsError as error:
            result.errors.append(str(error))
        return []

    site_inputs = read_sources(sources, builder, try_read_source)
    for name, note in find_similar_site_names(site_inputs).items():
        site_inputs[name].assumptions.append(Assumption(note))
    absences_by_site = find_meter_absences(site_inputs.values())
    for name in sorted(site_inputs):
        try:
            result.sites.append(_summarize_site(builder.build(site_inputs[name], absences_by_site.get(name))))
        except ReadingsError as error:
            result.errors.append(str(error))
    result.errors = list(dict.fromkeys(result.errors))
    return result


def _summarize_site(result: SiteBuildResult) -> dict[str, Any]:
    """Summarize a site. The statistics describe the readings before cleaning; the plots show the cleaned series."""
    series, readings, grid = result.series, result.read, result.read.grid
    meters_kw = np.where(readings.faults == Fault.ERROR_CODE, np.nan, readings.power_kw)  # [meter, interval]
    observed_indices = np.flatnonzero(np.isfinite(meters_kw).any(0))
    has_readings = len(observed_indices) > 0
    total_kw = np.nan_to_num(meters_kw).sum(0, np.float64)[observed_indices]
    spacings = np.diff(observed_indices)
    gap_lengths = spacings[spacings > 1] - 1
    start_s = grid.start_s + observed_indices * grid.step_s
    cleaned_kw = series.power_kw[observed_indices]
    time_of_day_s = to_local_time_s(start_s, series.info.timezone) % DAY_S
    period_bin_count = min(_PLOT_POINT_COUNT, grid.length)
    day_bin_count = min(_PLOT_POINT_COUNT, DAY_S // grid.step_s)
    return {
        "site": series.info.name,
        "kind": series.info.kind,
        "timezone": series.info.timezone if series.timezone_known else None,
        "read_as": result.read_as,
        "step_minutes": grid.step_s // 60,
        "intervals": len(observed_indices),
        "first_start_utc": format_iso_utc(start_s[0]) if has_readings else None,
        "last_end_utc": format_iso_utc(start_s[-1] + grid.step_s) if has_readings else None,
        "energy_kwh": round(float(total_kw.sum()) * grid.step_s / 3600, 6),
        "min_kw": _round_to_significant_digits(total_kw.min()) if has_readings else None,
        "max_kw": _round_to_significant_digits(total_kw.max()) if has_readings else None,
        "meters": len(readings.meter_ids or ()),
        "gaps": len(gap_lengths),
        "missing_intervals": int(gap_lengths.sum()),
        "longest_gap_minutes": int(gap_lengths.max(initial=0)) * grid.step_s // 60,
        "duplicates": readings.duplicate_stats.duplicate_count,
        "conflicts": readings.duplicate_stats.conflict_count,
        "masked": series.masked,
        "weather": sorted([*series.weather, *(f"forecast_{name}" for name in series.forecast_weather)]),
        "covariates": sorted(series.covariates),
        "assumptions": [assumption.text for assumption in result.assumptions],
        "blocks_training": [assumption.text for assumption in result.assumptions if assumption.unsafe],
        "period_kw": _compute_binned_means(observed_indices, grid.length, period_bin_count, cleaned_kw),
        "day_kw": _compute_binned_means(time_of_day_s, DAY_S, day_bin_count, cleaned_kw),
    }


def _round_to_significant_digits(value: float) -> float:
    return float(f"{value:.6g}")


def _compute_binned_means(coordinates: Ints, extent: int, bin_count: int, power_kw: Floats) -> list[float | None]:
    """Return the mean of `power_kw` in `bin_count` equal bins of `coordinates` in [0, extent); None if empty."""
    is_finite = np.isfinite(power_kw)
    bins = coordinates[is_finite] * bin_count // max(extent, 1)
    sums_kw = np.bincount(bins, power_kw[is_finite], bin_count)
    counts = np.bincount(bins, minlength=bin_count)
    return [
        _round_to_significant_digits(sum_kw / count) if count else None
        for sum_kw, count in zip(sums_kw, counts, strict=True)
    ]


def _summarize_weather_file(file: discovery.InputFile, settings: InputSettings) -> list[dict[str, Any]]:
    summaries = []
    for table in table_loading.load_same_header_tables(file):
        for station in stations.read_stations(table, settings):
            channels, assumptions = station.build_channels(settings.timezone)
            variables = {
                ("forecast_" if channel.forecast else "") + channel.name: {
                    "values": len(channel.values),
                    "first_start_utc": format_iso_utc(channel.start_s.min()),
                    "last_end_utc": format_iso_utc(channel.start_s.max() + (channel.span_s or 0)),
                    "mean": _round_to_significant_digits(channel.values.mean()),
                }
                for channel in map(alignment.drop_out_of_range, channels)
                if len(channel.values)
            }
            summaries.append(
                {
                    "file": file.source,
                    "site": station.name if station.named else None,
                    "layout": station.layout.name,
                    "place": station.place,
                    "variables": variables,
                    "assumptions": [assumption.text for assumption in assumptions],
                }
            )
    return summaries
