"""The note about input columns that nothing uses."""

from collections.abc import Collection

from commonwatt.core.text import format_name_list
from commonwatt.readings import limits
from commonwatt.readings.raw_channels import Assumption, SiteInput


def describe_unused_columns(input_name: str, column_names: Collection[str], *, is_overridable: bool) -> Assumption:
    """The note names no file, so that many files of one layout share it."""
    message = (
        f"Unused columns of the {input_name}: {format_name_list(column_names, limits.MAX_COVARIATES)}; to forecast "
        "with them, give them with --future-covariates if they are known ahead, or else with --past-covariates."
    )
    return Assumption(message, is_overridable=is_overridable)


def describe_unused_readings_columns(site: SiteInput, covariate_names: Collection[str]) -> list[Assumption]:
    """A vendor's export always has its extra columns, so the note about them is not repeated after training."""
    if not (names := [name for name in site.unused_columns if name not in covariate_names]):
        return []
    return [describe_unused_columns("readings", names, is_overridable=not any(map(site.unused_columns.get, names)))]
