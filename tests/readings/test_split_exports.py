"""Property: an export that is cut at a random time and split into daily files gives the result of the whole."""

import zlib
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from polars.testing import assert_frame_equal
from readings.vendor_exports import VENDOR_EXPORTS, get_shared_home

import commonwatt
from commonwatt.readings import read_sites
from commonwatt.settings.inputs import InputSettings
from commonwatt.site.site_model import SiteModel

SEED = 0
MIDDLE_DATES = ("2024-06-04", "2024-06-12", "2024-06-20")
"""Day and month are ambiguous on all, some or none of the three days."""


@dataclass
class HomeSlice:
    """A `SyntheticHome` of a range of `rows`. Only the last slice has a counter's closing row."""

    rows: list[dict]
    start_index: int
    end_index: int
    is_last: bool = True

    def iter_row_fields(self, extra_row_count=0):
        return self.rows[self.start_index : self.end_index + extra_row_count * self.is_last]


@dataclass
class SplitExport:
    whole_path: Path
    daily_paths: list[Path]
    options: dict
    expected_kw: np.ndarray


def write_split_export(name, directory, last_interval_count=None):
    """Write the export as one file and as daily files. By default the last day has a random number of intervals."""
    export, rng = VENDOR_EXPORTS[name], np.random.default_rng([SEED, zlib.crc32(name.encode())])
    home = get_shared_home(str(rng.choice(MIDDLE_DATES)), export.timezone, export.step_minutes)
    rows = list(home.iter_row_fields(extra_row_count=1))
    steps_per_day = 1440 // export.step_minutes
    cut_index = 2 * steps_per_day + (last_interval_count or int(rng.integers(1, steps_per_day + 1)))
    (whole_path := directory / "home.csv").write_text(export.render(HomeSlice(rows, 0, cut_index)), "utf-8")
    daily_paths = [directory / f"home_2024-06-0{day}.csv" for day in (1, 2, 3)]
    for path, bounds in zip(daily_paths, pairwise([0, steps_per_day, 2 * steps_per_day, cut_index]), strict=True):
        path.write_text(export.render(HomeSlice(rows, *bounds, is_last=path is daily_paths[-1])), "utf-8")
    expected_kw = home.energy_kwh[export.expected_flow][:cut_index] / home.step_hours
    return SplitExport(whole_path, daily_paths, {"timezone": export.timezone, **export.options}, expected_kw)


@pytest.mark.parametrize(
    ("name", "last_interval_count"),
    [
        pytest.param(name, None, marks=[pytest.mark.extended] * bool(index % 4))
        for index, name in enumerate(VENDOR_EXPORTS)
    ]
    + [(name, 1) for name in ("fluvius_nl", "settlement", "hour_and_minute", "influx", "with_calendar")],
)
def test_daily_files_give_the_readings_of_the_whole(name, last_interval_count, tmp_path):
    split = write_split_export(name, tmp_path, last_interval_count)
    settings = InputSettings(**split.options)

    (whole,) = read_sites(split.whole_path, settings)
    (joined,) = read_sites(split.daily_paths, settings)
    model = SiteModel(whole.info, whole.step_s, 0, {}, conventions=whole.conventions)
    (last_day,) = read_sites(split.daily_paths[-1], settings, {whole.info.name: whole.info}, {whole.info.name: model})

    np.testing.assert_allclose(whole.power_kw, split.expected_kw, atol=2e-4)
    for field in fields(whole):
        if field.name not in ("notes", "conventions"):
            np.testing.assert_equal(getattr(joined, field.name), getattr(whole, field.name), field.name)
    assert (last_day.info, last_day.step_s, last_day.start_s) == (whole.info, whole.step_s, whole.start_s + 2 * 86400)
    np.testing.assert_equal(last_day.power_kw, whole.power_kw[2 * 86400 // whole.step_s :])


@pytest.mark.parametrize("name", ["spanish", "hour_ending", "dutch_counters"])
def test_daily_files_give_the_forecast_of_the_whole(name, tmp_path):
    split = write_split_export(name, tmp_path)
    commonwatt.train(
        split.daily_paths[:-1], tmp_path / "run", rounds=1, local_steps=1, personalise=False, **split.options
    )

    expected = commonwatt.forecast(tmp_path / "run", split.whole_path)

    assert_frame_equal(commonwatt.forecast(tmp_path / "run", split.daily_paths), expected, check_exact=True)
