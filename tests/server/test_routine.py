"""The schedule, the archive, retention and retraining, on an injected clock."""

from dataclasses import replace
from datetime import UTC, datetime, time, timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import commonwatt
from commonwatt.errors import SettingsError
from commonwatt.forecasting import build_forecasters
from commonwatt.forecasting.expiry import describe_expired_forecasts
from commonwatt.readings.database.store import StoreError, StreamKey, make_records
from commonwatt.server.routine import archive, retraining
from commonwatt.server.routine.archive import ArchivedForecast, ForecastArchive
from commonwatt.server.routine.candidate import find_reason_to_keep_shared_weights
from commonwatt.server.routine.forecast_encoding import encode_forecast
from commonwatt.server.routine.issuer import list_daily_times_s
from commonwatt.server.routine.jobs import Routine
from commonwatt.server.routine.retention import apply_retention
from commonwatt.server.routine.retraining import RetrainingJob, retrain
from commonwatt.settings.routine import RoutineSettings

DAY_S = 86400


def make_forecast_table(site, origin_s, **columns):
    times = pl.from_epoch(pl.Series([origin_s, origin_s + 900, origin_s + 1800]), "s").dt.replace_time_zone("UTC")
    values = pl.Series([0.1, -2.5, 1e9], dtype=pl.Float32)
    columns = {"forecast_kw": values, **columns, "status": ["ok", "ok", "stale+flat"]}
    return pl.DataFrame({"site": site, "origin": times[0], "timestamp": times, **columns})


def archive_tables(store, schedule, *tables):
    ForecastArchive(store).add(
        [
            ArchivedForecast(table["site"][0], schedule, table["origin"].dt.epoch("s")[0], 7, "on_time", content)
            for table, content in zip(tables, map(encode_forecast, tables), strict=True)
        ]
    )


def test_archive_is_lossless_immutable_and_bounded(server, monkeypatch):
    store = server.refresher.service.store
    first = make_forecast_table("a", 0, data_age_h=pl.Series([None] * 3, dtype=pl.Float32))
    second = make_forecast_table(
        "b", 900, data_age_h=pl.Series([2] * 3, dtype=pl.Float32), p_over_limit=np.arange(3) / 3
    )
    archive_tables(store, "regular", second, first)
    archive_tables(store, "regular", first.with_columns(forecast_kw=0.0))

    table = ForecastArchive(store).read(None, "regular", 0, 901).drop("issued_at", "timing")

    assert_frame_equal(table, pl.concat([first, second], how="diagonal"), check_exact=True, check_column_order=False)
    with pytest.raises(StoreError, match="immutable"), store.open_transaction() as connection:
        connection.execute("UPDATE forecasts SET timing = 'late'")
    monkeypatch.setattr(archive, "MAX_FORECASTS_PER_READ", 1)
    assert server.client.get("/archive?schedule=regular").status_code == 422
    assert len(server.client.get("/archive?schedule=regular&start=1970-01-01T00:15Z").json()) == 3
    assert [server.client.get(path).json() for path in ("/archive", "/accuracy", "/sites/feeder/accuracy")] == [[]] * 3


@pytest.mark.parametrize(
    ("first_day", "local_time", "expected_utc"),
    [
        ("2025-10-25", time(9), ["07:00", "08:00"]),
        ("2025-10-25", time(2, 30), ["00:30", "00:30"]),  # Repeated on the second day.
        ("2025-03-29", time(2, 30), ["01:30", "00:59"]),  # Skipped on the second day.
    ],
)
def test_one_day_ahead_issue_per_day_across_clock_changes(first_day, local_time, expected_utc):
    start_s = int(datetime.fromisoformat(f"{first_day}T00:00Z").timestamp())
    times_s = [
        time_s
        for after_s in range(start_s, start_s + 2 * DAY_S, 600)
        for time_s in list_daily_times_s("Europe/Brussels", local_time, after_s, after_s + 600)
    ]
    assert [f"{datetime.fromtimestamp(time_s, UTC):%H:%M}" for time_s in times_s] == expected_utc


