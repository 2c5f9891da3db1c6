"""The exchange's signals from whole series, as the oracle for the incremental and the deployed ones."""

from commonwatt.exchange.simulation import group_all_sources, sum_sources


def compute_cohort_signals(sites_by_owner, min_owner_count):
    return sum_sources(group_all_sources(sites_by_owner), min_owner_count)
