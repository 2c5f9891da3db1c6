"""The exchange protocol between the real coordinator loop and real participants, without a network."""

import math
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from exchange.cohort_signals import compute_cohort_signals
from exchange.loopback_exchange import (
    DEADLINE_S,
    LoopbackExchange,
    assert_equal_signals,
    make_rooftop,
    tabulate_signals,
)
from factories import FEEDER_INFO, START_S, generate_feeder_kw, make_series

from commonwatt.core.database import DatabaseError
from commonwatt.exchange.signal_store import RETENTION_DAYS, SignalBlock, SignalStore
from commonwatt.exchange.terms import get_signal_key
from commonwatt.privacy.exchange_sum import build_sum_spec
from commonwatt.privacy.secure_sum import compute_min_threshold
from commonwatt.protocol import decode_message
from commonwatt.protocol.exchange_messages import (
    FIRST_SUM_ROUND,
    OpenSumRequest,
    SlotRange,
    SumPlan,
    SumRules,
    SumSource,
    TermsRequest,
    pack_mask,
)
from commonwatt.protocol.messages import CohortRequest, ConfirmSurvivorsRequest, UnmaskRequest
from commonwatt.site.ledger import PrivacyLedger
from commonwatt.site.policy import PolicyViolationError

HOUR_COUNT = 5 * 24 + 11
"""The readings end at 11:00 UTC, so that the next terms are not zero."""
END_S = START_S + HOUR_COUNT * 3600
SUM_STEPS = ("open sum", "cohort", "terms", "confirm", "unmask")


class SimulatedCrash(BaseException):
    pass


@pytest.fixture
def exchange(tmp_path):
    with closing(LoopbackExchange(tmp_path)) as loopback_exchange:
        yield loopback_exchange


def add_rooftops(exchange, count, **options):
    """Add one participant per rooftop, and return the sites by owner."""
    sites = {f"p{index}": [make_rooftop(index, HOUR_COUNT)] for index in range(count)}
    for name, own_sites in sites.items():
        exchange.add_participant(name, own_sites, **options)
    return sites


def extend_readings(exchange, indices, extra_hours):
    for index in indices:
        exchange.set_sites(f"p{index}", [make_rooftop(index, HOUR_COUNT + extra_hours)])


def get_latest_counts(exchange, slot_count):
    (signal,) = exchange.store.read_signals()
    return list(signal.counts[-slot_count:])


def test_sums_equal_the_simulation_for_gaps_owners_kinds_and_a_newcomer(exchange):
    def make_sites(hour_count):
        sites = {f"p{index}": [make_rooftop(index, hour_count, slice(100 * index, 105 * index))] for index in range(7)}
        sites["p0"] += [make_rooftop(7, hour_count), replace(make_rooftop(8, hour_count), info=twin_info)]
        for index in range(3):
            info = replace(FEEDER_INFO, name=f"feeder{index}")
            sites[f"p{index}"].append(make_series(generate_feeder_kw(70, seed=index)[:hour_count], info))
        return sites

    twin_info = replace(make_rooftop(0, 1).info, name="twin")
    history_hours = 60 * 24 + 11
    for name, sites in make_sites(history_hours).items():
        exchange.add_participant(name, sites, owner=name.replace("p6", "p5"), min_owner_count=3)
    exchange.run_until_idle()
    for name, sites in (final_sites := make_sites(history_hours + 1)).items():
        exchange.set_sites(name, sites)
    exchange.run_until_idle()
    exchange.add_participant("newcomer", [])
    exchange.run_until_idle()

    final_sites["p5"] += final_sites.pop("p6")
    expected_signals = compute_cohort_signals(final_sites, 3)
    assert len({signal.key for signal in expected_signals}) >= 4
    for store in (exchange.store, exchange.replicas["p3"], exchange.replicas["newcomer"]):
        assert_equal_signals(store.read_signals(), expected_signals)


def test_interval_waits_for_online_contributors_until_the_deadline_and_is_never_reopened(exchange):
    add_rooftops(exchange, 6)
    exchange.invited.add("absent")
    exchange.run_until_idle(DEADLINE_S - 1)
    assert exchange.store.get_head().end_s == 0
    exchange.run_until_idle(1)
    assert exchange.store.get_head().end_s == END_S

    extend_readings(exchange, range(5), 1)
    exchange.run_until_idle(DEADLINE_S - 1)
    assert exchange.store.get_head().end_s == END_S
    exchange.run_until_idle(1)
    extend_readings(exchange, range(5), 2)  # p5 is behind, so this slot closes at once.
    exchange.run_until_idle()
    assert get_latest_counts(exchange, 3) == [6, 5, 5]

    extend_readings(exchange, range(6), 3)
    exchange.run_until_idle()
    exchange.offline.add("p0")
    extend_readings(exchange, range(1, 6), 4)
    exchange.run_until_idle()
    assert get_latest_counts(exchange, 5) == [6, 5, 5, 6, 5]


