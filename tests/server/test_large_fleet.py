"""A large fleet postpones its daily refits to a queue."""

from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import commonwatt
from commonwatt.core.cache import ArrayCache
from commonwatt.readings.database.store import StreamKey, make_records
from commonwatt.server import neighborhood
from commonwatt.server.routine.jobs import Routine
from commonwatt.settings.routine import RoutineSettings

QUARTER_HOUR = timedelta(minutes=15)


@pytest.fixture
def cached_fits(monkeypatch):
    """The entries of an empty cache, in a service whose one site counts as a large fleet."""
    arrays_by_digest = {}
    monkeypatch.setattr(neighborhood, "LARGE_FLEET_SITE_COUNT", 0)
    monkeypatch.setattr(ArrayCache, "store", lambda _, digest, arrays: arrays_by_digest.update({digest: arrays}))
    monkeypatch.setattr(ArrayCache, "load", lambda _, digest: arrays_by_digest.get(digest))
    return arrays_by_digest


def test_no_quarter_hour_waits_for_the_refit_after_midnight(server, federation, cached_fits):
    replace(federation.run, sites={"feeder": federation.run.sites["feeder"]}).save(server.run_directory)
    refresher, service = server.refresher, server.refresher.service
    midnight = federation.end_time.replace(hour=0, minute=0)
    feeder = federation.readings.filter(site="feeder")
    issue_times = [midnight + index * QUARTER_HOUR for index in range(-1, 5)]

    def select_readings(now):
        return feeder.filter(pl.col("timestamp") + 2 * QUARTER_HOUR <= now)

    def refresh_feeder():
        refresher.refresh_stale_sites()
        return next(status for status in refresher.get_statuses() if status.info.name == "feeder").forecast

    def refit_all():
        while service.refit_next_site():
            pass

    server.clock.now_s = issue_times[0].timestamp() - 1
    routine = Routine(service, RoutineSettings.from_values(issue_at="off", issue_every="15min"))
    server.post_table(select_readings(issue_times[0]))
    assert refresh_feeder() is None
    assert "commonwatt_sites_awaiting_refit 0.0" not in server.client.get("/metrics").text
    refit_all()
    fit_count = len(cached_fits)

    for now in issue_times:
        server.clock.now_s = now.timestamp()
        server.post_table(select_readings(now).tail(1))
        routine.maintain_archive()
        provisional = refresh_feeder()
        assert provisional["origin"][0] == select_readings(now)["timestamp"].max() + 2 * QUARTER_HOUR
    assert len(cached_fits) == fit_count
    archive = pl.DataFrame(server.client.get("/sites/feeder/archive?schedule=regular").json())
    assert archive["timing"].unique().to_list() == ["on_time"]
    assert archive["origin"].n_unique() == 4  # Two quarter-hours share the origin of a half-hourly site.

    refit_all()
    exact = refresh_feeder()
    assert not len(service.refit_queue) and not refresher.find_stale_sites()
    assert_frame_equal(exact, commonwatt.forecast(federation.run, select_readings(now)), rel_tol=1e-4)
    assert 0 < (provisional["forecast_kw"] / exact["forecast_kw"] - 1).abs().max() < 0.1


@pytest.mark.parametrize(("post_count", "expected_poll_count"), [(3, 4), (100, 31)])
def test_a_refresh_waits_for_a_pause_in_the_posts(server, monkeypatch, post_count, expected_poll_count):
    monkeypatch.setattr(neighborhood, "LARGE_FLEET_SITE_COUNT", 0)
    refresher, poll_count, poll_counts_at_refresh = server.refresher, 0, []

    def post_while_waiting(timeout_s):
        nonlocal poll_count
        if (poll_count := poll_count + 1) <= post_count:
            refresher.service.store.add({StreamKey("feeder", "power_kw"): make_records([1800 * poll_count], [1.0])})

    monkeypatch.setattr(refresher, "refresh_stale_sites", lambda _: poll_counts_at_refresh.append(poll_count))
    refresher._run_refresh_loop(
        SimpleNamespace(is_set=lambda: len(poll_counts_at_refresh) == 2, wait=post_while_waiting)
    )
    assert poll_counts_at_refresh == [0, expected_poll_count]
