"""The settings that a new run inherits from the coordinator's previous run."""

from collections.abc import Mapping
from typing import Any

from commonwatt.settings import TrainingSettings
from commonwatt.settings.presets import PRESETS
from commonwatt.settings.window_network import WindowArchitectureSettings

_NOISE_SETTINGS = {"epsilon", "noise_multiplier", "noise"}


def select_inherited_values(
    previous_settings: TrainingSettings, given_values: Mapping[str, Any], *, has_preset: bool
) -> dict[str, Any]:
    """Return the non-default values of `previous_settings` that `given_values` neither set nor supersede."""
    superseded_names = set(given_values)
    if has_preset:
        superseded_names.update(*PRESETS.values())
    if superseded_names & _NOISE_SETTINGS:
        superseded_names |= _NOISE_SETTINGS
    if given_values.get("noise") == "none" and not given_values.keys() & {"epsilon", "noise_multiplier"}:
        superseded_names.add("protect")
    if given_values.get("network", "window") != "window":
        superseded_names.update(WindowArchitectureSettings.model_fields)
    if "local_steps" in given_values:
        superseded_names.add("local_epochs")
    default_values = TrainingSettings.from_values(secure_sum=True).model_dump(mode="json")
    default_values["rounds"] = previous_settings.default_round_count
    return {
        name: value
        for name, value in previous_settings.model_dump(mode="json").items()
        if name not in superseded_names and value != default_values[name]
    }
