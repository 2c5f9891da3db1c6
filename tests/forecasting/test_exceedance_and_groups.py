"""Exceedance probabilities and group quantiles, for sites with Gaussian errors of known correlation."""

from dataclasses import replace

import numpy as np
import pytest
from normal_forecaster import HORIZON, HOUR_COUNT, StandardNormalForecaster, sample_ar1_noise
from scipy import stats

from commonwatt.errors import ReadingsError
from commonwatt.forecasting.exceedance import compute_exceedance_probabilities
from commonwatt.forecasting.groups import GroupForecaster, build_group_forecasters
from commonwatt.forecasting.scenarios import sample_scenarios_kw

ORIGINS = np.arange(24 * 40, HOUR_COUNT, 17)


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_exceedance_probabilities_match_multivariate_normal(correlation):
    site = StandardNormalForecaster(sample_ar1_noise(correlation), limit_kw=0.8, backfeed_limit_kw=1.0)
    covariance = correlation ** abs(np.subtract.outer(np.arange(HORIZON), np.arange(HORIZON)))
    for exceedance, limit_kw in zip(compute_exceedance_probabilities(site, ORIGINS), (0.8, 1.0), strict=True):
        assert np.allclose(exceedance.interval_probability, stats.norm.sf(limit_kw), atol=1e-4)
        expected = 1 - stats.multivariate_normal(cov=covariance, seed=0).cdf([limit_kw] * HORIZON)
        assert exceedance.horizon_probability.mean() == pytest.approx(expected, rel=0.07)


def test_any_time_probability_is_the_fraction_of_exceeding_scenarios():
    site = StandardNormalForecaster(sample_ar1_noise(0.6), limit_kw=1.9, backfeed_limit_kw=1.2)
    over_limit, over_backfeed = compute_exceedance_probabilities(site, ORIGINS[:8])
    paths_kw = sample_scenarios_kw(site, ORIGINS[:8], 0, np.arange(HORIZON), 1000)
    np.testing.assert_allclose(over_limit.horizon_probability, (paths_kw.max(2) > 1.9).mean(1), atol=0.003)
    np.testing.assert_allclose(over_backfeed.horizon_probability, (paths_kw.min(2) < -1.2).mean(1), atol=0.003)


def test_limit_out_of_reach_needs_no_past_forecasts():
    site = StandardNormalForecaster(sample_ar1_noise(0.6), limit_kw=4)
    (exceedance,) = compute_exceedance_probabilities(site, ORIGINS[:1])
    assert exceedance.horizon_probability == 0 and site.predicted_origin_count == 1


def test_extreme_limits_give_certainty_and_pv_backfeed_is_positive():
    over_limit, over_backfeed = compute_exceedance_probabilities(
        StandardNormalForecaster(sample_ar1_noise(0), kind="pv", limit_kw=-9, backfeed_limit_kw=9), ORIGINS
    )
    assert (over_limit.horizon_probability == 1).all() and (over_limit.interval_probability == 1).all()
    assert over_backfeed.limit.power_kw == 9
    assert not over_backfeed.horizon_probability.any() and not over_backfeed.interval_probability.any()


@pytest.mark.parametrize("correlation", [0.0, 0.5, 1.0])
def test_group_interval_reflects_error_correlation(correlation):
    common_noise, *site_noises = np.random.default_rng(1).standard_normal((5, HOUR_COUNT))
    readings_kw = [np.sqrt(correlation) * common_noise + np.sqrt(1 - correlation) * noise for noise in site_noises]
    readings_kw[0][500:1500:3] = np.nan
    group = GroupForecaster("all", [StandardNormalForecaster(power_kw) for power_kw in readings_kw])
    _, q10_kw, _, q90_kw = group.predict(ORIGINS).mean((0, 1))
    total_std_kw = np.sqrt(4 + 12 * correlation)
    assert np.diff(stats.norm.cdf([q10_kw, q90_kw], scale=total_std_kw)) == pytest.approx(0.81, abs=0.03)


def test_group_probabilities_apply_to_load_minus_pv():
    load_kw, pv_kw = sample_ar1_noise(0.7, seed=1), sample_ar1_noise(0.7, seed=2)
    sites = [
        StandardNormalForecaster(load_kw, group_limit_kw=0.7, limit_kw=0.1),
        StandardNormalForecaster(0.6 * load_kw + 0.8 * pv_kw, kind="pv", group_backfeed_limit_kw=0.7),
    ]
    group = GroupForecaster("all", sites)
    assert group.kind == "net_load"
    net_variance = 0.4**2 + 0.8**2
    covariance = net_variance * 0.7 ** abs(np.subtract.outer(np.arange(HORIZON), np.arange(HORIZON)))
    # Averaging over both limits cancels the sampling error of the total's mean.
    exceedances = compute_exceedance_probabilities(group, ORIGINS)
    assert [exceedance.limit.power_kw for exceedance in exceedances] == [0.7, -0.7]
    expected = stats.norm.sf(0.7, scale=np.sqrt(net_variance))
    assert np.mean([exceedance.interval_probability for exceedance in exceedances]) == pytest.approx(expected, abs=0.02)
    expected = 1 - stats.multivariate_normal(cov=covariance, seed=0).cdf([0.7] * HORIZON)
    assert np.mean([exceedance.horizon_probability for exceedance in exceedances]) == pytest.approx(expected, abs=0.03)


def test_rejects_conflicting_group_limits():
    sites = [StandardNormalForecaster(np.zeros(48), group_limit_kw=limit_kw) for limit_kw in (5, None, 7)]
    with pytest.raises(ReadingsError, match="group_limit_kw from 5 to 7"):
        GroupForecaster("all", sites)


def test_group_without_history_sums_site_quantiles():
    group = GroupForecaster("all", [StandardNormalForecaster(np.zeros(2)) for _ in range(3)])
    assert group.predict(np.array([2]))[0, 0, 3] == pytest.approx(3 * stats.norm.ppf(0.9), rel=0.05)


def test_rejects_misaligned_or_ungrouped_sites():
    site, shifted = StandardNormalForecaster(np.zeros(48)), StandardNormalForecaster(np.zeros(48))
    shifted.series = replace(shifted.series, start_s=1800)
    with pytest.raises(ReadingsError, match="are not aligned"):
        GroupForecaster("all", [site, shifted])
    with pytest.raises(ReadingsError, match="group column"):
        build_group_forecasters([site])
