"""The aggregation strategies by their `--aggregation` name."""

from commonwatt.coordinator.strategies.adaptive import AdaptiveWeighting
from commonwatt.coordinator.strategies.base import AggregationStrategy
from commonwatt.coordinator.strategies.fedadam import FedAdam
from commonwatt.coordinator.strategies.fedavg import FedAvg
from commonwatt.coordinator.strategies.median import Median
from commonwatt.coordinator.strategies.trimmed_mean import TrimmedMean
from commonwatt.errors import SettingsError
from commonwatt.settings import TrainingSettings

STRATEGIES: dict[str, AggregationStrategy] = {
    "fedavg": FedAvg(),
    "fedadam": FedAdam(),
    "adaptive": AdaptiveWeighting(),
    "median": Median(),
    "trimmed-mean": TrimmedMean(),
}
_custom_strategies: dict[str, AggregationStrategy] = {}


def register_strategy(label: str, strategy: AggregationStrategy) -> None:
    _custom_strategies[label] = strategy


def get_strategy(settings: TrainingSettings) -> AggregationStrategy:
    strategy = STRATEGIES.get(settings.aggregation) or _custom_strategies.get(settings.aggregation)
    if strategy is None:
        class_name = settings.aggregation.rpartition(":")[2]
        raise SettingsError(
            f"The earlier run used the strategy {class_name}, and stored settings never load code; "
            f"pass --aggregation FILE.py:{class_name} again, or a built-in strategy."
        )
    return strategy
