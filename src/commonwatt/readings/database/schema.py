"""The tables of the service's database, and the migrations from earlier versions."""

import sqlite3
from enum import IntEnum

SCHEMA_VERSION = 3
_APPLICATION_ID = int.from_bytes(b"cwtt")


class Layer(IntEnum):
    """The provenance of a record. A higher layer overrides a lower one. The numbers are part of the stored format."""

    TOMBSTONE = 0
    """The time of a deleted value, with a zero value. It is never read, and blocks that time in the `FILE` layer."""
    FILE = 1
    MIGRATED = 2
    """From schema version 1, which stored no provenance. It counts as posted until a file gives the same value."""
    POSTED = 3


_CREATE_WEEKS_TABLE = """
    CREATE TABLE weeks (
        site TEXT NOT NULL, variable TEXT NOT NULL, meter TEXT NOT NULL, span_s INTEGER NOT NULL, week INTEGER NOT NULL,
        layer INTEGER NOT NULL, records BLOB NOT NULL, PRIMARY KEY (site, variable, meter, span_s, week, layer)
    );
"""
_CREATE_VERSION_2 = f"""
    CREATE TABLE sites (site TEXT PRIMARY KEY, revision INTEGER NOT NULL);
    {_CREATE_WEEKS_TABLE}
    PRAGMA application_id = {_APPLICATION_ID};
"""
_MIGRATE_1_TO_2 = f"""
    ALTER TABLE weeks RENAME TO weeks_version_1;
    {_CREATE_WEEKS_TABLE}
    INSERT INTO weeks SELECT site, variable, meter, span_s, week, {Layer.MIGRATED}, records FROM weeks_version_1;
    DROP TABLE weeks_version_1;
"""
_MIGRATE_2_TO_3 = """
    ALTER TABLE sites ADD COLUMN written_s REAL NOT NULL DEFAULT 0;
    CREATE INDEX sites_by_revision ON sites (revision);
    CREATE TABLE site_definitions (
        site TEXT PRIMARY KEY, fields TEXT NOT NULL, step_s INTEGER NOT NULL, is_step_fixed INTEGER NOT NULL,
        is_added INTEGER NOT NULL
    );
    CREATE TABLE forecasts (
        site TEXT NOT NULL, schedule TEXT NOT NULL, origin_s INTEGER NOT NULL, issued_s INTEGER NOT NULL,
        timing TEXT NOT NULL, content BLOB NOT NULL, PRIMARY KEY (site, schedule, origin_s)
    );
    CREATE INDEX forecasts_by_origin ON forecasts (schedule, origin_s);
    CREATE TRIGGER forecasts_are_immutable BEFORE UPDATE ON forecasts
        BEGIN SELECT RAISE(ABORT, 'archived forecasts are immutable'); END;
    CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL);
"""
_UPGRADE_BY_FORMAT = {
    None: _CREATE_VERSION_2 + _MIGRATE_2_TO_3,
    (_APPLICATION_ID, 1): _MIGRATE_1_TO_2 + _MIGRATE_2_TO_3,
    (_APPLICATION_ID, 2): _MIGRATE_2_TO_3,
    (_APPLICATION_ID, SCHEMA_VERSION): "",
}


def find_upgrade_script(connection: sqlite3.Connection) -> str | None:
    """Return the transaction that creates or migrates the schema: empty if it is current, None if it is unknown."""
    stored_format = None
    if connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        stored_format = connection.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
    if not (statements := _UPGRADE_BY_FORMAT.get(stored_format)):
        return statements
    return f"PRAGMA secure_delete = ON; BEGIN IMMEDIATE; {statements} PRAGMA user_version = {SCHEMA_VERSION}; COMMIT;"
