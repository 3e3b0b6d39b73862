"""One cube on two machines, and the same jobs where MPI takes each rank for a machine."""

import os
import socket
import sys
import time

import numpy as np
import pytest

import hcrt
from hcrt.store.rundir import RunDirectory
from tests.helpers.cubes import by_value, record, until, world
from tests.helpers.machines import LOOPBACK_TCP

by_value(__name__)


@pytest.fixture(scope="module")
def two(shared_machines, tmp_path_factory):
    """Ranks are dealt in turn, so that no two neighbours in the launch share a machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HCRT_MPIEXEC", str(shared_machines.mpiexec))
        cube = hcrt.Cube(8, dir=tmp_path_factory.mktemp("run"), mpiexec_args=["-hosts", "alpha,beta"])
    yield cube
    cube.close()


@pytest.fixture(scope="module")
def loopback(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK_TCP.items():
            patch.setenv(name, value)
        cube = hcrt.Cube(4, dir=tmp_path_factory.mktemp("run"))
    yield cube
    cube.close()


@pytest.fixture(params=["two", "loopback"])
def cube(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def everywhere(cube):
    """One rank more than half of the nodes, which no machine can hold."""
    tcp = {} if cube.size == 8 else LOOPBACK_TCP
    return cube.options(ranks=cube.size // 2 + 1, env=tcp)


def gather_names():
    return world().allgather(socket.gethostname())


def test_each_machine_holds_a_subcube(two):
    halves = {(node["address"][0], node["machine"]) for node in two.nodes()}
    assert len(halves) == len({machine for _, machine in halves}) == 2


def test_jobs_that_fit_one_machine_stay_on_one(two):
    jobs = [two.options(ranks=ranks).submit(gather_names) for ranks in (4, 2, 1, 1)]
    assert [len(set(job.result())) for job in jobs] == [1, 1, 1, 1]
    assert {job.result()[0] for job in jobs} == {"alpha", "beta"}
    assert len(set(two.options(ranks=3).submit(gather_names).result())) == 1


def test_mpi_knows_which_ranks_share_a_machine(two):
    def share():
        from mpi4py import MPI

        return socket.gethostname(), world().Split_type(MPI.COMM_TYPE_SHARED).allgather(socket.gethostname())

    answers = two.options(ranks=6).submit(share).rank_results()
    names = [name for name, _ in answers]
    assert set(names) == {"alpha", "beta"}
    assert all(sharers == [name] * names.count(name) for name, sharers in answers)


def test_a_function_spans_machines_with_large_arguments_and_results(everywhere):
    def scale(values):
        return values * world().allreduce(1) + world().rank

    values = np.arange(1 << 20)
    results = everywhere.submit(scale, values).rank_results()
    assert len(results) > 2
    for rank, result in enumerate(results):
        assert np.array_equal(result, values * len(results) + rank)


def test_a_script_spans_machines_and_all_its_output_arrives(cube, everywhere, tmp_path):
    (tmp_path / "talk.py").write_text(
        "import sys\nfrom mpi4py import MPI\ncomm = MPI.COMM_WORLD\n"
        "for line in range(2000):\n    print(comm.rank, line)\n"
        "print(comm.allreduce(1), file=sys.stderr)\n"
    )
    done, ranks = everywhere.run([sys.executable, tmp_path / "talk.py"]).result(), cube.size // 2 + 1
    lines = [tuple(map(int, line.split())) for line in done.stdout.splitlines()]
    assert sorted(lines, key=lambda line: line[0]) == [(r, n) for r in range(ranks) for n in range(2000)]
    assert done.stderr == f"{ranks}\n" * ranks


def test_a_c_program_spans_machines(cube, everywhere, build):
    ranks = cube.size // 2 + 1
    assert everywhere.run([build()]).result().stdout == f"{ranks} ranks, sum {sum(range(ranks + 1))}\n"


def test_a_program_of_another_mpich_spans_machines(two, build):
    """Its end is not awaited: over TCP, Debian's MPICH 4.0.2 can hang in MPI_Finalize under any launcher."""
    job = two.options(ranks=5).run([build("mpicc.mpich")])
    log = RunDirectory(two.dir).log(job.id)
    assert until(lambda: log.exists() and log.read_text()).endswith("5 ranks, sum 15\n")
    job.kill()


