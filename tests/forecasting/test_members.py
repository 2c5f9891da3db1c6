"""External members: what they see, how they are weighted, and how they fail."""

from dataclasses import replace

import numpy as np
import pytest
from factories import FEEDER_INFO, ROOFTOP_INFO, START_S, generate_feeder_kw, make_series
from pretrained_forecasters import FEEDER_KW, ROOFTOP_KW, make_forecaster

from commonwatt.core.series import Covariate, ForecastWeather
from commonwatt.errors import MemberError
from commonwatt.exchange.signals import RegionalSignal
from commonwatt.exchange.terms import get_signal_key
from commonwatt.forecasting import build_forecast_table
from commonwatt.forecasting.members.requests import build_request
from commonwatt.forecasting.members.weighting import fit_member_weights
from commonwatt.forecasting.neighbors.forecaster import attach_signals
from commonwatt.members.lightgbm import LightGBMMember
from commonwatt.members.loading import MemberLoader
from commonwatt.settings.forecast import ForecastSettings

ORIGINS = np.arange(14 * 24, 22 * 24, 23)
ACTUAL_KW = FEEDER_KW[ORIGINS[:, None] + np.arange(24)]


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "commonwatt" / "members"


class FunctionMember:
    """Applies `function` to each request, and records the requests."""

    def __init__(self, function, **attributes):
        vars(self).update(attributes, function=function, requests=[])

    def predict(self, requests):
        self.requests += requests
        return [self.function(request) for request in requests]


def repeat_yesterday(request):
    return np.resize(request.history_kw[-24:], request.step_count)


