"""Runs `commonwatt serve` for `fleet_service.py`, such that the copies of a meter read one set of daily fits.

Only the cache keys differ from the command's: they identify a site's grid cell instead of its coordinates.
"""

from dataclasses import replace
from unittest import mock

from commonwatt import cli
from commonwatt.core.series import SiteInfo
from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.settings.forecast import ForecastSettings

CELL_DEG = 0.25
ORIGINAL_PREFIX = "0_"
"""Starts the name of the one copy of each meter that is fitted."""


def main():
    format_info, run_in_background = SiteInfo.__repr__, ForecastRefresher.run_in_background

    def format_cell(info):
        cell = {name: round((getattr(info, name) or 0) / CELL_DEG) for name in ("latitude", "longitude")}
        return format_info(replace(info, **cell))

    def fit_originals_first(refresher):
        for name in refresher.service.run_loader.get_latest().run.sites:
            if name.startswith(ORIGINAL_PREFIX):
                refresher.service.forecast(name, ForecastSettings.from_values())
        return run_in_background(refresher)

    with (
        mock.patch.object(SiteInfo, "__repr__", format_cell),
        mock.patch.object(ForecastRefresher, "run_in_background", fit_originals_first),
    ):
        cli.main()


if __name__ == "__main__":
    main()
