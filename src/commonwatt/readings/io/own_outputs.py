"""Recognizes the files that commonwatt writes, so that they are not read as inputs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import get_args

import polars as pl

from commonwatt.settings.output import UnitName

_OUTPUT_TABLE_COLUMNS = (
    *(  # forecast, backtest and nowcast
        {name_column, "origin", "timestamp", f"forecast_{unit.lower()}"}
        for name_column in ("site", "group")
        for unit in get_args(UnitName)
    ),
    {"site", "origin", "timestamp", "scenario"},  # forecast --scenarios
    {"group", "origin", "timestamp", "scenario"},
    {"site", "rival", "rival_rmse_kw"},  # compare
    {"experiment", "setting", "seed", "metric"},  # study
)
_MANIFEST_PATTERN = re.compile(rb'"format": ?"commonwatt ')
_EMHASS_PATTERN = re.compile(rb'\{"(pv|load)_power_forecast": ')
_REPORT_MARKER = b'<meta name="generator" content="commonwatt">'
_RUN_MANIFEST_NAME = "run.json"
_RUN_ENTRY_NAMES = {
    _RUN_MANIFEST_NAME,
    "summary.json",
    "shared.safetensors",
    "start.safetensors",
    "sites",
    "input-frames",
}
_HEAD_BYTES = 4096


def drop_own_outputs(paths: Sequence[Path]) -> list[Path]:
    """Return `paths` without forecast and result tables, reports, manifests and the files of a run."""
    absolute_paths = [path.absolute() for path in paths]
    directories = {directory for path in absolute_paths for directory in path.parents}
    run_entries = {
        directory / name
        for directory in directories
        if _MANIFEST_PATTERN.search(_read_head(directory / _RUN_MANIFEST_NAME))
        for name in _RUN_ENTRY_NAMES
    }
    return [
        path
        for path, absolute_path in zip(paths, absolute_paths, strict=True)
        if run_entries.isdisjoint((absolute_path, *absolute_path.parents)) and not _is_output_file(path)
    ]


def _is_output_file(path: Path) -> bool:
    head = _read_head(path)
    if head.startswith(b"PAR1"):
        try:
            columns = set(pl.scan_parquet(path, glob=False).collect_schema())
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            return False  # The Parquet reader reports the error.
    else:
        columns = set(re.findall(r"\w+", head.partition(b"\n")[0].decode("ascii", "ignore")))
    is_output_table = any(columns >= output_columns for output_columns in _OUTPUT_TABLE_COLUMNS)
    return (
        is_output_table or _REPORT_MARKER in head or bool(_MANIFEST_PATTERN.search(head) or _EMHASS_PATTERN.match(head))
    )


def _read_head(path: Path) -> bytes:
    """Return the first `_HEAD_BYTES` of a readable regular file, or else no bytes. A pipe can be read only once."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as stream:
                return stream.read(_HEAD_BYTES)
    return b""
