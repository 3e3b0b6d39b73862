"""Programs of Open MPI as ordinary jobs, and ranks that would each run alone."""

import os
import random
import re
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

import hcrt
from tests.helpers.cubes import by_value, ranks_of, until, world
from tests.helpers.open_mpi import COMPILERS, as_hcrts_library, mpirun
from tests.helpers.program import BIN

by_value(__name__)

QUICK = {"OMPI_MCA_pml": "ob1", "UCX_MEM_EVENTS": "no"}
SUM = "from mpi4py import MPI; print(MPI.get_vendor()[0], MPI.COMM_WORLD.allreduce(1))"


@pytest.fixture(params=["4", "5"])
def version(request):
    return request.param


@pytest.fixture
def ring(build, version):
    return build(COMPILERS[version])


@pytest.fixture
def endings(build, version):
    return build(COMPILERS[version], "endings.c")


def files_of(cube):
    """Return a function that lists the files of this cube's worlds, which it has to see at work first."""
    seen = set()

    def look():
        for process in ranks_of(cube):
            try:
                folder = process.environ().get("OMPI_MCA_btl_sm_backing_directory")
            except psutil.Error:
                continue
            seen.update([folder] if folder and os.path.exists(folder) else [])
        return [folder for folder in seen if os.path.exists(folder)]

    return look


def test_programs_of_both_libraries_run_side_by_side(cube, build, ring):
    programs = [[ring], [build()], ["sh", "-c", f"cd / && '{ring}' | cat"]]
    jobs = {ranks: [cube.options(ranks=ranks).run(argv) for argv in programs] for ranks in (1, 2, 3)}
    for ranks, each in jobs.items():
        assert {job.result().stdout for job in each} == {f"{ranks} ranks, sum {ranks * (ranks + 1) // 2}\n"}


def test_fortran(cube, build):
    program = build("mpifort.openmpi", "total.f90")
    assert cube.options(ranks=4).run([program]).result().stdout == "4 ranks, sum 10\n"


def test_mpi4py_directly_and_behind_a_shell(cube, version):
    pair = cube.options(ranks=2, env=as_hcrts_library(version))
    for wrapper in ((), ("sh", "-c", '"$@"', "sh")):
        assert pair.run([*wrapper, sys.executable, "-c", SUM]).result().stdout == "Open MPI 2\n" * 2


def test_a_script_may_run_one_program_after_another(cube, ring):
    script = f"{ring} && {ring} && {ring}"
    assert (
        cube.options(ranks=3, timeout=60).run(["sh", "-c", script]).result().stdout == "3 ranks, sum 6\n" * 3
    )


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("abort", "rank 1 called MPI_Abort with code 7"),
        ("crash", "rank 1 .*SIGKILL"),
        ("leave", "rank 1 .*MPI_Finalize"),
        ("spawn", "rank 1 .*spawn.*launcher"),
    ],
)
def test_a_failure_names_its_rank(cube, endings, ending, cause):
    with pytest.raises(hcrt.JobFailed, match=cause) as failure:
        cube.options(ranks=3).run([endings, ending]).result()
    assert sorted(failure.value.stdout.splitlines()) == ["rank 0", "rank 1", "rank 2"]


def test_a_killed_job_leaves_no_file_and_no_server(cube, endings):
    files = files_of(cube)
    job = cube.options(ranks=3).run([endings, "hang"])
    (folder,) = until(files)
    until(lambda: len(list(Path(folder).glob("*_segment.*"))) == 3)
    job.kill()
    until(lambda: not files())


@pytest.mark.parametrize("ranks", [1, 2])
def test_no_rank_tries_the_shared_memory_whose_file_a_kill_would_leave(cube, ring, ranks):
    def tried(**env):
        job = cube.options(ranks=ranks, env={"OMPI_MCA_shmem_base_verbose": "5", **env}).run([ring])
        return set(re.findall(r"Querying component \(run-time\) \[(\w+)]", job.result().stderr))

    assert tried() == {"mmap", "sysv"}
    assert tried(OMPI_MCA_shmem="posix") == {"posix"}


