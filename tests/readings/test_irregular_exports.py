"""Exports with date rows, remarks, ids, repeated energy, omitted zeros, multipliers, time zones and titled sections."""

import random

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from readings.helpers import (
    generate_load_kw,
    inspect_single_site,
    make_csv_text,
    read_all_sites,
    read_single_site,
    to_unix_seconds,
)
from readings.table_samples import DAILY_POWER_KW, DAY_STARTS, POWER_KW, TIMESTAMPS, assert_matches_sample

from commonwatt.errors import ReadingsError

STEP = pd.Timedelta("30min")
OTHER_KW = generate_load_kw(3, seed=1)[::-1]


@pytest.fixture
def write_columns(write):
    """Return a function that writes the sample's timestamps and `columns` as CSV."""

    def write_frame(columns, timestamps=TIMESTAMPS, **csv_options):
        return write(pd.DataFrame({"Time": timestamps} | columns).to_csv(index=False, **csv_options))

    return write_frame


@pytest.fixture
def write_rows(write):
    """Return a function that writes one row per timestamp and label. NaN values have no row."""

    def write_frame(label_header, values_by_label, value_header="kW", sort_by_time=False):
        frame = pd.concat(
            pd.DataFrame({"Time": TIMESTAMPS, label_header: label, value_header: values}).dropna()
            for label, values in values_by_label.items()
        )
        return write((frame.sort_values("Time", kind="stable") if sort_by_time else frame).to_csv(index=False))

    return write_frame


@pytest.mark.parametrize(
    ("header", "date_row", "row"),
    [
        ("Heure;Puissance (kW);Nature", "\n{day:%d/%m/%Y};;", "{t:%H:%M:%S};{v};Réelle"),
        ("Zeit;Leistung (kW)", "Montag, {day:%d.%m.%Y}", "{t:%H:%M};{v}"),
        ("Date,Time,kW", "{day:%Y-%m-%d},,", ",{t:%H:%M},{v}"),
        ("kW\tTijd", "Datum: {day:%d-%m-%Y}", "{v}\t{t:%H:%M}"),
        ("Usage report", "\nDate,{day:%d %b %Y}\nTime,Demand (kW)", "{t:%I:%M %p},{v}"),
        ("Time,kW", '"{day:%A, %B %d, %Y}",480.5', "{t:%H:%M},{v}"),
    ],
)
@pytest.mark.parametrize(("is_end_labeled", "direction"), [(False, 1), (False, -1), (True, 1), (True, -1)])
def test_date_on_its_own_row(write, header, date_row, row, is_end_labeled, direction):
    lines = [header]
    for day, power_kw in list(zip(DAY_STARTS, DAILY_POWER_KW, strict=True))[::direction]:
        rows = [row.format(t=day + (slot + is_end_labeled) * STEP, v=value) for slot, value in enumerate(power_kw)]
        lines += [date_row.format(day=day), *rows[::direction]]
    assert_matches_sample(read_single_site(write("\n".join(lines)), timezone="UTC"))


def test_single_date_above_header(write):
    path = write(make_csv_text("Date,2024-01-15\nTime,kW", "{t:%H:%M},{v}", ["", *POWER_KW[:47]], "2024-01-15"))
    series = read_single_site(path, timezone="UTC", time_column="Time")
    assert series.start_s == to_unix_seconds("2024-01-15 00:30")
    assert_allclose(series.power_kw, POWER_KW[:47], rtol=1e-6)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("header_suffix", ["", ",,"])
@pytest.mark.parametrize("remark_rows", [slice(0, 2), slice(120, 124), slice(None)])
def test_remark_in_unnamed_column(write, separator, header_suffix, remark_rows):
    remarks = np.full(len(POWER_KW), "", object)
    remarks[remark_rows] = ",2 valores estimados"
    cells = [f"{round(value * 1000)}{remark}" for value, remark in zip(POWER_KW, remarks, strict=True)]
    text = make_csv_text(f"Fecha,Potencia (W){header_suffix}", "{t},{v}", cells)
    assert_matches_sample(read_single_site(write(text.replace(",", separator)), timezone="UTC"))


