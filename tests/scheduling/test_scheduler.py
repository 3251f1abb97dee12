"""The scheduler, with no Ray: by hand, and in simulated time."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.scheduling import Scenario, cases_of, lower_bound_s, with_our_scheduler
from raybench.scheduling.backlog import Backlog, DocumentBacklog
from raybench.scheduling.scheduler import Fail, GiveUp, Group, Scheduler, Send, SetAside, Start, Stop


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


def scheduler_with(nodes, *groups, items=10, **options):
    scheduler = Scheduler(**options)
    scheduler.set_nodes(nodes)
    for number, group in enumerate(groups):
        scheduler.add(group, [(f"job {number}", range(items))])
    return scheduler


def drive(scheduler, *, starts=lambda slot: True, crashes=lambda units: False, preempted=False):
    """Run to the end, with every event taking a second. Returns all the actions."""
    log = []
    for now in range(10_000):
        if not scheduler.busy:
            return log
        actions = scheduler.decide(now)
        log += actions
        for (slot,) in only(Start, actions):
            scheduler.started(slot, now + 1) if starts(slot) else scheduler.lost(slot, "no start")
        for slot, units in only(Send, actions):
            scheduler.lost(slot, "crash", preempted=preempted) if crashes(units) else scheduler.finished(
                slot, units, now
            )
    raise AssertionError("the scheduler never finished")


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 6), st.integers(1, 60))
def test_every_unit_is_done_once_whatever_crashes(seed, nodes, groups, documents):
    scenario = Scenario(nodes, 8, groups, 3, documents, capacity=4, node_losses_per_hour=5, crash_rate=0.01)

    outcome = with_our_scheduler(scenario, seed)

    assert not outcome.given_up and outcome.most_on_a_node <= 8
    assert len(outcome.done) == outcome.done.total() == groups * 3 * documents


def test_a_thousand_devices_stay_busy_while_nodes_are_lost():
    scenario = Scenario(documents=100, document_s=24, capacity=4, crash_rate=0.0005)

    outcome = with_our_scheduler(scenario, seed=0)

    assert set(outcome.done.values()) == {1} and len(outcome.done) == 40 * 30 * 100
    assert outcome.makespan_s < 1.1 * lower_bound_s(scenario, cases_of(scenario, 0))


def test_small_engines_do_not_starve_a_large_one():
    scheduler = scheduler_with({"a": 8}, *(Group(1, 4) for _ in range(30)))
    small = [slot for (slot,) in only(Start, scheduler.decide(0))]
    scheduler.add(Group(8, 4), [("large", range(4))])

    started = []
    for now, slot in enumerate(small, 1):
        scheduler.started(slot, now)
        while sends := only(Send, actions := scheduler.decide(now)):
            scheduler.finished(slot, sends[0].units, now)
        assert only(Stop, actions) == [Stop(slot)]
        started += [slot.group.devices for (slot,) in only(Start, actions)]

    assert (len(small), started) == (8, [8])


@pytest.mark.parametrize(("load_s", "joins"), [(10, True), (1000, False)])
def test_a_node_that_joins_is_used_only_if_that_repays_a_load(load_s, joins):
    scheduler = scheduler_with({"a": 1}, Group(1, 4), items=100)
    ((slot,),) = scheduler.decide(0)
    scheduler.started(slot, load_s)
    (send,) = scheduler.decide(load_s)
    scheduler.finished(slot, send.units, load_s + 8)
    assert bool(scheduler.unmet_demand(10)) == joins

    scheduler.set_nodes({"a": 1, "b": 1})

    assert [slot.node for (slot,) in only(Start, scheduler.decide(load_s + 8))] == ["b"] * joins


def test_a_node_that_fails_every_start_is_set_aside():
    scheduler = scheduler_with({"bad": 2, "good": 1}, Group(1, 1), Group(1, 1), items=200, engines=3)

    log = drive(scheduler, starts=lambda slot: slot.node != "bad")

    assert [action.node for action in only(SetAside, log)] == ["bad"]
    assert not only(Fail, log) and sum(len(send.units) for send in only(Send, log)) == 400


def test_a_case_that_starts_nowhere_fails_after_a_few_tries_and_blames_no_node():
    scheduler = scheduler_with({f"node {n}": 8 for n in range(100)}, Group(1, 1))

    log = drive(scheduler, starts=lambda slot: False)

    assert only(Fail, log) == [Fail(["job 0"], "no start")] and not only(SetAside, log)
    assert len(only(Start, log)) <= 15


def test_preemption_does_not_use_up_retries():
    fates = iter([True] * 10)
    scheduler = scheduler_with({"a": 1}, Group(1, 4), max_retries=1)
    assert not only(GiveUp | Fail, drive(scheduler, crashes=lambda units: next(fates, False), preempted=True))


def test_several_poisonous_documents_cost_only_themselves():
    poison = {3, 40, 41, 77}
    scheduler = scheduler_with({"a": 1}, Group(1, 8), items=100)

    log = drive(scheduler, crashes=lambda units: any(item in poison for _, item in units))

    assert {item for action in only(GiveUp, log) for _, item in action.units} == poison and not only(Fail, log)


def test_cases_that_share_work_get_each_document_together():
    scheduler = scheduler_with({"a": 1})
    scheduler.add(Group(1, 3, backlog=Backlog(3)), [(job, range(2)) for job in "abcd"])

    sent = [f"{job}{item}" for send in only(Send, drive(scheduler)) for job, item in send.units]

    assert sent == ["a0", "b0", "c0", "a1", "b1", "c1", "d0", "d1"]


def test_topping_an_engine_up_does_not_part_a_documents_cases():
    scheduler = scheduler_with({"a": 1})
    scheduler.add(Group(1, 2, backlog=Backlog(4)), [(job, range(9)) for job in "abcd"])
    ((slot,),) = scheduler.decide(0)
    scheduler.started(slot, 1)
    (first,) = scheduler.decide(1)

    scheduler.finished(slot, first.units[:1], 2)

    assert scheduler.decide(2) == [Send(slot, [(job, 1) for job in "abcd"])]


def sharing(capacity=4, shared_documents=2):
    return Group(1, capacity, backlog=DocumentBacklog(lambda item: item), shared_documents=shared_documents)


@settings(max_examples=30)
@given(st.integers(1, 4), st.lists(st.sets(st.integers(0, 11)), max_size=40), st.booleans())
def test_all_the_jobs_of_a_document_go_out_in_one_send_whatever_each_lacks(engines, lacking, preempt):
    scheduler, group = scheduler_with({"a": engines}, engines=engines), sharing()
    work = [("whole", range(12)), *((job, sorted(items)) for job, items in enumerate(lacking))]
    scheduler.add(group, work[:5])
    scheduler.add(group, work[5:])
    fates = iter([preempt and engines == 1])

    log = drive(scheduler, crashes=lambda units: next(fates, False), preempted=True)

    sends = [send.units for send in only(Send, log)][preempt and engines == 1 :]
    assert Counter(unit for units in sends for unit in units) == Counter((j, i) for j, items in work for i in items)
    # Only the very last documents can find more engines idle than there are documents left.
    parted = [item for item in range(12) if sum(any(i == item for _, i in units) for units in sends) > 1]
    assert len(parted) < engines


def test_an_engine_that_shares_work_is_kept_busy_by_whole_documents():
    scheduler, group = scheduler_with({"a": 1}), sharing(capacity=4, shared_documents=3)
    scheduler.add(group, [(job, range(20)) for job in range(500)])

    first = only(Send, drive(scheduler))[0]

    assert group.appetite == 1500 and Counter(item for _, item in first.units) == dict.fromkeys(range(6), 500)


@pytest.mark.parametrize(("documents", "sizes"), [(1, [25] * 4), (3, [50, 50, 100, 100]), (4, [100] * 4)])
def test_a_documents_jobs_are_split_only_where_an_engine_would_idle(documents, sizes):
    scheduler = scheduler_with({"a": 4}, engines=4)
    scheduler.add(sharing(), [(job, range(documents)) for job in range(100)])

    sends = only(Send, drive(scheduler))

    assert sorted(len(send.units) for send in sends) == sizes and len({send.slot for send in sends}) == 4


def test_a_warm_engine_waits_for_more_work_and_yields_to_another_group():
    first, second = Group(1, 4), Group(1, 4)
    scheduler = scheduler_with({"a": 1}, first)
    scheduler.keep_warm = True
    drive(scheduler)

    scheduler.add(first, [("more", range(3))])
    assert not only(Start | Stop, drive(scheduler))
    scheduler.add(second, [("other", range(3))])
    assert [(type(a), a.slot.group) for a in only(Start | Stop, drive(scheduler))] == [(Stop, first), (Start, second)]
