"""Weather features, mostly anomalies from the long-term profile. A variable that a site lacks contributes zeros."""

import numpy as np

from commonwatt.core.array_operations import replace_nan_with_zero, take_steps
from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.series import WEATHER_VARIABLES
from commonwatt.features import profiles
from commonwatt.features.gridded_sites import GriddedSites
from commonwatt.features.rolling import RollingStatistics
from commonwatt.features.table import FeatureTable
from commonwatt.model.references.feature_names import WEATHER_REFERENCE_NAMES

_SCALE_BY_VARIABLE = {"temperature_c": 4.0, "humidity_pct": 25.0, "wind_speed_ms": 4.0}
"""Irradiance is instead divided by its clear-sky value, which gives the clear-sky index."""
_CONTEXT_NAMES = ("forecast_clear_sky_index", "has_ghi_forecast", "forecast_ghi_anomaly", "forecast_humidity")
_ZERO = np.zeros((), np.float32)
_CORRELATION_NAMES = ("ghi_correlation", "earlier_ghi_correlation", "later_ghi_correlation")
_CLEAR_SKY_OFFSET_WM2 = 60.0
_UNLOCATED_GHI_SCALE_WM2 = 600.0


class _ZeroStatistics(RollingStatistics):
    """The statistics of a site without weather, whose values are all zero or missing. They need no recorded state."""

    def __init__(self, steps: slice) -> None:
        self.steps = steps

    def compute_mean(self, values: Floats, window_steps: int, default: float | Floats = 0.0) -> Floats:
        return np.full_like(values, default)

    def compute_slope(self, values: Floats, regressor: Floats, window_steps: int, penalty: float | Floats) -> Floats:
        return np.zeros_like(values)


