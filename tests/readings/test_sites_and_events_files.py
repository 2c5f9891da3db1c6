"""Parsing and validation of the sites file and the events file."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from readings.helpers import generate_load_kw, generate_pv_kw, make_readings_frame, read_all_sites, read_single_site

from commonwatt.core.series import DeclaredEvent, SiteInfo
from commonwatt.errors import ReadingsError
from commonwatt.readings import read_sites
from commonwatt.settings.inputs import InputSettings

READINGS = make_readings_frame(generate_load_kw(4), zone="Europe/Brussels")


def test_reads_sites_file_saved_by_spreadsheet(write):
    text = "Sites\nSite;Kind;Latitude;Longitude;Timezone;Limit kW;Owner;Group;Latency;Contact\n"
    text += "a;Load;50,845;4,352;europe/brussels;250;me;07;1 Day;desk\n;;;\n"
    info = read_single_site(READINGS, sites=write(text, "sites.csv", "utf-16")).info
    assert info == SiteInfo(
        "a", "load", "Europe/Brussels", 50.845, 4.352, "BE", limit_kw=250, group="07", latency_s=86400, owner="me"
    )


@pytest.mark.parametrize(
    ("rows", "expected_kw"), [("a,old,", 5), ("a,old,\nb,old,7", 7), ("a,new,", None), ("a,new,\nb,new,9", 9)]
)
def test_group_limit_belongs_to_the_group(write, rows, expected_kw):
    settings = InputSettings.from_values(sites=write(f"site,group,group_limit_kw\n{rows}\n", "sites.csv"))
    (series,) = read_sites(READINGS, settings, {"a": SiteInfo("a", group="old", group_limit_kw=5)})
    assert series.info.group_limit_kw == expected_kw and "group_limit_kw" not in repr(series.info)


def test_sites_file_overrides_options(write):
    readings = pd.concat([READINGS, READINGS.assign(site="b")])
    readings["timestamp"] = readings.timestamp.dt.tz_localize(None)
    first, second = read_all_sites(
        readings, sites=write("site,timezone\na,Asia/Tokyo\nb,\n", "sites.csv"), timezone="UTC"
    )
    assert second.start_s - first.start_s == 9 * 3600


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,kind\na,pv", "no column 'site'"),
        ("site,kind\na,wind", "row 2: kind cannot be 'wind'"),
        ("site,timezone\na,Europe/Brusels", "row 2.*Europe/Brussels"),
        ("site,latitude,longitude\na,150,4", "row 2: latitude cannot be 150"),
        ("site,latitude\na,50", "both latitude and longitude"),
        ("site,capacity_kw\na,-5", "capacity_kw cannot be -5"),
        ("site,capacity_kw\na,five", "row 2: 'five'"),
        ("site,capacty_kw\na,5", "did you mean 'capacity_kw'"),
        ("site,kind\na,pv\na,load", "row 3.*a second time"),
        ("site,group_limit_kw\na,5", "row 2 has a group_limit_kw but no group"),
        ("site,group,group_limit_kw\na,g,5\nb,g,7", "row 3 gives group 'g' a group_limit_kw of 7 after 5"),
    ],
)
def test_rejects_invalid_sites_file(write, text, message):
    with pytest.raises(ReadingsError, match=message):
        read_all_sites(READINGS, sites=write(text, "sites.csv"))


def test_listed_pv_site_without_readings_has_empty_series(write):
    sites = write("site,kind,capacity_kw\nnew,pv,5\n", "sites.csv")
    *_, new_site = read_all_sites(pd.concat([READINGS, READINGS.assign(site="b")]), sites=sites)
    assert (new_site.info.name, new_site.end_index) == ("new", 0)
    assert read_single_site([], sites=sites).info.capacity_kw == 5


def test_known_sites_replace_missing_sites_file(tmp_path):
    settings, known_sites = InputSettings(sites=tmp_path / "gone.csv"), {"a": SiteInfo("a", limit_kw=9)}
    assert read_sites(READINGS, settings, known_sites)[0].info.limit_kw == 9
    with pytest.raises(ReadingsError, match="--sites"):
        read_sites(READINGS, settings)


@pytest.mark.parametrize(
    ("row", "expected_indices"),
    [
        ("a,2024-01-15 10:10,2024-01-15 11:00", range(20, 22)),
        ("a,2024-01-15T10:00Z,2024-01-15T11:00Z", range(22, 24)),
        (",16.01.2024,16.01.2024", range(48, 96)),
        ("a,2024-01-18 12:00,", range(168, 192)),
        ("a,2023-01-01,2023-02-01", []),
        ("b,2024-01-15 10:00,2024-01-15 11:00", []),
    ],
)
def test_events_are_inputs_but_not_targets(write, row, expected_indices):
    series = read_single_site(READINGS, events=write(f"site,start,end,reason\n{row},outage\n", "events.csv"))
    assert np.flatnonzero(~series.is_trainable).tolist() == list(expected_indices)
    assert np.isfinite(series.power_kw).all()


def test_reads_size_and_announcement_of_events(write):
    rows = "a;2024-01-16T00:00Z;;0,5;;2024-01-15T00:00Z\na;2024-01-17T00:00Z;2024-01-17T01:00Z;;-20;\n"
    series = read_single_site(READINGS, events=write("site;start;end;Factor;change_kw;available_at\n" + rows, "e.csv"))
    day_s = 1705363200  # 2024-01-16
    assert series.events == (
        DeclaredEvent(day_s, np.inf, 0.5, None, day_s - 86400),
        DeclaredEvent(day_s + 86400, day_s + 90000, None, -20),
    )
    assert np.count_nonzero(~series.is_trainable) == 2


def test_accepts_empty_events_file(write):
    assert read_single_site(READINGS, events=write("site,start,end\n", "events.csv")).is_trainable.all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("site,start\na,2024-01-15", "no column 'end'"),
        ("site,start,end\na,2024-01-16,2024-01-10", "row 2.*no start before its end"),
        ("site,start,end\na,2024-01-16,soon", "row 2: end is not a time"),
        ("site,start,end,factor\na,2024-01-16,,-1", "row 2: factor cannot be -1"),
        ("site,start,end,change_kwh\na,2024-01-16,,5", "did you mean 'change_kw'"),
        ("site,start,end\na,01/02/2024 10:00,01/02/2024 11:00", "--date-order"),
    ],
)
def test_rejects_invalid_events_file(write, text, message):
    with pytest.raises(ReadingsError, match=message):
        read_all_sites(READINGS, events=write(text, "events.csv"))


@pytest.mark.parametrize(("name_in_readings", "name_in_other_files"), [("North", "north"), ("007", "7")])
def test_matches_normalized_site_names_across_files(write, name_in_readings, name_in_other_files):
    timestamps = READINGS.timestamp.dt.tz_convert("UTC")
    weather = pd.DataFrame({"timestamp": timestamps, "site": name_in_other_files, "temperature_c": 5.5}).to_csv(
        index=False
    )
    first, _, _ = read_all_sites(
        pd.concat([READINGS.assign(site=name) for name in (name_in_readings, "x", "y")]),
        sites=write(f"site,limit_kw\n{name_in_other_files},250\n", "sites.csv"),
        events=write(f"site,start,end\n{name_in_other_files},2024-01-01,\n", "events.csv"),
        weather=str(write(weather, "weather.csv")),
    )
    assert (first.info.name, first.info.limit_kw, first.is_trainable.any()) == (name_in_readings, 250, False)
    assert np.nanmean(first.weather["temperature_c"]) == 5.5


@pytest.mark.parametrize(
    ("capacity_kw", "is_rejected"), [(6, False), (200, False), (4, False), (6000, True), (0.006, True)]
)
def test_rejects_capacity_in_wrong_unit(write, capacity_kw, is_rejected):
    sites = write(f"site,kind,capacity_kw\na,pv,{capacity_kw}\n", "sites.csv")
    with pytest.raises(ReadingsError, match="capacity_kw is") if is_rejected else nullcontext():
        assert read_single_site(make_readings_frame(generate_pv_kw(5)), sites=sites).info.capacity_kw == capacity_kw
    assert read_single_site(make_readings_frame(np.full(240, 0.001)), sites=sites).info.capacity_kw == capacity_kw


def test_selects_outdoor_temperature_and_reports_unused_column(write):
    columns = {"Indoor temperature": 21.5, "North temperature": 5.5, "South temperature": 9.5}
    weather = pd.DataFrame({"time": READINGS.timestamp.dt.tz_convert("UTC")} | columns).to_csv(index=False)
    series = read_single_site(READINGS, weather=str(write(weather, "weather.csv")))
    assert np.nanmean(series.weather["temperature_c"]) == 5.5
    assert any("'South temperature' left out" in note for note in series.notes)
