"""The entry point `LiveForecaster`, for a program that forecasts again after each delivery of readings."""

from typing import Any

import polars as pl

from commonwatt.errors import SettingsError
from commonwatt.forecasting.api import compute_forecast
from commonwatt.forecasting.fleet_memo import FleetMemo
from commonwatt.forecasting.loading import create_site_builder, resolve_input_settings
from commonwatt.readings import Sources
from commonwatt.readings.history import ReadingsHistory
from commonwatt.readings.site_builder import SiteBuilder
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.settings.forecast import ForecastSettings
from commonwatt.settings.inputs import InputSettings
from commonwatt.training.run import RunLike, load_run


class LiveForecaster:
    """Keeps `run` and `readings` in memory. `inputs` override the input settings stored in `run`. Not thread-safe."""

    def __init__(self, run: RunLike, readings: Sources = (), **inputs: Any) -> None:
        self._run, self._inputs, self._history = load_run(run), inputs, ReadingsHistory()
        self._builder, self._memo = self._create_builder(inputs), FleetMemo()
        self._history.add_delivery(readings, self._builder)

    def update(self, readings: Sources = (), **inputs: Any) -> None:
        """Add `readings`, whose values replace earlier ones at the same times. An error changes nothing.

        `inputs`, such as a newer `weather`, replace those given before, and all input files are then read again.
        """
        builder = self._create_builder(self._inputs | inputs) if inputs else self._builder
        is_empty_frame = getattr(readings, "shape", (1,))[0] == 0
        self._history.add_delivery(() if is_empty_frame else readings, builder)
        self._inputs, self._builder = self._inputs | inputs, builder

    def forecast(self, **options: Any) -> pl.DataFrame:
        """Return `commonwatt.forecast` with these `options`, from all readings so far."""
        if names := sorted(options.keys() & InputSettings.model_fields.keys()):
            raise SettingsError(f"{names[0]} is an input setting; pass it to LiveForecaster or to its update.")
        settings = ForecastSettings.from_values(**ForecastSettings.pop_fields(options))
        exchange_settings = ExchangeSettings.from_values(**ExchangeSettings.pop_fields(options))
        return compute_forecast(self._run, self._history.series, settings, exchange_settings, options, self._memo)

    def _create_builder(self, inputs: dict[str, Any]) -> SiteBuilder:
        return create_site_builder(self._run, resolve_input_settings(self._run, **inputs))
