"""A site's networks with their inputs and their calibration, built from only the history that a forecast needs."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from commonwatt.core.arrays import Floats, Ints, Weights
from commonwatt.core.cache import Arrays
from commonwatt.core.lazy import lazy_property
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.ensemble import (
    LOOKBACK_DAYS,
    EnsembleCalibrator,
)
from commonwatt.forecasting.validation.delivery import ValidatedDelivery
from commonwatt.model.daily_fits import get_day, get_history_slice, get_midnight_index
from commonwatt.model.refitting import FitSelection
from commonwatt.model.registry import MODEL_HISTORY_DAYS, LiveRequest, NetworkCall, SiteDataset, get_architecture
from commonwatt.settings import TrainingSettings
from commonwatt.site.site_model import SiteModel

MAX_HISTORY_DAYS = MODEL_HISTORY_DAYS + LOOKBACK_DAYS
"""No forecast of a site alone depends on readings more than this many days before its anchor."""


class SiteNetworks:
    """Serves the anchors from `first_anchor` on, and past forecasts from `lookback_days` before it."""

    def __init__(
        self,
        model: SiteModel,
        members: Sequence[Weights],
        settings: TrainingSettings,
        delivery: ValidatedDelivery,
        first_anchor: int,
        lookback_days: int,
    ) -> None:
        self._model, self._settings, self._delivery = model, settings, delivery
        self.members, self.lookback_days = members, lookback_days
        series = delivery.usable
        # The margin of one day avoids refitting when a later call has a slightly earlier anchor.
        first_day = int(get_day(series, np.array(first_anchor + 1))) - 1
        self.first_anchor = max(get_midnight_index(series, first_day) - 1, -1)
        self._first_past_anchor = self.first_anchor - lookback_days * DAY_S // series.step_s

        self._dataset = self._build_dataset(delivery.despiked)
        self.daily_fits = self._dataset.daily_fits.extend(partial(_identify_fit_inputs, model, delivery.regular))
        """For whatever is fitted to the errors of these networks."""
        self._past_forecasts: dict[bytes, tuple[Ints, Floats]] = {}
        self._prefetched_kw: dict[bytes, Floats] = {}

    def prefetch(self, anchors: Ints, leads: Ints, issue_indices: Ints) -> None:
        """Keep these rows of `predict`. One call for them all is much quicker than several, each padded."""
        members_kw = self.predict(anchors, leads, issue_indices)
        self._prefetched_kw = dict(
            zip(_identify_rows(anchors, leads, issue_indices), members_kw.swapaxes(0, 1), strict=True)
        )

    def predict(self, anchors: Ints, leads: Ints, issue_indices: Ints) -> Floats:
        """Return uncalibrated kW as [member, anchor, lead, (mean, q10, q50, q90)]."""
        members_kw = np.empty((len(self.members), *leads.shape, 4), np.float32)
        is_in_excursion, is_new = self._delivery.is_in_excursion(anchors), np.ones(len(anchors), bool)
        for row, key in enumerate(_identify_rows(anchors, leads, issue_indices) if self._prefetched_kw else ()):
            if key in self._prefetched_kw:
                members_kw[:, row], is_new[row] = self._prefetched_kw[key], False
        for rows in (is_new & is_in_excursion, is_new & ~is_in_excursion):
            if rows.any():
                call = self.build_call(anchors[rows], leads[rows], issue_indices[rows])
                members_kw[:, rows] = call.dataset.predict(call.members, call.anchors, call.leads, call.origins)
        return members_kw

    def build_live_request(self, anchors: Ints, leads: Ints, issue_indices: Ints) -> LiveRequest | None:
        """Return the request for one anchor, or None if its forecast is prefetched or cannot use a cached state."""
        if self._prefetched_kw and _identify_rows(anchors, leads, issue_indices)[0] in self._prefetched_kw:
            return None
        return self.build_call(anchors, leads, issue_indices).build_live_request()

    def build_call(self, anchors: Ints, leads: Ints, issue_indices: Ints) -> NetworkCall:
        """Describe `predict` for `anchors` that are all inside or all outside an excursion."""
        dataset = self._excursion_dataset if self._delivery.is_in_excursion(anchors[:1])[0] else self._dataset
        return NetworkCall(dataset, self.members, anchors, leads, issue_indices)

    def predict_past(self, anchors: Ints, leads: Ints) -> Floats:
        """Return `predict` at the ascending `anchors` without latency, for `leads` [lead] that they all share.

        The calibration and the neighbor correction learn from mostly the same forecasts, so the last are kept.
        """
        known_anchors, known_kw = self._past_forecasts.get(leads.tobytes(), (anchors[:0], None))
        is_new = ~np.isin(anchors, known_anchors)
        forecasts_kw = np.empty((len(self.members), len(anchors), len(leads), 4), np.float32)
        forecasts_kw[:, is_new] = self.predict(anchors[is_new], np.tile(leads, (is_new.sum(), 1)), anchors[is_new] + 1)
        if known_kw is not None:
            forecasts_kw[:, ~is_new] = known_kw[:, np.searchsorted(known_anchors, anchors[~is_new])]
        self._past_forecasts = {leads.tobytes(): (anchors, forecasts_kw)}
        return forecasts_kw

    def get_calibration_fits(self, selection: FitSelection, is_live: bool) -> Arrays:
        return self._calibrator.get_fits(selection, is_live, self.predict_past)

    @lazy_property
    def _calibrator(self) -> EnsembleCalibrator:
        series = self._delivery.regular
        held_out_index = ((self._model.held_out_from_s or 0) - series.start_s) // series.step_s
        return EnsembleCalibrator(series, self.first_anchor, held_out_index, self.daily_fits)

    @lazy_property
    def _excursion_dataset(self) -> SiteDataset:
        """The dataset for anchors in an excursion, at which it is not yet known whether that is a one-off."""
        usable = self._delivery.usable
        return self._dataset if self._delivery.despiked is usable else self._build_dataset(usable)

    def _build_dataset(self, series: SiteSeries) -> SiteDataset:
        return get_architecture(self._settings).build_dataset(
            series, self._settings, self._model.scaler or series.end_index, self._first_past_anchor
        )


def _identify_rows(anchors: Ints, leads: Ints, issue_indices: Ints) -> list[bytes]:
    return [row.tobytes() for row in np.column_stack([anchors, leads, issue_indices]).astype(np.int32)]


def _identify_fit_inputs(model: SiteModel, regular: SiteSeries, day: int) -> tuple:
    """The network's inputs are identified already, and `regular` differs from them only where it is masked."""
    masked_indices = np.isnan(regular.power_kw[get_history_slice(regular, day)]).nonzero()[0]
    return masked_indices, model.held_out_from_s, model.checksum
