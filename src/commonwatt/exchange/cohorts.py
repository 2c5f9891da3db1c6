"""Which terms are summed together. Simulation and deployment both call `plan_sums` and `compute_source_weights`.

Sources of one kind that are linked by distances of up to `_REGION_LINK_KM`, or share an area, form a region. A region
is bisected along its longest axis while both halves keep the minimum number of owners. In each slot the sums are taken
at the finest level of that tree at which every half has enough owners with data. A source is therefore in at most one
sum per slot, and a missing site widens a cohort instead of canceling it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from commonwatt.core.arrays import Bools, Floats, Ints
from commonwatt.exchange.signals import EARTH_RADIUS_KM, INTERVALS_S, SignalKey, round_coordinate, to_cartesian_km

_REGION_LINK_KM = 100
_REGION_CELL_KM = 20
_CACHED_PLAN_COUNT = 8
"""From one interval to the next, mostly the same sources are available."""


class Source(NamedTuple):
    """The live sites of one kind that one participant has at one location. It has one term per slot."""

    key: SignalKey
    owner: str
    participant: str
    step_s: int


@dataclass(frozen=True)
class Region:
    interval_s: int
    sources: tuple[Source, ...]


@dataclass(frozen=True)
class PlannedSum:
    """One cohort's sum over several slots."""

    key: SignalKey
    """The centroid of the cohort."""
    source_indices: Ints
    """Indices into `Region.sources`."""
    slot_indices: Ints
    """Indices into the slot axis of the availability matrix."""


def choose_interval_s(steps_s: Sequence[int]) -> int:
    """Return the shortest slot length that at least half of `steps_s` fit into."""
    median_step_s = sorted(steps_s)[(len(steps_s) - 1) // 2]
    return next((interval_s for interval_s in INTERVALS_S if interval_s >= median_step_s), INTERVALS_S[-1])


def find_regions(sources: Sequence[Source], min_owner_count: int) -> list[Region]:
    """Partition `sources` into regions, and return those with at least `min_owner_count` owners."""
    sources = sorted(sources)
    positions_km = to_cartesian_km(source.key for source in sources)
    cells, cell_indices = np.unique(np.round(positions_km / _REGION_CELL_KM), axis=0, return_inverse=True)
    links = KDTree(cells * _REGION_CELL_KM).query_pairs(_REGION_LINK_KM, output_type="ndarray")
    _, labels = connected_components(coo_array((np.ones(len(links)), links.T), (len(cells),) * 2), directed=False)
    members: dict[tuple[str, str, int], list[Source]] = {}
    for source, label in zip(sources, labels[cell_indices], strict=True):
        members.setdefault((source.key.kind, source.key.area, label), []).append(source)
    return [
        Region(choose_interval_s([source.step_s for source in group]), tuple(group))
        for group in members.values()
        if len({source.owner for source in group}) >= min_owner_count
    ]


def plan_sums(region: Region, is_available: Bools, min_owner_count: int) -> list[PlannedSum]:
    """Return disjoint sums for `is_available[source, slot]`. Each has `min_owner_count` owners in all of its slots."""
    # Consecutive slots with the same sources are planned as one.
    is_run_start = np.append(True, (is_available[:, 1:] != is_available[:, :-1]).any(0))[: is_available.shape[1]]
    run_by_slot, sums = is_run_start.cumsum() - 1, []
    for planned in _plan_distinct_slots(region, is_available[:, is_run_start].tobytes(), min_owner_count):
        is_planned = np.zeros(len(run_by_slot), bool)
        is_planned[planned.slot_indices] = True
        sums.append(PlannedSum(planned.key, planned.source_indices, is_planned[run_by_slot].nonzero()[0]))
    return sums


@lru_cache(_CACHED_PLAN_COUNT)
def _plan_distinct_slots(region: Region, availability: bytes, min_owner_count: int) -> list[PlannedSum]:
    is_available = np.frombuffer(availability, bool).reshape(len(region.sources), -1)
    owner_ids = np.unique([source.owner for source in region.sources], return_inverse=True)[1]
    positions_km = to_cartesian_km(source.key for source in region.sources)
    has_shared_owners = owner_ids.max() + 1 < len(owner_ids)

    def has_quorum(source_indices: Ints, slot_indices: Ints) -> Bools:
        counts: np.ndarray = is_available[source_indices[:, None], slot_indices]
        if has_shared_owners:
            counts = _count_per_owner(owner_ids[source_indices], counts) > 0
        return np.add.reduce(counts, dtype=int) >= min_owner_count

    def iter_sums(source_indices: Ints, slot_indices: Ints) -> Iterator[PlannedSum]:
        is_split = np.zeros(len(slot_indices), bool)
        cohort_count = len(set(owner_ids[source_indices].tolist())) // min_owner_count
        if cohort_count > 1 and len(slot_indices):
            node_km = positions_km[source_indices]
            ordered = source_indices[np.argsort(node_km[:, np.ptp(node_km, axis=0).argmax()], kind="stable")]
            halves = np.split(ordered, [len(ordered) * (cohort_count // 2) // cohort_count])
            is_split = has_quorum(halves[0], slot_indices) & has_quorum(halves[1], slot_indices)
            for half in halves:
                yield from iter_sums(half, slot_indices[is_split])
        if not is_split.all():
            key = _compute_centroid(region.sources[0].key, positions_km[source_indices])
            yield PlannedSum(key, np.sort(source_indices), slot_indices[~is_split])

    all_sources, all_slots = map(np.arange, is_available.shape)
    return list(iter_sums(all_sources, all_slots[has_quorum(all_sources, all_slots)]))


def compute_source_weights(owners: Sequence[str], is_available: Bools) -> tuple[Floats, Ints]:
    """Return weights [source, slot] that add up to 1 for each owner with data, and those owners' count per slot."""
    if len(set(owners)) == len(owners):
        return is_available.astype(float), np.add.reduce(is_available, dtype=int)
    owner_ids = np.unique(owners, return_inverse=True)[1]
    per_owner = _count_per_owner(owner_ids, is_available)
    return is_available / np.maximum(per_owner[owner_ids], 1), np.count_nonzero(per_owner, axis=0)


def _count_per_owner(owner_ids: Ints, is_available: Bools) -> Ints:
    """Return the number of available sources as [distinct owner in ascending order, slot]."""
    rows = np.unique(owner_ids, return_inverse=True)[1]
    if rows.max() + 1 == len(rows):
        return is_available[np.argsort(rows)].view(np.int8)
    membership = coo_array((np.ones(len(rows), np.int32), (rows, np.arange(len(rows)))))
    return membership.tocsr() @ is_available


def _compute_centroid(template: SignalKey, positions_km: Floats) -> SignalKey:
    x, y, z = positions_km.mean(0) / EARTH_RADIUS_KM
    latitude, longitude = np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)]).tolist()
    return replace(template, latitude=round_coordinate(latitude), longitude=round_coordinate(longitude))
