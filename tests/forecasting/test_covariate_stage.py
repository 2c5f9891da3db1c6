"""The covariate stage, on hourly readings with a known effect."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from factories import ROOFTOP_INFO, START_S, generate_feeder_kw, generate_rooftop_kw
from pretrained_forecasters import make_clean_series, make_forecaster
from scipy.signal import lfilter

from commonwatt.core.series import Covariate
from commonwatt.evaluation.backtest_result import backtest_site
from commonwatt.forecasting.covariates import fit_cache
from commonwatt.forecasting.covariates.effects import CovariateEffects
from commonwatt.forecasting.covariates.fitting import fit_covariates
from commonwatt.forecasting.validation.findings import describe_findings
from commonwatt.forecasting.validation.status import Status
from commonwatt.reporting.report.covariates_section import build_covariate_blocks

DAY_COUNT = 45  # With a clock change on day 29.
END = 24 * DAY_COUNT
INDICES = np.arange(END)
BASE_KW = generate_feeder_kw(DAY_COUNT)
ORIGINS = np.arange(END - 7 * 24, END - 24, 5)


def generate_autoregression(correlation, seed=1):
    noise = np.random.default_rng(seed).normal(size=END)
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise)


PRICE = 80 + 20 * generate_autoregression(0.8) + 10 * np.sin(INDICES * np.pi / 12)


def make_future(values):
    return Covariate(np.asarray(values, np.float32)[None])


def make_past(values):
    return Covariate(np.asarray(values, np.float32)[None], START_S + 3600 * (INDICES[None] + 1), is_future=False)


def compute_rmse_kw(forecaster, lead_count=24):
    targets = ORIGINS[:, None] + np.arange(lead_count)
    errors_kw = forecaster.predict(ORIGINS)[:, :lead_count, 0] - forecaster.series.power_kw[targets]
    return np.sqrt(np.mean(errors_kw**2))


@pytest.mark.parametrize(
    "effect_kw",
    [
        -25.0 * (PRICE > 95),
        -0.005 * (PRICE - 80) * generate_feeder_kw(DAY_COUNT, 0),
        -0.5 * (PRICE - 80) + 0.3 * (np.roll(PRICE, 3) - 80),
    ],
    ids=["threshold", "proportional", "rebound"],
)
def test_price_response_is_recovered(effect_kw):
    series = make_clean_series(BASE_KW + effect_kw, covariates={"price": make_future(PRICE)})
    errors_kw, anomalies_kw = (
        (values - values.mean(0))
        for values in (
            (effect_kw - CovariateEffects(series, fit_covariates(series)).history_kw).reshape(-1, 24)[-5:],
            effect_kw.reshape(-1, 24)[-5:],
        )
    )
    assert errors_kw.var() < 0.1 * anomalies_kw.var()


def test_noise_is_not_selected():
    correlations = [0, 0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
    covariates = {
        str(seed): (make_future if seed % 2 else make_past)(generate_autoregression(correlation, seed))
        for seed, correlation in enumerate(correlations, 2)
    }
    covariates |= {"constant": make_future(np.full(END, 0.1)), "empty": make_future(np.full(END, np.nan))}
    assert not fit_covariates(make_clean_series(BASE_KW, covariates=covariates)).terms


@pytest.fixture(scope="module")
def price_forecaster():
    return make_forecaster(BASE_KW - 0.5 * (PRICE - 80), covariates={"price": make_future(PRICE)})


def test_forecast_with_the_price_reaches_the_noise_level(price_forecaster):
    assert compute_rmse_kw(price_forecaster) < 3.6  # The noise is 3 kW, and the response over 10 kW.


def test_cached_fit_equals_the_fit(price_forecaster, monkeypatch):
    series = price_forecaster.delivery.usable
    fit_cache.get_covariate_fit(series)
    monkeypatch.setattr(fit_cache, "fit_covariates", None)
    actual = fit_cache.get_covariate_fit(series)
    expected = fit_covariates(series)
    assert actual.terms == expected.terms != ()
    np.testing.assert_array_equal(actual.coefficients, expected.coefficients)
    np.testing.assert_array_equal(actual.distributions["price"].mean, expected.distributions["price"].mean)


def test_exported_function_equals_predict(price_forecaster):
    predict_kw, inputs = price_forecaster.build_forecast_function(END - 30)
    np.testing.assert_allclose(
        jax.jit(predict_kw)(inputs), price_forecaster.predict(np.array([END - 30]))[0], rtol=1e-4
    )


def test_missing_covariate_widens_the_intervals_and_is_named(price_forecaster):
    origins = np.array([END - 12])
    forecast_kw, status = price_forecaster.predict(origins)[0], price_forecaster.compute_status(origins)[0]
    widths_kw = forecast_kw[:, 3] - forecast_kw[:, 1]
    assert status.tolist() == [0] * 12 + [Status.NO_COVARIATE] * 12
    assert widths_kw[:12].max() < 12 and 20 < widths_kw[18:].mean() < 35  # 2.56 standard deviations
    assert "'feeder' ('price')" in describe_findings(price_forecaster.collect_findings(END - 12))[0]


def test_past_covariate_leads_the_readings():
    occupancy = generate_autoregression(0.5)
    forecaster = make_forecaster(BASE_KW + 10 * np.roll(occupancy, 6), covariates={"occupancy": make_past(occupancy)})
    assert compute_rmse_kw(forecaster, 6) < 3.6 < 8 < compute_rmse_kw(forecaster)


def test_dust_scales_pv_and_leaves_the_night():
    dust, clean_kw = np.repeat(np.random.default_rng(3).uniform(0, 0.6, 2 * DAY_COUNT), 12), generate_rooftop_kw(1)
    power_kw = np.tile(clean_kw, DAY_COUNT) * (1 - dust) * (1 + 0.02 * generate_autoregression(0))
    forecaster = make_forecaster(
        power_kw, power_kw, replace(ROOFTOP_INFO, latitude=None), covariates={"dust": make_future(dust)}
    )
    assert compute_rmse_kw(forecaster) < 0.02 * clean_kw.max()
    assert not forecaster.predict(ORIGINS[:1])[0, (ORIGINS[0] + np.arange(24)) % 24 == 0].any()


@pytest.mark.parametrize("origin", [24 * 16, END - 61])
def test_forecast_is_independent_of_later_data(origin):
    occupancy, is_later = generate_autoregression(0.5, 2), origin <= INDICES
    power_kw = BASE_KW - 20.0 * (PRICE > 90) + 8 * np.roll(occupancy, 2)
    # A preliminary price is known for all times, and the final one six hours ahead.
    prices = np.array([PRICE + 8 * generate_autoregression(0, 3), PRICE], np.float32)
    available_s = np.array([0 * INDICES, START_S + 3600 * (INDICES - 6)])
    full = make_forecaster(
        power_kw, covariates={"price": Covariate(prices, available_s), "people": make_past(occupancy)}
    )
    changed_prices = np.where(available_s > START_S + 3600 * origin, np.float32(500), prices)
    covariates = {"price": Covariate(changed_prices, available_s), "people": make_past(occupancy + 9 * is_later)}
    live = make_forecaster(power_kw[:origin], covariates=covariates)
    assert live.restated
    np.testing.assert_allclose(live.predict(np.array([origin])), full.predict(np.array([origin])), rtol=1e-4)


def test_report_shows_each_contribution(price_forecaster):
    covariates = price_forecaster.series.covariates | {"noise": make_past(generate_autoregression(0, 5))}
    site = price_forecaster.with_series(
        make_clean_series(price_forecaster.series.power_kw[:-24], covariates=covariates)
    )
    site.model = replace(site.model, trained_until_s=START_S + 3600 * (END - 120))
    table, plot = build_covariate_blocks([site], {"feeder": backtest_site(site, 0)})
    noise_row, price_row = table.rows
    assert noise_row[1:] == ["noise", "up to the origin", "+0.0%", "not used"]
    assert float(price_row[3].rstrip("%")) > 100
    assert float(price_row[4].replace("\N{MINUS SIGN}", "-").split()[0]) == pytest.approx(-0.5, abs=0.03)
    assert np.corrcoef(plot.traces[0].y, PRICE[-24:] - 10 * np.sin(INDICES[-24:] * np.pi / 12))[0, 1] < -0.9
