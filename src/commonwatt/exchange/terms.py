"""What a live site contributes to the exchange: one number per slot, its reading in units of its own scale.

The scale comes from the site's previous UTC days, so a term depends on no later reading and on no model. Receivers
forecast the cohorts' mean themselves, which is as accurate as summing each site's own forecasts and reveals less.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d

from commonwatt.core.array_operations import replace_nan_with_zero
from commonwatt.core.arrays import Floats
from commonwatt.core.batches import group_indices, map_batches
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteInfo, SiteSeries
from commonwatt.exchange.cohorts import Source
from commonwatt.exchange.signals import SignalKey, average_into_slots, round_coordinate
from commonwatt.features.daily_statistics import DayGrid, get_day_grid_key
from commonwatt.features.dropouts import compute_zero_limits_kw, find_dropouts

TERM_BOUNDS = {"load": (-10.0, 10.0), "pv": (0.0, 1.5)}
"""A load's term is its deviation from its mean, in units of its typical residual. A PV term is a share of capacity."""
_SCALE_DAYS = 56
_PEAK_SHARE_OF_CAPACITY = 0.8
"""Estimates the capacity of a PV site that states none from its recent peak."""
_PROFILE_DAYS = 7
_MIN_HISTORY_DAYS = 3
_MAX_DEVIATION_RATIO = 3
"""A very regular load has small residuals, so its scale is at least its standard deviation divided by this."""


class SiteTerms(NamedTuple):
    """The term of each interval of `series`. The other fields hold for the UTC day that ends before `day_end_index`."""

    series: SiteSeries
    terms: Floats
    day_end_index: int
    level_kw: np.float32
    scale_kw: np.float32
    zero_limit_kw: float

    def extend(self, series: SiteSeries) -> "SiteTerms | None":
        """Return the terms of `series` if that only adds readings on the same day, none of which may be a dropout."""
        start_index = self.series.raw_end_index
        if series.raw_end_index > self.day_end_index or not series.is_continuation_of(self.series):
            return None
        new_kw = series.power_kw[start_index : series.raw_end_index]
        if any(abs(power_kw) <= self.zero_limit_kw for power_kw in new_kw.tolist()):
            return None
        new_terms = _normalize_readings(new_kw, self.level_kw, self.scale_kw, series.info.kind)
        return SiteTerms(series, np.concatenate([self.terms[:start_index], new_terms]), *self[2:])


@lru_cache(2**15)
def get_signal_key(info: SiteInfo) -> SignalKey:
    """Locate a site by its rounded coordinates or, without them, by its group or else its time zone."""
    if info.latitude is None or info.longitude is None:
        return SignalKey(info.kind, f"group {info.group}" if info.group else f"time zone {info.timezone}")
    return SignalKey(info.kind, "", round_coordinate(info.latitude), round_coordinate(info.longitude))


def group_into_sources(sites: Iterable[SiteSeries], owner: str, participant: str) -> dict[Source, list[SiteSeries]]:
    """Group one participant's live sites by kind and location."""
    by_key: dict[SignalKey, list[SiteSeries]] = {}
    for series in sites:
        by_key.setdefault(get_signal_key(series.info), []).append(series)
    return {
        Source(key, owner, participant, min(series.step_s for series in group)): group for key, group in by_key.items()
    }


def compute_source_terms(sites: Sequence[SiteSeries], interval_s: int, slots: range) -> Floats:
    """Return the mean term of those of `sites` that have one, for each of `slots`; NaN where none has."""
    return compute_terms([sites], interval_s, slots)[0]


def compute_site_terms(all_series: Sequence[SiteSeries]) -> list[SiteTerms]:
    """A term is NaN until the site has `_MIN_HISTORY_DAYS` of readings."""
    return map_batches(_compute_batch_terms, all_series, get_day_grid_key)


