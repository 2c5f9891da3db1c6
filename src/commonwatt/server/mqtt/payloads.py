"""Parsing of a sensor's payload: a plain number, or a JSON object with a value and optionally its time."""

import math
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from commonwatt.core.local_time import DAY_S
from commonwatt.errors import ReadingsError
from commonwatt.settings.mqtt import TopicSettings

_UNAVAILABLE_STATES = {"", "unavailable", "unknown", "none", "null", "nan"}
_MAX_MAGNITUDE = 1e15
_MAX_CLOCK_SKEW_S = 300
_MAX_AGE_DAYS = 30
_DATETIME_ADAPTER = TypeAdapter(datetime)


class PayloadError(ReadingsError):
    """A message cannot be used."""


class Sample(NamedTuple):
    time_s: float
    value: float | None
    """None if the sensor is unavailable."""


def parse_sample(payload: bytes, topic: TopicSettings, timezone: str, now_s: float) -> Sample:
    """Return the sample in `payload`. Without a `time_field` its time is `now_s`; a naive time is in `timezone`."""
    text = payload.decode("utf-8", "replace").strip()
    if topic.field is None or text.lower() in _UNAVAILABLE_STATES:
        return Sample(now_s, _parse_number(text))
    try:
        document = from_json(text)
    except ValueError:
        raise PayloadError("it is not JSON; remove field if the payload is a plain number") from None
    value = _parse_number(_get_field(document, topic.field))
    if topic.time_field is None:
        return Sample(now_s, value)
    return Sample(_parse_time_s(_get_field(document, topic.time_field), timezone, now_s), value)


def _get_field(document: Any, path: str) -> Any:
    """Follow the keys and list indices in `path`, which dots separate. A key may contain dots, as OBIS codes do."""
    node, key = document, ""
    for part in path.split("."):
        key += part
        children = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
        node, key = (children[key], "") if isinstance(children, dict) and key in children else (node, key + ".")
    if key:
        raise PayloadError(f"it has no field {path!r}; correct field or time_field")
    return node


def _parse_number(value: Any) -> float | None:
    if str(value).strip().lower() in _UNAVAILABLE_STATES:
        return None
    try:
        number = float(str(value))
    except ValueError:
        number = math.inf
    if not abs(number) <= _MAX_MAGNITUDE:
        raise PayloadError("its value is not a number; for a JSON payload, set field to the key of the value")
    return number


def _parse_time_s(value: Any, timezone: str, now_s: float) -> float:
    try:
        time = _DATETIME_ADAPTER.validate_python(value)
    except ValidationError:
        raise PayloadError("its time is neither ISO 8601 nor Unix time; correct time_field") from None
    # Of the two instants in a repeated hour, the one nearer to the time of arrival is meant.
    candidates = (time.replace(tzinfo=time.tzinfo or ZoneInfo(timezone), fold=fold).timestamp() for fold in (0, 1))
    time_s = min(candidates, key=lambda candidate_s: abs(candidate_s - now_s))
    if not now_s - _MAX_AGE_DAYS * DAY_S <= time_s <= now_s + _MAX_CLOCK_SKEW_S:
        raise PayloadError(
            f"its time is in the future or over {_MAX_AGE_DAYS} days old; check the sender's clock and time zone"
        )
    return time_s
