"""The regressors that relate one regional mean to one site's forecast residuals.

A *pair* has three indices on the site's grid: the `anchor` of its latest reading, the `signal_index` of the latest
interval whose signal is known, and the `target`. Statistics of the site come from the UTC days complete at the anchor.
"""

from dataclasses import dataclass

import numpy as np

from commonwatt.core.array_operations import replace_nan_with_zero, take_steps
from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.cache import Arrays
from commonwatt.core.local_time import DAY_S
from commonwatt.features import rolling
from commonwatt.forecasting.calibration import sort_quantiles
from commonwatt.forecasting.neighbors.regional_mean import CONTRAST_NAMES
from commonwatt.forecasting.neighbors.signal_tables import AlignedSignal, compute_site_residuals_kw

FEATURE_PENALTIES = {
    "mapped_forecast": 0.1,  # The regional forecast on the site's scale, minus the site's own forecast.
    "persistence": 3,  # The latest regional deviation from the daily profile, minus the forecast one.
    "day_old_residual": 3,  # The latest regional value minus its forecast from a day earlier.
    "one_step_residual": 3,
    "previous_day_residual": 20,  # `day_old_residual` at the target's time of day, on the latest day known.
    "site_residual": 3,  # The site's latest reading minus what the regional mean implied.
    "recent_site_residual": 3,
    "previous_day_site_residual": 3,
    "nearby": 0.1,
    "east": 3,
    "north": 3,
}
"""Ridge penalties, in days of squared residuals. All features are in kW."""
FEATURE_LOOKBACK_DAYS = 2
"""The features read this many UTC days before that of an anchor."""
_RECENT_S = 10 * 3600
_MAX_STANDARD_SCORE = 4
"""Bounds what a faulty or hostile contributor can add to a feature."""
_NORMAL_Q90 = 1.2816


@dataclass(frozen=True)
class PairFeatures:
    values_kw: Floats
    """[pair, FEATURE_PENALTIES]; zero where the signal is missing."""
    quantile_offsets_kw: Floats
    """[pair, (q10, q50, q90)] relative to the mean, for a forecast from the regional mean alone."""


def estimate_past_signal(aligned: AlignedSignal, first_signal_day: int) -> Floats:
    """Return the signal as it was forecast a day ahead and one step ahead, on the days that the features read."""
    step_s = max(aligned.series.step_s, aligned.mean.interval_s)
    return aligned.estimate_signal(DAY_S, step_s, first_day=first_signal_day - FEATURE_LOOKBACK_DAYS)


class SignalFeatures:
    """`tables` are from `fit_signal_tables`, for the days of `aligned`. No pair has a signal before `first_signal_day`.

    If `aligned` stacks sites, the tables are [..., site, day, slot], and all results start with a site axis.
    """

    def __init__(self, aligned: AlignedSignal, tables: Arrays, first_signal_day: int = 0) -> None:
        series, mean, signal = aligned.series, aligned.mean, aligned.signal
        self._series, self._mean, self._tables = series, mean, tables
        self._start_index, self._steps_per_day = aligned.start_index, aligned.steps_per_day

        def compute_scores(values: Floats, scale: Floats) -> Floats:
            return _flatten_days(replace_nan_with_zero(values / scale).clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE))

        estimates = estimate_past_signal(aligned, first_signal_day)
        contrasts = aligned.contrasts - tables["contrast_profiles"]
        deviations = signal - tables["signal_profile"], *(signal - estimates), *contrasts
        names = "persistence", "day_old_residual", "one_step_residual", *CONTRAST_NAMES
        self._signal_scores = {
            name: compute_scores(values, tables["signal_scale"]) for name, values in zip(names, deviations, strict=True)
        }
        self._site_scores = compute_scores(compute_site_residuals_kw(aligned, tables), tables["site_scale_kw"])
        recent_steps = _RECENT_S // series.step_s
        self._recent_site_scores = rolling.compute_sum(self._site_scores, recent_steps) / recent_steps

    def find_first_anchor(self) -> int:
        """Return the index before which all features of one site are zero, for lack of history."""
        has_history = np.append(self._tables["has_history"].any(-1), True)
        return self._start_index + int(has_history.argmax()) * self._steps_per_day - 1

    def compute(self, anchors: Ints, signal_indices: Ints, targets: Ints, own_forecast_kw: Floats) -> PairFeatures:
        series, steps_per_day = self._series, self._steps_per_day
        regional = self._mean.estimate(
            series.get_times_s(signal_indices + 1), series.get_times_s(targets), series.step_s
        )
        anchors, signal_indices, targets = (
            indices - self._start_index for indices in (anchors, signal_indices, targets)
        )
        cells = (anchors + 1) // steps_per_day * steps_per_day + targets % steps_per_day
        tables = {
            name: take_steps(_flatten_days(table), cells)
            for name, table in self._tables.items()
            if name != "contrast_profiles"
        }
        slope_kw, signal_scale, joint_profile = tables["slope_kw"], tables["signal_scale"], tables["joint_profile"]
        # A PV mean may fall to zero after any run of clear days.
        bound = _MAX_STANDARD_SCORE * signal_scale + (joint_profile if self._mean.kind == "pv" else 0)
        deviation_kw = slope_kw * (regional[:, 0] - joint_profile).clip(-bound, bound)

        scores = {name: take_steps(values, signal_indices) for name, values in self._signal_scores.items()} | {
            "previous_day_residual": self._get_previous_day(
                self._signal_scores["day_old_residual"], signal_indices, targets
            ),
            "site_residual": take_steps(self._site_scores, anchors),
            "recent_site_residual": take_steps(self._recent_site_scores, anchors),
            "previous_day_site_residual": self._get_previous_day(self._site_scores, anchors, targets),
        }
        features_kw = {name: tables["site_std_kw"] * values for name, values in scores.items()} | {
            "mapped_forecast": tables["site_profile_kw"] + deviation_kw - own_forecast_kw,
            "persistence": slope_kw * signal_scale * scores["persistence"] - deviation_kw,
        }
        values_kw = np.moveaxis(np.array([features_kw[name] for name in FEATURE_PENALTIES], np.float32), 0, -1)
        values_kw[np.isnan(regional[:, 0]) | ~tables["has_history"]] = 0

        offsets = sort_quantiles(*replace_nan_with_zero(regional.T[1:] - regional.T[0]))
        first_kw, median_kw, last_kw = (slope_kw * values for values in offsets)
        low_kw, high_kw = np.minimum(first_kw, last_kw), np.maximum(first_kw, last_kw)
        site_width_kw = _NORMAL_Q90 * tables["residual_std_kw"]
        lower_width_kw, upper_width_kw = np.hypot([median_kw - low_kw, high_kw - median_kw], site_width_kw)
        return PairFeatures(
            values_kw, np.stack([median_kw - lower_width_kw, median_kw, median_kw + upper_width_kw], axis=-1)
        )

    def _get_previous_day(self, scores: Floats, known_indices: Ints, targets: Ints) -> Floats:
        """Return `scores` around each target's time of day, on the latest day that `known_indices` cover."""
        margin = max(1800 // self._series.step_s, 1)
        centers = targets + (known_indices - margin - targets) // self._steps_per_day * self._steps_per_day
        before, center, after = (take_steps(scores, np.maximum(centers + shift, 0)) for shift in (-margin, 0, margin))
        return 0.3 * before + 0.4 * center + 0.3 * after


def _flatten_days(table: Floats) -> Floats:
    return table.reshape(*table.shape[:-2], -1)
