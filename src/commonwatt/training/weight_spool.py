"""Keeps the weights of a large run in memory-mapped temporary files, whose pages the operating system can evict.

The run's own files are not mapped: that takes a file descriptor per site, and they may be overwritten while in use.
"""

import mmap
import tempfile
from contextlib import suppress
from typing import IO

import numpy as np

from commonwatt.core.arrays import Weights
from commonwatt.core.storage import get_cache_directory
from commonwatt.core.weight_layout import WeightLayout

MAX_HEAP_BYTES = 2**29
_FILE_BYTES = 2**28
_ALIGNMENT_BYTES = 64


class WeightSpool:
    """A file has no name, and is deleted when the last of its arrays is."""

    def __init__(self) -> None:
        self._total_bytes = 0
        self._file: IO[bytes] | None = None

    def close(self) -> None:
        """The arrays that `add` has returned remain valid."""
        if self._file:
            self._file.close()
            self._file = None

    def add(self, weights: Weights) -> Weights:
        """Return `weights` as views of one aligned vector, which JAX reads without a copy.

        It is read-only and file-backed after the first `MAX_HEAP_BYTES`, unless the cache directory is not writable.
        """
        layout = WeightLayout.from_weights(weights)
        vector = layout.flatten(weights)
        self._total_bytes += vector.nbytes
        if self._total_bytes > MAX_HEAP_BYTES:
            with suppress(OSError):
                return dict(sorted(layout.unflatten(self._write_vector(vector)).items()))
        aligned = np.frombuffer(mmap.mmap(-1, vector.nbytes), np.float32)
        aligned[:] = vector
        return dict(sorted(layout.unflatten(aligned).items()))

    def _write_vector(self, values: np.ndarray) -> np.ndarray:
        if self._file is None or self._file.tell() + values.nbytes > len(self._mapping):
            self._open_file(max(_FILE_BYTES, values.nbytes))
        assert self._file
        offset, data = self._file.tell(), values.tobytes()
        # Writing through the mapping would turn a full disk into SIGBUS.
        if self._file.write(data) != len(data):
            raise OSError("Incomplete write")
        self._file.seek(-len(data) % _ALIGNMENT_BYTES, 1)
        return np.ndarray(values.shape, values.dtype, self._mapping, offset)

    def _open_file(self, size_bytes: int) -> None:
        self.close()
        directory = get_cache_directory()  # The system's temporary directory may itself be in memory.
        directory.mkdir(0o700, parents=True, exist_ok=True)
        file = tempfile.TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
        file.truncate(size_bytes)
        self._mapping, self._file = mmap.mmap(file.fileno(), size_bytes, access=mmap.ACCESS_READ), file
