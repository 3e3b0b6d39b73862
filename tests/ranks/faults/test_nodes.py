"""Nodes that die, freeze or starve, on real ranks."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest

import hcrt
from hcrt.schedule.records import Ended, NodeChanged, Requeued
from hcrt.schedule.scheduler import MAX_LOSSES
from tests.helpers import work
from tests.helpers.cubes import ranks_of, record, running
from tests.helpers.faults import doomed_cube, host_of, journal, node_processes, states, workers_of
from tests.helpers.program import BIN, TIMEOUT, Shell, all_ended, finish, signal_all, until

HEAVY = [
    "sh",
    "-c",
    "setsid sleep 1000 >&- 2>&- & touch began-$HCRT_ATTEMPT; until [ -e go ]; do sleep 0.02; done",
]


def downs():
    return [change.node for change in journal(NodeChanged) if change.state == "down"]


def test_a_dead_node_costs_no_retry_and_fails_only_the_jobs_that_no_longer_fit():
    with doomed_cube(4) as cube:
        job = cube.run(HEAVY)
        whole = cube.options(ranks=4).submit(work.total, 0)
        heir = cube.submit(abs, whole)
        until(Path("began-1").exists)
        [address] = running(cube, job)["nodes"]
        node = node_processes(cube.nodes())[address]
        [worker] = workers_of(node)
        descendants = [worker, *worker.children(recursive=True)]
        node.kill()
        assert all_ended(descendants)
        until(Path("began-2").exists)
        assert states(cube)[address] == "down"
        with pytest.raises(hcrt.JobFailed, match="needs 4 nodes, but the cube has 3 left"):
            whole.result(TIMEOUT)
        assert record(cube, heir)["state"] == "skipped"
        with pytest.raises(hcrt.JobFailed, match="needs 4 nodes, but the cube has 3 left"):
            cube.options(ranks=4).submit(work.total, 0).result(TIMEOUT)
        Path("go").touch()
        assert job.result(TIMEOUT).returncode == 0
        assert record(cube, job)["attempts"] == 2
        assert [requeued.cause for requeued in journal(Requeued)] == ["node"]
        assert cube.options(ranks=3).submit(work.ring, 0).rank_results() == [2, 0, 1]


@pytest.mark.parametrize("company", [0, 300])
def test_a_job_that_kills_its_node_at_once_is_stopped_by_the_cap(company):
    """In company it is deep in a batch, and nobody has seen it start."""
    with doomed_cube(MAX_LOSSES + 3) as cube:
        pids = {node["address"]: node["pid"] for node in cube.nodes()}
        jobs = [cube.submit(work.kill_node_if, x == company // 2, pids) for x in range(company + 1)]
        killer = jobs.pop(company // 2)
        with pytest.raises(hcrt.JobFailed, match=f"lost {MAX_LOSSES} nodes before"):
            killer.result(TIMEOUT)
        assert [job.result(TIMEOUT) for job in jobs] == [None] * company
        assert len(downs()) == MAX_LOSSES + 1


def test_a_node_may_die_under_a_bare_mpirun(folder):
    shell = Shell(folder)
    shell.write("jobs.toml", '[[job]]\nfunction = "work:count"\n')
    with shell.begin("run", "jobs.toml", "--dir", "run", before=[BIN / "mpirun", "-n", "3"]) as process:
        shell.await_file("stepping")
        [busy] = until(lambda: [node for node in shell.json("nodes", "--dir", "run") if node["job"]])
        os.kill(busy["pid"], signal.SIGKILL)
        until(downs)
        shell.write("go", "")
        output = finish(process, 0).stdout
    assert f"node {busy['address']} is down: its process died" in output
    assert [requeued.cause for requeued in journal(Requeued)] == ["node"]


def test_frozen_nodes_are_fenced_and_rejoin():
    """One is stopped alone, one with its worker, and one just before it is given a job."""
    with doomed_cube(6) as cube:
        nodes = node_processes(cube.nodes())
        jobs = [cube.submit(work.mix), cube.submit(work.mix)]
        alone, whole = (nodes[running(cube, job)["nodes"][0]] for job in jobs)
        idle = [node for node in nodes.values() if node not in (alone, whole)]
        workers = workers_of(alone) + workers_of(whole)
        frozen = [alone, whole, *workers_of(whole), *idle]
        signal_all(frozen, signal.SIGSTOP)
        late = [cube.run(["sh", "-c", f"echo {number} >> marks"]) for number in range(len(idle))]
        for number in range(20):  # So many orders that those which follow must wait for the node's credit.
            cube.share(number)
        until(lambda: set(states(cube).values()) == {"down"})
        assert all_ended(workers)
        Path("go").touch()
        alone.resume()
        for job in jobs + late:
            job.result(TIMEOUT)
        host = host_of(cube)
        host.suspend()
        signal_all(frozen, signal.SIGCONT)
        time.sleep(1)  # The nodes find their stale orders, and the host is slow to take them back.
        host.resume()
        until(lambda: set(states(cube).values()) == {"free"})
        assert cube.options(ranks=6).submit(work.ring, 0).rank_results() == [5, 0, 1, 2, 3, 4]
    assert sorted(Path("marks").read_text().split()) == ["0", "1", "2", "3"]
    assert sorted(ended.id for ended in journal(Ended)) == list(range(1, 8))
    assert {requeued.cause for requeued in journal(Requeued)} == {"node"}


def test_a_frozen_node_does_not_keep_the_launch_from_ending():
    with doomed_cube(2) as cube:
        processes = ranks_of(cube)
        node = node_processes(cube.nodes())["0"]
        signal_all([node], signal.SIGSTOP)
    assert all_ended(processes)
    assert "WARNING" not in Path("run/launch.log").read_text()


def test_a_suspended_run_declares_nothing_down_though_the_host_wakes_first():
    """The sleeps are the fault: longer than a stopped node is given."""
    with doomed_cube(2) as cube:
        job = cube.options(ranks=2).submit(work.mix)
        running(cube, job)
        processes = ranks_of(cube)
        host = host_of(cube)
        signal_all(processes, signal.SIGSTOP)
        time.sleep(4.5)
        host.resume()
        time.sleep(0.2)
        signal_all(processes, signal.SIGCONT)
        Path("go").touch()
        job.result(TIMEOUT)
    assert downs() == [] and journal(Requeued) == []


@pytest.mark.slow
def test_a_node_that_is_starved_of_cpu_stays_up():
    cpu = min(os.sched_getaffinity(0))
    with doomed_cube(2) as cube:
        node = node_processes(cube.nodes())["0"]
        node.cpu_affinity([cpu])
        os.sched_setscheduler(node.pid, os.SCHED_IDLE, os.sched_param(0))
        spin = ["taskset", "-c", str(cpu), "timeout", "8", "sh", "-c", "while :; do :; done"]
        hogs = [psutil.Popen(spin) for _ in range(4)]
        job = cube.options(ranks=2).submit(work.total, 0)
        psutil.wait_procs(hogs)
        assert job.result(TIMEOUT) == 1
    assert downs() == []
