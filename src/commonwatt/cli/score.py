"""The `score` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from commonwatt.cli.options import JsonOption, ReadingsArgument, with_options
from commonwatt.settings.inputs import InputSettings


@with_options(InputSettings)
def score(
    forecasts: Annotated[Path, typer.Argument(help="A .csv, .json or .parquet file in the forecast format.")],
    readings: ReadingsArgument,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Print the errors, skill and coverage of any forecasts, by site and lead, as CSV or JSON."""
    import polars as pl

    from commonwatt.core.table_output import format_csv
    from commonwatt.evaluation import scoring

    table = scoring.score(forecasts, readings, **options).with_columns(pl.col(pl.Float64).round_sig_figs(5))
    typer.echo(table.write_json() if as_json else format_csv(table).rstrip("\n"))
