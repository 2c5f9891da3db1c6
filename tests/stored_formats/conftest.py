"""Fixtures for the stores that earlier releases wrote. These tests use public interfaces only."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

VERSION_1_DIRECTORY = Path(__file__).parent / "version_1"
KEY_COLUMNS = ["site", "origin", "timestamp"]


def extract_archive(archive_path, output_directory):
    with tarfile.open(archive_path) as archive:
        for member in archive:
            if member.isfile():
                output_path = output_directory / member.name
                output_path.parent.mkdir(parents=True, exist_ok=True)
                output_path.write_bytes(archive.extractfile(member).read())


@pytest.fixture
def store_directory(tmp_path, monkeypatch):
    """A copy of `version_1` with its hidden names, absolute paths and file modes restored, as the working directory."""
    directory = shutil.copytree(VERSION_1_DIRECTORY, tmp_path / "stores")
    extract_archive(directory / "default_run.tar.xz", directory)
    (directory / "train_checkpoint").rename(directory / ".resumed_run.checkpoint")
    for manifest_path in directory.glob("*/run.json"):
        sites_path_json = json.dumps(str(directory / "sites.csv"))
        manifest_path.write_text(manifest_path.read_text().replace('"SITES_PATH"', sites_path_json))
    for path in directory.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    monkeypatch.chdir(directory)
    monkeypatch.setenv("XDG_STATE_HOME", str(directory / "state"))
    monkeypatch.delenv("COMMONWATT_TOKEN", raising=False)
    for variable in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(variable, "127.0.0.1")
    return directory


@pytest.fixture
def start_command(store_directory):
    """A function that starts `python -m commonwatt` with stderr merged into stdout. Teardown kills each process."""
    processes = []

    def start_process(command_line):
        command = [sys.executable, "-m", "commonwatt", *command_line.split()]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture
def assert_forecast_matches(store_directory):
    """A function that compares a forecast frame with each column of a CSV file in `expected`."""

    def compare_forecast(actual, expected_filename):
        expected = pl.read_csv(store_directory / "expected" / expected_filename, try_parse_dates=True)
        to_epoch_seconds = pl.col("origin", "timestamp").dt.epoch("s")
        actual, expected = (frame.with_columns(to_epoch_seconds) for frame in (actual, expected))
        assert actual.select(KEY_COLUMNS).rows() == expected.select(KEY_COLUMNS).rows()
        for column in expected.drop(KEY_COLUMNS).columns:
            tolerance = 0.05 if column.endswith("_any") else 1e-3  # Release 0.1 used another copula.
            np.testing.assert_allclose(actual[column], expected[column], rtol=1e-4, atol=tolerance, err_msg=column)

    return compare_forecast