def test_slots_stay_open_while_owners_are_too_few(exchange):
    add_rooftops(exchange, 5)
    exchange.run_until_idle()
    extend_readings(exchange, range(5), 2)
    exchange.on_request = lambda site, request: site == "p0" and request.kind == "cohort"
    exchange.run_until_idle(10 * DEADLINE_S)
    assert exchange.store.get_head().end_s == END_S
    exchange.on_request = lambda site, request: False
    exchange.run_until_idle(DEADLINE_S)
    assert (exchange.store.get_head().end_s, get_latest_counts(exchange, 3)) == (END_S + 7200, [5, 5, 5])


@pytest.mark.parametrize("step", SUM_STEPS)
def test_crash_of_both_ends_in_any_step_loses_nothing_and_repeats_no_sum(exchange, step):
    sites = add_rooftops(exchange, 3, min_owner_count=3)

    def crash_before_last_reply(site, request):
        if (site, request.kind) == ("p2", step):
            raise SimulatedCrash

    exchange.on_request = crash_before_last_reply
    with pytest.raises(SimulatedCrash):
        exchange.run_until_idle()
    exchange.on_request = lambda site, request: False
    exchange.restart_coordinator()
    for name in ("p1", "p2"):
        exchange.restart_participant(name)
    exchange.run_until_idle()
    assert_equal_signals(exchange.replicas["p1"].read_signals(), compute_cohort_signals(sites, 3))
    distinct_inputs = {reply for reply in exchange.sent_replies if decode_message(reply[1]).kind == "masked"}
    assert sorted(site for site, _ in distinct_inputs) == list(sites)


@pytest.mark.parametrize(("step", "is_in_sum"), [("ask availability", False), ("terms", False), ("unmask", True)])
def test_sum_continues_without_a_participant_that_drops_out(exchange, step, is_in_sum):
    sites = add_rooftops(exchange, 6)
    exchange.on_request = lambda site, request: (site, request.kind) == ("p5", step)
    exchange.run_until_idle()
    (expected,) = compute_cohort_signals(dict(list(sites.items())[: 5 + is_in_sum]), 5)
    (actual,) = exchange.store.read_signals()
    assert_equal_signals([replace(actual, key=expected.key)], [expected])


def test_coordinator_that_lost_its_store_cannot_sum_a_slot_again(exchange):
    add_rooftops(exchange, 6)
    exchange.run_until_idle()
    history = tabulate_signals(exchange.replicas["p0"].read_signals())
    exchange.store.close()
    (exchange.directory / "hub" / "exchange.sqlite").unlink()
    exchange.restart_coordinator()
    extend_readings(exchange, range(6), 1)
    exchange.run_until_idle()
    assert len(tabulate_signals(exchange.store.read_signals())) == 1
    assert len(tabulate_signals(exchange.replicas["p0"].read_signals())) == len(history) + 1
    assert PrivacyLedger(exchange.directory / "p0").compute_spent_epsilon("site", 1e-5) == math.inf


def test_participant_with_an_unreachable_minimum_receives_but_does_not_contribute(exchange):
    sites = add_rooftops(exchange, 5)
    exchange.add_participant("strict", [make_rooftop(5, HOUR_COUNT)], min_owner_count=7)
    exchange.run_until_idle()
    (expected,), (actual,) = compute_cohort_signals(sites, 5), exchange.replicas["strict"].read_signals()
    assert_equal_signals([replace(actual, key=expected.key)], [expected])


def test_strict_participant_does_not_block_the_slots_that_miss_its_minimum(exchange):
    add_rooftops(exchange, 6)
    exchange.add_participant("p6", [make_rooftop(6, HOUR_COUNT)], min_owner_count=7)
    exchange.run_until_idle()
    extend_readings(exchange, range(1, 7), 1)
    exchange.run_until_idle(DEADLINE_S)
    assert get_latest_counts(exchange, 2) == [7, 5]


def test_policy_with_a_privacy_budget_declines_the_exchange(exchange):
    with pytest.raises(PolicyViolationError, match="--max-epsilon"):
        exchange.add_participant("private", [], max_epsilon=8)


