"""The samples that keep a report on many sites quick. A report on few sites takes none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from commonwatt.evaluation.backtest_result import MAX_ORIGIN_LEAD_PAIRS

T = TypeVar("T")

MAX_UNSAMPLED_SITES = 20
RETRAINED_SITE_COUNT = 20
ABLATED_SITE_COUNT = 10
_TOTAL_ORIGIN_LEAD_PAIRS = 400_000
_MIN_ORIGINS, _MIN_ORIGIN_LEAD_PAIRS = 40, 2000
_GROUP_ORIGIN_STRIDE = 7
"""It has no common factor with the eight past origins of a day, so the sample rotates through the times of day."""


@dataclass(frozen=True)
class ReportSampling:
    site_count: int

    @property
    def is_active(self) -> bool:
        return self.site_count > MAX_UNSAMPLED_SITES

    @property
    def group_origin_stride(self) -> int:
        return _GROUP_ORIGIN_STRIDE if self.is_active else 1

    def count_test_pairs(self, horizon: int) -> int:
        """Return the maximum number of (origin, lead) pairs in a site's backtest."""
        if not self.is_active:
            return MAX_ORIGIN_LEAD_PAIRS
        pair_count = max(_TOTAL_ORIGIN_LEAD_PAIRS // self.site_count, _MIN_ORIGIN_LEAD_PAIRS, _MIN_ORIGINS * horizon)
        return min(pair_count, MAX_ORIGIN_LEAD_PAIRS)

    def select_retrained(self, candidates: Sequence[T]) -> list[T]:
        """Return a reproducible random sample of `candidates`, in their order."""
        indices = np.random.default_rng(0).permutation(len(candidates))[:RETRAINED_SITE_COUNT]
        return [candidates[index] for index in sorted(indices)]

    def select_ablated(self, ranked_names: Sequence[str]) -> set[str]:
        return set(list(dict.fromkeys(ranked_names))[: ABLATED_SITE_COUNT if self.is_active else None])
