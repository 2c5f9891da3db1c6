"""The service follows an events file that changes while it runs."""

from datetime import timedelta

import polars as pl

from commonwatt.server.run_loader import RunLoader
from commonwatt.server.service import ForecastService
from commonwatt.settings.forecast import ForecastSettings


def test_announced_outage_takes_effect_without_a_restart(federation, server, tmp_path):
    server.post_table(federation.readings.filter(site="feeder").select("site", "timestamp", "power_kw"))
    (path := tmp_path / "events.csv").write_text("site,start,end\n")
    service = ForecastService(RunLoader(server.run_directory, events=path), server.refresher.service.store)
    usual = service.forecast("feeder", ForecastSettings.from_values())

    start, end = (usual["origin"][0] + timedelta(hours=hours) for hours in (2, 4))
    path.write_text(f"site,start,end,factor\nfeeder,{start.isoformat()},{end.isoformat()},0\n")
    table = service.forecast("feeder", ForecastSettings.from_values())

    is_outage = pl.col("timestamp").is_between(start, end, "left")
    assert table.filter(is_outage)["q90_kw"].max() == 0
    assert table.filter(is_outage).equals(table.filter(pl.col("status").str.contains("event")))
    assert table.filter(~is_outage)["forecast_kw"].equals(usual.filter(~is_outage)["forecast_kw"])
