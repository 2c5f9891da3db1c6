"""The calibrated blend of the networks, for one site at many anchors or for many sites at one."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.batch_memo import BatchMemo
from commonwatt.core.cache import Arrays
from commonwatt.core.lazy import lazy_property
from commonwatt.forecasting.ensemble import combine_member_forecasts, compute_coefficients, select_calibration_fits
from commonwatt.model.daily_fits import get_weather_digest
from commonwatt.model.registry import LiveRequest, get_architecture

if TYPE_CHECKING:
    from commonwatt.forecasting.site_forecaster import SiteForecaster


class SiteFits(NamedTuple):
    network: LiveRequest | Floats
    """The networks' forecasts, or the request for them."""
    calibration: Arrays
    later_stages: Any
    memo: BatchMemo


class SiteBatch:
    """Forecasts for `leads` [anchor, lead]. Indices are on the grid of `first_site`, which is not yet added.

    All sites must have its `get_batch_key`. `add_site` does the work that differs by site: it loads or computes the
    site's fits. If it raises an error, the batch remains as it was.
    """

    def __init__(self, first_site: "SiteForecaster", anchors: Ints, leads: Ints, issue_indices: Ints) -> None:
        self._series, self._architecture = first_site.series, get_architecture(first_site.settings)
        self._anchors, self._leads, self._issue_indices = anchors, leads, issue_indices
        self._is_live = len(anchors) == 1
        self._selection = select_calibration_fits(self._series, anchors, leads)
        self._sites: list[SiteForecaster] = []
        self._fits: list[SiteFits] = []
        self._started_requests: list[Callable[[], Floats]] | None = None

    def add_site(self, site: "SiteForecaster") -> None:
        anchors, issue_indices = self._anchors, self._issue_indices
        if offset := self._find_offset(site):
            anchors, issue_indices = anchors + offset, issue_indices + offset
        self._fits.append(
            (self._reuse_fits if site.memo and self._is_live else self._load_fits)(site, anchors, issue_indices)
        )
        self._sites.append(site)

    def _reuse_fits(self, site: "SiteForecaster", anchors: Ints, issue_indices: Ints) -> SiteFits:
        """Return `_load_fits`, from the site's memo if that has them."""
        assert site.memo
        delivery = site.delivery
        series = delivery.usable if delivery.is_in_excursion(anchors)[0] else delivery.despiked
        key = self._fits_key, series is delivery.usable, get_weather_digest(site.series, self._selection.days.item())
        fits = site.memo.get_fits(delivery, key)
        if fits and not isinstance(fits.network, np.ndarray):
            request = fits.network.advance(series, anchors, self._leads, issue_indices)
            if request:
                return SiteFits(request, *fits[1:])
        fits = self._load_fits(site, anchors, issue_indices)
        site.memo.set_fits(delivery, key, fits)
        return fits

    def _load_fits(self, site: "SiteForecaster", anchors: Ints, issue_indices: Ints) -> SiteFits:
        networks, arguments = site.get_networks(int(anchors.min())), (anchors, self._leads, issue_indices)
        request = networks.build_live_request(*arguments) if self._is_live else None
        network_result = request or networks.predict(*arguments)
        calibration_fits = networks.get_calibration_fits(self._selection, self._is_live)
        return SiteFits(network_result, calibration_fits, self._load_later_stages(site, network_result), BatchMemo())

    @lazy_property
    def _fits_key(self) -> Hashable:
        """Identifies a live site's fits, given its readings and its weather."""
        return self._selection.days.item(), self._selection.knots, self._identify_later_stages()

    @staticmethod
    def start_networks(batches: Sequence["SiteBatch"]) -> None:
        """Start the networks of `batches`, which are complete and share an architecture, in the background."""
        requests = [
            [fits.network for fits in batch._fits if not isinstance(fits.network, np.ndarray)] for batch in batches
        ]
        started = iter(batches[0]._architecture.start_live(list(chain(*requests))) if batches else ())
        for batch, batch_requests in zip(batches, requests, strict=True):
            batch._started_requests = list(islice(started, len(batch_requests)))

    def predict(self, levels: Sequence[float]) -> Floats:
        """Return kW as [site, anchor, lead, (mean, *levels)]."""
        members_kw = self.predict_members()
        forecasts_kw = combine_member_forecasts(members_kw, *self.compute_coefficients(levels))
        return self._apply_later_stages(forecasts_kw.astype(np.float32, copy=False), members_kw, levels)

    def predict_members(self) -> Floats:
        """Return uncalibrated kW as [member, site, anchor, lead, (mean, q10, q50, q90)]."""
        if self._started_requests is None:
            self.start_networks([self])
        started = iter(self._started_requests or ())
        return np.stack(
            [fits.network if isinstance(fits.network, np.ndarray) else next(started)() for fits in self._fits], 1
        )

    def compute_coefficients(self, levels: Sequence[float]) -> tuple[Floats, Floats]:
        calibration_fits = [fits.calibration for fits in self._fits]
        compute = partial(compute_coefficients, self._series, self._leads, self._selection, calibration_fits, levels)
        return self._join_memos().get("coefficients", compute, (self._leads.tobytes(), *levels))

    def _join_memos(self) -> BatchMemo:
        return BatchMemo.join([fits.memo for fits in self._fits])

    def _find_offset(self, site: "SiteForecaster") -> int:
        """Return what to add to an index of the batch to get that of `site`."""
        return (self._series.start_s - site.series.start_s) // self._series.step_s

    def _load_later_stages(self, site: "SiteForecaster", network_result: LiveRequest | Floats) -> Any:
        """A hook with which a subclass loads what `_apply_later_stages` needs of `site`."""

    def _identify_later_stages(self) -> Hashable:
        """Return what the result of `_load_later_stages` depends on, apart from the site and the day."""

    def _apply_later_stages(self, forecasts_kw: Floats, members_kw: Floats, levels: Sequence[float]) -> Floats:
        return forecasts_kw
