"""The forecast horizon, the model architecture and a site's local training."""

from datetime import timedelta
from typing import Literal

from pydantic import Field, field_validator

from commonwatt.errors import SettingsError
from commonwatt.settings.base import Duration, SettingsSection, format_duration

MAX_HORIZON = timedelta(hours=48)


class LearningSettings(SettingsSection):
    """Model"""

    horizon: Duration = Field(timedelta(hours=1), description="Forecast horizon, from one step to 48h.")
    seed: int = Field(0, ge=0, lt=2**32, description="Random seed, for reproducible runs. Privacy noise ignores it.")
    network: Literal["references", "window"] = Field(
        "references", description="The default network, or the papers' sliding-window networks."
    )
    pretrained: bool = Field(True, description="Initialise the default network with the bundled pretrained weights.")
    learning_rate: float = Field(6e-4, gt=0, le=1, description="Adam's learning rate at a site.")
    anneal: bool = Field(
        True, description="Scale the learning rate to the history, and decay it. Random weights also get a warm-up."
    )
    batch_size: int = Field(16, ge=1, le=4096, description="Sequences or windows per step.")
    local_epochs: int | None = Field(None, ge=1, le=1000, description="Passes over a site's data per round.")
    local_steps: int = Field(32, ge=1, le=100_000, description="Maximum steps per round, unless --local-epochs is set.")
    proximal_mu: float = Field(
        0.0, ge=0, description="FedProx: weight of the penalty on deviating from the shared weights."
    )
    personalise: bool = Field(
        True, description="After the last round, fit each site's private models and their ensemble."
    )

    @field_validator("horizon")
    @classmethod
    def _validate_horizon(cls, horizon: timedelta) -> timedelta:
        if not timedelta(0) < horizon <= MAX_HORIZON:
            raise ValueError("choose a horizon from one step to 48h")
        return horizon

    def count_horizon_steps(self, step_s: int, site: str) -> int:
        """Return the horizon in intervals of `step_s`, rounded up. `site` is only for the error message."""
        if self.horizon.total_seconds() < step_s:
            step = format_duration(timedelta(seconds=step_s))
            raise SettingsError(
                f"The horizon {format_duration(self.horizon)} is shorter than the {step} step of site {site!r}; "
                f"use --horizon {step} or more."
            )
        return -int(-self.horizon.total_seconds() // step_s)