def test_missed_issue_is_late_if_its_inputs_changed_since(federation, server):
    feeder = federation.readings.filter(site="feeder")
    start_s = server.clock.now_s = int(federation.end_time.timestamp()) // 3600 * 3600 - 1
    server.post_table(feeder)
    routine = Routine(server.refresher.service, RoutineSettings.from_values(issue_at="off"))

    def run_jobs_at(hours):
        server.clock.now_s = start_s + hours * 3600
        routine.maintain_archive()

    run_jobs_at(0)
    run_jobs_at(0.1)
    run_jobs_at(1.5)
    server.clock.now_s += 3600
    server.post_table(feeder.tail(1))
    run_jobs_at(2.5)
    federation.run.save(server.run_directory)
    run_jobs_at(3.5)
    run_jobs_at(0.1)  # The clock is set back.

    rows = server.client.get("/sites/feeder/archive?schedule=regular").json()
    assert [row["timing"] for row in rows[::12]] == ["on_time", "caught_up", "late", "late"]
    assert datetime.fromisoformat(rows[12]["issued_at"]).timestamp() == start_s + 5400
    served = server.client.get("/sites/feeder/forecast", params={"origin": rows[0]["origin"]})
    assert [{name: row[name] for name in served.json()[0]} for row in rows[:12]] == served.json()
    assert "Commonwatt-Warning" not in served.headers
    server.clock.now_s = start_s + 1 + 6 * 3600
    assert "Commonwatt-Warning" not in server.client.get(f"{served.url}&output_step=1d").headers
    assert "wholly in the past" in server.client.get(served.url).headers["Commonwatt-Warning"]


def test_retention_counts_from_each_sites_latest_reading(server):
    store, now_s = server.refresher.service.store, 7 * DAY_S * 2000
    server.clock.now_s = now_s
    days_s = np.arange(-70, 0) * DAY_S
    silent_times_s = np.append(now_s - 350 * DAY_S + days_s, now_s)  # The last one is misdated.
    for site, times_s in {"live": now_s + days_s, "silent": silent_times_s}.items():
        store.add({StreamKey(site, "power_kw"): make_records(times_s, np.ones(len(times_s)))})
    for schedule in ("day-ahead", "regular"):
        archive_tables(store, schedule, *(make_forecast_table("a", now_s - age * DAY_S) for age in (13, 15, 401)))

    apply_retention(store, RoutineSettings.from_values(keep_readings="34d"))

    assert [len(store.read(site)[StreamKey(site, "power_kw")]) for site in ("live", "silent")] == [35, 36]
    assert store.fetch_rows("SELECT schedule, count(*) FROM forecasts GROUP BY 1") == [("day-ahead", 2), ("regular", 1)]


@pytest.mark.parametrize(
    "values", [{"issue_at": "9"}, {"issue_every": "7h"}, {"issue_every": "0"}, {"keep_readings": "1d"}]
)
def test_invalid_setting_is_rejected(values):
    with pytest.raises(SettingsError, match=f"--{next(iter(values)).replace('_', '-')} cannot be"):
        RoutineSettings.from_values(**values)


def perturb_weights(weights):
    rng = np.random.default_rng(0)
    return {name: values * rng.uniform(0, 2, values.shape).astype(np.float32) for name, values in weights.items()}


