"""Cleans resampled readings into a `SiteSeries`, and derives the series of a meter subset or of an earlier time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.core.copying import replace_fields
from commonwatt.core.local_time import DAY_S
from commonwatt.core.series import Fault, ForecastWeather, Meters, SiteInfo, SiteSeries
from commonwatt.errors import ReadingsError
from commonwatt.readings.cleaning.fault_detection import FAULT_LOOKBACK_DAYS, detect_faults, is_ordinary_load
from commonwatt.readings.cleaning.imputation import estimate_missing_values, fill_gaps

_MAX_IMPUTED_FRACTION = 0.5
"""An interval is masked if a larger fraction of the site's total is imputed."""
_MAX_IMPUTED_TARGET_FRACTION = 0.2
"""An interval is not a training target if a larger fraction of the site's total is imputed."""
_MAX_METER_IMPUTATION_S = FAULT_LOOKBACK_DAYS * DAY_S


def clean_readings(
    info: SiteInfo,
    start_s: int,
    step_s: int,
    meters_kw: Floats,
    faults: Ints,
    in_event: Bools | None,
    meters: Meters | None = None,
) -> SiteSeries:
    """Sum `meters_kw` [meter, interval] over meters, mask faults and fill gaps.

    `faults` [interval] holds the codes of the intervals that are already masked. Intervals marked by `in_event` remain
    inputs but are not training targets. `meters` describes the rows of `meters_kw`, if they have ids.
    """
    faults = faults.copy()
    exclusion_masks = [] if in_event is None else [in_event]
    imputed_counts: dict[str, int] = {}
    if len(meters_kw) == 1:
        power_kw = meters_kw[0].copy()
    else:
        power_kw, imputed_fraction, imputed_count = _sum_meters(info, start_s, step_s, meters_kw, meters)
        exclusion_masks.append(imputed_fraction > _MAX_IMPUTED_TARGET_FRACTION)
        has_too_few_meters = (imputed_fraction > _MAX_IMPUTED_FRACTION) & np.isfinite(power_kw)
        power_kw[has_too_few_meters] = np.nan
        faults[has_too_few_meters] = Fault.METERS_MISSING
        faults[np.isfinite(power_kw)] = 0
        if imputed_count:
            imputed_counts["readings of single meters, estimated"] = imputed_count
    detected_faults, is_stuck = detect_faults(power_kw, step_s, info)
    rejected_kw = None
    if np.count_nonzero(detected_faults):
        rejected_kw, faults = np.where(detected_faults, power_kw, np.nan), faults | detected_faults
    if has_faults := np.count_nonzero(faults):
        power_kw[faults > 0] = np.nan
    is_trainable = np.isfinite(power_kw)
    for mask in (is_stuck, *exclusion_masks):
        is_trainable &= ~mask
    return SiteSeries(
        info,
        start_s,
        step_s,
        power_kw,
        filled_kw=fill_gaps(power_kw, start_s, step_s, info),
        is_trainable=is_trainable,
        meters=meters,
        masked=_count_faults(faults) | imputed_counts if has_faults else imputed_counts,
        faults=faults,
        rejected_kw=rejected_kw,
    )


def append_ordinary_readings(earlier: SiteSeries, raw_kw: Floats) -> SiteSeries | None:
    """Return `clean_readings` of `raw_kw` [interval], which adds finite readings to those of `earlier`.

    The result is None unless `earlier` is a single load without events, and cleaning would leave the new ones alone.
    """
    length = len(earlier.power_kw)
    if earlier.info.kind != "load" or earlier.meters or earlier.events or earlier.end_index != length:
        return None
    if earlier.faults is None or not is_ordinary_load(raw_kw, length, earlier.step_s):
        return None
    new_kw, rejected_kw = raw_kw[length:], earlier.rejected_kw
    series = replace_fields(
        earlier,
        power_kw=np.concatenate([earlier.power_kw, new_kw]),
        filled_kw=np.concatenate([earlier.filled_kw, new_kw]),
        is_trainable=np.concatenate([earlier.is_trainable, np.isfinite(new_kw)]),
        faults=np.concatenate([earlier.faults, np.zeros(len(new_kw), np.uint8)]),
        rejected_kw=None if rejected_kw is None else np.concatenate([rejected_kw, new_kw * np.nan]),
    )
    series.mark_as_continuation_of(earlier)
    return series