def test_a_failure_on_one_machine_ends_the_ranks_on_the_other(cube, everywhere):
    def fail():
        if world().rank == world().size - 1:
            raise KeyError("far away")
        world().barrier()

    with pytest.raises(KeyError, match="far away"):
        everywhere.submit(fail).result()
    assert {node["state"] for node in cube.nodes()} <= {"free", "busy"}
    assert cube.submit(pow, 2, 10).result() == 1024


def test_a_shared_array_reaches_every_machine(cube):
    table = cube.share(np.arange(1 << 19))
    jobs = [cube.options(on=node["address"]).submit(np.sum, table) for node in cube.nodes()]
    assert {job.result() for job in jobs} == {np.arange(1 << 19).sum()}


def count_until(stop):
    """Return the number of steps, a state that has counted them too, and the machines that it saw."""

    def step(state, i):
        steps, values, seen, _ = state
        time.sleep(0.005)
        return steps + 1, values + 1, seen | {socket.gethostname()}, world().bcast(os.path.exists(stop))

    return hcrt.iterate(step, lambda: (0, np.arange(1 << 19), set(), False), until=lambda state: state[3])[:3]


def migrate(cube, job, to):
    def attempt():
        try:
            return cube.migrate(job, to)
        except hcrt.Refused:  # The host has not heard yet that it loops.
            assert not job.done(), job.result()

    return until(attempt)


def test_a_job_moves_from_one_machine_to_the_other(two, shared_machines, tmp_path):
    job = two.options(ranks=2).submit(count_until, tmp_path / "stop")
    node = until(lambda: record(two, job)["nodes"])[0]
    source = next(other["machine"] for other in two.nodes() if other["address"] == node)
    sent = shared_machines.bytes_sent(source)
    migrate(two, job, f"{1 - int(node[0])}0*")
    assert shared_machines.bytes_sent(source) - sent > 2 * np.arange(1 << 19).nbytes
    (tmp_path / "stop").touch()
    for steps, values, seen in job.rank_results():
        assert np.array_equal(values, np.arange(1 << 19) + steps)
        assert seen == {"alpha", "beta"}
    assert (record(two, job)["migrations"], record(two, job)["attempts"]) == (1, 1)


def test_a_job_moves_over_loopback_tcp(loopback, tmp_path):
    job = loopback.submit(count_until, tmp_path / "stop")
    node = until(lambda: record(loopback, job)["nodes"])[0]
    opposite = f"{int(node, 2) ^ 3:02b}"
    assert migrate(loopback, job, opposite) == [opposite]
    (tmp_path / "stop").touch()
    steps, values, _ = job.result()
    assert np.array_equal(values, np.arange(1 << 19) + steps)


@pytest.mark.parametrize("seconds", [3, pytest.param(12, marks=pytest.mark.slow)])
def test_a_link_that_is_cut_for_some_seconds_loses_nothing(two, shared_machines, tmp_path, seconds):
    def talk_after(go):
        world().barrier()
        (tmp_path / "waiting").touch()
        while not os.path.exists(go):
            time.sleep(0.01)
        print("across")
        return world().allreduce(np.ones(1 << 17)).sum()

    spanning = two.options(ranks=5).submit(talk_after, tmp_path / "go")
    until((tmp_path / "waiting").exists)
    shared_machines.cut("beta")
    try:
        (tmp_path / "go").touch()
        short = [two.submit(pow, 2, power) for power in range(20)]
        time.sleep(seconds)  # The outage itself.
        assert not spanning.done()
    finally:
        shared_machines.mend("beta")
    assert spanning.rank_results() == [5 << 17] * 5
    assert [job.result() for job in short] == [2**power for power in range(20)]
    assert {record(two, job)["attempts"] for job in (spanning, *short)} == {1}
    assert "down" not in {node["state"] for node in two.nodes()}


def test_threads_come_from_the_ranks_own_machine_and_a_launcher_learns_the_machines(two):
    job = two.options(ranks=2, threads=3, launcher="echo {ranks} {machines}").run(["true"])
    ranks, names, _ = job.result().stdout.split()
    assert (ranks, sorted(names.split(","))) == ("2", ["alpha", "beta"])
