"""Settings of the training rounds: early stopping, client selection, aggregation and clustering."""

from typing import Annotated, Literal, Self, cast

from pydantic import BeforeValidator, Field, model_validator

from commonwatt.settings.base import SettingsSection

AggregationInputs = Literal["sum", "errors", "updates"]
"""What a strategy needs from a round: the sum, or each site's validation error and update, or each site's update."""

CUSTOM_AGGREGATION_PATTERN = r"^custom:(sum|errors|updates):\w{1,200}$"
"""The label of a user's strategy: its `AggregationInputs` and its class name."""

_AGGREGATION_INPUTS: dict[str, AggregationInputs] = {
    "fedavg": "sum",
    "fedadam": "sum",
    "adaptive": "errors",
    "median": "updates",
    "trimmed-mean": "updates",
}


class ClusterTrainingSettings(SettingsSection):
    """One cluster's overrides of the local training settings."""

    learning_rate: float | None = Field(None, gt=0, le=1)
    local_epochs: int | None = Field(None, ge=1, le=1000)
    local_steps: int | None = Field(None, ge=1, le=100_000)
    proximal_mu: float | None = Field(None, ge=0)


def _parse_cluster_training(value: object) -> object:
    """Parse `local_epochs=3;local_epochs=2,learning_rate=0.0005`, where semicolons separate the clusters."""
    if not isinstance(value, str):
        return value
    clusters = [[item.partition("=") for item in part.split(",") if item.strip()] for part in value.split(";")]
    return [{name.strip(): text.strip() for name, _, text in assignments} for assignments in clusters]


class FederationSettings(SettingsSection):
    """Federation"""

    mode: Literal["federated", "local", "central"] = Field(
        "federated", description="Train as a federation, each site alone, or on pooled readings."
    )
    rounds: int = Field(
        4, ge=1, le=100_000, description="Maximum number of rounds. Without pretrained weights, 8 by default."
    )
    patience: int = Field(
        2, ge=0, description="Stop after this many rounds without improvement; 0 disables early stopping."
    )
    tolerance: float = Field(
        0.001, ge=0, lt=1, description="Minimum relative decrease in validation error that counts as improvement."
    )
    quorum: float = Field(
        0.5, ge=0, le=1, description="Fraction of the selected sites that must reply, or the round is skipped."
    )
    aggregation: (
        Literal["fedavg", "fedadam", "adaptive", "median", "trimmed-mean"]
        | Annotated[str, Field(pattern=CUSTOM_AGGREGATION_PATTERN)]
    ) = Field(
        "fedavg", description="Strategy for aggregating the sites' updates, or your own as FILE.py:NAME or MODULE:NAME."
    )
    server_learning_rate: float | None = Field(
        None,
        gt=0,
        le=100,
        description="The coordinator's learning rate. By default 1, or 0.01 for fedadam; lower with --epsilon.",
    )
    trim: float = Field(0.2, ge=0, lt=0.5, description="Fraction of the sites that trimmed-mean drops at each end.")
    norm_limit: float = Field(
        4.0, ge=0, description="Clip or reject an update above this multiple of the typical norm; 0 disables the limit."
    )
    participation: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Fraction of the sites selected per round. By default all, or 50 in rotation if there are more.",
    )
    selection: Literal["random", "worst"] = Field(
        "random", description="Select sites at random, or those with the highest validation error."
    )
    site_dropout: float = Field(0.0, ge=0, lt=1, description="Simulated probability that a site misses a round.")
    top_k: float | None = Field(
        None, gt=0, le=1, description="Send only this fraction of each update, and add the residual to the next."
    )
    async_buffer: int | None = Field(
        None, ge=1, description="Asynchronous rounds: aggregate as soon as this many updates have arrived."
    )
    personalise_from: int | None = Field(
        None, ge=0, description="After this round, each site's adapter is private and only the encoder is shared."
    )
    clusters: int = Field(
        1, ge=1, le=100, description="Number of clusters of similar sites; each shares an initial adapter."
    )
    cluster_every: int = Field(20, ge=1, description="Number of rounds between reclusterings.")
    cluster_training: Annotated[
        tuple[ClusterTrainingSettings, ...] | None, BeforeValidator(_parse_cluster_training)
    ] = Field(None, description="Per-cluster overrides, such as 'local_epochs=3;local_epochs=2,learning_rate=0.0005'.")
    trace_errors: bool = Field(
        False, description="Record each site's validation error before and after every aggregation in summary.json."
    )

    @property
    def aggregation_inputs(self) -> AggregationInputs:
        return _AGGREGATION_INPUTS.get(self.aggregation) or cast(AggregationInputs, self.aggregation.split(":")[1])

    @model_validator(mode="after")
    def _validate_option_compatibility(self) -> Self:
        if 0 < self.norm_limit < 2:
            raise ValueError(
                f"--norm-limit {self.norm_limit:g} would reject typical updates; choose 2 or more, or 0 for no limit"
            )
        if self.cluster_training and len(self.cluster_training) > self.clusters:
            raise ValueError(
                f"--cluster-training has {len(self.cluster_training)} parts, more than --clusters {self.clusters}; "
                "raise --clusters"
            )
        if self.selection == "worst" and self.participation in (None, 1):
            raise ValueError("--selection worst has no effect while every site is selected; lower --participation")
        if self.async_buffer and self.personalise_from is not None:
            raise ValueError(
                "--async-buffer would mix updates from before and after --personalise-from; remove one of them"
            )
        return self
