"""Expands paths, directories, glob patterns and archives into individual input files."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from charset_normalizer import from_bytes

from commonwatt.core.output_guard import register_input
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError
from commonwatt.readings import limits
from commonwatt.readings.io.file_names import DATA_SUFFIXES, ParsedFileName, parse_file_names
from commonwatt.readings.io.own_outputs import drop_own_outputs

_DECOMPRESSOR_BY_MAGIC: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
CORRUPT_FILE_ERRORS = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
ZIP_MAGIC = b"PK\x03\x04"
_SQLITE_MAGIC = b"SQLite format 3\0"
_WORKBOOK_MEMBER_NAMES = {"xl/workbook.xml", "content.xml"}
"""Members that identify a ZIP archive as an xlsx or ods workbook."""
_HEAD_BYTES = 4 * 2**20
_UNICODE_ENCODINGS = ("utf_8", "utf_16", "utf_32")
_CP1250_PATTERN = re.compile(rb"(?:[\x8d\x8f\x9d\xa3\xa5\xaf\xb3\xb9\xbc\xbe]|[a-z]\xbf)[a-z\xe0-\xfe]{2}")
"""A letter of Windows-1250 inside a word, where Windows-1252 has a symbol. Site names are too short for statistical
detection to distinguish the two: it reads `Liège` as `Ličge`."""


@dataclass(frozen=True)
class InputFile:
    """A file on disk, or the decompressed content of a file or archive member."""

    source: str
    """The file's name in messages."""
    name: ParsedFileName
    content: Path | bytes
    declared_encoding: str | None = None
    """The value of `--encoding`, which applies unless the file is UTF-8 or has a byte order mark."""

    @property
    def stem(self) -> str:
        return self.name.stem

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size

    @property
    def is_database(self) -> bool:
        return self.read_head_bytes(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC

    def open(self) -> io.BufferedIOBase:
        return io.BytesIO(self.content) if isinstance(self.content, bytes) else self.content.open("rb")

    def read_head_bytes(self, byte_count: int) -> bytes:
        with self.open() as stream:
            return stream.read(byte_count)

    @cached_property
    def _head(self) -> bytes:
        head = self.read_head_bytes(_HEAD_BYTES)
        if len(head) < _HEAD_BYTES:
            return head
        # Truncate after a line break and to an even length, so that no UTF-8 or UTF-16 character is split.
        last_line_break = max(head.rfind(b"\n"), head.rfind(b"\r"))
        return head[: (last_line_break + 2) & ~1]

    @cached_property
    def encoding(self) -> str:
        fallback = self.declared_encoding or ("cp1250" if _CP1250_PATTERN.search(self._head) else "cp1252")
        # UTF-16 without a byte order mark is also valid UTF-8, so a declared Unicode encoding is the only candidate.
        candidates = [fallback] if fallback.startswith("utf") else [*_UNICODE_ENCODINGS, fallback]
        matches = from_bytes(self._head, cp_isolation=candidates, threshold=10)
        match = min(matches, key=lambda match: match.encoding == fallback, default=None)
        if match is None:
            raise ReadingsError(
                f"{self.source} is no kind of file that can be read; save it as CSV in UTF-8, or set --encoding."
            )
        if "\0" in str(match)[:1000]:
            raise ReadingsError(
                f"{self.source} contains NUL bytes, so it is corrupt or binary; "
                "remove them, or save it as CSV in UTF-8."
            )
        return match.encoding

    @property
    def is_encoding_guessed(self) -> bool:
        return not self.declared_encoding and self.encoding not in _UNICODE_ENCODINGS

    @cached_property
    def head_text(self) -> str:
        """The decoded lines within the first `_HEAD_BYTES` bytes."""
        return self._head.decode(self.encoding).lstrip("\ufeff")

    def read_text(self, limit_bytes: int | None = None) -> str:
        """Decode the whole file. `limit_bytes` defaults to `limits.MAX_DOCUMENT_BYTES`."""
        check_size(self.source, self.size, limit_bytes or limits.MAX_DOCUMENT_BYTES)
        try:
            return self.read_head_bytes(self.size).decode(self.encoding).lstrip("\ufeff")
        except UnicodeDecodeError as error:
            raise ReadingsError(
                f"{self.source} changes its encoding from {self.encoding} at byte {error.start}; save it as UTF-8."
            ) from None


def check_size(source: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise ReadingsError(
            f"{source} exceeds the size limit of {limit_bytes >> 20:,} MiB; split it into smaller files."
        )


def summarize_error(error: BaseException) -> str:
    """Return the first line of a parser's `error`, truncated for use in a message."""
    return str(error).partition("\n")[0][:120]


def iter_files(
    patterns: Collection[str | os.PathLike[str]],
    excluded_paths: Collection[Path] = (),
    *,
    encoding: str | None = None,
    skip_own_outputs: bool = False,
) -> Iterator[InputFile]:
    """Yield each file that `patterns` match once, decompressed, except those in `excluded_paths`."""
    paths = _find_paths(patterns, excluded_paths)
    if skip_own_outputs and paths and not (paths := drop_own_outputs(paths)):
        raise ReadingsError(
            f"{format_name_list([str(pattern) for pattern in patterns])} matches only outputs of commonwatt, such as "
            "a forecast or a run; give the path of the input files."
        )
    names = parse_file_names([path.parent.resolve() / path.name for path in paths])
    for path, name in zip(paths, names, strict=True):
        register_input(path)
        yield from (replace(file, declared_encoding=encoding) for file in _unpack_file(path, name))


def find_existing_paths(patterns: Collection[Path], excluded_paths: Collection[Path]) -> list[Path]:
    """Return the files that `patterns` match. A pattern may match none."""
    paths = []
    for pattern in patterns:
        with suppress(ReadingsError):
            paths += _find_paths([pattern], excluded_paths)
    return paths


def _find_paths(patterns: Collection[str | os.PathLike[str]], excluded_paths: Collection[Path]) -> list[Path]:
    paths_by_resolved_path: dict[Path, Path] = {}
    resolved_exclusions = {path.resolve() for path in excluded_paths}
    for pattern in patterns:
        for path in _expand_pattern(Path(pattern).expanduser()):
            if (resolved_path := path.resolve()) not in resolved_exclusions:
                paths_by_resolved_path[resolved_path] = path
        if len(paths_by_resolved_path) > limits.MAX_FILES:
            raise ReadingsError(f"{pattern} exceeds the limit of {limits.MAX_FILES:,} files; concatenate some of them.")
    return list(paths_by_resolved_path.values())


def _expand_pattern(pattern: Path) -> list[Path]:
    """Return the files that a path, directory or glob `pattern` matches. Raise if there are none."""
    matches = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern), recursive=True)))  # noqa: PTH207
    paths = [path for match in matches for path in (_list_data_files(match) if match.is_dir() else [match])]
    if not paths:
        cause = f"The directory {pattern} contains no data file" if pattern.is_dir() else f"There is no file {pattern}"
        raise ReadingsError(f"{cause}; check the path.")
    return paths


