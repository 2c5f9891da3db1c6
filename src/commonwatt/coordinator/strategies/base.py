"""The interface between the round loop and an aggregation strategy."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from commonwatt.coordinator.state import AdamMoments
from commonwatt.core.arrays import Floats
from commonwatt.settings import TrainingSettings


class SiteUpdate(NamedTuple):
    site: str
    values: Floats
    """The change to the shared weights, shape [parameter], already scaled down if the update is stale."""
    sample_count: int
    norm: float
    """The L2 norm of the update as it was sent."""
    validation_error: float | None


class AggregatedUpdate(NamedTuple):
    values: Floats
    """Shape [parameter]."""
    shrunk_sites: tuple[str, ...] = ()
    """The sites whose updates were scaled down for exceeding `norm_limit`."""


class AggregationStrategy(ABC):
    """Combines a round's updates into one step. Stateless: the optimizer state is passed in and returned."""

    default_learning_rate = 1.0
    """Applies when `server_learning_rate` is not set."""
    requires_site_errors = False
    """Whether `aggregate` reads `SiteUpdate.validation_error`, which a privacy budget withholds."""

    @abstractmethod
    def aggregate(
        self, updates: Iterable[SiteUpdate], max_update_count: int, settings: TrainingSettings
    ) -> AggregatedUpdate:
        """Combine `updates`, of which there are between 1 and `max_update_count`.

        They are yielded as they arrive. The method must consume all of them, and its result must not depend on their
        order. It is not called under the secure sum, which yields only the mean weighted by sample count.
        """

    def compute_step(self, update: Floats, moments: AdamMoments | None) -> tuple[Floats, AdamMoments | None]:
        """Return the step for a learning rate of 1, and the optimizer state for the next round."""
        return update, None

    def compute_error_ratio(self, errors: Floats, best_errors: Floats) -> float:
        """Return the validation error of the current weights relative to that of the best weights.

        Both arrays are positive, with shape [site] or [cohort]. The ratio decides early stopping and rollback.
        """
        return float(errors.sum() / best_errors.sum())
