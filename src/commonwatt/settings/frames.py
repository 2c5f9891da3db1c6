"""Settings that name a table, and that accept a polars or pandas frame in Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo


@dataclass(frozen=True, eq=False, repr=False)
class InputFrame:
    """A frame that was passed instead of a path. `readings.io.table_loading` reads it, and a run stores a copy."""

    setting_name: str
    frame: Any

    def __repr__(self) -> str:
        return f"The {self.setting_name} frame"


def _parse_table_pattern(value: Any, info: ValidationInfo) -> str | InputFrame:
    if isinstance(value, str | Path):
        return str(value)
    if isinstance(value, InputFrame):
        return value
    import polars as pl

    if isinstance(value, pl.DataFrame | pl.LazyFrame):
        return InputFrame(info.field_name or "", value.lazy().collect())
    import pandas as pd

    if isinstance(value, pd.DataFrame | pd.Series):
        return InputFrame(info.field_name or "", value.copy())
    raise ValueError("pass a path, or a polars or pandas frame")


def _parse_table_path(value: Any, info: ValidationInfo) -> Path | InputFrame:
    source = _parse_table_pattern(value, info)
    return Path(source) if isinstance(source, str) else source


def _serialize_table_source(source: str | Path | InputFrame, info: SerializationInfo) -> Any:
    """A frame has no JSON form."""
    if not info.mode_is_json():
        return source
    return None if isinstance(source, InputFrame) else str(source)


TablePath = Annotated[Path | InputFrame, PlainValidator(_parse_table_path), PlainSerializer(_serialize_table_source)]
"""One file, or a frame."""
TablePattern = Annotated[
    str | InputFrame, PlainValidator(_parse_table_pattern), PlainSerializer(_serialize_table_source)
]
"""A file, a directory or a glob; or a frame."""


def select_paths(*sources: str | Path | InputFrame | None) -> list[Path]:
    """Return the paths among the values `sources` of table settings."""
    return [Path(source) for source in sources if source and not isinstance(source, InputFrame)]
