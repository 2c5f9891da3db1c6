import numpy as np
import pytest
from factories import make_series
from scipy.stats import norm

from commonwatt.forecasting.ensemble import (
    EnsembleCalibrator,
    combine_member_forecasts,
    compute_coefficients,
    select_calibration_fits,
)
from commonwatt.model.blending import compute_ensemble_weights
from commonwatt.model.daily_fits import DailyFits

STEPS_PER_DAY = 96
STEP_COUNT = 90 * STEPS_PER_DAY
QUANTILE_LEVELS = (0.05, 0.1, 0.5, 0.9, 0.95)
UNBIASED_AND_BIASED_MEMBERS = [(10, 1.3), (14, 1.3)]


def compute_calibrated_forecast(power_kw, members, held_out_index=0):
    """Return (mean, *QUANTILE_LEVELS) one step after the last reading. A member is a mean and a half-width."""

    def predict(anchors, leads):
        rows = [[mean, mean - half_width, mean, mean + half_width] for mean, half_width in members]
        return np.broadcast_to(np.float32(rows)[:, None, None], (len(members), len(anchors), len(leads), 4))

    anchors, leads = np.array([len(power_kw) - 1]), np.array([[1]])
    daily_fits = DailyFits(lambda _: (power_kw, members, held_out_index))
    series = make_series(power_kw, step_s=900)
    selection = select_calibration_fits(series, anchors, leads)
    fits = EnsembleCalibrator(series, anchors[0], held_out_index, daily_fits).get_fits(selection, True, predict)
    coefficients = compute_coefficients(series, leads, selection, [fits], QUANTILE_LEVELS)
    return combine_member_forecasts(predict(anchors, leads)[:, None], *coefficients)[0, 0, 0]


def test_independent_errors_get_inverse_variance_weights():
    assert compute_ensemble_weights(np.diag([1.0, 4.0])) == pytest.approx([0.8, 0.2], abs=0.01)
    assert compute_ensemble_weights(np.zeros((3, 3))) == pytest.approx([1 / 3] * 3)


def test_blend_downweights_biased_member():
    power_kw = np.random.default_rng(0).normal(10, 1, STEP_COUNT)
    assert compute_calibrated_forecast(power_kw, UNBIASED_AND_BIASED_MEMBERS)[0] == pytest.approx(10, abs=0.1)


def test_blend_ignores_training_period():
    power_kw = np.random.default_rng(0).normal(10, 1, STEP_COUNT)
    forecast_kw = compute_calibrated_forecast(power_kw, UNBIASED_AND_BIASED_MEMBERS, held_out_index=len(power_kw))
    assert forecast_kw[0] == pytest.approx(12)


@pytest.mark.parametrize("half_width_kw", [1.8, 3.5])
def test_quantiles_adapt_to_increased_variance(half_width_kw):
    std_kw = np.where(np.arange(STEP_COUNT) < 45 * STEPS_PER_DAY, 0.5, 2)
    quantiles_kw = compute_calibrated_forecast(np.random.default_rng(0).normal(10, std_kw), [(10, half_width_kw)])[1:]
    assert norm.cdf(quantiles_kw, 10, 2) == pytest.approx(QUANTILE_LEVELS, abs=0.03)
