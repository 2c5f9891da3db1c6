"""What is usual for a regional mean at each time of day, and how a site's readings follow it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.ndimage import gaussian_filter1d

from commonwatt.core.array_operations import replace_nan_with_zero
from commonwatt.core.arrays import Floats
from commonwatt.core.cache import Arrays
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.exchange.signals import SignalKey
from commonwatt.exchange.terms import get_signal_key
from commonwatt.features.daily_statistics import DayGrid
from commonwatt.forecasting.neighbors.regional_mean import RegionalMean
from commonwatt.model.daily_fits import get_midnight_index
from commonwatt.model.refitting import compute_decayed_sum

PROFILE_DAYS = 35
_PROFILE_HALF_LIFE_DAYS = 10
_MIN_HISTORY_DAYS = 3
_SMOOTHING_S = 2700


class AlignedSignal:
    """A site's readings and a regional mean on the site's intervals in the UTC `days`. Arrays are [..., day, slot].

    With `stacked_series`, which share the step of `series`, their readings and contrasts are [..., site, day, slot].
    """

    def __init__(
        self, series: SiteSeries, mean: RegionalMean, days: range, stacked_series: Sequence[SiteSeries] = ()
    ) -> None:
        self.series, self.mean, self.days = series, mean, days
        self.start_index, self.steps_per_day = get_midnight_index(series, days.start), DAY_S // series.step_s
        indices = self.start_index + np.arange(len(days) * self.steps_per_day).reshape(len(days), -1)
        self._end_s = series.get_times_s(indices + 1)
        grid_key = int(self._end_s[0, 0]), series.step_s, len(days)
        latest_slots = mean.find_latest_slots(self._end_s)
        self._is_current = (latest_slots >= 0) & (self._end_s < mean.start_s + (latest_slots + 2) * mean.interval_s)
        (self.signal,) = self.estimate_signal(0)

        def compute_contrasts(key: SignalKey) -> Floats:
            slots = slice(max(latest_slots[0, 0], 0), max(latest_slots[-1, -1], 0) + 1)
            contrasts = mean.compute_contrasts(key, slots).take(latest_slots - slots.start, axis=1, mode="clip")
            return np.where(self._is_current, contrasts, np.nan)

        all_series, sites = (stacked_series, slice(None)) if stacked_series else ([series], 0)
        keys = [get_signal_key(site.info) for site in all_series]
        by_key = {key: mean.memoize((key, grid_key), partial(compute_contrasts, key)) for key in set(keys)}
        self.contrasts = np.array([by_key[key] for key in keys]).swapaxes(0, 1)[:, sites]
        self.power_kw = DayGrid(all_series, days).stack(site.power_kw for site in all_series)[sites]

    def estimate_signal(self, *ages_s: int, first_day: int = 0) -> Floats:
        """Return for each of `ages_s` the signal as it was estimated so long before the end of each interval.

        It is NaN before the UTC day `first_day`.
        """
        rows = slice(max(first_day - self.days.start, 0), None)
        end_s, is_current, step_s = self._end_s[rows], self._is_current[rows], self.series.step_s

        def estimate_values() -> Floats:
            known_s = (end_s[is_current] - np.array(ages_s)[:, None]).ravel()
            estimates = self.mean.estimate(known_s, np.tile(end_s[is_current] - step_s, len(ages_s)), step_s)
            return estimates[:, 0].reshape(len(ages_s), -1)

        values = np.full((len(ages_s), *self._end_s.shape), np.nan, np.float32)
        values[:, rows][:, is_current] = self.mean.memoize(
            (ages_s, int(end_s[0, 0]), step_s, len(end_s)), estimate_values
        )
        return values


def fit_signal_tables(series: SiteSeries, mean: RegionalMean, days: range) -> Arrays:
    """Regress the site's readings on the signal by time of day.

    Each table is [..., day, slot] on `days`, and depends only on the preceding days.
    """
    # The variance of the site's residuals builds on its profiles.
    start_day = min(max(days.start - 2 * PROFILE_DAYS, series.start_s // DAY_S), days.start)
    aligned = AlignedSignal(series, mean, range(start_day, days.stop))
    power_kw, signal = aligned.power_kw, aligned.signal

    def smooth_slots(table: Floats) -> Floats:
        return gaussian_filter1d(table, _SMOOTHING_S / series.step_s, axis=1, mode="wrap")

    signal_profile = _average_by_slot(signal)
    joint_kw, joint_signal = (np.where(np.isnan(power_kw + signal), np.nan, values) for values in (power_kw, signal))
    profile_kw, profile = _average_by_slot(joint_kw), _average_by_slot(joint_signal)
    site_variance_kw2 = smooth_slots(_average_by_slot(joint_kw.astype(float) ** 2) - profile_kw**2).clip(0)
    covariance_kw = _average_by_slot(joint_kw.astype(float) * joint_signal) - profile_kw * profile
    variance = (_average_by_slot(joint_signal.astype(float) ** 2) - profile**2).clip(0)
    # Each slope is shrunk towards the slope over the whole day; between PV series, towards proportionality.
    pooling = 1.0
    if mean.kind == series.info.kind == "pv":
        covariance_kw, variance, pooling = covariance_kw + profile_kw * profile / 2, variance + profile**2 / 2, 0.01
    slope_kw = (smooth_slots(covariance_kw) + pooling * covariance_kw.mean(1, keepdims=True)) / (
        smooth_slots(variance) + pooling * variance.mean(1, keepdims=True) + 1e-6
    )
    tables = {
        "signal_profile": signal_profile,
        "signal_scale": _add_floor(smooth_slots(_average_by_slot(signal**2) - signal_profile**2).clip(0)),
        "contrast_profiles": np.array([_average_by_slot(values) for values in aligned.contrasts]),
        "has_history": _sum_by_slot(~np.isnan(joint_kw)) >= _MIN_HISTORY_DAYS,
        "site_profile_kw": profile_kw,
        "joint_profile": profile,
        "site_std_kw": np.sqrt(site_variance_kw2),
        "site_scale_kw": _add_floor(site_variance_kw2),
        "slope_kw": slope_kw,
    }
    tables["residual_std_kw"] = np.sqrt(smooth_slots(_average_by_slot(compute_site_residuals_kw(aligned, tables) ** 2)))
    tables = {name: table[..., -len(days) :, :] for name, table in tables.items()}
    return {name: table if table.dtype == bool else table.astype(np.float32) for name, table in tables.items()}


def compute_site_residuals_kw(aligned: AlignedSignal, tables: Arrays) -> Floats:
    """Return the site's readings minus what the signal implies, as [day, slot]."""
    implied_kw = tables["site_profile_kw"] + tables["slope_kw"] * (aligned.signal - tables["joint_profile"])
    return np.where(tables["has_history"], aligned.power_kw - implied_kw, np.nan)


def _average_by_slot(values: Floats) -> Floats:
    """Return the decayed mean of the preceding days, ignoring NaN; 0 where there is none."""
    return _sum_by_slot(replace_nan_with_zero(values)) / np.maximum(_sum_by_slot(~np.isnan(values)), 1e-9)


def _sum_by_slot(values: np.ndarray) -> Floats:
    return compute_decayed_sum(values.astype(float), PROFILE_DAYS, _PROFILE_HALF_LIFE_DAYS)


def _add_floor(variance: Floats) -> Floats:
    """Return a standard deviation that is safe to divide by, also at night."""
    return np.sqrt(variance + 0.1 * variance.mean(1, keepdims=True) + 1e-12)
