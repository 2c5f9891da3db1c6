"""The exchange among sites in one process. It gives the signals of a deployment without the encryption."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

import numpy as np

from commonwatt.core.array_operations import replace_nan_with_zero
from commonwatt.core.arrays import Floats
from commonwatt.core.series import SiteSeries
from commonwatt.exchange.cohorts import Source, choose_interval_s, compute_source_weights, find_regions, plan_sums
from commonwatt.exchange.signals import RegionalSignal
from commonwatt.exchange.terms import compute_terms, group_into_sources

TermFunction = Callable[[Sequence[Sequence[SiteSeries]], int, range], Floats]
"""`compute_terms`, or a cache of it."""


def group_all_sources(sites_by_owner: Mapping[str, Sequence[SiteSeries]]) -> dict[Source, list[SiteSeries]]:
    sources: dict[Source, list[SiteSeries]] = {}
    for owner, sites in sites_by_owner.items():
        sources |= group_into_sources(sites, owner, owner)
    return sources


def sum_sources(
    sources: Mapping[Source, Sequence[SiteSeries]],
    min_owner_count: int,
    get_terms: TermFunction = compute_terms,
    start_s: int = 0,
) -> list[RegionalSignal]:
    """Return the sums that a coordinator would reveal for these live sources, from the Unix time `start_s` on."""
    signals = []
    for region in find_regions(list(sources), min_owner_count) if sources else ():
        region_sites = [sources[source] for source in region.sources]
        slots = get_slot_range(chain(*region_sites), region.interval_s)
        slots = range(max(slots.start, start_s // region.interval_s), slots.stop)
        if not slots:
            continue
        terms = get_terms(region_sites, region.interval_s, slots)
        is_available, terms = ~np.isnan(terms), replace_nan_with_zero(terms)
        for planned in plan_sums(region, is_available, min_owner_count):
            cells = planned.source_indices[:, None], planned.slot_indices
            owners = [region.sources[index].owner for index in planned.source_indices.tolist()]
            weights, owner_counts = compute_source_weights(owners, is_available[cells])
            totals = np.add.reduce(weights * terms[cells])
            slot_numbers = slots.start + planned.slot_indices
            signals.append(
                RegionalSignal.from_slots(planned.key, region.interval_s, slot_numbers, totals, owner_counts)
            )
    return signals


def compute_private_signals(
    sites: Sequence[SiteSeries], get_terms: TermFunction = compute_terms
) -> list[RegionalSignal]:
    """Return the terms of one owner's live sites as signals for that owner alone, to which no minimum applies."""
    signals = []
    for source, group in group_into_sources(sites, "", "").items():
        interval_s = choose_interval_s([series.step_s for series in group])
        slots = get_slot_range(group, interval_s)
        terms = get_terms([[series] for series in group], interval_s, slots)
        totals, counts = np.nansum(terms, axis=0), np.add.reduce(~np.isnan(terms), axis=0, dtype=np.int32)
        if counts.any():
            signals.append(RegionalSignal(source.key, interval_s, slots.start, totals, counts))
    return signals


def get_slot_range(sites: Iterable[SiteSeries], interval_s: int) -> range:
    """Return the slots in which any of `sites` can have a term."""
    starts_s, ends_s = zip(*((series.start_s, series.raw_end_s + series.step_s - 1) for series in sites), strict=True)
    return range(min(starts_s) // interval_s, -(-max(ends_s) // interval_s))