def test_rejects_text_displaced_by_decimal_comma(write):
    cells = [str(value).replace(".", ",") for value in POWER_KW]
    with pytest.raises(ReadingsError, match="decimal comma"):
        read_all_sites(write(make_csv_text("Time,kW,Status", "{t},{v},ok", cells)), timezone="UTC")


@pytest.mark.parametrize(
    ("header", "phases"),
    [("Active power kW ({})", "ABC"), ("Leistung [kW] [{}]", "RST"), ("power_kw_{}", "abc"), ("P (kW) L{}", "123")],
)
@pytest.mark.parametrize("total_header", [None, "Power (kW)", "All phases (kW)", "3-phase power (kW)"])
def test_phases_with_or_without_total(write_columns, header, phases, total_header):
    columns = {header.format(phase): POWER_KW * share for phase, share in zip(phases, (0.25, 0.5, 0.25), strict=True)}
    columns |= {"Current (A)": 3.5} | ({total_header: POWER_KW} if total_header else {})
    assert_matches_sample(read_single_site(write_columns(columns), timezone="UTC"))


@pytest.mark.parametrize(
    ("header", "labels"),
    [("Channel", ("L1", "L2", "L3", "Active power")), ("Phase", ("A", "B", "C", "Total")), ("Fase", "123")],
)
def test_phase_rows_with_or_without_total(write_rows, header, labels):
    values_by_label = {label: POWER_KW * share for label, share in zip(labels, (0.2, 0.3, 0.5, 1), strict=False)}
    assert_matches_sample(read_single_site(write_rows(header, values_by_label), timezone="UTC"))


@pytest.mark.parametrize(
    ("header", "phases", "total_header"),
    [
        ("P{} (kW)", "123", "Ptot (kW)"),
        ("Teho L{} (kW)", "123", "Teho yhteensä (kW)"),
        ("Power {} (kW)", "ABC", "Total power (kW)"),
        ("Leistung kW ({})", "UVW", "Σ kW"),
    ],
)
def test_total_is_recognized_by_its_values(write_columns, header, phases, total_header):
    columns = {header.format(phase): POWER_KW * share for phase, share in zip(phases, (0.2, 0.3, 0.5), strict=True)}
    assert_matches_sample(read_single_site(write_columns(columns | {total_header: POWER_KW}), timezone="UTC"))


def test_total_named_like_a_tariff(write_columns):
    columns = {"Tariff 1 (kW)": 0.3 * POWER_KW, "All tariffs (kW)": POWER_KW, "Tariff 2 (kW)": 0.7 * POWER_KW}
    assert_matches_sample(read_single_site(write_columns(columns), timezone="UTC"))


@pytest.mark.parametrize(
    ("labels", "has_rows"),
    [
        (("Bezug", "Einspeisung", "Bezug saldiert", "Einspeisung saldiert"), True),
        (("Import", "Export", "Import for settlement", "Export for settlement"), True),
        (("Import gross", "Export gross", "Import balanced", "Export balanced"), False),
    ],
)
def test_gross_and_netted_energy_count_once(write_rows, write_columns, labels, has_rows):
    net_kw = POWER_KW - OTHER_KW
    values = dict(zip(labels, (POWER_KW, OTHER_KW, net_kw.clip(0), (-net_kw).clip(0)), strict=True))
    path = write_rows("Type", values) if has_rows else write_columns({f"{k} (kW)": v for k, v in values.items()})
    assert_allclose(read_single_site(path, timezone="UTC").power_kw, net_kw, atol=1e-5)


