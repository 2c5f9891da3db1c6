"""One site's forecasts from arbitrary origins, each using only the data available at that origin.

Origins and anchors are indices on the series' grid. An *origin* is the first interval of a forecast, and its *anchor*
is the latest reading that the forecast may use.
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.batches import map_batches
from commonwatt.core.local_time import DAY_S
from commonwatt.core.progress import track_items
from commonwatt.core.series import SiteSeries
from commonwatt.errors import ReadingsError
from commonwatt.features.daily_statistics import get_day_grid_key
from commonwatt.forecasting.calibration import standardize_errors
from commonwatt.forecasting.covariates.restatement import CovariateRestatement
from commonwatt.forecasting.ensemble import LOOKBACK_DAYS, combine_member_forecasts
from commonwatt.forecasting.events.restatement import RestatedForecasts, apply_conversions
from commonwatt.forecasting.events.setup import build_restated_forecasts
from commonwatt.forecasting.members.blender import MemberBlender
from commonwatt.forecasting.networks import SiteNetworks
from commonwatt.forecasting.output_limits import clip_to_output_limits, compute_output_limits, compute_pv_ceiling_kw
from commonwatt.forecasting.site_batch import SiteBatch
from commonwatt.forecasting.site_memo import SiteMemo
from commonwatt.forecasting.validation.delivery import ForecastRequest, ValidatedDelivery, validate_deliveries
from commonwatt.forecasting.validation.findings import SiteFindings
from commonwatt.members.runner import MemberRunner
from commonwatt.model.daily_fits import DailyFits, create_site_fits, get_history_slice, identify_forecasts
from commonwatt.model.registry import Batch
from commonwatt.settings import TrainingSettings
from commonwatt.site.site_model import SiteModel

DEFAULT_QUANTILE_LEVELS = (0.1, 0.5, 0.9)
MAX_STALE_STEPS = 200_000
"""Maximum distance from anchor to origin: 11 years at a 30-minute step, or 138 days at a 1-minute step."""

_MAX_PAIRS_PER_CHUNK = 2**17


class SiteForecaster:
    """Forecasts `series` with the calibrated ensemble of `model`. Features are computed on first use, and cached.

    A `latency_steps` of None stands for the site's own latency. `member_runners` are the external members. `memo`
    carries results over from the site's previous forecaster.
    """

    lookback_days = LOOKBACK_DAYS
    """How far before an anchor the forecaster makes forecasts to learn from."""
    issue_delay_steps = 0
    """How long after its origin a forecast is issued. It is positive only for a nowcast."""
    is_live = False
    """True if declared events without an `available_at` are known in advance, which in a backtest would be a leak."""
    detects_level_changes = True
    corrects_after_gaps = True
    """False if signals that are newer than the anchor are ignored."""
    covariate_stage: CovariateRestatement | None = None
    """The stage that has removed the covariates' effect from `series`. External members get the effect back."""

    def __init__(
        self,
        model: SiteModel,
        series: SiteSeries,
        settings: TrainingSettings,
        member_runners: Sequence[MemberRunner] = (),
        memo: SiteMemo | None = None,
    ) -> None:
        name = series.info.name
        if series.step_s != model.step_s and model.scaler:
            raise ReadingsError(
                f"Site {name!r} was trained on {model.step_s // 60}-minute readings and these are "
                f"{series.step_s // 60}-minute readings; use the same --step, or train again."
            )
        self.model, self.series, self.settings, self.memo = model, series, settings, memo
        self.horizon = settings.count_horizon_steps(series.step_s, name)
        self.members = [model.members[member_name] for member_name in sorted(model.members)]
        self.member_runners, self.member_blender = member_runners, MemberBlender()
        self._caches: dict[Hashable, Any] = {}
        """Shallow copies, which differ only in their options, share this."""

    @property
    def delivery(self) -> ValidatedDelivery:
        """The validation stage, through which every forecast reads `series`."""
        if "delivery" not in self._caches:
            validate_sites([self])
        return self._caches["delivery"]

    @property
    def restated(self) -> RestatedForecasts | None:
        """The forecasters to which a site with declared events, covariates or level changes delegates."""
        return self.get_restated(np.array([0]), 0)

    def get_restated(self, origins: Ints, latency_steps: int | None) -> RestatedForecasts | None:
        """Return `restated`, which serves `origins` even if they are long after the last reading."""
        restated, valid_until = self._caches.get("restated", (None, -np.inf))
        last_origin = origins.item() if len(origins) == 1 else int(origins.max(initial=0))
        end_index = last_origin - resolve_latency_steps(self.series, latency_steps)
        if end_index >= valid_until:
            detection_end = max(end_index, self.series.raw_end_index) if self.detects_level_changes else None
            restated, _ = self._caches["restated"] = build_restated_forecasts(
                self.series, self.delivery, detection_end, self.memo
            )
        return restated

    def share_validation(self, other: "SiteForecaster") -> None:
        """Reuse the results of `other`, which has the same model and series, that contain no forecaster."""
        if "delivery" in other._caches:
            self._caches["delivery"] = other.delivery
        if other._caches.get("restated", (True,))[0] is None:
            self._caches["restated"] = other._caches["restated"]

    def clear_caches(self) -> None:
        self._caches.clear()

    def as_live(self) -> Self:
        """Return a forecaster like this one with `is_live` set."""
        if not self.series.events or not self.restated:
            return self
        forecaster = copy.copy(self)
        forecaster.is_live = True
        return forecaster

    def with_series(self, series: SiteSeries) -> "SiteForecaster":
        """Return a forecaster like this one for `series`, which shares no mutable cache with it."""
        forecaster = SiteForecaster(self.model, series, self.settings, self.member_runners)
        if series is self.series:
            forecaster.share_validation(self)
        return forecaster

    def without_members(self) -> Self:
        """Return a forecaster like this one without the external members, which are too slow for many past origins."""
        if not self.member_runners:
            return self
        forecaster = copy.copy(self)
        forecaster.member_runners = ()
        return forecaster

    def for_past_errors(self) -> Self:
        """Return a forecaster like this one without the stages that are too slow for many past origins.

        These are the external members, and the neighbor correction after a gap, which needs a fit for each data age.
        """
        forecaster = copy.copy(self)
        forecaster.member_runners, forecaster.corrects_after_gaps = (), False
        return forecaster

    def with_horizon(self, horizon: timedelta | None) -> Self:
        """Return a forecaster like this one for `horizon`, rounded up to whole steps. None keeps the horizon."""
        if horizon is None:
            return self
        forecaster = copy.copy(self)
        forecaster.horizon = -int(-horizon.total_seconds() // self.series.step_s)
        return forecaster

    def find_anchors(self, origins: Ints, latency_steps: int | None = 0) -> Ints:
        """Return the index of the latest reading available at each origin, or -1 if there is none."""
        if len(origins) == 1:
            return self.build_request(origins, latency_steps).anchors
        return self.delivery.find_anchors(origins - resolve_latency_steps(self.series, latency_steps))

    def compute_leads(self, origins: Ints, anchors: Ints) -> Ints:
        """Return the steps from each anchor to its targets, as [origin, lead]."""
        return (origins - anchors)[:, None] + np.arange(self.horizon)

    def can_forecast(self, origins: Ints, latency_steps: int | None = 0) -> Bools:
        """Return which origins can be forecast. Only a PV site with coordinates and a capacity needs no reading."""
        if len(origins) == 1 and self.build_request(origins, latency_steps).is_ordinary:
            return np.array([True])
        info = self.series.info
        has_physical_model = info.kind == "pv" and None not in (info.latitude, info.longitude, info.capacity_kw)
        end_indices = origins - resolve_latency_steps(self.series, latency_steps)
        anchors = self.delivery.find_anchors(end_indices)
        is_valid = ~self.delivery.is_refused(end_indices)
        is_in_range = (origins - anchors <= MAX_STALE_STEPS) & (origins >= 0)
        return ((anchors >= 0) | has_physical_model) & is_in_range & is_valid

    def compute_status(self, origins: Ints, latency_steps: int | None = 0) -> Ints:
        """Return the `Status` flags of the forecasts as [origin, lead]."""
        if restated := self.get_restated(origins, latency_steps):
            return restated.compute_status(self, origins, latency_steps)
        return self.delivery.compute_status(self.build_request(origins, latency_steps))

    def collect_findings(self, origin: int, latency_steps: int | None = 0) -> dict[str, SiteFindings]:
        """Return the outcome of validation at `origin`, by site name."""
        origins = np.array([origin])
        if restated := self.get_restated(origins, latency_steps):
            return {self.series.info.name: restated.collect_findings(self, origin, latency_steps)}
        request = self.build_request(origins, latency_steps)
        return {self.series.info.name: self.delivery.summarize(request)}

    def build_request(self, origins: Ints, latency_steps: int | None) -> ForecastRequest:
        """The latest request for one origin is kept, since a live forecast needs it at every stage."""
        key = len(origins) == 1 and (origins.item(), latency_steps, self.horizon, self.issue_delay_steps, self.is_live)
        cached_key, request = self._caches.get("request", (None, None))
        if key != cached_key:
            end_indices = origins - resolve_latency_steps(self.series, latency_steps)
            targets = origins[:, None] + np.arange(self.horizon)
            request = self.delivery.build_request(end_indices, origins + self.issue_delay_steps, targets, self.is_live)
            if key:
                self._caches["request"] = key, request
        return request

    def predict(
        self, origins: Ints, latency_steps: int | None = 0, levels: Sequence[float] = DEFAULT_QUANTILE_LEVELS
    ) -> Floats:
        """Return the forecasts in kW as [origin, lead, (mean, *levels)]."""
        if restated := self.get_restated(origins, latency_steps):
            return restated.predict(self, origins, latency_steps, levels)
        forecasts_kw = np.empty((len(origins), self.horizon, 1 + len(levels)), np.float32)
        if not len(origins):
            return forecasts_kw
        anchors = self.find_anchors(origins, latency_steps)
        if "prefetched" not in self._caches:
            self.get_networks(int(anchors.min()))
        predict = partial(self.member_blender.predict, self) if self.member_runners else self.predict_networks
        for rows in iter_origin_chunks(len(origins), self.horizon):
            request = self.build_request(origins[rows], latency_steps)
            leads = request.targets - request.anchors[:, None]
            forecasts_kw[rows] = predict(request.anchors, leads, request.issue_indices, levels)
            self.delivery.adjust_forecasts(forecasts_kw[rows], request, levels)
        return self.apply_output_limits(forecasts_kw, anchors, origins)

    def predict_networks(self, anchors: Ints, leads: Ints, issue_indices: Ints, levels: Sequence[float]) -> Floats:
        """Return the calibrated blend of the networks, without validation, as kW [anchor, lead, (mean, *levels)]."""
        key, forecasts_kw = self._caches.pop("prefetched", (None, None))
        if key is None or key != self._identify_forecasts(anchors, leads, issue_indices, levels):
            batch = self.create_batch(anchors, leads, issue_indices)
            batch.add_site(self)
            (forecasts_kw,) = batch.predict(levels)
        return forecasts_kw

    def set_prefetched(self, forecasts_kw: Floats, *arguments: Any) -> None:
        """Make `forecasts_kw` the result of the next `predict_networks`, if that has these `arguments`."""
        self._caches["prefetched"] = self._identify_forecasts(*arguments), forecasts_kw

    def _identify_forecasts(self, anchors: Ints, leads: Ints, issue_indices: Ints, levels: Sequence[float]) -> Hashable:
        return anchors.tobytes(), leads.tobytes(), issue_indices.tobytes(), *levels

    def create_batch(self, anchors: Ints, leads: Ints, issue_indices: Ints) -> SiteBatch:
        """Return an empty batch for these arguments of `predict_networks`."""
        return SiteBatch(self, anchors, leads, issue_indices)

    def get_batch_key(self) -> Hashable:
        """Return a value that is equal for the forecasters that can share a batch."""
        series = self.series
        return series.info.kind, series.step_s, series.start_s % series.step_s, len(self.members), id(self.settings)

    def compute_neighbor_signals(self) -> dict[str, Floats]:
        """Return the regional mean of each kind on the site's grid. No value depends on data after its interval."""
        return {}

    def apply_output_limits(self, forecasts_kw: Floats, anchors: Ints, origins: Ints) -> Floats:
        """Clip `forecasts_kw` [origin, lead, column] to the site's PV ceiling or load floor."""
        limits = compute_output_limits(self.delivery.usable, anchors, origins, self.horizon)
        return clip_to_output_limits(forecasts_kw, limits)

    def compute_upper_bound_kw(self, anchors: Ints, origins: Ints) -> Floats:
        """Return a PV site's ceiling [origin, lead], which is 0 at night."""
        return compute_pv_ceiling_kw(self.delivery.usable, anchors, origins, self.horizon)

    def build_forecast_function(
        self, origin: int, conversions: Sequence[Callable[[Floats], Floats]] = ()
    ) -> tuple[Callable[[Batch], Any], dict[str, np.ndarray]]:
        """Return `predict` for one origin as a traceable JAX function, and its inputs by ONNX input name.

        The function returns kW as [lead, (mean, *DEFAULT_QUANTILE_LEVELS)], after the `conversions` of `restated`.
        """
        origins = np.array([origin])
        if restated := self.get_restated(origins, 0):
            forecaster, convert = restated.select_forecaster(self.as_live(), origin, DEFAULT_QUANTILE_LEVELS)
            return forecaster.build_forecast_function(origin, (convert, *conversions))
        anchors = self.find_anchors(origins)
        networks, leads = self.get_networks(int(anchors[0])), self.compute_leads(origins, anchors)
        call = networks.build_call(anchors, leads, origins)
        predict_member_kw, network_inputs = call.dataset.build_traceable_forecast(
            int(call.anchors[0]), leads[0], int(call.origins[0])
        )
        batch = SiteBatch(self, anchors, leads, origins)
        batch.add_site(self)
        members_kw = batch.predict_members()[:, 0]
        (member_weights,), (quantiles,) = batch.compute_coefficients(DEFAULT_QUANTILE_LEVELS)
        forecasts_kw = combine_member_forecasts(members_kw, member_weights, quantiles)
        adjusted_kw = forecasts_kw.copy()
        self.delivery.adjust_forecasts(adjusted_kw, self.build_request(origins, 0), DEFAULT_QUANTILE_LEVELS)
        limits = compute_output_limits(self.delivery.usable, anchors, origins, self.horizon)
        if conversions:
            adjusted_kw, limits = apply_conversions(conversions, adjusted_kw, limits)
        if not np.array_equal(adjusted_kw, forecasts_kw):
            member_weights, quantiles = _solve_coefficients(members_kw, member_weights, adjusted_kw)

        def predict_kw(inputs: Batch) -> Any:
            members_kw: Any = jnp.stack([predict_member_kw(weights, inputs) for weights in call.members])
            forecast_kw = combine_member_forecasts(members_kw, inputs["shares"], inputs["places"])
            return clip_to_output_limits(forecast_kw, inputs)

        ensemble_inputs = {"shares": member_weights, "places": quantiles} | limits
        return predict_kw, network_inputs | {name: values[0] for name, values in ensemble_inputs.items()}

    def create_daily_fits(self) -> DailyFits:
        """Return the cache for what is fitted to the past results of `predict`, without the external members."""
        series, model = self.series, self.model

        def identify_readings(day: int) -> tuple:
            options = self.horizon, self.issue_delay_steps, self.is_live, self.settings.model_dump_json()
            metadata = model.scaler, model.scores, model.statistics, model.held_out_from_s, model.info.capacity_kw
            return series.delivered_kw[get_history_slice(series, day)], series.events, options, metadata, model.checksum

        def identify_covariates(day: int) -> tuple:
            parts: list[object] = []
            for name, covariate in sorted(series.covariates.items()):
                parts += name, covariate.is_future, *identify_forecasts(series, covariate, day, DAY_S)
            return tuple(parts)

        return create_site_fits(series).extend(identify_readings, identify_covariates)

    def is_prepared_for(self, origin: int) -> bool:
        """Return whether a forecast from `origin` can reuse the fits of earlier calls."""
        return "networks" in self._caches and self._caches["networks"].first_anchor < origin

    def get_networks(self, first_anchor: int) -> SiteNetworks:
        """Return networks that serve the anchors from `first_anchor` on."""
        networks = self._caches.get("networks")
        if networks is None or first_anchor < networks.first_anchor or self.lookback_days > networks.lookback_days:
            networks = SiteNetworks(
                self.model, self.members, self.settings, self.delivery, first_anchor, self.lookback_days
            )
            self._caches["networks"] = networks
        return networks


def validate_sites(sites: Sequence[SiteForecaster]) -> None:
    """Compute the `delivery` of those of `sites` that lack it. That is much quicker together."""
    for site in sites:
        if site.memo and "delivery" not in site._caches and (delivery := site.memo.extend_delivery(site.series)):
            site._caches["delivery"] = delivery
    sites = [site for site in sites if "delivery" not in site._caches]
    pairs = [(site.model, site.series) for site in sites]
    deliveries = map_batches(validate_deliveries, pairs, lambda pair: get_day_grid_key(pair[1]))
    for site, delivery in zip(sites, deliveries, strict=True):
        site._caches["delivery"] = delivery
        if site.memo:
            site.memo.set_delivery(delivery)


def resolve_latency_steps(series: SiteSeries, latency_steps: int | None) -> int:
    """Return `latency_steps`, or if that is None, the site's own latency rounded up to whole steps."""
    return -(-series.info.latency_s // series.step_s) if latency_steps is None else latency_steps


def iter_origin_chunks(origin_count: int, horizon: int, max_pair_count: int = _MAX_PAIRS_PER_CHUNK) -> Iterator[slice]:
    """Yield slices of origins with at most `max_pair_count` pairs each, to bound memory use, and report progress."""
    chunk_size = max(max_pair_count // horizon, 1)
    chunks = [slice(start, start + chunk_size) for start in range(0, origin_count, chunk_size)]
    return track_items(chunks, "Forecasting blocks of origins")


def _solve_coefficients(members_kw: Floats, member_weights: Floats, forecasts_kw: Floats) -> tuple[Floats, Floats]:
    """Return the arguments with which `combine_member_forecasts` gives `forecasts_kw`, by scaling `member_weights`."""
    unit_quantiles = np.array([-1, 0, 1], np.float32)
    mean_kw = combine_member_forecasts(members_kw, member_weights, unit_quantiles)[..., :1]
    member_weights = member_weights * np.divide(
        forecasts_kw[..., :1], mean_kw, np.ones_like(mean_kw), where=mean_kw != 0
    )
    _, low_kw, median_kw, high_kw = np.split(
        combine_member_forecasts(members_kw, member_weights, unit_quantiles), 4, -1
    )
    widths_kw = np.maximum([median_kw - low_kw, high_kw - median_kw], 1e-9)
    return member_weights, standardize_errors(forecasts_kw[..., 1:], median_kw, *widths_kw)
