"""A served site's gain from joining."""

from dataclasses import replace

import pytest

from commonwatt.evaluation.backtest_result import backtest_site
from commonwatt.forecasting import build_forecasters
from commonwatt.readings import truncate_series
from commonwatt.server import gain_monitor
from commonwatt.site.personalization import personalize_model
from commonwatt.site.trainer import LocalTrainer


def test_sites_and_dashboard_show_the_gain_after_training(federation, server, monkeypatch):
    def get_gains():
        server.refresher.refresh_stale_sites()
        server.refresher.refresh_next_gain()
        return {site["site"]: site["gains"] for site in server.client.get("/sites").json()}

    readings = federation.readings.filter(site="feeder").select("timestamp", "site", "power_kw")
    (site,) = build_forecasters(federation.run, readings)
    trainer = LocalTrainer([truncate_series(site.series, site.model.trained_until_s)], site.settings)
    deployed_model = personalize_model(trainer, federation.run.shared, trains_baseline=True)
    run = replace(federation.run, sites=federation.run.sites | {"feeder": deployed_model})
    run.save(server.run_directory)

    assert get_gains()["feeder"] is None and "Gain from joining" not in server.client.get("/").text
    server.post_table(readings)
    gains = get_gains()
    assert gains[federation.rooftop_name] is None and gains["feeder"]["exchange"] is None
    total = gains["feeder"]["total"]
    assert total == gains["feeder"]["shared_weights"] and total["low"] <= total["gain"] <= total["high"]
    assert f"{total['gain']:+z.1%} (" in server.client.get("/").text

    (site,) = build_forecasters(run, readings)
    federated_rmse_kw = backtest_site(site, 0).rmse_kw
    local_members = {"local": deployed_model.baseline, "start": deployed_model.members["start"]}
    (site,) = build_forecasters(
        replace(run, sites={"feeder": replace(deployed_model, members=local_members)}), readings
    )
    assert total["gain"] == pytest.approx(1 - federated_rmse_kw / backtest_site(site, 0).rmse_kw, abs=1e-4)

    monkeypatch.setattr(gain_monitor, "measure_site_gain", lambda forecaster: None)
    assert get_gains() == gains  # It is cached.
