"""A disk cache of arrays, addressed by a digest of everything that they depend on. It is safe to delete at any time.

An entry is encrypted with that digest, which is not stored. So it can be read only by someone who has the readings
that it was computed from, and a damaged entry is a miss.
"""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from xxhash import xxh3_128_digest

from commonwatt.core.local_time import DAY_S
from commonwatt.core.memory_cache import MemoryCache
from commonwatt.core.storage import get_cache_directory

log = logging.getLogger("commonwatt")

Arrays = Mapping[str, np.ndarray]

MAX_CACHE_BYTES = 16 * 2**30
"""The size to which each cache is pruned."""
_PRUNE_INTERVAL_S = 3600
_PRUNE_MARKER_NAME = "pruned"
_NONCE_BYTES = 12


def compute_digest(*parts: object) -> bytes:
    """Return a 32-byte digest of `parts`: arrays, bytes, and values that their `repr` identifies."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            # SHA-256 of a year's readings and weather would take as long as the forecast.
            digest.update(f"{part.dtype.str}{part.shape}".encode() + xxh3_128_digest(np.ascontiguousarray(part).data))
        else:
            digest.update(f"{part!r};".encode())
    return digest.digest()


class ArrayCache:
    """The cache `name` in the user's cache directory. An entry expires when it is unused for `retention_days`.

    It may be shared by threads and processes. Entries that another version of the code wrote are never read. Up to
    `max_memory_bytes` of loaded entries stay in memory, so callers must not modify the arrays.
    """

    def __init__(self, name: str, retention_days: float, max_memory_bytes: int = 0) -> None:
        self._name, self._retention_s = name, retention_days * DAY_S
        self._memory = MemoryCache[Arrays](max_memory_bytes)

    def get_or_compute(self, digest: bytes, compute: Callable[[], Arrays]) -> Arrays:
        if (arrays := self.load(digest)) is None:
            arrays = compute()
            self.store(digest, arrays)
        return arrays

    def load(self, digest: bytes) -> Arrays | None:
        if (arrays := self._memory.get(memory_key := self._get_memory_key(digest))) is None:
            arrays = self._read_entry(digest)
            if arrays is not None:
                self._memory.put(memory_key, arrays, sum(values.nbytes for values in arrays.values()))
        return arrays

    def is_writable(self) -> bool:
        """Return whether the directory exists, and takes new entries."""
        return os.access(_resolve_directory(self._name, os.environ.get("XDG_CACHE_HOME")), os.W_OK)

    def _get_memory_key(self, digest: bytes) -> Hashable:
        return digest, os.environ.get("XDG_CACHE_HOME")

    def _read_entry(self, digest: bytes) -> Arrays | None:
        path, cipher = self._locate_entry(digest)
        try:
            data = path.read_bytes()
            os.utime(path)
            return safetensors.numpy.load(cipher.decrypt(data[:_NONCE_BYTES], memoryview(data)[_NONCE_BYTES:], None))
        except (OSError, ValueError, InvalidTag):
            return None

    def store(self, digest: bytes, arrays: Arrays) -> None:
        """Write an entry. If the directory is not writable, warn once."""
        path, cipher = self._locate_entry(digest)
        self._memory.discard(self._get_memory_key(digest))
        nonce = os.urandom(_NONCE_BYTES)
        data = safetensors.numpy.save({name: np.asarray(values, order="C") for name, values in arrays.items()})
        try:
            if not path.parent.is_dir():
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.write(nonce + cipher.encrypt(nonce, data, None))
            self._prune_periodically(path.parent)
        except OSError as error:
            _warn_unwritable(path.parent, error.strerror)

    def _locate_entry(self, digest: bytes) -> tuple[Path, AESGCM]:
        key = hashlib.sha256(_compute_source_digest() + digest).digest()
        directory = _resolve_directory(self._name, os.environ.get("XDG_CACHE_HOME"))
        return directory / hashlib.sha256(key).hexdigest()[:32], AESGCM(key)

    def _prune_periodically(self, directory: Path) -> None:
        """Delete the expired entries, and the least recently used ones beyond `MAX_CACHE_BYTES`."""
        marker_path, now_s = directory / _PRUNE_MARKER_NAME, time.time()
        if marker_path.exists() and abs(now_s - marker_path.stat().st_mtime) < _PRUNE_INTERVAL_S:
            return
        marker_path.touch(0o600)
        total_bytes = 0
        with suppress(FileNotFoundError):  # Another process is pruning.
            entries = [(path.stat(), path) for path in directory.iterdir()]
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                total_bytes += status.st_size
                if total_bytes > MAX_CACHE_BYTES or now_s - status.st_mtime > self._retention_s:
                    path.unlink()


@cache
def _resolve_directory(name: str, cache_home: str | None) -> Path:
    """`cache_home` only keys the memoization: resolving a path takes longer than reading an entry."""
    return get_cache_directory() / name


@cache
def _compute_source_digest() -> bytes:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


@cache
def _warn_unwritable(directory: Path, reason: str | None) -> None:
    log.warning(
        f"Cannot write the cache {directory} ({reason}), so forecasts are slower; set XDG_CACHE_HOME to a writable "
        "directory."
    )
