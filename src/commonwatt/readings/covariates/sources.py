"""Selects each site's covariates from the tables that the settings name, and from the channels posted to a service."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import MAX_COVARIATE_LEAD_DAYS, Covariate, SiteInfo
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError
from commonwatt.readings import limits
from commonwatt.readings.covariates.alignment import align_covariate
from commonwatt.readings.covariates.tables import CovariateTable, parse_covariate_table
from commonwatt.readings.io import table_loading
from commonwatt.readings.raw_channels import Assumption, CovariateChannel
from commonwatt.readings.resampling.grid import TimeGrid
from commonwatt.readings.schema_inference.row_groups import RowSelection
from commonwatt.readings.site_names import normalize_site_name
from commonwatt.settings.inputs import InputSettings

_RowsBySite = dict[str | None, list[tuple[CovariateTable, str | None, RowSelection]]]
_Key = tuple[bool, str]
"""Whether a covariate is a future one, and its name."""


class CovariateSource:
    """If the tables are `required`, as in training, a failure to read them raises. Otherwise it becomes a note.

    A file that is named after one of `site_names` belongs to that site.
    """

    def __init__(self, settings: InputSettings, site_names: Collection[str], *, required: bool) -> None:
        self._settings, self._is_required = settings, required
        self._site_names = set(site_names)
        self._normalized_names = set(map(normalize_site_name, site_names))
        self._load_errors: list[Assumption] = []

    @cached_property
    def _rows_by_site(self) -> _RowsBySite:
        """Each table, its spelling of the site and its rows, by normalized site name; under None for all sites."""
        rows_by_site: _RowsBySite = defaultdict(list)
        for is_future, source in ((True, self._settings.future_covariates), (False, self._settings.past_covariates)):
            try:
                tables = table_loading.iter_timestamped_tables(source, self._settings.encoding) if source else ()
                for table in [parse_covariate_table(table, is_future, self._settings) for table in tables]:
                    stem = normalize_site_name(table.timeline.table.stem)
                    for name, rows in table.rows_by_site.items():
                        if name is not None:
                            rows_by_site[normalize_site_name(name)].append((table, name, rows))
                            continue
                        rows_by_site[stem].append((table, name, rows))
                        if stem not in self._normalized_names:
                            rows_by_site[None].append((table, name, rows))
            except ReadingsError as error:
                if self._is_required:
                    raise
                kind = "future" if is_future else "past"
                self._load_errors.append(Assumption(f"Continuing without the {kind} covariates: {error}"))
        return dict(rows_by_site)

    def load_covariates(
        self, info: SiteInfo, readings_grid: TimeGrid, is_timezone_known: bool, posted: Sequence[CovariateChannel]
    ) -> tuple[dict[str, Covariate], list[Assumption]]:
        """Return the covariates of the site `info`, on `readings_grid` extended by `MAX_COVARIATE_LEAD_DAYS`."""
        if not readings_grid.length or not (
            posted or self._settings.future_covariates or self._settings.past_covariates
        ):
            return {}, []
        file_channels, assumptions = self._select_channels(info.name, info.timezone if is_timezone_known else None)
        posted_channels = _group_channels(posted)
        keys = sorted(file_channels.keys() | posted_channels.keys())
        if len(keys) > limits.MAX_COVARIATES:
            raise ReadingsError(
                f"Site {info.name!r} has {len(keys):,} covariates, and the limit is {limits.MAX_COVARIATES}; "
                "remove some."
            )
        if not keys and not self._load_errors:
            message = f"The covariates have no rows for site {info.name!r}, so it has none."
            assumptions.append(Assumption(message, is_overridable=True))
        lead_steps = (MAX_COVARIATE_LEAD_DAYS + 1) * DAY_S // readings_grid.step_s
        grid = replace(readings_grid, length=readings_grid.length + lead_steps)
        covariates, uncovered_names = {}, []
        for is_future, name in keys:
            sources = [
                group[is_future, name] for group in (file_channels, posted_channels) if (is_future, name) in group
            ]
            covariate = align_covariate(grid, info.timezone, sources)
            covariates[f"{name} (past)" if not is_future and (True, name) in keys else name] = covariate
            if np.isnan(covariate.values[:, : readings_grid.length]).all():
                uncovered_names.append(name)
        if uncovered_names:
            message = (
                f"Not used at site {info.name!r}: {format_name_list(uncovered_names, limits.MAX_COVARIATES)}; a "
                "covariate's effect is learned from the period of the readings, so provide its history too."
            )
            assumptions.append(Assumption(message))
        return covariates, assumptions + self._load_errors

    def _select_channels(
        self, site_name: str, timezone: str | None
    ) -> tuple[dict[_Key, list[CovariateChannel]], list[Assumption]]:
        """Return the site's own channels, and for all other covariates the channels that name no site."""
        own_rows = self._rows_by_site.get(normalize_site_name(site_name), [])
        spellings, assumptions = {name for _, name, _ in own_rows if name}, []
        if site_name in spellings:
            own_rows = [entry for entry in own_rows if entry[1] in (site_name, None)]
            if other_spellings := sorted(spellings - {site_name} - self._site_names):
                message = f"The covariates of {format_name_list(other_spellings)} are not used for site {site_name!r}"
                assumptions.append(Assumption(f"{message}; use one spelling if they are the same site."))
        selected: dict[_Key, list[CovariateChannel]] = {}
        for entries in (own_rows, self._rows_by_site.get(None, [])):
            channels = []
            for table, _, rows in entries:
                table_channels, table_assumptions = table.build_channels(rows, timezone)
                channels += table_channels
                assumptions += table_assumptions
            selected = _group_channels(channels) | selected
        return selected, assumptions


def _group_channels(channels: Sequence[CovariateChannel]) -> dict[_Key, list[CovariateChannel]]:
    """Group the `channels` that have any value."""
    groups = defaultdict(list)
    for channel in channels:
        if not np.isnan(channel.values).all():
            groups[channel.is_future, channel.name].append(channel)
    return dict(groups)