def test_different_registers_of_one_flow_are_summed(write_rows):
    path = write_rows("Type", {"House consumption": POWER_KW, "Garage consumption": OTHER_KW})
    assert_matches_sample(read_single_site(path, timezone="UTC"), POWER_KW + OTHER_KW)


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ("Type", ("Estimated", "Actual")),
        ("Quality", ("E", "A")),
        ("Read type", ("Estimated read", "OK")),
        ("Remark", ("estimated", "")),
        ("Status", ("Ersatzwert", "gemessen")),
        ("Register", ("Estimated consumption", "Consumption")),
        (None, ("Estimated (kW)", "Actual (kW)")),
    ],
)
@pytest.mark.parametrize("estimate_count", [20, 144])
def test_actual_readings_replace_estimates(write_rows, write_columns, header, labels, estimate_count):
    indices = np.arange(len(POWER_KW))
    values = {
        labels[0]: np.where(indices < estimate_count, OTHER_KW, np.nan),
        labels[1]: np.where(indices < 10, np.nan, POWER_KW),
    }
    path = write_rows(header, values) if header else write_columns(values)
    assert_matches_sample(read_single_site(path, timezone="UTC"), np.where(indices < 10, OTHER_KW, POWER_KW))


@pytest.mark.parametrize("codes", [("IN", "OUT"), ("in", "uit"), ("Entrada", "Salida"), ("I", "E"), ("+", "-")])
def test_direction_codes_are_one_site(write_rows, codes):
    path = write_rows("Direction", dict(zip(codes, (POWER_KW + 2, 2.0), strict=True)), sort_by_time=True)
    assert_matches_sample(read_single_site(path, timezone="UTC"))


@pytest.mark.parametrize(
    ("header", "ids"),
    [
        ("Kohde", 12345),
        ("Kohde", ["n/a"] + ["12 345"] * 143),
        ("Anläggning", 7),
        ("Verbrauchsstelle", "004711"),
        ("Målepunkt", "7,07058E+17"),
        ("Licznik", np.repeat([51234, 61234], 72)),
    ],
)
def test_numeric_id_is_not_a_reading(write_columns, header, ids):
    path = write_columns({header: ids, "Yksikkö": "kW", "Määrä": POWER_KW}, sep=";", decimal=",")
    assert_matches_sample(read_single_site(path, timezone="UTC"))


def test_numeric_ids_under_unknown_header_are_sites(write_rows):
    sites = read_all_sites(write_rows("Kohde", {101: OTHER_KW, 102: POWER_KW}), timezone="UTC")
    assert [series.info.name for series in sites] == ["101", "102"]
    assert_matches_sample(sites[1])


def test_column_numbers_count_the_columns_of_the_file(write):
    path = write(make_csv_text("Date,Time,A (kW),B (kW),Where", "{t:%Y-%m-%d,%H:%M},{v},1.5,north", POWER_KW))
    series = read_single_site(path, timezone="UTC", value_column="3,-4", site_column="5")
    assert series.info.name == "north"
    assert_matches_sample(series, POWER_KW - 1.5)


@pytest.mark.parametrize("evidence", ["counter", "status", None])
def test_blank_cells_are_zero_only_with_evidence(write_columns, evidence):
    energy_kwh = POWER_KW / 2
    energy_kwh[20:28] = 0
    cells = np.where(energy_kwh > 0, energy_kwh, np.nan)
    cells[100:104] = np.nan  # lost readings, over which the counter advances
    columns = {"Verbruik (kWh)": cells}
    if evidence == "counter":
        columns["Meterstand (kWh)"] = 900 + np.cumsum(energy_kwh) - energy_kwh
    if evidence == "status":
        columns["Status"] = np.where(np.isnan(cells) & (energy_kwh > 0), "missing", "valid")
    summary = inspect_single_site(write_columns(columns), timezone="UTC")
    assert summary["intervals"] == (140 if evidence else 132)
    assert summary["energy_kwh"] == pytest.approx(np.nansum(cells))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("CUPS;FECHA-HORA;INV / VER;CONSUMO kWh;", "ES01;{t:%Y/%m/%d %H:%M};0;{v[0]};"),
        ("Time,Energy (kWh),Meter reading (kWh)", "{t},{v[0]},{v[1]}"),
        ("Timestamps mark the end of each interval\nTime,kWh", "{t},{v[0]}"),
        ("Zeitstempel = Intervallende\nZeit;kWh", "{t};{v[0]}"),
        ("Sluttid;kWh", "{t};{v[0]}"),
    ],
)
def test_end_labels_in_file_that_starts_at_midnight(write, header, row):
    values = np.c_[POWER_KW / 2, 900 + np.cumsum(POWER_KW / 2)].round(4)
    series = read_single_site(write(make_csv_text(header, row, values)), timezone="UTC")
    assert series.start_s == to_unix_seconds("2024-01-14 23:30")
    assert_allclose(series.power_kw, POWER_KW, rtol=1e-6)


