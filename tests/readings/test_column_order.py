"""The readings of a file are independent of the order of its columns."""

import csv
import io
import random
import zlib
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from readings.helpers import generate_load_kw, inspect_single_site, read_all_sites, read_single_site, to_unix_seconds
from readings.vendor_exports import VENDOR_EXPORTS, get_shared_home

PERMUTATIONS = {
    "reversed": lambda cells: cells[::-1],
    "rotated": lambda cells: cells[1:] + cells[:1],
    "shuffled": lambda cells: random.Random(1).sample(cells, len(cells)),
}
UNSUPPORTED_PERMUTATIONS = {
    "day_rows_ends": ["shuffled"],  # only its position shows that 00:00 is the end of the day
    "pandas_index": ["reversed", "rotated"],  # an unnamed last column is indistinguishable from a decimal comma
    "sbfspot": ["reversed"],  # the units row is detected as a title unless its first cell is empty
}


def select_permutation(export_name):
    """Return one supported permutation for each export, so that each permutation meets about a third of them."""
    supported_names = [name for name in PERMUTATIONS if name not in UNSUPPORTED_PERMUTATIONS.get(export_name, [])]
    return supported_names[zlib.crc32(export_name.encode()) % len(supported_names)]


EXPORT_PERMUTATIONS = [
    (export_name, select_permutation(export_name))
    for export_name, export in VENDOR_EXPORTS.items()
    if export.header[:1] not in ("", "{", "[") and export_name != "spaces"
]


def permute_columns(text, permute_cells):
    """Apply `permute_cells` to every row of `text` that is as wide as a data row, which excludes titles and notes."""
    separator = next(candidate for candidate in ";\t," if candidate in text.splitlines()[-3])
    rows = list(csv.reader(io.StringIO(text), delimiter=separator))
    column_count = len(rows[-3])
    output = io.StringIO()
    writer = csv.writer(output, delimiter=separator)
    writer.writerows(permute_cells(row) if len(row) == column_count else row for row in rows)
    return output.getvalue()


@pytest.mark.parametrize(("export_name", "permutation"), EXPORT_PERMUTATIONS)
def test_reads_permuted_vendor_export(write, export_name, permutation):
    export = VENDOR_EXPORTS[export_name]
    home = get_shared_home("2024-06-20", export.timezone, export.step_minutes)
    path = write(permute_columns(export.render(home), PERMUTATIONS[permutation]))
    series = read_single_site(path, timezone=export.timezone, **export.options)
    assert (series.start_s, series.step_s) == (home.interval_starts[0].timestamp(), export.step_minutes * 60)
    assert series.info.kind == ("pv" if export.expected_flow == "pv" else "load")
    assert_allclose(series.power_kw, home.energy_kwh[export.expected_flow] / home.step_hours, atol=2e-4)


@pytest.mark.parametrize("has_units_row", [False, True])
def test_layout_sets_kind_in_any_order(write, has_units_row):
    dates = pd.date_range("2024-09-01", periods=20).strftime("%Y-%m-%d")
    flows = {"PV(kWh)": 50 + np.arange(20) % 3, "Purchased Energy(kWh)": 6, "Feed-in(kWh)": 40}
    frame = pd.DataFrame({"Time": dates} | flows)
    for column_names in permutations(frame):
        header, rows = frame[list(column_names)].to_csv(index=False).split("\n", 1)
        if has_units_row:
            header += "\n" + ",".join("" if name == "Time" else "kWh" for name in column_names)
        summary = inspect_single_site(write(f"{header}\n{rows}"))
        assert (summary["kind"], summary["energy_kwh"]) == ("pv", pytest.approx(1019)), column_names


def test_layout_sets_timezone_in_any_order(write):
    text = VENDOR_EXPORTS["fluvius_nl"].render(get_shared_home("2024-10-27", "Europe/Brussels", 15))
    summary = inspect_single_site(write(permute_columns(text, PERMUTATIONS["reversed"])))
    assert (summary["timezone"], summary["intervals"]) == ("Europe/Brussels", 3 * 96 + 4)


@pytest.mark.parametrize(
    "slot_headers",
    [
        [f"{slot // 4}:{slot % 4 * 15:02}" for slot in range(96)],
        [f"{slot // 4}:{slot % 4 * 15:02}" for slot in range(1, 97)],
        [f"Q{slot}" for slot in range(1, 97)],
    ],
    ids=["starts", "ends", "numbers"],
)
def test_lexicographically_sorted_slot_headers(write, slot_headers):
    north_kw = generate_load_kw(3, per_day=96)
    frame = pd.DataFrame(np.r_[north_kw, 2 * north_kw].reshape(6, 96), columns=slot_headers)
    frame = frame.assign(date=["2024-01-15", "2024-01-16", "2024-01-17"] * 2, site=["north"] * 3 + ["south"] * 3)
    north, south = read_all_sites(write(frame.sort_index(axis=1).to_csv(index=False)), timezone="UTC", unit="kW")
    assert (north.info.name, north.start_s, north.step_s) == ("north", to_unix_seconds("2024-01-15"), 900)
    assert_allclose([north.power_kw, south.power_kw], [north_kw, 2 * north_kw], rtol=1e-6)


def test_time_column_after_many_site_columns(write):
    frame = pd.DataFrame({f"Street {index:03} (kW)": generate_load_kw(2, index) for index in range(120)})
    frame["Time"] = pd.date_range("2024-01-15", periods=96, freq="30min")
    sites = read_all_sites(write(frame.to_csv(index=False)), timezone="UTC")
    assert_allclose([series.power_kw for series in sites], frame.iloc[:, :-1].T, rtol=1e-6)


def test_sparse_date_column_between_other_columns(write):
    timestamps = pd.date_range("2024-01-15", periods=96, freq="30min")
    frame = pd.DataFrame(dict.fromkeys(["Note", "Status", "Quality"], "ok") | {"Time": timestamps.strftime("%H:%M")})
    frame["Date"] = timestamps.strftime("%Y-%m-%d").where(frame["Time"] == "00:00", "")
    frame = frame.assign(kW=generate_load_kw(2), Volts=230, Hz=50, Comment="")
    series = read_single_site(write(frame.to_csv(index=False)), timezone="UTC")
    assert series.start_s == to_unix_seconds("2024-01-15")
    assert_allclose(series.power_kw, generate_load_kw(2), rtol=1e-6)
