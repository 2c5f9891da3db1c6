"""Prevents two participants from writing their runs to one directory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from commonwatt.core.documents import VersionedDocument
from commonwatt.core.locks import acquire_exclusive_lock
from commonwatt.core.storage import resolve_committed_directory
from commonwatt.errors import RunError

_RECORD_FILENAME = "participant.json"


class _ParticipantRecord(VersionedDocument):
    name: str


def lock_run_directory(path: Path, remedy: str) -> AbstractContextManager[None]:
    """Return the lock that long-running writers of the run at `path` share. `remedy` ends its error message."""
    path = path.resolve()
    return acquire_exclusive_lock(path.with_name(f"{path.name}.join"), f"Another process is writing {path}; {remedy}.")


@contextmanager
def reserve_run_directory(path: Path, participant_name: str) -> Iterator[None]:
    """Lock `path` for a block that saves a run there, and then record `participant_name` as the run's writer.

    Raise a `CommonwattError` if another process holds the lock, or if `path` holds another participant's run.
    """
    remedy = "set --out to another directory, or join once with the readings of all your sites"
    path = path.resolve()
    with lock_run_directory(path, remedy):
        record_path = resolve_committed_directory(path) / _RECORD_FILENAME
        if (
            record_path.exists()
            and (writer := _ParticipantRecord.load(record_path, "delete it").name) != participant_name
        ):
            raise RunError(f"{path} holds the run of {writer!r}, which {participant_name!r} would replace; {remedy}.")
        yield
        _ParticipantRecord(name=participant_name).save(path / _RECORD_FILENAME)
