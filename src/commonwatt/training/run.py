"""A trained run and its directory: JSON and safetensors, with one subdirectory for each site's private files."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from safetensors import SafetensorError

from commonwatt.coordinator.summary import RunSummary
from commonwatt.core.arrays import Weights
from commonwatt.core.output_guard import register_input, register_output
from commonwatt.core.series import SiteInfo
from commonwatt.core.storage import (
    replace_directory_atomically,
    resolve_committed_directory,
    resolve_retained_directory,
    sanitize_file_name,
)
from commonwatt.core.text import escape_control_characters, format_name_list
from commonwatt.errors import RunError, SettingsError
from commonwatt.model.registry import get_architecture
from commonwatt.settings import Settings
from commonwatt.site import message_log
from commonwatt.site.site_model import SiteModel, read_site_name
from commonwatt.training.run_weights import COMMON_MEMBER_FILENAMES, CommonMembers, WeightsReader, compute_checksums
from commonwatt.training.stored_frames import FRAMES_DIRECTORY_NAME, load_frames, save_frames

log = logging.getLogger("commonwatt")

RUN_FORMAT = "commonwatt run 3"

_FORMAT_WITHOUT_CHECKSUMS = "commonwatt run 1"
_FORMATS_WITHOUT_INPUT_NAMES = (_FORMAT_WITHOUT_CHECKSUMS, "commonwatt run 2")
_FORMAT_PREFIX = "commonwatt run "
_MAX_LISTED_SITES = 50
_MANIFEST_FILENAME = "run.json"
_SUMMARY_FILENAME = "summary.json"
_SITES_DIRECTORY_NAME = "sites"
_SITE_FILE_SUFFIXES = (".json", ".jsonl", ".safetensors")
_MANAGED_ENTRIES = (
    _MANIFEST_FILENAME,
    _SUMMARY_FILENAME,
    *COMMON_MEMBER_FILENAMES.values(),
    _SITES_DIRECTORY_NAME,
    FRAMES_DIRECTORY_NAME,
)


@dataclass(frozen=True, repr=False)
class Run:
    """The result of `train`, and the input of `forecast` and `backtest`. It contains no readings."""

    settings: Settings
    sites: dict[str, SiteModel]
    shared: Weights | None
    """The jointly trained weights; None in local mode."""
    summary: RunSummary
    sent: Mapping[str, Sequence[message_log.SentMessage]] = field(default_factory=dict)
    """By site, the log of the messages that it sent."""
    member_names: tuple[str, ...] = ()
    """The external members, which `members.loading` resolves."""

    def __repr__(self) -> str:
        return f"Run({self.summary.mode}, {len(self.sites)} sites, {self.summary.rounds} rounds)"

    @property
    def info_by_name(self) -> dict[str, SiteInfo]:
        return {name: model.info for name, model in self.sites.items()}

    @property
    def notes(self) -> dict[str, list[str]]:
        """Each note from training, with the sites to which it applies."""
        sites_by_note: dict[str, list[str]] = {}
        for name, model in self.sites.items():
            if model.note:
                sites_by_note.setdefault(model.note, []).append(name)
        return sites_by_note

    def save(self, path: Path | str) -> None:
        """Atomically replace the run at `path`, retaining it for `rollback` and preserving any other files there."""
        path = Path(path)
        lost_sites = sorted(_read_site_names(path) - self.sites.keys())
        with _replace_run(path) as staging_directory:
            try:
                self._write_files(staging_directory)
            except SafetensorError as error:  # Its type for a failed write.
                raise OSError(f"Cannot write {path} ({error})") from None
        if lost_sites:
            log.warning(
                f"The new run lacks {format_name_list(lost_sites, _MAX_LISTED_SITES)}, which the replaced run had; "
                f"to restore that run, use: commonwatt rollback {path}"
            )

    def _write_files(self, directory: Path) -> None:
        summary_json = escape_control_characters(self.summary.model_dump_json(indent=1), allowed="\n")
        (directory / _SUMMARY_FILENAME).write_bytes(summary_json.encode())
        common_members = CommonMembers(self.shared)
        (directory / _SITES_DIRECTORY_NAME).mkdir()
        for name, model in self.sites.items():
            site_directory = directory / _SITES_DIRECTORY_NAME / sanitize_file_name(name)
            common_members.deduplicate(model).save(site_directory, common_members.weights)
            if name in self.sent:
                message_log.save_entries(site_directory, self.sent[name])
        common_members.save(directory)
        save_frames(self.settings, directory)
        manifest = {
            "format": RUN_FORMAT,
            "settings": _make_paths_absolute(self.settings.model_dump(mode="json")),
            # A list without file names, because a site may be given the run without the other sites' directories.
            "weights_sha256": compute_checksums(directory),
            "members": self.member_names,
            "input_names": get_architecture(self.settings).get_input_names(self.settings),
        }
        (directory / _MANIFEST_FILENAME).write_text(json.dumps(manifest, indent=1))

    @classmethod
    def load(cls, path: Path | str) -> "Run":
        directory = resolve_committed_directory(Path(path))
        if not (directory / _MANIFEST_FILENAME).is_file():
            raise RunError(f"There is no run in {path}; pass the --out directory of train or site join.")
        try:
            manifest = json.loads((directory / _MANIFEST_FILENAME).read_bytes())
            if manifest["format"] not in (RUN_FORMAT, *_FORMATS_WITHOUT_INPUT_NAMES):
                raise RunError(
                    f"The run in {path} has format {manifest['format']!r}, expected {RUN_FORMAT!r}; "
                    "open it with the commonwatt release that wrote it."
                )
            settings = Settings.from_values(**manifest["settings"] | load_frames(directory))
            summary = RunSummary.model_validate_json((directory / _SUMMARY_FILENAME).read_bytes())
            member_names = TypeAdapter(tuple[str, ...]).validate_python(manifest.get("members", ()))
            reader = WeightsReader(
                settings,
                None if manifest["format"] == _FORMAT_WITHOUT_CHECKSUMS else manifest["weights_sha256"],
                None if manifest["format"] in _FORMATS_WITHOUT_INPUT_NAMES else manifest["input_names"],
            )
            shared_path, start_path = (directory / COMMON_MEMBER_FILENAMES[name] for name in ("shared", "start"))
            shared = None if summary.mode == "local" else reader.read_network(shared_path)
            common_members = CommonMembers(shared)
            if manifest["format"] == RUN_FORMAT and start_path.exists():
                common_members.weights["start"] = reader.read_network(start_path)
            sites, sent = {}, {}
            site_directories = list(filter(Path.is_dir, (directory / _SITES_DIRECTORY_NAME).iterdir()))
            for site_directory, model in reader.iter_site_models(site_directories, common_members):
                sites[model.info.name] = model
                if messages := message_log.load_entries(site_directory):
                    sent[model.info.name] = messages
        except (OSError, ValueError, KeyError, TypeError, SafetensorError, SettingsError):
            raise RunError(f"The run in {path} is damaged or incomplete; restore it or train again.") from None
        return cls(settings, dict(sorted(sites.items())), shared, summary, sent, member_names)


RunLike = Run | Path | str


def load_run(run: RunLike) -> Run:
    """Return `run`, loading it if it is a path. Its files then count as inputs."""
    if isinstance(run, Run):
        return run
    for name in _MANAGED_ENTRIES:
        register_input(Path(run) / name)
    return Run.load(run)


def rollback(run: Path | str) -> Run:
    """Atomically swap the run in the directory `run` with the one that it replaced, and return the restored run."""
    path = Path(run)
    retained_directory = resolve_retained_directory(path)
    if not retained_directory.is_dir():
        raise RunError(f"There is no replaced run for {path}; pass a RUN that train or site join has overwritten.")
    restored_run = Run.load(retained_directory)
    with _replace_run(path) as staging_directory:
        _copy_entries(retained_directory, staging_directory, is_managed=True)
    return restored_run


def check_run_directory(path: Path) -> None:
    """Raise if saving a run at `path` is impossible, or would replace an input or something other than a run."""
    if path.exists() and not (path.is_dir() and (_is_run_directory(path) or not any(path.iterdir()))):
        raise RunError(f"{path} exists and is not a run; set --out to a new or empty directory.")
    for name in _MANAGED_ENTRIES:
        register_output(path / name)
    register_output(resolve_retained_directory(path))
    for entry in (path / _SITES_DIRECTORY_NAME).rglob("[!.]*"):
        is_site_file = entry.parent.parent.parent == path and entry.suffix in _SITE_FILE_SUFFIXES
        if entry.is_file() and not is_site_file:
            raise RunError(f"Replacing {path} would delete {entry}, which is not part of the run; move it elsewhere.")
    if Path.cwd().is_relative_to(path.resolve()) or os.path.ismount(path.resolve()):
        raise RunError(
            f"{path} is a mount point or is or contains the working directory, so it cannot be replaced; "
            f"use {path / 'run'}."
        )


def _is_run_directory(directory: Path) -> bool:
    """Require only one of the manifest and the summary to be valid, so that training can replace a damaged run."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((directory / _MANIFEST_FILENAME).read_bytes())["format"]).startswith(_FORMAT_PREFIX)
    with suppress(OSError, ValueError):
        RunSummary.model_validate_json((directory / _SUMMARY_FILENAME).read_bytes())
        return (directory / _SITES_DIRECTORY_NAME).is_dir()
    return False


