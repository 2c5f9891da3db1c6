"""The interface between model architectures and the training and forecasting code, and the registry of them."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from commonwatt.core.arrays import Floats, Ints, Weights
from commonwatt.settings import TrainingSettings

if TYPE_CHECKING:
    from commonwatt.core.series import SiteSeries
    from commonwatt.model.daily_fits import DailyFits

ARCHITECTURE_MODULES = {
    "references": "commonwatt.model.references",
    "window": "commonwatt.model.window",
}
"""The `ModelArchitecture` for each value of the `network` setting. Each is imported on first use, as it loads JAX."""

MODEL_HISTORY_DAYS = 257
"""No network's inputs depend on readings more than this many days before an anchor."""

Batch = Mapping[str, Any]
LossFunction = Callable[[Mapping[str, Any], Batch], Any]
Scaler = dict[str, list[float]]
InputNames = dict[str, tuple[str, ...]]
"""For each input array of a network that has a feature axis, the names along that axis."""
TraceableForecast = tuple[Callable[[Weights, Batch], Any], dict[str, np.ndarray]]
"""A JAX function from one member's weights and inputs to kW as [lead, (mean, q10, q50, q90)], and those inputs."""


class LabeledAxis(NamedTuple):
    """The axis of a weight array whose length depends on the input names, with a unique label for each index."""

    axis: int
    labels: list[Hashable]


class LiveRequest(Protocol):
    """The arguments of `SiteDataset.predict` with the cached state that they need, for `start_live`."""

    def advance(self, series: "SiteSeries", anchors: Ints, leads: Ints, origins: Ints) -> "LiveRequest | None":
        """Return the request for one anchor of the same day, on a `series` that has only gained readings.

        `leads` have the same `find_live_knots`. The result is None if they need another state.
        """


class SiteDataset(Protocol):
    """One site's series as a network's inputs. All indices refer to the series' grid.

    An *anchor* is the index of the latest reading that a forecast may use. Its target is `anchor + lead`.
    """

    scaler: Scaler
    """Statistics fitted on the training period, which must be stored for forecasting."""
    daily_fits: "DailyFits"
    """The cache of what depends only on the network's inputs."""

    def count_examples(self, begin: int, end: int) -> int:
        """Count the examples whose targets lie in `begin:end`."""

    def iter_batches(
        self, begin: int, end: int, rng: np.random.Generator, batch_count: int | None = None
    ) -> Iterator[Batch]:
        """Yield `batch_count` random batches of those examples, by default one epoch. Their shape is fixed."""

    def predict(self, members: Sequence[Weights], anchors: Ints, leads: Ints, origins: Ints) -> Floats:
        """Return kW as [member, anchor, lead, (mean, q10, q50, q90)], for `leads` [anchor, lead] of at least 1.

        Leads exceed the horizon when readings are stale. An anchor is -1 if there is no reading yet. Weather
        forecasts are used if they were available at the start of the interval `origins[anchor]`.
        """

    def build_live_request(
        self, members: Sequence[Weights], anchors: Ints, leads: Ints, origins: Ints
    ) -> LiveRequest | None:
        """Load or fit the state for these arguments of `predict`. Return None if they need the whole series."""

    def build_traceable_forecast(self, anchor: int, leads: Ints, origin: int) -> TraceableForecast:
        """Return `predict` for one anchor as a JAX function and its inputs, for export."""


class NetworkCall(NamedTuple):
    """A dataset and the arguments of its `predict`."""

    dataset: SiteDataset
    members: Sequence[Weights]
    anchors: Ints
    leads: Ints
    origins: Ints

    def build_live_request(self) -> LiveRequest | None:
        return self.dataset.build_live_request(self.members, self.anchors, self.leads, self.origins)


class ModelArchitecture(Protocol):
    """The functions of a module in `ARCHITECTURE_MODULES`."""

    def initialize_weights(self, settings: TrainingSettings) -> Weights: ...

    def is_pretrained(self, settings: TrainingSettings) -> bool:
        """Return whether the initial weights are a trained model, usable as an ensemble member."""

    def get_input_names(self, settings: TrainingSettings) -> InputNames: ...

    def label_weight_axes(self, settings: TrainingSettings, input_names: InputNames) -> dict[str, LabeledAxis]:
        """Describe the weight arrays that depend on `input_names`, so that a run with fewer inputs can be migrated."""

    def get_loss_function(self, settings: TrainingSettings) -> LossFunction:
        """Return the function to minimize. Equal settings must give the same object, so that it is compiled once."""

    def build_dataset(
        self, series: "SiteSeries", settings: TrainingSettings, scaler: Scaler | int, first_anchor: int = -1
    ) -> SiteDataset:
        """`scaler` is a stored scaler, or the index before which to fit one. No anchor may precede `first_anchor`."""

    def start_live(self, requests: Sequence[Any]) -> list[Callable[[], Floats]]:
        """Start `SiteDataset.predict` for each `LiveRequest`, and return the functions that wait for the results."""


def get_architecture(settings: TrainingSettings) -> ModelArchitecture:
    return cast(ModelArchitecture, import_module(ARCHITECTURE_MODULES[settings.network]))


def initialize_weights(settings: TrainingSettings) -> Weights:
    return get_architecture(settings).initialize_weights(settings)
