"""Local training and validation on the readings of one site, or on the pooled readings of several."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count

import numpy as np

from commonwatt.core.arrays import Floats, Ints, Weights
from commonwatt.core.lazy import lazy_property
from commonwatt.core.local_time import DAY_S
from commonwatt.core.metrics import compute_rmse
from commonwatt.core.series import SiteSeries
from commonwatt.model.optimizer import DEFAULT_MOMENTUM, run_optimizer_steps
from commonwatt.model.registry import Batch, SiteDataset, get_architecture
from commonwatt.settings import TrainingSettings

VALIDATION_FRACTION = 0.15
_MAX_VALIDATION_DAYS = 28
_MIN_DAYS_TO_VALIDATE = 5
_MAX_VALIDATION_CASES = 2048
_WARM_UP_STEPS = 4
_FINE_TUNING_MOMENTUM = 0.5
"""A round's few steps get further from pretrained weights with this momentum and without warm-up."""
_FINE_TUNING_RATE_SCALE = 0.7
_DAYS_PER_LOCAL_STEP = 16
"""For readings of 30 minutes or longer. Finer readings get more steps, up to twice as many."""
_MIN_LOCAL_STEPS = 3
_REFERENCE_HORIZON_COUNT = 64
_MAX_LEARNING_RATE_SCALE = 2


@dataclass(frozen=True)
class ValidationSet:
    """`actual_kw` [anchor, lead] holds the readings `leads` [anchor, lead] steps after `anchors`; NaN if unusable."""

    anchors: Ints
    leads: Ints
    actual_kw: Floats

    @property
    def has_targets(self) -> bool:
        return bool(np.isfinite(self.actual_kw).any())


