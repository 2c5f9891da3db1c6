"""The signals of `simulation`, kept up to date in a running service without summing the whole history again."""

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from commonwatt.core.arrays import Floats
from commonwatt.core.series import SiteSeries
from commonwatt.exchange.cohorts import Source
from commonwatt.exchange.signals import INTERVALS_S, RegionalSignal, SignalKey
from commonwatt.exchange.simulation import group_all_sources, sum_sources
from commonwatt.exchange.terms import SiteTerms, compute_site_terms, compute_terms


class TermCache:
    """`compute_terms`, which reuses a site's terms while its series is the same or only gains readings."""

    def __init__(self) -> None:
        self._terms_by_site: dict[str, SiteTerms] = {}

    def get_terms(self, sources: Sequence[Sequence[SiteSeries]], interval_s: int, slots: range) -> Floats:
        return compute_terms(sources, interval_s, slots, self._get_site_terms)

    def _get_site_terms(self, all_series: Sequence[SiteSeries]) -> list[SiteTerms]:
        reused = list(map(self._reuse_terms, all_series))
        computed = iter(
            compute_site_terms([series for series, terms in zip(all_series, reused, strict=True) if not terms])
        )
        site_terms = [terms or next(computed) for terms in reused]
        self._terms_by_site.update({terms.series.info.name: terms for terms in site_terms})
        return site_terms

    def _reuse_terms(self, series: SiteSeries) -> SiteTerms | None:
        terms = self._terms_by_site.get(series.info.name)
        return terms if terms is None or terms.series is series else terms.extend(series)


class IncrementalCohortSignals:
    def __init__(self, min_owner_count: int, term_cache: TermCache) -> None:
        self._min_owner_count, self._term_cache = min_owner_count, term_cache
        self._sources: dict[Source, list[SiteSeries]] = {}
        self._signals: list[RegionalSignal] = []

    def update_signals(self, sites_by_owner: Mapping[str, Sequence[SiteSeries]]) -> list[RegionalSignal]:
        """Return `sum_sources` of these sites, summing only from the first reading that changed since the last call."""
        sources, start_s = group_all_sources(sites_by_owner), 0
        if _count_sites(sources) == _count_sites(self._sources):
            pairs = [pair for source in sources for pair in zip(self._sources[source], sources[source], strict=True)]
            change_times_s = [_find_first_change_s(old, new) for old, new in pairs if old is not new]
            if not change_times_s:
                return self._signals
            start_s = min(change_times_s) // INTERVALS_S[-1] * INTERVALS_S[-1]
        new_signals = sum_sources(sources, self._min_owner_count, self._term_cache.get_terms, start_s)
        self._sources, self._signals = sources, _splice_signals(self._signals, new_signals, start_s)
        return self._signals


def _count_sites(sources: Mapping[Source, Sequence[SiteSeries]]) -> dict[Source, int]:
    return {source: len(sites) for source, sites in sources.items()}


def _find_first_change_s(old: SiteSeries, new: SiteSeries) -> int:
    """Return a time before which both series have the same readings, and hence the same terms."""
    if new.is_continuation_of(old):
        return old.raw_end_s
    if (old.info, old.start_s, old.step_s) != (new.info, new.start_s, new.step_s):
        return 0
    length = min(old.end_index, new.end_index)
    old_kw, new_kw = old.power_kw[:length], new.power_kw[:length]
    differs = (old_kw != new_kw) & ~(np.isnan(old_kw) & np.isnan(new_kw))
    return old.start_s + int(np.append(differs, True).argmax()) * old.step_s


def _splice_signals(old: list[RegionalSignal], new: list[RegionalSignal], start_s: int) -> list[RegionalSignal]:
    """Join the slots of `old` before `start_s` with `new`, adding up the signals that share a key."""
    parts_by_key: dict[tuple[SignalKey, int], list[tuple[RegionalSignal, int]]] = {}
    for signal in old:
        if (length := min(start_s // signal.interval_s, signal.end_slot) - signal.first_slot) > 0:
            parts_by_key.setdefault((signal.key, signal.interval_s), []).append((signal, length))
    for signal in new:
        parts_by_key.setdefault((signal.key, signal.interval_s), []).append((signal, len(signal.counts)))
    signals = []
    for (key, interval_s), parts in sorted(parts_by_key.items(), key=operator.itemgetter(0)):
        first_slot = min(signal.first_slot for signal, _ in parts)
        slot_count = max(signal.first_slot + length for signal, length in parts) - first_slot
        totals, counts = np.zeros(slot_count, np.float32), np.zeros(slot_count, np.int32)
        for signal, length in parts:
            totals[signal.first_slot - first_slot :][:length] += signal.totals[:length]
            counts[signal.first_slot - first_slot :][:length] += signal.counts[:length]
        signals.append(RegionalSignal(key, interval_s, first_slot, totals, counts))
    return signals
