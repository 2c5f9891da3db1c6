"""The generic reader: convert any table of readings into the raw channels of its sites."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError
from commonwatt.readings.conventions import ConventionResolver, Guess, GuessOverrides
from commonwatt.readings.io import date_rows
from commonwatt.readings.io.table import Column, Table, normalize_header
from commonwatt.readings.raw_channels import Assumption, IntervalLabel, RawChannel, SiteInput, SiteOverrideLookup
from commonwatt.readings.schema_inference import (
    blank_cells,
    candidate_columns,
    channel_selection,
    counter_matching,
    header_patterns,
    home_assistant,
    multipliers,
    number_parsing,
    quality_flags,
    row_groups,
    subtables,
    units,
    utc_conversion,
    value_conventions,
    vendor_layouts,
)
from commonwatt.readings.schema_inference.candidate_channels import CandidateChannel
from commonwatt.readings.schema_inference.channel_selection import ChannelSelection, SignedChannels
from commonwatt.readings.schema_inference.header_semantics import classify_header, strip_version_terms
from commonwatt.readings.schema_inference.row_groups import KeyColumns, MeterKey, RowSelection
from commonwatt.readings.schema_inference.timeline import Timeline, infer_timeline
from commonwatt.readings.weather.columns import AVAILABLE_AT_HEADERS, WeatherColumns, find_inline_weather_columns
from commonwatt.settings.inputs import InputSettings

_MAX_LISTED_CHANNELS = 4
_Registers = list[tuple[str, RowSelection]]
"""The label and the rows of each of a meter's registers."""


class NoReadingsError(ReadingsError):
    """A table has timestamps, but no column of power or energy."""


def read_site_inputs(
    table: Table, settings: InputSettings, get_overrides: SiteOverrideLookup, guesses: GuessOverrides
) -> list[SiteInput]:
    """Infer the schema of `table` and return its sites.

    A table with several different headers is read in parts, so a site may occur more than once in the result.
    `guesses` holds the conventions to apply where the table's own evidence is inconclusive.
    """
    layout = vendor_layouts.detect_layout(table)
    if layout.is_weather and not settings.value_column:
        raise NoReadingsError(f"{table.source} holds weather from {layout.name}, not readings; give it with --weather.")
    table = date_rows.convert_date_rows_to_column(table)
    table = table if settings.time_column else subtables.stack_column_blocks(table)
    resolver = ConventionResolver.for_table(table, guesses)
    timeline = infer_timeline(table, layout, settings, resolver)
    data_table = timeline.table
    has_row_count_changed = len(data_table.row_numbers) != len(table.row_numbers)
    if has_row_count_changed and (sections := subtables.split_by_header(table, data_table.row_numbers)):
        return [site for section in sections for site in read_site_inputs(section, settings, get_overrides, guesses)]

    weather = find_inline_weather_columns(timeline, settings)
    keys = row_groups.find_key_columns(data_table, layout, timeline.wall_s, settings.site_column)
    explicit_signs = candidate_columns.resolve_value_columns(data_table, settings.value_column)
    value_columns = list(explicit_signs) or candidate_columns.find_candidate_columns(
        data_table, layout, keys, weather.source_columns
    )
    decimal = settings.decimal or number_parsing.resolve_decimal(resolver, data_table, value_columns)
    column_values, value_assumptions = number_parsing.parse_numeric_columns(data_table, value_columns, decimal)
    column_values = quality_flags.mask_flagged_zeros(data_table, column_values)
    column_values, multiplier_assumptions = multipliers.apply_multiplier_column(timeline, column_values, settings)
    value_assumptions += multiplier_assumptions
    if not (timeline.label or layout.label or layout is vendor_layouts.NATIVE_LAYOUT):
        timeline = replace(timeline, label=counter_matching.infer_label_from_counters(timeline.wall_s, column_values))
    interval_label, label_assumptions = utc_conversion.infer_interval_label(timeline, layout, settings.label, resolver)
    registers_by_meter = _group_registers_by_meter(data_table, keys, column_values)
    for site_name, meter_name in sorted(row_groups.find_total_meters(list(registers_by_meter)), key=str):
        del registers_by_meter[site_name, meter_name]
        cause = f"{table.source}: the meter {meter_name!r} is assumed to be the sum of the others, and is excluded"
        value_assumptions.append(Assumption(f"{cause}; rename it to include it.", is_overridable=True))

    reader = _TableReader(
        timeline=timeline,
        layout=layout,
        keys=keys,
        settings=settings,
        get_overrides=get_overrides,
        resolver=resolver,
        interval_label=interval_label,
        explicit_signs=explicit_signs,
        values_by_column=dict(zip(value_columns, column_values, strict=True)),
        statistics_rows=home_assistant.find_statistics_rows(table, data_table.row_numbers),
    )
    for (site_name, meter_name), registers in registers_by_meter.items():
        reader.add_meter(site_name, meter_name, registers)
        if weather.variables and (reader.sites or weather.has_forecasts):
            reader.add_weather(site_name, weather, registers)
    if not reader.sites:
        raise _make_no_readings_error(table, data_table.columns)
    used_columns = {*keys.source_columns, *weather.source_columns, *reader.mentioned_columns}
    unused_names = [column.name for column in data_table.columns if _is_unused_column(column, used_columns, keys)]
    for site in reader.sites.values():
        site.unused_columns = dict.fromkeys(unused_names, layout is vendor_layouts.NATIVE_LAYOUT)
        site.inferences += resolver.inferences
        site.assumptions += [*timeline.assumptions, *value_assumptions, *weather.assumptions]
        if not all(channel.cumulative for channel in site.channels):
            site.assumptions += label_assumptions
    return list(reader.sites.values())


