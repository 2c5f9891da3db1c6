"""After the last round, a site trains its private ensemble members and validates them with the shared model."""

import numpy as np

from commonwatt.core.arrays import Floats, Weights
from commonwatt.core.metrics import compute_rmse, compute_skill
from commonwatt.model.blending import compute_ensemble_weights
from commonwatt.model.persistence import forecast_persistence
from commonwatt.model.registry import get_architecture, initialize_weights
from commonwatt.site.site_model import SiteModel
from commonwatt.site.trainer import LocalTrainer, TrainingSplit
from commonwatt.site.training_statistics import compute_training_statistics

_ROUNDS_BY_MEMBER = {"local": 3, "personal": 1}
_MIN_SHARED_GAIN = 0.005
"""A site trains no private member if `shared` has a validation RMSE that is this fraction below that of `start`."""
_MIN_PERSONAL_GAIN = 0.01
"""A site trains `local` if `personal` has a validation RMSE that is this fraction below the other members'."""
_MIN_START_GAIN = 0.02
"""A site also trains `local` if `start` has a validation RMSE that is this fraction below that of `shared`."""
_MAX_MEMBER_RMSE_RATIO = 1.25
"""A member is dropped if its validation RMSE exceeds this multiple of the best member's."""


class _MemberValidator:
    """Forecasts the validation set once for each member, by name."""

    def __init__(self, split: TrainingSplit) -> None:
        self.split = split
        self.forecasts_kw: dict[str, Floats] = {}

    def compute_rmse_kw(self, members: dict[str, Weights]) -> dict[str, float]:
        """Return each member's RMSE, which is infinite if its forecasts are not finite."""
        if new_names := [name for name in members if name not in self.forecasts_kw]:
            new_forecasts_kw = self.split.predict_validation_kw([members[name] for name in new_names])
            self.forecasts_kw.update(zip(new_names, new_forecasts_kw, strict=True))
        actual_kw = self.split.validation_set.actual_kw
        return {
            name: float(np.nan_to_num(compute_rmse(self.forecasts_kw[name], actual_kw), nan=np.inf, posinf=np.inf))
            for name in members
        }


def personalize_model(trainer: LocalTrainer, shared_weights: Weights, trains_baseline: bool = False) -> SiteModel:
    """Return the site's ensemble, which holds those of these members that are useful and pass validation.

    `shared` is `shared_weights`, `personal` is fine-tuned from them, `local` is trained from the initial weights, and
    `start` is the pretrained initial weights. With `trains_baseline`, the members that the ensemble omits are trained
    and scored too, so that the site can compare the federation with training alone.
    """
    (split,) = trainer.datasets
    series, validator = split.series, _MemberValidator(split)
    members, note = {"shared": shared_weights}, None
    omitted_members: dict[str, Weights] = {}
    if not trainer.sample_count:
        note = "Too few readings to train on: its forecasts come from the shared model."
    elif trainer.settings.personalise:
        members, omitted_members = _train_useful_members(trainer, validator, shared_weights)
        if trains_baseline:
            untrained_names = [name for name in _ROUNDS_BY_MEMBER if name not in members | omitted_members]
            omitted_members |= {name: _train_member(trainer, name, shared_weights) for name in untrained_names}
    scores: dict[str, float] = {}
    if split.validation_set.has_targets:
        members, scores = _validate_members(validator, members, omitted_members)
        if "shared" not in members:
            note = "The shared model failed this site's validation, so it is not used."
    elif note is None:
        note = "Too few readings to hold any out, so there is no validation error."
    held_out_from_s, trained_until_s = series.get_times_s(np.array([split.split_index, series.raw_end_index])).tolist()
    return SiteModel(
        info=series.info,
        step_s=series.step_s,
        trained_until_s=trained_until_s,
        members=members,
        scaler=split.examples.scaler,
        scores=scores,
        note=note,
        trained_from_s=series.start_s,
        held_out_from_s=held_out_from_s,
        conventions=series.conventions,
        statistics=compute_training_statistics(series),
        baseline=omitted_members.get("local"),
    )


