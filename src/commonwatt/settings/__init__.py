"""The typed settings model shared by command-line options, TOML files, presets and keyword arguments."""

import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from commonwatt.core.output_guard import register_input
from commonwatt.errors import SettingsError
from commonwatt.settings.federation import FederationSettings
from commonwatt.settings.inputs import InputSettings
from commonwatt.settings.learning import LearningSettings
from commonwatt.settings.presets import PRESETS
from commonwatt.settings.privacy import PrivacySettings
from commonwatt.settings.window_network import WindowSettings


class TrainingSettings(PrivacySettings, FederationSettings, WindowSettings, LearningSettings):
    """The settings that a coordinator shares with its sites."""

    @property
    def default_round_count(self) -> int:
        """Random initial weights need twice the rounds of pretrained ones."""
        is_pretrained = self.pretrained and self.network == "references"
        return FederationSettings.model_fields["rounds"].default * (1 if is_pretrained else 2)

    @model_validator(mode="after")
    def _resolve_rounds(self) -> Self:
        if "rounds" not in self.model_fields_set:
            vars(self)["rounds"] = self.default_round_count  # The model is frozen.
        return self


class Settings(TrainingSettings, InputSettings):
    """All settings of `train`."""


def resolve_settings(preset: str | None = None, config: Path | str | None = None, **overrides: Any) -> Settings:
    """Merge settings: `overrides` take precedence over the TOML file `config`, and that over `preset`."""
    preset_values, file_values = load_setting_values(preset, config)
    return Settings.from_values(**preset_values | file_values | overrides)


def load_setting_values(preset: str | None, config: Path | str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the unvalidated values of the preset, which `config` may name, and those of the TOML file `config`."""
    file_values = _read_toml(Path(config)) if config else {}
    file_preset = file_values.pop("preset", None)
    preset = preset or file_preset
    if preset is not None and str(preset) not in PRESETS:
        raise SettingsError(f"There is no preset {preset!r}; choose one of {', '.join(PRESETS)}.")
    return PRESETS[preset] if preset else {}, file_values


def _read_toml(path: Path) -> dict[str, Any]:
    register_input(path)
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"Cannot read the settings in {path} ({error}); --config must be a UTF-8 TOML file."
        ) from None
