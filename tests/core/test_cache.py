import os
import time

import numpy as np
import pytest

from commonwatt.core import cache
from commonwatt.core.cache import ArrayCache, compute_digest

VALUES = np.arange(1000, dtype=np.float32)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "commonwatt" / "test"


def list_entries(directory):
    return [path for path in directory.iterdir() if path.name != "pruned"]


def test_digest_depends_on_values_types_shapes_and_boundaries():
    cases = [(VALUES,), (VALUES + 1,), (VALUES.view(np.int32),), (VALUES.reshape(2, -1),), ("ab", "c"), ("a", "bc")]
    assert len({compute_digest(*parts) for parts in cases}) == len(cases)
    assert compute_digest(VALUES[::2]) == compute_digest(VALUES[::2].copy())


def test_entry_is_private_and_encrypted(directory):
    ArrayCache("test", 1).store(b"key", {"values": VALUES.reshape(10, -1).T})
    np.testing.assert_array_equal(ArrayCache("test", 1).load(b"key")["values"], VALUES.reshape(10, -1).T)
    assert ArrayCache("test", 1).load(b"other") is None
    (path,) = list_entries(directory)
    assert (directory.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    assert b"values" not in path.read_bytes()


@pytest.mark.parametrize("length", [0, 5, 100])
def test_truncated_entry_is_recomputed(directory, length):
    ArrayCache("test", 1).store(b"key", {"values": VALUES})
    os.truncate(list_entries(directory)[0], length)
    assert ArrayCache("test", 1).get_or_compute(b"key", lambda: {"values": VALUES + 1})["values"][0] == 1


def test_pruning_removes_expired_and_least_recently_used_entries(directory, monkeypatch):
    array_cache = ArrayCache("test", 2)
    for key in (b"used", b"expired"):
        array_cache.store(key, {"values": VALUES})
    for path in directory.iterdir():
        os.utime(path, (time.time() - 3 * 86400,) * 2)
    array_cache.load(b"used")
    array_cache.store(b"new", {"values": VALUES})
    assert [array_cache.load(key) is not None for key in (b"used", b"expired", b"new")] == [True, False, True]

    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 5000)
    for path in directory.iterdir():
        os.utime(path, (time.time() - 7200,) * 2)
    array_cache.store(b"newest", {"values": VALUES})
    assert len(list_entries(directory)) == 1
    assert array_cache.load(b"newest") is not None


def test_unwritable_directory_warns_once(directory, caplog):
    directory.parent.write_text("not a directory")
    for _ in range(2):
        assert ArrayCache("test", 1).get_or_compute(b"key", lambda: {"values": VALUES})["values"] is VALUES
    assert caplog.text.count("XDG_CACHE_HOME") == 1
