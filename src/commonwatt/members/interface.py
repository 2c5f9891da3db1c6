"""The interface of an external ensemble member."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from numpy.typing import ArrayLike

from commonwatt.core.arrays import Floats, Ints
from commonwatt.core.series import SiteInfo

DEFAULT_HISTORY_DAYS = 56
DEFAULT_PRIOR_WEIGHT = 0.1


@dataclass(frozen=True)
class MemberRequest:
    """One forecast to make, with copies of the data that was available at `origin_s`.

    `times_s` and the arrays in the mappings cover the history, followed by the `step_count` intervals to forecast.
    A value that was not available at `origin_s` is NaN.
    """

    site: SiteInfo
    origin_s: int
    """The Unix time of issue. It is later than the end of `history_kw` if the readings are late."""
    step_s: int
    step_count: int
    """The number of intervals to forecast. They follow the last value of `history_kw`."""
    times_s: Ints
    """The Unix start time of each interval."""
    history_kw: Floats
    """The cleaned readings, with NaN in gaps. The first and the last value are never NaN."""
    weather: Mapping[str, Floats]
    """Measured weather up to the latest reading, keyed by the names in `WEATHER_VARIABLES`."""
    weather_forecast: Mapping[str, Floats]
    future_covariates: Mapping[str, Floats]
    past_covariates: Mapping[str, Floats]
    neighbor_signals: Mapping[str, Floats]
    """The regional mean of the sites nearby, without a unit, keyed by `load` and `pv`."""


@runtime_checkable
class Member(Protocol):
    """A forecaster that the ensemble weights by its past errors at each site.

    It may define these attributes:

    - `history_days` and `history_steps`: the maximum length of a request's history; by default `DEFAULT_HISTORY_DAYS`.
    - `prior_weight`: the weight towards which its fitted weight is shrunk; by default `DEFAULT_PRIOR_WEIGHT`.
    - `cache_key`: a string that changes whenever the forecasts would. If defined, forecasts are cached on disk.
    - `is_thread_safe`: if true, `predict` is called for several sites concurrently.
    """

    def predict(self, requests: Sequence[MemberRequest]) -> Sequence[ArrayLike | None]:
        """Return a forecast in kW for each request, computed from that request alone, or None to abstain.

        A forecast has the shape [step_count] for the mean, or [step_count, 4] for the mean, q10, q50 and q90.
        """
