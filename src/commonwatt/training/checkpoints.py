"""Checkpoints from which an interrupted `train` resumes, in a hidden directory beside the run's."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from commonwatt.coordinator.state import CoordinatorState
from commonwatt.core.arrays import Weights
from commonwatt.core.records import Record, pack_record, unpack_record
from commonwatt.core.series import SiteSeries
from commonwatt.core.storage import get_hidden_sibling_path, sanitize_file_name, write_file
from commonwatt.core.weight_layout import WeightLayout
from commonwatt.settings import TrainingSettings
from commonwatt.site.client_state import ClientState


class Checkpoint(Record):
    state: CoordinatorState
    memories: dict[str, ClientState]
    """By participant, its client state. The field name is part of the stored format."""


class CheckpointStore:
    """Stores one file per round loop, and ignores files written for other readings, owners, settings or weights."""

    def __init__(
        self, run_directory: Path, sites: Sequence[SiteSeries], settings: TrainingSettings, *start_weights: Weights
    ) -> None:
        self._directory = get_hidden_sibling_path(run_directory.resolve(), "checkpoint")
        self._directory.mkdir(parents=True, exist_ok=True)
        fingerprint = _compute_input_fingerprint(sites, settings, start_weights)
        self._format_tag = f"commonwatt train checkpoint 1 {fingerprint}\n".encode()

    def load(self, loop_name: str) -> Checkpoint | None:
        try:
            return unpack_record(self._get_path(loop_name).read_bytes(), self._format_tag, Checkpoint)
        except (FileNotFoundError, ValueError):
            return None

    def save(self, loop_name: str, checkpoint: Checkpoint) -> None:
        write_file(self._get_path(loop_name), pack_record(checkpoint, self._format_tag), is_private=True)

    def remove(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _get_path(self, loop_name: str) -> Path:
        """Use one directory per loop, because `write_file` lists its directory and local mode has one loop per site."""
        return self._directory / sanitize_file_name(loop_name) / "checkpoint"


def _compute_input_fingerprint(
    sites: Sequence[SiteSeries], settings: TrainingSettings, start_weights: Sequence[Weights]
) -> str:
    """Hash every input of training. A change to the hashed bytes invalidates stored checkpoints."""
    digest = hashlib.sha256(settings.model_dump_json(include=set(TrainingSettings.model_fields)).encode())
    for weights in start_weights:
        digest.update(WeightLayout.from_weights(weights).flatten(weights).data)
    for site in sites:
        meters = site.meters if site.meters and settings.privacy_unit == "household" else None
        array_names = (list(site.weather), list(site.forecast_weather), meters.ids if meters else None)
        digest.update(repr((site.info, site.start_s, site.step_s, array_names)).encode())
        if settings.mode == "federated" and site.info.owner_name != site.info.name:
            digest.update(repr(site.info.owner_name).encode())
        arrays = [site.power_kw, site.is_trainable, *site.weather.values()]
        arrays += [weather_forecast.values for weather_forecast in site.forecast_weather.values()]
        if meters:
            arrays.append(meters.power_kw)
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