def _train_useful_members(
    trainer: LocalTrainer, validator: _MemberValidator, shared_weights: Weights
) -> tuple[dict[str, Weights], dict[str, Weights]]:
    """Return the ensemble's candidates, and the trained members that validation predicts to add nothing."""
    settings, members = trainer.settings, {"shared": shared_weights}
    initial_weights, is_pretrained = initialize_weights(settings), get_architecture(settings).is_pretrained(settings)
    is_unchanged = all(np.array_equal(initial_weights[name], shared_weights[name]) for name in initial_weights)
    if is_pretrained and not is_unchanged:
        members["start"] = initial_weights
    is_selective = is_pretrained and settings.mode != "local" and trainer.has_validation_targets

    def has_gain(name: str, min_gain: float) -> bool:
        rmse_kw = validator.compute_rmse_kw(members)
        return len(rmse_kw) > 1 and rmse_kw.pop(name) < (1 - min_gain) * min(rmse_kw.values())

    omitted_members = {}
    if not (is_selective and has_gain("shared", _MIN_SHARED_GAIN)):
        is_shared_harmful = is_selective and has_gain("start", _MIN_START_GAIN)
        members["personal"] = _train_member(trainer, "personal", shared_weights)
        needs_local = not is_selective or is_shared_harmful or has_gain("personal", _MIN_PERSONAL_GAIN)
        if is_selective and not has_gain("personal", 0):
            omitted_members["personal"] = members.pop("personal")
        if needs_local:
            members["local"] = _train_member(trainer, "local", shared_weights)
    return dict(sorted(members.items())), omitted_members


def _train_member(trainer: LocalTrainer, name: str, shared_weights: Weights) -> Weights:
    weights = shared_weights if name == "personal" else initialize_weights(trainer.settings)
    round_count = _ROUNDS_BY_MEMBER[name]
    settings = trainer.settings.model_copy(
        update={"rounds": round_count, "proximal_mu": 0.0, "seed": trainer.settings.seed + round_count}
    )
    for round_number in range(1, round_count + 1):
        weights = trainer.train(weights, round_number, settings)
    return weights


def _validate_members(
    validator: _MemberValidator, members: dict[str, Weights], omitted_members: dict[str, Weights]
) -> tuple[dict[str, Weights], dict[str, float]]:
    """Return the `members` that pass validation, and the finite scores of their blend, persistence and every member."""
    split, validation = validator.split, validator.split.validation_set
    member_rmse_kw = validator.compute_rmse_kw(members | omitted_members)
    max_rmse_kw = _MAX_MEMBER_RMSE_RATIO * min(member_rmse_kw[name] for name in members)
    accepted = {name: weights for name, weights in members.items() if member_rmse_kw[name] <= max_rmse_kw}

    accepted_kw = np.stack([validator.forecasts_kw[name] for name in accepted])  # [member, anchor, lead]
    errors_kw = np.nan_to_num(accepted_kw - validation.actual_kw).reshape(len(accepted), -1).astype(np.float64)
    blend_kw = np.tensordot(compute_ensemble_weights(errors_kw @ errors_kw.T), accepted_kw, 1)
    blend_rmse_kw = compute_rmse(blend_kw, validation.actual_kw)
    persistence_kw = forecast_persistence(split.series, validation.anchors, validation.leads)
    persistence_rmse_kw = compute_rmse(persistence_kw, validation.actual_kw)
    scores = {
        "rmse_kw": blend_rmse_kw,
        "persistence_rmse_kw": persistence_rmse_kw,
        "skill": compute_skill(blend_rmse_kw, persistence_rmse_kw) if persistence_rmse_kw else 0.0,
        **{f"{name}_rmse_kw": rmse_kw for name, rmse_kw in member_rmse_kw.items()},
    }
    return accepted, {name: float(score) for name, score in scores.items() if np.isfinite(score)}
