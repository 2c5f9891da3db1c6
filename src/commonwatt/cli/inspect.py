"""The `inspect` command."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated, Any

import typer

from commonwatt.cli.options import JsonOption, with_options
from commonwatt.core.text import sanitize_terminal_text
from commonwatt.errors import ReadingsError
from commonwatt.settings.inputs import InputSettings

_SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 48
_MAX_LISTED_FILES = 3
_COLOR_BY_LABEL = {"stops train": "red", "assumed": "yellow"}
_LabeledLines = Iterator[tuple[str, str]]


@with_options(InputSettings)
def inspect(
    files: Annotated[list[str], typer.Argument(help="Files, directories or globs of readings or of weather.")],
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Show how each file is read, what was assumed, and what is wrong with the data."""
    from commonwatt.readings import inspection

    result = inspection.inspect_sources(files, InputSettings.from_values(**options))
    if as_json and (result.sites or result.weather):
        typer.echo(json.dumps(asdict(result), indent=1))
    elif not as_json:
        for site in result.sites:
            _print_section(f"{site['site']} ({site['kind']})", _iter_site_lines(site))
        for weather in result.weather:
            title = f"{weather['site'] or weather['file']} (weather, for --weather)"
            _print_section(title, _iter_weather_lines(weather))
    if result.errors:
        raise ReadingsError("\n".join(result.errors))


def _print_section(title: str, lines: _LabeledLines) -> None:
    typer.secho(sanitize_terminal_text(title), bold=True)
    for label, text in lines:
        typer.secho(f"  {label:<14}{sanitize_terminal_text(text)}", fg=_COLOR_BY_LABEL.get(label))
    typer.echo()


def _iter_site_lines(site: dict[str, Any]) -> _LabeledLines:
    yield from (("read from", text) for text in site["read_as"][:_MAX_LISTED_FILES])
    if len(site["read_as"]) > _MAX_LISTED_FILES:
        yield "", f"and {len(site['read_as']) - _MAX_LISTED_FILES:,} more files"
    if site["intervals"]:
        yield "span", f"{site['first_start_utc']} to {site['last_end_utc']}, time zone {site['timezone'] or 'unknown'}"
        meters = f", the sum of {site['meters']:,} meters" if site["meters"] > 1 else ""
        yield "intervals", f"{site['intervals']:,} of {site['step_minutes']} minutes{meters}"
        yield "energy", f"{site['energy_kwh']:,.3f} kWh, at {site['min_kw']:,.6g} to {site['max_kw']:,.6g} kW"
        gaps = f"{site['gaps']:,}, of {site['missing_intervals']:,} intervals in all"
        yield "gaps", f"{gaps}; the longest lasts {site['longest_gap_minutes'] / 60:,.4g} h" if site["gaps"] else "none"
        duplicates = f"{site['duplicates']:,} rows counted once; {site['conflicts']:,} timestamps whose rows conflict"
        yield "duplicates", duplicates if site["duplicates"] or site["conflicts"] else "none"
        yield "masked", "; ".join(f"{reason}: {count:,}" for reason, count in site["masked"].items()) or "nothing"
        yield "over time", _format_sparkline(site["period_kw"])
        if len(site["day_kw"]) > 1:
            yield "0 h to 24 h", _format_sparkline(site["day_kw"])
    else:
        yield "intervals", "none has a value"
    if site["weather"]:
        yield "weather", ", ".join(site["weather"])
    if site["covariates"]:
        yield "covariates", ", ".join(site["covariates"])
    yield from (("stops train" if text in site["blocks_training"] else "assumed", text) for text in site["assumptions"])


def _format_sparkline(values_kw: list[float | None]) -> str:
    observed_kw = [value_kw for value_kw in values_kw if value_kw is not None] or [0]
    low_kw, high_kw = min(*observed_kw, 0), max(observed_kw)
    range_kw, max_level = high_kw - low_kw or 1, len(_SPARKLINE_CHARACTERS) - 1
    bars = (
        " " if value_kw is None else _SPARKLINE_CHARACTERS[round(max_level * (value_kw - low_kw) / range_kw)]
        for value_kw in values_kw
    )
    sparkline = "".join(bar * max(_SPARKLINE_WIDTH // len(values_kw), 1) for bar in bars)
    return f"{sparkline}  {low_kw:,.4g} to {high_kw:,.4g} kW"


def _iter_weather_lines(weather: dict[str, Any]) -> _LabeledLines:
    location = " at {:g}, {:g}".format(*weather["place"]) if weather["place"] else ""
    yield "read from", f"{weather['file']} ({weather['layout']}){location}"
    for name, statistics in weather["variables"].items():
        span = f"{statistics['first_start_utc']} to {statistics['last_end_utc']}"
        yield "variable", f"{name}: {statistics['values']:,} values with a mean of {statistics['mean']:.4g}, {span}"
    yield from (("assumed", text) for text in weather["assumptions"])
