import time
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import polars as pl
import pytest
from fastapi.testclient import TestClient

import commonwatt
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server.api import create_app
from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.server.run_loader import RunLoader
from commonwatt.server.service import ForecastService
from commonwatt.synthetic import generate_feeders, generate_rooftops


@pytest.fixture(scope="session")
def federation(tmp_path_factory):
    """A feeder with a limit and a rooftop whose name needs escaping, trained on all but their last eight days."""
    directory = tmp_path_factory.mktemp("server")
    rooftop_name = '../<script>"roof"</script>'
    feeders, feeder_sites = generate_feeders(100, days=22, forecast_weather=True)
    rooftops, rooftop_sites = generate_rooftops(1, days=22, forecast_weather=True)
    utc_timestamp = pl.col("timestamp").dt.convert_time_zone("UTC")
    feeder = feeders.filter(site=feeder_sites["site"][0]).with_columns(utc_timestamp, site=pl.lit("feeder"))
    rooftop = rooftops.with_columns(utc_timestamp, site=pl.lit(rooftop_name))
    readings = pl.concat([feeder, rooftop], how="diagonal_relaxed").with_columns(pl.col(pl.Float32).cast(pl.Float64))
    site_tables = [
        feeder_sites[:1].with_columns(site=pl.lit("feeder"), limit_kw=feeder["power_kw"].quantile(0.9)),
        rooftop_sites.with_columns(site=pl.lit(rooftop_name)),
    ]
    pl.concat(site_tables, how="diagonal_relaxed").write_csv(directory / "sites.csv")
    end_time = readings["timestamp"].max() - timedelta(hours=15)
    readings = readings.filter(pl.col("timestamp") < end_time)
    training_readings = readings.filter(pl.col("timestamp") < end_time - timedelta(days=8))
    run = commonwatt.train(
        training_readings, directory / "run", sites=directory / "sites.csv", horizon="6h", rounds=1, local_steps=4
    )
    return SimpleNamespace(
        run_directory=directory / "run", run=run, readings=readings, end_time=end_time, rooftop_name=rooftop_name
    )


@pytest.fixture
def server(federation, tmp_path):
    """An in-process service with a copy of the run and an empty database. Its refresher thread is not started."""
    run_directory = tmp_path / "run"
    federation.run.save(run_directory)
    clock = SimpleNamespace(now_s=None)  # A test sets `now_s` to stop the service's clock at that time.
    with closing(ReadingsStore(tmp_path / "run.sqlite", lambda: clock.now_s or time.time())) as store:
        refresher = ForecastRefresher(ForecastService(RunLoader(run_directory), store))
        client = TestClient(create_app(refresher, None), "http://127.0.0.1")

        def post_table(table, route="/readings"):
            response = client.post(route, content=table.write_csv(), headers={"Content-Type": "text/csv"})
            assert response.json() == {"rows": len(table)}

        yield SimpleNamespace(
            client=client, refresher=refresher, post_table=post_table, run_directory=run_directory, clock=clock
        )
