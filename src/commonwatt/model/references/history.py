"""Causal features of a site's power: no value depends on a later reading. `feature_names` defines the terms."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from commonwatt.core.array_operations import replace_nan_with_zero, take_steps
from commonwatt.core.arrays import Floats, Ints
from commonwatt.features import profiles
from commonwatt.features.gridded_sites import GriddedSites
from commonwatt.features.profiles import ProfileMemo
from commonwatt.features.rolling import WHOLE_GRID, RollingStatistics, compute_max
from commonwatt.features.solar import DIFFUSE_KWM2, TYPICAL_YIELD, compute_daylight
from commonwatt.features.table import FeatureTable
from commonwatt.model.references import analog_days
from commonwatt.model.references.weather import WeatherFeatures

SOLAR_DRIFT_NAMES = ("clear_sky_drift", "daylight_drift")
_MIN_SCALE_KW = 1e-4
_RESIDUAL_HISTORY_DAYS = 30
_SMOOTHED_PROFILE_NAMES = ("short_term", "long_term", "workday", "rest_day")


@dataclass(frozen=True)
class FeatureMemo:
    """One site's results that remain valid when the same recorded state is resumed over more readings."""

    profiles: ProfileMemo = field(default_factory=ProfileMemo)
    analog_fits: list[Floats] = field(default_factory=list)


