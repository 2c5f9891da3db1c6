"""What a worker needs to rebuild some forecasters, and its encoding as JSON and safetensors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import IO, Any

import numpy as np
import safetensors.numpy
from pydantic import ConfigDict, TypeAdapter

from commonwatt.core.series import SiteInfo, SiteSeries
from commonwatt.exchange.signals import RegionalSignal
from commonwatt.forecasting.site_forecaster import SiteForecaster
from commonwatt.site.site_model import SiteModel

_LENGTH_BYTES = 8
_ARRAY_KEY = "\0array"


@dataclass(frozen=True)
class SiteTask:
    model: SiteModel
    series: SiteSeries
    origin: int
    horizon: int
    is_live: bool
    mean_ids: list[str]


@dataclass(frozen=True)
class RefitJob:
    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)

    settings_json: str
    latency: timedelta | None
    tasks: list[SiteTask]
    means: dict[str, tuple[list[RegionalSignal], SiteInfo]]
    """The arguments of each `RegionalMean`, by an id that is the same in all jobs of one worker."""


def create_job(sites: Sequence[SiteForecaster], origins: Sequence[int], latency: timedelta | None) -> RefitJob:
    """All `sites` have the same settings."""
    tasks = []
    means: dict[str, tuple[list[RegionalSignal], SiteInfo]] = {}
    for site, origin in zip(sites, origins, strict=True):
        site_means = {str(id(mean)): (list(mean.signals), mean.info) for mean in getattr(site, "means", ())}
        series = replace(site.series, meters=None, meter_source=None)
        tasks.append(SiteTask(site.model, series, origin, site.horizon, site.is_live, list(site_means)))
        means |= site_means
    return RefitJob(sites[0].settings.model_dump_json(), latency, tasks, means)


def write_job(job: RefitJob, stream: IO[bytes]) -> None:
    arrays: dict[str, np.ndarray] = {}

    def encode_value(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value.total_seconds() if isinstance(value, timedelta) else value.item()
        arrays[name := str(len(arrays))] = np.ascontiguousarray(value)
        return {_ARRAY_KEY: name}

    header = json.dumps(_get_adapter().dump_python(job, warnings=False), default=encode_value).encode()
    for part in (header, safetensors.numpy.save(arrays)):
        stream.writelines([len(part).to_bytes(_LENGTH_BYTES), part])
    stream.flush()


def read_job(stream: IO[bytes]) -> RefitJob | None:
    """Return None at the end of `stream`."""
    header, data = (stream.read(int.from_bytes(stream.read(_LENGTH_BYTES))) for _ in range(2))
    if not data:
        return None
    arrays = safetensors.numpy.load(data)
    fields = json.loads(header, object_hook=lambda item: arrays[item[_ARRAY_KEY]] if _ARRAY_KEY in item else item)
    return _get_adapter().validate_python(fields)


@cache
def _get_adapter() -> TypeAdapter[RefitJob]:
    return TypeAdapter(RefitJob)
