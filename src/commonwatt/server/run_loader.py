"""Reloading of a run directory that `train` may replace at any time."""

import glob
import logging
import math
import os
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from commonwatt.core.storage import resolve_committed_directory
from commonwatt.errors import CommonwattError
from commonwatt.forecasting.loading import create_site_builder, resolve_input_settings
from commonwatt.members.loading import MemberOption, create_member_loader
from commonwatt.members.runner import MemberRunner
from commonwatt.readings.database.site_definitions import SiteDefinition, read_site_definitions, write_site_definitions
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.readings.site_builder import SiteBuilder
from commonwatt.server import added_sites
from commonwatt.settings.frames import select_paths
from commonwatt.site.site_model import SiteModel
from commonwatt.training.run import Run

log = logging.getLogger("commonwatt")

_RETRY_INTERVAL_S = 2
"""A failed load is retried even if no signature changes, because a partly copied run looks corrupt."""
_MAX_RELOAD_WAIT_S = 5
_LOCK_POLL_INTERVAL_S = 0.1

_FileSignature = tuple[int, int] | None
"""A file's inode and modification time in nanoseconds, or None if it is inaccessible."""


class UnknownSiteError(CommonwattError):
    """The run has no such site."""


@dataclass(frozen=True, eq=False)
class LoadedRun:
    run: Run
    """`stored_run` with a model for each added site."""
    builder: SiteBuilder
    loaded_at_s: float
    stored_run: Run
    file_signatures: list[_FileSignature]
    """Of the run, followed by those of its input files."""
    file_site_names: frozenset[str]
    """The sites in the sites file."""
    added_sites: Mapping[str, SiteDefinition] = field(default_factory=dict)
    """The sites that were added to the service, including those that a later run has."""
    inactive_sites: dict[str, SiteModel] = field(default_factory=dict)
    """The other sites in the sites file. Each is added with its first stored value."""
    member_runners: tuple[MemberRunner, ...] = ()

    def require_site(self, site_name: str) -> None:
        if site_name not in self.run.sites:
            raise UnknownSiteError(f"The run has no site {site_name!r}; GET /sites lists those that it has.")


