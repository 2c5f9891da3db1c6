"""The `forecast`, `backtest` and `nowcast` commands."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from commonwatt.cli.options import JsonOption, RunDirectoryArgument, with_options
from commonwatt.core.progress import report_progress_to
from commonwatt.errors import SettingsError
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.settings.forecast import BacktestSettings, ForecastSettings, NowcastSettings
from commonwatt.settings.inputs import InputSettings
from commonwatt.settings.members import MemberSettings
from commonwatt.settings.output import FormatSettings

if TYPE_CHECKING:
    import polars as pl

_OUTPUT_HELP = "A .csv, .json or .parquet file."


@with_options(ForecastSettings, FormatSettings, ExchangeSettings, MemberSettings, InputSettings)
def forecast(
    run: RunDirectoryArgument,
    readings: Annotated[
        list[str] | None, typer.Argument(help="Files, directories or globs with the latest readings.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help=f"{_OUTPUT_HELP} By default, CSV on standard output.")] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Make one forecast per site."""
    from commonwatt import forecasting

    output_format = FormatSettings.from_values(**FormatSettings.pop_fields(options)).format
    if as_json and output_format == "csv":
        raise SettingsError("--json contradicts --format csv; use only one of them.")
    if output_format in (None, "csv", "json"):
        table_format = "json" if as_json else output_format
        _write_output(lambda: forecasting.forecast(run, readings or [], **options), out, table_format)
    else:
        _write_emhass_output(run, readings or [], output_format == "emhass-timestamps", options, out)


@with_options(BacktestSettings, ExchangeSettings, MemberSettings, InputSettings)
def backtest(
    run: RunDirectoryArgument,
    readings: Annotated[
        list[str], typer.Argument(help="Files, directories or globs that extend past the training data.")
    ],
    out: Annotated[Path, typer.Option(help=_OUTPUT_HELP)],
    **options: Any,
) -> None:
    """Forecast from every origin after each site's training data, using only the data available at that origin."""
    from commonwatt.forecasting.api import write_backtest

    with _show_terminal_progress():
        first_rows, row_count = write_backtest(run, readings, out, **options)
    typer.echo(_format_output_summary(first_rows, row_count, out))


@with_options(NowcastSettings, ExchangeSettings, MemberSettings, InputSettings)
def nowcast(
    run: RunDirectoryArgument,
    readings: Annotated[list[str], typer.Argument(help="Files, directories or globs with the latest readings.")],
    out: Annotated[Path | None, typer.Option(help=f"{_OUTPUT_HELP} By default, CSV on standard output.")] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Estimate what each late site has done between its latest reading and the origin."""
    from commonwatt import forecasting

    _write_output(lambda: forecasting.nowcast(run, readings, **options), out, "json" if as_json else None)


def _write_output(
    build_table: Callable[[], "pl.DataFrame"], output_path: Path | None, table_format: str | None = None
) -> None:
    """Validate `output_path` before any work, then write the table there, or to standard output if it is None."""
    from commonwatt.core import table_output

    if output_path and table_format:
        table_output.validate_output_path(output_path, [f".{table_format}"])
    elif output_path:
        table_output.validate_output_path(output_path)
    with _show_terminal_progress():
        table = build_table()
    if output_path:
        table_output.write_table(table, output_path)
        typer.echo(_format_output_summary(table, len(table), output_path))
    else:
        _print_text(
            table_output.format_json(table) + "\n" if table_format == "json" else table_output.format_csv(table)
        )


@contextmanager
def _show_terminal_progress() -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from commonwatt.cli.training_output import show_progress_bar

    with show_progress_bar() as on_progress, report_progress_to(on_progress):
        yield


def _write_emhass_output(
    run: Path, readings: list[str], has_timestamps: bool, options: dict[str, Any], output_path: Path | None
) -> None:
    from commonwatt.core.storage import write_file
    from commonwatt.core.table_output import validate_output_path
    from commonwatt.forecasting.emhass import forecast_emhass

    if output_path:
        validate_output_path(output_path, [".json"])
    parameters = forecast_emhass(run, readings, has_timestamps, **options)
    if output_path:
        write_file(output_path, json.dumps(parameters).encode() + b"\n")
        typer.echo(f"Wrote {' and '.join(parameters)} to {output_path}.")
    else:
        _print_text(json.dumps(parameters) + "\n")


def _print_text(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()  # A failed write must raise here, not during interpreter shutdown.


def _format_output_summary(table: "pl.DataFrame", row_count: int, output_path: Path) -> str:
    """Count the sites or groups, by which the first column of `table` is ordered."""
    key_name, key_count = table.columns[0], table.to_series().rle().len()
    return f"Wrote {row_count:,} rows for {key_count:,} {key_name}{'s' * (key_count > 1)} to {output_path}."
