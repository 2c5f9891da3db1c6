"""The weights of a run. Members that its sites have in common are stored once, and are one object in memory."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from commonwatt.core.arrays import Weights
from commonwatt.core.parallel import count_cores
from commonwatt.errors import RunError
from commonwatt.model.migration import WeightMigration
from commonwatt.settings import TrainingSettings
from commonwatt.site.site_model import SiteModel
from commonwatt.training.weight_spool import WeightSpool

COMMON_MEMBER_FILENAMES = {"shared": "shared.safetensors", "start": "start.safetensors"}

_SITES_PER_BATCH = 64
_EARLIER_INPUT_NAMES_PATH = Path(__file__).with_name("format_2_input_names.json")


class CommonMembers:
    """Collects the members that sites have in common: `shared_weights`, and the first `start` member that it sees."""

    def __init__(self, shared_weights: Weights | None) -> None:
        self.weights: dict[str, Weights] = {} if shared_weights is None else {"shared": shared_weights}

    def deduplicate(self, model: SiteModel) -> SiteModel:
        """Return `model` with the common object in place of each member that equals one."""
        if "start" in model.members:
            self.weights.setdefault("start", model.members["start"])
        duplicates = {
            name: weights
            for name, weights in self.weights.items()
            if model.members.get(name, weights) is not weights and _are_equal(model.members[name], weights)
        }
        return replace(model, members=model.members | duplicates) if duplicates else model

    def save(self, directory: Path) -> None:
        for name, weights in self.weights.items():
            (directory / COMMON_MEMBER_FILENAMES[name]).write_bytes(save(weights))


class WeightsReader:
    """Reads each weights file once, verifies its checksum and shapes, and migrates it to the current network.

    `checksums` is None for a run of format 1, and `input_names` for formats 1 and 2.
    """

    def __init__(
        self, settings: TrainingSettings, checksums: Collection[str] | None, input_names: Mapping[str, list[str]] | None
    ) -> None:
        self._checksums = None if checksums is None else set(checksums)
        self._migration = WeightMigration(settings, dict(input_names or _load_earlier_input_names(settings)))

    def read_network(self, path: Path) -> Weights:
        return self._migration.convert_weights(self._read_arrays(path), str(path))

    def iter_site_models(
        self, directories: Sequence[Path], common_members: CommonMembers
    ) -> Iterator[tuple[Path, SiteModel]]:
        """Yield each directory with its model. Threads read and verify the files, one batch at a time."""
        with ThreadPoolExecutor(count_cores()) as pool, closing(WeightSpool()) as spool:
            for start in range(0, len(directories), _SITES_PER_BATCH):
                batch = directories[start : start + _SITES_PER_BATCH]
                models = pool.map(partial(self._read_site_model, common_members=dict(common_members.weights)), batch)
                for directory, model in zip(batch, map(common_members.deduplicate, models), strict=True):
                    members = {
                        name: weights if weights is common_members.weights.get(name) else spool.add(weights)
                        for name, weights in model.members.items()
                    }
                    yield directory, replace(model, members=members)

    def _read_site_model(self, directory: Path, common_members: Mapping[str, Weights]) -> SiteModel:
        model = SiteModel.load(directory, common_members, self._read_arrays)
        description = f"The model of site {model.info.name!r}"
        own_members = {
            name: self._migration.convert_weights(weights, description)
            for name, weights in model.members.items()
            if weights is not common_members.get(name)
        }
        baseline = model.baseline and self._migration.convert_weights(model.baseline, description)
        return replace(model, members=model.members | own_members, baseline=baseline)

    def _read_arrays(self, path: Path) -> Weights:
        data = path.read_bytes()
        if self._checksums is not None and hashlib.sha256(data).hexdigest() not in self._checksums:
            raise RunError(
                f"{path} is damaged: its checksum is not in run.json; "
                "restore it, use commonwatt rollback, or train again."
            )
        return dict(sorted(load(data).items()))


def compute_checksums(directory: Path) -> list[str]:
    """Return the distinct SHA-256 digests of the weights files in `directory`."""
    return sorted({hashlib.sha256(path.read_bytes()).hexdigest() for path in directory.rglob("*.safetensors")})


def _load_earlier_input_names(settings: TrainingSettings) -> dict[str, list[str]]:
    network = f"window {settings.window_inputs}" if settings.network == "window" else settings.network
    return dict(json.loads(_EARLIER_INPUT_NAMES_PATH.read_bytes())[network])


def _are_equal(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(
        first[name] is second[name] or np.array_equal(first[name], second[name]) for name in first
    )
