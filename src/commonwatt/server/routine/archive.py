"""The archive of scheduled forecasts. Each is one immutable row of the service's database."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from commonwatt.errors import SettingsError
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server.routine.forecast_encoding import decode_forecast

Schedule = Literal["day-ahead", "regular"]
Timing = Literal["on_time", "caught_up", "late"]
"""`caught_up` and `late` were computed after their time, and only `late` may have used data that arrived since."""

MAX_FORECASTS_PER_READ = 20_000
_DELETIONS_PER_TRANSACTION = 5000
_EMPTY_SCHEMA: dict[str, type[pl.DataType]] = {"timestamp": pl.Int64, "forecast_kw": pl.Float32, "status": pl.String}


class ArchivedForecast(NamedTuple):
    """A row of the table `forecasts`."""

    site: str
    schedule: Schedule
    origin_s: int
    issued_s: int
    timing: Timing
    content: bytes


class ForecastArchive:
    def __init__(self, store: ReadingsStore) -> None:
        self._store = store

    def add(self, forecasts: Sequence[ArchivedForecast]) -> None:
        """Store `forecasts` in one transaction, except those whose site, schedule and origin are already archived."""
        if forecasts:
            with self._store.open_transaction() as connection:
                connection.executemany("INSERT OR IGNORE INTO forecasts VALUES (?, ?, ?, ?, ?, ?)", forecasts)

    def has_forecast(self, site: str, schedule: Schedule, start_s: int, end_s: int) -> bool:
        """Return whether an origin is in the half-open period [`start_s`, `end_s`)."""
        query = "SELECT 1 FROM forecasts WHERE site = ? AND schedule = ? AND origin_s >= ? AND origin_s < ? LIMIT 1"
        return bool(self._store.fetch_rows(query, site, schedule, start_s, end_s))

    def read(self, site: str | None, schedule: Schedule, start_s: int, end_s: int) -> pl.DataFrame:
        """Return the forecasts of `site`, or of all sites, whose origins are in [`start_s`, `end_s`); times in UTC."""
        condition = "schedule = ? AND origin_s >= ? AND origin_s < ?" + " AND site = ?" * (site is not None)
        parameters = [schedule, start_s, end_s, *([] if site is None else [site])]
        overflow_query = f"SELECT 1 FROM forecasts WHERE {condition} LIMIT 1 OFFSET {MAX_FORECASTS_PER_READ}"
        if self._store.fetch_rows(overflow_query, *parameters):
            raise SettingsError(
                f"The period has over {MAX_FORECASTS_PER_READ:,} forecasts; narrow start and end, or ask for one site."
            )
        rows = self._store.fetch_rows(f"SELECT * FROM forecasts WHERE {condition}", *parameters)
        return _build_table(sorted(map(ArchivedForecast._make, rows)))

    def decode_scorable(
        self, site: str, schedule: Schedule, start_s: int, end_s: int, max_count: int
    ) -> list[dict[str, np.ndarray]]:
        """Return the columns of a reproducible sample of the site's forecasts in the period that are not late."""
        query = """
            SELECT content FROM forecasts
            WHERE site = ? AND schedule = ? AND origin_s >= ? AND origin_s < ? AND timing != 'late' ORDER BY origin_s
        """
        rows = self._store.fetch_rows(query, site, schedule, start_s, end_s)
        indices = np.random.default_rng(0).permutation(len(rows))[:max_count]
        return [decode_forecast(rows[index][0]) for index in indices]

    def expire(self, schedule: Schedule, time_s: int) -> None:
        """Delete the forecasts whose origin precedes `time_s`, in short transactions so that requests can proceed."""
        selection = (
            f"SELECT rowid FROM forecasts WHERE schedule = ? AND origin_s < ? LIMIT {_DELETIONS_PER_TRANSACTION}"
        )
        while self._store.fetch_rows(selection, schedule, time_s):
            with self._store.open_transaction() as connection:
                connection.execute(f"DELETE FROM forecasts WHERE rowid IN ({selection})", [schedule, time_s])


def _build_table(forecasts: Sequence[ArchivedForecast]) -> pl.DataFrame:
    """Return the forecast format, followed by `issued_at` and `timing`."""
    decoded = [decode_forecast(forecast.content) for forecast in forecasts]
    row_counts = [len(columns["timestamp"]) for columns in decoded]
    example_by_name = {name: values for columns in decoded for name, values in columns.items()}

    def concatenate_column(name: str) -> pl.Series:
        is_text = example_by_name[name].dtype == object
        filler = np.array([None], object) if is_text else np.array([np.nan], np.float32)
        values = np.concatenate(
            [
                columns[name] if name in columns else filler.repeat(row_count)
                for columns, row_count in zip(decoded, row_counts, strict=True)
            ]
        )
        return pl.Series(name, values.tolist(), pl.String) if is_text else pl.Series(name, values, nan_to_null=True)

    values = (
        pl.DataFrame(list(map(concatenate_column, example_by_name))) if decoded else pl.DataFrame({}, _EMPTY_SCHEMA)
    )
    keys = pl.DataFrame(
        [(forecast.site, forecast.origin_s, forecast.issued_s, forecast.timing) for forecast in forecasts],
        {"site": pl.String, "origin": pl.Int64, "issued_at": pl.Int64, "timing": pl.String},
        orient="row",
    )[np.arange(len(forecasts)).repeat(np.array(row_counts, int))]
    value_names = [name for name in values.columns if name != "status"]
    table = keys.hstack(values).select("site", "origin", *value_names, "status", "issued_at", "timing")
    return table.with_columns((pl.col("origin", "timestamp", "issued_at") * 10**6).cast(pl.Datetime("us", "UTC")))
