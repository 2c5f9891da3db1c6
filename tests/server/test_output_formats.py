"""The output options over HTTP."""

import pytest

import commonwatt


def test_step_unit_and_emhass_parameters_are_served(federation, server):
    readings, origin = federation.readings.filter(site="feeder"), federation.end_time.isoformat()
    server.post_table(readings.select("site", "timestamp", "power_kw"))

    def get(path, **query):
        return server.client.get(path, params=query | {"origin": origin})

    rows = get("/forecasts", output_step="2h", output_unit="Wh").json()
    expected = commonwatt.forecast(
        federation.run,
        readings.select("site", "timestamp", "power_kw"),
        origin,
        output_step="2h",
        output_unit="Wh",
        sites=None,
    )
    assert [row["q90_wh"] for row in rows if row["site"] == "feeder"] == pytest.approx(
        expected["q90_wh"].to_list(), rel=1e-3
    )
    assert rows[0]["end"].endswith("+00:00")

    first_row = get("/sites/feeder/forecast", output_step="30min", output_unit="W").json()[0]
    parameters = get("/sites/feeder/forecast", format="emhass-timestamps").json()
    assert parameters["load_power_forecast"][first_row["timestamp"]] == pytest.approx(first_row["forecast_w"], abs=1)
    lists = get("/forecasts", format="emhass").json()
    assert len(lists["load_power_forecast"]) == len(lists["pv_power_forecast"]) >= 50  # A day of 25 hours.
    assert get("/sites/feeder/nowcast", format="emhass").status_code == 422
    assert get("/forecasts", format="emhass", daily="true").status_code == 422
