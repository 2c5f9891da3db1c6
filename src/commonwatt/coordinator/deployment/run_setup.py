"""Chooses the settings and the run for `coordinator start`: an interrupted run, or a new one from the last model."""

import logging
from pathlib import Path
from typing import Any

from commonwatt.coordinator.deployment.inherited_settings import select_inherited_values
from commonwatt.coordinator.deployment.run_store import RunStore, StoredRun
from commonwatt.coordinator.state import CoordinatorState, create_initial_state, skip_round
from commonwatt.coordinator.strategies.custom import register_aggregation_option
from commonwatt.coordinator.strategies.registry import get_strategy
from commonwatt.core.arrays import Weights
from commonwatt.core.weight_layout import WeightLayout
from commonwatt.errors import FederationError, SettingsError
from commonwatt.model.registry import initialize_weights
from commonwatt.settings import Settings, TrainingSettings, load_setting_values
from commonwatt.settings.base import format_option_name
from commonwatt.settings.inputs import InputSettings

log = logging.getLogger("commonwatt.coordinator")


def resolve_deployment_settings(
    preset: str | None = None,
    config: Path | None = None,
    previous_settings: TrainingSettings | None = None,
    **overrides: Any,
) -> TrainingSettings:
    """Resolve settings as `train` does, but with the secure sum on by default and without the sites' input settings.

    Settings that `preset`, `config` and `overrides` omit are inherited from `previous_settings`.
    """
    preset_values, file_values = load_setting_values(preset, config)
    given_values = preset_values | file_values | register_aggregation_option(overrides)
    inherited_values = {}
    if previous_settings:
        inherited_values = select_inherited_values(previous_settings, given_values, has_preset=bool(preset_values))
    if inherited_values:
        options = ", ".join(f"{format_option_name(name)} {value}" for name, value in inherited_values.items())
        log.info("Keeping the last run's %s; --reset-settings restores the defaults", options)
    values = Settings.from_values(**inherited_values | given_values).model_dump(exclude=set(InputSettings.model_fields))
    if values["mode"] != "federated":
        raise SettingsError(f"--mode {values['mode']} needs no coordinator; use commonwatt train.")
    settings = TrainingSettings.from_values(**values | {"secure_sum": values["secure_sum"] is not False})
    get_strategy(settings)  # Raises for a user's strategy that is inherited but not loaded.
    return settings


def resume_or_create_run(
    run_store: RunStore, settings: TrainingSettings, *, fresh: bool = False, abandon: bool = False
) -> tuple[StoredRun, CoordinatorState]:
    """Resume the unfinished run, which must have the same `settings`, or else create a run.

    With `fresh`, a new run does not start from the last model. With `abandon`, an unfinished run is discarded.
    """
    latest_run = run_store.find_latest()
    if latest_run is None or latest_run.is_closed:
        return run_store.add(settings), create_initial_state(
            settings, _select_initial_weights(run_store, settings, fresh)
        )
    state = None if abandon else latest_run.load_state()
    if state and state.settings == settings:
        log.info("Resuming run %d after round %d", latest_run.number, state.round)
        return latest_run, skip_round(state)
    if state and state.round:
        changed_name = next(name for name, value in settings if value != getattr(state.settings, name))
        raise SettingsError(
            f"Run {latest_run.number} is unfinished and has a different {format_option_name(changed_name)} "
            f"({state.plan.settings[changed_name]}); omit that option to resume it, or add --abandon."
        )
    return latest_run.reset(settings), create_initial_state(
        settings, _select_initial_weights(run_store, settings, fresh)
    )


def load_last_completed_run(run_store: RunStore) -> tuple[StoredRun, CoordinatorState]:
    run = run_store.find_latest_closed()
    state = run.load_state() if run else None
    if run is None or state is None:
        raise FederationError("No run has finished, so there is no model to deliver; run without --deliver.")
    return run, state


def _select_initial_weights(run_store: RunStore, settings: TrainingSettings, fresh: bool) -> Weights:
    """Return the last completed run's weights if they fit `settings`, or else the network's initial weights."""
    initial_weights = initialize_weights(settings)
    if fresh or run_store.find_latest_closed() is None:
        return initial_weights
    last_run, last_state = load_last_completed_run(run_store)
    if last_state.shapes != WeightLayout.from_weights(initial_weights).shapes:
        log.warning("Run %d has different weight shapes, so this run starts from the initial weights", last_run.number)
        return initial_weights
    if settings.has_noise and not last_state.settings.has_noise:
        log.warning(
            "Run %d had no noise, so this run starts from the initial weights to keep its privacy guarantee",
            last_run.number,
        )
        return initial_weights
    log.info("Starting from the model of run %d", last_run.number)
    return last_state.shared
