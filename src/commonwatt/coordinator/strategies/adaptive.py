"""The feeder paper's aggregation by validation error and update norm, for which the paper gives no formula.

A site's weight is its sample count, divided by the factors by which its error and its norm exceed their medians.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from commonwatt.coordinator.strategies.base import AggregatedUpdate, AggregationStrategy, SiteUpdate
from commonwatt.core.arrays import Floats
from commonwatt.settings import TrainingSettings


class AdaptiveWeighting(AggregationStrategy):
    requires_site_errors = True

    def aggregate(
        self, updates: Iterable[SiteUpdate], max_update_count: int, settings: TrainingSettings
    ) -> AggregatedUpdate:
        sorted_updates = sorted(updates, key=lambda update: update.site)
        sample_counts = np.array([update.sample_count for update in sorted_updates])
        error_ratios = _compute_ratios_to_median([update.validation_error for update in sorted_updates])
        norm_ratios = _compute_ratios_to_median([update.norm for update in sorted_updates])
        site_weights = sample_counts / (error_ratios * norm_ratios)  # [site]
        weighted_mean = np.zeros(len(sorted_updates[0].values))  # [parameter]
        for site_weight, update in zip(site_weights / site_weights.sum(), sorted_updates, strict=True):
            weighted_mean += site_weight * update.values
        return AggregatedUpdate(weighted_mean)


def _compute_ratios_to_median(values: Sequence[float | None]) -> Floats:
    """Return each value over the median, or 1 for None. The floor of 1 removes any reward for understating a value."""
    nonzero_values = [value for value in values if value]
    median = np.median(nonzero_values) if nonzero_values else 1.0
    return np.maximum([(value or median) / median for value in values], 1)
