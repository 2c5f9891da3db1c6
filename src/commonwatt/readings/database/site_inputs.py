"""Conversion of stored streams to raw channels. The service and the commands share it, so their results are equal."""

from collections.abc import Iterator

import numpy as np

from commonwatt.core.local_time import DAY_S
from commonwatt.readings.database.store import SITE_INTERVAL_SPAN, ReadingsStore, StreamKey, StreamRecords
from commonwatt.readings.database.timestamp_outliers import find_history_bounds_s
from commonwatt.readings.raw_channels import CovariateChannel, RawChannel, SiteInput, WeatherChannel

FUTURE_COVARIATE_PREFIX, PAST_COVARIATE_PREFIX = "future:", "past:"
"""The variable of a covariate's stream is its name after one of these."""
_SOURCE_NAME = "the service's database"
_FALLBACK_STEP_S = 900
_MIN_READINGS_TO_INFER_STEP = 24
"""With fewer readings the step is ambiguous, so the trained step is used if the timestamps are aligned to it."""


def read_stored_site(store: ReadingsStore, site_name: str, trained_step_s: int | None) -> SiteInput:
    """Return the site's raw channels. `trained_step_s` is None if neither a run nor the database knows the site."""
    site_input, grid_step_s = SiteInput(site_name), trained_step_s or _FALLBACK_STEP_S
    for stream, records in _drop_misdated_records(store.read(site_name), grid_step_s).items():
        if stream.variable == "power_kw":
            site_input.channels.append(build_power_channel(stream, records, trained_step_s))
        elif stream.variable.startswith((FUTURE_COVARIATE_PREFIX, PAST_COVARIATE_PREFIX)):
            site_input.covariates.append(_build_covariate_channel(stream, records, grid_step_s))
        else:
            site_input.weather += _iter_weather_channels(stream, records)
    if site_input.weather and not site_input.channels:  # Without readings, the time grid starts with the weather.
        first_weather_s = min(int(channel.start_s[0]) for channel in site_input.weather)
        grid_start_s = first_weather_s // grid_step_s * grid_step_s
        site_input.channels.append(
            RawChannel(_SOURCE_NAME, np.array([grid_start_s]), np.array([np.nan]), "kW", step_s=grid_step_s)
        )
    return site_input


def _drop_misdated_records(streams: StreamRecords, step_s: int) -> StreamRecords:
    """Drop outliers from the streams that define the time grid: the power, or without any, the weather."""
    grid_streams = {stream: records for stream, records in streams.items() if stream.variable == "power_kw"} or streams
    if not grid_streams:
        return streams
    timestamps_s = np.concatenate([records["start_s"] for records in grid_streams.values()])
    timestamps_s.sort(kind="stable")  # This merges the sorted runs, in a fraction of the time of `np.unique`.
    timestamps_s = timestamps_s[np.append(True, timestamps_s[1:] != timestamps_s[:-1])]
    first_s, last_s = find_history_bounds_s(timestamps_s, step_s)
    if (first_s, last_s) == (timestamps_s[0], timestamps_s[-1]):
        return streams
    trimmed_streams = {
        stream: records[(records["start_s"] >= first_s) & (records["start_s"] <= last_s)]
        for stream, records in grid_streams.items()
    }
    return {stream: records for stream, records in {**streams, **trimmed_streams}.items() if len(records)}


def build_power_channel(stream: StreamKey, records: np.ndarray, trained_step_s: int | None) -> RawChannel:
    start_s, power_kw = records["start_s"].copy(), records["value"].copy()
    is_ambiguous = len(start_s) < _MIN_READINGS_TO_INFER_STEP
    is_aligned = is_ambiguous and trained_step_s and not (np.diff(start_s) % trained_step_s).any()
    step_s = trained_step_s if is_aligned else None
    return RawChannel(_SOURCE_NAME, start_s, power_kw, "kW", step_s=step_s, meter=stream.meter or None)


def _build_covariate_channel(stream: StreamKey, records: np.ndarray, step_s: int) -> CovariateChannel:
    """A posted value lasts for the median spacing of its stream if that is a day or less, and else for `step_s`."""
    spacings_s = np.diff(np.unique(records["start_s"]))
    span_s = int(np.median(spacings_s)) if len(spacings_s) else step_s
    return CovariateChannel(
        name=stream.variable.partition(":")[2],
        is_future=stream.variable.startswith(FUTURE_COVARIATE_PREFIX),
        times_s=records["start_s"],
        values=records["value"],
        available_s=records["available_s"],
        span_s=span_s if span_s <= DAY_S else step_s,
    )


def _iter_weather_channels(stream: StreamKey, records: np.ndarray) -> Iterator[WeatherChannel]:
    """Yield a channel of the `records` that have an issue time, then one of those that have none."""
    variable = stream.variable.removeprefix("forecast_")
    is_forecast = variable != stream.variable
    span_s = None if stream.span_s == SITE_INTERVAL_SPAN else stream.span_s
    for has_issue_time in (True, False):
        subset = records[(records["available_s"] > 0) == has_issue_time]
        if len(subset):
            available_s = subset["available_s"] if has_issue_time else None
            yield WeatherChannel(variable, subset["start_s"], span_s, subset["value"], is_forecast, available_s)
