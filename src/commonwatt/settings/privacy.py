"""Differential privacy, the secure sum, and a site's policy."""

import math
from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, model_validator

from commonwatt.settings.base import SettingsSection
from commonwatt.settings.federation import FederationSettings

PrivacyUnit = Literal["site", "household"]

MIN_COHORT = 3
MAX_SITES_PER_ROUND = 50

NOISE_MULTIPLIER_BY_MODE = {"none": None, "moderate": 0.1, "strong": 1.0}
"""The noise multiplier of each of the feeder paper's modes, for which it gives no values."""


class PrivacySettings(FederationSettings):
    """Privacy"""

    epsilon: float | None = Field(None, ge=1e-3, le=1e6, description="Privacy budget of this run; sets the noise.")
    delta: float = Field(1e-5, ge=1e-15, le=0.1, description="Probability that the epsilon guarantee fails.")
    protect: PrivacyUnit | None = Field(None, description="The privacy unit: each site (default) or each household.")
    clip_norm: float | None = Field(None, ge=1e-9, le=1e6, description="Maximum L2 norm of an update.")
    noise_multiplier: float | None = Field(
        None, ge=1e-6, le=1e6, description="Noise standard deviation divided by sensitivity; replaces --epsilon."
    )
    noise: Literal["none", "moderate", "strong"] = Field(
        "none", description="A noise multiplier by name: moderate is 0.1 and strong is 1."
    )
    household_groups: int = Field(16, ge=1, le=1024, description="Groups into which a site's meters are hashed.")
    group_steps: int = Field(2, ge=1, le=1000, description="Steps per round for each group of households.")
    secure_sum: bool | None = Field(
        None, description="Reveal only the sum of the updates. By default on across machines and with --epsilon."
    )
    secure_dropout: float = Field(
        0.25, ge=0, lt=0.5, description="Fraction of the sites that may drop out during a secure sum."
    )
    colluders: int = Field(1, ge=1, le=50, description="Number of owners that may collude with the coordinator.")
    min_cohort: int | None = Field(
        None, ge=2, le=50, description="Minimum owners in a secure sum. Each site has a minimum too, 3 by default."
    )

    @property
    def has_noise(self) -> bool:
        return self.epsilon is not None or self.noise_multiplier is not None or self.noise != "none"

    @property
    def privacy_unit(self) -> PrivacyUnit:
        return self.protect or "site"

    @property
    def requires_site_errors(self) -> bool:
        """Whether the coordinator acts on individual sites' validation errors."""
        return self.aggregation_inputs == "errors" or self.selection == "worst"

    def count_selected_sites(self, site_count: int) -> int:
        """Return how many of `site_count` sites a round selects.

        `MAX_SITES_PER_ROUND` does not apply with noise, which every further site dilutes, or to asynchronous rounds,
        which wait for no particular site.
        """
        if self.participation is not None:
            return max(math.floor(self.participation * site_count + 0.5), 1)
        return site_count if self.has_noise or self.async_buffer else min(site_count, MAX_SITES_PER_ROUND)

    def count_required_owners(self, default_min_cohort: int = MIN_COHORT) -> int:
        """Return the minimum number of owners in a secure sum: at least two besides the colluders.

        The one exception is a sum of two with `colluders=1`, which each site must allow with `min_cohort=2`.
        """
        return max(self.min_cohort or default_min_cohort, self.colluders + 2 if self.colluders > 1 else 2)

    def to_single_party(self, mode: Literal["local", "central"]) -> Self:
        """Return a copy for `mode`, with the privacy and federation settings reset except for early stopping."""
        preserved = {"rounds", "patience", "tolerance", "trace_errors"}
        defaults = {
            name: field.default for name, field in PrivacySettings.model_fields.items() if name not in preserved
        }
        return self.model_copy(update=defaults | {"mode": mode})

    @model_validator(mode="after")
    def _validate_privacy_options(self) -> Self:
        if (self.epsilon is not None) + (self.noise_multiplier is not None) + (self.noise != "none") > 1:
            raise ValueError("--epsilon, --noise-multiplier and --noise each set the noise; use only one of them")
        if self.protect and not self.has_noise:
            raise ValueError("--protect has no effect without noise; add --epsilon")
        if self.mode == "central" and self.has_noise:
            raise ValueError("--mode central pools the readings, so noise gives no privacy; use --mode federated")
        if self.mode == "federated" and (conflict := next(self._iter_conflicts(), None)):
            raise ValueError(conflict)
        return self

    def _iter_conflicts(self) -> Iterator[str]:
        """Yield a message for each option that needs per-site data which the privacy settings withhold."""
        protects_households = self.has_noise and self.privacy_unit == "household"
        if self.has_noise and self.trace_errors:
            yield "--trace-errors would send validation errors that no noise covers; remove one of the two"
        if self.epsilon is not None or protects_households:
            protection = "--protect household" if protects_households else "a privacy budget"
            for requirement in self._iter_statistic_requirements():
                yield f"{requirement}, which {protection} keeps at the site; remove one of the two"
        if protects_households and self.personalise_from is not None:
            yield (
                "--personalise-from fits an adapter on the whole site, through which one household would affect every "
                "group's update; remove it, since sites personalise after the last round anyway"
            )
        if self.secure_sum or (self.secure_sum is None and self.epsilon is not None):
            for requirement in (*self._iter_statistic_requirements(), *self._iter_update_requirements()):
                yield f"{requirement}, which the secure sum hides; remove it or add --no-secure-sum"

    def _iter_statistic_requirements(self) -> Iterator[str]:
        """Describe each enabled option that makes the coordinator act on unnoised per-site statistics."""
        if self.aggregation_inputs == "errors":
            yield f"--aggregation {self.aggregation.rpartition(':')[2]} needs each site's validation error"
        if self.selection == "worst":
            yield "--selection worst needs each site's validation error"
        if self.clusters > 1:
            yield "--clusters needs each site's heterogeneity metrics"

    def _iter_update_requirements(self) -> Iterator[str]:
        """Describe each enabled option that needs the sites' individual replies instead of their sum."""
        if self.aggregation_inputs == "updates":
            yield f"--aggregation {self.aggregation.rpartition(':')[2]} needs each site's update"
        if self.top_k is not None:
            yield "--top-k needs each site's selected indices"
        if self.async_buffer is not None:
            yield "--async-buffer needs each update as it arrives"
        if self.trace_errors:
            yield "--trace-errors needs each site's validation error"


class SitePolicy(SettingsSection):
    """Site policy"""

    max_epsilon: float | None = Field(None, gt=0, description="Maximum total epsilon over all runs of this site.")
    max_delta: float = Field(1e-5, ge=1e-15, le=0.1, description="The delta at which --max-epsilon is evaluated.")
    max_epsilon_unit: PrivacyUnit = Field("household", description="The privacy unit of --max-epsilon.")
    count_unnoised_runs: bool = Field(
        True, description="Count an earlier run without noise as an unlimited epsilon under --max-epsilon."
    )
    require_secure_sum: bool = Field(True, description="Send updates only into a secure sum.")
    min_cohort: int = Field(MIN_COHORT, ge=2, le=50, description="Minimum owners in a sum that includes this site.")
    min_colluders: int | None = Field(
        None, ge=1, le=50, description="Colluding owners that a secure sum must tolerate. 1 unless --min-cohort is 2."
    )
    roster: str | None = Field(None, description="Expected roster fingerprint, verified with the other sites.")

    @property
    def min_owner_count(self) -> int:
        """The minimum number of owners in a sum. Colluders can subtract their inputs, so two others must remain."""
        return max(self.min_cohort, (self.min_colluders or 0) + 2)