def _is_unused_column(column: Column, used_columns: set[Column], keys: KeyColumns) -> bool:
    """Empty columns, and those that describe the readings or their availability, do not count."""
    header = column.normalized_name
    return not (
        column in used_columns
        or not column.sample
        or header in AVAILABLE_AT_HEADERS
        or quality_flags.is_flag_column(column)
        or header_patterns.MULTIPLIER.search(header)
        or (keys.meter and header in candidate_columns.METER_METADATA_HEADERS)
    )


def _make_no_readings_error(table: Table, data_columns: list[Column]) -> NoReadingsError:
    empty_headers = [column.name for column in data_columns if not column.sample and classify_header(column.name).unit]
    if empty_headers:
        return NoReadingsError(
            f"{table.source} has no values under {format_name_list(empty_headers)}; export a period with readings."
        )
    return NoReadingsError(
        f"{table.source} has no column of power or energy among {table.header_summary}; "
        "add power_kw or energy_kwh, or give --value-column."
    )


def _group_registers_by_meter(
    table: Table, keys: KeyColumns, column_values: list[Floats]
) -> dict[MeterKey, _Registers]:
    """Group the rows by meter and register. Rows with an empty site cell are dropped, or raise if they have a value."""
    registers_by_meter = defaultdict(list)
    key_columns = [keys.site, keys.meter, *keys.registers]
    for (site_name, meter_name, *register_cells), rows in row_groups.group_rows(table, key_columns):
        if site_name is not None or not keys.site:
            registers_by_meter[site_name, meter_name].append((" ".join(filter(None, register_cells)), rows))
        elif any(np.isfinite(values[rows]).any() for values in column_values):
            location = table.format_row_location(row_groups.get_first_row_index(rows))
            raise ReadingsError(f"{location}: {keys.site.name!r} is empty; name the site, or remove the row.")
    return registers_by_meter


