from exchange.cohort_signals import compute_cohort_signals
from exchange.loopback_exchange import assert_equal_signals, make_rooftop

from commonwatt.exchange import incremental
from commonwatt.exchange.incremental import IncrementalCohortSignals, TermCache


def test_updates_equal_a_full_computation_and_recompute_only_a_site_whose_past_changed(monkeypatch):
    computed_sites, compute_site_terms = [], incremental.compute_site_terms

    def record_and_compute(all_series):
        computed_sites.extend(series.info.name for series in all_series)
        return compute_site_terms(all_series)

    monkeypatch.setattr(incremental, "compute_site_terms", record_and_compute)
    signals = IncrementalCohortSignals(3, TermCache())
    sites = {f"p{index}": [make_rooftop(index, 250)] for index in range(6)}
    assert_equal_signals(signals.update_signals(sites), compute_cohort_signals(sites, 3))
    changes = [(index, 252, slice(0)) for index in range(6)]  # New readings: one cohort, then two.
    changes += [(0, 252, slice(130, 140)), (1, 200, slice(0)), (6, 252, slice(0))]  # A gap, a deletion, a new site.
    for change_number, (index, hour_count, missing) in enumerate(changes):
        computed_sites.clear()
        sites[f"p{index}"] = [make_rooftop(index, hour_count, missing)]
        assert_equal_signals(signals.update_signals(sites), compute_cohort_signals(sites, 3))
        assert computed_sites == ([] if change_number < 6 else [f"roof{index}"])
