"""Application of the neighbor corrections to a batch of sites that share their regional means."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.cache import Arrays
from commonwatt.core.local_time import DAY_S
from commonwatt.forecasting.calibration import compute_quantiles, to_quantiles_kw
from commonwatt.forecasting.neighbors.correction import (
    REGIONAL_SHARE_INDEX,
    compute_features,
    mix_bands,
    select_correction_fits,
)
from commonwatt.forecasting.neighbors.features import (
    FEATURE_LOOKBACK_DAYS,
    PairFeatures,
    SignalFeatures,
    estimate_past_signal,
)
from commonwatt.forecasting.neighbors.signal_tables import AlignedSignal
from commonwatt.forecasting.neighbors.unmetered_pv import estimate_unmetered_pv_kw
from commonwatt.forecasting.site_batch import SiteBatch
from commonwatt.model.daily_fits import get_day
from commonwatt.model.refitting import stack_arrays
from commonwatt.model.registry import LiveRequest

if TYPE_CHECKING:
    from commonwatt.forecasting.neighbors.forecaster import NeighborForecaster
    from commonwatt.forecasting.site_forecaster import SiteForecaster

MAX_SIGNAL_AGE_S = DAY_S


class _CorrectionFits(NamedTuple):
    by_age_knot: list[Arrays]
    signal_tables: list[Arrays]
    """One entry per regional mean; empty unless the batch is live."""


class NeighborBatch(SiteBatch):
    def __init__(self, first_site: "NeighborForecaster", anchors: Ints, leads: Ints, issue_indices: Ints) -> None:
        super().__init__(first_site, anchors, leads, issue_indices)
        self._means, self._targets = first_site.means, anchors[:, None] + leads
        signal_indices = self._find_signal_indices(np.minimum(issue_indices[:, None] - 1, self._targets))
        is_recent = (issue_indices[:, None] - signal_indices) * self._series.step_s <= MAX_SIGNAL_AGE_S
        self._signal_indices, self._has_signal = signal_indices, is_recent | (signal_indices == self._targets)
        if not first_site.corrects_after_gaps:
            self._has_signal &= signal_indices <= anchors[:, None]
        self._features: list[SignalFeatures] = []
        """Of the only site; empty if the batch is live."""
        if self._is_live:
            self._select_pairs(self._has_signal)
            # A mean keeps these forecasts. Made first, they also load the state that its daily refit continues from.
            for mean in self._means if self._fit_groups else ():
                estimate_past_signal(AlignedSignal(self._series, mean, self._table_days), self._first_signal_day)

    def _find_signal_indices(self, last_indices: Ints) -> Ints:
        """Return `last_indices` if the signal is up to date at their ends, or else the last index at which it was."""
        series, mean = self._series, self._means[0]
        slots = mean.find_latest_slots(series.get_times_s(last_indices + 1))
        next_slot_end_s = mean.start_s + (slots + 2) * mean.interval_s
        covered_indices = (next_slot_end_s - 1 - series.start_s) // series.step_s - 1
        return np.where(slots >= 0, np.minimum(last_indices, covered_indices), -(2**40))

    def _select_pairs(self, is_candidate: Bools) -> None:
        """Choose the pairs to correct among those in the mask [anchor, lead], and the fits that they use."""
        anchors = np.broadcast_to(self._anchors[:, None], self._targets.shape)
        self._is_corrected = mask = is_candidate & (anchors >= 0) & (self._signal_indices >= anchors)
        self._pairs = anchors[mask], self._signal_indices[mask], self._targets[mask]
        self._fit_groups = select_correction_fits(self._series, *self._pairs)
        if self._fit_groups:
            self._first_anchor, self._end_index = int(self._pairs[0].min()), int(self._pairs[1].max()) + 1
            self._day, signal_day = (get_day(self._series, i) for i in (self._first_anchor + 1, self._end_index - 1))
            self._first_signal_day = get_day(self._series, int(self._pairs[1].min()))
            self._table_days = range(self._day - FEATURE_LOOKBACK_DAYS, max(signal_day, self._day) + 1)

    def _identify_later_stages(self) -> Hashable:
        if not self._fit_groups:
            return None
        days = self._day, self._table_days[-1]
        digests = [mean.get_digest(day) for mean in self._means for day in days]
        return days, *digests, *((group.age_knot, group.selection.knots) for group in self._fit_groups)

    def _load_later_stages(
        self, site: "SiteForecaster", network_result: LiveRequest | Floats
    ) -> _CorrectionFits | None:
        site = cast("NeighborForecaster", site)
        if not self._is_live:  # Skipping a PV site's nights halves the work.
            self._select_pairs(self._has_signal & np.asarray(network_result).any((0, -1)))
        if not self._fit_groups:
            return None
        offset = self._find_offset(site)
        correction = site.get_correction(self._first_anchor + offset, self._end_index + offset)
        if self._is_live:
            tables = correction.get_signal_tables(self._day, self._table_days)
        else:
            tables, self._features = [], correction.features
        fits = [correction.get_fits(group, self._is_live, site.predict_for_fit) for group in self._fit_groups]
        return _CorrectionFits(fits, tables)

    def _apply_later_stages(self, forecasts_kw: Floats, members_kw: Floats, levels: Sequence[float]) -> Floats:
        own_kw = members_kw.mean(0)
        is_unmetered = self._has_signal & (self._anchors[:, None] < 0) & own_kw[0].any(-1)
        if is_unmetered.any() and self._means[0].kind == "pv":  # A site without readings has a batch of its own.
            indices = self._signal_indices[is_unmetered], self._targets[is_unmetered]
            estimates_kw = estimate_unmetered_pv_kw(self._series, self._means[0], *indices, levels)
            forecasts_kw[0, is_unmetered] = np.where(
                np.isnan(estimates_kw), forecasts_kw[0, is_unmetered], estimates_kw
            )
        if self._fit_groups:
            mask = self._is_corrected
            forecasts_kw[:, mask] = self._correct_forecasts(forecasts_kw[:, mask], own_kw[:, mask], levels)
        return forecasts_kw

    def _correct_forecasts(self, alone_kw: Floats, own_kw: Floats, levels: Sequence[float]) -> Floats:
        """Correct the calibrated `alone_kw` [site, pair, (mean, *levels)]. `own_kw` is its uncalibrated form."""
        features = self._compute_features(alone_kw[..., 0])
        feature_count = features.values_kw.shape[-1]
        anchors, signal_indices, targets = self._pairs
        arguments = (signal_indices - anchors).tobytes(), (targets - anchors).tobytes(), *levels
        parameters = self._join_memos().get(
            "correction", partial(self._interpolate_fits, feature_count, levels), arguments
        )
        coefficients, band_weights, quantiles = np.split(parameters, [feature_count, feature_count + 1], axis=-1)

        corrected_kw = alone_kw + np.sum(coefficients * features.values_kw, axis=-1, keepdims=True)
        share = coefficients[..., REGIONAL_SHARE_INDEX]
        band_kw = to_quantiles_kw(quantiles, *mix_bands(corrected_kw[..., 0], own_kw, features, share))
        band_weights = band_weights * features.values_kw.any(-1, keepdims=True)
        corrected_kw[..., 1:] += band_weights * (band_kw - corrected_kw[..., 1:])
        return np.where(own_kw.any(-1, keepdims=True), corrected_kw, alone_kw)  # Excludes a PV site's nights.

    def _interpolate_fits(self, feature_count: int, levels: Sequence[float]) -> Floats:
        """Return [site, pair, (*coefficients, band weight, *standardized quantiles)]."""
        parameters = np.empty((len(self._fits), len(self._pairs[0]), feature_count + 1 + len(levels)), np.float32)
        for index, group in enumerate(self._fit_groups):
            fits = stack_arrays([site.later_stages.by_age_knot[index] for site in self._fits])
            columns = (
                fits["coefficients"],
                fits["band_weights"][..., None],
                compute_quantiles(fits["error_cdf"], levels),
            )
            parameters[:, group.rows] = group.selection.interpolate(np.concatenate(columns, -1, dtype=np.float32))
        return parameters

    def _stack_signal_tables(self, mean_index: int) -> Arrays:
        tables = stack_arrays([site.later_stages.signal_tables[mean_index] for site in self._fits])
        return {name: np.moveaxis(table, 0, -3) for name, table in tables.items()}

    def _compute_features(self, own_mean_kw: Floats) -> PairFeatures:
        """Return the features as [site, pair, feature]; without the site axis unless the batch is live."""
        if not self._is_live:
            return compute_features(self._features, *self._pairs, own_mean_kw[0])
        all_series, all_features = [site.delivery.regular for site in self._sites], []
        for index, mean in enumerate(self._means):
            tables = self._join_memos().get(("signal tables", index), partial(self._stack_signal_tables, index))
            aligned = AlignedSignal(self._series, mean, self._table_days, all_series)
            all_features.append(SignalFeatures(aligned, tables, self._first_signal_day))
        return compute_features(all_features, *self._pairs, own_mean_kw)
