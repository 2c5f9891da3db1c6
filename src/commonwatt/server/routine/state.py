"""JSON values in the database, with which the routine continues after a restart."""

import json
from typing import Any

from commonwatt.readings.database.store import ReadingsStore


def read_state(store: ReadingsStore, key: str, default: Any = None) -> Any:
    rows = store.fetch_rows("SELECT value FROM state WHERE key = ?", key)
    return json.loads(rows[0][0]) if rows else default


def write_state(store: ReadingsStore, key: str, value: Any) -> None:
    with store.open_transaction() as connection:
        connection.execute("REPLACE INTO state VALUES (?, ?)", [key, json.dumps(value)])
