"""Forecasts for consecutive intervals, and their plots with the readings, for sites and groups."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S, to_local_time_s
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.exceedance import ExceedanceForecast, predict_with_exceedances
from commonwatt.forecasting.groups import AnyForecaster, GroupForecaster
from commonwatt.forecasting.lookback import take_or_nan
from commonwatt.forecasting.origins import find_first_backtest_origin
from commonwatt.forecasting.site_forecaster import DEFAULT_QUANTILE_LEVELS
from commonwatt.reporting.limit_risks import LimitRisk, assess_limit, make_limit_lines
from commonwatt.reporting.page import (
    Plot,
    make_forecast_traces,
    make_line_trace,
    to_local_datetimes,
)
from commonwatt.reporting.page.plots import BLACK, ZOOM_CAPTION, PlotTrace
from commonwatt.settings.base import format_duration

_MAX_GROUP_TEST_DAYS = 60
_PLOTTED_DAYS = 7


@dataclass(frozen=True)
class ForecastSegment:
    """Forecasts for consecutive intervals."""

    forecaster: AnyForecaster
    indices: Ints
    """The intervals' indices in `forecaster.series`, shape [interval]."""
    values_kw: Floats
    """Shape [interval, (mean, q10, q50, q90)]."""

    @property
    def mean_kw(self) -> Floats:
        return self.values_kw[:, 0]

    @property
    def q10_kw(self) -> Floats:
        return self.values_kw[:, 1]

    @property
    def q90_kw(self) -> Floats:
        return self.values_kw[:, 3]

    @property
    def local_times(self) -> np.ndarray:
        return _get_local_times(self.forecaster.series, self.indices)

    @property
    def actual_kw(self) -> Floats:
        return _get_actual_kw(self.forecaster, self.indices)

    def slice_last_days(self, day_count: int) -> "ForecastSegment":
        step_count = day_count * DAY_S // self.forecaster.series.step_s
        return ForecastSegment(self.forecaster, self.indices[-step_count:], self.values_kw[-step_count:])

    def build_traces(self, history_steps: int = 0) -> list[PlotTrace]:
        """Return traces of the forecast, the limits, and the readings from `history_steps` before the segment on."""
        series = self.forecaster.series
        indices = np.arange(self.indices[0] - history_steps, self.indices[-1] + 1)
        local_times = _get_local_times(series, indices)
        return [
            *make_forecast_traces(self.local_times, self.mean_kw, self.q10_kw, self.q90_kw),
            make_line_trace("Actual", local_times, _get_actual_kw(self.forecaster, indices), BLACK),
            *make_limit_lines(series.info, local_times),
        ]


@dataclass(frozen=True)
class LatestForecast:
    """A site's or group's forecast from its default origin."""

    segment: ForecastSegment
    exceedances: list[ExceedanceForecast]

    @property
    def series(self) -> SiteSeries:
        return self.segment.forecaster.series

    @property
    def origin_s(self) -> int:
        return int(self.series.get_times_s(self.segment.indices[:1])[0])

    def assess_limits(self, now_s: int) -> list[LimitRisk]:
        """Return the risk of each limit in the intervals that have not ended by `now_s`."""
        return [
            assess_limit(
                self.series.info,
                exceedance.limit,
                self.series.get_times_s(self.segment.indices),
                self.segment.values_kw[:, [0, 1, 3]],
                exceedance.interval_probability[0],
                float(exceedance.horizon_probability[0]),
                (now_s - self.origin_s) // self.series.step_s,
            )
            for exceedance in self.exceedances
        ]


def compute_latest_forecast(
    forecaster: AnyForecaster, origins: Ints, latency_steps: int | None
) -> LatestForecast | None:
    """Return the forecast from the single origin in `origins`, or None if there are no usable readings."""
    if not forecaster.series.end_index or not forecaster.can_forecast(origins, latency_steps)[0]:
        return None
    values_kw, exceedances = predict_with_exceedances(forecaster, origins, latency_steps, DEFAULT_QUANTILE_LEVELS)
    segment = ForecastSegment(forecaster, origins[0] + np.arange(forecaster.horizon), values_kw[0])
    return LatestForecast(segment, exceedances)


