"""What a run records about a site's training data, so that later deliveries can be validated against it."""

from dataclasses import dataclass

import numpy as np

from commonwatt.core.series import SiteSeries


@dataclass(frozen=True)
class TrainingStatistics:
    peak_kw: float
    """The 99th percentile of the readings' magnitudes; 0 if there are none."""
    forecast_weather_names: tuple[str, ...]
    """The weather variables that had a forecast for most readings."""
    covariate_names: tuple[str, ...] = ()


def compute_training_statistics(series: SiteSeries) -> TrainingStatistics:
    has_reading = ~np.isnan(series.power_kw)
    if not has_reading.any():
        return TrainingStatistics(0.0, ())
    forecast_weather_names = tuple(
        name
        for name, forecast in sorted(series.forecast_weather.items())
        if np.isfinite(forecast.values[:, has_reading]).any(0).mean() > 0.5
    )
    peak_kw = float(np.quantile(np.abs(series.power_kw[has_reading]), 0.99))
    return TrainingStatistics(peak_kw, forecast_weather_names, tuple(sorted(series.covariates)))
