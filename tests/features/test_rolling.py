import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commonwatt.features import rolling
from commonwatt.features.rolling_state import ResumedStatistics, StateRecorder


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 30))
def test_rolling_statistics_match_pandas(seed, window_steps):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random(80) < 0.3, np.nan, rng.random(80)).astype(np.float32)
    expected = pd.Series(values).rolling(window_steps, min_periods=1)
    np.testing.assert_allclose(rolling.compute_mean(values, window_steps, np.nan), expected.mean(), atol=1e-5)
    np.testing.assert_allclose(rolling.compute_max(values, window_steps), expected.max().fillna(0))
    sinusoids = 1000 * np.sin(np.arange(80) * np.pi / 4 + rng.random((2, 1)) * 3)
    expected_correlation = np.corrcoef(sinusoids[:, -16:])[0, 1]
    assert rolling.WHOLE_GRID.compute_correlation(*sinusoids, 16)[-1] == pytest.approx(expected_correlation, abs=1e-5)


def compute_all(statistics, values, regressor, mask, window_steps):
    mean = statistics.compute_mean(values, window_steps)
    return [
        statistics.compute_slope(values, statistics.compute_difference(mean), window_steps, 0.1),
        statistics.compute_masked_slope(mask, values, regressor, window_steps, 0.1, hold_steps=5),
        statistics.shift_values(mean, window_steps),
    ]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.integers(1, 30), st.integers(0, 60), st.integers(1, 20))
def test_resumed_statistics_equal_those_of_the_whole_grid(seed, window_steps, resume_index, step_count):
    rng = np.random.default_rng(seed)
    values, regressor = rng.random((2, 3, 80), np.float32)
    inputs = np.where(rng.random((3, 80)) < 0.2, np.nan, values), regressor, rng.random((3, 80)) < 0.5
    recorders = [StateRecorder(resume_index, 20) for _ in range(3)]
    expected = [
        compute_all(recorder, *(array[[site]] for array in inputs), window_steps)
        for site, recorder in enumerate(recorders)
    ]
    steps = slice(resume_index, resume_index + step_count)
    resumed = ResumedStatistics(np.array([recorder.get_state() for recorder in recorders]), steps, 20)
    actual = compute_all(resumed, *(array[:, steps] for array in inputs), window_steps)
    np.testing.assert_allclose(actual, np.concatenate(expected, axis=1)[..., steps], atol=1e-5)


def test_masked_slope_regresses_on_the_latest_masked_steps():
    values, mask = np.array([9, 2, 9, 4, 12, 9, 9, 9], np.float32), np.array([0, 1, 0, 1, 1, 0, 0, 0], bool)
    slopes = rolling.WHOLE_GRID.compute_masked_slope(mask, values, np.full(8, 2.0), 2, 1e-9, hold_steps=3)
    np.testing.assert_allclose(slopes, [0, 1, 1, 1.5, 4, 4, 4, 0], atol=1e-6)
