"""One-off peaks, such as a single charge of a car. Once over, they are removed from the model's inputs."""

from collections.abc import Sequence

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.features.daily_statistics import WINDOW_DAYS, DailyStatistics, DayGrid, compute_usual
from commonwatt.readings.cleaning.imputation import estimate_missing_values

_MIN_HISTORY_DAYS = 7
_USUAL_PEAK_QUANTILE = 0.9
_MIN_EXCESS_OF_DAILY_RANGE = 0.75
_MAX_DURATION_S = 12 * 3600
_RECURRENCE_PROBABILITY = 0.02
"""The assumed probability that a one-off peak recurs on a given day of the next `WINDOW_DAYS`."""


def compute_excursion_limits_kw(kind: str, days: DailyStatistics) -> tuple[Floats, Floats]:
    """Return as [site, day, 1] the power above which a reading is in an excursion, or NaN, and its margin."""
    if kind == "pv":
        no_limit_kw = np.full((*days.daily_kw.shape[:2], 1), np.nan, np.float32)
        return no_limit_kw, no_limit_kw
    margin_kw = _MIN_EXCESS_OF_DAILY_RANGE * compute_usual(days.max_kw - days.min_kw)
    usual_peak_kw = compute_usual(days.max_kw, _USUAL_PEAK_QUANTILE, _MIN_HISTORY_DAYS)
    return np.where(margin_kw > 0, usual_peak_kw + margin_kw, np.nan), margin_kw


def find_one_off_peaks(
    all_series: Sequence[SiteSeries], grid: DayGrid, is_excursion: Bools, margin_kw: Floats
) -> "list[OneOffPeaks | None]":
    """Return None for each of `all_series` that has no excursion. The arrays are on `grid`."""
    all_peaks: list[OneOffPeaks | None] = [None] * len(all_series)
    for site in np.flatnonzero(is_excursion.any((1, 2))).tolist():
        site_values = (grid.get_site_values(values, site) for values in (is_excursion, margin_kw))
        all_peaks[site] = OneOffPeaks(all_series[site], *site_values)
    return all_peaks


class OneOffPeaks:
    """An *excursion* is a run of readings far above a load's usual daily peak.

    It is a one-off peak if it ends within `_MAX_DURATION_S` and there was none in the day before. That is known only
    at its end, so `excess_kw` is causal only for anchors outside `is_excursion`.
    """

    def __init__(self, series: SiteSeries, is_excursion: Bools, margin_kw: Floats) -> None:
        power_kw, self._steps_per_day, self.is_excursion = series.power_kw, DAY_S // series.step_s, is_excursion
        self.excess_kw: Floats = np.zeros(len(power_kw), np.float32)
        """The power that one-off peaks add to each reading."""
        indices, max_steps = np.flatnonzero(~np.isnan(power_kw)), _MAX_DURATION_S // series.step_s
        edges = np.flatnonzero(np.diff(self.is_excursion[indices], prepend=False))
        masked_kw = np.where(self.is_excursion, np.nan, power_kw)
        estimated_indices, estimates_kw = estimate_missing_values(
            masked_kw, series.start_s, series.step_s, series.info, _MAX_DURATION_S
        )
        masked_kw[estimated_indices] = estimates_kw
        # An excursion without an end is still in progress.
        for start, end in zip(indices[edges[::2]], indices[edges[1::2]], strict=False):
            day_before = slice(max(end - max_steps - self._steps_per_day, 0), max(end - max_steps, 0))
            excess_kw = np.fmax(power_kw[start:end] - masked_kw[start:end], 0)
            # After a level shift, the first reading below the threshold is still far above the estimate.
            has_returned = power_kw[end] - masked_kw[end - 1] < excess_kw.max() / 2 + margin_kw[end] / 2
            if has_returned and end - start <= max_steps and not self.is_excursion[day_before].any():
                self.excess_kw[start:end] = excess_kw

    def compute_expected_recurrence_kw(self, anchors: Ints, targets: Ints) -> Floats:
        """Return the expected power [origin, lead] from a recurrence of the recent peaks at the same time of day."""
        peak_indices = self.excess_kw.nonzero()[0]
        is_in_excursion = (anchors < len(self.is_excursion)) & self.is_excursion.take(anchors, mode="clip")
        ages = anchors[:, None] - peak_indices
        is_recent = (ages > 0) & (ages < WINDOW_DAYS * self._steps_per_day) & ~is_in_excursion[:, None]
        rows, columns = np.nonzero(is_recent)
        cells = rows * self._steps_per_day + peak_indices[columns] % self._steps_per_day
        by_slot_kw = np.bincount(cells, self.excess_kw[peak_indices[columns]], len(anchors) * self._steps_per_day)
        target_cells = np.arange(len(anchors))[:, None] * self._steps_per_day + targets % self._steps_per_day
        return (_RECURRENCE_PROBABILITY * by_slot_kw[target_cells]).astype(np.float32)
