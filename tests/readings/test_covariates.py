"""Covariate tables, and the notes about unused columns."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from commonwatt.errors import ReadingsError
from commonwatt.readings import read_sites
from commonwatt.settings.inputs import InputSettings

TIMES = pd.date_range("2025-03-29", periods=3 * 48, freq="30min", tz="Europe/Brussels")  # 30 March has 23 hours.
START_S, NAN = int(TIMES[0].timestamp()), np.nan
READINGS = pd.DataFrame({"timestamp": TIMES, "site": "a", "power_kw": 5 + np.sin(np.arange(len(TIMES)))})
PRICES = pd.DataFrame({"timestamp": TIMES[::2], "price": np.arange(72) + 0.25, "peak": np.arange(72) % 3 == 0})


def read_series(readings=READINGS, **settings):
    return read_sites(readings, InputSettings(timezone="Europe/Brussels", **settings))


def read_csv_covariates(tmp_path, text, option="future_covariates"):
    (tmp_path / "covariates.csv").write_text(text)
    return read_series(**{option: tmp_path / "covariates.csv"})[0].covariates


def get_values(covariate, count, issue_index=10**6):
    return covariate.get_latest_available(np.arange(count), np.array(START_S + 1800 * issue_index))


@pytest.mark.parametrize("form", ["pandas", "indexed", "polars", "parquet", "csv", "german", "end_labels"])
def test_forms_of_a_table_give_the_same_covariates(form, tmp_path):
    source = {"pandas": PRICES, "indexed": PRICES.set_index("timestamp")}.get(form, tmp_path / "prices")
    frame = pl.DataFrame({name: values.to_list() for name, values in PRICES.items()})
    if form == "polars":
        source = frame
    elif form == "parquet":
        frame.write_parquet(source)
    elif form == "csv":
        PRICES[::-1].to_csv(source, index=False)
    elif form == "german":
        table = PRICES.assign(peak=np.where(PRICES.peak, "ja", "nein")).rename(columns={"timestamp": "Datum"})
        table.to_csv(source, index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
    elif form == "end_labels":
        PRICES.assign(end=PRICES.timestamp + pd.Timedelta("1h")).drop(columns="timestamp").to_csv(source, index=False)
    covariates = read_series(future_covariates=source)[0].covariates
    assert covariates.keys() == {"price", "peak"}
    for name, covariate in covariates.items():
        np.testing.assert_array_equal(get_values(covariate, 145, 0), [*np.repeat(PRICES[name], 2), NAN])


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["00:00", "00:15", "00:30", "00:45"], [1.5, 3.5, NAN]),
        (["00:00", "00:30", "01:00", "01:30", "03:00", "03:30", "04:00", "04:30"], [1, 2, 3, 4, NAN, NAN, 5]),
        (["00:00", "01:00", "02:00", "03:00", "03:30", "04:00"], [1, 1, 2, 2, 3, 3, 4, 5, 6, NAN]),
        (["00:00", "00:30", "02:30", "03:30"], [1, 2, 2, 2, 2, 3, 3, 4]),
    ],
    ids=["finer", "gap", "change of step", "only changes"],
)
def test_row_durations(times, expected, tmp_path):
    rows = "".join(f"2025-03-29 {time},{number}\n" for number, time in enumerate(times, 1))
    covariates = read_csv_covariates(tmp_path, "timestamp,x\n" + rows)
    np.testing.assert_array_equal(get_values(covariates["x"], len(expected)), expected)


@pytest.mark.parametrize("rows", ["2025-03-29,0\n2025-03-30,1\n2025-03-31,0\n", "2025-03-30,true\n"])
def test_daily_flag_covers_its_local_day(rows, tmp_path):
    covariates = read_csv_covariates(tmp_path, "date,exam period\n" + rows)
    np.testing.assert_array_equal(get_values(covariates["exam period"], 142), TIMES.day[:142] == 30)


@pytest.mark.parametrize(
    "cells", [("€-20.25", "€3.5"), ("-$20.25", "$ 3.5"), ("-20,25 €", "3,5 €"), ("-20.25%", "3.5%")]
)
def test_currency_symbols_and_percent_signs_are_ignored(cells, tmp_path):
    covariates = read_csv_covariates(tmp_path, "timestamp;x\n2025-03-29 00:00;{}\n2025-03-29 00:30;{}\n".format(*cells))
    np.testing.assert_array_equal(get_values(covariates["x"], 2), [-20.25, 3.5])


def test_rows_under_a_second_spelling_are_reported(tmp_path, caplog):
    rows = "".join(f"2025-03-29 0{hour}:00,{site},{hour}\n" for hour, site in enumerate("aaaA"))
    covariates = read_csv_covariates(tmp_path, "timestamp,site,x\n" + rows)
    np.testing.assert_array_equal(get_values(covariates["x"], 7), [0, 0, 1, 1, 2, 2, NAN])
    assert "The covariates of 'A' are not used for site 'a'" in caplog.text


def test_values_are_known_only_when_available(tmp_path):
    text = "timestamp,available_at,x\n" + "".join(
        f"2025-03-29 0{hour}:00,{available_at},{value}\n"
        for hour, available_at, value in [(1, "2025-03-29 00:30", 3), (0, "", 1), (1, "2025-03-28 12:00", 2)]
    )
    future, past = (read_csv_covariates(tmp_path, text, f"{kind}_covariates")["x"] for kind in ("future", "past"))
    np.testing.assert_array_equal([get_values(future, 4, index) for index in (0, 1)], [[1, 1, 2, 2], [1, 1, 3, 3]])
    expected = [[NAN] * 4, [1, 1, NAN, NAN], [1, 1, 3, NAN]]
    np.testing.assert_array_equal([get_values(past, 4, index) for index in (1, 2, 3)], expected)


def test_rows_of_a_site_override_common_rows():
    table = pd.concat([PRICES.assign(site=None), PRICES.assign(site="B", price=7.0, peak=None, own=2.0)])
    first, second = read_series(pd.concat([READINGS, READINGS.assign(site="b")]), future_covariates=table)
    assert {name: get_values(values, 1)[0] for name, values in first.covariates.items()} == {"peak": 1, "price": 0.25}
    assert {name: get_values(values, 1)[0] for name, values in second.covariates.items()} == {
        "own": 2,
        "peak": 1,
        "price": 7,
    }


def test_unused_columns_are_named(tmp_path, caplog):
    READINGS.assign(price=2.5, occupancy=3, remark="x").to_csv(path := tmp_path / "readings.csv", index=False)
    weather = READINGS[["timestamp"]].assign(temperature_c=5.0, dust=1.5)
    read_series(path, weather=weather)
    assert [message.split(";")[0] for message in caplog.messages] == [
        "Unused columns of the weather: 'dust'",
        "Unused columns of the readings: 'price', 'occupancy', 'remark'",
    ]
    assert all("--future-covariates" in message for message in caplog.messages)
    caplog.clear()
    (series,) = read_series(path, future_covariates=path)
    assert series.covariates.keys() == {"price", "occupancy"}
    assert "not used as covariates: 'power_kw', 'remark'" in caplog.text and "'price'" not in caplog.text


def test_covariates_inside_the_readings_directory_are_not_readings(tmp_path):
    READINGS.to_csv(tmp_path / "readings.csv", index=False)
    PRICES.to_csv(tmp_path / "prices_2025.csv", index=False)
    (series,) = read_series(tmp_path, future_covariates=str(tmp_path / "prices_*.csv"))
    assert "price" in series.covariates


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (PRICES[["timestamp"]].assign(tariff="high"), "has no covariate"),
        (PRICES.join(pd.DataFrame(np.ones((72, 99))).add_prefix("x")), "limit is 100 covariates"),
        ("absent.csv", "There is no file"),
    ],
)
def test_invalid_tables_are_refused(table, message):
    with pytest.raises(ReadingsError, match=message):
        read_series(past_covariates=table)
