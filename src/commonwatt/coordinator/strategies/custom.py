"""Strategies that users supply.

Only `register_aggregation_option` imports code, and only for a caller's own option. Settings, and hence stored runs and
messages, hold the label `custom:INPUTS:CLASS`, which cannot be imported.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from commonwatt.coordinator.state import AdamMoments
from commonwatt.coordinator.strategies.base import AggregatedUpdate, AggregationStrategy, SiteUpdate
from commonwatt.coordinator.strategies.fedavg import FedAvg
from commonwatt.coordinator.strategies.registry import register_strategy
from commonwatt.core.arrays import Floats
from commonwatt.core.imports import import_object
from commonwatt.errors import FederationError, SettingsError
from commonwatt.settings import TrainingSettings
from commonwatt.settings.federation import CUSTOM_AGGREGATION_PATTERN, AggregationInputs


def register_aggregation_option(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with a user's strategy, given as an object, a class or `MODULE:NAME`, replaced by its label."""
    value = options.get("aggregation", "")
    if isinstance(value, str) and (":" not in value or re.fullmatch(CUSTOM_AGGREGATION_PATTERN, value)):
        return options
    try:
        strategy = import_object(value) if isinstance(value, str) else value
        if isinstance(strategy, type) and issubclass(strategy, AggregationStrategy):
            strategy = strategy()
    except (ImportError, AttributeError, OSError, SyntaxError, TypeError, ValueError) as error:
        raise SettingsError(
            f"Cannot load --aggregation {value} ({error}); "
            "give FILE.py:NAME or MODULE:NAME of a strategy object, or of a class that takes no arguments."
        ) from None
    if not isinstance(strategy, AggregationStrategy):
        raise SettingsError(
            f"--aggregation {value} is not a strategy; subclass commonwatt.coordinator.strategies.AggregationStrategy."
        )
    label = f"custom:{_infer_inputs(strategy)}:{type(strategy).__name__}"
    register_strategy(label, _CheckedStrategy(strategy))
    return options | {"aggregation": label}


def _infer_inputs(strategy: AggregationStrategy) -> AggregationInputs:
    """The secure sum bypasses `aggregate`, so a sum suffices only for a strategy that inherits that of `FedAvg`."""
    if strategy.requires_site_errors:
        return "errors"
    return "sum" if type(strategy).aggregate is FedAvg.aggregate else "updates"


class _CheckedStrategy(AggregationStrategy):
    """Passes the updates as a list sorted by site, and rejects results that would corrupt the shared weights."""

    def __init__(self, strategy: AggregationStrategy) -> None:
        self._strategy = strategy
        self.default_learning_rate = strategy.default_learning_rate

    def aggregate(
        self, updates: Iterable[SiteUpdate], max_update_count: int, settings: TrainingSettings
    ) -> AggregatedUpdate:
        sorted_updates = sorted(updates, key=lambda update: update.site)
        shape = sorted_updates[0].values.shape
        result = self._strategy.aggregate(sorted_updates, max_update_count, settings)
        if not isinstance(result, AggregatedUpdate):
            result = AggregatedUpdate(result)
        return result._replace(values=self._validate_vector("aggregate", result.values, shape))

    def compute_step(self, update: Floats, moments: AdamMoments | None) -> tuple[Floats, AdamMoments | None]:
        step, next_moments = self._strategy.compute_step(update, moments)
        return self._validate_vector("compute_step", step, update.shape), next_moments

    def compute_error_ratio(self, errors: Floats, best_errors: Floats) -> float:
        return self._strategy.compute_error_ratio(errors, best_errors)

    def _validate_vector(self, method_name: str, values: Floats, expected_shape: tuple[int, ...]) -> Floats:
        if np.shape(values) != expected_shape or not np.isfinite(values).all():
            raise FederationError(
                f"{type(self._strategy).__name__}.{method_name} returned non-finite values or the wrong shape "
                f"{np.shape(values)}; return finite values of shape {expected_shape}."
            )
        return np.asarray(values)
