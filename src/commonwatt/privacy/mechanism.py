"""The Gaussian mechanism that a run's settings define, and its privacy guarantee."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.core.records import Record
from commonwatt.privacy.accounting import calibrate_noise_multiplier, compute_epsilon
from commonwatt.privacy.randomness import sample_gaussian
from commonwatt.settings.privacy import NOISE_MULTIPLIER_BY_MODE, PrivacySettings, PrivacyUnit

PAPER_CLIP_NORM = 1.0
BUDGET_CLIP_NORM = 0.2
_MAX_MEANINGFUL_EPSILON = 20


class PrivacyGuarantee(Record):
    epsilon: float
    delta: float
    unit: PrivacyUnit
    clip_norm: float
    sensitivity: float
    noise_std: float
    """A lower bound on the noise in any revealed sum, even for a coordinator with colluding sites."""
    noise_multiplier: float
    releases: int
    inherited_mu: float = 0.0
    """The GDP parameter of the runs from which this one started. `epsilon` and `unit` cover them too."""

    @property
    def mu(self) -> float:
        return math.hypot(self.inherited_mu, math.sqrt(self.releases) / self.noise_multiplier)

    def describe(self) -> str:
        epsilon_text = f"{self.epsilon:,.0f}" if self.epsilon >= 1000 else f"{self.epsilon:.4g}"
        description = (
            f"Each {self.unit} is protected with epsilon {epsilon_text} at delta {self.delta:g}: "
            f"{self.releases} releases with noise multiplier {self.noise_multiplier:.3g}"
            f"{', plus those of the run that it started from' if self.inherited_mu else ''}."
        )
        if self.epsilon > _MAX_MEANINGFUL_EPSILON:
            description += " An epsilon this large guarantees nothing in practice."
        return description


@dataclass(frozen=True)
class GaussianMechanism:
    """Adds Gaussian noise to a site's sum of `term_count` clipped updates."""

    clip_norm: float
    term_count: int
    noise_multiplier: float
    has_side_values: bool
    """Whether a validation error or clustering features are released too, scaled to a range of one clip norm."""

    @property
    def sensitivity(self) -> float:
        # Neighboring datasets replace a term rather than remove it, so it can move by twice the clip norm.
        return math.hypot(2 * self.clip_norm, self.clip_norm * self.has_side_values)

    @property
    def noise_std(self) -> float:
        return self.noise_multiplier * self.sensitivity

    def release(
        self, clipped_sum: Floats, side_values: Sequence[float], noise_shares: int, key: bytes
    ) -> tuple[Floats, list[float]]:
        """Return the noised mean of the terms, and the noised `side_values`, which are clipped to [0, 1].

        The noise is drawn from `key`, with variance `noise_std**2 / noise_shares`.
        """
        size = len(clipped_sum)
        side_scale = self.clip_norm / math.sqrt(len(side_values) or 1)
        exact = np.concatenate([clipped_sum, side_scale * np.clip(side_values, 0, 1)])
        noised = exact + self.noise_std / math.sqrt(noise_shares) * sample_gaussian(key, len(exact))
        return noised[:size] / self.term_count, np.clip(noised[size:] / side_scale, 0, 1).tolist()


def build_mechanism(settings: PrivacySettings) -> GaussianMechanism | None:
    """Return the mechanism of `settings`, or None if they add no noise."""
    if settings.epsilon is not None:
        multiplier: float | None = calibrate_noise_multiplier(settings.epsilon, settings.delta, settings.rounds)
    else:
        multiplier = settings.noise_multiplier or NOISE_MULTIPLIER_BY_MODE[settings.noise]
    if multiplier is None:
        return None
    return GaussianMechanism(
        clip_norm=settings.clip_norm or (PAPER_CLIP_NORM if settings.epsilon is None else BUDGET_CLIP_NORM),
        term_count=settings.household_groups if settings.privacy_unit == "household" else 1,
        noise_multiplier=multiplier,
        has_side_values=settings.clusters > 1 or settings.requires_site_errors,
    )


def compute_guarantee(settings: PrivacySettings, release_count: int) -> PrivacyGuarantee | None:
    """Return the guarantee after `release_count` releases, or None if `settings` add no noise."""
    mechanism = build_mechanism(settings)
    if mechanism is None:
        return None
    return PrivacyGuarantee(
        epsilon=compute_epsilon(settings.delta, math.sqrt(release_count) / mechanism.noise_multiplier),
        delta=settings.delta,
        unit=settings.privacy_unit,
        clip_norm=mechanism.clip_norm,
        sensitivity=mechanism.sensitivity,
        noise_std=mechanism.noise_std,
        noise_multiplier=mechanism.noise_multiplier,
        releases=release_count,
    )


def compose_guarantees(earlier: PrivacyGuarantee, later: PrivacyGuarantee) -> PrivacyGuarantee:
    """Return the guarantee of both runs together. Protection of a site implies that of its households."""
    unit = later.unit if later.unit == earlier.unit else "household"
    composed = later.model_copy(update={"inherited_mu": earlier.mu, "unit": unit})
    return composed.model_copy(update={"epsilon": compute_epsilon(composed.delta, composed.mu)})
