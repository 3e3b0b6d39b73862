"""Threads, GPUs, CPU binding, and programs of other MPIs, on one machine."""

import os
import time

import psutil
import pytest

import hcrt
from tests.helpers.cubes import by_value, until, world
from tests.helpers.program import BIN

by_value(__name__)

CPUS = sorted(os.sched_getaffinity(0))[:2]
THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
OPEN_MPIRUN = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca btl self,vader -n {ranks}"


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    """Four nodes and three GPUs. The ranks are bound to two CPUs in turn."""
    binding = ",".join(map(str, (CPUS * 5)[:5]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-6")
        cube = hcrt.Cube(4, dir=tmp_path_factory.mktemp("run"), mpiexec_args=["-bind-to", f"user:{binding}"])
    yield cube
    cube.close()


def variables(*names):
    return [os.environ.get(name) for name in names]


def test_threads_take_nodes_and_override_the_submitters_environment(cube, monkeypatch):
    for name in THREADS:
        monkeypatch.setenv(name, "7")
    job = cube.options(ranks=2, threads=2).submit(lambda: (world().size, variables(*THREADS)))
    assert job.rank_results() == [(2, ["2", "2", "2"])] * 2
    assert len(cube.jobs()[job.id - 1]["nodes"]) == 4
    assert cube.options(threads=3).run(["printenv", *THREADS]).result().stdout == "3\n3\n3\n"
    assert cube.submit(variables, *THREADS).result() == ["7", "7", "7"]


def test_a_worker_has_the_cpus_of_its_nodes(cube):
    bound = {node["address"]: set(psutil.Process(node["pid"]).cpu_affinity()) for node in cube.nodes()}
    assert all(len(cpus) == 1 for cpus in bound.values())
    for node, cpus in cube.options(ranks=4).submit(lambda: (hcrt.here().node, own_cpus())).rank_results():
        assert cpus == bound[node]
    assert cube.options(threads=4).submit(own_cpus).result() == set(CPUS)
    assert cube.options(threads=4).run(["env", "-i", "nproc"]).result().stdout == f"{len(CPUS)}\n"


def own_cpus():
    return os.sched_getaffinity(0)


def test_ranks_get_gpus_of_their_own_whatever_the_submitter_sees(cube, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    seen = cube.options(ranks=3, gpus=1).submit(variables, "CUDA_VISIBLE_DEVICES").rank_results()
    assert sorted(seen) == [["4"], ["5"], ["GPU-6"]]
    own = cube.options(gpus=2, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert own.run(["printenv", "CUDA_VISIBLE_DEVICES"]).result().stdout == "4,5\n"


def test_a_job_waits_for_gpus_though_nodes_are_free(cube, tmp_path):
    def hold():
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return variables("CUDA_VISIBLE_DEVICES")

    first, second = (cube.options(gpus=2).submit(hold) for _ in range(2))
    until(first.running)
    assert cube.submit(pow, 2, 3).result() == 8
    assert cube.jobs()[second.id - 1]["state"] == "queued"
    (tmp_path / "go").touch()
    assert first.result() == second.result() == ["4,5"]


def test_more_gpus_than_there_are_is_refused(cube):
    with pytest.raises(hcrt.Refused, match="3 in all"):
        cube.options(ranks=2, gpus=2)


def test_a_launcher_runs_once_with_all_that_was_granted_and_none_of_hcrts_pmi(cube):
    show = 'echo "$0 $1 $CUDA_VISIBLE_DEVICES $(env -i nproc) ${PMI_FD-none} ${PMIX_RANK-none} $2"'
    job = cube.options(ranks=3, gpus=1, launcher=["sh", "-c", show, "{ranks}", "{machines}"]).run(["true"])
    machine = cube.nodes()[0]["machine"]
    assert job.result().stdout == f"3 {machine},{machine},{machine} 4,5,GPU-6 {len(CPUS)} none none true\n"


@pytest.mark.parametrize(
    ("mpicc", "launcher"), [("mpicc.mpich", "mpiexec.mpich -n {ranks}"), ("mpicc.openmpi", OPEN_MPIRUN)]
)
def test_a_launcher_starts_the_ranks_of_another_mpi(cube, build, mpicc, launcher):
    program = build(mpicc)
    assert cube.options(ranks=3, launcher=launcher).run([program]).result().stdout == "3 ranks, sum 6\n"


def test_kill_ends_the_ranks_that_a_launcher_started(cube, tmp_path):
    script = f"touch {tmp_path}/$$; exec sleep 100"
    job = cube.options(ranks=2, launcher=[BIN / "mpiexec", "-n", "{ranks}"]).run(["sh", "-c", script])
    until(lambda: len(os.listdir(tmp_path)) == 2)
    job.kill()
    until(lambda: not any(psutil.pid_exists(int(pid)) for pid in os.listdir(tmp_path)))


def test_a_program_of_another_mpich_needs_no_launcher(cube, build):
    assert cube.options(ranks=3).run([build("mpicc.mpich")]).result().stdout == "3 ranks, sum 6\n"
