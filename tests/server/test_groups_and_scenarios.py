"""Groups and scenarios over HTTP, checked against `commonwatt.forecast` on the same readings."""

from datetime import timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import commonwatt

GROUP = "north/1"
GROUP_ROUTE = "/groups/north%2F1/forecast"


@pytest.fixture
def sites_path(federation, server, tmp_path):
    """Serve with a sites file that puts both sites in a group, whose limit only one row states."""
    limit_kw = federation.readings.filter(site="feeder")["power_kw"].median()
    sites = {"site": ["feeder", federation.rooftop_name], "group": GROUP, "group_limit_kw": [None, limit_kw]}
    pl.DataFrame(sites).write_csv(tmp_path / "groups.csv")
    server.refresher.service.run_loader.input_options["sites"] = tmp_path / "groups.csv"
    federation.run.save(server.run_directory)
    return tmp_path / "groups.csv"


def assert_route_matches(server, route, expected, **query):
    response = server.client.get(route, params=query)
    assert response.status_code == 200, response.text
    times = pl.col("origin", "timestamp")
    table = pl.DataFrame(response.json()).with_columns(times.str.to_datetime(time_zone="UTC"))
    expected = expected.with_columns(times.dt.convert_time_zone("UTC"))
    assert_frame_equal(table, expected, check_dtypes=False, rel_tol=1e-4, abs_tol=1e-4)


def test_serves_net_load_with_probabilities_after_each_reading(federation, server, sites_path):
    (group,) = server.client.get("/groups").json()
    assert (group["group"], group["kind"], group["backfeed_limit_kw"]) == (GROUP, "net_load", None)
    assert group["sites"] == [federation.rooftop_name, "feeder"]
    assert group["limit_kw"] == pytest.approx(pl.read_csv(sites_path)["group_limit_kw"][1])

    is_last_hour = pl.col("timestamp") >= federation.end_time - timedelta(hours=1)
    server.post_table(federation.readings.filter(~is_last_hour))
    earlier_origin = server.client.get(GROUP_ROUTE).json()[0]["origin"]
    server.post_table(federation.readings.filter(is_last_hour))
    expected = commonwatt.forecast(federation.run, federation.readings, groups=True, sites=sites_path)
    assert (
        set(expected["kind"]) == {"net_load"} and expected["p_over_limit_any"][0] >= expected["p_over_limit"].max() > 0
    )
    assert_route_matches(server, GROUP_ROUTE, expected)
    assert server.client.get(GROUP_ROUTE).json()[0]["origin"] > earlier_origin
    assert len(server.client.get(GROUP_ROUTE, params={"scenarios": 3}).json()) == 3 * len(expected)


def test_warns_of_a_load_without_readings(federation, server, sites_path):
    server.client.post("/sites", json=[{"site": "annex", "kind": "load", "timezone": "UTC", "group": GROUP}])
    server.post_table(federation.readings.filter(pl.col("timestamp") >= federation.end_time - timedelta(days=2)))
    response = server.client.get(GROUP_ROUTE)
    assert response.json()[0]["sites"] == 2
    assert "excludes 1 of the group's sites" in response.headers["Commonwatt-Warning"]


def test_serves_scenarios(federation, server):
    server.post_table(federation.readings)
    expected = commonwatt.forecast(federation.run, federation.readings, scenarios=5)
    assert_route_matches(server, "/forecasts", expected, scenarios=5)
    assert_route_matches(server, "/sites/feeder/forecast", expected.filter(site="feeder"), scenarios=5)


@pytest.mark.parametrize(
    ("route", "status_code", "message"),
    [
        ("/groups/south/forecast", 404, "No site has the group 'south'"),
        (GROUP_ROUTE, 409, "no reading to forecast from"),
        ("/sites/feeder/forecast?scenarios=2", 409, "Site 'feeder' has no reading"),
        ("/sites/other/forecast?scenarios=2", 404, "no site 'other'"),
        ("/sites/feeder/forecast?scenarios=0", 422, "scenarios cannot be 0"),
        ("/sites/feeder/forecast?scenarios=10000&horizon=7d", 422, "of 336 rows each exceed the limit of 1,000,000"),
        ("/forecasts?scenarios=2000&horizon=7d", 422, "of 504 rows each"),
        (f"{GROUP_ROUTE}?scenarios=6000&horizon=7d", 422, "ask for at most 5,952 scenarios"),
    ],
)
def test_rejects_invalid_requests(server, sites_path, route, status_code, message):
    response = server.client.get(route)
    assert response.status_code == status_code and message in response.json()["detail"]
