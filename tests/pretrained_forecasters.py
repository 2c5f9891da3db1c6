"""Forecasters with the pretrained weights, for hourly readings that go through cleaning."""

from dataclasses import replace

import numpy as np
from factories import FEEDER_INFO, START_S, generate_feeder_kw, generate_rooftop_kw

from commonwatt.forecasting import build_forecast_table
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.model.registry import initialize_weights
from commonwatt.readings.cleaning.pipeline import clean_readings
from commonwatt.settings import TrainingSettings
from commonwatt.settings.forecast import ForecastSettings
from commonwatt.site.site_model import SiteModel
from commonwatt.site.training_statistics import compute_training_statistics

SETTINGS = TrainingSettings.from_values(horizon="24h")
MEMBERS = {"shared": initialize_weights(SETTINGS)}
DAY_COUNT = 23  # Saturday to Sunday.
FEEDER_KW = generate_feeder_kw(DAY_COUNT)
ROOFTOP_KW = generate_rooftop_kw(DAY_COUNT)


def make_clean_series(power_kw, info=FEEDER_INFO, **fields):
    power_kw = np.asarray(power_kw, np.float32)
    return replace(
        clean_readings(info, START_S, 3600, power_kw[None], np.zeros(len(power_kw), np.uint8), None), **fields
    )


def make_forecaster(power_kw, trained_kw=FEEDER_KW, info=FEEDER_INFO, model_fields=(), **series_fields):
    statistics = compute_training_statistics(make_clean_series(trained_kw, info))
    model = SiteModel(info, 3600, START_S, MEMBERS, trained_from_s=START_S, statistics=statistics)
    series = make_clean_series(power_kw, info, **series_fields)
    return SiteForecaster(replace(model, **dict(model_fields)), series, SETTINGS)


def forecast_table(*arguments, **fields):
    return build_forecast_table([make_forecaster(*arguments, **fields)], ForecastSettings.from_values(), True)
