"""The papers' architecture: networks that map a sliding window of scaled readings to the next intervals."""

from collections.abc import Callable, Sequence

from commonwatt.core.arrays import Floats
from commonwatt.model.registry import InputNames, LiveRequest
from commonwatt.model.window.dataset import WindowDataset as build_dataset
from commonwatt.model.window.inputs import CHANNEL_NAMES
from commonwatt.model.window.network import get_loss_function, initialize_weights, label_weight_axes
from commonwatt.settings import TrainingSettings

__all__ = [
    "build_dataset",
    "get_input_names",
    "get_loss_function",
    "initialize_weights",
    "is_pretrained",
    "label_weight_axes",
    "start_live",
]


def start_live(requests: Sequence[LiveRequest]) -> list[Callable[[], Floats]]:
    """This architecture's datasets build no live requests."""
    return []


def is_pretrained(settings: TrainingSettings) -> bool:
    return False


def get_input_names(settings: TrainingSettings) -> InputNames:
    return {"windows": CHANNEL_NAMES[settings.window_inputs]}
