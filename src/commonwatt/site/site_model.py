"""A site's trained ensemble and its stored format. It is never sent to the coordinator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import MappingProxyType

import numpy as np
from pydantic import ConfigDict, TypeAdapter
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from commonwatt.core.arrays import Weights
from commonwatt.core.lazy import lazy_property
from commonwatt.core.series import Conventions, SiteInfo
from commonwatt.errors import RunError
from commonwatt.model.registry import Scaler
from commonwatt.site.training_statistics import TrainingStatistics

FORMAT_VERSION = 3
"""Earlier formats are read too: they lack only the fields of `_SiteModelMetadata` that have a default."""
_METADATA_FILE_NAME = "site.json"
_WEIGHTS_FILE_NAME = "members.safetensors"
_BASELINE_KEY = "baseline"
_NO_MEMBERS: Mapping[str, Weights] = MappingProxyType({})


@dataclass(frozen=True)
class _SiteModelMetadata:
    __pydantic_config__ = ConfigDict(extra="forbid")

    format: int
    info: SiteInfo
    step_s: int
    trained_until_s: int
    scaler: Scaler
    scores: dict[str, float]
    note: str | None
    trained_from_s: int | None
    held_out_from_s: int | None
    conventions: Conventions | None = None
    statistics: TrainingStatistics | None = None
    common_members: tuple[str, ...] = ()
    """The members whose weights the run stores once for all its sites."""


@cache
def _get_metadata_adapter() -> TypeAdapter[_SiteModelMetadata]:
    return TypeAdapter(_SiteModelMetadata)


def read_site_name(directory: Path) -> str:
    return _get_metadata_adapter().validate_json((directory / _METADATA_FILE_NAME).read_bytes()).info.name


@dataclass(frozen=True)
class SiteModel:
    info: SiteInfo
    step_s: int
    trained_until_s: int
    """The end of the last reading available in training, in Unix seconds."""
    members: dict[str, Weights]
    """The weights of each ensemble member: a subset of `start`, `shared`, `personal` and `local`."""
    scaler: Scaler = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    """Validation scores; empty if the site had too few readings for a validation period."""
    note: str | None = None
    trained_from_s: int | None = None
    """The start of the first reading available in training, in Unix seconds."""
    held_out_from_s: int | None = None
    """The start of the validation period. No member was fitted to readings from this time on."""
    conventions: Conventions | None = None
    """How the site's files were read in training; None in a model of format 1."""
    statistics: TrainingStatistics | None = None
    """What deliveries are validated against; None in a model of format 1."""
    baseline: Weights | None = None
    """At a deployed site whose ensemble omits `local`, those weights, to measure the gain from joining."""

    @lazy_property
    def checksum(self) -> bytes:
        """Identifies `members`. Summing each array's bits takes a tenth of the time of a digest."""
        arrays = (values for _, weights in sorted(self.members.items()) for _, values in sorted(weights.items()))
        return np.array([np.add.reduce(values.view(np.uint32), None, np.uint32) for values in arrays]).tobytes()

    def get_local_members(self) -> dict[str, Weights]:
        """Return the ensemble of this site alone, which uses no shared weights; empty if `local` was never trained."""
        if "start" in self.members and self.scores and "local_rmse_kw" not in self.scores:
            return {}
        members = {name: self.members[name] for name in ("local", "start") if name in self.members}
        return members | ({"local": self.baseline} if self.baseline else {})

    def save(self, directory: Path, common_members: Mapping[str, Weights] = _NO_MEMBERS) -> None:
        """A member that is the same object as its entry in `common_members` is stored by name only."""
        common_names = sorted(name for name, weights in self.members.items() if weights is common_members.get(name))
        directory.mkdir(parents=True, exist_ok=True)
        fields = {
            name: getattr(self, name) for name in self.__dataclass_fields__ if name not in ("members", "baseline")
        }
        metadata = _SiteModelMetadata(FORMAT_VERSION, **fields, common_members=tuple(common_names))
        (directory / _METADATA_FILE_NAME).write_bytes(_get_metadata_adapter().dump_json(metadata, indent=1))
        arrays = {
            f"{member_name}/{array_name}": values
            for member_name, weights in (self.members | {_BASELINE_KEY: self.baseline or {}}).items()
            if member_name not in common_names
            for array_name, values in weights.items()
        }
        save_file(arrays, directory / _WEIGHTS_FILE_NAME)

    @classmethod
    def load(
        cls,
        directory: Path,
        common_members: Mapping[str, Weights] = _NO_MEMBERS,
        read_arrays: Callable[[Path], Weights] = load_file,
    ) -> "SiteModel":
        try:
            metadata = _get_metadata_adapter().validate_json((directory / _METADATA_FILE_NAME).read_bytes())
            arrays = read_arrays(directory / _WEIGHTS_FILE_NAME)
            members = {name: common_members[name] for name in metadata.common_members}
        except (OSError, KeyError, ValueError, SafetensorError):
            raise RunError(
                f"The site model in {directory} is damaged or incomplete; restore it or train again."
            ) from None
        if not 1 <= metadata.format <= FORMAT_VERSION:
            raise RunError(
                f"The site model in {directory} has format {metadata.format}, expected {FORMAT_VERSION}; "
                "upgrade commonwatt to open it."
            )
        for key in sorted(arrays):
            member_name, _, array_name = key.partition("/")
            members.setdefault(member_name, {})[array_name] = arrays[key]
        fields = {name: value for name, value in vars(metadata).items() if name not in ("format", "common_members")}
        baseline = members.pop(_BASELINE_KEY, None)
        return cls(members=dict(sorted(members.items())), baseline=baseline, **fields)
