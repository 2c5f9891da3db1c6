"""Reads the service's database as a source of readings, without changing it."""

from contextlib import closing
from pathlib import Path

from commonwatt.errors import ReadingsError
from commonwatt.readings.database.site_definitions import read_site_definitions
from commonwatt.readings.database.site_inputs import read_stored_site
from commonwatt.readings.database.store import ReadingsStore, StoreError
from commonwatt.readings.io.discovery import InputFile
from commonwatt.readings.raw_channels import SiteInput
from commonwatt.readings.site_builder import SiteBuilder


def read_database(file: InputFile, builder: SiteBuilder) -> list[SiteInput]:
    """Return every site with stored values, as of one instant, and pass the stored metadata to `builder`."""
    if not isinstance(file.content, Path):
        raise ReadingsError(f"{file.source} is a database in an archive or a pipe; give the path of the unpacked file.")
    try:
        with closing(ReadingsStore(file.content, is_read_only=True)) as store:
            return _read_sites(store, file.source, builder)
    except StoreError as error:
        raise ReadingsError(str(error)) from None


def _read_sites(store: ReadingsStore, source_name: str, builder: SiteBuilder) -> list[SiteInput]:
    definitions, sites = read_site_definitions(store), []
    for name in sorted(store.get_revisions()):
        definition = definitions.get(name)
        step_source = builder.trained_sites.get(name, definition)
        site = read_stored_site(store, name, step_source.step_s if step_source else None)
        if site.channels:
            site.read_as.append(f"{source_name}: the service's database, in kW by UTC interval start")
            site.conventions = definition.conventions if definition else {}
            sites.append(site)
    names = {site.name for site in sites}
    builder.define_sites({name: value for name, value in definitions.items() if value.is_added or name in names})
    return sites
