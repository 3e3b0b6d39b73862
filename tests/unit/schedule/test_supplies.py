"""Memory and fractions of GPUs in the scheduler."""

import random

import pytest

from hcrt.client.options import make_options
from hcrt.errors import Refused
from hcrt.schedule.records import Options
from tests.helpers.schedule import Bench

GIB = 1 << 30


def test_a_job_goes_to_a_machine_that_has_its_memory_or_spreads_over_several():
    bench = Bench(8, machines=2, memory=8 * GIB)
    first = bench.start(memory=6 * GIB)
    second = bench.start(memory=3 * GIB)
    assert [bench.sites[bench.grants[job].nodes[0]].machine for job in (first, second)] == ["m0", "m1"]
    wide = bench.start(3, memory=2 * GIB)
    assert sorted(bench.sites[node].machine for node in bench.grants[wide].nodes) == ["m0", "m1", "m1"]
    waiting = bench.submit(memory=2 * GIB)
    assert bench.plan() == []
    assert bench.reason(waiting) == "waiting its turn for 1 node and 2 GiB of memory"
    assert bench.finish(second) == [waiting]


def test_backfilling_takes_only_memory_that_the_head_will_not_need():
    bench = Bench(8, memory=10 * GIB)
    running = bench.start(memory=5 * GIB, timeout=100)
    head = bench.submit(memory=8 * GIB)
    too_large = bench.submit(memory=3 * GIB)
    spare, in_time = bench.submit(memory=2 * GIB), bench.submit(memory=3 * GIB, timeout=50)
    assert bench.plan() == [spare, in_time]
    assert bench.finish(in_time) == []
    assert bench.finish(running) == [head]
    assert bench.finish(head) == [too_large]


@pytest.mark.parametrize("limit", [None, 30.0])
def test_a_job_that_needs_all_the_memory_starts_however_many_small_ones_follow(limit):
    bench, draws, running, large = Bench(8, memory=8 * GIB), random.Random(3), [], None
    for step in range(300):
        bench.now += 1
        bench.submit(memory=draws.randint(1, 3) * GIB, timeout=limit)
        large = bench.submit(memory=8 * GIB) if step == 10 else large
        running += bench.plan()
        if len(running) > 1 or step % 3 == 0:
            running += bench.finish(running.pop(0))
    assert bench.state(large) == "done"


def test_fractions_fill_one_gpu_before_the_next():
    bench = Bench(8, gpus=2)
    thirds = [bench.start(gpus=1 / 3) for _ in range(3)]
    assert {bench.grants[job].gpus for job in thirds} == {(("0",),)}
    assert bench.grants[bench.start(2, gpus=0.5)].gpus == (("1",), ("1",))
    whole = bench.submit(gpus=1)
    assert [bench.finish(job) for job in thirds] == [[], [], [whole]]


def test_gpus_are_hidden_from_other_jobs_while_any_job_holds_or_awaits_one():
    bench = Bench(8, gpus=1)
    assert bench.grants[bench.start()].gpus == ()
    early, holder = bench.submit(), bench.submit(gpus=1)
    assert bench.plan() == [early, holder]
    assert bench.grants[early].gpus == bench.grants[bench.start()].gpus == ((),)
    bench.finish(holder)
    assert bench.grants[bench.start()].gpus == ()


def test_a_job_with_a_claim_on_memory_stays_on_its_machine():
    bench = Bench(8, machines=2, memory=GIB)
    job = bench.start(memory=GIB)
    bench.core.movable(0, job)
    with pytest.raises(Refused, match="holds memory, so it cannot change machines"):
        bench.core.migrate(0, job, "111")


@pytest.mark.parametrize(
    ("given", "size"),
    [("2G", 2 * GIB), ("500m", 500 << 20), ("1.5GiB", 3 << 29), ("4 GB", 4 * GIB), (2e9, 2 * 10**9)],
)
def test_sizes_are_read_as_people_write_them(given, size):
    assert make_options(Options(), memory=given).memory == size


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"memory": 4000}, "4000 bytes: give at least 1 MiB and a unit"),
        ({"memory": "2 gigs"}, "no size"),
        ({"memory": "-1G"}, "no size"),
        ({"gpus": 1.5}, "a whole number, or a fraction"),
        ({"gpus": "nan"}, "a whole number, or a fraction"),
        ({"gpus": -1}, "at least 0"),
    ],
)
def test_bad_amounts_are_refused(option, words):
    with pytest.raises(Refused, match=words):
        make_options(Options(), **option)