@contextmanager
def _replace_run(path: Path) -> Iterator[Path]:
    """Yield a staging directory for the managed entries of the run that replaces the one at `path`."""
    check_run_directory(path)
    current_directory = resolve_committed_directory(path)
    has_run = _is_run_directory(current_directory)
    with replace_directory_atomically(path, retain_replaced=has_run) as staging_directory:
        yield staging_directory
        if has_run:
            _copy_entries(current_directory, staging_directory, is_managed=False)
    if has_run:  # The user's files now exist in `path`, and must not persist in a hidden copy.
        for entry in resolve_retained_directory(path).iterdir():
            if entry.name in _MANAGED_ENTRIES:
                continue
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink()


def _copy_entries(source_directory: Path, target_directory: Path, *, is_managed: bool) -> None:
    """Copy either the run's own entries or all others."""

    def get_ignored_names(directory: str, names: list[str]) -> list[str]:
        is_top_level = Path(directory) == source_directory
        return [name for name in names if is_top_level and (name in _MANAGED_ENTRIES) != is_managed]

    shutil.copytree(source_directory, target_directory, symlinks=True, ignore=get_ignored_names, dirs_exist_ok=True)


def _read_site_names(path: Path) -> set[str]:
    names = set()
    for site_directory in (resolve_committed_directory(path) / _SITES_DIRECTORY_NAME).glob("*"):
        with suppress(OSError, ValueError):
            names.add(read_site_name(site_directory))
    return names


def _make_paths_absolute(settings: dict[str, Any]) -> dict[str, Any]:
    """Make the input paths in `settings` valid from any working directory."""
    names = ("sites", "events", "weather", "future_covariates", "past_covariates")
    paths = {name: settings[name] for name in names if settings[name]}
    return settings | {name: str(Path(path).absolute()) for name, path in paths.items() if path != "open-meteo"}
