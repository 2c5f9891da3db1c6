"""The reference forecasts for any anchor and target. Each predicts the target's residual from its base."""

from collections.abc import Mapping, Sequence

import numpy as np

from commonwatt.core.array_operations import take_steps
from commonwatt.core.arrays import Floats, Ints
from commonwatt.features.solar import compute_daylight
from commonwatt.features.table import order_features
from commonwatt.model.references.feature_names import (
    REFERENCE_NAMES,
    SPREAD_NAMES,
    TARGET_CONTEXT_NAMES,
    TARGET_PROFILE_NAMES,
)
from commonwatt.model.references.history import HistoryFeatures

_MAX_CONTEXT_LEAD_HOURS = 336


class ReferenceForecasts:
    """The features for `leads` [lead, anchor] steps after each of `anchors`, in units of `scale_kw`.

    Arrays are [site, lead, anchor], or broadcast to it.
    Weather forecasts are used if they were available at `origins`, by default the step after each anchor.
    """

    def __init__(self, history: HistoryFeatures, anchors: Ints, leads: Ints, origins: Ints | None = None) -> None:
        grid, anchors = history.grid, anchors[None]
        self._history, self._anchors, self._leads = history, anchors, leads
        self._anchor_columns = anchors - history.indices[0]
        self._targets = targets = anchors + leads
        self._lookback_days = grid.count_lookback_days(targets, anchors)
        self._source_cells = np.maximum(grid.cell[targets] - self._lookback_days * grid.steps_per_day, 0)
        self._fallback = self._take_anchors(history.fallback_profile)
        self._profiles_kw = history.lookup_profiles_kw(targets, anchors, self._lookback_days, self._fallback)
        self.base_kw, self.scale_kw = self._profiles_kw["base"], self._take_anchors(history.scale_kw)
        self._amplitude = self._profiles_kw["amplitude"] / self.scale_kw
        self._base_shape = (self.base_kw - self._take_anchors(history.base_level_kw)) / self.scale_kw
        self._clear_sky_kwm2 = take_steps(history.clear_sky.plane_kwm2, targets)

        origin_s = grid.time_s[anchors + 1 if origins is None else origins]
        weather_references, self._weather_context = history.weather.compute_references(
            anchors, targets, self._source_cells, origin_s, self._amplitude if history.is_pv else None
        )
        references = self._compute_profile_references() | self._compute_anchor_references() | weather_references
        self.references = self._stack_features(REFERENCE_NAMES, references)
        """[reference, site, lead, anchor]"""

    def _take_anchors(self, values: Floats) -> Floats:
        return take_steps(values, self._anchor_columns)

    def _stack_features(self, names: Sequence[str], features: Mapping[str, np.ndarray]) -> Floats:
        stacked = np.empty((len(names), *self.base_kw.shape), np.float32)
        for index, values in enumerate(order_features(names, features)):
            stacked[index] = values
        return stacked

    def _compute_profile_references(self) -> dict[str, Floats]:
        """Compute the references that describe the target's time of day on earlier days."""
        history, grid, anchors, targets = self._history, self._history.grid, self._anchors, self._targets
        base_kw, scale_kw = self.base_kw, self.scale_kw
        references = {
            f"profile_{name}": (self._profiles_kw[name] - base_kw) / scale_kw for name in TARGET_PROFILE_NAMES
        }
        previous_day = grid.index_by_cell[self._source_cells]
        lookback_weeks = np.add.outer(np.arange(4), (self._lookback_days + 6) // 7)  # [week, lead, anchor]
        previous_weeks = grid.shift_back_days(grid.cell[targets], lookback_weeks * 7)
        weekly_sum_kw = self._average_residual_kw(previous_weeks, 1.5).sum(1)
        fallback_kw = self._fallback * take_steps(history.profile_unit, targets)
        return references | {
            "analog_days": history.analog_days.predict(targets, anchors) / scale_kw,
            "fallback_profile": (fallback_kw - base_kw) / scale_kw,
            "previous_day_residual_1h": self._average_residual_kw(previous_day, 1) / scale_kw,
            "previous_day_residual_3h": self._average_residual_kw(previous_day, 3) / scale_kw,
            "previous_weeks_residual": weekly_sum_kw / scale_kw / len(previous_weeks),
            "base_shape": self._base_shape,
            "amplitude_or_clear_sky": self._amplitude if history.is_pv else self._clear_sky_kwm2,
            **history.solar_drift.take(targets),
            "bridge_day": references["profile_other_day_type"] * grid.is_bridge_day[grid.date_index[targets]],
        }

    def _compute_anchor_references(self) -> dict[str, Floats]:
        """Compute the references that extrapolate the readings up to the anchor."""
        history, grid, anchors = self._history, self._history.grid, self._anchors
        profiles_kw, base_kw, scale_kw = self._profiles_kw, self.base_kw, self.scale_kw
        references, similarity = (
            history.anchor_references.take(self._anchor_columns),
            history.similarity.take(self._anchor_columns),
        )
        for name, slope in history.amplitude_slopes.take(self._anchor_columns).items():
            references[name] = slope * self._amplitude
        for name, slope in history.clear_sky_slopes.take(self._anchor_columns).items():
            references[name] = slope * self._clear_sky_kwm2
        for name in ("latest", "short_term"):
            references[f"similar_{name}"] = similarity[name] * (profiles_kw[name] - base_kw) / scale_kw
            references[f"similar_anchor_{name}"] = similarity[name] * references[f"anchor_{name}"]
        anchor_base_shape_kw = self._take_anchors(history.base_kw) - self._take_anchors(history.base_level_kw)
        day_type_changes = (
            grid.is_rest_day[grid.date_index[self._targets]] != grid.is_rest_day[grid.date_index[anchors]]
        )
        return references | {
            "latest_reading": (self._take_anchors(history.latest_kw) - base_kw) / scale_kw,
            "day_type_change": self._take_anchors(history.other_day_type_offset) * day_type_changes,
            "scaled_base_shape": self._base_shape * self._take_anchors(history.base_shape_slope),
            "similar_base_detail": similarity["base"] * (base_kw - profiles_kw["smoothed"]) / scale_kw,
            "similar_anchor_base_shape": similarity["base"] * anchor_base_shape_kw / scale_kw,
            "similar_base_shape": similarity["base"] * self._base_shape,
        }

    def _average_residual_kw(self, centers: Ints, radius_hours: float) -> Floats:
        """Average the residual within `radius_hours` of the indices `centers`, up to the anchor."""
        radius_steps = self._history.grid.count_steps(radius_hours)
        first, last = np.maximum(centers - radius_steps - 1, 0), np.minimum(centers + radius_steps, self._anchors)
        return self._history.average_residual_kw(first, last)

    def _compute_profile_std(self) -> Floats:
        return np.abs(self._profiles_kw["std"]) / self.scale_kw

    def compute_spreads(self) -> Floats:
        """Return `SPREAD_NAMES` as [spread, site, lead, anchor]."""
        spreads = {
            "profile_std": self._compute_profile_std(),
            "half_amplitude": self._amplitude / 2,
            **self._history.noise.take(self._anchor_columns),
            "pv_base": self.base_kw / self.scale_kw * self._history.is_pv,
        }
        return self._stack_features(SPREAD_NAMES, spreads)

    def compute_context(self) -> Floats:
        """Return `TARGET_CONTEXT_NAMES` as [feature, site, lead, anchor]."""
        history, grid, leads, targets = self._history, self._history.grid, self._leads, self._targets
        lead_hours = np.minimum(leads * (grid.step_s / 3600), _MAX_CONTEXT_LEAD_HOURS).astype(np.float32)
        time_of_day_rad = grid.slot[targets].astype(np.float32) * np.float32(2 * np.pi / grid.steps_per_day)
        dates, source_dates = grid.date_index[targets], self._source_cells // grid.steps_per_day
        context = {
            "log_lead": np.log(lead_hours) / 1.5 - 0.7,
            "inverse_lead": np.float32(2) / np.minimum(leads, _MAX_CONTEXT_LEAD_HOURS * grid.count_steps(1)),
            "lead_decay": np.exp(-lead_hours / 3),
            "lead_daily_cos": np.cos(lead_hours * np.float32(np.pi / 12)),
            "time_of_day_sin": np.sin(time_of_day_rad),
            "time_of_day_cos": np.cos(time_of_day_rad),
            "half_day_sin": np.sin(2 * time_of_day_rad),
            "half_day_cos": np.cos(2 * time_of_day_rad),
            "is_rest_day": grid.is_rest_day[dates],
            "is_holiday": grid.is_holiday[dates],
            "is_bridge_day": grid.is_bridge_day[dates],
            "day_type_differs": grid.is_rest_day[dates] != grid.is_rest_day[source_dates],
            # These names refer to a weekend of Saturday and Sunday. The values follow the site's own weekend.
            "is_monday": grid.is_after_weekend[dates],
            "is_friday": grid.is_before_weekend[dates],
            "is_sunday": grid.is_last_weekend_day[dates],
            "clear_sky": self._clear_sky_kwm2 * 2,
            "daylight": compute_daylight(take_steps(history.clear_sky.horizontal_kwm2, targets)),
            "log_profile_std": np.log(self._compute_profile_std() + 0.05) + 0.5,
            "log_amplitude": np.log(np.abs(self._amplitude) + 0.1) - 0.5,
        }
        return self._stack_features(TARGET_CONTEXT_NAMES, context | self._weather_context)
