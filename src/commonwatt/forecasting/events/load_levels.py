"""The test for a change of a load's level.

A day is a vector of three-hour means. Its deviation from the expected day follows a multivariate Student's t
distribution with the covariance of the site's recent deviations. Weather and holidays change a day's shape, so they
fit a factor or an added constant much worse than a real change does.
"""

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.calendars import compute_day_types
from commonwatt.core.lazy import lazy_property
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.events.day_blocks import DayBlocks, Window, get_preceding_days
from commonwatt.forecasting.events.level_change import LevelChange

BLOCK_S = 3 * 3600
_WINDOW_DAYS, _MIN_HISTORY_DAYS, _PRECEDENT_DAYS = 28, 10, 56
_LAGS = np.arange(_WINDOW_DAYS, 0, -1)
_WEIGHTS_BY_OFFSET = np.float32(0.5 ** (_LAGS / 3) * np.where((_LAGS + np.arange(7)[:, None]) % 7, 1, 3))
"""[days ahead modulo 7, lag]: recent days and the same weekday weigh most."""
_OTHER_DAY_TYPE_WEIGHT = 0.05
_DEGREES_OF_FREEDOM, _COVARIANCE_SHRINKAGE, _MIN_RELATIVE_NOISE = 5, 0.2, 0.005
_MIN_SIZES = (0.33, 0.24, 0.2)
"""By the number of days of evidence: the least absolute log ratio of the new level to the old."""
_MIN_SCORES = (8, 13, 18)
"""By the number of days of evidence: the least log-likelihood ratio against no change."""
_MIN_SCREENING_Z, _MIN_Z_TIMES_SIZE = 2.2, 0.75
"""z is the mean of a day's standardized errors. A small change must be clearer than a large one."""
_SIZE_PER_DEGREE, _USUAL_DEGREES, _MAX_MIN_SIZE = 0.07, 1.5, 0.52
"""A change of temperature may explain this size per degree Celsius beyond the usual variation."""
_ASSUMED_DEGREES = 2.3
"""The change of temperature at a site without any."""
_AFFINE_PENALTY, _PRECEDENT_PENALTY, _STEP_PENALTY = 4, 2, 2
_MIN_RETURN_SCORE, _RETURN_BLOCKS = 2, 3
"""A return takes a day with this log-likelihood ratio, or this many consecutive blocks clearly at the old level."""
_MAX_DISTANCE, _MIN_OLD_LEVEL_GAIN, _MIN_RETURN_DISTANCE = 10, 4, 9
"""In squared standard deviations per block."""
_MIN_FACTOR, _MAX_FLAT_STD_RATIO = 0.1, 0.25


