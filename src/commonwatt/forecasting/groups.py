"""Forecasts of the total of a group of sites.

Means are additive but quantiles are not, because the sites' errors partly cancel. The summed quantiles therefore only
set a scale: the summed q10, q50 and q90 standardize to -1, 0 and 1. The total's quantiles are the empirical quantiles
of its recent standardized errors.
"""

import copy
import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Literal

import numpy as np
from scipy.special import logit

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.series import SiteInfo, SiteSeries
from commonwatt.errors import ReadingsError
from commonwatt.forecasting.lookback import (
    ORIGIN_SPACING_S,
    compute_midnights_s,
    get_actual_kw,
    load_past_errors,
    select_past_origins,
    select_window,
)
from commonwatt.forecasting.site_forecaster import DEFAULT_QUANTILE_LEVELS, SiteForecaster, resolve_latency_steps
from commonwatt.forecasting.validation.findings import SiteFindings
from commonwatt.model.daily_fits import DailyFits

GroupKind = Literal["load", "pv", "net_load"]

_SITE_QUANTILE_LEVELS = (0.001, 0.1, 0.5, 0.9, 0.999)
_PRIOR_STANDARDIZED_ERRORS = logit(np.linspace(0.005, 0.995, 100)) / logit(0.9)
"""The prior assumes perfectly correlated errors, which gives the widest prediction intervals."""
_PRIOR_WEIGHT_DAYS = 1.5