def find_first_group_origin(forecaster: AnyForecaster) -> int:
    """Return the start of a group's backtest."""
    max_steps = _MAX_GROUP_TEST_DAYS * DAY_S // forecaster.series.step_s
    return max(find_first_backtest_origin(forecaster), forecaster.series.end_index - max_steps)


def select_segment_origins(forecaster: AnyForecaster, first_origin: int) -> Ints:
    """Return origins one horizon apart, or one day if that is shorter, which are aligned to local midnight."""
    series, stride = forecaster.series, _count_stride_steps(forecaster)
    first_local_time_s = to_local_time_s(series.get_times_s(np.array([first_origin])), series.info.timezone)[0]
    steps_since_midnight = first_local_time_s % DAY_S // series.step_s
    return np.arange(first_origin + -steps_since_midnight % stride, series.end_index, stride)


def _count_stride_steps(forecaster: AnyForecaster) -> int:
    return min(forecaster.horizon, DAY_S // forecaster.series.step_s)


def backtest_segment(forecaster: AnyForecaster, first_origin: int, latency_steps: int | None) -> ForecastSegment | None:
    """Concatenate forecasts from `first_origin` to the end of the readings. Return None if none can be made."""
    series, stride = forecaster.series, _count_stride_steps(forecaster)
    origins = select_segment_origins(forecaster, first_origin)
    can_forecast = forecaster.can_forecast(origins, latency_steps)
    if not can_forecast.any():
        return None
    values_kw = np.full((len(origins), stride, 4), np.nan, np.float32)  # [origin, lead, (mean, q10, q50, q90)]
    values_kw[can_forecast] = forecaster.predict(origins[can_forecast], latency_steps)[:, :stride]
    indices = np.arange(origins[0], series.end_index)
    return ForecastSegment(forecaster, indices, values_kw.reshape(-1, 4)[: len(indices)])


def plot_next_forecast(segment: ForecastSegment, title: str = "Next forecast") -> Plot:
    """Plot `segment` after two horizons of readings, or 12 hours if that is longer."""
    series = segment.forecaster.series
    history_steps = min(max(2 * len(segment.indices), 12 * 3600 // series.step_s), series.raw_end_index)
    history_steps += max(int(segment.indices[0]) - series.raw_end_index, series.info.latency_s // series.step_s)
    caption = f"From {format_local_time(series, segment.indices[0])}, {series.info.timezone} time."
    return Plot(title, segment.build_traces(history_steps), "", "kW", caption, wide=True)


def plot_forecasts_and_actuals(segment: ForecastSegment, title: str = "Past forecasts against the readings") -> Plot:
    """Plot the last `_PLOTTED_DAYS` of a `segment` from `backtest_segment`."""
    stride = format_stride(segment.forecaster)
    caption = f"A new forecast every {stride}, made from what was known then. {ZOOM_CAPTION}"
    return Plot(title, segment.slice_last_days(_PLOTTED_DAYS).build_traces(), "", "kW", caption, wide=True)


def format_stride(forecaster: AnyForecaster) -> str:
    """Return the time between the origins of `backtest_segment`."""
    return format_duration(timedelta(seconds=_count_stride_steps(forecaster) * forecaster.series.step_s))


def format_local_time(series: SiteSeries, index: int, time_format: str = "%Y-%m-%d %H:%M") -> str:
    return _get_local_times(series, np.array([index]))[0].item().strftime(time_format)


def _get_local_times(series: SiteSeries, indices: Ints) -> np.ndarray:
    return to_local_datetimes(series.get_times_s(indices), series.info.timezone)


def _get_actual_kw(forecaster: AnyForecaster, indices: Ints) -> Floats:
    power_kw = forecaster.complete_kw if isinstance(forecaster, GroupForecaster) else forecaster.series.power_kw
    return take_or_nan(power_kw, indices)
