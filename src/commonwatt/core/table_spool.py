"""Output of a table that is too large for memory. Its parts wait on disk, beside the output file."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from commonwatt.core.table_output import write_table_parts


class TableSpool:
    """Each part has one value in its first column, which identifies it. Any thread may call `add`."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._part_numbers = directory, itertools.count()
        self._path_by_key: dict[str, Path] = {}
        self._row_counts: list[int] = []

    def add(self, part: pl.DataFrame) -> pl.DataFrame:
        """Store `part`, and return its first row."""
        if len(part):
            path = self._path_by_key[part[0, 0]] = self._directory / str(next(self._part_numbers))
            path.write_bytes(part.write_ipc(None, compression="lz4").getbuffer())
            self._row_counts.append(len(part))
        return part[[0]] if len(part) else part.clear()

    def write(self, first_rows: pl.DataFrame, path: Path) -> int:
        """Write the parts in the order and with the schema of `first_rows`, and return the number of rows."""
        parts = []
        for key in first_rows.to_series():
            part = pl.scan_ipc(self._path_by_key[key], glob=False)
            names = part.collect_schema().names()
            columns = (pl.col(name) if name in names else pl.lit(None).alias(name) for name in first_rows.columns)
            parts.append(part.select(columns).cast(first_rows.schema))
        write_table_parts(parts or [first_rows.lazy()], path)
        return sum(self._row_counts)


@contextmanager
def open_table_spool(output_path: Path) -> Iterator[TableSpool]:
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output_path.name}.", dir=output_path.parent) as directory:
        yield TableSpool(Path(directory))
