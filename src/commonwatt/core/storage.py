"""Atomic, durable replacement of files and directories."""

import glob
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_LOCK_FILE_NAME, _WORK_DIRECTORY_NAME = "lock", "commonwatt"
_WINDOWS_DEVICE_PATTERN = re.compile(r"con|prn|aux|nul|(com|lpt)\d")


def write_file(path: Path, data: bytes, *, is_private: bool = False) -> None:
    """Atomically replace `path` with `data`. `is_private` sets owner-only permissions."""
    with replace_file_atomically(path, is_private=is_private) as staging_path:
        staging_path.write_bytes(data)


@contextmanager
def replace_file_atomically(path: Path, *, is_private: bool = False) -> Iterator[Path]:
    """Yield a staging file, which replaces `path` unless the block raises."""
    path = path.resolve()
    with _reserve_staging_path(path) as staging_path:
        staging_path.touch(0o600 if is_private else 0o666)
        yield staging_path
        _sync_to_disk(staging_path)
        staging_path.replace(path)
        _sync_to_disk(path.parent)


@contextmanager
def replace_directory_atomically(path: Path, *, retain_replaced: bool = False) -> Iterator[Path]:
    """Yield an empty staging directory, which replaces the directory `path` unless the block raises.

    There is no portable atomic swap of directories, so the old one is first renamed to a backup path.
    `resolve_committed_directory` returns that backup if the process crashes between the two renames.
    With `retain_replaced`, the backup supersedes the version that `resolve_retained_directory` returned so far.
    """
    path = path.resolve()
    backup_path = get_hidden_sibling_path(path, "previous")
    with _reserve_staging_path(path) as staging_path:
        staging_path.mkdir()
        yield staging_path
        for entry in (*staging_path.rglob("*"), staging_path):
            if not entry.is_symlink():
                _sync_to_disk(entry)
        if path.exists():
            _retire_backup(path, retain_replaced)  # A crash after the second rename leaves a backup.
            path.rename(backup_path)
        try:
            staging_path.rename(path)
        finally:
            if backup_path.exists() and not path.exists():
                backup_path.rename(path)
        _sync_to_disk(path.parent)
        _retire_backup(path, retain_replaced)


def resolve_committed_directory(path: Path) -> Path:
    """Return the path of the last complete version of a directory written by `replace_directory_atomically`."""
    if path.exists():
        return path
    backup_path = get_hidden_sibling_path(path.resolve(), "previous")
    return backup_path if backup_path.is_dir() else path


def resolve_retained_directory(path: Path) -> Path:
    """Return the path of the version that the committed version replaced. It does not exist if none was retained."""
    path = path.resolve()
    backup_path = get_hidden_sibling_path(path, "previous")
    return backup_path if path.exists() and backup_path.is_dir() else get_hidden_sibling_path(path, "rollback")


def _retire_backup(path: Path, should_retain: bool) -> None:
    backup_path, retained_path = get_hidden_sibling_path(path, "previous"), get_hidden_sibling_path(path, "rollback")
    if not should_retain:
        shutil.rmtree(backup_path, ignore_errors=True)
    elif backup_path.exists():
        shutil.rmtree(retained_path, ignore_errors=True)
        backup_path.rename(retained_path)


def get_hidden_sibling_path(path: Path, suffix: str) -> Path:
    """Return `.<name>.<suffix>` in the directory of `path`, and hence on the same file system."""
    return path.with_name(f".{path.name}.{suffix}")


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "commonwatt"


def get_state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "commonwatt"


def sanitize_file_name(name: str) -> str:
    """Map `name` to a portable file name. Distinct names stay distinct, even on case-insensitive file systems."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name) and not _WINDOWS_DEVICE_PATTERN.fullmatch(name):
        return name
    stem = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:40]
    return f"{stem or 'site'}+{hashlib.sha256(name.encode()).hexdigest()[:16]}"


@contextmanager
def _reserve_staging_path(path: Path) -> Iterator[Path]:
    """Yield an unused path in a hidden sibling directory of `path`, locked until the block or the process ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_staging_directories(path)
    staging_directory = get_hidden_sibling_path(path, f"{secrets.token_hex(4)}.draft")
    staging_directory.mkdir()
    try:
        with FileLock(staging_directory / _LOCK_FILE_NAME):
            (staging_directory / _WORK_DIRECTORY_NAME).mkdir()
            yield staging_directory / _WORK_DIRECTORY_NAME / path.name
    except OSError as error:
        if error.errno and not error.filename:  # A failed write, unlike a failed open, names no file.
            error.filename = str(path)
        raise
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _remove_stale_staging_directories(path: Path) -> None:
    """Delete the staging directories of `path` whose writer has exited.

    The work directory is created while the lock is held. Its presence proves that this module created the staging
    directory, and that a free lock has been released, as opposed to not yet acquired.
    """
    for staging_directory in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.draft"):
        with suppress(OSError):  # Locked by a live writer, or owned by another user.
            if not staging_directory.is_symlink() and (staging_directory / _WORK_DIRECTORY_NAME).is_dir():
                with FileLock(staging_directory / _LOCK_FILE_NAME, blocking=False):
                    pass
                shutil.rmtree(staging_directory)


def _sync_to_disk(path: Path) -> None:
    is_windows = os.name == "nt"
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
