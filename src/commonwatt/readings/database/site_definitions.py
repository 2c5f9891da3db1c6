"""The metadata of the served sites, stored so that the database is a complete input for every command."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from commonwatt.core.series import Conventions
from commonwatt.readings.database.store import ReadingsStore


class SiteDefinition(NamedTuple):
    fields: dict[str, Any]
    """Fields of `SiteInfo`, without `name`."""
    conventions: Conventions
    """How the site's files were read in training."""
    step_s: int
    is_step_fixed: bool
    """If False, the readings determine the step, and `step_s` applies only while there are too few of them."""
    is_added: bool
    """True if a request defined the site. False for the copy of a run's metadata, which that run overrides."""


def read_site_definitions(store: ReadingsStore) -> dict[str, SiteDefinition]:
    definitions = {}
    for name, fields_json, step_s, is_step_fixed, is_added in store.fetch_rows("SELECT * FROM site_definitions"):
        fields = json.loads(fields_json)
        conventions = fields.pop("conventions")
        definitions[name] = SiteDefinition(fields, conventions, step_s, bool(is_step_fixed), bool(is_added))
    return definitions


def write_site_definitions(store: ReadingsStore, definitions: Mapping[str, SiteDefinition]) -> None:
    """Store `definitions` atomically, replacing earlier ones of the same sites."""
    rows = [
        (name, json.dumps(fields | {"conventions": conventions}), *values)
        for name, (fields, conventions, *values) in definitions.items()
    ]
    with store.open_transaction() as connection:
        connection.executemany("REPLACE INTO site_definitions VALUES (?, ?, ?, ?, ?)", rows)