class HistoryFeatures:
    """The features of the anchors at the grid indices `rolling.steps`.

    Arrays are [site, step] over those steps, unless they are said to cover the grid. `solar_drift` depends on
    no reading, so it may come from an earlier instance. `memos` are updated.
    """

    def __init__(
        self,
        sites: GriddedSites,
        rolling: RollingStatistics = WHOLE_GRID,
        solar_drift: FeatureTable | None = None,
        memos: Sequence[FeatureMemo] = (),
    ) -> None:
        self.grid, self.is_pv, self.rolling = sites.grid, sites.is_pv, rolling
        grid, clear_sky, steps = sites.grid, sites.clear_sky, rolling.steps
        self.indices = np.arange(grid.length)[steps]
        self.weather = WeatherFeatures(sites, rolling)

        # These cover the grid.
        self.clear_sky, self.sites = clear_sky, sites
        self.is_pv_night = clear_sky.night if self.is_pv else np.zeros_like(clear_sky.night)
        """Where the power is known to be zero."""
        self.solar_drift = solar_drift or _compute_solar_drift(sites)
        is_located_pv = self.is_pv and sites.has_location
        self.profile_unit = (
            clear_sky.plane_kwm2 + DIFFUSE_KWM2 if is_located_pv else np.ones((1, grid.length), np.float32)
        )
        """PV profiles are stored per unit of clear-sky irradiance, so that they follow the season."""

        self.filled_kw = np.ascontiguousarray(sites.filled_kw[:, steps])
        self.clear_sky_kwm2 = np.ascontiguousarray(clear_sky.plane_kwm2[:, steps])
        is_present = ~np.isnan(self.filled_kw)
        self.history_steps = rolling.compute_sum(is_present.astype(np.float32), 56 * grid.steps_per_day)
        self.is_daylight_reading = is_present & (self.clear_sky_kwm2 > 0.08)

        self._fit_profiles(sites, [memo.profiles for memo in memos])
        self.day_ahead_profiles_kw = profiles_kw = self._compute_day_ahead_profiles_kw()
        """Each profile as of the previous day."""
        self.base_kw = profiles_kw["base"]
        self.base_level_kw = rolling.compute_mean(self.base_kw, grid.steps_per_day)
        self.latest_kw = np.where(is_present, self.filled_kw, self.base_kw)
        residual_kw = self.filled_kw - self.base_kw
        earlier_residual_kw = rolling.prepend_history(
            replace_nan_with_zero(residual_kw), _RESIDUAL_HISTORY_DAYS * grid.steps_per_day
        )
        self._cumulative_residual_kw = np.cumsum(earlier_residual_kw, axis=-1, dtype=np.float64)
        self.analog_days = analog_days.fit_analog_days(
            replace_nan_with_zero(self.filled_kw - profiles_kw["long_term"]),
            grid,
            rolling,
            [memo.analog_fits for memo in memos],
        )

        self._compute_scale(residual_kw, sites)
        self._compute_residual_statistics(residual_kw, profiles_kw["amplitude"])
        self.anchor_references = self._build_anchor_references(residual_kw, profiles_kw)
        """The references that are the same for all leads of an anchor."""
        self.other_day_type_offset = (profiles_kw["other_day_type"] - self.base_kw) / self.scale_kw
        self.similarity = FeatureTable(self.compute_profile_similarity(profiles_kw, grid.steps_per_day))

    def _fit_profiles(self, sites: GriddedSites, memos: Sequence[ProfileMemo]) -> None:
        rolling, window_steps, penalty = self.rolling, 14 * self.grid.steps_per_day, 0.05
        unit = self.profile_unit[:, rolling.steps]
        unit_squares = rolling.compute_sum(~np.isnan(self.filled_kw) * unit**2, window_steps)
        prior = penalty * TYPICAL_YIELD * sites.pv_capacity_kw / (unit_squares + penalty)
        self.fallback_profile = rolling.compute_slope(self.filled_kw, unit, window_steps, penalty) + prior
        """Replaces a profile at a time of day that has no reading yet."""

        normalized_power = sites.filled_kw / self.profile_unit if self.is_pv else sites.filled_kw
        self._utc_profile = profiles.compute_long_term_utc_profile(self.grid, normalized_power, rolling.steps)
        self._end_cell = profiles.find_end_cell(self.grid, rolling.steps)
        profile_by_name = profiles.compute_profiles(self.grid, normalized_power, rolling.steps, memos)
        self._latest_profile, self._weekly_profile = profile_by_name.pop("latest"), profile_by_name.pop("weekly")
        self._daily_profiles = FeatureTable(profile_by_name)
        self._smoothed_profiles = FeatureTable({name: profile_by_name[name] for name in _SMOOTHED_PROFILE_NAMES})

    def _compute_scale(self, residual_kw: Floats, sites: GriddedSites) -> None:
        rolling, steps_per_day, power_kw = self.rolling, self.grid.steps_per_day, self.filled_kw
        self.weekly_mean_kw = rolling.compute_mean(power_kw, 7 * steps_per_day)
        self.weekly_std_kw = np.sqrt(rolling.compute_mean((power_kw - self.weekly_mean_kw) ** 2, 7 * steps_per_day))
        if self.is_pv:
            peak_kw = compute_max(sites.filled_kw, profiles.WINDOW_DAYS * steps_per_day)
            scale_kw = 0.25 * np.maximum(peak_kw[:, rolling.steps], 0.5 * sites.pv_capacity_kw)
        else:
            residual_rms_kw = np.sqrt(rolling.compute_mean(residual_kw**2, 14 * steps_per_day))
            scale_kw = residual_rms_kw + 0.1 * self.weekly_std_kw + 0.005 * np.abs(self.weekly_mean_kw)
        self.scale_kw = np.maximum(scale_kw, _MIN_SCALE_KW).astype(np.float32)
        """The unit of the network's inputs and outputs."""

    def _compute_residual_statistics(self, residual_kw: Floats, amplitude_kw: Floats) -> None:
        """Compute the residual's noise, and its rolling regression slopes on quantities that it may scale with."""
        steps_per_day, count_steps, scale_kw = self.grid.steps_per_day, self.grid.count_steps, self.scale_kw
        rolling, zero_filled_kw = self.rolling, replace_nan_with_zero(residual_kw)
        window_steps = {"1_step": 1, "2_steps": 2, "3h": count_steps(3), "24h": steps_per_day}
        amplitude_slopes = {
            f"amplitude_slope_{window}": rolling.compute_slope(residual_kw, amplitude_kw, steps, 0.1 * scale_kw**2)
            for window, steps in window_steps.items()
        }
        daylight_slopes = {
            f"daylight_slope_{hours}h": rolling.compute_masked_slope(
                self.is_daylight_reading,
                zero_filled_kw / scale_kw,
                amplitude_kw / scale_kw,
                count_steps(hours),
                penalty=0.1,
                hold_steps=3 * steps_per_day,
            )
            for hours in (1, 4)
        }
        self.amplitude_slopes = FeatureTable(amplitude_slopes | daylight_slopes)
        """Recent residuals as a fraction of the amplitude, over all steps and over daylight steps only."""

        sky_kwm2 = self.clear_sky_kwm2
        self.clear_sky_slopes = FeatureTable(
            {
                f"clear_sky_slope_{window}": rolling.compute_slope(residual_kw, sky_kwm2, steps, 0.01) / scale_kw
                for window, steps in window_steps.items()
                if window != "2_steps"
            }
        )
        self.base_shape_slope = rolling.compute_slope(
            residual_kw, self.base_kw - self.base_level_kw, steps_per_day, 0.1 * steps_per_day * scale_kw**2
        )
        change_kw = np.where(np.isnan(self.filled_kw), np.nan, np.abs(rolling.compute_difference(zero_filled_kw)))
        self.noise = FeatureTable(
            {
                "noise_2h": rolling.compute_mean(change_kw, max(3, count_steps(2))) / scale_kw,
                "noise_24h": rolling.compute_mean(change_kw, steps_per_day) / scale_kw,
            }
        )

    def _build_anchor_references(self, residual_kw: Floats, profiles_kw: dict[str, Floats]) -> FeatureTable:
        steps_per_day, count_steps = self.grid.steps_per_day, self.grid.count_steps
        rolling, zero_filled_kw = self.rolling, replace_nan_with_zero(residual_kw)
        analog_kw, self.one_step_analog_kw = self.analog_days.predict_steps(self.indices)
        self.anchor_analog_kw = analog_kw
        short_term_kw = profiles_kw["short_term"] - self.base_kw
        references_kw = {
            "residual": zero_filled_kw,
            "residual_lag_1": rolling.shift_values(zero_filled_kw, 1),
            "residual_lag_2": rolling.shift_values(zero_filled_kw, 2),
            "anchor_short_term": short_term_kw,
            "anchor_short_term_detrended": short_term_kw - rolling.compute_mean(short_term_kw, count_steps(3)),
            "anchor_analog_days": analog_kw,
            "anchor_analog_days_mean_3h": rolling.compute_mean(analog_kw, count_steps(3)),
            "level_trend": rolling.compute_mean(self.filled_kw, 3 * steps_per_day)
            - rolling.compute_mean(self.filled_kw, 28 * steps_per_day),
        }
        for hours in (3, 8, 24, 72):
            references_kw[f"residual_mean_{hours}h"] = rolling.compute_mean(residual_kw, count_steps(hours))
        for name in ("latest", "second_latest", "third_latest", "long_term", "weekly", "smoothed", "utc"):
            references_kw[f"anchor_{name}"] = profiles_kw[name] - self.base_kw
        return FeatureTable({name: values_kw / self.scale_kw for name, values_kw in references_kw.items()})

    def compute_profile_similarity(self, profiles_kw: dict[str, Floats], window_steps: int) -> dict[str, Floats]:
        """Regress the residual's changes on the changes of the `latest`, `short_term` and `base` profiles."""
        base_kw, penalty = profiles_kw["base"], 0.1 * self.grid.steps_per_day * self.scale_kw**2
        rolling = self.rolling
        change_kw = rolling.compute_difference(self.filled_kw - base_kw)
        regressors_kw = {
            "latest": profiles_kw["latest"] - base_kw,
            "short_term": profiles_kw["short_term"] - base_kw,
            "base": base_kw,
        }
        return {
            name: rolling.compute_slope(change_kw, rolling.compute_difference(regressor_kw), window_steps, penalty)
            for name, regressor_kw in regressors_kw.items()
        }

    def average_residual_kw(self, first_indices: Ints, last_indices: Ints) -> Floats:
        """Average the residual over the grid indices after `first_indices`, up to and including `last_indices`."""
        cumulative_kw = self._cumulative_residual_kw
        offset = self.indices[-1] + 1 - cumulative_kw.shape[-1]
        sums_kw = take_steps(cumulative_kw, last_indices - offset) - take_steps(cumulative_kw, first_indices - offset)
        return sums_kw.astype(np.float32) / np.maximum(last_indices - first_indices, 1).astype(np.float32)

    def _compute_day_ahead_profiles_kw(self) -> dict[str, Floats]:
        fallback, anchors = self.rolling.shift_values(self.fallback_profile, 1), np.maximum(self.indices - 1, 0)
        if self.indices[0] == 0:
            fallback[:, 0] = self.fallback_profile[:, 0]
        return self.lookup_profiles_kw(self.indices, anchors, np.ones_like(anchors), fallback)

    def lookup_profiles_kw(
        self, targets: Ints, anchors: Ints, lookback_days: Ints, fallback: Floats
    ) -> dict[str, Floats]:
        """Return each profile at the time of day of `targets`, as of `lookback_days` days earlier.

        `fallback` is `fallback_profile` at `anchors`.
        """
        grid, steps_per_day = self.grid, self.grid.steps_per_day
        target_cells, unit = grid.cell[targets], take_steps(self.profile_unit, targets)
        source_cells = target_cells - lookback_days * steps_per_day

        def read_kw(profile: Floats, cells: Ints) -> Floats:
            values = profile.take(cells + (profile.shape[-1] - self._end_cell), axis=-1, mode="clip")
            np.copyto(values, fallback, where=np.isnan(values))
            values *= unit
            return values

        def average_neighbors_kw(hours: float) -> dict[str, Floats]:
            """Average each of `_SMOOTHED_PROFILE_NAMES` over the two slots `hours` before and after the target's."""
            table, shift = self._smoothed_profiles, grid.count_steps(hours)
            later_cells = source_cells + shift
            later_cells -= steps_per_day * (grid.index_by_cell[np.maximum(later_cells, 0)] > anchors)
            earlier_kw, later_kw = read_kw(table.values, source_cells - shift), read_kw(table.values, later_cells)
            earlier_kw += later_kw
            earlier_kw *= 0.5
            return table.label_rows(earlier_kw)

        daily_kw = self._daily_profiles.label_rows(read_kw(self._daily_profiles.values, source_cells))
        is_rest_day = grid.is_rest_day[grid.date_index[targets]]
        base_kw, long_term_kw = np.where(is_rest_day, daily_kw["rest_day"], daily_kw["workday"]), daily_kw["long_term"]
        utc_indices = targets + (anchors - targets).clip(None, -1) // steps_per_day * steps_per_day
        utc_kw = take_steps(self._utc_profile, np.maximum(utc_indices, 0)) * unit
        near_kw, far_kw = average_neighbors_kw(0.5), average_neighbors_kw(max(1, grid.step_s / 1800))
        day_type_sum_kw = np.where(
            is_rest_day, near_kw["rest_day"] + far_kw["rest_day"], near_kw["workday"] + far_kw["workday"]
        )
        return daily_kw | {
            "base": base_kw,
            "other_day_type": np.where(is_rest_day, daily_kw["workday"], daily_kw["rest_day"]),
            "latest": read_kw(self._latest_profile, source_cells),
            "second_latest": read_kw(self._latest_profile, source_cells - steps_per_day),
            "third_latest": read_kw(self._latest_profile, source_cells - 2 * steps_per_day),
            "weekly": read_kw(self._weekly_profile, target_cells - (lookback_days + 6) // 7 * 7 * steps_per_day),
            "utc": base_kw + replace_nan_with_zero(utc_kw - long_term_kw),
            "smoothed": base_kw - long_term_kw + near_kw["long_term"],
            "widely_smoothed": base_kw - long_term_kw + far_kw["long_term"],
            "smoothed_short_term": base_kw - daily_kw["short_term"] + near_kw["short_term"],
            "smoothed_day_type": long_term_kw + day_type_sum_kw / 2 - (near_kw["long_term"] + far_kw["long_term"]) / 2,
            "amplitude": daily_kw["high"] if self.is_pv else daily_kw["high"] - daily_kw["low"],
        }


def _compute_solar_drift(sites: GriddedSites) -> FeatureTable:
    """Return the change in sunlight, by season or daylight saving time, since the days that the profiles cover."""
    grid, clear_sky = sites.grid, sites.clear_sky
    sunlight = 4 * clear_sky.plane_kwm2, compute_daylight(clear_sky.horizontal_kwm2)
    return FeatureTable(
        {
            name: values - take_steps(profiles.compute_long_term_profile(grid, values), grid.cell)
            for name, values in zip(SOLAR_DRIFT_NAMES, sunlight, strict=True)
        }
    )
