"""Weather files. The true weather is linear in time, so each value identifies its timestamp."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from readings.helpers import (
    generate_load_kw,
    make_csv_text,
    make_readings_frame,
    read_all_sites,
    read_single_site,
    to_unix_seconds,
)

from commonwatt.errors import ReadingsError
from commonwatt.readings import read_sites
from commonwatt.settings.inputs import InputSettings

HOURS = np.arange(72)
"""Hours since 2024-01-15 00:00 UTC. The instantaneous ghi_wm2 is `10 * HOURS` and temperature_c is `HOURS / 2`."""
READINGS = make_readings_frame(generate_load_kw(1), "2024-01-16")
INTERVAL_MIDPOINTS_H = 24.25 + np.arange(48) / 2


def make_hourly_csv(header, format_row, utc_offset_h=0):
    start = pd.Timestamp("2024-01-15") + pd.Timedelta(hours=utc_offset_h)
    timestamps = pd.date_range(start, periods=len(HOURS), freq="1h")
    return "\n".join([header, *(format_row(time, hour) for time, hour in zip(timestamps, HOURS, strict=True)), ""])


def make_open_meteo_json(latitude=50.0, temperature_offset_c=0):
    hourly = {"time": [f"{time:%Y-%m-%dT%H:%M}" for time in pd.date_range("2024-01-15 01:00", periods=72, freq="1h")]}
    hourly |= {"apparent_temperature": [0] * 72, "temperature_2m": list(HOURS * 0.9 + 32 + 1.8 * temperature_offset_c)}
    hourly |= {"shortwave_radiation": list(10 * (HOURS - 0.5)), "wind_speed_10m": [18] * 72}
    units = {"temperature_2m": "°F", "shortwave_radiation": "W/m²", "wind_speed_10m": "km/h"}
    metadata = {"latitude": latitude, "longitude": 10.0, "utc_offset_seconds": 3600, "timezone": "Europe/Berlin"}
    return json.dumps(metadata | {"hourly_units": units, "hourly": hourly})


FILE_TEXT_BY_VENDOR = {
    "Open-Meteo JSON": make_open_meteo_json(),
    "Open-Meteo CSV": make_hourly_csv(
        "latitude,longitude,elevation,utc_offset_seconds,timezone,timezone_abbreviation\n"
        "50.0,10.0,291.0,-18000,America/New_York,GMT-5\n\n"
        "time,temperature_2m (°C),shortwave_radiation (W/m²),wind_speed_10m (m/s)",
        lambda time, hour: f"{time:%Y-%m-%dT%H:%M},{hour / 2},{10 * (hour - 0.5)},5",
        -5,
    ),
    "NASA POWER": make_hourly_csv(
        "-BEGIN HEADER-\nNASA/POWER Source Native Resolution Hourly Data\n"
        "Dates (month/day/year): 01/15/2024 through 01/17/2024 in LST\nLocation: Latitude  23.5   Longitude 58.4\n"
        "Parameter(s):\nALLSKY_SFC_SW_DWN     CERES All Sky Surface Shortwave Downward Irradiance (MJ/hr)\n"
        "-END HEADER-\nYEAR,MO,DY,HR,T2M,ALLSKY_SFC_SW_DWN,WS10M",
        lambda time, hour: (
            f"{time.year},{time.month},{time.day},{time.hour},"
            f"{(hour + 0.5) / 2},{0.036 * (hour + 0.5):.4f},{5 if hour else -999}"
        ),
        4,
    ),
    "PVGIS": make_hourly_csv(
        "Latitude (decimal degrees):\t45.000\nLongitude (decimal degrees):\t8.000\nRadiation database:\tPVGIS-SARAH\n\n"
        "time,P,Gb(i),Gd(i),Gr(i),H_sun,T2m,WS10m,Int",
        lambda time, hour: (
            f"{time:%Y%m%d:%H}10,1.0,{6 * (hour + 1 / 6)},{4 * (hour + 1 / 6)},0.0,9.1,{(hour + 1 / 6) / 2},5,0.0"
        ),
    )
    + "\nT2m: 2-m air temperature (degree Celsius)\nPVGIS (c) European Union, 2001-2024",
    "NSRDB": make_hourly_csv(
        "Source,Location ID,City,Latitude,Longitude,Time Zone,Local Time Zone\nNSRDB,1,-,40.5,-108.5,-7,-7\n"
        "Year,Month,Day,Hour,Minute,Dew Point,Temperature,Clearsky GHI,DNI,GHI,Wind Direction,Wind Speed",
        lambda time, hour: (
            f"{time.year},{time.month},{time.day},{time.hour},30,1,{(hour + 0.5) / 2},900,1,{10 * (hour + 0.5)},90,5"
        ),
        -7,
    ),
    "canonical names": make_hourly_csv(
        "timestamp,temperature_c,ghi_wm2,wind_speed_ms",
        lambda time, hour: f"{time},{(hour + 0.5) / 2},{10 * (hour + 0.5)},5",
        1,
    ),
    "German": make_hourly_csv(
        "Zeit (UTC);Lufttemperatur [°C];Globalstrahlung [W/m²];Windgeschwindigkeit [km/h]",
        lambda time, hour: f"{time:%d.%m.%Y %H:%M};{hour / 2};{10 * (hour + 0.5)};18".replace(".5", ",5"),
    ),
}


@pytest.mark.parametrize("vendor", FILE_TEXT_BY_VENDOR)
def test_aligns_forecast_weather_with_intervals(write, vendor):
    series = read_single_site(
        READINGS, weather=write(FILE_TEXT_BY_VENDOR[vendor]), weather_is="forecast", timezone="Europe/Brussels"
    )
    for name, expected in (
        ("ghi_wm2", 10 * INTERVAL_MIDPOINTS_H),
        ("temperature_c", INTERVAL_MIDPOINTS_H / 2),
        ("wind_speed_ms", 5),
    ):
        assert_allclose(series.forecast_weather[name].values[0, :48], expected, rtol=1e-4)


@pytest.mark.parametrize("vendor", FILE_TEXT_BY_VENDOR)
def test_measured_weather_is_recent_and_causal(write, vendor):
    series = read_single_site(READINGS, weather=write(FILE_TEXT_BY_VENDOR[vendor]), timezone="Europe/Brussels")
    for measured_h in (series.weather["ghi_wm2"] / 10, series.weather["temperature_c"] * 2):
        age_h = INTERVAL_MIDPOINTS_H + 0.25 - measured_h
        assert age_h.min() > -1e-3 and age_h.max() < 1.001
    assert len(series.power_kw) == 48


def test_averages_high_resolution_weather(write):
    path = write(make_csv_text("timestamp,ghi_wm2", "{t}Z,{v}", np.arange(144), "2024-01-16", "10min"))
    assert_allclose(read_single_site(READINGS, weather=path).weather["ghi_wm2"], np.arange(1, 144, 3))


def test_forecast_issues_respect_available_at(write):
    issues = [("2024-01-15T18:00Z", 1), ("2024-01-16T06:00Z", 2), ("2024-01-16T18:00Z", 3)]
    text = "timestamp,available_at,temperature_c"
    text += "".join(
        make_csv_text("", f"{{t}}Z,{available_at},{{v}}", [value] * 48, "2024-01-16", "1h")
        for available_at, value in issues[::-1]
    )
    forecast = read_single_site(READINGS, weather=write(text)).forecast_weather["temperature_c"]
    times_s = np.array(
        [
            to_unix_seconds(f"2024-01-{day_and_time}")
            for day_and_time in ("15 17:59", "16 05:59", "16 06:00", "17 00:00")
        ]
    )
    assert_allclose(forecast.get_latest_available(np.array(60), times_s), [np.nan, 1, 2, 3])


def test_inline_forecasts_extend_grid_and_keep_available_at():
    frame = make_readings_frame([*generate_load_kw(1), *[np.nan] * 12], forecast_ghi_wm2=np.arange(60.0))
    series = read_single_site(frame.assign(available_at=frame.timestamp - pd.Timedelta("2h")))
    assert (series.end_index, len(series.power_kw)) == (48, 60)
    available_values = series.forecast_weather["ghi_wm2"].get_latest_available(
        np.arange(48, 60), series.get_times_s(np.array(48))
    )
    assert_allclose(available_values, [48, 49, 50, 51, 52, *[np.nan] * 7])


def test_selects_station_by_name_or_distance(write, tmp_path):
    readings = pd.concat([READINGS, READINGS.assign(site="b")])
    weather_path = write(make_csv_text("timestamp,site,temperature_c", "{t}Z,b,7\n{t}Z,a,3", range(200)), "named.csv")
    assert [series.weather["temperature_c"][0] for series in read_all_sites(readings, weather=weather_path)] == [3, 7]
    write(make_open_meteo_json(50), "weather/1.json")
    write(make_open_meteo_json(55, 10), "weather/2.json")
    sites = write("site,latitude,longitude\na,54.8,10\nb,50.1,10\n", "sites.csv")
    north, south = read_all_sites(readings, weather=tmp_path / "weather", sites=sites)
    assert_allclose(north.weather["temperature_c"] - south.weather["temperature_c"], 10, rtol=1e-5)
    with pytest.raises(ReadingsError, match="latitude and longitude"):
        read_all_sites(readings, weather=tmp_path / "weather")


def test_site_without_readings_starts_at_first_forecast():
    series = read_single_site(
        make_readings_frame(generate_load_kw(1), step="1h", forecast_ghi_wm2=5.0).drop(columns="power_kw")
    )
    assert (series.start_s, series.end_index, len(series.power_kw)) == (to_unix_seconds("2024-01-15"), 0, 48)


def test_reports_weather_without_overlap(write):
    series = read_single_site(
        make_readings_frame(generate_load_kw(1), "2022-01-01"), weather=write(FILE_TEXT_BY_VENDOR["NSRDB"])
    )
    assert not series.weather and "covers none" in series.notes[-1]


def test_missing_weather_fails_training_but_not_forecasting(tmp_path):
    settings = InputSettings(weather=tmp_path / "missing.csv")
    with pytest.raises(ReadingsError, match="no file"):
        read_sites(READINGS, settings)
    (series,) = read_sites(READINGS, settings, {"a": read_single_site(READINGS).info})
    assert "without the weather" in series.notes[0]


def test_weather_passed_as_readings_suggests_option(write):
    with pytest.raises(ReadingsError, match="--weather"):
        read_all_sites(write(FILE_TEXT_BY_VENDOR["PVGIS"]))


@pytest.mark.parametrize(("suffix", "shift_h"), [("_LST", 0), ("_LST (1)", 0), ("_UTC", 4)])
def test_older_nasa_power_file_takes_time_standard_from_name(write, suffix, shift_h):
    path = write(FILE_TEXT_BY_VENDOR["NASA POWER"].replace(" in LST", ""), f"POWER_Point_Hourly{suffix}.csv")
    ghi_wm2 = read_single_site(READINGS, weather=path, weather_is="forecast").forecast_weather["ghi_wm2"].values
    assert_allclose(ghi_wm2[0, :48], 10 * (INTERVAL_MIDPOINTS_H - shift_h), rtol=1e-4)


def test_rejects_nasa_power_file_without_time_standard(write):
    with pytest.raises(ReadingsError, match="_LST or _UTC"):
        read_all_sites(READINGS, weather=write(FILE_TEXT_BY_VENDOR["NASA POWER"].replace(" in LST", "")))


@pytest.mark.parametrize(
    ("header", "factor", "offset"),
    [("{}_temperature_c", 1, 0), ("temperature_c_{}", 1, 0), ("Temperature (°F) {}", 1.8, 32)],
)
def test_wide_file_gives_each_site_its_column(write, header, factor, offset):
    temperatures_c = {"North east": 7, "North": 3, "c": 11}
    headers = ",".join(map(header.format, temperatures_c))
    cells = ",".join(str(value * factor + offset) for value in temperatures_c.values())
    path = write(make_csv_text(f"timestamp,ghi_wm2,{headers}", f"{{t}}Z,{{v}},{cells}", [100] * 97))
    readings = pd.concat([READINGS.assign(site=name) for name in (*temperatures_c, "west")])
    *sites, unlisted_site = read_all_sites(readings, weather=path)
    for series in sites:
        assert_allclose(series.weather["temperature_c"], temperatures_c[series.info.name], rtol=1e-5)
        assert_allclose(series.weather["ghi_wm2"], 100)
        assert not series.notes
    assert "each site's name" in unlisted_site.notes[0]


def test_wide_file_separates_forecasts_from_measurements(write):
    header = "timestamp,b_ghi_wm2,a_ghi_wm2,b_forecast_ghi_wm2,a_forecast_ghi_wm2"
    series = read_single_site(READINGS, weather=write(make_csv_text(header, "{t}Z,10,20,30,40", range(96))))
    assert_allclose(series.weather["ghi_wm2"], 20)
    assert_allclose(series.forecast_weather["ghi_wm2"].values, 40)


DAILY_CYCLE = np.sin(np.arange(96) * np.pi / 24)


@pytest.mark.parametrize(
    ("header", "unit", "values", "name", "expected"),
    [
        ("temperature", "°F", 50 + 9 * DAILY_CYCLE, "temperature_c", 10 + 5 * DAILY_CYCLE),
        ("temperature", "K", 283.15 + DAILY_CYCLE, "temperature_c", 10 + DAILY_CYCLE),
        ("GHI", "kW/m²", 0.8 * DAILY_CYCLE.clip(0), "ghi_wm2", 800 * DAILY_CYCLE.clip(0)),
    ],
)
def test_rejects_implausible_values_until_header_has_unit(write, header, unit, values, name, expected):
    def read_weather(header):
        path = write(make_csv_text(f"timestamp,{header}", "{t}Z,{v:.5f}", values))
        return read_single_site(READINGS, weather=path, weather_is="forecast")

    with pytest.raises(ReadingsError, match=f"has no unit, and its values look like {unit}"):
        read_weather(header)
    series = read_weather(f"{header} ({unit})")
    assert_allclose(series.forecast_weather[name].values[0, :48].mean(), expected.mean(), rtol=0.01)
    assert f"look like {unit}" in read_weather(name).notes[0]


def test_reports_assumed_unit_of_plausible_values(write):
    path = write(make_csv_text("timestamp,temperature", "{t}Z,{v:.1f}", 38 + 10 * DAILY_CYCLE))
    assert "is read as °C" in read_single_site(READINGS, weather=path).notes[0]


@pytest.mark.parametrize("vendor", ["Open-Meteo JSON", "Open-Meteo CSV", "NASA POWER", "NSRDB"])
def test_does_not_suggest_reanalysis_as_forecast(write, vendor):
    notes = read_single_site(READINGS, weather=write(FILE_TEXT_BY_VENDOR[vendor])).notes
    assert all(note.startswith("Unused columns") for note in notes)


def test_warns_about_measured_weather_past_last_reading(write):
    frame = make_readings_frame([*generate_load_kw(1), *[np.nan] * 12], ghi_wm2=np.arange(60.0))
    assert "forecast_ghi_wm2" in read_single_site(frame).notes[0]
    assert not read_single_site(frame[:48]).notes
    assert not read_single_site(frame.assign(forecast_ghi_wm2=frame.ghi_wm2)).notes
    path = write(FILE_TEXT_BY_VENDOR["German"])
    assert "--weather-is forecast" in read_single_site(READINGS, weather=path).notes[0]


def test_encoding_option_applies_to_weather_sites_and_events_files(write):
    options = {
        "weather": write(make_csv_text("timestamp,site,ghi_wm2", "{t}Z,Plzeň,7", range(96)), "weather.csv", "cp1250"),
        "sites": write("site,limit_kw\nPlzeň,20\n", "sites.csv", "cp1250"),
        "events": write("site,start,end\nPlzeň,2024-01-16,2024-01-16\n", "events.csv", "cp1250"),
    }
    series = read_single_site(READINGS.assign(site="Plzeň"), encoding="cp1250", **options)
    assert (series.weather["ghi_wm2"][0], series.info.limit_kw, series.is_trainable.any()) == (7, 20, False)
