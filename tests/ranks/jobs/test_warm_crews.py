"""Nothing that one job leaves in a warm crew reaches the next."""

import importlib
import os
import threading
import time

import numpy as np
import psutil
import pytest

from tests.helpers.cubes import by_value
from tests.helpers.jobs import total, world
from tests.helpers.leftovers import LEFTOVERS, converse, leave

by_value(__name__)


@pytest.mark.parametrize("leftover", LEFTOVERS)
def test_what_a_job_leaves_in_mpi_does_not_reach_the_next(cube, leftover):
    four = cube.options(ranks=4, on="0**", timeout=20)
    four.submit(total).result()
    jobs = [four.submit(leave, LEFTOVERS[leftover]), four.submit(converse)]  # Most often in one batch.
    jobs[0].result()
    assert jobs[1].rank_results() == [[(7, 28, "new")] * 2] * 4


def test_a_message_that_the_network_module_keeps_to_itself_does_not_reach_the_next_job(cube):
    def exchange(text, receive):
        comm = world().Dup()  # The next job's gets the same context.
        heard = comm.send(text, 1) if comm.rank == 0 else receive and comm.recv()
        comm.Barrier()
        comm.Free()
        return heard

    two = cube.options(ranks=2, on="00*", env={"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "self,sm"})
    two.submit(exchange, "stale", False).result()
    assert two.submit(exchange, "new", True).rank_results()[1] == "new"


def test_the_check_survives_a_receive_that_a_crews_first_job_leaves(cube):
    one = cube.options(on="000", env={"CREW": "new"})
    one.submit(leave, LEFTOVERS["a receive from itself"]).result()
    assert one.submit(total).result(60) == 1


def test_tidy_jobs_keep_their_crew(cube):
    four = cube.options(ranks=4, on="0**")

    def busy():
        comm = world()
        requests = [comm.isend(tag, comm.rank ^ 1, tag) for tag in range(50)]
        assert [comm.recv(tag=tag) for tag in range(50)] == list(range(50))
        type(requests[0]).waitall(requests)
        comm.Allreduce(np.ones(100_000), np.empty(100_000))
        return os.getpid()

    assert len({job.result() for job in [four.submit(busy) for _ in range(20)]}) == 1


def test_a_thread_that_a_job_leaves_does_not_run_beside_the_next(cube):
    one = cube.options(on="000")
    one.submit(lambda: threading.Thread(target=time.sleep, args=[1000], daemon=True).start()).result()
    assert one.submit(threading.active_count).result() == 1


def test_an_edited_module_runs_in_its_new_form(cube, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    two = cube.options(ranks=2, on="00*", env={"PYTHONDONTWRITEBYTECODE": ""})
    for answer in range(3):  # Each edit keeps the file's length, within one second.
        (tmp_path / "edited.py").write_text(f"ANSWER = {answer}")
        assert two.submit(lambda: importlib.import_module("edited").ANSWER).rank_results() == [answer] * 2


def test_thousands_of_jobs_that_never_free_a_communicator(cube):
    def split():
        comm = world()
        return comm.Split(comm.rank % 2).size, psutil.Process().memory_info().rss

    two = cube.options(ranks=2, on="00*")
    sizes, memory = zip(*(job.result() for job in [two.submit(split) for _ in range(5000)]), strict=True)
    assert set(sizes) == {1}
    assert max(memory[2500:]) < max(memory[:2500]) + (8 << 20)
