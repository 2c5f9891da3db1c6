"""The mean term over the cohorts around a site, forecast as if it were a site itself."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from commonwatt.core.array_operations import replace_nan_with_zero
from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.cache import compute_digest
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteInfo, SiteSeries
from commonwatt.exchange.cohorts import choose_interval_s
from commonwatt.exchange.signals import RegionalSignal, SignalKey, average_into_slots, to_cartesian_km
from commonwatt.exchange.terms import TERM_BOUNDS
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.model.daily_fits import postpone_refits
from commonwatt.model.daily_sums import MAX_LEAD_DAYS
from commonwatt.model.registry import initialize_weights
from commonwatt.settings import TrainingSettings
from commonwatt.site.site_model import SiteModel

CONTRAST_NAMES = ("nearby", "east", "north")
_NEARBY_BANDWIDTH_KM = 5
_GRADIENT_BANDWIDTH_KM = 20
_MAX_CACHED_LEAD_S = 4 * DAY_S
_MAX_MEMO_ENTRIES, _MAX_MEMOIZED_LENGTH = 32, 1024

T = TypeVar("T")


class RegionalMean:
    """Adds up `signals`, and forecasts their mean with the pretrained network. Many sites and threads share one.

    `info` gives the kind, and the location and calendar for that forecast. Slots are indices into `values`.
    """

    def __init__(self, signals: Sequence[RegionalSignal], info: SiteInfo) -> None:
        self.info, self.kind = info, info.kind
        self.interval_s = interval_s = choose_interval_s([signal.interval_s for signal in signals])
        first_slot = min(signal.first_slot * signal.interval_s // interval_s for signal in signals)
        end_slot = max(-(-signal.end_slot * signal.interval_s // interval_s) for signal in signals)
        self.start_s = first_slot * interval_s

        self.signals, self._slots = signals, range(first_slot, end_slot)
        self._row_by_key = {key: row for row, key in enumerate(sorted({signal.key for signal in signals}))}
        self._positions_km = to_cartesian_km(self._row_by_key)
        (totals,), (total_counts,) = self._sum_signals(self._slots, dict.fromkeys(self._row_by_key, 0))
        self.values: Floats = totals / np.where(total_counts > 0, total_counts, np.nan)
        observed_slots = np.where(total_counts > 0, np.arange(len(total_counts)), -1)
        self._latest_slots = np.maximum.accumulate(np.append(-1, observed_slots))
        """By the number of slots that have ended."""

        self._offset = -TERM_BOUNDS[info.kind][0]  # The network expects positive readings.
        shifted = self.values + np.float32(self._offset)
        series = SiteSeries(info, self.start_s, interval_s, shifted, shifted, ~np.isnan(shifted))
        settings = TrainingSettings.from_values()
        model = SiteModel(info, interval_s, self.start_s, {"start": initialize_weights(settings)})
        self._forecaster = SiteForecaster(model, series, settings)
        self._forecasts = np.empty((0, len(self.values), 4), np.float32)
        """[row, anchor, (mean, q10, q50, q90)]; NaN where not yet computed."""
        self._row_by_lead = np.full(_MAX_CACHED_LEAD_S // interval_s + 1, -1)
        self._is_continued = False
        self._memo: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def reuse_forecasts(self, earlier: "RegionalMean") -> None:
        """Copy the forecasts of `earlier` from the slots up to which both have the same values."""
        if self._get_grid_key() != earlier._get_grid_key():
            return
        length = min(len(self.values), len(earlier.values))
        differs = self.values[:length].view(np.uint32) != earlier.values[:length].view(np.uint32)
        known = slice(int(np.append(differs, True).argmax()))
        self._row_by_lead = earlier._row_by_lead.copy()
        self._forecasts = np.full((len(earlier._forecasts), len(self.values), 4), np.nan, np.float32)
        self._forecasts[:, known], self._is_continued = earlier._forecasts[:, known], True

    def _get_grid_key(self) -> tuple[SiteInfo, int, int]:
        return self.info, self.start_s, self.interval_s

    def _sum_signals(self, slots: range, row_by_key: Mapping[SignalKey, int]) -> Floats:
        """Return the totals and the counts as [2, row, slot], for `slots` counted from 1970-01-01."""
        tables = np.zeros((2, max(row_by_key.values()) + 1, len(slots)), np.float32)
        low, high = map(np.float32, TERM_BOUNDS[self.kind])
        for signal in self.signals:
            is_aligned = signal.interval_s == self.interval_s
            start = max(slots.start - signal.first_slot, 0) if is_aligned else 0
            stop = max(slots.stop - signal.first_slot, 0) if is_aligned else None
            counts = signal.counts[start:stop].astype(np.float32)
            # A secure sum cannot check its inputs' range, so the receiver enforces the bounds.
            totals = np.minimum(
                np.maximum(replace_nan_with_zero(signal.totals[start:stop]), low * counts), high * counts
            )
            for row, values in zip(tables[:, row_by_key[signal.key]], (totals, counts), strict=True):
                if is_aligned:
                    row[signal.first_slot + start - slots.start :][: len(values)] += values
                else:
                    start_s = signal.first_slot * signal.interval_s
                    row += replace_nan_with_zero(
                        average_into_slots(values, start_s, signal.interval_s, self.interval_s, slots)
                    )
        return tables

    def memoize(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which sites with the same `key` share. It must not be modified."""
        with self._lock:
            if key not in self._memo:
                self._memo[key] = compute()
            value = self._memo[key] = self._memo.pop(key)
            if len(self._memo) > _MAX_MEMO_ENTRIES:
                del self._memo[next(iter(self._memo))]  # The least recently used.
            return value

    def get_digest(self, day: int) -> bytes:
        """Return the digest of the signals before the UTC `day`.

        A late reading regroups the cohorts of its slot, so the cohorts that first occur on `day` must not count.
        """

        def compute_signal_digest() -> bytes:
            end_s = day * DAY_S
            keys = {signal.key for signal in self.signals if signal.first_slot * signal.interval_s < end_s}
            positions_km = self._positions_km[sorted(self._row_by_key[key] for key in keys)]
            values = self.values[: max((end_s - self.start_s) // self.interval_s, 0)]
            return compute_digest(*self._get_grid_key(), positions_km, values)

        return self.memoize(("digest", day), compute_signal_digest)

    def find_latest_slots(self, time_s: Ints) -> Ints:
        """Return the latest slot with a value that has ended by each of `time_s`, or -1 if there is none."""
        return self._latest_slots.take((time_s - self.start_s) // self.interval_s, mode="clip")

    def prepare(self, first_time_s: int) -> None:
        """Announce the earliest `known_s` that `estimate` will get, so that features are computed only once."""
        with self._lock:
            self._forecaster.get_networks(max((first_time_s - self.start_s) // self.interval_s, 0))

    def estimate(self, known_s: Ints, start_s: Ints, duration_s: int) -> Floats:
        """Return the mean over `duration_s` from each of `start_s` as [pair, (mean, q10, q50, q90)].

        Slots that have ended by `known_s` are observed, and later ones forecast. The result is NaN where an ended slot
        has no value, or the latest value is too old.
        """
        if len(known_s) > _MAX_MEMOIZED_LENGTH:
            return self._estimate(known_s, start_s, duration_s)
        key = known_s.tobytes(), start_s.tobytes(), duration_s
        return self.memoize(key, lambda: self._estimate(known_s, start_s, duration_s))

    def _estimate(self, known_s: Ints, start_s: Ints, duration_s: int) -> Floats:
        anchors = self.find_latest_slots(known_s)
        slot_count = max(duration_s // self.interval_s, 1)
        first_slots = (start_s + min(duration_s, self.interval_s) // 2 - self.start_s) // self.interval_s
        slots = (first_slots + np.arange(slot_count)[:, None]).ravel()
        estimates = self._estimate_slots(np.tile(anchors, slot_count), slots)
        return estimates if slot_count == 1 else estimates.reshape(slot_count, -1, 4).mean(0)

    def compute_contrasts(self, key: SignalKey, slots: slice) -> Floats:
        """Return [CONTRAST_NAMES, slot]: how the cohorts nearest to `key` differ from the mean, and two gradients."""
        offsets_km = self._positions_km - to_cartesian_km([key])
        distances_km = np.linalg.norm(offsets_km, axis=1)
        latitude, longitude = np.radians([key.latitude, key.longitude])
        east = np.array([-np.sin(longitude), np.cos(longitude), 0])
        north = np.array([-np.sin(latitude) * east[1], np.sin(latitude) * east[0], np.cos(latitude)])

        coordinates_km = np.array([offsets_km @ east, offsets_km @ north])
        # Each kernel is scaled to a maximum of 1, which cancels in the averages and keeps it within float32.
        bandwidths_km = np.array([[_NEARBY_BANDWIDTH_KM], [_GRADIENT_BANDWIDTH_KM]])
        nearby_kernel, kernel = np.exp((distances_km.min() - distances_km) / bandwidths_km)
        kernels = np.array([nearby_kernel, kernel, *kernel * coordinates_km, *kernel * coordinates_km**2], np.float32)
        slot_numbers = self._slots[slots]
        tabulate = partial(self._sum_signals, slot_numbers, self._row_by_key)
        tables = self.memoize(slot_numbers, tabulate) if len(slot_numbers) <= _MAX_MEMOIZED_LENGTH else tabulate()
        totals, counts = kernels[:4] @ tables[0], kernels @ tables[1]
        nearby_count, count = np.maximum(counts[:2], np.float32(1e-37))
        centers_km, squares_km2 = counts[2:4] / count, counts[4:] / count
        covariances = (totals[2:] - centers_km * totals[1]) / count
        gradients = covariances / np.sqrt(squares_km2 - centers_km**2 + 1)
        return np.array([totals[0] / nearby_count - replace_nan_with_zero(self.values[slots]), *gradients])

    def _estimate_slots(self, anchors: Ints, slots: Ints) -> Floats:
        estimates = np.full((len(slots), 4), np.nan, np.float32)
        leads = slots - anchors
        is_observed = (leads <= 0) & (slots >= 0)
        estimates[is_observed] = self.values[slots[is_observed], None]
        pairs = np.flatnonzero((leads > 0) & (leads * self.interval_s <= _MAX_CACHED_LEAD_S) & (anchors >= 0))
        if len(pairs):
            anchors, leads = anchors[pairs], leads[pairs]
            with self._lock, postpone_refits(False):  # Sites store what they fit to these forecasts.
                if anchors.min() == anchors.max():
                    estimates[pairs] = self._predict(anchors[:1], leads[None])
                    is_kept = (rows := self._row_by_lead[leads]) >= 0  # The next mean needs these as past forecasts.
                    self._forecasts[rows[is_kept], anchors[0]] = estimates[pairs[is_kept]]
                else:
                    estimates[pairs] = self._get_forecasts(anchors, leads)
        return estimates

    def _predict(self, anchors: Ints, leads: Ints) -> Floats:
        """Return the forecasts for `leads` [anchor, lead] as [pair, 4]."""
        # The same networks serve a live forecast and the daily refit that follows it.
        first_anchor = max(min(int(anchors.min()), len(self.values) - MAX_LEAD_DAYS * DAY_S // self.interval_s), 0)
        forecasts = self._forecaster.get_networks(first_anchor).predict(anchors, leads, anchors + 1)
        return np.maximum(forecasts.reshape(-1, 4), 0) - self._offset

    def _get_forecasts(self, anchors: Ints, leads: Ints) -> Floats:
        """Return [pair, 4] from the cache, after computing the pairs that it lacks."""
        if len(new_leads := np.unique(leads[self._row_by_lead[leads] < 0])):
            self._row_by_lead[new_leads] = len(self._forecasts) + np.arange(len(new_leads))
            new_rows = np.full((len(new_leads), *self._forecasts.shape[1:]), np.nan, np.float32)
            self._forecasts = np.concatenate([self._forecasts, new_rows])
        flat_forecasts, cells = self._forecasts.reshape(-1, 4), self._row_by_lead[leads] * len(self.values) + anchors
        if len(missing := np.flatnonzero(np.isnan(flat_forecasts[:, 0][cells]))):
            pairs = missing[np.unique(cells[missing], return_index=True)[1]]
            anchors, leads = self._append_upcoming_pairs(anchors[pairs], leads[pairs])
            self._forecasts[self._row_by_lead[leads], anchors] = self._predict(anchors, leads[:, None])
        return flat_forecasts.take(cells, axis=0)

    def _append_upcoming_pairs(self, anchors: Ints, leads: Ints) -> tuple[Ints, Ints]:
        """Add the day-old forecasts that the next means would otherwise compute one by one."""
        day_slot_count = DAY_S // self.interval_s
        first_anchor = len(self.values) - day_slot_count
        if not (self._is_continued and np.any((leads == day_slot_count) & (anchors >= first_anchor - 2))):
            return anchors, leads
        upcoming = np.unique(self._latest_slots[max(first_anchor, 0) + 1 :]).clip(0)
        return np.append(anchors, upcoming), np.append(leads, np.full_like(upcoming, day_slot_count))
