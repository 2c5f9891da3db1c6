"""Live forecasts of many sites, which are validated and evaluated together."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from commonwatt.core.arrays import Ints
from commonwatt.core.batches import BATCH_SITE_COUNT, group_indices
from commonwatt.core.parallel import count_cores, limit_blas_threads, map_parallel, open_thread_pool
from commonwatt.core.series import SiteInfo
from commonwatt.exchange.terms import get_signal_key
from commonwatt.forecasting.exceedance import get_predicted_levels
from commonwatt.forecasting.groups import AnyForecaster
from commonwatt.forecasting.neighbors.signal_index import get_search_center
from commonwatt.forecasting.site_batch import SiteBatch
from commonwatt.forecasting.site_forecaster import SiteForecaster, validate_sites
from commonwatt.forecasting.workers.job import RefitJob, create_job
from commonwatt.forecasting.workers.pool import count_workers, open_worker_pool
from commonwatt.model.daily_fits import RefitRequiredError, postpone_refits
from commonwatt.settings.forecast import ForecastOutputSettings, ForecastSettings
from commonwatt.site.site_model import SiteModel

R = TypeVar("R")

PREFETCH_SITE_COUNT = 4 * BATCH_SITE_COUNT
"""So many sites fill their batches, although they differ in their batch keys."""
_LOOKAHEAD_CHUNK_COUNT = 2
_MAX_STEPS_PER_REFIT_CHUNK = 24_000
"""A refitted site keeps the features of its whole series until its chunk is finished."""
_MIN_REFIT_CHUNKS_PER_CORE = 8


class _Call(NamedTuple):
    """A forecaster and the arguments of its `predict_networks`."""

    forecaster: SiteForecaster
    anchors: Ints
    leads: Ints
    issue_indices: Ints
    levels: Sequence[float]

    def get_batch_key(self) -> Hashable:
        series, anchor = self.forecaster.series, self.anchors.item()
        timing = series.start_s + anchor * series.step_s, self.issue_indices.item() - anchor, self.leads.tobytes()
        return self.forecaster.get_batch_key(), timing, *self.levels


def get_batch_order(info: SiteInfo, model: SiteModel) -> tuple:
    """Return a sort key that puts the sites that are likely to share a batch next to each other."""
    return _get_region_order(info), model.step_s, info.latency_s, len(model.members)


@lru_cache(2**15)
def _get_region_order(info: SiteInfo) -> tuple:
    return *vars(get_search_center(get_signal_key(info))).values(), info.timezone


def prefetch_forecasts(
    sites: Sequence[SiteForecaster],
    origins: Sequence[int],
    settings: ForecastOutputSettings,
    accepts_outdated_fits: bool = False,
    may_refit: bool = False,
) -> list[str]:
    """Forecast in batches, so that the next `predict` is quick: all `sites` if `may_refit`, or else those with fits.

    Return the names of the sites that got an outdated fit.
    """
    return _start_prefetch(sites, origins, settings, accepts_outdated_fits, may_refit)()


def _start_prefetch(
    sites: Sequence[SiteForecaster],
    origins: Sequence[int],
    settings: ForecastOutputSettings,
    accepts_outdated_fits: bool = False,
    may_refit: bool = False,
) -> Callable[[], list[str]]:
    """Do `prefetch_forecasts` up to starting the networks, and return a function that does the rest."""
    if settings.output_step_s or (isinstance(settings, ForecastSettings) and settings.scenarios):
        validate_sites(sites)
        return lambda: []  # These call `predict` with other leads or levels.
    calls, outdated_names, calls_by_batch = _collect_calls(sites, origins, settings), [], defaultdict(list)
    for indices in group_indices((call.get_batch_key() for call in calls), PREFETCH_SITE_COUNT):
        first = calls[indices[0]]
        batch = first.forecaster.create_batch(first.anchors, first.leads, first.issue_indices)
        with postpone_refits(not may_refit, accepts_outdated_fits) as postponement:
            for call in map(calls.__getitem__, indices):
                postponement.has_outdated_fit = False
                with suppress(RefitRequiredError):
                    batch.add_site(call.forecaster)
                    calls_by_batch[batch].append(call)
                    outdated_names += [call.forecaster.series.info.name] * postponement.has_outdated_fit
    SiteBatch.start_networks(list(calls_by_batch))

    def finish_prefetch() -> list[str]:
        for batch, batch_calls in calls_by_batch.items():
            for call, forecasts_kw in zip(batch_calls, batch.predict(batch_calls[0].levels), strict=True):
                call.forecaster.set_prefetched(forecasts_kw, *call[1:])
        return outdated_names

    return finish_prefetch


def _collect_calls(
    sites: Sequence[SiteForecaster], origins: Sequence[int], settings: ForecastOutputSettings
) -> list[_Call]:
    """Return the calls for the sites that have a reading and no external member, after any restatements."""
    validate_sites(sites)
    calls, restated_sites, restated_origins = [], [], []
    for site, origin in zip(sites, origins, strict=True):
        site_origins, latency_steps = np.array([origin]), settings.count_latency_steps(site.series.step_s)
        if site.member_runners or not site.can_forecast(site_origins, latency_steps)[0]:
            continue
        if restated := site.get_restated(site_origins, latency_steps):
            restated_sites.append(restated.get_forecaster(site, origin, latency_steps))
            restated_origins.append(origin)
        elif (request := site.build_request(site_origins, latency_steps)).anchors[0] >= 0:
            levels = get_predicted_levels(site.series.info, settings.quantiles)
            calls.append(_Call(site, request.anchors, request.targets - request.anchors, request.issue_indices, levels))
    return calls + _collect_calls(restated_sites, restated_origins, settings) if restated_sites else calls


def map_forecasters(
    function: Callable[[AnyForecaster, Ints], R],
    forecasters: Sequence[AnyForecaster],
    select_origins: Callable[[AnyForecaster], Ints],
    settings: ForecastOutputSettings,
) -> list[R]:
    """Apply `function` to each forecaster and its origins. Of several sites, each one's caches are then freed.

    Sites with one origin and cached fits are batched in this thread, since their short NumPy calls hold the GIL and
    run slower in two threads. Their networks run in the background. All other sites run in parallel, and those with one
    origin are then batched in small chunks.
    """
    sites = [forecaster for forecaster in forecasters if isinstance(forecaster, SiteForecaster)]
    if len(sites) < max(len(forecasters), 2):
        return map_parallel(lambda forecaster: function(forecaster, select_origins(forecaster)), forecasters)
    all_origins = [select_origins(site) for site in sites]
    result_by_index: dict[int, R] = {}

    def process_site(index: int) -> None:
        result_by_index[index] = function(sites[index], all_origins[index])
        sites[index].clear_caches()

    def start_chunk(indices: list[int], may_refit: bool = False) -> Callable[[], list[str]]:
        origins = [all_origins[index].item() for index in indices]
        return _start_prefetch([sites[index] for index in indices], origins, settings, may_refit=may_refit)

    def finish_chunk(indices: list[int]) -> None:
        start_chunk(indices, may_refit=True)()
        for index in indices:
            process_site(index)

    def describe_chunk(indices: list[int]) -> RefitJob:
        return create_job([sites[i] for i in indices], [all_origins[i].item() for i in indices], settings.latency)

    live_indices = [
        index for index, site in enumerate(sites) if len(all_origins[index]) == 1 and not site.member_runners
    ]
    validate_sites([sites[index] for index in live_indices if sites[index].memo])  # A memo keeps the result anyway.
    live_indices.sort(key=lambda index: get_batch_order(sites[index].series.info, sites[index].model))
    chunks = _split_evenly(live_indices, PREFETCH_SITE_COUNT)
    with postpone_refits(accepts_outdated_fits=False), limit_blas_threads():
        # The next chunks are started first, so that the networks always have work.
        for indices, finish_prefetch in zip(chunks, _iter_with_lookahead(map(start_chunk, chunks)), strict=True):
            finish_prefetch()
            for index in indices:
                with suppress(RefitRequiredError):
                    process_site(index)
    if unfitted_indices := [index for index in live_indices if index not in result_by_index]:
        max_length = max(len(sites[index].series.power_kw) for index in unfitted_indices)
        _refit_in_chunks(unfitted_indices, max_length, describe_chunk, finish_chunk)
    if remaining_indices := [index for index in range(len(sites)) if index not in result_by_index]:
        map_parallel(process_site, remaining_indices)
    return [result_by_index[index] for index in range(len(sites))]


def _refit_in_chunks(
    indices: list[int], max_length: int, describe: Callable[[list[int]], RefitJob], finish: Callable[[list[int]], None]
) -> None:
    """Call `finish` for chunks of `indices`. With many sites, worker processes first compute most chunks' fits."""
    max_size = len(indices) // (_MIN_REFIT_CHUNKS_PER_CORE * count_cores())
    chunks = _split_evenly(indices, max(min(_MAX_STEPS_PER_REFIT_CHUNK // (max_length + 1), max_size), 1))
    if not (worker_count := count_workers(len(indices))):
        map_parallel(finish, chunks)
        return
    # One thread per process, and one that hands a worker its next job while its last chunk is finished.
    with open_worker_pool(worker_count) as workers, open_thread_pool(worker_count + 2) as threads:
        list(threads.map(lambda chunk: workers.refit(partial(describe, chunk), partial(finish, chunk)), chunks))


def _split_evenly(indices: list[int], max_size: int) -> list[list[int]]:
    return [chunk.tolist() for chunk in np.array_split(indices, -(-len(indices) // max_size))] if indices else []


def _iter_with_lookahead(items: Iterator[R]) -> Iterator[R]:
    """Yield each of `items` only after the next `_LOOKAHEAD_CHUNK_COUNT` have been produced."""
    pending = deque(islice(items, _LOOKAHEAD_CHUNK_COUNT))
    for item in items:
        pending.append(item)
        yield pending.popleft()
    while pending:
        yield pending.popleft()
