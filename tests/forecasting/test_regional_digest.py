"""Which signals the daily fits depend on."""

import numpy as np

from commonwatt.core.series import SiteInfo
from commonwatt.exchange.signals import RegionalSignal, SignalKey
from commonwatt.forecasting.neighbors.regional_mean import RegionalMean


def compute_digests(*cohorts):
    """Return the digests of days 2 and 3, for hourly cohorts given as (latitude, first slot, end slot)."""
    signals = [
        RegionalSignal(SignalKey("load", "", latitude, 8), 3600, start, np.ones(end - start), np.full(end - start, 5))
        for latitude, start, end in cohorts
    ]
    mean = RegionalMean(signals, SiteInfo("mean"))
    return mean.get_digest(2), mean.get_digest(3)


def test_a_cohort_that_forms_after_midnight_changes_only_later_days():
    original = compute_digests((47.0, 0, 50))
    regrouped = compute_digests((47.0, 0, 48), (46.9, 48, 50))
    assert regrouped[0] == original[0] and regrouped[1] != original[1]
    assert compute_digests((47.0, 0, 47), (46.9, 47, 50))[0] != original[0]
