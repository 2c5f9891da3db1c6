"""The default architecture: a network that weights reference forecasts computed from a site's recent history."""

from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from commonwatt.core.arrays import Weights
from commonwatt.core.series import SiteSeries
from commonwatt.model.references import feature_names, network
from commonwatt.model.references.dataset import ReferenceDataset
from commonwatt.model.references.live import start_live as start_live
from commonwatt.model.registry import InputNames, LabeledAxis, LossFunction, Scaler, SiteDataset
from commonwatt.settings import TrainingSettings

PRETRAINED_WEIGHTS_PATH = Path(__file__).with_name("pretrained.safetensors")


@cache
def _load_pretrained_weights() -> Weights:
    """Load the weights read-only, because all sites share one copy."""
    weights = load_file(PRETRAINED_WEIGHTS_PATH)
    for values in weights.values():
        values.flags.writeable = False
    return weights


def initialize_weights(settings: TrainingSettings) -> Weights:
    if settings.pretrained:
        return dict(_load_pretrained_weights())
    return network.sample_random_weights(np.random.default_rng(settings.seed))


def is_pretrained(settings: TrainingSettings) -> bool:
    return settings.pretrained


def get_input_names(settings: TrainingSettings) -> InputNames:
    return {
        "sequence": feature_names.SEQUENCE_CHANNEL_NAMES,
        "state": feature_names.STATE_NAMES,
        "references": feature_names.REFERENCE_NAMES,
        "ridge": tuple(feature_names.REFERENCE_GROUPS),
        "spreads": feature_names.SPREAD_NAMES,
        "context": feature_names.CONTEXT_NAMES,
    }


def label_weight_axes(settings: TrainingSettings, input_names: InputNames) -> dict[str, LabeledAxis]:
    return network.label_weight_axes(input_names)


def get_loss_function(settings: TrainingSettings) -> LossFunction:
    return network.compute_loss


def build_dataset(
    series: SiteSeries, settings: TrainingSettings, scaler: Scaler | int, first_anchor: int = -1
) -> SiteDataset:
    """`scaler` is unused: this architecture scales its inputs by rolling statistics."""
    horizon_steps = settings.count_horizon_steps(series.step_s, series.info.name)
    return ReferenceDataset(series, horizon_steps, settings.batch_size, first_anchor)