@pytest.fixture
def retrain_deployed_run(federation, server):
    """Return a function that retrains a run of the feeder like the one that `site join` saves."""
    server.post_table(federation.readings.filter(site="feeder"))
    job = RetrainingJob(
        run_directory=server.run_directory,
        database=server.refresher.service.store.path,
        input_options={},
        started_at=federation.end_time,
    )

    def retrain_run(member_weights, shared_weights, trained_until=federation.end_time - timedelta(days=4)):
        run = federation.run
        members = {"personal": member_weights}
        model = replace(run.sites["feeder"], members=members, trained_until_s=int(trained_until.timestamp()))
        replace(
            run,
            settings=run.settings.model_copy(update={"personalise": False}),
            sites=run.sites | {"feeder": model},
            shared=shared_weights,
            summary=run.summary.model_copy(update={"history": ()}),
        ).save(server.run_directory)
        return retrain(job), commonwatt.Run.load(server.run_directory)

    return retrain_run


def test_retraining_keeps_a_federations_weights_and_adds_new_sites(federation, server, retrain_deployed_run):
    server.client.post("/sites", json={"site": "annex", "timezone": "UTC", "limit_kw": 9})
    server.post_table(federation.readings.filter(site="feeder").with_columns(site=pl.lit("annex")))

    result, run = retrain_deployed_run(perturb_weights(federation.run.shared), federation.run.shared)

    assert (result.outcome, result.shared_weights, result.compared_sites) == ("adopted", "kept", 2)
    assert result.compared_from == federation.end_time - timedelta(days=2)
    assert run.sites["annex"].trained_until_s == result.compared_from.timestamp()
    assert run.sites["annex"].info.limit_kw == 9
    np.testing.assert_equal(run.shared, federation.run.shared)
    rooftop_name = federation.rooftop_name  # It has no readings in the database.
    np.testing.assert_equal(run.sites[rooftop_name].members, federation.run.sites[rooftop_name].members)
    for _ in range(2):  # Nothing has logged the adoption, as if the service had been killed after it.
        Routine(server.refresher.service, RoutineSettings.from_values(retrain_every="7d"))
        assert server.client.get("/retrainings").json() == [result.model_dump(mode="json")]


def test_worse_or_unjudged_run_is_not_adopted(federation, server, retrain_deployed_run, monkeypatch):
    weights = federation.run.shared
    result, run = retrain_deployed_run(weights, perturb_weights(weights))
    assert result.outcome == "rejected" and result.rmse_ratio > 1 and list(run.sites["feeder"].members) == ["personal"]

    result, _ = retrain_deployed_run(weights, weights, trained_until=federation.end_time - timedelta(hours=23))
    assert result.outcome == "skipped"

    monkeypatch.setattr(retraining, "compare_runs", lambda *_: federation.run.save(server.run_directory) or [0.5])
    result, run = retrain_deployed_run(weights, weights)
    assert "replaced during the retraining" in result.detail and run.summary == federation.run.summary


def test_shared_weights_are_retrained_only_with_all_their_readings_and_no_noise(federation):
    run, sites = federation.run, [site.series for site in build_forecasters(federation.run, federation.readings)]
    noisy_run = replace(run, settings=run.settings.model_copy(update={"epsilon": 8}))
    assert find_reason_to_keep_shared_weights(run, sites) is None
    assert "privacy budget" in find_reason_to_keep_shared_weights(noisy_run, sites)
    assert "lacks the readings" in find_reason_to_keep_shared_weights(run, sites[:1])
    one_site_run = replace(run, sites={sites[0].info.name: run.sites[sites[0].info.name]})
    assert "lacks the readings" in find_reason_to_keep_shared_weights(one_site_run, sites[:1])


def test_forecast_says_when_it_lies_wholly_in_the_past(federation, caplog):
    readings = federation.readings.filter(site="feeder")
    commonwatt.forecast(federation.run, readings, origin=federation.end_time)
    assert f"wholly in the past, up to {federation.end_time + timedelta(hours=6):%Y-%m-%d %H:%M} UTC" in caplog.text

    table = pl.concat([make_forecast_table("a", 0), make_forecast_table("b", 900)])
    assert describe_expired_forecasts(table, 900, 2699) is None
    assert describe_expired_forecasts(table, 900, 2700).startswith("1 of the 2 forecasts lies wholly in the past")
