"""SQLite storage of the service's readings and weather. A write is durable once it returns.

Each row holds one week of one stream, so that years of a site's history load in milliseconds.

One rule decides which value wins: a request overrides a file, and otherwise the later write overrides the earlier.
"""

import json
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import repack_fields
from numpy.typing import ArrayLike

from commonwatt.core.clock import Clock
from commonwatt.core.local_time import DAY_S
from commonwatt.errors import CommonwattError
from commonwatt.readings.database.schema import Layer, find_upgrade_script

RECORD_DTYPE = np.dtype([("start_s", "<i8"), ("available_s", "<i8"), ("value", "<f8")])
"""`available_s` is when a weather forecast was issued, and zero for every other value."""
SITE_INTERVAL_SPAN = -1
MAX_METERS = 10_000

_WEEK_S = 7 * DAY_S
_WEEK_KEY_CONDITION = "site = ? AND variable = ? AND meter = ? AND span_s = ? AND week = ?"
_NO_RECORDS = np.empty(0, RECORD_DTYPE)


class StoreError(CommonwattError):
    """The database cannot be read or written."""


class MeterConflictError(CommonwattError):
    """A site's meters would not add up to its total."""


class StreamKey(NamedTuple):
    """One column of the readings format, for one site or one of its meters."""

    site: str
    variable: str
    meter: str = ""
    span_s: int = SITE_INTERVAL_SPAN
    """The averaging period of a weather value: 0 for an instant, `SITE_INTERVAL_SPAN` for the site's interval."""


StreamRecords = Mapping[StreamKey, np.ndarray]


