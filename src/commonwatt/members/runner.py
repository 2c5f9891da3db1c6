"""Calls to an external member: batching, caching, validation of its results, and progress."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from numbers import Real

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.core.cache import ArrayCache, compute_digest
from commonwatt.core.local_time import DAY_S
from commonwatt.errors import MemberError
from commonwatt.members.interface import DEFAULT_HISTORY_DAYS, DEFAULT_PRIOR_WEIGHT, Member, MemberRequest

log = logging.getLogger("commonwatt")

MAX_HISTORY_DAYS = 256
"""With the past forecasts, this fits in the history that `serve` loads."""
_BATCH_SIZE = 32
_PROGRESS_INTERVAL_S = 20
_MAX_ABSOLUTE_KW = 1e12

_forecast_cache = ArrayCache("members", retention_days=14)


class MemberRunner:
    """Wraps `member`, which is called `name` in runs and messages. All sites and threads share it."""

    def __init__(self, name: str, member: Member) -> None:
        self.name, self._member = name, member
        self.prior_weight = self._get_number("prior_weight", DEFAULT_PRIOR_WEIGHT, 0, 1)
        self._history_days = self._get_number("history_days", DEFAULT_HISTORY_DAYS, 1, MAX_HISTORY_DAYS)
        self._history_steps = self._get_number("history_steps", math.inf, 1, math.inf)
        self._lock = nullcontext() if getattr(member, "is_thread_safe", False) else threading.Lock()
        self._warned_site_names: set[str] = set()

    def count_history_steps(self, step_s: int) -> int:
        return int(min(self._history_days * DAY_S // step_s, self._history_steps))

    def predict(self, request_builders: Sequence[Callable[[], MemberRequest]]) -> list[Floats]:
        """Return [step, (mean, q10, q50, q90)] for each request of one site; all NaN if the member has no forecast.

        Requests are built one batch at a time, to bound memory use.
        """
        forecasts_kw: list[Floats] = []
        start_s = logged_s = time.monotonic()
        for start in range(0, len(request_builders), _BATCH_SIZE):
            requests = [build() for build in request_builders[start : start + _BATCH_SIZE]]
            forecasts_kw += self._predict_batch(requests)
            remaining_count, now_s = len(request_builders) - len(forecasts_kw), time.monotonic()
            if remaining_count and now_s - logged_s >= _PROGRESS_INTERVAL_S:
                logged_s, remaining_s = now_s, (now_s - start_s) / len(forecasts_kw) * remaining_count
                log.info(
                    f"Member {self.name} at site {requests[0].site.name!r}: {len(forecasts_kw):,} of "
                    f"{len(request_builders):,} forecasts, about {math.ceil(remaining_s / 60):,} min left. "
                    "With --issue-at, a backtest has only one origin a day."
                )
        return forecasts_kw

    def _predict_batch(self, requests: Sequence[MemberRequest]) -> list[Floats]:
        if (cache_key := getattr(self._member, "cache_key", None)) is None:
            return self._call_member(requests)
        digests = [compute_digest(self.name, cache_key, *_list_contents(request)) for request in requests]
        entries = {row: entry["kw"] for row, entry in enumerate(map(_forecast_cache.load, digests)) if entry}
        if rows := [row for row in range(len(requests)) if row not in entries]:
            for row, forecast_kw in zip(rows, self._call_member([requests[row] for row in rows]), strict=True):
                entries[row] = forecast_kw
                if not np.isnan(forecast_kw).any():
                    _forecast_cache.store(digests[row], {"kw": forecast_kw})
        return [entries[row] for row in range(len(requests))]

    def _call_member(self, requests: Sequence[MemberRequest]) -> list[Floats]:
        site_name = requests[0].site.name
        try:
            with self._lock:
                results = list(self._member.predict(list(requests)))
            arrays = [None if result is None else np.array(result, float) for result in results]
        except Exception as error:
            raise MemberError(
                f"Member {self.name} failed at site {site_name!r} ({type(error).__name__}: {error}); "
                "correct it, or forecast without members with --member none."
            ) from error
        if len(arrays) != len(requests):
            raise MemberError(
                f"Member {self.name} returned {len(arrays)} forecasts for {len(requests)} requests; "
                "return one for each request."
            )
        return [self._validate_forecast(*pair) for pair in zip(requests, arrays, strict=True)]

    def _validate_forecast(self, request: MemberRequest, forecast_kw: Floats | None) -> Floats:
        step_count, site_name = request.step_count, request.site.name
        if forecast_kw is not None and forecast_kw.shape not in ((step_count,), (step_count, 4)):
            raise MemberError(
                f"Member {self.name} returned the shape {forecast_kw.shape} at site {site_name!r}; return "
                f"({step_count},) for the mean, or ({step_count}, 4) for the mean, q10, q50 and q90."
            )
        if forecast_kw is not None and not (abs(forecast_kw) < _MAX_ABSOLUTE_KW).all():
            forecast_kw = None
            if site_name not in self._warned_site_names:
                self._warned_site_names.add(site_name)
                log.warning(
                    f"Member {self.name} returned NaN or infinite values at site {site_name!r}, so those forecasts "
                    "exclude it; check how it handles the NaN in its inputs."
                )
        result_kw = np.full((step_count, 4), np.nan, np.float32)
        if forecast_kw is not None:
            result_kw[:] = forecast_kw.reshape(step_count, -1)
            result_kw[:, 1:].sort()
        return result_kw

    def _get_number(self, attribute: str, default: float, low: float, high: float) -> float:
        value = getattr(self._member, attribute, default)
        if not isinstance(value, Real) or not low <= float(value) <= high:
            raise MemberError(f"Member {self.name} has {attribute} = {value!r}; choose a number from {low} to {high}.")
        return float(value)


def _list_contents(request: MemberRequest) -> list[object]:
    """Return everything in `request` as arguments of `compute_digest`."""
    contents: list[object] = [vars(request.site)]
    for name, value in vars(request).items():
        contents += [name, *value, *value.values()] if isinstance(value, Mapping) else [name, value]
    return contents
