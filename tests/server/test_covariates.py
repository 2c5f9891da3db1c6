"""Covariates in files and in posts, checked against `commonwatt.forecast`."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest

import commonwatt
from commonwatt.server.run_loader import RunLoader


def test_posted_covariates_equal_those_in_files(federation, server, tmp_path):
    readings = federation.readings.filter(site="feeder").select("site", "timestamp", "power_kw")
    is_dispatched = pl.Series(np.random.default_rng(0).random(len(readings)) < 0.3)
    plan = readings.select("site", "timestamp", dispatch=is_dispatched)
    readings = readings.with_columns(pl.col("power_kw") + pl.col("power_kw").mean() * is_dispatched / 2)
    readings = readings.filter(pl.col("timestamp") < federation.end_time - timedelta(hours=6))
    server.post_table(readings)
    server.post_table(plan, "/future-covariates")

    table = pl.DataFrame(server.client.get("/sites/feeder/forecast").json())

    plan.write_csv(path := tmp_path / "plan.csv")
    expected = commonwatt.forecast(server.run_directory, readings, future_covariates=path)
    np.testing.assert_allclose(table["forecast_kw"], expected["forecast_kw"], rtol=1e-4)
    assert (
        np.corrcoef(table["forecast_kw"].diff()[1:], np.diff(1.0 * is_dispatched.to_numpy()[-len(table) :]))[0, 1] > 0.9
    )
    loader = RunLoader(server.run_directory, future_covariates=path)
    earlier_run = loader.get_latest()
    plan.head(-1).write_csv(path)
    assert loader.get_latest() is not earlier_run


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tariff": "high"}, "is wrong"),
        ({"power_kw": 1}, "rename 'power_kw'"),
        ({f"x{number}": 1 for number in range(101)}, "limit is 100"),
    ],
)
def test_invalid_covariates_are_refused(server, fields, message):
    response = server.client.post(
        "/past-covariates", json={"site": "feeder", "timestamp": "2025-01-01T00:00Z"} | fields
    )
    assert response.status_code == 422 and message in response.text
    assert not server.refresher.service.store.read("feeder")
