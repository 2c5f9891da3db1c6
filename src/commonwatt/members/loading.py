"""From the option `member` and the names in a run to loaded members.

A run stores `lightgbm`, `chronos:MODEL` or `custom:CLASS`. It may come from a stranger, so a stored name never selects
code to import, downloads nothing, and opens no model directory that this user has not named.
"""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from commonwatt.core.imports import import_object
from commonwatt.core.storage import get_state_home
from commonwatt.errors import CommonwattError, MemberError
from commonwatt.members.interface import Member
from commonwatt.members.runner import MemberRunner

MemberOption: TypeAlias = "str | Member | Sequence[str | Member] | MemberLoader | None"
"""`lightgbm`, `chronos:MODEL`, `MODULE:CLASS`, `FILE.py:CLASS`, `none`, an object, or a list of these."""

_CHRONOS_PREFIX = "chronos:"
_CUSTOM_PREFIX = "custom:"
_HUB_ID_PATTERN = r"\w[\w.-]*(/\w[\w.-]*)?"
_EXTRA_BY_PACKAGE = {"lightgbm": "baselines"} | dict.fromkeys(("chronos", "torch", "huggingface_hub"), "chronos")


class MemberLoader:
    """Loads the members that the user names in `option` at once, and those of a run on demand."""

    def __init__(self, option: MemberOption = None) -> None:
        items = [] if option is None else list(option) if isinstance(option, list | tuple) else [option]
        self._uses_stored_names = not any(map(_is_none, items))
        self._runners: dict[str, MemberRunner] = {}
        for runner in (_load_runner(item, is_named=True) for item in items if not _is_none(item)):
            if self._runners.setdefault(runner.name, runner) is not runner:
                raise MemberError(f"Two members are called {runner.name}; pass each class or model once.")
        self._named = tuple(self._runners)

    def resolve_names(self, stored_names: Iterable[str] = ()) -> tuple[str, ...]:
        """Return the named members and `stored_names`, which `none` excludes."""
        return tuple(sorted({*self._named, *(stored_names if self._uses_stored_names else ())}))

    def load(self, stored_names: Iterable[str] = ()) -> tuple[MemberRunner, ...]:
        """Return the members of `resolve_names`."""
        names = self.resolve_names(stored_names)
        for name in names:
            if name not in self._runners:
                self._runners[name] = _load_stored_runner(name)
        return tuple(self._runners[name] for name in names)


def create_member_loader(option: MemberOption) -> MemberLoader:
    """Return the loader of `option`. A caller passes a loader as the option to avoid loading its models twice."""
    return option if isinstance(option, MemberLoader) else MemberLoader(option)


def _is_none(item: object) -> bool:
    return isinstance(item, str) and item == "none"


def _load_stored_runner(name: str) -> MemberRunner:
    if name != "lightgbm" and not name.startswith(_CHRONOS_PREFIX):
        class_name = name.rpartition(":")[2]
        raise MemberError(
            f"The run has the member {name}, and a run never imports code; name it again with "
            f"--member MODULE:{class_name} or --member FILE.py:{class_name}, or omit it with --member none."
        )
    return _load_runner(name, is_named=False)


def _load_runner(item: object, is_named: bool) -> MemberRunner:
    try:
        if not isinstance(item, str):
            return _wrap_custom_member(item)
        if item == "lightgbm":
            from commonwatt.members.lightgbm import LightGBMMember

            return MemberRunner(item, LightGBMMember())
        if item.startswith(_CHRONOS_PREFIX):
            model, directory = _locate_chronos_model(item.removeprefix(_CHRONOS_PREFIX), is_named)
            from commonwatt.members.chronos import ChronosMember

            return MemberRunner(_CHRONOS_PREFIX + model, ChronosMember(directory))
        if ":" not in item:
            raise MemberError(
                f"There is no member {item!r}; choose lightgbm, chronos:MODEL, MODULE:CLASS or FILE.py:CLASS."
            )
        return _wrap_custom_member(import_object(item))
    except CommonwattError:
        raise
    except Exception as error:
        remedy = "correct it, or omit it with --member none"
        if isinstance(error, ModuleNotFoundError) and (extra := _get_extra(item, error.name)):
            remedy = f'it needs the extra "{extra}", so in the checkout, run: pip install ".[{extra}]"'
        raise MemberError(f"Cannot load member {item} ({type(error).__name__}: {error}); {remedy}.") from error


def _get_extra(item: object, package: str | None) -> str | None:
    is_built_in = isinstance(item, str) and (item == "lightgbm" or item.startswith(_CHRONOS_PREFIX))
    return _EXTRA_BY_PACKAGE.get(package or "") if is_built_in else None


def _wrap_custom_member(value: object) -> MemberRunner:
    member = value() if isinstance(value, type) else value
    if not isinstance(member, Member):
        raise MemberError(f"{type(member).__name__} is not a member; give it a method predict(self, requests).")
    return MemberRunner(_CUSTOM_PREFIX + type(member).__name__, member)


def _locate_chronos_model(model: str, is_named: bool) -> tuple[str, Path]:
    """Return the model's absolute directory or Hugging Face id, and the directory with its files."""
    directory = Path(model).expanduser()
    if model and (directory.is_dir() if is_named else directory.is_absolute()):
        directory = directory.resolve()
        # A model's configuration can make its libraries fetch and run code, so it is as sensitive as an import.
        marker_path = get_state_home() / "named-models" / hashlib.sha256(bytes(directory)).hexdigest()
        if is_named:
            marker_path.parent.mkdir(0o700, parents=True, exist_ok=True)
            marker_path.touch(0o600)
        elif not marker_path.exists():
            raise MemberError(
                f"The run names a model directory that you have not used on this machine; if you trust it, "
                f"pass --member {_CHRONOS_PREFIX}{model} once, or else --member none."
            )
        return str(directory), directory
    if not re.fullmatch(_HUB_ID_PATTERN, model):
        raise MemberError(f"{model!r} is neither a directory nor a model id; write it like chronos:amazon/chronos-2.")
    return model, _locate_hub_model(model, may_download=is_named)


def _locate_hub_model(model_id: str, may_download: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    patterns = ["*.json", "*.safetensors"]
    try:
        directory = Path(snapshot_download(model_id, allow_patterns=patterns, local_files_only=True))
        if any(directory.glob("*.safetensors")):  # An interrupted download lacks the weights.
            return directory
    except LocalEntryNotFoundError:
        pass
    if not may_download:
        raise MemberError(
            f"The run's model {model_id} is not on this machine, and a run never downloads; if you trust it, "
            f"pass --member {_CHRONOS_PREFIX}{model_id} once, or else --member none."
        )
    return Path(snapshot_download(model_id, allow_patterns=patterns))