@pytest.mark.parametrize("header", ["Multiplier", "Wandlerfaktor", "CT ratio"])
def test_multiplier_column_is_applied(write_columns, header):
    multipliers = np.repeat([40, 80], 72)
    path = write_columns({"kW": POWER_KW / multipliers, header: multipliers})
    assert_matches_sample(read_single_site(path, timezone="UTC"))
    assert_matches_sample(read_single_site(path, timezone="UTC", value_column="kW", unit="kW"), POWER_KW / multipliers)


def test_multiplier_is_not_applied_twice(write_columns):
    columns = {"Usage (kWh)": POWER_KW / 2, "Meter reading": 50 + np.cumsum(POWER_KW / 80), "Multiplier": 40}
    assert_matches_sample(read_single_site(write_columns(columns, TIMESTAMPS + STEP), timezone="UTC"))


def test_rejects_missing_multiplier(write_columns):
    with pytest.raises(ReadingsError, match="row 3: 'Multiplier' is not a positive number"):
        read_all_sites(write_columns({"kW": POWER_KW, "Multiplier": [40, None] * 72}), timezone="UTC")


@pytest.mark.parametrize(
    ("header", "cell", "offset_hours"),
    [
        ("Time zone", "UTC", 0),
        ("TZ", "America/New_York", -5),
        ("Zeitzone", "MEZ", 1),
        ("timezone", "PST", -8),
        ("Timezone", "GMT+05:30", 5.5),
        ("UTC offset", "-03:00", -3),
        ("utc_offset", 120, 2),
        ("UTC offset (h)", 9.5, 9.5),
    ],
)
def test_timezone_column_is_applied(write_columns, header, cell, offset_hours):
    path = write_columns({header: cell, "kW": POWER_KW}, TIMESTAMPS + pd.Timedelta(hours=offset_hours))
    assert_matches_sample(read_single_site(path, timezone="Asia/Tokyo"))


def test_timezone_column_per_site(write):
    text = make_csv_text("Time,Site,Time zone,kW", "{t},a,Europe/London,{v}\n{t},b,Asia/Muscat,{v}", POWER_KW)
    london, muscat = read_all_sites(write(text))
    assert (london.info.timezone, muscat.info.timezone) == ("Europe/London", "Asia/Muscat")
    assert london.start_s - muscat.start_s == 4 * 3600


def test_timezone_abbreviations_resolve_the_repeated_hour(write):
    timestamps = pd.date_range("2024-10-26", periods=144, freq="30min", tz="Europe/Berlin")
    frame = pd.DataFrame({"Time": timestamps.tz_localize(None), "TZ": timestamps.strftime("%Z"), "kW": POWER_KW})
    series = read_single_site(write(frame.sample(frac=1, random_state=0).to_csv(index=False)))
    assert series.start_s == timestamps[0].timestamp()
    assert_allclose(series.power_kw, POWER_KW, rtol=1e-6)


def make_section(title, power_kw, start="2024-01-15"):
    return make_csv_text(f"{title}\nExported {start} 10:00\nTime,kW", "{t},{v}", power_kw, start)


