import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from commonwatt.readings.database.store import ReadingsStore, StoreError, StreamKey, make_records

POWER_STREAM = StreamKey("a", "power_kw")
WEATHER_STREAM = StreamKey("a", "forecast_ghi_wm2", span_s=3600)


def test_random_operations_match_dictionary_model(tmp_path):
    rng, from_files, posted, deleted_keys = np.random.default_rng(0), {}, {}, set()
    with closing(ReadingsStore(tmp_path / "db")) as store:
        for _ in range(120):
            stream, action = (POWER_STREAM, WEATHER_STREAM)[rng.integers(2)], rng.integers(8)
            start_s, available_s = rng.integers(0, 60, 8) * 43200, rng.integers(0, 3, 8)
            records = make_records(start_s, rng.normal(size=8), available_s)
            added = {(stream, start, issued): value for start, issued, value in records.tolist()}
            if action == 0:
                low_s, high_s = sorted(start_s[:2].tolist())
                removed_keys = {key for key in from_files | posted if low_s <= key[1] < high_s}
                assert store.remove("a", low_s, high_s) == len(removed_keys)
                deleted_keys |= removed_keys
                posted = {key: value for key, value in posted.items() if key not in removed_keys}
            elif action < 4:
                store.add({stream: records})
                posted |= added
            else:
                assert store.add_from_files({stream: records}) == len(added.keys() & (deleted_keys | posted.keys()))
                from_files |= added
            from_files = {key: value for key, value in from_files.items() if key not in deleted_keys}
    expected = from_files | posted
    with closing(ReadingsStore(tmp_path / "db")) as store:
        actual = [
            ((stream, *row[:2]), row[2]) for stream, records in store.read("a").items() for row in records.tolist()
        ]
        assert actual == sorted(expected.items())
        assert (store.get_revision("a"), store.get_revision("b"), store.read("b")) == (120, 0, {})
    assert stat.S_IMODE((tmp_path / "db").stat().st_mode) == 0o600


def test_deleted_values_are_absent_from_the_database_files(tmp_path):
    records = make_records([0, 60], [1234.5678, 2.0])
    with closing(ReadingsStore(tmp_path / "db")) as store:
        store.add_from_files({POWER_STREAM: records})
        store.add({POWER_STREAM: records})
        assert store.remove("a", 0, 60) == 1
        assert store.add_from_files({POWER_STREAM: records}) == 1
        assert store.read("a")[POWER_STREAM]["value"].tolist() == [2]
        assert not any(records["value"][0].tobytes() in path.read_bytes() for path in tmp_path.iterdir())


def test_version_1_values_count_as_posted_until_a_file_matches_them(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "stored_formats/version_1/service.sqlite", tmp_path / "db")
    stream = StreamKey("rooftop", "power_kw")
    with closing(ReadingsStore(tmp_path / "db")) as store:
        stored = store.read("rooftop")[stream]
        first_file = make_records(stored["start_s"], stored["value"] + (np.arange(len(stored)) == 0))
        assert store.add_from_files({stream: first_file}) == 1
    with closing(ReadingsStore(tmp_path / "db")) as store:
        store.add_from_files({stream: make_records(stored["start_s"], stored["value"] + 5)})
        assert store.read("rooftop")[stream]["value"].tolist() == [stored["value"][0], *(stored["value"][1:] + 5)]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_read_only", [False, True])
def test_earlier_schema_versions_open_with_their_values(tmp_path, version, is_read_only):
    records, layer_column = make_records([0, 60], [1.5, 2.5]), "layer INTEGER," * (version == 2)
    with closing(sqlite3.connect(tmp_path / "db")) as connection:
        connection.executescript(f"""
            CREATE TABLE sites (site TEXT PRIMARY KEY, revision INTEGER NOT NULL);
            CREATE TABLE weeks (site TEXT, variable TEXT, meter TEXT, span_s INTEGER, week INTEGER, {layer_column}
                records BLOB);
            INSERT INTO sites VALUES ('a', 2), ('b', 7);
            INSERT INTO weeks VALUES ('a', 'power_kw', '', -1, 0, {"3," * (version == 2)} x'{records.tobytes().hex()}');
            PRAGMA application_id = {int.from_bytes(b"cwtt")};
            PRAGMA user_version = {version};
        """)
    original_bytes = (tmp_path / "db").read_bytes()

    with closing(ReadingsStore(tmp_path / "db", lambda: 99.0, is_read_only=is_read_only)) as store:
        assert store.read("a")[POWER_STREAM]["value"].tolist() == [1.5, 2.5]
        assert store.fetch_rows("SELECT count(*) FROM forecasts") == [(0,)]
        if not is_read_only:
            store.add({POWER_STREAM: make_records([120], [3.5])})
            assert (store.get_revisions(7), store.get_write_time_s("a"), store.get_write_time_s()) == ({"a": 8}, 99, 99)

    assert ((tmp_path / "db").read_bytes() == original_bytes) == is_read_only


def test_full_disk_preserves_stored_data(tmp_path):
    with closing(ReadingsStore(tmp_path / "db")) as store:
        store.add({POWER_STREAM: make_records([0], [1.0])})
        store._connection.execute("PRAGMA max_page_count = 20")
        with pytest.raises(StoreError, match="free disk space"):
            store.add({POWER_STREAM: make_records(np.arange(10**5) * 60, np.zeros(10**5))})
        store.add({POWER_STREAM: make_records([60], [2.0])})
        assert store.read("a")[POWER_STREAM]["value"].tolist() == [1, 2]


def test_rejects_foreign_files_unchanged(tmp_path):
    (tmp_path / "text").write_text("timestamp,power_kw\n" * 100)
    with closing(sqlite3.connect(tmp_path / "other")) as connection:
        connection.execute("CREATE TABLE notes (text)")
    for path in (tmp_path / "text", tmp_path / "other"):
        original_bytes = path.read_bytes()
        with pytest.raises(StoreError):
            ReadingsStore(path)
        assert path.read_bytes() == original_bytes
