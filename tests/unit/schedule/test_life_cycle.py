import pytest

from hcrt.errors import Refused
from hcrt.schedule.commands import Halt
from hcrt.schedule.health import FROZEN_SECONDS
from hcrt.schedule.records import Command, Ended, Function, Options, Started, Submitted
from hcrt.schedule.state import RunState
from tests.helpers.schedule import CALL, Bench


@pytest.mark.parametrize(("state", "others"), [("done", "done"), ("failed", "skipped")])
def test_a_chain_of_5000_runs_or_is_skipped(state, others):
    bench = Bench()
    job = bench.start()
    for earlier in range(1, 5000):
        bench.submit(after=((earlier, earlier),))
    assert bench.reason(5000) == "waiting for job 4999"
    started = bench.finish(job, state)
    while started:
        started = bench.finish(*started)
    assert bench.run_state.counts[others] >= 4999
    assert bench.run_state.unfinished == 0


def test_a_sweep_waits_for_all_of_another():
    bench = Bench(1)
    for after in ((), ((1, 10_000),)):
        for _ in range(10_000):
            bench.submit(after=after, priority=len(after))
    assert {bench.reason(job) for job in range(10_001, 20_001)} == {"waiting for job 1"}
    order = bench.plan()
    while len(order) <= 10_000:
        order += bench.finish(order[-1])
    assert order == list(range(1, 10_002))


def test_a_failure_spends_a_retry_and_the_next_attempt_waits_for_the_release():
    bench = Bench()
    job = bench.start(retries=1)
    bench.core.finished(0.0, bench.grants[job].id, job, "timeout", "too slow")
    assert bench.plan() == []
    assert bench.reason(job).startswith("too slow; ")
    assert bench.finish(job) == [job]  # The report within it is late, and is ignored.
    assert bench.finish(job, "failed", "exit code 3") == []
    assert (bench.state(job), bench.reason(job), bench.run_state.jobs[job].attempts) == (
        "failed",
        "exit code 3",
        2,
    )


def test_a_job_starts_when_it_begins_and_not_when_it_is_granted():
    bench = Bench()
    job = bench.submit()
    (run,) = bench.core.plan(1.0)
    assert bench.state(job) == "queued"
    for at in (2.0, 3.0):
        bench.core.began(at, run.grant.id, job)
    assert [record for record in bench.core.take_records() if isinstance(record, Started)] == [
        Started(2.0, job, (0,))
    ]


def test_a_cancelled_job_ends_at_once_and_keeps_its_nodes_until_the_release():
    bench = Bench(1)
    running, dropped, following = bench.start(), bench.submit(), bench.submit()
    dependent = bench.submit(after=((running, running),))
    assert bench.core.cancel(0.0, dropped, running=False)
    assert not bench.core.cancel(0.0, running, running=False)
    assert bench.core.cancel(0.0, running, running=True)
    assert not bench.core.cancel(0.0, running, running=True)
    assert bench.core.plan(0.0) == [Halt(bench.grants[running], running)]
    assert (bench.state(dependent), bench.reason(dependent)) == ("skipped", "job 1 was cancelled")
    assert bench.finish(running) == [following]
    assert bench.state(running) == "cancelled"


def test_losing_a_node_spends_no_retry_but_cannot_go_on_for_ever():
    bench = Bench()
    job = bench.start()
    for loss in range(4):
        grant = bench.grants[job]
        assert bench.core.node_down(0.0, grant.nodes[0], "it died") == [grant]
        bench.core.release(0.0, grant.id)
        assert bench.plan() == [job] * (loss < 3)
    assert bench.state(job) == "failed"
    assert "it died" in bench.reason(job)


def test_a_job_that_no_longer_fits_fails():
    bench = Bench()
    running = bench.start(8)
    queued, dependent = bench.submit(8), bench.submit(after=((2, 2),))
    bench.core.release(0.0, bench.core.node_down(0.0, 5, "it died")[0].id)
    assert [bench.state(job) for job in (running, queued, dependent)] == ["failed", "failed", "skipped"]
    assert "the cube has 7 left" in bench.reason(queued)
    with pytest.raises(Refused, match="7 left"):
        bench.core.check(Options(ranks=8))


@pytest.mark.parametrize("returns", [True, False])
def test_jobs_wait_a_while_for_a_frozen_node_and_block_nobody(returns):
    bench = Bench()
    bench.core.node_down(0.0, 5, "no heartbeat", for_good=False)
    wide = bench.submit(8)
    assert bench.finish(bench.start()) == []
    assert "not answering" in bench.reason(wide)
    assert bench.core.next_plan_at == FROZEN_SECONDS
    if returns:
        bench.core.node_up(1.0, 5)
    bench.now = FROZEN_SECONDS
    bench.plan()
    assert bench.state(wide) == ("running" if returns else "failed")
    assert bench.core.next_plan_at is None


def test_a_drained_node_gets_no_job_until_it_is_undrained():
    bench = Bench(2)
    bench.core.drain(0.0, 0)
    wide, small = bench.submit(2), bench.start()
    assert [node["state"] for node in bench.run_state.node_records()] == ["drained", "busy"]
    assert bench.finish(small) == []
    bench.core.undrain(0.0, 0)
    assert bench.plan() == [wide]


def test_a_run_resumes_on_a_smaller_cube():
    first = Bench()
    done, failed, interrupted = first.start(2), first.start(), first.start(2)
    first.finish(done), first.finish(failed, "failed")
    skipped, wide, call = first.submit(after=((failed, failed),)), first.submit(8), first.submit(task=CALL)
    run_state = RunState()
    for record in first.core.take_records():
        run_state.apply(record)

    second = Bench(4, run_state=run_state)
    assert second.plan() == [interrupted]
    assert [second.state(job) for job in (wide, call)] == ["failed", "cancelled"]
    assert run_state.jobs[interrupted].failures == 0
    assert run_state.job_record(run_state.jobs[done])["nodes"] == ["000", "001"]
    second.core.reopen_failed(0.0)
    assert second.plan() == [failed]
    assert second.finish(failed) == [skipped]
    assert run_state.counts == {"done": 2, "running": 2, "failed": 1, "cancelled": 1}


def test_after_a_stop_nothing_runs_and_reports_are_ignored():
    bench = Bench()
    job = bench.start()
    bench.core.stop(1.0, "asked to")
    assert bench.finish(job) == []
    assert bench.reason(job) == "stopped: asked to; waiting for the run to be resumed"
    assert bench.run_state.holders == {}


@pytest.mark.parametrize(
    ("task", "name"),
    [
        (Command(("/usr/bin/python3", "-u", "src/heat.py", "b.py")), "heat.py"),
        (Command(("./solve", "input.py")), "solve"),
        (Function("meshing:build"), "meshing:build"),
        (CALL, "f"),
    ],
)
def test_a_job_without_a_name_is_named_for_its_task(task, name):
    run_state = RunState()
    run_state.apply(Submitted(0.0, 1, task, Options()))
    run_state.apply(Ended(1.0, 1, "cancelled"))
    assert run_state.job_record(run_state.jobs[1])["name"] == name