class WeatherFeatures:
    """Arrays are [site, step] over the grid indices `rolling.steps`, unless stated otherwise."""

    def __init__(self, sites: GriddedSites, rolling: RollingStatistics) -> None:
        self._has_weather = bool(sites.weather or sites.forecast_names)
        rolling = rolling if self._has_weather else _ZeroStatistics(rolling.steps)
        self._sites, self._rolling, self._forecasts = sites, rolling, sites.forecast_names
        self._grid, grid, steps = sites.grid, sites.grid, rolling.steps
        # This covers the grid.
        self._clear_sky_kwm2 = sites.clear_sky.plane_kwm2 if sites.has_location else np.ones_like(sites.filled_kw)
        sky_kwm2, indices = self._clear_sky_kwm2[:, steps], np.arange(grid.length)
        self._zeros = zeros = np.zeros_like(sky_kwm2)
        previous_day_cells = np.maximum(grid.cell[steps] - grid.steps_per_day, 0)

        def compute_profile_and_anomaly(values: Floats) -> tuple[Floats, Floats]:
            profile = profiles.compute_long_term_profile(grid, values, steps)
            return profile, values[:, steps] - take_steps(profile, previous_day_cells)

        measured, anomalies = (dict.fromkeys(WEATHER_VARIABLES, zeros + np.nan) for _ in range(2))
        for name, values in sites.weather.items():
            values = values / self._get_scale(name, indices)
            measured[name], anomalies[name] = values[:, steps], compute_profile_and_anomaly(values)[1]
        forecast, forecast_anomalies = {}, dict.fromkeys(WEATHER_VARIABLES, zeros)
        self._forecast_profiles: dict[str, Floats] = {}
        """Indexed by cell."""
        for name in self._forecasts:
            values = self._get_scaled_forecast(name, indices, grid.time_s + grid.step_s)
            forecast[name] = values[:, steps]
            self._forecast_profiles[name], forecast_anomalies[name] = compute_profile_and_anomaly(values)
        self._thermal_references = self._build_thermal_references(anomalies, forecast_anomalies["temperature_c"])
        self._ghi_references = self._build_ghi_references(anomalies["ghi_wm2"], forecast_anomalies["ghi_wm2"])
        self._irradiance_kwm2 = measured["ghi_wm2"] * sky_kwm2
        self._irradiance_anomaly_kwm2 = replace_nan_with_zero(anomalies["ghi_wm2"] * sky_kwm2)
        self._is_pv_with_ghi = sites.is_pv and "ghi_wm2" in sites.weather

        channels = {
            "clear_sky_index": 2 * measured["ghi_wm2"],
            "forecast_clear_sky_index": 2 * forecast.get("ghi_wm2", zeros),
            "temperature_anomaly": anomalies["temperature_c"],
            "ghi_anomaly": 4 * anomalies["ghi_wm2"],
            "humidity_anomaly": anomalies["humidity_pct"],
            "wind_anomaly": anomalies["wind_speed_ms"],
        }
        self.sequence_channels = {name: replace_nan_with_zero(values) for name, values in channels.items()}

        temperature = rolling.compute_mean(measured["temperature_c"], grid.steps_per_day, np.nan)
        if "temperature_c" in forecast:
            forecast_temperature = rolling.compute_mean(forecast["temperature_c"], grid.steps_per_day, np.nan)
            temperature = np.where(np.isnan(temperature), forecast_temperature, temperature)
        self.state_features = {
            "temperature_24h": replace_nan_with_zero(temperature / 2 - 1.75),
            "has_temperature": ~np.isnan(temperature),
            "has_measured_ghi": ~np.isnan(measured["ghi_wm2"]),
        }

    def _build_thermal_references(self, anomalies: dict[str, Floats], forecast_anomaly: Floats) -> FeatureTable:
        rolling, steps_per_day, count_steps = self._rolling, self._grid.steps_per_day, self._grid.count_steps
        anomaly = anomalies["temperature_c"]
        detrended = replace_nan_with_zero(anomaly) - rolling.compute_mean(anomaly, count_steps(4))
        daily_change = anomaly - rolling.shift_values(anomaly, steps_per_day)
        return FeatureTable(
            {
                "temperature_anomaly_2h": rolling.compute_mean(anomaly, count_steps(2)),
                "temperature_anomaly_24h": rolling.compute_mean(anomaly, steps_per_day),
                "forecast_temperature_anomaly_6h": rolling.compute_mean(forecast_anomaly, count_steps(6)),
                "temperature_anomaly_detrended": 2 * detrended * ~np.isnan(anomaly),
                "wind_anomaly_2h": rolling.compute_mean(anomalies["wind_speed_ms"], count_steps(2)),
                "temperature_anomaly_daily_change": rolling.compute_mean(daily_change, count_steps(2)),
            }
        )

    def _build_ghi_references(self, anomaly: Floats, forecast_anomaly: Floats) -> FeatureTable:
        rolling, sky_kwm2 = self._rolling, self._clear_sky_kwm2[:, self._rolling.steps]

        def average_by_clear_sky(values: Floats, window_steps: int) -> Floats:
            return rolling.compute_slope(values * sky_kwm2, sky_kwm2, window_steps, 0.002)

        latest_anomaly = average_by_clear_sky(anomaly, 1)
        return FeatureTable(
            {
                "ghi_anomaly_1_step": latest_anomaly,
                "forecast_ghi_anomaly_1h": average_by_clear_sky(forecast_anomaly, self._grid.count_steps(1)),
                "ghi_anomaly_change": rolling.compute_difference(latest_anomaly),
                "ghi_anomaly_24h": average_by_clear_sky(anomaly, self._grid.steps_per_day),
                "forecast_ghi_anomaly_24h": average_by_clear_sky(forecast_anomaly, self._grid.steps_per_day),
            }
        )

    def compute_yield_anomalies(self, power_kw: Floats, is_daylight: Bools) -> dict[str, Floats]:
        """Compare a PV site's recent power per measured irradiance with its long-term value.

        The result is negative under snow or a fault, but not under cloud.
        """
        mask, count_steps = is_daylight & ~np.isnan(self._irradiance_kwm2), self._grid.count_steps

        def compute_yield(hours: int) -> Floats:
            if not self._is_pv_with_ghi:
                return self._zeros
            return self._rolling.compute_masked_slope(
                mask, power_kw, self._irradiance_kwm2, count_steps(hours), penalty=1e-4, hold_steps=count_steps(72)
            )

        long_term_yield = compute_yield(200)
        return {
            f"yield_anomaly_{hours}h": 3 * (compute_yield(hours) - long_term_yield) / (np.abs(long_term_yield) + 1e-6)
            for hours in (2, 8)
        }

    def compute_irradiance_correlations(self, residual: Floats) -> dict[str, Floats]:
        """Correlate changes of a PV `residual` with those of measured irradiance at the same, previous and next step.

        An on-site sensor correlates at the same step. Satellite data correlates less, and may be shifted in time.
        """
        if not self._is_pv_with_ghi:
            return dict.fromkeys(_CORRELATION_NAMES, self._zeros)
        rolling = self._rolling
        power_change, irradiance_change = map(rolling.compute_difference, (residual, self._irradiance_anomaly_kwm2))
        pairs = (
            (power_change, irradiance_change),
            (power_change, rolling.shift_values(irradiance_change, 1)),
            (rolling.shift_values(power_change, 1), irradiance_change),
        )
        window_steps = 28 * self._grid.steps_per_day
        return {
            name: 3 * rolling.compute_correlation(*pair, window_steps)
            for name, pair in zip(_CORRELATION_NAMES, pairs, strict=True)
        }

    def compute_references(
        self, anchors: Ints, targets: Ints, source_cells: Ints, origin_s: Ints, pv_amplitude: Floats | None
    ) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Return the weather references and context features as [site, lead, anchor].

        Only forecasts available at `origin_s` are used. `source_cells` are the cells whose profiles apply.
        """
        if not self._has_weather:
            return dict.fromkeys(WEATHER_REFERENCE_NAMES, _ZERO), dict.fromkeys(_CONTEXT_NAMES, _ZERO)
        grid, zeros = self._grid, np.zeros((len(self._zeros), *targets.shape), np.float32)
        anchor_columns = anchors - self._rolling.steps.start
        ghi_gain = 2 * (take_steps(self._clear_sky_kwm2, targets) * 2 if pv_amplitude is None else pv_amplitude / 2)
        thermal_gain = np.float32(1) if pv_amplitude is None else pv_amplitude / 4

        def get_forecast(name: str) -> Floats:
            return self._get_scaled_forecast(name, targets, origin_s) if name in self._forecasts else zeros + np.nan

        def compute_anomaly(name: str, offset_hours: float = 0) -> Floats:
            if name not in self._forecasts:
                return zeros
            shift = round(offset_hours * 3600 / grid.step_s)
            cells = np.minimum(source_cells + shift, len(grid.index_by_cell) - 1)
            cells -= grid.steps_per_day * (grid.index_by_cell[cells.clip(0)] > anchors)
            forecast = self._get_scaled_forecast(name, targets + shift, origin_s)
            return replace_nan_with_zero(forecast - take_steps(self._forecast_profiles[name], cells.clip(0)))

        ghi_by_hours = {hours: compute_anomaly("ghi_wm2", hours) for hours in (-6, -3, -1, 0, 1, 3, 6)}
        daylight_mean = self._average_over_daylight(ghi_by_hours, targets) if "ghi_wm2" in self._forecasts else zeros
        references = {
            **{name: values * thermal_gain for name, values in self._thermal_references.take(anchor_columns).items()},
            **{name: values * ghi_gain for name, values in self._ghi_references.take(anchor_columns).items()},
            "target_temperature_anomaly": compute_anomaly("temperature_c") * thermal_gain,
            "target_temperature_anomaly_lag_5h": compute_anomaly("temperature_c", -5) * thermal_gain,
            "target_wind_anomaly": compute_anomaly("wind_speed_ms") * thermal_gain,
            "target_ghi_anomaly": ghi_by_hours[0] * ghi_gain,
            "target_ghi_anomaly_around_1h": (ghi_by_hours[-1] + ghi_by_hours[1]) / 2 * ghi_gain,
            "target_ghi_anomaly_around_3h": (ghi_by_hours[-3] + ghi_by_hours[3]) / 2 * ghi_gain,
            "target_humidity_anomaly": compute_anomaly("humidity_pct") * ghi_gain / 4,
            "target_ghi_anomaly_daylight_mean": daylight_mean * ghi_gain,
            "target_ghi_anomaly_trend": (ghi_by_hours[3] - ghi_by_hours[-3]) / 2 * ghi_gain,
            "target_humidity_anomaly_lag_9h": compute_anomaly("humidity_pct", -9) * ghi_gain / 4,
        }
        clear_sky_index = get_forecast("ghi_wm2")
        context = {
            "forecast_clear_sky_index": replace_nan_with_zero(clear_sky_index * 2 - 1),
            "has_ghi_forecast": ~np.isnan(clear_sky_index),
            "forecast_ghi_anomaly": ghi_by_hours[0] * 3,
            "forecast_humidity": replace_nan_with_zero(get_forecast("humidity_pct") - 2),
        }
        return references, context

    def _get_scale(self, name: str, indices: Ints) -> float | Floats:
        if name in _SCALE_BY_VARIABLE or not self._sites.has_location:
            return _SCALE_BY_VARIABLE.get(name, _UNLOCATED_GHI_SCALE_WM2)
        return take_steps(self._sites.clear_sky.horizontal_kwm2, indices) * 1000 + _CLEAR_SKY_OFFSET_WM2

    def _get_scaled_forecast(self, name: str, indices: Ints, available_at_s: Ints) -> Floats:
        indices = indices.clip(0, self._grid.length - 1)
        return self._sites.get_weather_forecast(name, indices, available_at_s) / self._get_scale(name, indices)

    def _average_over_daylight(self, values_by_hours: dict[int, Floats], targets: Ints) -> Floats:
        """Average values at offsets in hours from `targets`, weighted by clear-sky irradiance.

        Larger offsets are sampled more sparsely, so they get more weight.
        """
        weights = [
            np.take(self._clear_sky_kwm2, targets + round(hours * 3600 / self._grid.step_s), axis=-1, mode="clip")
            * (1 + abs(hours)) ** 0.5
            for hours in values_by_hours
        ]
        return np.multiply(weights, list(values_by_hours.values())).sum(0) / (np.sum(weights, 0) + 0.05)
