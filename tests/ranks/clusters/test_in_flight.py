"""What a job has left in MPI is found across machines too, so tidy jobs stay warm and can move."""

import os
import time

import numpy as np
import pytest

import hcrt
from hcrt.store.rundir import RunDirectory
from tests.helpers.cubes import by_value, record, running, until, world
from tests.helpers.leftovers import LEFTOVERS, converse, leave
from tests.helpers.machines import LOOPBACK_TCP

by_value(__name__)

DEBIAN_MPICH = "/usr/lib/x86_64-linux-gnu/libmpich.so.12"
NETWORKS = {
    "UCX": {},
    "Debian's MPICH": {"MPI4PY_LIBMPI": DEBIAN_MPICH},
    "libfabric without tags": {
        **LOOPBACK_TCP,
        "FI_TCP_IFACE": "eth0",
        "MPIR_CVAR_CH4_OFI_ENABLE_TAGGED": "0",
    },
}
HIDING = {**LOOPBACK_TCP, "FI_TCP_IFACE": "eth0"}


@pytest.fixture(scope="module")
def cube(shared_machines, tmp_path_factory):
    """Nodes 0** are on alpha with the host, and 1** on beta."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HCRT_MPIEXEC", str(shared_machines.mpiexec))
        cube = hcrt.Cube(8, dir=tmp_path_factory.mktemp("run"), mpiexec_args=["-hosts", "alpha:5,beta:4"])
    yield cube
    cube.close()


@pytest.fixture(params=NETWORKS)
def network(request):
    if "Debian" in request.param and not os.path.exists(DEBIAN_MPICH):
        pytest.skip("it needs Debian's MPICH")
    return NETWORKS[request.param]


def pid_after_talking():
    comm = world()
    comm.alltoall([np.ones(20_000)] * comm.size)
    return os.getpid()


def test_tidy_jobs_keep_a_crew_that_spans_machines(cube, network):
    four = cube.options(ranks=4, on="**0", env=network)
    jobs = [four.submit(pid_after_talking) for _ in range(30)]
    assert len({tuple(job.rank_results()) for job in jobs}) == 1


FAR = {
    "a far message": "comm.rank or comm.send('stale', 2, 99)",
    "a far message on another communicator": "other = comm.Dup(); comm.rank == 1 and other.send(0, 3)",
    "a late message to rank 0": "comm.rank == 3 and (__import__('time').sleep(0.05), comm.send(0, 0, 99))",
}
QUICK = {*FAR, "a broadcast", "a receive", "a finalised MPI"}


@pytest.mark.parametrize(
    "leftover",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in LEFTOVERS | FAR],
)
def test_what_a_job_leaves_between_machines_does_not_reach_the_next(cube, leftover):
    four = cube.options(ranks=4, on="**0", timeout=20)
    before = four.submit(os.getpid).rank_results()
    jobs = [four.submit(leave, (LEFTOVERS | FAR)[leftover]), four.submit(converse), four.submit(os.getpid)]
    assert jobs[1].rank_results() == [[(7, 28, "new")] * 2] * 4
    assert jobs[2].rank_results() != before


def test_a_network_that_hides_messages_gets_a_new_crew_for_each_job(cube):
    two = cube.options(ranks=2, on="*00", env=HIDING)
    jobs = [two.submit(pid_after_talking) for _ in range(3)]
    assert len({tuple(job.rank_results()) for job in jobs}) == 3


def test_there_the_next_crew_starts_while_a_job_runs(cube, shared_machines):
    two = cube.options(ranks=2, on="*01", env=HIDING)
    two.submit(os.getpid).result()
    before = set(shared_machines["alpha"].processes())
    used = two.submit(os.getpid).result()
    ahead = until(lambda: set(shared_machines["alpha"].processes()) - before - {used})
    assert two.submit(os.getpid).result() in ahead


def add_up(stop, in_flight):
    """Each rank adds what its neighbour sends, in the same step or, with `in_flight`, in the next."""

    def step(state, i):
        comm, (steps, total, _) = world(), state
        done = comm.bcast(os.path.exists(stop))
        total += comm.recv(source=1 - comm.rank) if in_flight and i else 0
        comm.send(i, 1 - comm.rank)
        total += 0 if in_flight and not done else comm.recv(source=1 - comm.rank)
        time.sleep(0.005)
        return steps + 1, total, done

    return hcrt.iterate(step, (0, 0, False), until=lambda state: state[2])[:2]


def move(cube, job, to):
    """Return why the job stays, or None once it has moved."""
    running(cube, job)
    while True:
        try:
            cube.migrate(job, to)
            return None
        except hcrt.Refused as why:
            if "not inside hcrt.iterate" not in str(why):
                return str(why)


@pytest.mark.parametrize("in_flight", [False, True])
def test_a_job_that_spans_machines_moves_by_its_state_unless_a_message_is_in_flight(
    cube, network, in_flight, tmp_path
):
    check_move(cube, network, in_flight, "in flight between steps" if in_flight else None, tmp_path / "stop")


def test_a_job_on_a_network_that_hides_messages_stays(cube, tmp_path):
    check_move(cube, HIDING, False, "hides messages", tmp_path / "stop")


def check_move(cube, network, in_flight, reason, stop):
    job = cube.options(ranks=2, on="*00", env=network).submit(add_up, stop, in_flight)
    try:
        why = move(cube, job, "01*")
    finally:
        stop.touch()
    assert reason in why if reason else why is None
    for steps, total in job.rank_results():
        assert total == sum(range(steps))
    assert (record(cube, job)["migrations"], record(cube, job)["attempts"]) == (int(not reason), 1)


def fail_after_a_checkpoint(folder):
    """Return whether the job was resumed, and whether its state is what its steps have made it."""

    def step(state, i):
        values = state[0] + world().allreduce(1)
        time.sleep(0.005)
        saved = world().bcast(any(folder.glob("*.checkpoint")))
        assert hcrt.here().resumed or not saved
        return values, i + 1, hcrt.here().resumed

    start = np.arange(1 << 20) + world().rank
    values, steps, resumed = hcrt.iterate(step, (start, 0, False), until=lambda state: state[2])
    return resumed, np.array_equal(values, np.arange(1 << 20) + world().rank + 2 * steps)


@pytest.mark.parametrize("reachable", [True, False])
def test_a_far_rank_writes_its_own_checkpoint_if_it_can(cube, shared_machines, reachable):
    folders = RunDirectory(cube.dir).all_checkpoints
    folder = RunDirectory(cube.dir).checkpoints(len(cube.jobs()) + 1)
    folder.mkdir(parents=True)
    if not reachable:  # The same path leads to another disk.
        shared_machines["beta"].run("mount", "-t", "tmpfs", "other", folder)
    sent = shared_machines.bytes_sent("beta")
    job = cube.options(ranks=2, on="*00", checkpoint_every=0.2, retries=1).submit(
        fail_after_a_checkpoint, folder
    )
    assert job.rank_results() == [(True, True)] * 2
    assert (shared_machines.bytes_sent("beta") - sent < 8 << 20) == reachable
    until(lambda: not any(folders.iterdir()))


def test_a_job_that_had_to_span_machines_is_brought_onto_one(cube, tmp_path):
    others = [cube.options(ranks=3, on=half).run(["sleep", "60"]) for half in ("0**", "1**")]
    job = cube.options(ranks=2).submit(add_up, tmp_path / "stop", False)
    try:
        assert {node[0] for node in running(cube, job)["nodes"]} == {"0", "1"}
        others[0].kill()
        until(lambda: record(cube, job)["migrations"])
        assert {node[0] for node in record(cube, job)["nodes"]} == {"0"}
    finally:
        (tmp_path / "stop").touch()
        others[1].kill()
    assert all(total == sum(range(steps)) for steps, total in job.rank_results())
