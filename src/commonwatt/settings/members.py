"""The option that names external ensemble members. It is not part of `Settings`, so no stored setting loads code."""

from pydantic import Field

from commonwatt.settings.base import SettingsSection


class MemberSettings(SettingsSection):
    """External members"""

    member: list[str] | None = Field(
        None,
        description="Add lightgbm, chronos:MODEL, MODULE:CLASS or FILE.py:CLASS to each site's ensemble; repeatable. "
        "none omits the run's members.",
    )
