"""The state directory of a participant's identity, and the other ledgers on this machine that record its releases."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path

from commonwatt.core.documents import VersionedDocument
from commonwatt.core.locks import acquire_exclusive_lock
from commonwatt.core.storage import get_hidden_sibling_path, get_state_home, sanitize_file_name
from commonwatt.site import ledger
from commonwatt.site.participant import Participant

_FILE_NAME = "identity.json"


class _IdentityDocument(VersionedDocument):
    aliases: tuple[str, ...]
    """Every site name and public key under which the participant has joined, as file names."""


def get_state_directory(participant_name: str) -> Path:
    """Return the default directory of the ledger of `participant_name`, the name on its invitation."""
    return get_state_home() / "sites" / sanitize_file_name(participant_name)


def lock_state_directory(directory: Path, federation_id: str) -> AbstractContextManager[None]:
    directory.mkdir(0o700, parents=True, exist_ok=True)
    message = f"Another site of this federation keeps its ledger in {directory}; set --state to another directory."
    return acquire_exclusive_lock(directory / federation_id, message)


def link_identity(participant: Participant, directory: Path, federation_id: str, roster_names: Collection[str]) -> None:
    """Record the participant's key and site names in its default `directory`, and merge its other ledgers."""
    record_aliases(directory, [participant.public_key.hex(), *(series.info.name for series in participant.series)])
    participant.ledger.link_ledgers(find_linked_ledgers(directory, federation_id, roster_names))


def record_aliases(directory: Path, aliases: Collection[str]) -> None:
    all_aliases = _load_aliases(directory).union(map(sanitize_file_name, aliases))
    _IdentityDocument(aliases=tuple(sorted(all_aliases))).save(directory / _FILE_NAME)


def find_linked_ledgers(directory: Path, federation_id: str, roster_names: Collection[str]) -> list[Path]:
    """Return the ledgers in the siblings of `directory` that may cover the same readings.

    A sibling is linked if it shares an alias. One without aliases was named after a readings file by release 0.1, and
    is also linked if it has the lock file of `federation_id`. The directories of `roster_names` are never linked.
    """
    aliases, excluded_names = _load_aliases(directory), {directory.name, *map(sanitize_file_name, roster_names)}

    def is_linked(sibling: Path) -> bool:
        has_joined_federation = get_hidden_sibling_path(sibling / federation_id, "lock").exists()
        return bool(aliases & _load_aliases(sibling)) or (has_joined_federation and not (sibling / _FILE_NAME).exists())

    ledger_paths = sorted(directory.parent.glob(f"*/{ledger.FILE_NAME}"))
    return [path for path in ledger_paths if path.parent.name not in excluded_names and is_linked(path.parent)]


def _load_aliases(directory: Path) -> set[str]:
    path = directory / _FILE_NAME
    return {directory.name, *(_IdentityDocument.load(path).aliases if path.exists() else ())}
