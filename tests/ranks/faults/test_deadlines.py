"""A slow host does not blame a job, and a crew that hangs outside its job does not keep its nodes."""

import os
import socket
import time
from pathlib import Path

import psutil
import pytest

import hcrt
from hcrt.host.lifecycle.core import TICK_PERIOD
from tests.helpers.cubes import by_value, record, running
from tests.helpers.faults import agent_of, doomed_cube, host_of
from tests.helpers.jobs import await_file
from tests.helpers.program import TIMEOUT, is_alive, until

by_value(__name__)


@pytest.mark.parametrize("find", [host_of, agent_of])
def test_a_job_that_ends_in_time_while_hcrt_is_stalled_is_done(find):
    with doomed_cube(3) as cube:
        limited = cube.options(timeout=2, retries=1)
        for warm in [limited.submit(int), limited.run(["true"])]:
            warm.result(TIMEOUT)
        wait = "until [ -e go ]; do sleep 0.01; done; echo ran >> marks"
        jobs = [limited.submit(await_file, "go"), limited.run(["sh", "-c", wait])]
        jobs.append(limited.run(["python", "-c", "import os\nwhile not os.path.exists('go'): pass"]))
        limit = max(running(cube, job)["started"] for job in jobs) + 2
        stalled = find(cube)
        stalled.suspend()
        Path("go").touch()
        until(lambda: time.time() > limit + TICK_PERIOD / 2)
        stalled.resume()
        assert [job.exception(TIMEOUT) for job in jobs] == [None] * 3
        assert [record(cube, job)["attempts"] for job in jobs] == [1] * 3
        assert Path("marks").read_text() == "ran\n"


def hang_after_returning():
    socket.socket.sendall = lambda *_: time.sleep(1000)  # The worker cannot say that it is idle.
    return os.getpid()


def test_crews_that_hang_as_they_start_or_close_give_their_nodes_back(folder):
    (folder / "slow").mkdir()
    (folder / "slow/sitecustomize.py").write_text("import time; time.sleep(1000)")
    with doomed_cube(4) as cube:
        new, warm, closing = (cube.options(on=node, timeout=1) for node in ("00", "01", "10"))
        psutil.Process(frozen := warm.submit(os.getpid).result(TIMEOUT)).suspend()
        never_started = new.options(env={"PYTHONPATH": str(folder / "slow")}).submit(int)
        second_try = warm.submit(os.getpid)
        stuck = closing.submit(hang_after_returning).result(TIMEOUT)

        with pytest.raises(hcrt.JobTimeout, match="hung as they started"):
            never_started.result(TIMEOUT)
        assert second_try.result(TIMEOUT) != frozen
        assert record(cube, second_try)["attempts"] == 1
        assert cube.options(ranks=4).run(["true"]).result(TIMEOUT).returncode == 0
        assert not is_alive(frozen) and not is_alive(stuck)
