"""The TOML file of `serve --mqtt`: the broker, the topics with readings, and what is published."""

import re
import tomllib
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from commonwatt.errors import SettingsError
from commonwatt.settings.base import Duration, SettingsSection
from commonwatt.settings.output import EMHASS_STEP, OutputStep, Unit

Section = TypeVar("Section", bound=SettingsSection)

_PATH_KEYS = ("password_file", "ca_file", "certificate")


def _validate_topic(topic: str) -> str:
    if not 0 < len(topic) <= 1000 or not topic.isprintable() or set(topic) & {"+", "#"}:
        raise ValueError("name one topic, without the wildcards + and #")
    return topic


Topic = Annotated[str, AfterValidator(_validate_topic)]


class TopicSettings(SettingsSection):
    """One value in the messages of a topic: a power, or an energy counter if `unit` is a unit of energy."""

    topic: Topic
    site: str = Field(coerce_numbers_to_str=True)
    unit: Unit
    meter: str = Field("", coerce_numbers_to_str=True)
    field: str | None = None
    """The path of the value in a JSON payload, such as `ENERGY.Power`."""
    time_field: str | None = None
    factor: float = Field(1, ge=-1e9, le=1e9)
    expire_after: Annotated[Duration, Field(gt=timedelta(0), le=timedelta(days=1))] | None = None

    @model_validator(mode="after")
    def _validate_time_field(self) -> Self:
        if self.time_field and not self.field:
            raise ValueError("time_field needs a JSON payload; set field too")
        return self


class MqttSettings(SettingsSection):
    host: str = Field(pattern=r"^[\w.:-]+$", max_length=253)
    port: int | None = Field(None, ge=1, le=65535)
    username: str | None = None
    password_file: Path | None = None
    tls: bool = False
    ca_file: Path | None = None
    certificate: Path | None = None
    prefix: Topic = "commonwatt"
    discovery_prefix: Topic | Literal[False] = "homeassistant"
    sites: tuple[str, ...] | None = None
    """The sites whose forecasts are published; None for all."""
    horizon: Annotated[Duration, Field(ge=timedelta(hours=1), le=timedelta(days=7))] = timedelta(hours=48)
    emhass_step: OutputStep = EMHASS_STEP
    readings: tuple[TopicSettings, ...] = ()

    @property
    def uses_tls(self) -> bool:
        return self.tls or bool(self.ca_file or self.certificate)

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if self.password_file and not self.username:
            raise ValueError("password_file needs a username; add it")
        if len({(topic.topic, topic.field, topic.site) for topic in self.readings}) < len(self.readings):
            raise ValueError("two [[readings]] name the same topic, field and site; remove one")
        return self


def load_mqtt_settings(path: Path) -> MqttSettings:
    """Read the TOML file at `path`. The paths in it are relative to its directory."""
    try:
        values: dict[str, Any] = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read {path} ({error}); --mqtt must be a UTF-8 TOML file.") from None
    if "@" in str(values.get("host")):  # The validation error would show the password.
        raise SettingsError(f"{path}: host holds credentials; move them to username and password_file.")
    values |= {key: path.parent / Path(str(values[key])).expanduser() for key in _PATH_KEYS if key in values}
    tables = values.pop("readings", [])
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise SettingsError(f"{path}: start the settings of each topic with [[readings]].")
    topics = [
        _validate_table(TopicSettings, table, f"{path}, [[readings]] number {number}")
        for number, table in enumerate(tables, 1)
    ]
    return _validate_table(MqttSettings, values | {"readings": topics}, str(path))


def _validate_table(section: type[Section], values: dict[str, Any], location: str) -> Section:
    for key, field in section.model_fields.items():
        if field.is_required() and key not in values:
            raise SettingsError(f"{location}: {key} is missing; add it.")
    try:
        return section.from_values(**values)
    except SettingsError as error:
        message = re.sub(r"^--(\S+)", lambda option: option[1].replace("-", "_"), str(error))
        raise SettingsError(f"{location}: {message}") from None