def test_the_users_settings_win_and_a_gpu_job_keeps_the_defaults(cube, tmp_path):
    def transports(**env):
        show = "echo ${OMPI_MCA_pml-} ${OMPI_MCA_btl-}"
        return cube.options(env=env).run(["sh", "-c", show]).result().stdout.split()

    (tmp_path / ".openmpi").mkdir()
    (tmp_path / ".openmpi/mca-params.conf").write_text("# btl = tcp\npml = ucx\n")
    assert transports() == ["ob1", "self,vader"]
    assert transports(OMPI_MCA_btl="self,tcp") == ["self,tcp"]
    assert transports(HOME=str(tmp_path)) == []
    assert transports(CUDA_VISIBLE_DEVICES="0") == []


def test_a_one_rank_job_may_call_mpirun_itself(cube, ring, version):
    job = cube.run(["sh", "-c", f"{ring} && {' '.join(mpirun(version))} 2 {ring}"])
    assert job.result().stdout == "1 ranks, sum 1\n2 ranks, sum 3\n"


def test_a_sites_own_settings_reach_the_job(ring, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_orte_base_help_aggregate", "0")
    monkeypatch.setenv("PMIX_MCA_psec", "^native")
    monkeypatch.setenv("MPIR_CVAR_PMI_VERSION", "2")
    with hcrt.Cube(2) as own:
        job = own.options(ranks=2).run(["sh", "-c", f"echo $OMPI_MCA_orte_base_help_aggregate; {ring}"])
        assert sorted(job.result().stdout.splitlines()) == ["0", "0", "2 ranks, sum 3"]


def test_a_stray_connection_to_a_jobs_port_does_no_harm(cube, ring, tmp_path):
    script = f'echo "$PMIX_SERVER_URI4" >new; mv new uri; while [ ! -e go ]; do sleep 0.01; done; {ring}'
    job = cube.options(ranks=2, cwd=tmp_path).run(["sh", "-c", script.replace("new", "new$PMIX_RANK")])
    until((tmp_path / "uri").exists)
    address = "127.0.0.1", int((tmp_path / "uri").read_text().rpartition(":")[2])
    with socket.create_connection(address), socket.create_connection(address) as talker:
        talker.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert talker.recv(1) == b""
        (tmp_path / "go").touch()
        assert job.result().stdout == "2 ranks, sum 3\n"


@pytest.mark.parametrize("wrapper", [(), ("sh", "-c", '"$@" >/dev/null 2>&1; true', "sh")])
@pytest.mark.parametrize("library", ["Open MPI", "MPICH"])
def test_the_other_librarys_launcher_fails_the_job(cube, build, library, wrapper, tmp_path):
    if library == "MPICH":
        launcher, program = mpirun("4"), build("mpicc.mpich", "endings.c")
    else:
        launcher, program = (BIN / "mpiexec", "-n"), build(COMPILERS["4"], "endings.c")
    own = {"TMPDIR": str(tmp_path)}  # An mpirun that is killed leaves its files there.
    job = cube.options(ranks=2, launcher=[*launcher, "{ranks}"], env=own).run([*wrapper, program, "linger"])
    with pytest.raises(hcrt.JobFailed, match=f"launcher that does not suit {library}"):
        job.result()


def test_a_launchers_script_may_run_a_serial_step(cube, build):
    script = f'"$0" && {BIN}/mpiexec -n {{ranks}} "$0"'
    job = cube.options(ranks=2, launcher=["sh", "-c", script]).run([build()])
    assert job.result().stdout == "1 ranks, sum 1\n2 ranks, sum 3\n"


def test_a_wrapper_that_drops_the_environment_fails_the_job(cube, build):
    with pytest.raises(hcrt.JobFailed, match=r"without the PMI_.*would run alone"):
        cube.options(ranks=2).run(["env", "-i", build(source="endings.c"), "linger"]).result()


def test_a_program_whose_mpi_contacts_nobody_fails(cube, build):
    with pytest.raises(hcrt.JobFailed, match="never joined the other ranks"):
        cube.options(ranks=2).run([build("cc", "serial.c")]).result()


def test_a_command_without_mpi_still_runs_on_every_rank(cube):
    assert (
        cube.options(ranks=3).run(["env", "-i", "sh", "-c", "sleep 0.1; echo x"]).result().stdout == "x\n" * 3
    )


def test_open_mpis_launcher_binds_no_job_to_the_first_core(cube):
    launcher = [word for word in mpirun("4") if word not in ("--bind-to", "none")]
    job = cube.options(ranks=2, launcher=[*launcher, "1"]).run(["env", "-i", shutil.which("nproc")])
    assert int(job.result().stdout) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    "rounds", [10, pytest.param(250, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)
def test_killing_a_job_at_a_random_moment_harms_no_other(
    machines, tmp_path, monkeypatch, ring, endings, rounds
):
    """On a test machine, whose /dev/shm nothing else uses."""
    monkeypatch.setenv("HCRT_MPIEXEC", str(machines.mpiexec))
    (temporary := tmp_path / "tmp").mkdir()
    rng, alpha = random.Random(rounds), machines["alpha"]
    with hcrt.Cube(5, dir=tmp_path / "run", mpiexec_args=["-hosts", "alpha"]) as cube:
        jobs = cube.options(env={"TMPDIR": str(temporary)}, timeout=60)
        assert jobs.run([ring]).result().stdout == "1 ranks, sum 1\n"
        for _ in range(rounds):
            doomed = jobs.options(ranks=rng.choice([1, 3, 3])).run([endings, "linger"])
            other = jobs.options(ranks=2).run([ring])
            time.sleep(rng.uniform(0, 0.08))
            if rng.random() < 0.5:
                victims = [pid for pid in alpha.processes() if is_running(pid, endings)]
                for pid in rng.sample(victims, min(len(victims), 1)):
                    os.kill(pid, signal.SIGKILL)
            doomed.kill()
            assert other.result().stdout == "2 ranks, sum 3\n"
        until(lambda: all(node["state"] == "free" for node in cube.nodes()))
        until(lambda: not alpha.shared_memory() and not any(map(Path.is_file, temporary.rglob("*"))))


def is_running(pid, program):
    try:
        return psutil.Process(pid).exe() == program
    except psutil.Error:
        return False


def test_a_job_spans_machines(machines, tmp_path, monkeypatch, build):
    monkeypatch.setenv("HCRT_MPIEXEC", str(machines.mpiexec))
    with hcrt.Cube(4, dir=tmp_path / "run", mpiexec_args=["-hosts", "alpha:3,beta:2"]) as cube:
        everywhere = cube.options(ranks=4, timeout=60, env=QUICK)
        for compiler in COMPILERS.values():
            before = machines.bytes_sent("beta")
            assert everywhere.run([build(compiler)]).result().stdout == "4 ranks, sum 10\n"
            assert machines.bytes_sent("beta") - before > 1 << 20
            with pytest.raises(hcrt.JobFailed, match="rank 1 called MPI_Abort"):
                everywhere.run([build(compiler, "endings.c"), "abort"]).result()
    until(lambda: not any(machine.processes() or machine.shared_memory() for machine in machines))


LEFTOVERS = {
    "nothing": lambda comm: comm.allreduce(1),
    "a message": lambda comm: comm.rank or comm.send(1, 1),
    "a large message": lambda comm: comm.rank or comm.Isend(bytes(1 << 20), 1),
    "a receive from anyone": lambda comm: comm.rank or comm.Irecv(bytearray(4)),
    "a broadcast": lambda comm: comm.rank or comm.Bcast(bytearray(4)),
    "a matched probe": lambda comm: comm.mprobe() if comm.rank else comm.send(1, 1),
    "a message on a duplicate": lambda comm: (lambda own: own.rank or own.send(1, 1))(comm.Dup()),
}


def test_on_open_mpi_a_crew_stays_warm_unless_its_job_leaves_something(monkeypatch, version):
    def leave(name):
        LEFTOVERS[name](world())
        return os.getpid()

    for name, value in as_hcrts_library(version).items():
        monkeypatch.setenv(name, value)
    with hcrt.Cube(2) as cube:
        pair = cube.options(ranks=2, timeout=60)
        kept = [n for n in LEFTOVERS if pair.submit(leave, n).result() == pair.submit(os.getpid).result()]
        assert kept == ["nothing"]
        # On a network, a message could be under way unseen.
        tcp = pair.options(env={"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo", **QUICK})
        assert tcp.submit(leave, "nothing").result() != tcp.submit(os.getpid).result()