class LoadLevels:
    """A `LevelTest` for load."""

    search_days = 1

    def __init__(self, series: SiteSeries) -> None:
        self._series, self.days = series, DayBlocks(series, BLOCK_S)
        self._is_rest_day = compute_day_types(self.days.epoch_days, series.info.country, series.info.timezone)[2]

    def find_candidate_windows(self, power_kw: Floats, precedent_kw: Floats) -> list[Window]:
        self._blocks_kw = blocks_kw = self.days.compute_means(power_kw)
        self._precedent_kw = blocks_kw if precedent_kw is power_kw else self.days.compute_means(precedent_kw)
        is_valid = ~np.isnan(blocks_kw @ np.ones(self.days.block_count, np.float32))
        self._preceding_kw = get_preceding_days(np.where(is_valid[:, None], blocks_kw, 0), _WINDOW_DAYS)
        self._was_valid = get_preceding_days(is_valid, _WINDOW_DAYS)
        self._was_rest_day = get_preceding_days(self._is_rest_day, _WINDOW_DAYS)
        self._expected_kw = self._compute_expected_kw(slice(None), slice(None), 0)
        errors_kw = blocks_kw - self._expected_kw
        has_error = ~np.isnan(errors_kw[:, 0]) & is_valid
        ones = np.ones(_WINDOW_DAYS, np.float32)
        counts = get_preceding_days(has_error, _WINDOW_DAYS) @ ones
        squares = ones @ get_preceding_days(np.where(has_error[:, None], errors_kw**2, 0), _WINDOW_DAYS)
        # [day, block]: one over the standard deviation of the earlier errors.
        scales = np.sqrt(np.where(counts >= _MIN_HISTORY_DAYS, counts, np.nan)[:, None] / (squares + 1e-12))

        unusual_days = np.flatnonzero(np.abs((errors_kw * scales).mean(1)) > _MIN_SCREENING_Z / 2)
        starts, offsets = np.union1d(unusual_days, unusual_days - 1), np.arange(len(_MIN_SIZES) + 1)
        days = np.minimum(starts[:, None] + offsets, len(blocks_kw) - 1)
        expected_kw = self._compute_expected_kw(
            starts.repeat(len(offsets)), days.ravel(), np.tile(offsets, len(starts))
        )
        expected_kw = expected_kw.reshape(*days.shape, self.days.block_count)
        errors_kw = np.where((days == starts[:, None] + offsets)[..., None], blocks_kw[days] - expected_kw, np.nan)
        sizes, z_scores = _compute_size(errors_kw, expected_kw), (errors_kw * scales[starts, None]).mean(2)
        windows = []
        for skipped in (0, 1):
            whole_days = slice(skipped, skipped + len(_MIN_SIZES))
            signs = np.sign(z_scores[:, skipped, None])
            min_z_scores = np.minimum.accumulate(signs * z_scores[:, whole_days], axis=1)
            mean_sizes = signs * sizes[:, whole_days].cumsum(1) / offsets[1:]
            is_large = (mean_sizes >= _MIN_SIZES) & (min_z_scores > _MIN_SCREENING_Z)
            is_large &= min_z_scores * mean_sizes > _MIN_Z_TIMES_SIZE
            # A step within the first day shows in its last block.
            is_large &= (signs * (errors_kw[:, 0, -1] * scales[starts, -1])[:, None] > 1) | (not skipped)
            for row, offset in zip(*is_large.nonzero(), strict=True):
                window = Window(int(starts[row]), int(starts[row] + skipped + offset + 1), bool(skipped))
                if mean_sizes[row, offset] >= 0.9 * self._compute_min_size(window):
                    windows.append(window)
        return sorted(windows, key=lambda window: (window.end_day, window.start_day))

    def _compute_expected_kw(self, starts: Ints | slice, days: Ints | slice, offsets: Ints | int) -> Floats:
        """Return the blocks of `days` as expected from the days before `starts`, which are `offsets` earlier."""
        is_other_type = self._was_rest_day[starts] != self._is_rest_day[days, None]
        weights = np.take(_WEIGHTS_BY_OFFSET, offsets % 7, axis=0) * self._was_valid[starts]
        weights *= 1 - is_other_type * np.float32(1 - _OTHER_DAY_TYPE_WEIGHT)
        totals = weights.sum(1, keepdims=True)
        return (weights[:, None] @ self._preceding_kw[starts])[:, 0] / np.where(totals > 0, totals, np.nan)

    def compare(self, start_day: int, end_day: int) -> "LoadComparison":
        days, history = (
            np.arange(start_day, min(end_day, len(self._blocks_kw))),
            slice(max(start_day - _WINDOW_DAYS, 0), start_day),
        )
        expected_kw = self._compute_expected_kw(np.full(len(days), start_day), days, days - start_day).astype(float)
        errors_kw = (self._blocks_kw[history] - self._expected_kw[history]).astype(float)
        errors_kw = errors_kw[~np.isnan(errors_kw.sum(1))]
        covariance = errors_kw.T @ errors_kw / max(len(errors_kw), 1)
        variances = covariance.diagonal() + (_MIN_RELATIVE_NOISE * np.abs(expected_kw[0]).mean()) ** 2 + 1e-12
        covariance += _COVARIANCE_SHRINKAGE * (np.diag(variances) - covariance)
        return LoadComparison(self._blocks_kw[start_day:end_day], expected_kw, covariance)

    def is_significant(self, window: Window) -> bool:
        start_day, end_day, starts_within_day = window
        whole_days, day_count = slice(int(starts_within_day), None), end_day - start_day - starts_within_day
        comparison = self.compare(start_day, end_day)
        factor, change_kw = comparison.fit_size(whole_days)
        observed_kw, expected_kw = comparison.observed_kw[whole_days], comparison.expected_kw[whole_days]
        size = _compute_size((factor - 1) * expected_kw + change_kw, expected_kw).mean()
        if not (abs(size) >= self._compute_min_size(window) and factor >= _MIN_FACTOR):
            return False
        if not comparison.fits_all_day(factor, change_kw)[whole_days].all():
            return False
        # `FlatPeriods` follows an outage or a vacancy.
        if observed_kw.std(1).mean() < min(_MAX_FLAT_STD_RATIO, 0.6 * np.exp(size)) * expected_kw.std(1).mean():
            return False
        # A day that resembles an earlier one, such as a holiday or the end of a closure, is no evidence.
        precedents_kw = self._precedent_kw[max(start_day - _PRECEDENT_DAYS, 0) : start_day]
        differences_kw = observed_kw[:, None] - precedents_kw
        precedent_scores = np.fmax(comparison.score(differences_kw), comparison.score(differences_kw, factor))
        precedent_scores -= _PRECEDENT_PENALTY
        null_scores = np.fmax(comparison.score_level(1, 0)[whole_days], np.fmax.reduce(precedent_scores, axis=1))
        scores = comparison.score_level(factor, change_kw)[whole_days] - null_scores
        step_score = comparison.score_first_step(factor, change_kw) if starts_within_day else 0
        min_score = _MIN_SCORES[day_count - 1] + _STEP_PENALTY * starts_within_day
        return bool(scores.sum() + step_score >= min_score and scores.min() >= min_score / day_count / 2)

    @lazy_property
    def _temperature_sums(self) -> Floats:
        """[(degrees Celsius, day count), day]: the sums over the days before each day that have a temperature."""
        series, indices = self._series, np.arange(len(self._series.power_kw))
        temperature_c = series.weather.get("temperature_c")
        if temperature_c is None and (forecast := series.forecast_weather.get("temperature_c")):
            temperature_c = forecast.get_latest_available(indices, series.get_times_s(indices))
        if temperature_c is None:
            return np.zeros((2, len(self.days.day_starts)))
        daily_c = np.append(np.nan, self.days.compute_means(temperature_c).mean(1))
        return np.cumsum([np.nan_to_num(daily_c), ~np.isnan(daily_c)], axis=1, dtype=float)

    def _compute_min_size(self, window: Window) -> float:
        """Return the size that `window` needs, which is larger after a change of temperature."""
        start_day, end_day, starts_within_day = window
        totals_c, counts = np.diff(self._temperature_sums[:, [max(start_day - 5, 0), start_day, end_day]])
        change_c = abs(totals_c[1] / counts[1] - totals_c[0] / counts[0]) if counts.all() else _ASSUMED_DEGREES
        min_size = _MIN_SIZES[end_day - start_day - starts_within_day - 1]
        return min(min_size + _SIZE_PER_DEGREE * max(change_c - _USUAL_DEGREES, 0), _MAX_MIN_SIZE)

    def compute_modulation(self, indices: Ints) -> Floats:
        return np.ones(len(indices), np.float32)


