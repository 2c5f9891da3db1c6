"""Cohort planning and terms: the rules that the privacy of the exchange rests on."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from exchange.cohort_signals import compute_cohort_signals
from factories import FEEDER_INFO, ROOFTOP_INFO, START_S, generate_feeder_kw, generate_rooftop_kw, make_series
from hypothesis import given, settings
from hypothesis import strategies as st

from commonwatt.exchange.cohorts import Source, compute_source_weights, find_regions, plan_sums
from commonwatt.exchange.signals import SignalKey, average_into_slots
from commonwatt.exchange.terms import compute_source_terms, get_signal_key

FIRST_SLOT = START_S // 3600


def make_source(owner, latitude=48.0, longitude=11.0, kind="pv"):
    return Source(SignalKey(kind, "", latitude, longitude), owner, owner, 1800)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(5, 40), st.floats(0.3, 1))
def test_sums_are_disjoint_complete_and_meet_the_minimum(seed, source_count, availability):
    rng = np.random.default_rng(seed)
    owners = [*range(5), *rng.integers(0, source_count, source_count - 5)]
    (region,) = find_regions([make_source(str(owner), *rng.uniform(48, 48.3, 2)) for owner in owners], 5)
    owners = np.array([source.owner for source in region.sources])
    is_available = rng.random((source_count, 30)) < availability
    use_counts = np.zeros(is_available.shape, int)
    for planned in plan_sums(region, is_available, 5):
        cells = np.ix_(planned.source_indices, planned.slot_indices)
        use_counts[cells] += is_available[cells]
        assert all(len(set(owners[planned.source_indices][column])) >= 5 for column in is_available[cells].T)
    has_quorum = np.array([len(set(owners[column])) >= 5 for column in is_available.T])
    np.testing.assert_array_equal(use_counts, is_available & has_quorum)


def test_cohorts_follow_geography_and_merge_when_a_site_is_missing():
    (region,) = find_regions([make_source(f"{index}", longitude=11 + 0.4 * (index % 2)) for index in range(10)], 5)
    is_available = np.ones((10, 2), bool)
    is_available[0, 1] = False
    sums = {planned.key.longitude: planned.slot_indices.tolist() for planned in plan_sums(region, is_available, 5)}
    assert sums == {11.0: [0], 11.4: [0], 11.2: [1]}


def test_regions_separate_kinds_and_distant_sites_and_count_owners():
    munich = [make_source(f"munich {index}") for index in range(5)]
    sydney = [make_source(f"sydney {index}", -33.9, 151.2) for index in range(4)]
    loads = [make_source("utility", 48 + index / 50, kind="load") for index in range(9)]
    assert [region.sources for region in find_regions(munich + sydney + loads, 5)] == [tuple(munich)]


def test_each_owner_has_unit_weight():
    weights, owner_counts = compute_source_weights(["a", "b", "a"], np.array([[1, 1], [1, 0], [1, 0]], bool))
    assert weights.tolist() == [[0.5, 1], [1, 0], [0.5, 0]] and owner_counts.tolist() == [2, 1]


def test_key_is_rounded_and_falls_back_to_the_group():
    assert get_signal_key(replace(ROOFTOP_INFO, latitude=48.1371, longitude=11.5754)) == SignalKey(
        "pv", "", 48.14, 11.58
    )
    assert get_signal_key(replace(FEEDER_INFO, group="north")) == SignalKey("load", "group north")


def test_slots_use_only_readings_that_have_ended():
    values = np.array([1.0, 2, np.nan, 4])
    np.testing.assert_array_equal(average_into_slots(values, 0, 900, 1800, range(3)), [1.5, 4, np.nan])
    np.testing.assert_array_equal(average_into_slots(values, 0, 3600, 1800, range(5)), [np.nan, 1, 1, 2, 2])


def test_hourly_site_has_no_repeated_term_in_half_hour_slots():
    slots = range(2 * FIRST_SLOT + 200, 2 * FIRST_SLOT + 206)
    terms = compute_source_terms([make_series(generate_feeder_kw(10))], 1800, slots)
    assert np.isnan(terms).tolist() == [True, False] * 3


def test_pv_term_is_a_share_of_the_stated_or_estimated_capacity():
    power_kw = generate_rooftop_kw(70)
    power_kw[2 * 24 + 12] = 12
    slots = range(FIRST_SLOT, FIRST_SLOT + 70 * 24)
    terms = compute_source_terms([make_series(power_kw, ROOFTOP_INFO)], 3600, slots)
    np.testing.assert_allclose(terms[72:], power_kw[72:] / 10, atol=1e-6)
    terms = compute_source_terms([make_series(power_kw, replace(ROOFTOP_INFO, capacity_kw=None))], 3600, slots)
    peak_kw = pd.Series(power_kw.reshape(70, 24).max(1)).rolling(56, min_periods=3).max().shift().repeat(24)
    np.testing.assert_allclose(terms, 0.8 * power_kw / peak_kw, atol=1e-6)


def test_load_term_is_causal_bounded_and_independent_of_the_unit():
    power_kw, slots = generate_feeder_kw(20), range(FIRST_SLOT, FIRST_SLOT + 480)
    terms = compute_source_terms([make_series(power_kw)], 3600, slots)
    changed_kw = 1000 * np.where(np.arange(480) < 400, power_kw, 1e6)
    changed = compute_source_terms([make_series(changed_kw)], 3600, slots)
    np.testing.assert_allclose(changed[:400], terms[:400], atol=1e-4)
    assert np.nanstd(terms) == pytest.approx(3, rel=0.1) and changed[400] == 10


def test_signal_is_the_mean_over_owners():
    sites = [make_series(generate_feeder_kw(10, seed=seed)) for seed in range(7)]
    (signal,) = compute_cohort_signals({"fleet": sites[:3]} | {str(index): [sites[index]] for index in range(3, 7)}, 5)
    terms = [compute_source_terms([series], 3600, range(signal.first_slot, signal.end_slot)) for series in sites]
    np.testing.assert_allclose(signal.totals, np.mean(terms[:3], axis=0) + np.sum(terms[3:], axis=0), atol=1e-5)
    assert set(signal.counts) == {5} and signal.end_slot == FIRST_SLOT + 240
