"""Sites added to a running service, and its database as the readings of the commands."""

import json
import sqlite3
from contextlib import closing

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from typer.testing import CliRunner

import commonwatt
from commonwatt.cli import app
from commonwatt.errors import ReadingsError
from commonwatt.readings import read_sites
from commonwatt.server.run_loader import RunLoader
from commonwatt.settings.inputs import InputSettings

NEW_SITE = {"site": "annex", "timezone": "Asia/Tokyo", "kind": "load", "limit_kw": 50.5, "latency": "2h"}


def list_sites(server):
    return {site["site"]: site for site in server.client.get("/sites").json()}


def select_feeder_power(federation, site_name):
    return federation.readings.filter(site="feeder").select("timestamp", "power_kw", site=pl.lit(site_name))


def test_commands_read_the_live_database_as_the_service_does(federation, server):
    assert server.client.post("/sites", json=NEW_SITE).json() == {"rows": 1}
    server.post_table(federation.readings)
    server.post_table(select_feeder_power(federation, "annex").gather_every(2))  # Hourly, unlike the run's sites.
    database = server.refresher.service.store.path

    served = pl.read_csv(server.client.get("/forecasts?format=csv").content, try_parse_dates=True)
    expected = commonwatt.forecast(server.run_directory, database)

    assert_frame_equal(served, expected, check_dtypes=False, check_column_order=False, rel_tol=1e-4, abs_tol=1e-4)
    assert served.filter(site="annex").select("data_age_h", pl.col("p_over_limit").null_count()).rows() == [(2, 0)] * 6
    assert [site["trained"] for site in list_sites(server).values()] == [True, False, True]
    # Without the run and the sites file, the database still describes its sites.
    info_by_name = {series.info.name: series.info for series in read_sites(database, InputSettings())}
    assert (info_by_name.pop("annex").timezone, info_by_name) == (
        "Asia/Tokyo",
        {name: model.info for name, model in federation.run.sites.items()},
    )
    assert len(json.loads(CliRunner().invoke(app, ["inspect", str(database), "--json"]).stdout)["sites"]) == 3


def test_added_site_persists_until_deleted(federation, server):
    store, reading = server.refresher.service.store, {"site": "annex", "timestamp": "2024-01-01T00:00Z"}
    server.client.post("/sites", json=NEW_SITE)
    assert "needs the site's step" in server.client.post("/readings", json=reading | {"energy_kwh": 2}).text
    server.client.post("/sites", content="site,timezone,step\nannex,UTC,15min", headers={"Content-Type": "text/csv"})
    server.client.post("/readings", json=reading | {"energy_kwh": 2})
    assert server.client.get("/sites/annex/readings").json()[0]["power_kw"] == 8

    restarted_loader = RunLoader(server.run_directory)
    restarted_loader.attach_store(store)
    assert restarted_loader.get_latest().run.sites["annex"].step_s == 900

    assert server.client.delete("/sites/feeder").status_code == 409
    assert server.client.delete("/sites/annex").json() == {"values": 1}
    assert "annex" not in list_sites(server) and not store.read("annex")


@pytest.mark.parametrize(
    ("fields", "status_code", "message"),
    [
        ({"site": "feeder"}, 409, "already has site 'feeder'"),
        ({"timezone": "Mars/Olympus"}, 422, "is not a time zone"),
        ({"timezone": None}, 422, "has no timezone"),
        ({"latitude": 95, "longitude": 0}, 422, "latitude cannot be 95"),
        ({"step": "7min"}, 422, "step cannot be 7min"),
        ({"limit": 3}, 422, "limit is not a known field"),
        ({"site": " "}, 422, "has no site name"),
    ],
)
def test_invalid_site_is_rejected_with_its_request(server, fields, status_code, message):
    response = server.client.post("/sites", json=[NEW_SITE | {"site": "valid"}, NEW_SITE | fields])
    assert response.status_code == status_code and message in response.json()["detail"]
    assert len(list_sites(server)) == 2


def test_sites_file_adds_new_rows_at_once_and_earlier_rows_with_their_first_reading(federation, server, tmp_path):
    (sites_path := tmp_path / "sites.csv").write_text("site,timezone\nearlier,Asia/Tokyo\n")
    service = server.refresher.service
    service.run_loader = RunLoader(server.run_directory, sites=sites_path)
    service.run_loader.attach_store(service.store)

    sites_path.write_text("site,timezone\nearlier,Asia/Tokyo\nlater,Europe/Oslo\n")
    assert list_sites(server).keys() - federation.run.sites.keys() == {"later"}
    server.post_table(select_feeder_power(federation, "earlier").head(3))
    assert list_sites(server)["earlier"]["timezone"] == "Asia/Tokyo"


def test_foreign_database_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE notes (text)")
    with pytest.raises(ReadingsError, match="export its readings as CSV"):
        read_sites(tmp_path / "other.db", InputSettings())
