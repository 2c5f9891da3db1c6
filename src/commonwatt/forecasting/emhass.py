"""Forecasts as the runtime parameters of EMHASS: the summed PV and the summed load, in W, at EMHASS's step."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from commonwatt.core.series import SiteInfo
from commonwatt.core.text import format_name_list
from commonwatt.errors import ReadingsError, SettingsError
from commonwatt.forecasting.api import build_forecast_table, load_forecasters
from commonwatt.forecasting.output_grid import average_between_edges, compute_local_edges_s
from commonwatt.readings import Sources
from commonwatt.settings.base import format_option_name
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.settings.forecast import ForecastSettings
from commonwatt.settings.output import EMHASS_HORIZON, EMHASS_STEP
from commonwatt.training.run import RunLike

EmhassParameters = dict[str, list[float] | dict[str, float]]

_SUPPORTED_SETTINGS = {"origin", "latency", "horizon", "day_ahead", "output_step"}
_KEY_BY_KIND = {"pv": "pv_power_forecast", "load": "load_power_forecast"}


class EmhassInput(NamedTuple):
    info: SiteInfo
    table: pl.DataFrame
    """The site's forecast from one origin, in kW at its own step."""


def build_emhass_parameters(
    inputs: Sequence[EmhassInput], origin: datetime, step_s: int, has_timestamps: bool
) -> EmhassParameters:
    series_by_key = compute_emhass_series(inputs, origin, step_s)
    return {key: values_w if has_timestamps else [*values_w.values()] for key, values_w in series_by_key.items()}


def compute_emhass_series(inputs: Sequence[EmhassInput], origin: datetime, step_s: int) -> dict[str, dict[str, float]]:
    """Return W by parameter and time, from the interval that contains `origin` to the end of the shortest forecast.

    A naive `origin` and the intervals are on the clock of the first site.
    """
    timezone = ZoneInfo(inputs[0].info.timezone)
    all_times_s = [site.table["timestamp"].dt.epoch("s").to_numpy() for site in inputs]
    if min(map(len, all_times_s)) < 2:
        raise SettingsError("EMHASS needs a forecast of several intervals; give a longer --horizon.")
    origin_s = int(origin.replace(tzinfo=origin.tzinfo or timezone).timestamp())
    first_s = max(origin_s, *(int(times_s[0]) for times_s in all_times_s))
    end_s = min(int(times_s[-1] + times_s[1] - times_s[0]) for times_s in all_times_s)
    edges_s = compute_local_edges_s(first_s, max(first_s, end_s), step_s, timezone.key)
    edges_s = edges_s[edges_s <= end_s]
    if len(edges_s) < 2:
        raise ReadingsError("The forecast covers no whole interval of --output-step; give a longer --horizon.")
    totals_w: dict[str, np.ndarray] = {}
    for times_s, site in zip(all_times_s, inputs, strict=True):
        edges = np.maximum(edges_s - times_s[0], 0) / (times_s[1] - times_s[0])
        key = _KEY_BY_KIND[site.info.kind]
        totals_w[key] = totals_w.get(key, 0) + 1000 * average_between_edges(site.table["forecast_kw"].to_numpy(), edges)
    times = [datetime.fromtimestamp(edge_s, timezone).isoformat() for edge_s in edges_s[:-1].tolist()]
    return {key: dict(zip(times, total_w.round(1).tolist(), strict=True)) for key, total_w in totals_w.items()}


def split_emhass_settings(settings: ForecastSettings, now_s: float) -> tuple[ForecastSettings, datetime, int]:
    """Return the settings of the sites' own forecasts, the origin and the output step, with EMHASS's defaults."""
    if unsupported := sorted(settings.model_dump(exclude_defaults=True).keys() - _SUPPORTED_SETTINGS):
        raise SettingsError(f"{format_option_name(unsupported[0])} does not apply to a forecast for EMHASS; remove it.")
    origin = settings.origin
    if not isinstance(origin, datetime):
        origin = datetime.fromtimestamp(now_s // 60 * 60, UTC)
    horizon = settings.horizon or (None if settings.day_ahead else EMHASS_HORIZON)
    site_settings = settings.model_copy(update={"origin": origin, "horizon": horizon, "output_step": None})
    return site_settings, origin, int((settings.output_step or EMHASS_STEP).total_seconds())


def forecast_emhass(run: RunLike, readings: Sources = (), timestamps: bool = False, **options: Any) -> EmhassParameters:
    """Return `pv_power_forecast` and `load_power_forecast` in W: lists, or with `timestamps`, values by ISO 8601 time.

    `options` are those of `forecast`. By default `origin` is now, `output_step` is 30min and `horizon` is 26h.
    """
    requested_settings = ForecastSettings.from_values(**ForecastSettings.pop_fields(options))
    settings, origin, step_s = split_emhass_settings(requested_settings, time.time())
    exchange_settings = ExchangeSettings.from_values(**ExchangeSettings.pop_fields(options))
    sites = load_forecasters(run, readings, exchange_settings, settings.latency, options)
    tables = build_forecast_table(sites, settings, warns_of_status=True).partition_by("site", as_dict=True)
    all_series = [site.series for site in sites]
    if missing_names := [series.info.name for series in all_series if (series.info.name,) not in tables]:
        raise ReadingsError(
            f"The sums for EMHASS would lack {format_name_list(missing_names)}; "
            "provide recent readings, or leave that site out."
        )
    inputs = [EmhassInput(series.info, tables[series.info.name,]) for series in all_series]
    return build_emhass_parameters(inputs, origin, step_s, timestamps)