@pytest.mark.parametrize("titles", [("North", "South"), ("Meter 1001", "Meter 1002"), ("North load", "South load")])
def test_titled_sections_of_one_period_are_sites(write, titles):
    sites = read_all_sites(write(make_section(titles[0], OTHER_KW) + make_section(titles[1], POWER_KW)), timezone="UTC")
    assert tuple(series.info.name for series in sites) == titles
    assert_matches_sample(sites[1])


def test_titled_sections_are_registers(write):
    text = make_section("Bezug", POWER_KW + OTHER_KW) + "\n" + make_section("Einspeisung", OTHER_KW)
    assert_matches_sample(read_single_site(write(text), timezone="UTC"))


@pytest.mark.parametrize(("titles", "is_reported"), [(("North", "South"), True), (("Page 1", "Page 2"), False)])
def test_consecutive_titled_sections_are_one_series(write, titles, is_reported):
    path = write(make_section(titles[0], POWER_KW[:48]) + make_section(titles[1], POWER_KW[48:], "2024-01-16"))
    assert_matches_sample(read_single_site(path, timezone="UTC"))
    assert any(titles[1] in text for text in inspect_single_site(path, timezone="UTC")["assumptions"]) == is_reported
    if is_reported:
        assert (
            tuple(site.info.name for site in read_all_sites(path, timezone="UTC", site_column="title note")) == titles
        )


def test_shuffled_end_labeled_slot_columns(write):
    frame = pd.DataFrame(DAILY_POWER_KW, DAY_STARTS, TIMESTAMPS[1:49].strftime("%H:%M kW"))
    path = write(frame[random.Random(0).sample(list(frame), 48)].to_csv(index_label="Date"))
    assert "00:00 may start or end the day" in inspect_single_site(path, timezone="UTC")["assumptions"][0]
    assert_matches_sample(read_single_site(path, timezone="UTC", label="end"))


@pytest.mark.parametrize(("statistic_fraction", "state_fraction"), [(".000", ".250"), ("", "")])
def test_home_assistant_statistics_precede_irregular_states(write, statistic_fraction, state_fraction):
    hourly_kw = generate_load_kw(3, per_day=24)
    hours = np.r_[0:48, 48 + np.random.default_rng(0).uniform(0.02, 0.1, 300).cumsum()]
    totals_kwh = np.interp(hours + (hours < 48), np.arange(73), 900 + np.r_[0, np.cumsum(hourly_kw)])
    times = (pd.Timestamp("2024-01-15") + pd.to_timedelta(hours, "h")).strftime("%Y-%m-%dT%H:%M:%S")
    rows = [
        f"sensor.import_kwh,{total},{time}{statistic_fraction if hour < 48 else state_fraction}Z"
        for total, time, hour in zip(totals_kwh, times, hours, strict=True)
    ]
    series = read_single_site(write("\n".join(["entity_id,state,last_changed", *rows])))
    assert (series.start_s, series.step_s) == (to_unix_seconds("2024-01-15 01:00"), 3600)
    assert_allclose(series.power_kw[:47], hourly_kw[1:48], rtol=1e-5)
    assert_allclose(series.power_kw[47:60], hourly_kw[48:61], rtol=0.1)


@pytest.mark.parametrize("statistics_hours", [0, 48, 72])
def test_home_assistant_statistics_close_their_hour(write, statistics_hours):
    hourly_kw = generate_load_kw(3, per_day=24)
    totals_kwh = 900 + np.r_[0, np.cumsum(hourly_kw)]
    hours = pd.date_range("2024-01-14 23:00", periods=74, freq="h").strftime("%Y-%m-%dT%H:%M:%S")
    rows = [
        f"sensor.import_kwh,{total},{hours[index]}.000Z"
        if 0 < statistics_hours >= index
        else f"sensor.import_kwh,{total},{hours[index + 1]}.{250 if index else 0:03}Z"
        for index, total in enumerate(totals_kwh)
    ]
    series = read_single_site(write("\n".join(["entity_id,state,last_changed", *rows])))
    assert series.start_s == to_unix_seconds("2024-01-15")
    assert_allclose(series.power_kw, hourly_kw, rtol=1e-5)