def compute_terms(
    sources: Sequence[Sequence[SiteSeries]],
    interval_s: int,
    slots: range,
    get_site_terms: Callable[[Sequence[SiteSeries]], list[SiteTerms]] = compute_site_terms,
) -> Floats:
    """Return `compute_source_terms` for each of `sources` as [source, slot].

    A site has a term only in a slot in which one of its intervals ends. A term repeated over several slots would cancel
    in the difference of their sums, and so expose the other contributors.
    """
    all_series = [series for sites in sources for series in sites]
    site_terms = get_site_terms(all_series)
    source_indices = np.arange(len(sources)).repeat([len(sites) for sites in sources])
    totals, counts = np.zeros((2, len(sources), len(slots)), np.float32)
    slot_ends_s = (np.arange(slots.start, slots.stop, dtype=np.int64) + 1) * interval_s
    for indices in group_indices((series.step_s, series.start_s % series.step_s) for series in all_series):
        batch, step_s = [all_series[index] for index in indices], all_series[indices[0]].step_s
        first_day = (slots.start * interval_s - 2 * step_s) // DAY_S
        grid = DayGrid(batch, range(first_day, slots.stop * interval_s // DAY_S + 1))
        own_terms = grid.stack(site_terms[index].terms for index in indices).reshape(len(batch), -1)
        terms = average_into_slots(own_terms, grid.start_s, step_s, interval_s, slots)
        terms[:, (slot_ends_s - grid.start_s) % step_s >= interval_s] = np.nan
        rows, row_indices = np.unique(source_indices[indices], return_inverse=True)
        membership = (row_indices == np.arange(len(rows))[:, None]).astype(np.float32)
        totals[rows] += membership @ replace_nan_with_zero(terms)
        counts[rows] += membership @ ~np.isnan(terms)
    with np.errstate(invalid="ignore"):
        return totals / counts


def _compute_batch_terms(all_series: Sequence[SiteSeries]) -> list[SiteTerms]:
    grid, results = DayGrid(all_series), []
    daily_kw, zero_limits_kw = (
        grid.stack(series.power_kw for series in all_series),
        compute_zero_limits_kw(all_series, grid),
    )
    daily_kw[find_dropouts(all_series, grid, zero_limits_kw)] = np.nan
    level_kw, scale_kw = _compute_levels_and_scales_kw(all_series, daily_kw)
    terms = _normalize_readings(daily_kw, level_kw, scale_kw, all_series[0].info.kind)
    for site, series in enumerate(all_series):
        day, day_end_index = grid.find_day(site, series.raw_end_index)
        constants = level_kw[site, day, 0], scale_kw[site, day, 0], zero_limits_kw[site, day, 0].item()
        results.append(SiteTerms(series, grid.get_site_values(terms, site).copy(), day_end_index, *constants))
    return results


def _normalize_readings(
    power_kw: Floats, level_kw: Floats | np.float32, scale_kw: Floats | np.float32, kind: str
) -> Floats:
    low, high = TERM_BOUNDS[kind]
    return np.minimum(np.maximum((power_kw - level_kw) / scale_kw, low), high)


def _compute_levels_and_scales_kw(all_series: Sequence[SiteSeries], daily_kw: Floats) -> Floats:
    """Return both as [site, day, 1], from the days of `daily_kw` before each day."""
    kind = all_series[0].info.kind
    is_present, zero_filled_kw = ~np.isnan(daily_kw), replace_nan_with_zero(daily_kw).astype(float)
    counts = _sum_previous_days(is_present.sum(-1), _SCALE_DAYS)
    if kind == "pv":
        daily_peak_kw = np.pad(zero_filled_kw.max(-1, initial=0), ((0, 0), (1, 0)))[:, :-1]
        level_kw: Floats = np.zeros(counts.shape)
        peak_kw = maximum_filter1d(daily_peak_kw, _SCALE_DAYS, mode="constant", origin=(_SCALE_DAYS - 1) // 2)
        capacity_kw = np.array([[series.info.capacity_kw or 0] for series in all_series])
        scale_kw = (peak_kw > 0) * np.where(capacity_kw > 0, capacity_kw, peak_kw / _PEAK_SHARE_OF_CAPACITY)
    else:
        with np.errstate(invalid="ignore"):
            profile_counts = _sum_previous_days(is_present.astype(np.float32), _PROFILE_DAYS)
            residual_kw = daily_kw - _sum_previous_days(zero_filled_kw, _PROFILE_DAYS) / profile_counts
            residual_counts = _sum_previous_days((is_present & (profile_counts > 0)).sum(-1), _SCALE_DAYS)
            residual_variance_kw2 = _sum_previous_squares(replace_nan_with_zero(residual_kw)) / residual_counts
            level_kw = _sum_previous_days(zero_filled_kw.sum(-1), _SCALE_DAYS) / counts
            variance_kw2 = _sum_previous_squares(zero_filled_kw) / counts - level_kw**2
        scale_kw = np.sqrt(np.maximum(residual_variance_kw2, variance_kw2 / _MAX_DEVIATION_RATIO**2))
    is_scalable = (counts >= _MIN_HISTORY_DAYS * daily_kw.shape[-1]) & (scale_kw > 1e-6 * np.abs(level_kw))
    return np.array([level_kw, np.where(is_scalable, scale_kw, np.nan)], np.float32)[..., None]


def _sum_previous_squares(daily: Floats) -> Floats:
    return _sum_previous_days(np.einsum("...s,...s->...", daily, daily), _SCALE_DAYS)


def _sum_previous_days(daily: np.ndarray, day_count: int) -> np.ndarray:
    """Sum `daily` [site, day, ...] over the `day_count` days before each day."""
    sums = np.zeros_like(daily)
    np.cumsum(daily[:, :-1], axis=1, out=sums[:, 1:])
    sums[:, day_count:] -= sums[:, :-day_count]
    return sums
