"""Construction of member requests, and selection of the past origins on which members are weighted."""

import zlib
from collections.abc import Mapping

import numpy as np

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.local_time import DAY_S, to_local_time_s
from commonwatt.core.series import ForecastWeather, SiteSeries
from commonwatt.members import MemberRequest

_PV_ORIGIN_HOURS = range(7, 16)
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def select_sample_origins(series: SiteSeries, utc_days: Ints) -> Ints:
    """Return one origin on each of `utc_days`, which count from 1970. A PV site's origins are in daylight.

    The time of day is a low-discrepancy sequence, so that any run of days covers the day evenly.
    """
    steps_per_day = DAY_S // series.step_s
    phase = zlib.crc32(series.info.name.encode()) / 2**32
    origins = np.empty(len(utc_days), np.int64)
    for row, day in enumerate(utc_days.tolist()):
        candidates = -((series.start_s - day * DAY_S) // series.step_s) + np.arange(steps_per_day)
        if series.info.kind == "pv":
            hours = to_local_time_s(series.get_times_s(candidates), series.info.timezone) % DAY_S // 3600
            is_daylight = np.isin(hours, _PV_ORIGIN_HOURS)
            candidates = candidates[is_daylight] if is_daylight.any() else candidates
        origins[row] = candidates[int((day * _GOLDEN_RATIO + phase) % 1 * len(candidates))]
    return origins


def build_request(
    series: SiteSeries,
    signals: Mapping[str, Floats],
    anchor: int,
    issue_index: int,
    step_count: int,
    history_steps: int,
) -> MemberRequest:
    """Copy what was available at `issue_index`, when the latest reading was at `anchor`.

    `signals` are on the grid of `series`, and may be longer than it.
    """
    start = max(anchor + 1 - history_steps, 0)
    start += int(np.isfinite(series.power_kw[start : anchor + 1]).argmax())
    indices = np.arange(start, anchor + 1 + step_count)
    origin_s = series.get_times_s(np.array(issue_index))

    def copy_before(values: Floats, end_index: int) -> Floats:
        available = values[start:end_index][: len(indices)]
        return np.pad(available.astype(np.float32), (0, len(indices) - len(available)), constant_values=np.nan)

    def copy_available(columns: Mapping[str, ForecastWeather]) -> dict[str, Floats]:
        return {name: column.get_latest_available(indices, origin_s) for name, column in columns.items()}

    return MemberRequest(
        site=series.info,
        origin_s=int(origin_s),
        step_s=series.step_s,
        step_count=step_count,
        times_s=series.get_times_s(indices),
        history_kw=series.power_kw[start : anchor + 1].copy(),
        weather={name: copy_before(values, anchor + 1) for name, values in series.weather.items()},
        weather_forecast=copy_available(series.forecast_weather),
        future_covariates=copy_available({name: item for name, item in series.covariates.items() if item.is_future}),
        past_covariates=copy_available({name: item for name, item in series.covariates.items() if not item.is_future}),
        neighbor_signals={kind: copy_before(values, issue_index) for kind, values in signals.items()},
    )
