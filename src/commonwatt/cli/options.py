"""Arguments that commands share, and options generated from the settings, so that each setting is declared once."""

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from commonwatt.core.output_guard import protect_inputs
from commonwatt.settings.base import SettingsSection, format_duration
from commonwatt.settings.federation import FederationSettings
from commonwatt.settings.inputs import InputSettings
from commonwatt.settings.learning import LearningSettings
from commonwatt.settings.presets import PRESETS
from commonwatt.settings.privacy import PrivacySettings
from commonwatt.settings.window_network import WindowArchitectureSettings

TRAINING_SECTIONS = LearningSettings, InputSettings, PrivacySettings, FederationSettings, WindowArchitectureSettings

RunDirectoryArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A directory written by train or site join.")]
ReadingsArgument = Annotated[list[str], typer.Argument(help="Files, directories or globs.")]
PresetOption = Annotated[str | None, typer.Option(metavar="|".join(PRESETS), help="The settings of a paper.")]
ConfigOption = Annotated[Path | None, typer.Option(help="A TOML file of settings. Options override it.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Command = Callable[..., None]


def with_options(*sections: type[SettingsSection]) -> Callable[[Command], Command]:
    """Add an option for each field of `sections`. The command's `**options` receives only those that the user set.

    The command runs in a scope of `protect_inputs`.
    """
    option_parameters = {
        name: _build_option_parameter(name, field, help_panel=section.__doc__)
        for section in sections
        for name, field in section.model_fields.items()
    }

    def wrap_command(command: Command) -> Command:
        @wraps(command)
        def run_command(**values: Any) -> None:
            unset_options = {name for name in option_parameters if values.get(name) is None}
            with protect_inputs():
                command(**{name: value for name, value in values.items() if name not in unset_options})

        declared_parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        parameters = [*declared_parameters, *option_parameters.values()]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return wrap_command


def _build_option_parameter(name: str, field: FieldInfo, help_panel: str | None) -> inspect.Parameter:
    """Return a flag, or a string or list option, for `field`. The settings model parses and validates the string."""
    types = (field.annotation, *get_args(field.annotation))
    is_flag = bool in types
    option = typer.Option(
        help=f"{field.description} {_format_default(field.default)}",
        metavar=None if is_flag else _format_metavar(types),
        show_default=False,
        rich_help_panel=help_panel,
    )
    value_type: Any = bool if is_flag else list[str] if list[str] in types else str
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _format_default(default: Any) -> str:
    if isinstance(default, timedelta):
        default = format_duration(default)
    elif isinstance(default, tuple):
        default = ",".join(map(str, default)) or None
    return "" if default is None else f"Default: {str(default).lower()}."


def _format_metavar(types: tuple[Any, ...]) -> str:
    for annotation in types:
        if get_origin(annotation) is Literal:
            return "|".join(map(str, get_args(annotation)))
    return "N" if int in types or float in types else "TEXT"
