"""The scheduler, with no Ray: by hand, and in simulated time."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.scheduling import Scenario, cases_of, lower_bound_s, with_our_scheduler
from raybench.scheduling.actions import Fail, GiveUp, Send, SetAside, Start, Stop
from raybench.scheduling.backlog import DocumentBacklog
from raybench.scheduling.scheduler import Scheduler
from raybench.scheduling.workload import Workload


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


def scheduler_with(nodes, *workloads, items=10, **options):
    scheduler = Scheduler(**options)
    scheduler.set_nodes(nodes)
    for number, workload in enumerate(workloads):
        scheduler.add(workload, [(f"job {number}", range(items))])
    return scheduler


def drive(scheduler, *, starts=lambda engine: True, crashes=lambda units: False, excused=False):
    """Run to the end, with every event taking a second. Returns all the actions."""
    log = []
    for now in range(10_000):
        if not scheduler.busy:
            return log
        actions = scheduler.decide(now)
        log += actions
        for (engine,) in only(Start, actions):
            scheduler.started(engine, now + 1) if starts(engine) else scheduler.lost(engine, "no start")
        for engine, units in only(Send, actions):
            scheduler.lost(engine, "crash", excused=excused) if crashes(units) else scheduler.finished(
                engine, units, now
            )
    raise AssertionError("the scheduler never finished")


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 6), st.integers(1, 60))
def test_every_unit_is_done_once_whatever_crashes(seed, nodes, workloads, documents):
    scenario = Scenario(nodes, 8, workloads, 3, documents, capacity=4, node_losses_per_hour=5, crash_rate=0.01)

    outcome = with_our_scheduler(scenario, seed)

    assert not outcome.given_up and outcome.most_on_a_node <= 8
    assert len(outcome.done) == outcome.done.total() == workloads * 3 * documents


def test_a_thousand_devices_stay_busy_while_nodes_are_lost():
    scenario = Scenario(documents=100, document_s=24, capacity=4, crash_rate=0.0005)

    outcome = with_our_scheduler(scenario, seed=0)

    assert set(outcome.done.values()) == {1} and len(outcome.done) == 40 * 30 * 100
    assert outcome.makespan_s < 1.1 * lower_bound_s(scenario, cases_of(scenario, 0))


def test_small_engines_do_not_starve_a_large_one():
    scheduler = scheduler_with({"a": 8}, *(Workload(1, 4) for _ in range(30)))
    small = [engine for (engine,) in only(Start, scheduler.decide(0))]
    scheduler.add(Workload(8, 4), [("large", range(4))])

    started = []
    for now, engine in enumerate(small, 1):
        scheduler.started(engine, now)
        while sends := only(Send, actions := scheduler.decide(now)):
            scheduler.finished(engine, sends[0].units, now)
        assert only(Stop, actions) == [Stop(engine)]
        started += [engine.workload.devices for (engine,) in only(Start, actions)]

    assert (len(small), started) == (8, [8])


@pytest.mark.parametrize(("load_s", "joins"), [(10, True), (1000, False)])
def test_a_node_that_joins_is_used_only_if_that_repays_a_load(load_s, joins):
    scheduler = scheduler_with({"a": 1}, Workload(1, 4), items=100)
    ((engine,),) = scheduler.decide(0)
    scheduler.started(engine, load_s)
    (send,) = scheduler.decide(load_s)
    scheduler.finished(engine, send.units, load_s + 8)
    assert bool(scheduler.unmet_demand(10)) == joins

    scheduler.set_nodes({"a": 1, "b": 1})

    assert [engine.node for (engine,) in only(Start, scheduler.decide(load_s + 8))] == ["b"] * joins


def test_a_node_that_fails_every_start_is_set_aside():
    scheduler = scheduler_with({"bad": 2, "good": 1}, Workload(1, 1), Workload(1, 1), items=200, engines=3)

    log = drive(scheduler, starts=lambda engine: engine.node != "bad")

    assert [action.node for action in only(SetAside, log)] == ["bad"]
    assert not only(Fail, log) and sum(len(send.units) for send in only(Send, log)) == 400


def test_a_case_that_starts_nowhere_fails_after_a_few_tries_and_blames_no_node():
    scheduler = scheduler_with({f"node {n}": 8 for n in range(100)}, Workload(1, 1))

    log = drive(scheduler, starts=lambda engine: False)

    assert only(Fail, log) == [Fail(["job 0"], "no start")] and not only(SetAside, log)
    assert len(only(Start, log)) <= 15


def test_preemption_does_not_use_up_retries():
    fates = iter([True] * 10)
    scheduler = scheduler_with({"a": 1}, Workload(1, 4), max_retries=1)
    assert not only(GiveUp | Fail, drive(scheduler, crashes=lambda units: next(fates, False), excused=True))


def test_several_poisonous_documents_cost_only_themselves():
    poison = {3, 40, 41, 77}
    scheduler = scheduler_with({"a": 1}, Workload(1, 8), items=100)

    log = drive(scheduler, crashes=lambda units: any(item in poison for _, item in units))

    assert {item for action in only(GiveUp, log) for _, item in action.units} == poison and not only(Fail, log)


def test_jobs_that_share_no_work_finish_in_order():
    scheduler = scheduler_with({"a": 1})
    scheduler.add(Workload(1, 3), [(job, range(2)) for job in "abcd"])

    sent = [f"{job}{item}" for send in only(Send, drive(scheduler)) for job, item in send.units]

    assert sent == ["a0", "a1", "b0", "b1", "c0", "c1", "d0", "d1"]


def sharing(capacity=4, shared_documents=2):
    return Workload(1, capacity, backlog=DocumentBacklog(lambda item: item), shared_documents=shared_documents)


@settings(max_examples=30)
@given(st.integers(1, 4), st.lists(st.sets(st.integers(0, 11)), max_size=40), st.booleans())
def test_all_the_jobs_of_a_document_go_out_in_one_send_whatever_each_lacks(engines, lacking, preempt):
    scheduler, workload = scheduler_with({"a": engines}, engines=engines), sharing()
    work = [("whole", range(12)), *((job, sorted(items)) for job, items in enumerate(lacking))]
    scheduler.add(workload, work[:5])
    scheduler.add(workload, work[5:])
    fates = iter([preempt and engines == 1])

    log = drive(scheduler, crashes=lambda units: next(fates, False), excused=True)

    sends = [send.units for send in only(Send, log)][preempt and engines == 1 :]
    assert Counter(unit for units in sends for unit in units) == Counter((j, i) for j, items in work for i in items)
    # Only the very last documents can find more engines idle than there are documents left.
    parted = [item for item in range(12) if sum(any(i == item for _, i in units) for units in sends) > 1]
    assert len(parted) < engines


def test_after_one_crash_a_documents_jobs_stay_together_and_a_guilty_job_is_still_found():
    def run(crashes):
        scheduler = scheduler_with({"a": 1})
        scheduler.add(sharing(), [(job, range(6)) for job in "abc"])
        return drive(scheduler, crashes=crashes)

    fates = iter([True])
    by_chance = run(lambda units: next(fates, False))
    guilty = run(lambda units: any(job == "b" for job, _ in units))

    assert all(set(Counter(item for _, item in send.units).values()) == {3} for send in only(Send, by_chance))
    assert [action.jobs for action in only(Fail, guilty)] == [["b"]]
    assert {job for action in only(GiveUp, guilty) for job, _ in action.units} <= {"b"}


def test_an_engine_that_shares_work_is_kept_busy_by_whole_documents():
    scheduler, workload = scheduler_with({"a": 1}), sharing(capacity=4, shared_documents=3)
    scheduler.add(workload, [(job, range(20)) for job in range(500)])

    first = only(Send, drive(scheduler))[0]

    assert workload.appetite == 1500 and Counter(item for _, item in first.units) == dict.fromkeys(range(6), 500)


@pytest.mark.parametrize(("documents", "sizes"), [(1, [25] * 4), (3, [50, 50, 100, 100]), (4, [100] * 4)])
def test_a_documents_jobs_are_split_only_where_an_engine_would_idle(documents, sizes):
    scheduler = scheduler_with({"a": 4}, engines=4)
    scheduler.add(sharing(), [(job, range(documents)) for job in range(100)])

    sends = only(Send, drive(scheduler))

    assert sorted(len(send.units) for send in sends) == sizes and len({send.engine for send in sends}) == 4


@pytest.mark.parametrize("keep_warm", [False, True])
def test_workloads_take_turns_at_one_server_and_hold_up_no_other(keep_warm):
    names = ["url", "url", "other url", None, "url"]
    scheduler = scheduler_with({"a": 8}, *(Workload(1, 4, max_engines=1, exclusive=name) for name in names))
    scheduler.keep_warm = keep_warm
    running, most = Counter(), Counter()

    log = drive(scheduler)

    for action in only(Start | Stop, log):
        running[action.engine.workload.exclusive] += 1 if isinstance(action, Start) else -1
        most |= running + Counter(total=running.total())
    assert most == {"url": 1, "other url": 1, None: 1, "total": 3}
    assert sum(len(send.units) for send in only(Send, log)) == 50


@pytest.mark.parametrize("max_retries", [0, 1, 3])
def test_a_job_that_crashes_engines_costs_its_batch_mates_nothing_however_few_the_retries(max_retries):
    scheduler = scheduler_with({"a": 1}, max_retries=max_retries)
    scheduler.add(sharing(8), [(job, range(6)) for job in ("good", "bad", "fine")])

    log = drive(scheduler, crashes=lambda units: any(job == "bad" for job, _ in units))

    spoilt = [job for action in only(GiveUp, log) for job, _ in action.units]
    assert {*spoilt, *(job for action in only(Fail, log) for job in action.jobs)} == {"bad"}


def test_a_warm_engine_waits_for_more_work_and_yields_to_another_workload():
    first, second = Workload(1, 4), Workload(1, 4)
    scheduler = scheduler_with({"a": 1}, first)
    scheduler.keep_warm = True
    drive(scheduler)

    scheduler.add(first, [("more", range(3))])
    assert not only(Start | Stop, drive(scheduler))
    scheduler.add(second, [("other", range(3))])
    assert [(type(a), a.engine.workload) for a in only(Start | Stop, drive(scheduler))] == [
        (Stop, first),
        (Start, second),
    ]


def test_winding_down_finishes_what_is_in_flight_and_hands_out_nothing_that_a_lost_engine_had():
    scheduler = scheduler_with({"a": 2}, Workload(1, 2), items=100, engines=2)
    first, second = (engine for (engine,) in scheduler.decide(0))
    for engine in (first, second):
        scheduler.started(engine, 1)
    sent = dict(scheduler.decide(1))

    scheduler.wind_down()
    scheduler.lost(second, "its node has gone", excused=True)
    assert (scheduler.decide(2), scheduler.busy) == ([], True)
    scheduler.finished(first, sent[first], 3)

    assert (scheduler.decide(3), scheduler.busy) == ([Stop(first)], False)


def test_a_thrifty_scheduler_keeps_an_idle_engine_for_as_long_as_it_took_to_load():
    scheduler = scheduler_with({"a": 1}, Workload(1, 4), items=2)
    scheduler.keep_warm = scheduler.is_thrifty = True
    ((engine,),) = scheduler.decide(0)
    scheduler.started(engine, 60)
    (send,) = scheduler.decide(60)
    scheduler.finished(engine, send.units, 100)

    assert [scheduler.decide(now) for now in (100, 159, 161)] == [[], [], [Stop(engine)]]
