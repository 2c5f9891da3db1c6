"""The level changes of a site, for warnings and reports."""

from commonwatt.forecasting.events.level_change import LevelChange
from commonwatt.forecasting.site_forecaster import SiteForecaster


def list_level_changes(site: SiteForecaster, since_s: int = 0) -> list[LevelChange]:
    """Return the changes that all readings of `site` show, oldest first, if they began or ended from `since_s` on."""
    if not site.restated or not site.series.raw_end_index:
        return []
    (findings,) = site.collect_findings(site.series.raw_end_index).values()
    return [change for change in findings.level_changes if (change.end_s or change.start_s) >= since_s]
