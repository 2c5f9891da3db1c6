"""Frames as the `sites`, `weather` and `events` settings."""

import io
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from trained_federation import FAST_TRAINING_SETTINGS, ROOF, get_trained_federation

import commonwatt
from commonwatt.errors import ReadingsError, RunError, SettingsError
from commonwatt.readings import read_sites
from commonwatt.settings.inputs import InputSettings

EVENTS_CSV = "site,start,end\n,2025-10-02T08:00,2025-10-02T12:00\n7,2025-10-05T00:00,2025-10-06T00:00\n"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Return the readings of a PV site with a numeric name, and the paths of its other inputs by setting name."""
    federation, directory = get_trained_federation(), tmp_path_factory.mktemp("inputs")
    roof = federation.readings.filter(site=ROOF).with_columns(site=pl.lit("7"))
    paths = {name: directory / f"{name}.csv" for name in ("sites", "weather", "events")}
    federation.sites.filter(site=ROOF).with_columns(site=7, latency=pl.lit("1h")).write_csv(paths["sites"])
    roof.select("timestamp", "temperature_c", "forecast_ghi_wm2").write_csv(paths["weather"])
    paths["events"].write_text(EVENTS_CSV)
    return roof.select("site", "timestamp", "power_kw").head(-96), paths


def read_typed_pandas_frame(path):
    frame = pd.read_csv(path)
    for name in {"timestamp", "start", "end"} & set(frame):
        frame[name] = pd.to_datetime(frame[name])
    return frame.set_index(next(name for name in ("timestamp", "start", "site") if name in frame))


@pytest.mark.parametrize(
    "read_frame",
    [pl.read_csv, pd.read_csv, read_typed_pandas_frame, lambda path: pl.scan_csv(path, try_parse_dates=True)],
)
def test_frames_are_read_as_files(inputs, read_frame):
    readings, paths = inputs
    (expected,) = read_sites(readings, InputSettings(**paths))

    (series,) = read_sites(readings, InputSettings(**{name: read_frame(path) for name, path in paths.items()}))

    assert series.info == expected.info
    assert series.info.latency_s == 3600
    assert set(series.forecast_weather) == {"ghi_wm2"}
    for name in ("power_kw", "is_trainable", "weather"):
        np.testing.assert_equal(getattr(series, name), getattr(expected, name))
    np.testing.assert_equal(vars(series.forecast_weather["ghi_wm2"]), vars(expected.forecast_weather["ghi_wm2"]))
    (without_events,) = read_sites(readings, InputSettings(**paths | {"events": None}))
    assert series.is_trainable.sum() < without_events.is_trainable.sum()


def test_run_keeps_its_frames_and_reads_a_csv_without_warnings(inputs, tmp_path, caplog):
    readings, paths = inputs
    frames = {name: read_typed_pandas_frame(path) for name, path in paths.items()}
    commonwatt.train(readings, tmp_path / "run", **frames, **FAST_TRAINING_SETTINGS)
    commonwatt.Run.load(tmp_path / "run").save(tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    readings.write_csv(tmp_path / "readings.csv")
    caplog.clear()

    table = commonwatt.forecast(tmp_path / "copy", tmp_path / "readings.csv", origin="2025-10-28T10:00")

    assert "layout" not in caplog.text
    assert_frame_equal(table, commonwatt.forecast(tmp_path / "copy", readings, origin="2025-10-28T10:00", **paths))
    without_weather = commonwatt.forecast(tmp_path / "copy", readings, origin="2025-10-28T10:00", weather=None)
    assert not table["forecast_kw"].equals(without_weather["forecast_kw"])
    (tmp_path / "copy/input-frames/weather.parquet").write_bytes(b"PAR1")
    with pytest.raises(RunError, match="damaged"):
        commonwatt.Run.load(tmp_path / "copy")


def test_invalid_frames_are_named(inputs):
    readings, _ = inputs
    with pytest.raises(ReadingsError, match="The sites frame, row 1: latitude cannot be 95"):
        read_sites(readings, InputSettings(sites=pd.read_csv(io.StringIO("site,lat,lon\n7,95,4"))))
    with pytest.raises(ReadingsError, match="The events frame has no column 'start'"):
        read_sites(readings, InputSettings(events=pl.DataFrame({"site": ["7"]})))
    with pytest.raises(SettingsError, match="pass a path, or a polars or pandas frame"):
        InputSettings.from_values(sites={"site": ["7"]})
