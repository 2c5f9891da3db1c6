"""Reads sources into site series. Every command that reads data uses this module."""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from commonwatt.core.series import SiteInfo, SiteSeries
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError
from commonwatt.readings.meter_moves import find_meter_absences
from commonwatt.readings.meter_subsets import RawMeterSource
from commonwatt.readings.raw_channels import Assumption, SiteInput
from commonwatt.readings.site_builder import NO_SITES, SiteBuilder, TrainedSite
from commonwatt.readings.site_names import normalize_site_name
from commonwatt.readings.sources import Sources, read_sources
from commonwatt.settings.inputs import InputSettings

logger = logging.getLogger("commonwatt")

_MAX_LOGGED_NOTES = 8


def read_sites(
    sources: Sources,
    settings: InputSettings,
    known_sites: Mapping[str, SiteInfo] = NO_SITES,
    trained_sites: Mapping[str, TrainedSite] = NO_SITES,
    *,
    keep_meter_sources: bool = False,
) -> list[SiteSeries]:
    """Return one cleaned, regularly sampled series per site, sorted by name.

    `known_sites` holds the sites of a run, and `trained_sites` their steps and conventions. `keep_meter_sources` keeps
    the raw channels of sites with meters in memory, for household protection.

    Raises `ReadingsError` if the input is ambiguous, and logs all other assumptions. If `sources` is a sequence of
    `SiteSeries`, these are returned unchanged.
    """
    if isinstance(sources, list | tuple) and sources and isinstance(sources[0], SiteSeries):
        return list(sources)
    builder = SiteBuilder(settings, known_sites, trained_sites)
    site_inputs = read_site_inputs(sources, builder)
    notes = add_unmetered_sites(site_inputs, builder)
    absences_by_site = find_meter_absences(site_inputs.values())
    sites = []
    for name in sorted(site_inputs):
        site_input, absences = site_inputs.pop(name), absences_by_site.get(name)
        result = builder.build(site_input, absences)
        notes += accept_assumptions(result.assumptions, name in known_sites)
        series = result.series
        if keep_meter_sources and series.meters:
            series = replace(series, meter_source=RawMeterSource(builder, site_input, absences))
        sites.append(series)
    log_notes(notes)
    return sites


def add_unmetered_sites(site_inputs: dict[str, SiteInput], builder: SiteBuilder) -> list[str]:
    """Add the listed PV sites without readings to `site_inputs`, and return the notes on the set of sites."""
    missing_names = _find_listed_sites_without_readings(site_inputs, builder)
    # A few listed PV sites without readings are new plants. Many indicate that the readings cover a subset of sites.
    if len(missing_names) < len(site_inputs) or not site_inputs:
        site_inputs |= {name: SiteInput(name) for name in missing_names if builder.get_overrides(name).kind == "pv"}
        missing_names = [name for name in missing_names if name not in site_inputs]
    if not site_inputs:
        raise ReadingsError("There are no readings; give a file, a directory or a glob.")
    notes = []
    if missing_names and not builder.known:
        notes.append(f"The sites file lists {format_name_list(missing_names)}, with no readings.")
    return [*notes, *find_similar_site_names(site_inputs).values()]


def _find_listed_sites_without_readings(site_inputs: Mapping[str, SiteInput], builder: SiteBuilder) -> list[str]:
    """Return the sorted names in the sites file that match none of `site_inputs`, even after normalization."""
    listed_names = builder.listed_sites.keys()
    unlisted_normalized_names = set(map(normalize_site_name, site_inputs.keys() - listed_names))
    return sorted(
        name for name in listed_names - site_inputs.keys() if normalize_site_name(name) not in unlisted_normalized_names
    )


def accept_assumptions(assumptions: list[Assumption], is_trained_site: bool) -> list[str]:
    """Reject the unsafe `assumptions`. Return the others' text, less the overridable ones that training logged."""
    reject_unsafe_assumptions(assumptions)
    return [assumption.text for assumption in assumptions if not (is_trained_site and assumption.is_overridable)]


def log_notes(notes: list[str]) -> None:
    unique_notes = list(dict.fromkeys(notes))
    for note in unique_notes[:_MAX_LOGGED_NOTES]:
        logger.warning(note)
    if (omitted_count := len(unique_notes) - _MAX_LOGGED_NOTES) > 0:
        logger.warning(f"{omitted_count:,} more warnings are omitted; commonwatt inspect lists them all.")


def read_site_inputs(sources: Sources, builder: SiteBuilder) -> dict[str, SiteInput]:
    """Return the raw channels in `sources` by site name, before resampling."""
    site_inputs = read_sources(sources, builder)
    expected_names = builder.known.keys() or builder.listed_sites.keys()
    if (
        len(site_inputs) == len(expected_names) == 1
        and site_inputs.keys() != expected_names
        and not any(site.named for site in site_inputs.values())
    ):
        # A later export of the only expected site may have a different file name.
        return _read_as_single_site(sources, builder, *expected_names)
    return site_inputs


def _read_as_single_site(sources: Sources, builder: SiteBuilder, name: str) -> dict[str, SiteInput]:
    logger.warning(f"The readings name no site and are assigned to {name!r}; override with --site-name.")
    builder = copy.copy(builder)
    builder.settings = builder.settings.model_copy(update={"site_name": name})
    return read_site_inputs(sources, builder)


def find_similar_site_names(names: Iterable[str]) -> dict[str, str]:
    """Return a warning for each of `names` that equals another after normalization, keyed by name."""
    spellings_by_normalized_name = defaultdict(list)
    for name in sorted(names):
        spellings_by_normalized_name[normalize_site_name(name)].append(name)
    return {
        name: f"{format_name_list(spellings)} are read as different sites; use one spelling if they are the same site."
        for spellings in spellings_by_normalized_name.values()
        if len(spellings) > 1
        for name in spellings
    }


def reject_unsafe_assumptions(assumptions: list[Assumption]) -> None:
    """Raise `ReadingsError` with the messages of the unsafe `assumptions`, if there are any."""
    if messages := [assumption.text for assumption in assumptions if assumption.unsafe]:
        raise ReadingsError(" ".join(dict.fromkeys(messages)))
