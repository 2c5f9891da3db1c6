"""Each vendor format must reproduce the home's power in every interval, across both DST transitions.

`test_split_exports` reads each format in June.
"""

import numpy as np
import pytest
from readings.vendor_exports import VENDOR_EXPORTS, get_shared_home

from commonwatt.readings import read_sites
from commonwatt.settings.inputs import InputSettings

DST_TRANSITION_DATES = {
    "Europe": ("2024-03-31", "2024-10-27"),
    "America": ("2021-03-14", "2024-11-03"),
    "Australia": ("2024-10-06", "2024-04-07"),
}


@pytest.mark.parametrize("season", [pytest.param("spring", marks=pytest.mark.extended), "autumn"])
@pytest.mark.parametrize("name", VENDOR_EXPORTS)
def test_reads_vendor_export(name, season, tmp_path):
    export = VENDOR_EXPORTS[name]
    spring_date, autumn_date = DST_TRANSITION_DATES[export.timezone.split("/")[0]]
    middle_date = {"spring": spring_date, "autumn": autumn_date}[season]
    home = get_shared_home(middle_date, export.timezone, export.step_minutes)
    (path := tmp_path / "export.csv").write_text(export.render(home), "utf-8")

    (series,) = read_sites(path, InputSettings(timezone=export.timezone, **export.options))

    assert (series.start_s, series.step_s) == (home.interval_starts[0].timestamp(), export.step_minutes * 60)
    assert series.info.kind == ("pv" if export.expected_flow == "pv" else "load")
    np.testing.assert_allclose(series.power_kw, home.energy_kwh[export.expected_flow] / home.step_hours, atol=2e-4)
