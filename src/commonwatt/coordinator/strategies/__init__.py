"""Aggregation strategies, one per file. The names below are the interface for a user's strategy."""

from commonwatt.coordinator.strategies.base import AggregatedUpdate, AggregationStrategy, SiteUpdate
from commonwatt.coordinator.strategies.fedavg import FedAvg

__all__ = ["AggregatedUpdate", "AggregationStrategy", "FedAvg", "SiteUpdate"]
