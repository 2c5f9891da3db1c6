"""Dispatches each file or dataframe to the reader for its format, and merges the results by site."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np
import polars as pl

from commonwatt.core.series import Conventions, SiteSeries
from commonwatt.readings import reconciliation, table_reader, workbooks
from commonwatt.readings.conventions import GuessOverrides
from commonwatt.readings.database.reader import read_database
from commonwatt.readings.formats import green_button, nem12, revisions
from commonwatt.readings.io import dataframes, discovery, file_grouping, table_loading
from commonwatt.readings.io.table import Column, Table, normalize_header
from commonwatt.readings.raw_channels import Assumption, SiteInput, SiteOverrideLookup, SiteOverrides
from commonwatt.readings.schema_inference import header_patterns
from commonwatt.readings.site_builder import SiteBuilder
from commonwatt.settings.frames import select_paths
from commonwatt.settings.inputs import InputSettings

if TYPE_CHECKING:
    import pandas as pd

Source: TypeAlias = Union[str, os.PathLike[str], pl.DataFrame, pl.LazyFrame, "pd.DataFrame", "pd.Series"]
Sources: TypeAlias = Source | Sequence[Source] | Sequence[SiteSeries]


def iter_sources(sources: Sources, settings: InputSettings) -> Iterator[discovery.InputFile | Source]:
    """Yield each file, then each dataframe, of `sources`, excluding the files of the other inputs."""
    source_list = list(sources) if isinstance(sources, list | tuple) else [sources]
    patterns = [source for source in source_list if isinstance(source, str | os.PathLike)]
    excluded_paths = select_paths(settings.sites, settings.events, settings.weather)
    # A file of readings may hold covariates too, if it is named or matched in the same way for both.
    covariate_patterns = set(select_paths(settings.future_covariates, settings.past_covariates))
    if covariate_patterns := covariate_patterns - set(map(Path, patterns)):
        named_paths = {Path(pattern).resolve() for pattern in patterns}
        excluded_paths += discovery.find_existing_paths(covariate_patterns, named_paths)
    yield from discovery.iter_files(patterns, excluded_paths, encoding=settings.encoding, skip_own_outputs=True)
    yield from (source for source in source_list if not isinstance(source, str | os.PathLike))


def read_source(source: discovery.InputFile | Source, builder: SiteBuilder, guesses: GuessOverrides) -> list[SiteInput]:
    """Return the raw channels of each site in one file or dataframe from `iter_sources`."""
    if not isinstance(source, discovery.InputFile):
        table = dataframes.convert_dataframe(source)
        return table_reader.read_site_inputs(table, builder.settings, builder.get_overrides, guesses)
    if source.is_database:
        return read_database(source, builder)

    def get_overrides(site_name: str) -> SiteOverrides:
        # A site named after a dated file takes the overrides of the known site with the same undated name.
        if site_name == source.stem and site_name not in builder.expected:
            site_name = builder.expected.get(source.name.undated_stem, site_name)
        return builder.get_overrides(site_name)

    site_inputs = _read_file(source, builder.settings, get_overrides, guesses)
    for site in site_inputs:
        if site.named and not site.name.isascii() and table_loading.is_text_file(source) and source.is_encoding_guessed:
            message = f"{source.source} is read as {source.encoding}, which gives the site name {site.name!r}"
            site.assumptions.append(Assumption(f"{message}; override with --encoding.", is_overridable=True))
        site.undated = source.name.undated_stem if not site.named and site.name == source.stem else None
    return site_inputs


def _read_file(
    file: discovery.InputFile, settings: InputSettings, get_overrides: SiteOverrideLookup, guesses: GuessOverrides
) -> list[SiteInput]:
    if table_loading.is_text_file(file):
        if nem12.is_nem12_file(file):
            return nem12.read_nem12(file, get_overrides)
        if green_button.is_green_button_file(file):
            return green_button.read_green_button(file, get_overrides, settings.site_name)
    tables = [
        _add_partition_columns(table, file)
        for table in table_loading.load_timestamped_tables(file, settings.header_row, settings.sheet)
    ]

    def read_table(table: Table) -> list[SiteInput]:
        return table_reader.read_site_inputs(table, settings, get_overrides, guesses)

    return workbooks.read_workbook(tables, read_table) if len(tables) > 1 else read_table(tables[0])


def _add_partition_columns(table: Table, file: discovery.InputFile) -> Table:
    """Restore the site column that a partitioned dataset stores only in directory names such as `site=a`."""
    partition_columns = [
        Column.from_codes(key, pl.Series([value]), np.zeros(len(table.row_numbers), np.uint8))
        for key, value in file.name.partitions
        if any(pattern.search(normalize_header(key)) for pattern in header_patterns.SITE)
        and not table.find_column(normalize_header(key))
    ]
    return replace(table, columns=[*partition_columns, *table.columns]) if partition_columns else table


def read_sources(
    sources: Sources,
    builder: SiteBuilder,
    read: Callable[[discovery.InputFile | Source, SiteBuilder, GuessOverrides], list[SiteInput]] = read_source,
) -> dict[str, SiteInput]:
    """Apply `read` to each of `sources` with reconciled conventions, and merge the results by site name."""

    def get_site_name(site: SiteInput) -> str:
        if not site.undated or builder.expected.get(site.name) == site.name:
            return site.name
        return builder.expected.get(site.undated, site.undated)

    def get_stored_conventions(site_name: str) -> Conventions | None:
        return builder.trained_sites[site_name].conventions if site_name in builder.trained_sites else None

    site_inputs = reconciliation.read_reconciled(
        lambda: iter_sources(sources, builder.settings),
        lambda source, guesses: read(source, builder, guesses),
        get_site_name,
        get_stored_conventions,
    )
    file_grouping.group_dated_files(site_inputs, builder.expected)
    sites_by_name: dict[str, SiteInput] = {}
    for site in site_inputs:
        if sites_by_name.setdefault(site.name, site) is not site:
            sites_by_name[site.name].merge(site)
    for site in sites_by_name.values():
        site.channels = revisions.mask_superseded_values(site.channels)
    return sites_by_name