class GroupForecaster:
    """Has the forecasting interface of `SiteForecaster`, at the least common multiple of its sites' steps.

    In a group that contains a load, PV counts as negative power.
    """

    def __init__(self, name: str, sites: Sequence[SiteForecaster], past_origin_stride: int = 1) -> None:
        """With `past_origin_stride`, the quantiles come from the errors at only one in that many past origins."""
        self.sites, self._past_origin_stride = sites, past_origin_stride
        site_series = [site.series for site in sites]
        step_s = math.lcm(*(series.step_s for series in site_series))
        phase_s = max(site_series, key=lambda series: series.step_s).start_s
        self.horizon = min(site.horizon * site.series.step_s // step_s for site in sites)
        if not self.horizon or any((series.start_s - phase_s) % series.step_s for series in site_series):
            raise ReadingsError(
                f"The intervals of the sites in group {name!r} are not aligned; use one --step, or regroup the sites."
            )
        earliest_start_s = min(series.start_s for series in site_series)
        self._start_s, self._step_s = earliest_start_s - (earliest_start_s - phase_s) % step_s, step_s
        self.kind = get_group_kind(series.info for series in site_series)
        end_s = max(series.raw_end_s for series in site_series)
        indices = np.arange((end_s - self._start_s) // step_s)
        readings_kw = np.stack([self._get_site_actual_kw(site, indices, 1)[:, 0] for site in sites])  # [site, interval]
        self.complete_kw = readings_kw.sum(0)
        """The total, NaN unless every site has a reading. `series` sums whichever sites have one."""
        total_kw = np.where(np.isnan(readings_kw).all(0), np.nan, np.nansum(readings_kw, 0))
        info = build_group_info(name, [series.info for series in site_series])
        self.series = SiteSeries(info, self._start_s, step_s, total_kw, total_kw, ~np.isnan(self.complete_kw))
        self._errors_by_origin: dict[int, Floats] = {}

    def with_horizon(self, horizon: timedelta) -> "GroupForecaster":
        """Return a forecaster like this one for `horizon`, rounded up to whole steps."""
        horizon += -horizon % timedelta(seconds=self._step_s)
        return GroupForecaster(self.series.info.name, [site.with_horizon(horizon) for site in self.sites])

    def as_live(self) -> "GroupForecaster":
        forecaster = copy.copy(self)
        forecaster.sites = [site.as_live() for site in self.sites]
        return forecaster

    def find_anchors(self, origins: Ints, latency_steps: int | None = 0) -> Ints:
        """Return the oldest of the sites' anchors for each origin, on the group's grid; -1 if a site has none."""
        site_anchors = [site.find_anchors(*self._to_site_grid(site, origins, latency_steps)) for site in self.sites]
        ends_s = [site.series.get_times_s(anchors + 1) for site, anchors in zip(self.sites, site_anchors, strict=True)]
        return np.where(np.min(site_anchors, 0) < 0, -1, (np.min(ends_s, 0) - self._start_s) // self._step_s - 1)

    def can_forecast(self, origins: Ints, latency_steps: int | None = 0) -> Bools:
        return np.all(
            [site.can_forecast(*self._to_site_grid(site, origins, latency_steps)) for site in self.sites], axis=0
        )

    def compute_status(self, origins: Ints, latency_steps: int | None = 0) -> Ints:
        """Return the union of the sites' `Status` flags as [origin, lead]."""
        flags = np.zeros((len(origins), self.horizon), np.uint8)
        for site in self.sites:
            site_flags = site.compute_status(*self._to_site_grid(site, origins, latency_steps))
            step_ratio = self._step_s // site.series.step_s
            flags |= np.bitwise_or.reduce(site_flags[:, : self.horizon * step_ratio].reshape(*flags.shape, -1), axis=2)
        return flags

    def collect_findings(self, origin: int, latency_steps: int | None = 0) -> dict[str, SiteFindings]:
        findings_by_site: dict[str, SiteFindings] = {}
        for site in self.sites:
            site_origins, site_latency_steps = self._to_site_grid(site, np.array([origin]), latency_steps)
            findings_by_site |= site.collect_findings(int(site_origins[0]), site_latency_steps)
        return findings_by_site

    def predict(
        self, origins: Ints, latency_steps: int | None = 0, levels: Sequence[float] = DEFAULT_QUANTILE_LEVELS
    ) -> Floats:
        """Return the forecasts in kW as [origin, lead, (mean, *levels)]."""
        standardized = self._estimate_standardized_quantiles(origins, latency_steps, levels)
        total_kw = sum(self._predict_site_kw(site, origins, latency_steps) for site in self.sites)
        # Each is [origin, lead, 1].
        mean_kw, min_kw, q10_kw, q50_kw, q90_kw, max_kw = np.moveaxis(np.asarray(total_kw)[..., None], 2, 0)
        quantiles_kw = q50_kw + standardized * np.where(standardized < 0, q50_kw - q10_kw, q90_kw - q50_kw)
        return np.concatenate([mean_kw, quantiles_kw.clip(min_kw, max_kw)], axis=-1)

    def _estimate_standardized_quantiles(
        self, origins: Ints, latency_steps: int | None, levels: Sequence[float]
    ) -> Floats:
        """Return the quantiles [origin, lead, level] of the standardized errors before each origin."""
        reading_ends = np.append(0, np.flatnonzero(~np.isnan(self.series.power_kw)) + 1)
        available_ends = reading_ends[
            np.searchsorted(reading_ends[1:], origins - resolve_latency_steps(self.series, latency_steps), "right")
        ]
        midnights_s = compute_midnights_s(self.series, available_ends)
        past_origins_s, past_errors = self.get_past_errors(midnights_s)
        quantiles = np.empty((len(origins), self.horizon, len(levels)), np.float32)
        # Errors are pooled in geometrically growing bins of 2, 6, 18, ... leads.
        bin_edges = [power - 1 for power in 3 ** np.arange(1, 9) if power <= self.horizon]
        lead_bins = np.split(np.arange(self.horizon), bin_edges)
        for midnight_s in np.unique(midnights_s):
            rows = np.flatnonzero(midnights_s == midnight_s)
            past_rows, weights = select_window(past_origins_s, self.horizon * self._step_s, midnight_s)
            for leads in lead_bins:
                quantiles[np.ix_(rows, leads)] = _compute_error_quantiles(
                    past_errors[past_rows, leads], weights * self._past_origin_stride, levels
                )
        return quantiles

    def get_past_errors(self, midnights_s: Ints) -> tuple[Ints, Floats]:
        """Return the times of the past origins for forecasts after `midnights_s`, and their standardized errors."""
        if len(midnights_s) == 1 and self._past_origin_stride == 1:
            daily_fits = DailyFits.combine([site.create_daily_fits() for site in self.sites]).extend(
                lambda _: ("group",)
            )
            return load_past_errors(self.series, self.horizon, int(midnights_s[0]), daily_fits, self._get_errors)
        origins_s, origins = select_past_origins(self.series, self.horizon, midnights_s)
        is_sampled = is_sampled_origin(origins_s, self._past_origin_stride)
        return origins_s[is_sampled], self._get_errors(origins[is_sampled])

    def _get_errors(self, origins: Ints) -> Floats:
        """Return the result of `_compute_standardized_errors`, which is cached by origin."""
        if new_origins := sorted(set(origins.tolist()) - self._errors_by_origin.keys()):
            errors = self._compute_standardized_errors(np.array(new_origins))
            self._errors_by_origin.update(zip(new_origins, errors, strict=True))
        return np.reshape([self._errors_by_origin[origin] for origin in origins.tolist()], (-1, self.horizon))

    def _compute_standardized_errors(self, origins: Ints) -> Floats:
        """Return the standardized errors [origin, lead] of the reporting sites' total; NaN if under half report."""
        sums = np.zeros((len(origins), self.horizon, 5))  # [origin, lead, (q10, q50, q90, actual, site count)]
        for site in self.sites:
            rows = np.flatnonzero(site.can_forecast(*self._to_site_grid(site, origins, 0)))
            actual_kw = self._get_site_actual_kw(site, origins[rows], self.horizon)[..., None]
            quantiles_kw = self._predict_site_kw(site.for_past_errors(), origins[rows], 0)[..., 2:5]
            terms = np.concatenate([quantiles_kw, actual_kw, np.ones_like(actual_kw)], axis=-1)
            sums[rows] += np.where(np.isnan(actual_kw), 0, terms)
        q10_kw, q50_kw, q90_kw, total_kw, reporting_count = np.moveaxis(sums, 2, 0)
        scale_kw = np.where(total_kw < q50_kw, q50_kw - q10_kw, q90_kw - q50_kw)
        is_informative = (2 * reporting_count >= len(self.sites)) & (scale_kw > 0)
        return (total_kw - q50_kw) / np.where(is_informative, scale_kw, np.nan)

    def _predict_site_kw(self, site: SiteForecaster, origins: Ints, latency_steps: int | None) -> Floats:
        """Return a site's signed forecasts as [origin, lead, (mean, *_SITE_QUANTILE_LEVELS)], at the group's step."""
        forecasts_kw = self._resample_to_group_step(
            site, site.predict(*self._to_site_grid(site, origins, latency_steps), _SITE_QUANTILE_LEVELS)
        )
        # Negation reverses the order of the quantiles.
        return forecasts_kw if self._get_sign(site) > 0 else -forecasts_kw[..., [0, 5, 4, 3, 2, 1]]

    def _get_site_actual_kw(self, site: SiteForecaster, origins: Ints, horizon: int) -> Floats:
        """Return a site's signed readings as [origin, lead], at the group's step."""
        site_origins, _ = self._to_site_grid(site, origins, 0)
        actual_kw = get_actual_kw(site.series, site_origins, horizon * self._step_s // site.series.step_s)
        return self._get_sign(site) * self._resample_to_group_step(site, actual_kw)

    def _to_site_grid(self, site: SiteForecaster, origins: Ints, latency_steps: int | None) -> tuple[Ints, int | None]:
        """Convert `origins` and `latency_steps` from the group's grid to the site's."""
        step_ratio = self._step_s // site.series.step_s
        offset = (self._start_s - site.series.start_s) // site.series.step_s
        return offset + origins * step_ratio, None if latency_steps is None else latency_steps * step_ratio

    def _resample_to_group_step(self, site: SiteForecaster, values_kw: Floats) -> Floats:
        """Average `values_kw` [origin, lead, ...] over the site's steps within each of the group's."""
        step_ratio = self._step_s // site.series.step_s
        lead_count = min(values_kw.shape[1] // step_ratio, self.horizon)
        blocked_shape = (len(values_kw), lead_count, step_ratio, *values_kw.shape[2:])
        return values_kw[:, : lead_count * step_ratio].reshape(blocked_shape).mean(2)

    def _get_sign(self, site: SiteForecaster) -> int:
        return 1 if self.kind == "pv" or site.series.info.kind == "load" else -1


AnyForecaster = SiteForecaster | GroupForecaster


def is_sampled_origin(past_origins_s: Ints, stride: int) -> Bools:
    return past_origins_s // ORIGIN_SPACING_S % stride == 0


def get_group_members(sites: Sequence[SiteForecaster]) -> dict[str, list[SiteForecaster]]:
    """Return the sites of each group, sorted by group name."""
    sites_by_group: dict[str, list[SiteForecaster]] = {}
    for site in sites:
        if site.series.info.group:
            sites_by_group.setdefault(site.series.info.group, []).append(site)
    return dict(sorted(sites_by_group.items()))


def build_group_forecasters(sites: Sequence[SiteForecaster]) -> list[GroupForecaster]:
    if not (sites_by_group := get_group_members(sites)):
        raise ReadingsError("No site belongs to a group; pass --sites a file with a group column.")
    return [GroupForecaster(name, group_sites) for name, group_sites in sites_by_group.items()]


def get_group_kind(site_infos: Iterable[SiteInfo]) -> GroupKind:
    """Return the kind that all of the sites share, or else `net_load`: load minus PV."""
    kinds = {info.kind for info in site_infos}
    return kinds.pop() if len(kinds) == 1 else "net_load"


def build_group_info(name: str, site_infos: Sequence[SiteInfo]) -> SiteInfo:
    """Return the metadata of the total of `site_infos`, with the group's limits as its own."""

    def get_group_limit_kw(field_name: str) -> float | None:
        limits_kw = {getattr(info, field_name) for info in site_infos} - {None}
        if len(limits_kw) > 1:
            raise ReadingsError(
                f"The sites of group {name!r} have {field_name} from {min(limits_kw):g} to {max(limits_kw):g}; "
                "pass --sites a file that lists all of them with one value."
            )
        return next(iter(limits_kw), None)

    timezones = {info.timezone for info in site_infos}
    return SiteInfo(
        name,
        "pv" if get_group_kind(site_infos) == "pv" else "load",
        timezones.pop() if len(timezones) == 1 else "UTC",
        limit_kw=get_group_limit_kw("group_limit_kw"),
        backfeed_limit_kw=get_group_limit_kw("group_backfeed_limit_kw"),
        latency_s=max(info.latency_s for info in site_infos),
    )


def get_common_timezone(site_series: Iterable[SiteSeries]) -> str:
    """Return the time zone that all of `site_series` share, or else UTC."""
    timezones = {series.info.timezone for series in site_series}
    return timezones.pop() if len(timezones) == 1 else "UTC"


def _compute_error_quantiles(errors: Floats, origin_weights: Floats, levels: Sequence[float]) -> Floats:
    """Return the weighted quantiles of the standardized `errors` [origin, lead], pooled with the prior."""
    is_observed = ~np.isnan(errors)
    error_weights = np.broadcast_to(origin_weights[:, None] / errors.shape[1], errors.shape)[is_observed]
    prior_count = len(_PRIOR_STANDARDIZED_ERRORS)
    samples = np.concatenate([errors[is_observed], _PRIOR_STANDARDIZED_ERRORS])
    sample_weights = np.concatenate([error_weights, np.full(prior_count, _PRIOR_WEIGHT_DAYS / prior_count)])
    return np.quantile(samples, levels, weights=sample_weights, method="inverted_cdf")
