"""The forecasts of one site's external members, and their blend with the forecast of its networks.

The weights change at UTC midnight and depend only on earlier data, so a backtest and a live forecast agree.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from commonwatt.core.arrays import Floats, Ints, take_or_nan
from commonwatt.core.local_time import DAY_S
from commonwatt.forecasting.members.requests import build_request, select_sample_origins
from commonwatt.forecasting.members.weighting import MemberWeights, blend_members, fit_member_weights
from commonwatt.members import MemberRequest

if TYPE_CHECKING:
    from commonwatt.forecasting.site_forecaster import SiteForecaster

WINDOW_DAYS = 21
_MIN_HISTORY_DAYS = 3
_MAX_DATA_AGE_S = 7 * DAY_S
_DATA_AGE_EDGES_S = (2 * 3600, 12 * 3600)
_SAMPLE_DATA_AGES_S = np.array([0, 4 * 3600, DAY_S])
"""Past forecasts use readings about as old as those of the new forecast: one age for each bin of the edges."""
_INTERVAL_LEVELS = (0.1, 0.5, 0.9)


class MemberBlender:
    """Caches the forecasts and weights of the members of one `site`, whose shallow copies share it."""

    def __init__(self) -> None:
        self._forecasts_kw: dict[tuple[int, int, int], Floats] = {}
        """[member, step, 4] by anchor, issue index and step count."""
        self._weights: dict[tuple[int, int, int], MemberWeights] = {}
        """By UTC day, data age in steps and step count."""

    def predict(
        self, site: "SiteForecaster", anchors: Ints, leads: Ints, issue_indices: Ints, levels: Sequence[float]
    ) -> Floats:
        """Return `site.predict_networks` blended with the members."""
        step_s = site.series.step_s
        age_s = (issue_indices - anchors - 1) * step_s
        rows = np.flatnonzero((anchors >= 0) & (age_s <= _MAX_DATA_AGE_S))
        weights = self.fit_weights(site, anchors[rows], issue_indices[rows])
        members_kw = self.predict_members(site, anchors[rows], leads[rows], issue_indices[rows])
        networks_kw = site.predict_networks(anchors, leads, issue_indices, (*_INTERVAL_LEVELS, *levels))
        forecasts_kw = np.delete(networks_kw, [1, 2, 3], axis=-1)
        for index, row in enumerate(rows):
            forecasts_kw[row] = blend_members(
                networks_kw[row], members_kw[:, index], leads[row] * step_s, weights[index]
            )
        return forecasts_kw

    def predict_members(self, site: "SiteForecaster", anchors: Ints, leads: Ints, issue_indices: Ints) -> Floats:
        """Return kW as [member, anchor, lead, (mean, q10, q50, q90)], with NaN where a member abstains."""
        step_counts = _round_up_to_days(leads[:, -1], site.series.step_s)
        keys = list(zip(anchors.tolist(), issue_indices.tolist(), step_counts.tolist(), strict=True))
        if missing_keys := sorted(set(keys) - self._forecasts_kw.keys()):
            signals, usable, despiked = site.compute_neighbor_signals(), site.delivery.usable, site.delivery.despiked
            if site.covariate_stage:
                usable, despiked = map(site.covariate_stage.restore_effect, (usable, despiked))

            def build(key: tuple[int, int, int], history_steps: int) -> MemberRequest:
                is_in_excursion = site.delivery.is_in_excursion(np.array(key[:1]))[0]
                return build_request(usable if is_in_excursion else despiked, signals, *key, history_steps)

            forecasts_by_member = [
                runner.predict(
                    [partial(build, key, runner.count_history_steps(site.series.step_s)) for key in missing_keys]
                )
                for runner in site.member_runners
            ]
            self._forecasts_kw |= zip(missing_keys, map(np.stack, zip(*forecasts_by_member, strict=True)), strict=True)
        members_kw = np.empty((len(site.member_runners), *leads.shape, 4), np.float32)
        for row, key in enumerate(keys):
            members_kw[:, row] = self._forecasts_kw[key][:, leads[row] - 1]
        if site.covariate_stage and keys:
            members_kw -= site.covariate_stage.predict_effect_kw(anchors, leads, issue_indices)[..., None]
        return members_kw

    def fit_weights(self, site: "SiteForecaster", anchors: Ints, issue_indices: Ints) -> list[MemberWeights]:
        """Return the weights for each forecast."""
        series = site.series
        days = series.get_times_s(anchors + 1) // DAY_S
        age_bins = np.digitize((issue_indices - anchors - 1) * series.step_s, _DATA_AGE_EDGES_S)
        ages = _SAMPLE_DATA_AGES_S[age_bins] // series.step_s
        step_counts = _round_up_to_days(ages + site.horizon - site.issue_delay_steps, series.step_s)
        keys = list(zip(days.tolist(), ages.tolist(), step_counts.tolist(), strict=True))
        missing_keys = set(keys) - self._weights.keys()
        for age, step_count in sorted({key[1:] for key in missing_keys}):
            self._fit_days(site, [key[0] for key in missing_keys if key[1:] == (age, step_count)], age, step_count)
        return [self._weights[key] for key in keys]

    def _fit_days(self, site: "SiteForecaster", days: list[int], age_steps: int, step_count: int) -> None:
        series = site.delivery.regular
        sample_days = np.unique(np.array(days)[:, None] - np.arange(1, WINDOW_DAYS + 1))
        origins = select_sample_origins(series, sample_days)
        anchors = origins - 1 - age_steps
        first_anchor = np.isfinite(series.power_kw).argmax() + _MIN_HISTORY_DAYS * DAY_S // series.step_s - 1
        is_usable = (anchors >= first_anchor) & ~np.isnan(take_or_nan(series.power_kw, anchors))
        sample_days, origins, anchors = sample_days[is_usable], origins[is_usable], anchors[is_usable]
        leads = np.tile(np.arange(1, step_count + 1), (len(anchors), 1))
        members_kw = self.predict_members(site, anchors, leads, origins)
        networks_kw = np.empty(members_kw.shape[1:], np.float32)
        if len(anchors):
            networks_kw = site.predict_networks(anchors, leads, origins, _INTERVAL_LEVELS)
        targets = anchors[:, None] + leads
        actual_kw, target_days = take_or_nan(series.power_kw, targets), series.get_times_s(targets) // DAY_S
        prior_weights = np.array([runner.prior_weight for runner in site.member_runners])
        for day in days:
            rows = (sample_days >= day - WINDOW_DAYS) & (sample_days < day)
            known_kw = np.where(target_days[rows] < day, actual_kw[rows], np.nan)
            self._weights[day, age_steps, step_count] = fit_member_weights(
                networks_kw[rows], members_kw[:, rows], known_kw, series.step_s, prior_weights
            )


def _round_up_to_days(step_counts: Ints, step_s: int) -> Ints:
    """Members forecast whole days, so that all horizons of up to a day share their forecasts and their weights."""
    steps_per_day = DAY_S // step_s
    return np.maximum(-(-step_counts // steps_per_day), 1) * steps_per_day
