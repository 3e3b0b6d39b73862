"""GPUs, with made-up devices and a made-up driver."""

import ctypes
import os
import subprocess
import sys
import time
import types

import psutil
import pytest

import hcrt
from tests.helpers.cubes import by_value, record, until
from tests.helpers.paths import DATA

by_value(__name__)

VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "3")
        cube = hcrt.Cube(6, dir=tmp_path_factory.mktemp("run"))
        yield cube
    cube.close()


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, DATA / "libcuda.c"], check=True
    )
    return str(path)


def seen():
    return [os.environ.get(name) for name in VARIABLES]


def hold(path):
    while not path.exists():
        time.sleep(0.01)
    return seen()


def use(driver, gibibytes=0, fail=False):
    library = ctypes.CDLL(driver)
    assert library.use(gibibytes) == 0
    if fail:
        library.fail_assertion()
    return os.getpid()


def test_fractions_share_a_gpu_that_other_jobs_do_not_see_meanwhile(cube, tmp_path):
    assert cube.submit(seen).result() == ["3", None, None]
    jobs = [cube.options(gpus=0.25).submit(hold, tmp_path / "go") for _ in range(5)]
    until(lambda: all(job.running() for job in jobs[:4]))
    assert cube.submit(seen).result() == ["", "", "9999"]
    assert record(cube, jobs[4])["reason"] == "waiting its turn for 1 node and 0.25 of a GPU"
    (tmp_path / "go").touch()
    assert [job.result() for job in jobs] == [["3", "3", "3"]] * 5
    until(lambda: cube.submit(seen).result() == ["3", None, None])


def test_a_job_starts_only_once_the_idle_crews_on_its_gpu_have_ended(cube, tmp_path):
    def linger():
        """Make this process slow to end, as one is that has much to free."""
        sys.modules["slow"] = module = types.ModuleType("slow")
        module.last = type("Slow", (), {"__del__": lambda self, sleep=time.sleep: sleep(0.3)})()
        return os.getpid()

    def are_alive(pids):
        return [psutil.pid_exists(pid) for pid in pids], os.getpid()

    idle = [cube.submit(linger).result(), cube.options(gpus=0.5).submit(linger).result()]
    alive, pid = cube.options(gpus=1).submit(are_alive, idle).result()
    assert alive == [False, False]
    assert cube.options(gpus=1).run(["test", "!", "-e", f"/proc/{pid}"]).exception() is None


def test_crews_stay_warm_while_their_shares_fit(cube, driver):
    halves = [cube.options(gpus=0.5, on=node) for node in ("000", "001")]
    assert len({half.submit(use, driver).result() for half in halves * 3}) == 2


def test_a_crew_whose_context_is_broken_is_replaced(cube, driver):
    gpu = cube.options(gpus=1)
    first = gpu.submit(use, driver).result()
    assert gpu.submit(lambda: ctypes.CDLL(driver).contexts()).result() == 1
    assert gpu.submit(use, driver, fail=True).result() == first
    assert gpu.submit(use, driver).result() != first
    jobs = [gpu.submit(use, driver, fail=number == 3) for number in range(8)]
    assert len({job.result() for job in jobs}) == 2


def test_a_crew_that_keeps_gpu_memory_empties_its_cache_or_is_replaced(cube, driver):
    def cache():
        torch = sys.modules["torch"] = types.ModuleType("torch")
        torch.cuda = types.SimpleNamespace(empty_cache=lambda: use(driver, -50))
        return use(driver, 50)

    gpu = cube.options(gpus=1, env={"CASE": "memory"})
    first = gpu.submit(use, driver, 1).result()
    assert gpu.submit(use, driver, 50).result() == first
    second = gpu.submit(cache).result()
    assert second != first
    assert gpu.submit(use, driver).result() == second