def _sum_meters(
    info: SiteInfo, start_s: int, step_s: int, meters_kw: Floats, meters: Meters | None
) -> tuple[Floats, Floats, int]:
    """Return the total with missing meters imputed, its imputed fraction per interval, and the imputed value count."""
    length = meters_kw.shape[1]
    total_kw, magnitude_kw, imputed_magnitude_kw = np.zeros((3, length))
    has_any_reading = np.zeros(length, bool)
    imputed_counts = np.zeros(length, int)
    for meter_index, meter_kw in enumerate(meters_kw):
        meter_faults, _ = detect_faults(meter_kw, step_s, info, is_submeter=True)
        power_kw = np.where(meter_faults, np.nan, meter_kw)
        is_missing = np.isnan(power_kw)
        has_any_reading |= ~is_missing
        if is_missing.any():
            indices, estimates_kw = estimate_missing_values(power_kw, start_s, step_s, info, _MAX_METER_IMPUTATION_S)
            for from_s, until_s in meters.absences.get(meters.ids[meter_index], ()) if meters else ():
                is_present = (indices < (from_s - start_s) // step_s) | (indices >= (until_s - start_s) // step_s)
                indices, estimates_kw = indices[is_present], estimates_kw[is_present]
            power_kw[is_missing] = 0
            power_kw[indices] = estimates_kw
            imputed_magnitude_kw[indices] += np.abs(estimates_kw)
            imputed_counts[indices] += 1
        total_kw += power_kw
        magnitude_kw += np.abs(power_kw)
    total_kw[~has_any_reading] = np.nan
    imputed_fraction = imputed_magnitude_kw / np.maximum(magnitude_kw, 1e-9)
    return total_kw.astype(np.float32), imputed_fraction, int(imputed_counts[has_any_reading].sum())


def _count_faults(faults: Ints) -> dict[str, int]:
    counts = np.bincount(faults[faults > 0])
    return {Fault(code).name.lower().replace("_", " "): int(count) for code, count in enumerate(counts) if count}


def aggregate_meters(series: SiteSeries, meter_indices: Sequence[int] | Ints) -> SiteSeries:
    """Return the cleaned sum of the meters at `meter_indices`, over their time span. Other meters do not affect it."""
    if series.meters is None:
        raise ReadingsError(f"Site {series.info.name!r} has no meters; give its readings with a meter column.")
    meters, sorted_indices = series.meters, np.sort(np.asarray(meter_indices, int))
    observed_indices = np.flatnonzero(np.isfinite(meters.power_kw[sorted_indices]).any(0))
    span = slice(int(observed_indices[0]), int(observed_indices[-1]) + 1) if len(observed_indices) else slice(0, 0)
    subset = Meters(
        tuple(meters.ids[index] for index in sorted_indices),
        meters.power_kw[sorted_indices, span],
        tuple(meters.customer_types[index] for index in sorted_indices),
        meters.pv_kw[sorted_indices],
        None if meters.in_event is None else meters.in_event[span],
        meters.absences,
    )
    start_s = series.start_s + span.start * series.step_s
    no_faults = np.zeros(span.stop - span.start, np.uint8)
    return replace(
        clean_readings(series.info, start_s, series.step_s, subset.power_kw, no_faults, subset.in_event, subset),
        weather={name: values[span] for name, values in series.weather.items()},
        forecast_weather=_slice_weather_forecasts(series, span),
    )


def truncate_series(series: SiteSeries, end_s: int) -> SiteSeries:
    """Return `series` with only the measurements of intervals that end by `end_s`. Weather forecasts are kept."""
    end_index = min(max((end_s - series.start_s) // series.step_s, 0), len(series.power_kw))
    length = len(series.power_kw) if series.forecast_weather else end_index

    def truncate_array(values: np.ndarray, fill_value: float) -> np.ndarray:
        truncated = values[..., :length].copy()
        truncated[..., end_index:] = fill_value
        return truncated

    power_kw = truncate_array(series.power_kw, np.nan)
    faults = None if series.faults is None else truncate_array(series.faults, 0)
    meters = series.meters
    if meters is not None:
        in_event = None if meters.in_event is None else meters.in_event[:length]
        meters = replace(meters, power_kw=truncate_array(meters.power_kw, np.nan), in_event=in_event)
    return replace(
        series,
        power_kw=power_kw,
        filled_kw=fill_gaps(power_kw, series.start_s, series.step_s, series.info),
        is_trainable=truncate_array(series.is_trainable, False),
        weather={name: truncate_array(values, np.nan) for name, values in series.weather.items()},
        meters=meters,
        meter_source=None,
        masked={} if faults is None else _count_faults(faults),
        faults=faults,
        rejected_kw=None if series.rejected_kw is None else truncate_array(series.rejected_kw, np.nan),
    )


def _slice_weather_forecasts(series: SiteSeries, span: slice) -> dict[str, ForecastWeather]:
    return {
        name: ForecastWeather(
            forecast.values[:, span], None if forecast.available_s is None else forecast.available_s[:, span]
        )
        for name, forecast in series.forecast_weather.items()
    }