class TrainingSplit:
    """One series, split in time: targets before `split_index` are for training, and the rest for validation."""

    def __init__(self, series: SiteSeries, settings: TrainingSettings) -> None:
        self.series, self.settings = series, settings
        self.horizon = settings.count_horizon_steps(series.step_s, series.info.name)
        trainable_indices, steps_per_day = np.flatnonzero(series.is_trainable), DAY_S // series.step_s
        held_out_count = min(int(VALIDATION_FRACTION * len(trainable_indices)), _MAX_VALIDATION_DAYS * steps_per_day)
        can_validate = len(trainable_indices) >= _MIN_DAYS_TO_VALIDATE * steps_per_day
        self.split_index = int(trainable_indices[-held_out_count]) if can_validate else series.end_index

    @lazy_property
    def examples(self) -> SiteDataset:
        return get_architecture(self.settings).build_dataset(self.series, self.settings, self.split_index)

    @lazy_property
    def sample_count(self) -> int:
        return self.examples.count_examples(0, self.split_index)

    @property
    def training_reading_count(self) -> int:
        return self.series.is_trainable[: self.split_index].sum()

    @lazy_property
    def validation_set(self) -> ValidationSet:
        """A fixed random sample of anchors, each with leads stratified over the horizon."""
        series, rng = self.series, np.random.default_rng(0)
        anchors = np.arange(max(self.split_index - 1, 0), series.end_index - 1)
        anchors = anchors[~np.isnan(series.power_kw[anchors])]
        anchors = np.sort(rng.permutation(anchors)[:_MAX_VALIDATION_CASES])
        leads_per_anchor = int(np.clip(_MAX_VALIDATION_CASES // max(len(anchors), 1), 1, self.horizon))
        offsets = rng.integers(self.horizon, size=(len(anchors), 1))
        leads = (np.arange(leads_per_anchor) * self.horizon + offsets) // leads_per_anchor + 1
        padded_kw = np.append(np.where(series.is_trainable, series.power_kw, np.nan), np.full(self.horizon, np.nan))
        return ValidationSet(anchors, leads, padded_kw[anchors[:, None] + leads])

    def predict_validation_kw(self, members: Sequence[Weights]) -> Floats:
        """Return the mean forecasts of `validation_set` as [member, anchor, lead]."""
        anchors, leads = self.validation_set.anchors, self.validation_set.leads
        return self.examples.predict(members, anchors, leads, anchors + 1)[..., 0]

    def count_local_steps(self, settings: TrainingSettings) -> int:
        """Return the steps of a round: at most `local_steps`, and fewer for short histories, to limit overfitting."""
        training_days = self.training_reading_count * self.series.step_s // DAY_S
        step_count = training_days * np.clip(1800 / self.series.step_s, 1, 2) // _DAYS_PER_LOCAL_STEP
        return min(max(int(step_count), _MIN_LOCAL_STEPS), settings.local_steps)

    def iter_batches(self, settings: TrainingSettings, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield one round's batches: `local_epochs` full passes if that is set, and otherwise one per local step."""
        if settings.local_epochs:
            epochs = (self.examples.iter_batches(0, self.split_index, rng) for _ in range(settings.local_epochs))
            return chain.from_iterable(epochs)
        return self.examples.iter_batches(0, self.split_index, rng, self.count_local_steps(settings))


class LocalTrainer:
    """Keeps no optimizer state, so a round's result depends only on the readings and the arguments of `train`."""

    def __init__(self, series: Sequence[SiteSeries], settings: TrainingSettings) -> None:
        self.settings = settings
        self.datasets = [TrainingSplit(site_series, settings) for site_series in series]

    @property
    def sample_count(self) -> int:
        return sum(split.sample_count for split in self.datasets)

    @property
    def has_validation_targets(self) -> bool:
        return any(split.validation_set.has_targets for split in self.datasets)

    def release_features(self) -> None:
        """Free the feature tables. They are recomputed on their next use."""
        for split in self.datasets:
            vars(split).pop("examples", None)

    def train(self, weights: Weights, round_number: int, settings: TrainingSettings | None = None) -> Weights:
        """Return `weights` after one round of local training. `round_number` starts at 1."""
        settings = settings or self.settings
        splits = [split for split in self.datasets if split.sample_count]
        name_hashes = [zlib.crc32(split.series.info.name.encode()) for split in splits]
        rng = np.random.default_rng([settings.seed, round_number, *name_hashes])
        batches = _interleave_batches(
            [split.iter_batches(settings, rng) for split in splits], [split.sample_count for split in splits], rng
        )
        learning_rates, momentum = self._iter_learning_rates(settings, round_number), DEFAULT_MOMENTUM
        if settings.anneal and not settings.local_epochs and get_architecture(settings).is_pretrained(settings):
            step_count = sum(split.count_local_steps(settings) for split in splits)
            learning_rates = self._iter_fine_tuning_rates(settings, round_number, step_count)
            momentum = _FINE_TUNING_MOMENTUM
        return run_optimizer_steps(
            get_architecture(settings).get_loss_function(settings),
            weights,
            zip(learning_rates, batches, strict=False),
            settings.proximal_mu,
            momentum,
        )

    def compute_validation_error(self, weights: Weights) -> float:
        """Return the validation RMSE over the readings' standard deviation, averaged over sites; NaN if no targets."""
        normalized_errors = []
        for split in self.datasets:
            if split.validation_set.has_targets:
                rmse_kw = compute_rmse(split.predict_validation_kw([weights])[0], split.validation_set.actual_kw)
                std_kw = np.nanstd(split.series.power_kw, dtype=np.float64)
                normalized_errors.append(rmse_kw / max(std_kw, 1e-6))
        return float(np.mean(normalized_errors)) if normalized_errors else np.nan

    def _iter_learning_rates(self, settings: TrainingSettings, round_number: int) -> Iterator[float]:
        """Yield each step's rate. `anneal` adds cosine decay over the rounds and linear warm-up within each."""
        rate = settings.learning_rate
        if settings.anneal:
            rate *= 1 if settings.local_epochs else self._compute_learning_rate_scale()
            rate *= _compute_cosine_decay((round_number - 1) / settings.rounds)
        return (rate * min(1, step / _WARM_UP_STEPS) if settings.anneal else rate for step in count(1))

    def _iter_fine_tuning_rates(
        self, settings: TrainingSettings, round_number: int, step_count: int
    ) -> Iterator[float]:
        """Yield each step's rate for pretrained weights. It decays within a run's last round too."""
        rate = _FINE_TUNING_RATE_SCALE * settings.learning_rate * self._compute_learning_rate_scale()
        for step in range(step_count):
            round_fraction = step / step_count if round_number == settings.rounds else 0
            yield rate * _compute_cosine_decay((round_number - 1 + round_fraction) / settings.rounds)

    def _compute_learning_rate_scale(self) -> float:
        """Scale by the root of the effective sample size, counted in horizons because errors within one correlate."""
        horizon_count = sum(split.training_reading_count / split.horizon for split in self.datasets)
        return min(float(np.sqrt(horizon_count / _REFERENCE_HORIZON_COUNT)), _MAX_LEARNING_RATE_SCALE)


def _compute_cosine_decay(progress: float) -> float:
    """Return a factor that falls from 1 to 0.1 as `progress` goes from 0 to 1."""
    return float(0.55 + 0.45 * np.cos(np.pi * np.clip(progress, 0, 1)))


def _interleave_batches(
    iterators: list[Iterator[Batch]], sample_counts: list[int], rng: np.random.Generator
) -> Iterator[Batch]:
    """Draw from `iterators` with probabilities proportional to `sample_counts`, until all are exhausted."""
    while iterators:
        index = rng.choice(len(iterators), p=np.divide(sample_counts, sum(sample_counts))) if len(iterators) > 1 else 0
        if (batch := next(iterators[index], None)) is None:
            del iterators[index], sample_counts[index]
        else:
            yield batch