class LoadComparison:
    """A `Comparison` of the blocks [day, block] with those expected at the old level."""

    def __init__(self, observed_kw: Floats, expected_kw: Floats, covariance: Floats) -> None:
        self.observed_kw, self.expected_kw = observed_kw, expected_kw
        self._variances, self._whitening = covariance.diagonal(), np.linalg.inv(np.linalg.cholesky(covariance)).T

    def score(self, errors_kw: Floats, factor: float = 1) -> Floats:
        """Return the log-likelihood of each day of `errors_kw` [..., block], if the noise is scaled by `factor`."""
        distances, block_count = ((errors_kw @ self._whitening / factor) ** 2).sum(-1), errors_kw.shape[-1]
        exponent = (_DEGREES_OF_FREEDOM + block_count) / 2
        return -exponent * np.log1p(distances / _DEGREES_OF_FREEDOM) - block_count * np.log(factor)

    def score_level(self, factor: float, change_kw: float) -> Floats:
        return self.score(self.observed_kw - change_kw - factor * self.expected_kw, factor)

    def fits_all_day(self, factor: float, change_kw: float) -> Bools:
        """Return which days fit the new level, and have no hours that are clearly at the old one, as a peak would."""
        errors_kw = (self.observed_kw - change_kw) / factor - self.expected_kw
        old_level_gains = (errors_kw**2 - (self.observed_kw - self.expected_kw) ** 2) / self._variances
        distances = ((errors_kw @ self._whitening) ** 2).mean(1)
        return (distances < _MAX_DISTANCE) & ((old_level_gains > _MIN_OLD_LEVEL_GAIN).mean(1) < 0.25)

    def score_first_step(self, factor: float, change_kw: float) -> float:
        """Return the log-likelihood ratio of the likeliest step within the first day, against no change in it."""
        observed_kw, block_count = self.observed_kw[0], self.observed_kw.shape[1]
        is_new = np.arange(block_count) >= np.arange(block_count + 1)[:, None]
        errors_kw = np.where(is_new, (observed_kw - change_kw) / factor, observed_kw) - self.expected_kw[0]
        scores = self.score(errors_kw) - is_new.sum(1) * np.log(factor)
        return float(scores[1:].max() - scores[-1])

    def fit_size(self, days: slice) -> tuple[float, float]:
        """Return the likeliest of a factor, an added power, or both, each from generalized least squares."""
        rows = np.arange(len(self.observed_kw))[days]
        rows = rows[~np.isnan(self.observed_kw[rows]).any(1)]
        if not len(rows):
            return np.nan, np.nan
        observed, expected = (values[rows].mean(0) @ self._whitening for values in (self.observed_kw, self.expected_kw))
        ones = self._whitening.sum(0)
        amplitude = expected - ones * (expected @ ones) / (ones @ ones)
        affine_factor = observed @ amplitude / (amplitude @ amplitude + 1e-9)
        sizes = [
            (observed @ expected / (expected @ expected + 1e-9), 0),
            *((factor, (observed - factor * expected) @ ones / (ones @ ones)) for factor in (1, affine_factor)),
        ]
        sizes = [(max(float(factor), _MIN_FACTOR / 2), float(change_kw)) for factor, change_kw in sizes]
        scores = [self.score_level(*size)[rows].sum() for size in sizes]
        return sizes[np.argmax(scores - np.array([0, 0, _AFFINE_PENALTY * np.sqrt(len(rows))]))]

    def find_old_level(self, change: LevelChange) -> Bools:
        # The expectation follows the season, with a delay that lets a return over several days show.
        errors_kw = np.nan_to_num(change.to_old_level(self.observed_kw) - self.expected_kw)
        expected_kw = self.expected_kw + get_preceding_days(errors_kw, 8)[:, :5].mean(1)
        old_errors_kw, new_errors_kw = (
            self.observed_kw - expected_kw,
            self.observed_kw - change.to_new_level(expected_kw),
        )
        is_old = new_errors_kw**2 > _MIN_RETURN_DISTANCE * self._variances
        is_old &= np.abs(new_errors_kw) > 3 * np.abs(old_errors_kw)
        is_old = get_preceding_days(is_old.ravel(), _RETURN_BLOCKS - 1).all(1).reshape(is_old.shape) & is_old
        is_old[:, -1] |= self.score(old_errors_kw) > self.score(new_errors_kw, change.factor) + _MIN_RETURN_SCORE
        return is_old


def _compute_size(errors_kw: Floats, expected_kw: Floats) -> Floats:
    """Return the log ratio of the level of `expected_kw + errors_kw` [..., block] to that of `expected_kw`.

    For a net load it is the change of the mean or of the mean magnitude, whichever is larger.
    """
    magnitude_kw = np.abs(expected_kw).sum(-1) + 1e-9
    change_kw, magnitude_change_kw = errors_kw.sum(-1), np.abs(expected_kw + errors_kw).sum(-1) - magnitude_kw
    change_kw = np.where(np.abs(change_kw) > np.abs(magnitude_change_kw), change_kw, magnitude_change_kw)
    return np.log(np.maximum(1 + change_kw / magnitude_kw, 0.01))
