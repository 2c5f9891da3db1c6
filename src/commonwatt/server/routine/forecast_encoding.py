"""The lossless binary form of one archived forecast.

It is a fixed prefix, followed by zlib data: a JSON list of column descriptions, then the numeric columns' values.
"""

import json
import struct
import zlib
from functools import lru_cache
from itertools import groupby

import numpy as np
import polars as pl

_FORMAT_VERSION = 1
_PREFIX = struct.Struct("<BqIII")
"""The format version, the first timestamp in Unix seconds, the step in seconds, the row count and the JSON's size."""


def to_unix_s(times: pl.Series) -> list[int]:
    """Convert with NumPy, which is several times faster than a polars expression on so few rows."""
    return times.to_numpy().astype("datetime64[s]").astype(np.int64).tolist()


def encode_forecast(table: pl.DataFrame) -> bytes:
    """Encode the consecutive rows of one site and origin, without those two columns."""
    descriptions: list[tuple[str, str, object]] = []
    arrays = []
    for column in table.get_columns():
        if column.name in ("site", "origin", "timestamp"):
            continue
        if column.dtype == pl.String:
            runs = [(text, len(list(run))) for text, run in groupby(column.to_list())]
            descriptions.append((column.name, "text", runs))
            continue
        values = column.to_numpy()
        values = values.astype(values.dtype.newbyteorder("<"), copy=False)
        is_constant = values.tobytes() == values[:1].tobytes() * len(values)
        descriptions.append((column.name, values.dtype.str, is_constant))
        arrays.append(values[: 1 if is_constant else None].tobytes())
    times_s = to_unix_s(table["timestamp"])
    step_s = times_s[1] - times_s[0] if len(table) > 1 else 0
    header = json.dumps(descriptions, separators=(",", ":")).encode()
    prefix = _PREFIX.pack(_FORMAT_VERSION, times_s[0], step_s, len(table), len(header))
    return prefix + zlib.compress(b"".join([header, *arrays]))


def decode_forecast(content: bytes) -> dict[str, np.ndarray]:
    """Return the columns by name. `timestamp` is in Unix seconds, and a null is NaN."""
    _, start_s, step_s, row_count, offset = _PREFIX.unpack_from(content)
    data = zlib.decompress(content[_PREFIX.size :])
    columns: dict[str, np.ndarray] = {"timestamp": start_s + step_s * np.arange(row_count)}
    for name, dtype, layout in _parse_header(data[:offset]):
        if dtype == "text":
            texts, run_lengths = zip(*layout, strict=True)
            columns[name] = np.array(texts, object).repeat(run_lengths)
        else:
            values = np.frombuffer(data, dtype, 1 if layout else row_count, offset)
            columns[name] = values.repeat(row_count) if layout else values
            offset += values.nbytes
    return columns


@lru_cache(256)
def _parse_header(header: bytes) -> list:
    return json.loads(header)
