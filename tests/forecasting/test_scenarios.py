"""`forecast --scenarios`: the paths' marginal distributions, their dependence and the table."""

import io
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from normal_forecaster import HORIZON, HOUR_COUNT, StandardNormalForecaster, sample_ar1_noise
from polars.testing import assert_frame_equal
from scipy import stats
from trained_federation import FEEDER, ROOF, get_trained_federation, run_command

from commonwatt import forecast
from commonwatt.cli import forecast as commands
from commonwatt.errors import SettingsError
from commonwatt.forecasting.scenarios import sample_scenarios_kw

ORIGINS = np.arange(24 * 40, HOUR_COUNT, 97)
ORIGIN = datetime(2025, 10, 25, 7, tzinfo=UTC)


def sample_paths_kw(site, origins=ORIGINS, scenario_count=400):
    """Return the paths of all `origins` as [path, lead]."""
    return sample_scenarios_kw(site, origins, 0, np.arange(HORIZON), scenario_count).reshape(-1, HORIZON)


@pytest.mark.parametrize("correlation", [0.0, 0.6, 0.95])
def test_paths_have_the_autocorrelation_of_the_errors(correlation):
    paths_kw = sample_paths_kw(StandardNormalForecaster(sample_ar1_noise(correlation)))
    expected = correlation ** abs(np.subtract.outer(np.arange(HORIZON), np.arange(HORIZON)))
    np.testing.assert_allclose(np.corrcoef(paths_kw.T), expected, atol=0.2)
    assert paths_kw.sum(1).std() == pytest.approx(np.sqrt(expected.sum()), rel=0.1)


@pytest.mark.parametrize("correlation", [-0.8, 0.0, 0.8])
def test_paths_have_the_correlation_between_sites(correlation):
    first_kw, noise_kw = sample_ar1_noise(0.5, seed=1), sample_ar1_noise(0.5, seed=2)
    second_kw = correlation * first_kw + np.sqrt(1 - correlation**2) * noise_kw
    second_kw[:100] = np.nan
    sites = StandardNormalForecaster(first_kw, "first"), StandardNormalForecaster(second_kw, "second")
    first_paths_kw, second_paths_kw = (sample_paths_kw(site).ravel() for site in sites)
    assert np.corrcoef(first_paths_kw, second_paths_kw)[0, 1] == pytest.approx(correlation, abs=0.1)


def test_summed_paths_of_many_independent_sites_have_the_spread_of_their_total():
    sites = [StandardNormalForecaster(sample_ar1_noise(0.5, seed), f"site {seed}") for seed in range(100)]
    total_kw = sum(sample_paths_kw(site, ORIGINS[-1:]) for site in sites)
    assert total_kw.std() == pytest.approx(np.sqrt(len(sites)), rel=0.15)


@pytest.mark.parametrize("scenario_count", [1, 50])
def test_sites_without_history_share_paths_with_the_forecast_quantiles(scenario_count):
    sites = StandardNormalForecaster(np.zeros(3), "first"), StandardNormalForecaster(np.ones(3), "second")
    first_kw, second_kw = (sample_paths_kw(site, np.array([3]), scenario_count) for site in sites)
    np.testing.assert_array_equal(first_kw, second_kw)
    expected_kw = stats.norm.ppf((np.arange(scenario_count) + 0.5) / scenario_count)
    np.testing.assert_allclose(np.sort(first_kw.T), np.tile(expected_kw, (HORIZON, 1)), atol=1e-6)


def test_paths_ignore_readings_after_the_origin():
    power_kw = sample_ar1_noise(0.6)
    full_site, truncated_site = StandardNormalForecaster(power_kw), StandardNormalForecaster(power_kw[: ORIGINS[3]])
    np.testing.assert_array_equal(sample_paths_kw(full_site)[1200:1600], sample_paths_kw(truncated_site, ORIGINS[3:4]))


@pytest.mark.parametrize(("name_column", "options"), [("site", {"day_ahead": True}), ("group", {"groups": True})])
def test_scenarios_reproduce_the_quantiles(name_column, options):
    federation = get_trained_federation()
    keys = [name_column, "origin", "timestamp"]
    expected = forecast(federation.run, federation.readings, ORIGIN, quantiles="2,10,50,90", **options)
    table = forecast(federation.run, federation.readings, ORIGIN, scenarios=25, **options)
    assert table.columns == [name_column, "origin", "scenario", "timestamp", "power_kw"]
    assert table["scenario"].unique().sort().to_list() == list(range(25)) and len(table) == 25 * len(expected)
    order_statistics = {f"q{4 * rank + 2}_kw": pl.col("power_kw").sort().get(rank) for rank in (0, 2, 12, 22)}
    quantiles = table.group_by(keys, maintain_order=True).agg(**order_statistics)
    assert_frame_equal(quantiles, expected.select(quantiles.columns), rel_tol=1e-3, abs_tol=2e-3)
    if name_column == "site":
        roof = table.filter(site=ROOF)
        assert roof["timestamp"].n_unique() == 25  # The clocks go back on that day.
        assert roof.filter(~pl.col("timestamp").dt.hour().is_between(5, 20))["power_kw"].max() == 0
        assert 0 < roof["power_kw"].max() <= federation.sites.filter(site=ROOF)["capacity_kw"].item()


def test_command_gives_a_site_the_same_paths_with_or_without_other_sites(tmp_path):
    federation = get_trained_federation()
    federation.readings.filter(site=FEEDER).write_parquet(tmp_path / "feeder.parquet")
    arguments = federation.directory / "run", tmp_path / "feeder.parquet", "--scenarios", 7, "--horizon", "2h"
    alone = pl.read_csv(io.StringIO(run_command(commands.forecast, *arguments, "--no-exchange"))).filter(site=FEEDER)
    together = forecast(federation.run, federation.readings, scenarios=7, horizon="2h", exchange=False)
    np.testing.assert_allclose(alone["power_kw"], together.filter(site=FEEDER)["power_kw"], rtol=1e-4)


def test_rejects_too_many_scenarios_or_rows(monkeypatch):
    federation = get_trained_federation()
    for scenario_count in (0, 10_001, 2.5):
        with pytest.raises(SettingsError, match="--scenarios cannot be"):
            forecast(federation.run, federation.readings, scenarios=scenario_count)
    monkeypatch.setattr("commonwatt.forecasting.api.MAX_SCENARIO_ROWS", 1000)
    with pytest.raises(SettingsError, match=r"of 120 rows each exceed the limit of 1,000 rows; ask for at most 8 "):
        forecast(federation.run, federation.readings, scenarios=9, day_ahead=True)
