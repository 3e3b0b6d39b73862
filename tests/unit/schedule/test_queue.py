import random

import pytest

from tests.helpers.schedule import CALL, COMMAND, Bench


def test_priority_comes_before_age():
    bench = Bench(1)
    first, low, high = bench.start(), bench.submit(), bench.submit(priority=1)
    assert bench.finish(first) == [high]
    assert bench.finish(high) == [low]


def test_nothing_passes_under_fcfs():
    bench = Bench(queue="fcfs")
    first, wide, small = bench.start(timeout=100), bench.submit(8), bench.submit(timeout=1)
    assert bench.plan() == []
    assert bench.reason(small) == "waiting its turn for 1 node"
    assert bench.finish(first) == [wide]


def test_with_limits_a_job_passes_only_if_it_cannot_delay_the_head():
    bench = Bench()
    first, wide = bench.start(4, timeout=100), bench.submit(7)
    bench.submit(2, timeout=101), bench.submit(2)
    short, spare, _ = bench.submit(2, timeout=99), bench.submit(1), bench.submit(1)
    assert bench.plan() == [short, spare]
    assert bench.finish(short) == []
    assert bench.finish(first) == [wide]


def test_without_limits_jobs_pass_while_an_older_one_blocks_the_head_anyway():
    bench = Bench(2)
    elder, wide, passing, late = bench.start(), bench.submit(2), bench.submit(), bench.submit()
    assert bench.plan() == [passing]
    assert bench.finish(elder) == []
    assert bench.finish(passing) == [wide]
    assert bench.finish(wide) == [late]


def test_a_lower_priority_never_gambles_with_the_heads_start():
    bench = Bench()
    bench.start(), bench.submit(8, priority=1), bench.submit()
    assert bench.plan() == []


def test_a_job_that_has_waited_long_yields_for_a_quarter_as_long_to_jobs_as_old():
    bench = Bench(2)
    blocker = bench.start(2)
    first, wide, *peers = bench.submit(), bench.submit(2), bench.submit(), bench.submit(), bench.submit()
    bench.now = 100
    assert bench.finish(blocker) == [first, peers[0]]
    bench.now = 124
    assert bench.finish(first) == [peers[1]]
    bench.now = 126
    assert bench.finish(peers[0]) == []
    assert bench.finish(peers[1]) == [wide]


def test_jobs_pass_on_other_nodes_than_those_that_the_head_names():
    bench = Bench()
    bench.start(1, on="000", timeout=10), bench.submit(4, on="0**")
    assert bench.where(bench.start(2)) == "11*"


@pytest.mark.parametrize("allocator", ["auto", "gray", "buddy"])
@pytest.mark.parametrize("limits", [[None], [10.0], [None, 10.0, 1000.0]])
@pytest.mark.parametrize("wide", [{"ranks": 8}, {"ranks": 4, "on": "*1*"}, {"ranks": 2, "gpus": 1}])
def test_a_wide_job_starts_among_an_endless_stream_of_small_ones(allocator, limits, wide):
    bench, draws, ends, job = Bench(allocator=allocator, gpus=2), random.Random(5), {}, None
    while job is None or bench.state(job) == "queued":
        while bench.run_state.counts["queued"] < 6:
            bench.submit(draws.choice([1, 2]), timeout=draws.choice(limits), gpus=int(draws.random() < 0.2))
        if job is None and bench.now > 50:
            job = bench.submit(**wide)
        bench.plan()
        for running in bench.run_state.running:
            ends.setdefault(running, bench.now + draws.uniform(1, 10))
        bench.now = ends.pop(first := min(ends, key=ends.get))
        bench.finish(first)
        assert bench.now < 150


def batches(bench):
    return [list(bench.grants[first].jobs) for first in bench.plan()]


def test_shuffled_sizes_still_form_batches():
    bench, draws = Bench(), random.Random(6)
    jobs = [bench.submit(draws.choice([1, 2, 4, 8]), CALL, name=str(at)) for at in range(4000)]
    runs, grants = bench.core.plan(0.0), 0
    while runs:
        grant, grants = runs.pop(0).grant, grants + 1
        assert len(grant.jobs) <= 256
        assert {bench.run_state.jobs[job].options.ranks for job in grant.jobs} == {len(grant.nodes)}
        for job in list(grant.jobs):
            bench.core.finished(0.0, grant.id, job, "done")
        bench.core.release(0.0, grant.id)
        runs += bench.core.plan(0.0)
    assert bench.run_state.counts == {"done": len(jobs)}
    assert grants < 200


def test_under_fcfs_a_batch_stops_at_another_kind():
    bench = Bench(1, queue="fcfs")
    for task in (CALL, CALL, COMMAND, CALL):
        bench.submit(task=task)
    assert batches(bench) == [[1, 2]]


@pytest.mark.parametrize(
    "odd", [{"fresh": True}, {"stdin": "in"}, {"launcher": ("gdb",)}, {"cwd": "x"}, {"env": (("A", "1"),)}]
)
def test_only_like_jobs_share_a_batch(odd):
    bench = Bench(1)
    bench.submit(task=CALL), bench.submit(task=CALL, **odd), bench.submit(task=CALL, timeout=5, retries=1)
    assert batches(bench) == [[1, 3]]


def test_a_short_queue_is_shared_among_the_nodes():
    bench = Bench()
    for _ in range(9):
        bench.submit(task=CALL)
    assert sorted(map(len, batches(bench))) == [1] * 7 + [2]


def test_jobs_given_back_keep_their_places_and_batches_follow_how_long_jobs_take():
    bench = Bench(1)
    for _ in range(1000):
        bench.submit(task=CALL)
    ((first, *rest),) = batches(bench)
    assert len(rest) == 255
    bench.core.give_back(0.0, bench.grants[first].id, bench.grants[first].jobs)
    bench.now = 1.0
    assert bench.finish(first) == [2]
    assert bench.grants[2].jobs == [2]
    bench.now = 1.001
    assert bench.finish(2) == [3]
    assert bench.grants[3].jobs == list(range(3, 53))


def test_the_jobs_behind_a_long_one_are_spread_over_the_nodes_in_case_they_are_long_too():
    bench = Bench(4)
    for _ in range(40):
        bench.submit(task=CALL)
    (long, *rest), *others = batches(bench)
    bench.core.give_back(0.0, bench.grants[long].id, rest)
    for batch in others:
        for job in batch[:-1]:
            bench.core.finished(0.0, bench.grants[job].id, job, "done")
        assert [bench.grants[job].jobs for job in bench.finish(batch[-1])] == [[rest.pop(0)]]