class ReadingsStore:
    """A thread-safe store of streams."""

    def __init__(self, path: Path, clock: Clock = time.time, *, is_read_only: bool = False) -> None:
        """Open or create the database. A read-only store is a snapshot, and leaves the file as it is."""
        self.path = path
        self.clock = clock
        self.is_read_only = is_read_only
        self._lock = threading.Lock()
        if not is_read_only:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
        with self._lock_database():
            uri = f"{path.resolve().as_uri()}?mode={'ro' if is_read_only else 'rw'}"
            self._connection = sqlite3.connect(uri, check_same_thread=False, isolation_level=None, uri=True)
            upgrade_script = find_upgrade_script(self._connection)
            if upgrade_script is None:
                self._connection.close()
                remedy = "export its readings as CSV" if is_read_only else "give another --database"
                raise StoreError(f"{path} is not a database of this version of commonwatt; {remedy}.")
            if upgrade_script and is_read_only:  # The empty name opens a temporary file.
                with closing(self._connection) as source:
                    self._connection = sqlite3.connect("", check_same_thread=False, isolation_level=None)
                    source.backup(self._connection)
            self._connection.executescript(upgrade_script)
            self._connection.executescript(
                "BEGIN"
                if is_read_only
                else "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON"
            )

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def get_revision(self, site: str) -> int:
        """Return a counter that increases with each write to `site`, and is 0 before the first."""
        with self._lock_database():
            return self._connection.execute(
                "SELECT coalesce(max(revision), 0) FROM sites WHERE site = ?", [site]
            ).fetchone()[0]

    def get_revisions(self, after_revision: int = 0, sites: Sequence[str] | None = None) -> dict[str, int]:
        """Return `get_revision` for every site that was written to since `get_total_revision` was `after_revision`.

        If `sites` is given, all other sites are omitted.
        """
        query = "SELECT site, revision FROM sites WHERE revision > ?"
        if sites is None:
            return dict(self.fetch_rows(query, after_revision))
        query += " AND site IN (SELECT value FROM json_each(?))"
        return dict(self.fetch_rows(query, after_revision, json.dumps(list(sites))))

    def list_variables(self, site: str) -> list[str]:
        """Return the variables of which `site` has values."""
        query = "SELECT DISTINCT variable FROM weeks WHERE site = ? AND layer != ?"
        return [variable for (variable,) in self.fetch_rows(query, site, Layer.TOMBSTONE)]

    def get_total_revision(self) -> int:
        """Return a counter that increases with each write to any site."""
        return self.fetch_rows("SELECT coalesce(max(revision), 0) FROM sites")[0][0]

    def get_write_time_s(self, site: str | None = None) -> float:
        """Return the time on `clock` of the last write to `site`, or to any site; 0 if there is none."""
        if site is None:
            rows = self.fetch_rows("SELECT written_s FROM sites ORDER BY revision DESC LIMIT 1")
        else:
            rows = self.fetch_rows("SELECT written_s FROM sites WHERE site = ?", site)
        return rows[0][0] if rows else 0

    def read(self, site: str) -> StreamRecords:
        """Return every stream of `site`, with its records sorted by time. They may be read-only."""
        return self._read_streams("site = ?", [site])

    def read_meters_elsewhere(self, site: str, meters: Iterable[str], start_s: int) -> StreamRecords:
        """Return the power of `meters` at all sites but `site`, from the week of `start_s` on."""
        condition = "site != ? AND variable = 'power_kw' AND week >= ? AND meter IN (SELECT value FROM json_each(?))"
        return self._read_streams(condition, [site, start_s // _WEEK_S, json.dumps(list(meters))])

    def _read_streams(self, condition: str, parameters: list[str | int]) -> StreamRecords:
        blobs_by_stream = defaultdict(list)
        with self._lock_database():
            query = f"""
                SELECT site, variable, meter, span_s, records FROM weeks WHERE {condition} AND layer != ?
                ORDER BY 1, 2, 3, 4, week, layer
            """
            for *key, blob in self._connection.execute(query, [*parameters, Layer.TOMBSTONE]):
                blobs_by_stream[StreamKey(*key)].append(blob)
        return {
            stream: _merge_records([np.frombuffer(b"".join(blobs), RECORD_DTYPE)])
            for stream, blobs in blobs_by_stream.items()
        }

    def add(self, streams: StreamRecords) -> None:
        """Store the posted `streams` atomically. They override every earlier value and deletion."""
        with self.open_transaction():
            for key, records in _split_by_week(streams):
                self._merge_into_week(key, Layer.POSTED, self._read_week(key)[Layer.POSTED], records)
            self._finish_write(streams)

    def add_from_files(self, *parts: StreamRecords) -> int:
        """Store `parts` in order and in one transaction, replacing only values from files.

        Return the number of records that have no effect, because a request deleted them or posted another value.
        """
        with self.open_transaction():
            overridden_count = sum(
                self._add_week_from_file(key, records) for streams in parts for key, records in _split_by_week(streams)
            )
            self._finish_write(stream for streams in parts for stream in streams)
        return overridden_count

    def _add_week_from_file(self, key: tuple, records: np.ndarray) -> int:
        records_by_layer, overridden_count = self._read_week(key), 0
        if len(tombstones := records_by_layer[Layer.TOMBSTONE]):
            is_deleted = _match_times(records, tombstones)
            records, overridden_count = records[~is_deleted], is_deleted.sum()
        self._merge_into_week(key, Layer.FILE, records_by_layer[Layer.FILE], records)
        if len(migrated := records_by_layer[Layer.MIGRATED]):
            migrated = migrated[~np.isin(migrated, records)]
            self._write_week(key, Layer.MIGRATED, migrated)
        if len(migrated) or len(records_by_layer[Layer.POSTED]):
            posted = _merge_records([migrated, records_by_layer[Layer.POSTED]])
            overridden_count += (_match_times(posted, records) & ~np.isin(posted, records)).sum()
        return int(overridden_count)

    def remove(self, site: str, start_s: int, end_s: int) -> int:
        """Delete the values of `site` in the half-open period [`start_s`, `end_s`), and return their number."""
        removed_count = 0
        with self.open_transaction():
            query = """
                SELECT DISTINCT site, variable, meter, span_s, week FROM weeks WHERE site = ? AND week BETWEEN ? AND ?
            """
            for key in self._connection.execute(query, [site, start_s // _WEEK_S, end_s // _WEEK_S]).fetchall():
                records_by_layer, removed_parts = self._read_week(key), []
                for layer in (Layer.FILE, Layer.MIGRATED, Layer.POSTED):
                    records = records_by_layer[layer]
                    is_in_period = (records["start_s"] >= start_s) & (records["start_s"] < end_s)
                    self._write_week(key, layer, records[~is_in_period])
                    removed_parts.append(records[is_in_period])
                tombstones = _merge_records(removed_parts).copy()
                tombstones["value"] = 0
                self._merge_into_week(key, Layer.TOMBSTONE, records_by_layer[Layer.TOMBSTONE], tombstones)
                removed_count += len(tombstones)
            self._increment_revision(site)
        with self._lock_database():
            # Otherwise the deleted values would remain in the write-ahead log.
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return removed_count

    def remove_site(self, site: str) -> int:
        """Delete the values, the definition and the archived forecasts of `site`, and return the number of values."""
        with self.open_transaction():
            for table in ("forecasts", "site_definitions"):
                self._connection.execute(f"DELETE FROM {table} WHERE site = ?", [site])
        return self.remove(site, 0, 2**40)

    def find_sites_with_values_before(self, time_s: int) -> list[str]:
        """Return the sites that have values in a week that ends by `time_s`."""
        query = "SELECT DISTINCT site FROM weeks WHERE week < ? AND layer != ?"
        return [site for (site,) in self.fetch_rows(query, time_s // _WEEK_S, Layer.TOMBSTONE)]

    def expire(self, site: str, time_s: int) -> None:
        """Delete the values of `site` in the weeks that end by `time_s`. Unlike `remove`, this leaves no tombstones."""
        with self.open_transaction():
            query = "DELETE FROM weeks WHERE site = ? AND week < ? AND layer != ?"
            if self._connection.execute(query, [site, time_s // _WEEK_S, Layer.TOMBSTONE]).rowcount:
                self._increment_revision(site)

    def _read_week(self, key: tuple) -> list[np.ndarray]:
        """Return the records of each layer, indexed by `Layer`."""
        records_by_layer = [_NO_RECORDS] * len(Layer)
        for layer, blob in self._connection.execute(
            f"SELECT layer, records FROM weeks WHERE {_WEEK_KEY_CONDITION}", key
        ):
            records_by_layer[layer] = np.frombuffer(blob, RECORD_DTYPE)
        return records_by_layer

    def _write_week(self, key: tuple, layer: Layer, records: np.ndarray) -> None:
        if len(records):
            query = "REPLACE INTO weeks VALUES (?, ?, ?, ?, ?, ?, ?)"
            self._connection.execute(query, (*key, layer, records.tobytes()))
        else:
            self._connection.execute(f"DELETE FROM weeks WHERE {_WEEK_KEY_CONDITION} AND layer = ?", (*key, layer))

    def _merge_into_week(self, key: tuple, layer: Layer, stored: np.ndarray, records: np.ndarray) -> None:
        """`stored` and `records` are each sorted and without duplicates."""
        if records.tobytes() != stored.tobytes():
            self._write_week(key, layer, _merge_records([stored, records]) if len(stored) else records)

    def _finish_write(self, streams: Iterable[StreamKey]) -> None:
        for site in {stream.site for stream in streams}:
            self._check_meters(site)
            self._increment_revision(site)

    def _increment_revision(self, site: str) -> None:
        query = "REPLACE INTO sites VALUES (?, (SELECT coalesce(max(revision), 0) + 1 FROM sites), ?)"
        self._connection.execute(query, [site, self.clock()])

    def _check_meters(self, site: str) -> None:
        query = """
            SELECT count(DISTINCT meter), min(meter) FROM weeks WHERE site = ? AND variable = 'power_kw' AND layer != ?
        """
        meter_count, first_meter = self._connection.execute(query, [site, Layer.TOMBSTONE]).fetchone()
        if meter_count > 1 and not first_meter:  # The empty meter id of a site total sorts first.
            raise MeterConflictError(
                f"Site {site!r} would have readings with and without a meter, which would count twice; "
                "name the meter in all of its readings or in none."
            )
        if meter_count > MAX_METERS:
            raise MeterConflictError(f"Site {site!r} would have over {MAX_METERS:,} meters; post its total instead.")

    @contextmanager
    def _lock_database(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise StoreError(
                f"Cannot use the database {self.path} ({error}); check the file and the free disk space."
            ) from None

    def fetch_rows(self, query: str, *parameters: object) -> list[tuple]:
        with self._lock_database():
            return self._connection.execute(query, parameters).fetchall()

    @contextmanager
    def open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Commit the block's writes and sync them to disk, or roll them back if it raises."""
        with self._lock_database(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection


def make_records(start_s: ArrayLike, values: ArrayLike, available_s: ArrayLike = 0) -> np.ndarray:
    """Return an array of `RECORD_DTYPE` with the finite `values`."""
    records = np.empty(np.shape(values), RECORD_DTYPE)
    records["start_s"], records["available_s"], records["value"] = start_s, available_s, values
    return records[np.isfinite(records["value"])]


def _split_by_week(streams: StreamRecords) -> Iterator[tuple[tuple, np.ndarray]]:
    """Yield the key and the records of each week of each stream."""
    for stream, records in streams.items():
        records = _merge_records([records])
        weeks = records["start_s"] // _WEEK_S
        bounds = [0, *(np.flatnonzero(weeks[1:] != weeks[:-1]) + 1).tolist(), len(records)]
        for start, stop in pairwise(bounds if len(records) else ()):
            yield (*stream, int(weeks[start])), records[start:stop]


def _match_times(records: np.ndarray, other_records: np.ndarray) -> np.ndarray:
    """Return the mask of the `records` whose time and issue time occur in `other_records`."""
    times, other_times = (repack_fields(part[["start_s", "available_s"]]) for part in (records, other_records))
    return np.isin(times, other_times)


def _merge_records(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenate `parts` and sort by time. Of records with the same time and issue time, keep the last."""
    # `np.concatenate` spends longer on comparing the structured dtypes than on copying.
    records = parts[0] if len(parts) == 1 else np.frombuffer(b"".join(part.tobytes() for part in parts), RECORD_DTYPE)
    if (records["start_s"][1:] > records["start_s"][:-1]).all():
        return records
    records = records[np.lexsort((records["available_s"], records["start_s"]))]
    differs_from_next = (np.diff(records["start_s"]) != 0) | (np.diff(records["available_s"]) != 0)
    return records[np.append(differs_from_next, True)[: len(records)]]