class RunLoader:
    """Holds the latest loadable run, and reloads when the run or its sites, events or weather files change."""

    def __init__(self, run_directory: Path, member: MemberOption = None, **input_options: Any) -> None:
        self.member_loader = create_member_loader(member)
        self.run_directory = run_directory
        self._summary_path = run_directory / "summary.json"
        self.input_options = input_options
        self._lock = threading.Lock()
        self.reload_error: str | None = None
        """The message of the last reload's error, while an earlier run remains in use."""
        self._input_patterns: list[str] = []
        self._store: ReadingsStore | None = None
        self._reload_deadline_s = math.inf
        self._base_run = self._loaded_run = self._load()

    def attach_store(self, store: ReadingsStore) -> None:
        """Serve the sites that were added to `store` too, and keep a copy of the run's metadata there."""
        if store is not self._store:
            self._store = store
            self.update_sites()

    def update_sites(self, written_names: Collection[str] = ()) -> None:
        """Apply the store's site definitions. The inactive sites among `written_names` are added."""
        with self._lock:
            self._loaded_run = self._add_stored_sites(self._base_run, written_names)

    def activate_sites(self, written_names: Iterable[str]) -> None:
        """Call this after a write. It adds the inactive sites among `written_names`."""
        if activated_names := self._loaded_run.inactive_sites.keys() & written_names:
            self.update_sites(activated_names)

    def get_latest(self) -> LoadedRun:
        """Return the current run; or the previous one, if another thread's reload outlasts `_MAX_RELOAD_WAIT_S`."""
        while not self._lock.acquire(timeout=0 if self._is_reload_overdue() else _LOCK_POLL_INTERVAL_S):
            if self._is_reload_overdue():
                return self._loaded_run
        try:
            is_retry_due = self.reload_error and time.monotonic() > self._last_attempt_s + _RETRY_INTERVAL_S
            if self._get_file_signatures() != self._signatures or is_retry_due:
                self._reload()
            return self._loaded_run
        finally:
            self._lock.release()

    def _is_reload_overdue(self) -> bool:
        return time.monotonic() > self._reload_deadline_s

    def _reload(self) -> None:
        self._reload_deadline_s = time.monotonic() + _MAX_RELOAD_WAIT_S
        try:
            base_run = self._load()
            self._loaded_run = self._add_stored_sites(
                base_run, base_run.file_site_names - self._base_run.file_site_names
            )
            self._base_run, self.reload_error = base_run, None
            log.info(f"Reloaded {self.run_directory}.")
        except (CommonwattError, OSError) as error:
            if str(error) != self.reload_error:  # Log each error once, not on every retry.
                log.warning(f"Keeping the earlier run. {error}")
            self.reload_error = str(error)
        finally:
            self._reload_deadline_s = math.inf

    def _add_stored_sites(self, base_run: LoadedRun, activated_names: Collection[str]) -> LoadedRun:
        """A sites file may describe a whole fleet, so of its rows only `activated_names` become added sites."""
        if self._store is None:
            return base_run
        run, builder, stored = base_run.run, base_run.builder, read_site_definitions(self._store)
        definitions = added_sites.update_definitions(run, builder, stored, activated_names)
        changed = {name: definition for name, definition in definitions.items() if definition != stored.get(name)}
        if changed and not self._store.is_read_only:
            write_site_definitions(self._store, changed)
        added = {name: definition for name, definition in definitions.items() if definition.is_added}
        builder = added_sites.extend_builder(builder, added)
        models = run.sites | added_sites.build_shared_models(run, builder, added)
        inactive_rows = {name: builder.listed_sites[name] for name in base_run.file_site_names - models.keys()}
        inactive_definitions = added_sites.define_new_sites(run, builder, inactive_rows)
        return replace(
            base_run,
            run=replace(run, sites=dict(sorted(models.items()))),
            builder=builder,
            loaded_at_s=self._store.clock(),
            added_sites=added,
            inactive_sites=added_sites.build_shared_models(run, builder, inactive_definitions),
        )

    def _load(self) -> LoadedRun:
        # Each signature is taken before its file is read, so that a concurrent change triggers another reload.
        self._signatures = self._get_file_signatures()
        self._last_attempt_s = time.monotonic()
        run = Run.load(self.run_directory)
        settings = resolve_input_settings(run, **self.input_options)
        covariates = settings.future_covariates, settings.past_covariates
        input_paths = select_paths(settings.sites, settings.events, settings.weather, *covariates)
        self._input_patterns = [str(path.expanduser()) for path in input_paths]
        self._signatures = self._signatures[:1] + self._get_file_signatures()[1:]
        builder = create_site_builder(run, settings)
        loaded_run = LoadedRun(run, builder, time.time(), run, self._signatures, frozenset(builder.listed_sites))
        return replace(loaded_run, member_runners=self.member_loader.load(run.member_names))

    def _get_file_signatures(self) -> list[_FileSignature]:
        """Return the signature of the run's summary, followed by those of the input files.

        Every forecast calls this several times, so the usual case takes one system call per file.
        """
        signatures = [
            _get_file_signature(self._summary_path)
            or _get_file_signature(resolve_committed_directory(self.run_directory) / self._summary_path.name)
        ]
        for pattern in self._input_patterns:
            paths = sorted(glob.glob(pattern)) if glob.has_magic(pattern) else []  # noqa: PTH207
            signatures += map(_get_file_signature, paths or [pattern])
        return signatures


def _get_file_signature(path: Path | str) -> _FileSignature:
    with suppress(OSError):
        file_status = os.stat(path)  # noqa: PTH116
        return file_status.st_ino, file_status.st_mtime_ns
    return None