def _list_data_files(directory: Path) -> list[Path]:
    return sorted(
        path for path in directory.rglob("*") if _is_data_file(path.relative_to(directory).parts) and path.is_file()
    )


def _is_data_file(path_parts: tuple[str, ...]) -> bool:
    is_hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in path_parts)
    return not is_hidden and PurePosixPath(path_parts[-1]).suffix.lower() in DATA_SUFFIXES


def _unpack_file(path: Path, name: ParsedFileName) -> Iterator[InputFile]:
    """Yield the file at `path`, or its decompressed content or archive members."""
    if path.is_file():
        file = InputFile(str(path), name, path)
    else:  # A pipe can be read only once, so buffer it.
        with path.open("rb") as pipe:
            file = InputFile(str(path), name, _read_with_size_limit(str(path), pipe))
    if not file.is_database:  # It is read site by site.
        check_size(file.source, file.size, limits.MAX_FILE_BYTES)
    head = file.read_head_bytes(8)
    decompressor = next((opener for magic, opener in _DECOMPRESSOR_BY_MAGIC.items() if head.startswith(magic)), None)
    try:
        if decompressor:
            with file.open() as compressed_stream, decompressor(compressed_stream) as stream:
                yield InputFile(file.source, name, _read_with_size_limit(file.source, stream))
        elif head.startswith(ZIP_MAGIC):
            yield from _iter_archive_members(file)
        else:
            yield file
    except CORRUPT_FILE_ERRORS as error:
        raise ReadingsError(f"{path} cannot be unpacked ({error}); download it again.") from None


def _read_with_size_limit(source: str, stream: io.BufferedIOBase) -> bytes:
    buffer = io.BytesIO()
    while block := stream.read(2**24):
        check_size(source, buffer.tell() + len(block), limits.MAX_UNPACKED_BYTES)
        buffer.write(block)
    return buffer.getvalue()


def _iter_archive_members(file: InputFile) -> Iterator[InputFile]:
    """Yield the data files in a ZIP archive, or `file` itself if it is a workbook."""
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
        check_size(file.source, unpacked_bytes, limits.MAX_UNPACKED_BYTES)
        if _WORKBOOK_MEMBER_NAMES & set(archive.namelist()):
            check_size(file.source, unpacked_bytes, limits.MAX_DOCUMENT_BYTES)
            yield file
            return
        members = sorted(name for name in archive.namelist() if _is_data_file(PurePosixPath(name).parts or (".",)))
        if not members:
            raise ReadingsError(f"The archive {file.source} contains no data file; check the path.")
        paths = [PurePosixPath(file.stem, member.lstrip("/")) for member in members]
        names = parse_file_names(paths) if len(members) > 1 else [file.name]
        for member, name in zip(members, names, strict=True):
            yield InputFile(f"{file.source}/{member}", name, archive.read(member))