def look_up(values_kw):
    """Return a member function that knows `values_kw`, as a dispatch plan would."""
    return lambda request: values_kw.take((request.times_s[-request.step_count :] - START_S) // 3600, mode="clip")


def add_member(site, member):
    site.member_runners = MemberLoader(member).load()
    return site


def compute_rmse_kw(forecasts_kw):
    return np.sqrt(np.mean((forecasts_kw[..., 0] - ACTUAL_KW) ** 2))


def test_weights_approach_the_least_squares_solution():
    # Independent errors with variances 1, 1 and 2 have optimal weights 0.4, 0.4 and 0.2.
    rng = np.random.default_rng(0)
    forecasts_kw = rng.normal(0, np.sqrt([1, 1, 2]), (2000, 24, 3)).transpose(2, 0, 1)[..., None] + [0, -1, 0, 1]
    forecasts_kw[2, ..., 1:] *= 4

    fitted = fit_member_weights(forecasts_kw[0], forecasts_kw[1:], np.zeros((2000, 24)), 3600, np.zeros(2))

    np.testing.assert_allclose(fitted.weights, [[0.4, 0.2]] * 4, atol=0.015)
    np.testing.assert_allclose(fitted.error_ratios[:3], [[1, np.sqrt(2)]] * 3, atol=0.04)
    np.testing.assert_allclose(fitted.width_scales[:3], [[1, 0.25]] * 3)
    np.testing.assert_allclose(fitted.interval_factors[:3], np.sqrt(0.4), atol=0.02)


def test_member_that_adds_only_noise_loses_its_prior_weight():
    # The member has 1.4 times the networks' RMSE, and its optimal weight is 0.
    forecasts_kw = np.random.default_rng(0).normal(size=(2, 21, 24, 1)).cumsum(0) + np.array([0, -1, 0, 1])

    fitted = fit_member_weights(forecasts_kw[0], forecasts_kw[1:], np.zeros((21, 24)), 3600, np.array([0.4]))

    assert fitted.weights.max() < 0.05


def test_accurate_member_reduces_the_error_and_narrows_the_interval():
    member = FunctionMember(look_up(FEEDER_KW + np.random.default_rng(1).normal(0, 0.5, len(FEEDER_KW))))

    forecasts_kw = add_member(make_forecaster(FEEDER_KW), member).predict(ORIGINS)

    assert compute_rmse_kw(forecasts_kw) < 0.6  # The networks cannot do better than the noise of 3 kW.
    assert 0.7 < np.mean((forecasts_kw[..., 1] <= ACTUAL_KW) & (forecasts_kw[..., 3] >= ACTUAL_KW)) < 0.95
    assert (np.diff(forecasts_kw[..., 1:]) > 0).all()


@pytest.mark.parametrize("constant_kw", [0, 100, 1e6])
def test_useless_member_costs_nearly_nothing(constant_kw):
    member = FunctionMember(lambda request: np.full(request.step_count, constant_kw), prior_weight=0.5)
    site = add_member(make_forecaster(FEEDER_KW), member)

    assert compute_rmse_kw(site.predict(ORIGINS)) < 1.02 * compute_rmse_kw(site.without_members().predict(ORIGINS))


@pytest.mark.parametrize("latency_steps", [0, 26])
def test_backtest_equals_live_forecast(latency_steps):
    def predict(power_kw, origins):
        member = FunctionMember(repeat_yesterday, prior_weight=0.5)
        return add_member(make_forecaster(power_kw), member).predict(origins, latency_steps)

    live_kw = predict(FEEDER_KW[: ORIGINS[5] - latency_steps], ORIGINS[5:6])

    np.testing.assert_allclose(predict(FEEDER_KW, ORIGINS)[5], live_kw[0], rtol=1e-4)


def test_request_has_only_the_data_available_at_its_origin():
    indices = np.arange(len(FEEDER_KW))
    values, end_s = indices[None].astype(np.float32), START_S + 3600 * (indices[None] + 1)
    signal = RegionalSignal(
        get_signal_key(FEEDER_INFO), 3600, START_S // 3600, 5e-3 * values[0], np.full(len(indices), 5)
    )
    site = make_forecaster(
        FEEDER_KW,
        weather={"temperature_c": values[0]},
        forecast_weather={"temperature_c": ForecastWeather(values, end_s - 10 * 3600)},
        covariates={"price": Covariate(values), "dust": Covariate(values, end_s, is_future=False)},
    )
    member = FunctionMember(repeat_yesterday, history_days=2)
    (site,) = attach_signals([add_member(site, member)], [signal], {})

    site.predict(np.array([500]), latency_steps=6)

    request = member.requests[-1]
    assert (request.origin_s, request.step_count) == (START_S + 500 * 3600, 48)
    np.testing.assert_array_equal(request.times_s, START_S + 3600 * np.arange(446, 542))
    np.testing.assert_allclose(request.history_kw, FEEDER_KW[446:494], rtol=1e-6)
    for array, end_index in [
        (request.weather["temperature_c"], 494),
        (request.weather_forecast["temperature_c"], 510),
        (request.future_covariates["price"], 542),
        (request.past_covariates["dust"], 500),
        (request.neighbor_signals["load"] * 1000, 500),
    ]:
        np.testing.assert_allclose(array, np.where(indices < end_index, indices, np.nan)[446:542], rtol=1e-4)
        assert array.base is None  # A view would expose the rest of the series.
    assert request.history_kw.base is None


def test_member_sees_and_forecasts_the_effect_of_a_covariate():
    price = np.random.default_rng(2).random(len(FEEDER_KW), np.float32)
    power_kw, member = FEEDER_KW - 30 * price, FunctionMember(look_up(FEEDER_KW - 30 * price))
    site = add_member(make_forecaster(power_kw, covariates={"price": Covariate(price[None])}), member)

    forecasts_kw = site.predict(np.array([500]))

    assert site.restated
    np.testing.assert_allclose(member.requests[-1].history_kw, power_kw[:500], rtol=1e-5)
    np.testing.assert_allclose(forecasts_kw[0, :, 0], power_kw[500:524], atol=1)  # The noise is 3 kW.


def test_pv_member_cannot_generate_at_night():
    site = make_forecaster(ROOFTOP_KW, ROOFTOP_KW, ROOFTOP_INFO)
    forecasts_kw = add_member(site, FunctionMember(look_up(ROOFTOP_KW + 0.1))).predict(ORIGINS)

    actual_kw = ROOFTOP_KW[ORIGINS[:, None] + np.arange(24)]
    assert not forecasts_kw[site.compute_upper_bound_kw(ORIGINS - 1, ORIGINS) == 0].any()
    assert abs(forecasts_kw[..., 0] - actual_kw).max() < 0.3


def test_past_forecasts_are_sampled_and_cached_by_content(cache_directory):
    def count_requests(power_kw, cache_key="1"):
        member = FunctionMember(repeat_yesterday, cache_key=cache_key, history_days=1)
        site = make_forecaster(power_kw, info=replace(FEEDER_INFO, limit_kw=130))
        build_forecast_table([add_member(site, member)], ForecastSettings.from_values())
        return len(member.requests)

    corrected_kw = FEEDER_KW + (np.arange(len(FEEDER_KW)) == len(FEEDER_KW) - 1)
    assert count_requests(FEEDER_KW) == 21  # One for each day after the third, and the new forecast.
    assert count_requests(FEEDER_KW) == 0
    assert count_requests(corrected_kw) == 1
    assert count_requests(FEEDER_KW, "2") == 21
    assert {path.stat().st_mode & 0o777 for path in cache_directory.iterdir()} == {0o600}


@pytest.mark.parametrize(("value", "warning_count"), [(None, 0), ([np.nan] * 24, 1), ([np.inf] * 24, 1)])
def test_member_without_a_forecast_is_excluded(value, warning_count, caplog):
    site = add_member(make_forecaster(FEEDER_KW), FunctionMember(lambda request: value, prior_weight=0.5))

    np.testing.assert_allclose(site.predict(ORIGINS), site.without_members().predict(ORIGINS), rtol=1e-6)
    assert caplog.text.count("custom:FunctionMember returned NaN or infinite values at site 'feeder'") == warning_count


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (FunctionMember(lambda request: 1 / 0), r"failed at site 'feeder' \(ZeroDivisionError.*--member none"),
        (FunctionMember(lambda request: np.ones(3)), r"shape \(3,\).*return \(24,\)"),
        (FunctionMember(repeat_yesterday, predict=lambda requests: []), "returned 0 forecasts for 18 requests"),
        (FunctionMember(repeat_yesterday, prior_weight=2), "prior_weight = 2; choose a number from 0 to 1"),
        (object(), "object is not a member"),
        ("lightgmb", "There is no member 'lightgmb'"),
        ("missing_package.module:Member", "No module named 'missing_package'"),
        ("chronos:../missing", "neither a directory nor a model id"),
        (["lightgbm", "lightgbm"], "Two members are called lightgbm"),
    ],
)
def test_faulty_member_is_reported(member, message):
    with pytest.raises(MemberError, match=message):
        add_member(make_forecaster(FEEDER_KW), member).predict(ORIGINS)


def test_lightgbm_learns_a_covariate_and_abstains_without_history(cache_directory):
    price = np.random.default_rng(2).integers(0, 2, 40 * 24).astype(np.float32)
    power_kw = generate_feeder_kw(40) - 40 * price
    series = make_series(power_kw, covariates={"price": Covariate(price[None])})
    requests = [build_request(series, {}, origin - 1, origin, 24, 10_000) for origin in (30, 38 * 24, 39 * 24)]

    early_kw, *forecasts_kw = LightGBMMember().predict(requests)

    assert early_kw is None
    assert np.sqrt(np.mean((np.concatenate(forecasts_kw) - power_kw[-48:]) ** 2)) < 8  # 20 kW without the price.
