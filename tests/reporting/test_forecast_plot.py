"""`commonwatt.plot` on tables that commonwatt did not produce."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from factories import generate_feeder_kw

import commonwatt
from commonwatt.core.table_output import write_table

NAME, START = "=<b>north</b>", datetime(2025, 3, 27, tzinfo=ZoneInfo("Europe/Berlin"))
TIMES = pl.datetime_range(START, START + timedelta(days=5), "1h", eager=True).head(96)
POWER_KW = generate_feeder_kw(4)
READINGS = pl.DataFrame({"site": NAME, "timestamp": TIMES, "power_kw": POWER_KW})
# Each value is its origin's index. The forecasts span the clock change at index 74.
FORECASTS = pl.DataFrame(
    {"site": NAME, "origin": TIMES[origin], "timestamp": TIMES[origin + lead], "forecast_kw": float(origin)}
    for origin in (72, 73, 80)
    for lead in range(3)
).with_columns(
    pl.col(pl.Datetime).dt.convert_time_zone("Europe/Berlin"),
    q10_kw=pl.col("forecast_kw") - 1,
    q90_kw=pl.col("forecast_kw") + 1,
)


def get_traces(*arguments, **options):
    return {trace.name: trace for trace in commonwatt.plot(*arguments, **options).data}


@pytest.mark.parametrize("form", ["polars", "pandas", "csv", "json", "parquet"])
def test_latest_forecast_is_drawn_on_the_local_clock(form, tmp_path):
    source = {"polars": FORECASTS, "pandas": FORECASTS.to_pandas()}.get(form, tmp_path / f"forecasts.{form}")
    if form not in ("polars", "pandas"):
        write_table(FORECASTS, source)

    figure = commonwatt.plot(source, READINGS)

    band, forecast, readings = figure.data
    assert figure.layout.annotations[0].text == "=&lt;b&gt;north&lt;/b&gt;"
    assert (band.name, np.nanmin(band.y), np.nanmax(band.y)) == ("80% band", 71, 81)
    np.testing.assert_equal(forecast.y, [72, 73, 73, 73, np.nan, 80, 80, 80])
    assert [str(time)[11:16] for time in forecast.x[:4]] == ["00:00", "01:00", "03:00", "04:00"]
    np.testing.assert_allclose(readings.y, POWER_KW[48:83], rtol=1e-6)


def test_origin_and_lead_select_forecasts():
    assert get_traces(FORECASTS, origin="2025-03-30T00:00")["Forecast"].y.tolist() == [72] * 3
    assert get_traces(FORECASTS, origin="2025-03-30T07:00Z")["Forecast"].y.tolist() == [80] * 3
    np.testing.assert_equal(get_traces(FORECASTS, lead="2h")["Forecast"].y, [72, 73, np.nan, 80])


def test_readings_take_the_step_and_unit_of_the_forecasts():
    row = {"site": NAME, "origin": TIMES[72], "timestamp": TIMES[72], "end": TIMES[95], "forecast_wh": 2e6}
    figure = commonwatt.plot([row], READINGS)
    assert figure.layout.yaxis.title.text == "Wh"
    assert figure.data[-1].y[-1] == pytest.approx(1000 * POWER_KW[72:95].sum())


def test_scenarios_and_groups_are_drawn():
    paths = FORECASTS.head(3).select("origin", "timestamp", group="site", power_kw="forecast_kw")
    figure = commonwatt.plot(paths.join(pl.DataFrame({"scenario": [0, 1]}), how="cross"))
    assert [(trace.name, trace.showlegend) for trace in figure.data] == [("Scenarios", True), ("Scenarios", False)]


@pytest.mark.parametrize(
    ("forecasts", "options", "pattern"),
    [
        (FORECASTS, {"site": "south"}, "no site 'south'; choose from"),
        (FORECASTS, {"origin": "2020-01-01T00:00"}, "No forecast is left"),
        (FORECASTS, {"readings": READINGS.with_columns(site=pl.lit("south"))}, "The readings have no site"),
        (FORECASTS.drop("forecast_kw"), {}, "no column 'forecast_kw'"),
        (FORECASTS.drop("site").join(pl.DataFrame({"site": range(13)}), how="cross"), {}, "pass site"),
        ({"pv_power_forecast": [0, 1]}, {}, "EMHASS"),
    ],
)
def test_unusable_arguments_are_refused(forecasts, options, pattern):
    with pytest.raises(commonwatt.CommonwattError, match=pattern):
        commonwatt.plot(forecasts, **options)
