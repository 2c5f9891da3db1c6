"""The rows of covariates that clients post."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, ClassVar, Self

from pydantic import ConfigDict, Field, model_validator

from commonwatt.readings import limits
from commonwatt.readings.database.site_inputs import FUTURE_COVARIATE_PREFIX, PAST_COVARIATE_PREFIX
from commonwatt.readings.database.store import ReadingsStore, StreamKey, StreamRecords
from commonwatt.server.rows import AvailabilityTime, BaseRow, RowError
from commonwatt.site.site_model import SiteModel

_MAX_NAME_LENGTH = 100
_MAX_FUTURE_LEAD_DAYS = 2 * 366


class PastCovariates(BaseRow):
    """Every other field is a covariate: a number or a boolean."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Annotated[float, Field(ge=-1e15, le=1e15)] | bool | None]
    prefix: ClassVar[str] = PAST_COVARIATE_PREFIX

    available_at: AvailabilityTime | None = Field(
        None, description="When the values became known. Without it, a value replaces the one before."
    )

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        for name in self.__pydantic_extra__:
            if name in ("power_kw", "energy_kwh") or not 0 < len(name) <= _MAX_NAME_LENGTH:
                raise ValueError(
                    f"a covariate's name has 1 to {_MAX_NAME_LENGTH} characters, and is not power_kw or energy_kwh; "
                    f"rename {name[:_MAX_NAME_LENGTH]!r}"
                )
        return self

    def iter_stream_values(self, model: SiteModel) -> Iterator[tuple[StreamKey, int, float]]:
        available_s = int(self.available_at.timestamp()) if self.available_at else 0
        for name, value in self.__pydantic_extra__.items():
            if value is not None:
                yield StreamKey(self.site, self.prefix + name), available_s, float(value)


class FutureCovariates(PastCovariates):
    """Every other field is a covariate: a number or a boolean."""

    prefix: ClassVar[str] = FUTURE_COVARIATE_PREFIX

    def get_max_lead_days(self, variable: str) -> int:
        return _MAX_FUTURE_LEAD_DAYS


def check_covariate_counts(streams: StreamRecords, store: ReadingsStore) -> None:
    """Raise `RowError` if storing `streams` would give a site more than `limits.MAX_COVARIATES`."""

    def is_covariate(variable: str) -> bool:
        return variable.startswith((FUTURE_COVARIATE_PREFIX, PAST_COVARIATE_PREFIX))

    variables_by_site = defaultdict(set)
    for stream in streams:
        if is_covariate(stream.variable):
            variables_by_site[stream.site].add(stream.variable)
    for site_name, variables in variables_by_site.items():
        variables.update(filter(is_covariate, store.list_variables(site_name)))
        if (count := len(variables)) > limits.MAX_COVARIATES:
            raise RowError(
                f"Site {site_name!r} would have {count:,} covariates, and the limit is {limits.MAX_COVARIATES}; "
                "send fewer. Nothing was stored."
            )
