"""Worker processes fill the cache of daily fits. The oracle is the same forecast without them."""

import sys
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from trained_federation import FEEDER, TRAINED_UNTIL, get_trained_federation

from commonwatt import forecast
from commonwatt.core.storage import get_cache_directory
from commonwatt.forecasting import batching
from commonwatt.forecasting.api import build_forecast_table, load_forecasters
from commonwatt.forecasting.neighbors.forecaster import NeighborForecaster
from commonwatt.forecasting.workers import pool
from commonwatt.forecasting.workers.job import create_job
from commonwatt.model.daily_fits import RefitRequiredError, postpone_refits
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.settings.forecast import ForecastSettings


@pytest.fixture
def use_empty_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(get_cache_directory() / "jax"))
    return lambda: monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def test_worker_caches_every_fit_of_sites_with_weather_limits_events_covariates_and_neighbors(use_empty_cache):
    federation, settings = get_trained_federation(), ForecastSettings.from_values()
    readings = federation.earlier.filter(pl.col("timestamp") >= TRAINED_UNTIL - timedelta(days=12))
    times = federation.readings["timestamp"].unique().sort()
    inputs = {
        "sites": federation.sites.with_columns(owner=pl.lit("utility")),
        "events": pl.DataFrame({"site": FEEDER, "start": TRAINED_UNTIL - timedelta(days=5), "end": None, "factor": 2}),
        "future_covariates": pl.DataFrame({"timestamp": times, "price": np.random.default_rng(0).random(len(times))}),
    }

    def load_sites():
        sites = load_forecasters(federation.run, readings, ExchangeSettings.from_values(), None, dict(inputs))
        return [site.as_live() for site in sites]

    def forecast_from_cache():
        with postpone_refits(accepts_outdated_fits=False):
            return [build_forecast_table([site], settings) for site in load_sites()]

    use_empty_cache()
    with pytest.raises(RefitRequiredError):
        forecast_from_cache()
    sites = load_sites()
    assert any(isinstance(site, NeighborForecaster) for site in sites)
    with pool.open_worker_pool(1) as workers:
        assert workers._idle_workers.get() is None
        workers.refit(lambda: create_job(sites, [site.series.raw_end_index for site in sites], None), lambda: None)
        worker = workers._idle_workers.get_nowait()
    assert worker.poll() is not None
    tables = forecast_from_cache()
    use_empty_cache()
    for table, site in zip(tables, load_sites(), strict=True):
        assert_frame_equal(table, build_forecast_table([site], settings), rel_tol=1e-4, abs_tol=1e-4)


def test_failed_worker_only_causes_a_warning(use_empty_cache, monkeypatch, caplog):
    federation = get_trained_federation()
    expected = forecast(federation.run, federation.earlier)
    use_empty_cache()
    monkeypatch.setattr(batching, "count_workers", lambda _: 1)
    monkeypatch.setattr(pool, "_WORKER_COMMAND", (sys.executable, "-c", "exit(3)"))
    assert_frame_equal(forecast(federation.run, federation.earlier), expected, rel_tol=1e-4, abs_tol=1e-4)
    assert caplog.text.count("A worker process has exited with status 3") == 1


def test_workers_need_cores_memory_many_sites_and_a_writable_cache(use_empty_cache, monkeypatch, tmp_path):
    monkeypatch.setattr(pool, "count_cores", lambda: 4)
    monkeypatch.setattr(pool, "_MIN_BYTES_PER_PROCESS", 1000)
    monkeypatch.setattr(pool, "_CGROUP_LIMIT_PATHS", [limit_path := tmp_path / "memory.max"])
    use_empty_cache()
    assert pool.count_workers(1000) == 0
    pool.fit_cache.store(b"digest", {})
    assert [pool.count_workers(site_count) for site_count in (1, 63, 64, 96, 1000)] == [0, 0, 1, 2, 3]
    for limit, expected_count in (("max", 3), ("2999", 1), ("500", 0)):
        limit_path.write_text(f"{limit}\n")
        assert pool.count_workers(1000) == expected_count