def run_dishonest_sum(exchange, masks, members=None, survivors=None, min_owner_count=5, interval_s=3600, hour=-2):
    """Act as a coordinator for a plan with the slot masks `masks`. Return the step at which p0 declines, and why."""
    slot_count = len(masks["p0"])
    slots = SlotRange(interval_s=interval_s, first_slot=(END_S + hour * 3600) // interval_s, slot_count=slot_count)
    sources = [
        SumSource(
            participant=name, key=get_signal_key(make_rooftop(int(name[1]), 1).info), step_s=3600, mask=pack_mask(mask)
        )
        for name, mask in masks.items()
    ]
    plan = SumPlan(slots=slots, rules=SumRules(min_owner_count=min_owner_count, colluder_count=1), sources=sources)
    request = OpenSumRequest(round=FIRST_SUM_ROUND + len(list(exchange.sent_replies)), plan=plan)
    exchange.sent_replies.append(request)
    members, number = members or list(masks), request.round
    threshold = min(compute_min_threshold(members, exchange.roster, build_sum_spec(request), 2), len(members))
    survivors, replies = survivors or members, {}
    request_builders = (
        lambda _: request,
        lambda _: CohortRequest(round=number, threshold=threshold, roster=exchange.roster, keys=replies),
        lambda site: TermsRequest(
            round=number, sealed={peer: reply.sealed[site] for peer, reply in replies.items() if peer != site}
        ),
        lambda _: ConfirmSurvivorsRequest(round=number, survivors=survivors),
        lambda _: UnmaskRequest(round=number, signatures={site: replies[site].signature for site in survivors}),
    )
    for step, build_request in zip(SUM_STEPS, request_builders, strict=True):
        replies = {site: exchange.call(site, build_request(site)) for site in members}
        if replies["p0"].kind == "decline":
            assert exchange.call("p0", UnmaskRequest(round=number, signatures={})).kind == "decline"
            return step, replies["p0"].reason
    return None, ""


FIVE = {f"p{index}": [1, 1] for index in range(5)}


@pytest.mark.parametrize(
    ("options", "expected_step", "expected_reason"),
    [
        ({"masks": FIVE}, None, ""),
        ({"masks": FIVE, "min_owner_count": 4}, "open sum", "its policy requires"),
        ({"masks": FIVE, "hour": -1}, "open sum", "has no term"),
        ({"masks": FIVE | {"p4": [1, 0]}}, "terms", "1 slots of the sum have too few owners"),
        ({"masks": FIVE | {"p4": [1, 0], "p5": [0, 1]}, "members": list(FIVE)}, "cohort", "not the participants"),
        ({"masks": FIVE | {"p4": [1, 0], "p5": [1, 1]}, "survivors": list(FIVE)}, "confirm", "too few owners"),
        ({"masks": FIVE | {"p4": [1, 0], "p6": [0, 1]}}, "terms", "too few owners"),
        ({"masks": FIVE, "interval_s": 900}, "open sum", "has no term"),
    ],
    ids=["honest", "low minimum", "no data", "sparse slot", "absent member", "dropout", "same owner", "repeated"],
)
def test_participant_enforces_its_minimum_in_every_slot(exchange, options, expected_step, expected_reason):
    for index in range(7):
        exchange.add_participant(f"p{index}", [make_rooftop(index, HOUR_COUNT)], owner=f"owner{index % 6}")
    step, reason = run_dishonest_sum(exchange, **options)
    assert step == expected_step
    assert expected_reason in reason


def test_summed_slot_is_refused_after_a_restart_and_under_another_interval_or_name(exchange):
    add_rooftops(exchange, 6)
    assert run_dishonest_sum(exchange, FIVE) == (None, "")
    exchange.restart_participant("p0")
    overlapping_cohort = FIVE | {"p5": [1, 1]}
    assert run_dishonest_sum(exchange, overlapping_cohort)[0] == "open sum"
    assert run_dishonest_sum(exchange, dict.fromkeys(FIVE, (0, 1)), interval_s=1800)[0] == "open sum"
    series = make_rooftop(0, HOUR_COUNT)
    exchange.restart_participant("p0")
    exchange.set_sites("p0", [replace(series, info=replace(series.info, name="renamed"))])
    assert run_dishonest_sum(exchange, overlapping_cohort)[0] == "open sum"
    assert run_dishonest_sum(exchange, overlapping_cohort, hour=-4) == (None, "")


def test_pinned_roster_is_enforced(exchange):
    add_rooftops(exchange, 5, roster="00000")
    assert run_dishonest_sum(exchange, FIVE)[0] == "cohort"


def test_signal_store_drops_old_days_and_rejects_other_versions(tmp_path):
    key, values = get_signal_key(FEEDER_INFO), {"totals": np.ones(24, np.float32), "counts": np.full(24, 5, np.uint32)}
    blocks = [
        SignalBlock(key=key, interval_s=3600, day=day, revision=revision, **values)
        for revision, day in enumerate([20_000, 20_001, 20_001 + RETENTION_DAYS], 1)
    ]
    with closing(SignalStore(tmp_path / "signals.sqlite")) as store:
        assert store.replicate_blocks("hub", 1, blocks[1:]) == 0
        assert store.replicate_blocks("hub", 0, blocks) == 3
        (signal,) = store.read_signals()
    assert (signal.first_slot, signal.counts.sum()) == (20_001 * 24, 2 * 24 * 5)
    with closing(sqlite3.connect(tmp_path / "signals.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(DatabaseError, match="newer release"):
        SignalStore(tmp_path / "signals.sqlite")
