"""Training that starts from an earlier run: the settings, weights and privacy cost that it inherits."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from commonwatt.coordinator.deployment.inherited_settings import select_inherited_values
from commonwatt.core.arrays import Weights
from commonwatt.core.weight_layout import WeightLayout
from commonwatt.errors import SettingsError
from commonwatt.model.registry import initialize_weights
from commonwatt.privacy.mechanism import compose_guarantees
from commonwatt.settings import Settings, TrainingSettings, load_setting_values
from commonwatt.site.site_model import SiteModel
from commonwatt.training.run import Run


def resolve_inherited_settings(
    start_run: Run, preset: str | None, config: Path | str | None, overrides: dict[str, Any]
) -> Settings:
    """Return the settings of `start_run`, overridden by `preset`, `config` and `overrides`."""
    preset_values, file_values = load_setting_values(preset, config)
    given_values = preset_values | file_values | overrides
    input_values = start_run.settings.model_dump()
    training_settings = TrainingSettings.from_values(**TrainingSettings.pop_fields(input_values))
    inherited_values = select_inherited_values(training_settings, given_values, has_preset=bool(preset_values))
    if training_settings.epsilon is None:  # The stored value is a resolved default, which a new epsilon must change.
        inherited_values.pop("secure_sum", None)
    settings = Settings.from_values(**input_values | inherited_values | given_values)
    _check_start_run(start_run, settings)
    return settings


def get_site_start_weights(start_run: Run) -> dict[str, Weights]:
    """Return, by site, the weights from which a run in local mode continues. Other runs have only shared weights."""
    if start_run.shared is not None:
        return {}
    return {name: model.members["shared"] for name, model in start_run.sites.items() if "shared" in model.members}


def add_start_run_history(run: Run, start_run: Run) -> Run:
    """Return `run` with a privacy guarantee and training periods that cover the readings behind `start_run` too."""
    summary = run.summary
    if summary.privacy and start_run.summary.privacy:
        summary = summary.model_copy(update={"privacy": compose_guarantees(start_run.summary.privacy, summary.privacy)})
    sites = {
        name: _extend_training_period(model, start_run.sites[name]) if name in start_run.sites else model
        for name, model in run.sites.items()
    }
    return replace(run, sites=sites, summary=summary)


def _extend_training_period(model: SiteModel, start_model: SiteModel) -> SiteModel:
    return replace(
        model,
        trained_until_s=max(model.trained_until_s, start_model.trained_until_s),
        held_out_from_s=max(filter(None, (model.held_out_from_s, start_model.held_out_from_s)), default=None),
    )


def _check_start_run(start_run: Run, settings: Settings) -> None:
    if start_run.shared is None and settings.mode != "local":
        raise SettingsError(
            "The --start-from run was trained with --mode local and has no shared weights; "
            f"omit --start-from or --mode {settings.mode}."
        )
    if settings.mode == "federated" and settings.has_noise and start_run.summary.privacy is None:
        raise SettingsError(
            "The --start-from run had no noise, so no privacy guarantee would cover weights that start from it; "
            "omit --start-from or the noise."
        )
    start_layout, layout = (WeightLayout.from_weights(initialize_weights(s)) for s in (start_run.settings, settings))
    if start_layout.shapes != layout.shapes:
        raise SettingsError(
            "The --start-from run has different weight shapes; omit --start-from or the network options."
        )
