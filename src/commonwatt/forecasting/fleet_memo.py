"""What successive forecasts of one run's sites can reuse."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from commonwatt.exchange.incremental import IncrementalCohortSignals, TermCache
from commonwatt.forecasting.neighbors.regional_mean import RegionalMean
from commonwatt.forecasting.site_memo import SiteMemo


class FleetMemo:
    def __init__(self) -> None:
        self.by_site: dict[str, SiteMemo] = defaultdict(SiteMemo)
        self.term_cache = TermCache()
        self._means: dict[tuple[str, str], RegionalMean] = {}
        """By the first site that uses each, and its kind."""
        self._signals_by_min_cohort: dict[int, IncrementalCohortSignals] = {}

    def get_cohort_signals(self, min_owner_count: int) -> IncrementalCohortSignals:
        return self._signals_by_min_cohort.setdefault(
            min_owner_count, IncrementalCohortSignals(min_owner_count, self.term_cache)
        )

    def reuse_mean_forecasts(self, means_by_site: Mapping[str, Sequence[RegionalMean]]) -> None:
        """Give each of the sites' new means the forecasts of the mean that preceded it."""
        first_sites = {mean: name for name, means in reversed(list(means_by_site.items())) for mean in means}
        earlier_means, self._means = self._means, {(name, mean.kind): mean for mean, name in first_sites.items()}
        for key in earlier_means.keys() & self._means.keys():
            self._means[key].reuse_forecasts(earlier_means[key])
