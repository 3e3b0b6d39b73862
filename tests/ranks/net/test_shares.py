"""`cube.share` and large arguments: how many copies a machine has, and for how long."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import hcrt
from hcrt.wire.blob import LARGE
from tests.helpers.cubes import by_value, until, world
from tests.helpers.faults import agent_of, node_processes
from tests.helpers.machines import LOOPBACK_TCP
from tests.helpers.net import await_file

by_value(__name__)


def files_of(cube, size):
    """Return the shared memory of about this size that the agent and its ranks hold."""
    found, most = set(), 2 * size if size >= LARGE else size  # A large blob may lie in an older, larger file.
    for process in [agent_of(cube), *node_processes(cube.nodes()).values()]:
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if "memfd:hcrt" in os.readlink(path) and size <= path.stat().st_size < most + 4096:
                    found.add(path.stat().st_ino)
    return found


def mapping_of(array):
    """Return the permissions and the file of the memory that an array lies in."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, inode = line.split()[:5]
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= array.ctypes.data < end:
            return permissions, int(inode)


@pytest.mark.parametrize("length", [30_011, 700_001])
def test_a_machine_has_one_read_only_copy_for_all_its_jobs(cube, length):
    array = np.arange(length)
    handle = cube.share({"table": array})

    def look(shared):
        assert np.array_equal(shared["table"], np.arange(length)) and not shared["table"].flags.writeable
        return hcrt.here().node, mapping_of(shared["table"])

    jobs = [cube.options(ranks=ranks).submit(look, handle) for ranks in (8, 1, 1, 4, 2)]
    seen = {result for job in jobs for result in job.rank_results()}
    assert len(seen) == len(dict(seen)) == 8
    [file] = files_of(cube, array.nbytes)
    assert {mapping for _, mapping in seen} == {("r--s", file)}


def test_a_share_lives_as_long_as_its_handle_and_its_jobs(cube, tmp_path):
    array = np.ones(20_011)
    handle = cube.share(array)
    until(lambda: len(files_of(cube, array.nbytes)) == 1)
    gate = cube.submit(await_file, tmp_path / "go")
    job = cube.options(after=gate).submit(np.sum, handle)
    del handle
    cube.jobs()
    (tmp_path / "go").touch()
    assert job.result() == array.sum()
    until(lambda: not files_of(cube, array.nbytes))


@pytest.mark.slow
def test_the_memory_of_a_large_share_goes_back_to_the_system(cube):
    array = np.ones(3_000_017)
    assert cube.options(ranks=8).submit(np.sum, cube.share(array)).result() == array.sum()
    until(lambda: not files_of(cube, array.nbytes))


def test_new_shares_do_not_overwrite_one_that_a_worker_still_holds(cube):
    def keep(array):
        np.kept = array

    worker = cube.options(on="101")
    worker.submit(keep, cube.share(np.full(300_000, 1.0))).result()
    for value in (2.0, 3.0, 4.0):
        assert worker.submit(np.max, cube.share(np.full(300_000, value))).result() == value
    assert worker.submit(lambda: set(np.kept)).result() == {1.0}


@pytest.mark.parametrize(
    "value", [None, b"", "text", np.zeros(0), np.eye(3)[::2], np.eye(3).T, [np.eye(2), 1]]
)
def test_any_object_can_be_shared(cube, value):
    assert cube.submit(repr, cube.share(value)).result() == repr(value)


def test_a_large_argument_is_each_ranks_own(cube):
    def job(array):
        array += hcrt.here().rank
        world().Barrier()
        return set(array)

    assert cube.options(ranks=6).submit(job, np.zeros(400_000)).rank_results() == [
        {rank} for rank in range(6)
    ]


def test_shares_and_large_arguments_get_past_faults(monkeypatch):
    for name, value in LOOPBACK_TCP.items():  # Each node is then a machine, which only the fabric reaches.
        monkeypatch.setenv(name, value)
    with hcrt.Cube(8) as cube:
        cube.fault("000", "001")
        cube.fault("000", "010", corrupt=True)
        cube.fault("111")  # The fabric cannot reach this node at all.
        array = np.arange(400_000)
        job = cube.options(ranks=8).submit(np.array_equal, cube.share(array), array)
        assert job.rank_results() == [True] * 8


def test_too_many_shares_are_refused_before_a_node_runs_out_of_files():
    program = """if True:
        import hcrt, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
        with hcrt.Cube(2) as cube:
            handles = []
            try:
                while True:
                    handles.append(cube.share(1))
            except hcrt.Refused as error:
                print(error, cube.options(ranks=2).submit(sum, handles).rank_results())
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=100)
    assert "at most 100 shared objects" in done.stdout and "[100, 100]" in done.stdout, done.stderr