@dataclass
class _TableReader:
    """Accumulates the `sites` of one table with a known schema, one meter at a time."""

    timeline: Timeline
    layout: vendor_layouts.VendorLayout
    keys: KeyColumns
    settings: InputSettings
    get_overrides: SiteOverrideLookup
    resolver: ConventionResolver
    interval_label: IntervalLabel
    explicit_signs: dict[Column, int]
    """The columns that `--value-column` names, with their signs; empty without that option."""
    values_by_column: dict[Column, Floats]
    statistics_rows: home_assistant.StatisticsRows | None
    """The rows that may be hourly statistics, if the table is a Home Assistant history."""
    sites: dict[str, SiteInput] = field(default_factory=dict)
    mentioned_columns: set[Column] = field(default_factory=set)
    """The columns that are read, or that an assumption names as left out."""

    def add_meter(self, site_name: str | None, meter_name: str | None, registers: _Registers) -> None:
        """Select the readings among one meter's `registers`, and add them to their site or sites."""
        resolver = self.resolver.for_meter(site_name or self._default_site_name, meter_name)
        candidates = self._build_candidate_channels(site_name, registers, resolver)
        if not candidates or not (selection := self._select_channels(candidates, site_name, resolver)):
            return
        site_count = len(selection.channels_by_site)
        site_by_channel_name = {}
        for header_site_name, signed_channels in selection.channels_by_site.items():
            first_channel, _ = signed_channels[0]
            site = self._get_or_create_site(" ".join(filter(None, (site_name, header_site_name))), first_channel.rows)
            if header_site_name and not self.settings.site_column:
                cause = f"{self.timeline.table.source}: its columns are read as {site_count:,} sites"
                site.assumptions.append(Assumption(f"{cause}; --value-column sums columns into one site."))
            site.kind = "load" if selection.kind == "load" else site.kind or selection.kind or self.layout.kind
            for channel, sign in signed_channels:
                self._add_raw_channel(site, meter_name, channel, sign, signed_channels, resolver)
                site_by_channel_name[channel.name] = site
                self.mentioned_columns.add(channel.column)
            if not site.read_as and site.channels:
                site_candidates = candidates if site_count == 1 else []
                self._record_interpretation(site, signed_channels, site_candidates, selection.is_ambiguous)
            if meter_name:
                _, first_register_rows = registers[0]
                self._add_meter_metadata(site, meter_name, first_register_rows)
        for inference in resolver.inferences:
            site_by_channel_name.get(inference.column_name or "", site).inferences.append(inference)

    def add_weather(self, site_name: str | None, weather: WeatherColumns, registers: _Registers) -> None:
        """Add the `weather` in the rows of `registers` to the site `site_name`, or to all sites if that is None."""
        for _, rows in registers:
            sites = [self._get_or_create_site(site_name, rows)] if site_name or not self.sites else self.sites.values()
            for site in sites:
                timezone = self._resolve_timestamp_timezone(site)
                utc_times = utc_conversion.convert_rows_to_utc(self.timeline, rows, None, timezone)
                site.weather += weather.build_channels(rows, utc_times.timestamp_s, self.interval_label, timezone)
                site.assumptions += utc_times.assumptions

    @property
    def _default_site_name(self) -> str:
        return self.settings.site_name or self.timeline.table.stem

    def _get_or_create_site(self, site_name: str | None, rows: RowSelection) -> SiteInput:
        name = site_name or self._default_site_name
        if name not in self.sites:
            timezone = self.timeline.timezone or self.layout.timezone or self.timeline.infer_timezone(rows)
            self.sites[name] = SiteInput(name, bool(site_name or self.settings.site_name), timezone=timezone)
        return self.sites[name]

    def _resolve_timestamp_timezone(self, site: SiteInput) -> str | None:
        """Return the time zone of naive timestamps, which may differ from that of `site`."""
        return (
            self.layout.timestamp_timezone
            or self.timeline.timezone
            or self.get_overrides(site.name).timezone
            or self.layout.timezone
        )

    def _build_candidate_channels(
        self, site_name: str | None, registers: _Registers, resolver: ConventionResolver
    ) -> list[CandidateChannel]:
        """Return one channel per register and value column, omitting empty channels unless all are empty."""
        channels = [
            self._build_candidate_channel(column, register_label, rows, site_name)
            for register_label, rows in registers
            for column in self.values_by_column
        ]
        if len(channels) > 1:
            channels = [channel for channel in channels if np.isfinite(channel.values).any()] or channels
        energy_channels = [
            channel
            for channel in channels
            if channel.semantics.may_be_energy and (self.explicit_signs or not channel.semantics.is_other_quantity)
        ]
        if self.settings.counter is None and self.layout is not vendor_layouts.NATIVE_LAYOUT:
            counters = value_conventions.find_counters(resolver, energy_channels, self.timeline.wall_s)
        else:
            counters = set(energy_channels) if self.settings.counter else set()
        channels = [replace(channel, is_cumulative=True) if channel in counters else channel for channel in channels]
        return blank_cells.fill_omitted_zeros(self.timeline, channels)

    def _build_candidate_channel(
        self, column: Column, register_label: str, rows: RowSelection, site_name: str | None
    ) -> CandidateChannel:
        values = np.ascontiguousarray(self.values_by_column[column][rows])
        semantics = classify_header(column.name, register_label)
        if column.is_text and (cell_unit := number_parsing.detect_cell_unit(column)):
            semantics = replace(semantics, unit=cell_unit)
        if self.layout.site_name_describes_quantity and site_name:
            semantics = replace(classify_header(site_name), flow=None, has_domain_term=True)
        return CandidateChannel(column, register_label, rows, values, semantics, is_cumulative=False)

    def _select_channels(
        self, candidates: list[CandidateChannel], site_name: str | None, resolver: ConventionResolver
    ) -> ChannelSelection | None:
        """Apply `--site-column each`, `--value-column` or the native layout, or else infer the selection."""
        if (self.settings.site_column or "").lower() == row_groups.SITE_PER_COLUMN:
            return channel_selection.assign_site_per_channel(candidates)
        has_registers = any(channel.register_label for channel in candidates)
        if self.explicit_signs and not (has_registers and len(self.explicit_signs) == 1):
            return ChannelSelection({"": [(channel, self.explicit_signs[channel.column]) for channel in candidates]})
        if self.layout is vendor_layouts.NATIVE_LAYOUT and not has_registers:
            return ChannelSelection({"": [(channel, 1) for channel in candidates]})
        is_metering_point = self.keys.site and header_patterns.METERING_POINT.search(self.keys.site.normalized_name)
        context = channel_selection.SelectionContext(
            kind=self.get_overrides(site_name or self._default_site_name).kind or self.layout.kind,
            columns_may_be_sites=site_name is None and not self.layout.value_pattern,
            is_grid_meter=self.layout.is_grid_meter or bool(is_metering_point),
            sum_all_channels=bool(self.layout.value_pattern),
            resolver=resolver,
            wall_s=self.timeline.wall_s,
        )
        return channel_selection.select_channels(candidates, context)

    def _build_register_name(self, channel: CandidateChannel, signed_channels: SignedChannels) -> str:
        """Return a unique name if `channel` is one of several components of its flow, else "".

        Overlapping exports may spell a header differently, and must still merge into one register.
        """
        if self.layout is vendor_layouts.NATIVE_LAYOUT and not channel.register_label:
            return ""
        siblings = [
            sibling
            for sibling, _ in signed_channels
            if sibling.semantics.flow == channel.semantics.flow or self.explicit_signs
        ]
        if len(siblings) == 1 and not channel.semantics.is_component:
            return ""
        names = {sibling: strip_version_terms(normalize_header(sibling.name)) for sibling in siblings}
        duplicate_index = [sibling for sibling in siblings if names[sibling] == names[channel]].index(channel)
        return f"{names[channel]} {duplicate_index}"

    def _add_raw_channel(
        self,
        site: SiteInput,
        meter_name: str | None,
        channel: CandidateChannel,
        sign: int,
        signed_channels: SignedChannels,
        resolver: ConventionResolver,
    ) -> None:
        """Resolve the unit and the UTC timestamps of `channel`, one of `signed_channels`, and append it to `site`."""
        table, rows, values = self.timeline.table, channel.rows, channel.values
        if table.stacked:  # the empty rows belong to other column blocks
            has_value = np.isfinite(values)
            rows, values = np.arange(len(self.timeline.wall_s))[rows][has_value], values[has_value]
        selected_channels = [selected for selected, _ in signed_channels]
        unit, unit_assumptions = units.resolve_unit(table, channel, selected_channels, self.layout, self.settings)
        is_native = self.layout is vendor_layouts.NATIVE_LAYOUT
        if not (self.settings.unit or is_native):
            guess = Guess(unit, is_conclusive=not unit_assumptions, assumptions=unit_assumptions)
            guess = resolver.resolve_by_vote("unit", guess, len(values), channel.name)
            unit, unit_assumptions = guess.value, list(guess.assumptions)
        timezone = self._resolve_timestamp_timezone(site)
        utc_times = utc_conversion.convert_rows_to_utc(self.timeline, rows, values, timezone, self.resolver)
        site.assumptions += unit_assumptions + utc_times.assumptions
        is_energy = unit.endswith("h")
        if is_energy and not channel.is_cumulative and self.settings.counter is None:
            site.assumptions += value_conventions.check_interval_energy(
                resolver, channel, self.timeline.wall_s, is_native
            )
        if not self.explicit_signs and value_conventions.resolve_negation(resolver, channel, self.timeline.wall_s):
            values = -values
        if not len(utc_times.timestamp_s):
            return
        timestamp_s = utc_times.timestamp_s
        if self.statistics_rows and channel.is_cumulative and is_energy:
            timestamp_s = home_assistant.shift_counter_statistics(
                timestamp_s,
                self.statistics_rows.is_candidate[rows][utc_times.kept_rows],
                self.statistics_rows.has_milliseconds,
            )
        positive_flow = channel.semantics.flow if sign > 0 and not self.explicit_signs else None
        site.channels.append(
            RawChannel(
                table.source,
                timestamp_s,
                values[utc_times.kept_rows],
                unit,
                cumulative=channel.is_cumulative and is_energy,
                sign=sign,
                label=self.interval_label,
                step_s=self.timeline.slot_s,
                meter=meter_name,
                register=self._build_register_name(channel, signed_channels),
                generated=positive_flow == "pv",
                exported=positive_flow == "export",
                rows=table.row_numbers[rows][utc_times.kept_rows],
            )
        )

    def _record_interpretation(
        self, site: SiteInput, signed_channels: SignedChannels, candidates: list[CandidateChannel], is_ambiguous: bool
    ) -> None:
        """Describe the selection in `site.read_as`; add assumptions for inferred counters and unused `candidates`."""
        source, selected_channels = self.timeline.table.source, [channel for channel, _ in signed_channels]
        terms = (f"{'+' if sign > 0 else '-'} {channel.name!r}" for channel, sign in signed_channels)
        formula = " ".join(terms).removeprefix("+ ")
        unit_names = " and ".join(dict.fromkeys(raw_channel.unit for raw_channel in site.channels))
        is_counter = all(raw_channel.cumulative for raw_channel in site.channels)
        counter_suffix = ", a cumulative counter" if is_counter else ""
        label_suffix = "" if is_counter else f", the {self.interval_label} of each interval"
        site.read_as.append(
            f"{source} ({self.layout.name}): {formula} in {unit_names}{counter_suffix}; "
            f"time from {self.timeline.source_description}{label_suffix}"
        )
        first_channel = selected_channels[0]
        if is_counter and self.settings.counter is None and not first_channel.semantics.has_counter_term:
            cause = f"{source}: {first_channel.name!r} keeps increasing, and is read as a cumulative counter"
            site.assumptions.append(Assumption(f"{cause}; override with --no-counter.", is_overridable=True))
        selected_keys = {(channel.column, channel.register_label) for channel in selected_channels}
        unused_channels = [
            channel
            for channel in candidates
            if (channel.column, channel.register_label) not in selected_keys and not channel.semantics.is_other_quantity
        ]
        if unused_names := [channel.name for channel in unused_channels]:
            name_list = format_name_list(unused_names, _MAX_LISTED_CHANNELS)
            cause = f"{source}: the readings are {formula}, with {name_list} left out"
            remedy = "give --value-column to select them" if is_ambiguous else "--kind or --value-column selects others"
            site.assumptions.append(Assumption(f"{cause}; {remedy}.", unsafe=is_ambiguous))
            self.mentioned_columns.update(channel.column for channel in unused_channels[:_MAX_LISTED_CHANNELS])

    def _add_meter_metadata(self, site: SiteInput, meter_name: str, rows: RowSelection) -> None:
        """Copy the meter's `customer_type` and `pv_kw` cells to `site`, if the table has those columns."""
        table = self.timeline.table
        if (column := table.find_column("customer type")) and (customer_type := column.select_cells(rows).max()):
            site.customer_types[meter_name] = str(customer_type)
        if column := table.find_column("pv kw"):
            cells = column.select_cells(rows)
            cells = cells.str.replace(",", ".") if column.is_text else cells
            if isinstance(pv_kw := cells.cast(float, strict=False).max(), float):
                site.pv_kw[meter_name] = pv_kw
