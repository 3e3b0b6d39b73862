"""Calls with `cache`, and drivers that are killed."""

import importlib
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import hcrt
from hcrt.store.journal import load
from hcrt.store.rundir import RunDirectory
from tests.helpers.program import ENV, TIMEOUT


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    with hcrt.Cube(2, dir=tmp_path_factory.mktemp("cache") / "run") as cube:
        yield cube


def drive(folder, script, *words, code=0, **env):
    (folder / "driver.py").write_text(textwrap.dedent(script))
    argv = [sys.executable, "driver.py", *map(str, words)]
    ended = subprocess.run(argv, cwd=folder, env=ENV | env, capture_output=True, text=True, timeout=TIMEOUT)
    assert ended.returncode == code, ended.stderr
    return ended.stdout


KINDS = """
    import dataclasses, enum, functools, sys
    import numpy as np
    import hcrt, helper

    class Phase(enum.Enum):
        GAS = 1

    @dataclasses.dataclass(frozen=True)
    class Point:
        x: float
        tags: frozenset = frozenset({"a", "b", "c"})

        def moved(self):
            return Point(self.x + STEP)

    STEP = 1

    def energy(point, phase=Phase.GAS):
        return point.moved() if "b" in {"a", "b", "z"} else helper.twice(phase.value)

    def factorial(n):
        return n * factorial(n - 1) if n else 1

    with hcrt.connect(sys.argv[1]) as cube:
        cached = cube.options(cache=True)
        first = cached.submit(energy, Point(1.0))
        jobs = [
            first,
            cached.submit(energy, first),
            cached.submit(energy, Point(5.0), phase=Phase.GAS),
            cached.submit(functools.partial(factorial, 5)),
            cached.submit(np.sum, cube.share(np.arange(5))),
            cached.options(ranks=2).submit(helper.twice, np.ones(2)),
            cached.submit(sorted, {"x", "y", "z"}),
        ]
        assert [job.result() for job in jobs[:5]] == [Point(2.0), Point(3.0), Point(6.0), 120, 10]
        assert cached.submit(energy, Point(1.0)).id == first.id
        print([job.id for job in jobs])
"""


def test_keys_are_the_same_in_a_new_process(cube, tmp_path):
    (tmp_path / "helper.py").write_text("def twice(x):\n    return 2 * x\n")
    ids = drive(tmp_path, KINDS, cube.dir, PYTHONHASHSEED="1")
    assert drive(tmp_path, "\n    # The lines move down.\n" + KINDS, cube.dir, PYTHONHASHSEED="2") == ids


def test_whatever_changes_the_result_changes_the_key(cube, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    cached = cube.options(cache=True)

    def script(text):
        exec(text, scope := {"__name__": "__main__"})
        return cached.submit(scope["f"]).result()

    (tmp_path / "outer_of_cache.py").write_text("def f():\n    from inner_of_cache import N\n    return N\n")
    (tmp_path / "inner_of_cache.py").write_text("N = 0")
    importlib.invalidate_caches()
    outer = importlib.import_module("outer_of_cache")
    for n in (1, 2, 1):
        (tmp_path / "inner_of_cache.py").write_text(f"N = {n}")
        (tmp_path / "input").write_text(str(n))
        monkeypatch.setenv("N", str(n))
        assert cached.submit(outer.f).result() == n
        assert script("def f():\n    import inner_of_cache\n    return inner_of_cache.N") == n
        assert script(f"def f(): return {n}") == n
        assert script(f"def f(n={n}): return n") == n
        assert script(f"N = [{n}]\ndef g(): return N[0]\ndef f(): return g()") == n
        assert script(f"class A:\n    def n(self): return {n}\nf = A().n") == n
        assert script("import os\ndef f(): return int(os.environ['N'])") == n
        assert cached.submit(np.sum, np.full(1, n)).result() == n
        assert cached.submit(abs, cube.share(n)).result() == n
        assert cached.submit(abs, cube.submit(abs, n)).result() == n
        assert cached.options(env={"M": n}).submit(os.getenv, "M").result() == str(n)
        assert cached.options(stdin="input").submit(input).result() == str(n)
        assert cached.options(ranks=n).submit(lambda: hcrt.here().size).result() == n
    assert [cached.submit(repr, x).result() for x in (1, 1.0, True, "1")] == ["1", "1.0", "True", "'1'"]


def test_what_cannot_be_keyed_or_has_lost_its_output_runs_again(cube, tmp_path):
    cached = cube.options(cache=True, cwd=tmp_path)
    with pytest.warns(RuntimeWarning, match="import_module"):
        draws = {cached.submit(lambda: importlib.import_module("os").urandom(9)).result() for _ in range(2)}
    assert len(draws) == 2

    def make():
        job = cached.options(outputs="made").submit((tmp_path / "made").touch)
        job.result()
        return job.id

    assert (first := make()) == make()
    (tmp_path / "made").unlink()
    assert make() != first


def test_a_cached_result_is_a_copy_and_takes_on_a_new_name(cube):
    cube.options(cache=True, name="old").submit(list, "ab").result().clear()
    with cube.options(cache=True, name="new") as renamed:
        assert renamed.submit(list, "ab").result() == ["a", "b"]
    assert cube.job("new").result() == cube.job("old").result() == ["a", "b"]


SEARCH = """
    import os, signal, sys
    from scipy.optimize import minimize
    import hcrt

    def cost(x):
        from mpi4py.MPI import COMM_WORLD as world
        return world.allreduce((x[world.rank] - world.rank - 1) ** 2)

    with hcrt.Cube(2, dir=sys.argv[1]) as cube:
        pair, calls = cube.options(ranks=2, cache=True), []

        def evaluate(x):
            calls.append(job := pair.submit(cost, x))
            if len(calls) == int(sys.argv[2]):
                os.kill(os.getpid(), signal.SIGKILL)
            return job.result()

        best = minimize(evaluate, [0.0, 0.0], method="Nelder-Mead", options={"maxfev": 40})
    print(best.x.tolist(), best.fun)
"""


INITIALIZED = """
    import sys
    import hcrt

    def load(n):
        global N
        N = n

    with hcrt.Cube(1, dir="run", initializer=load, initargs=(sys.argv[1],)) as cube:
        job = cube.options(cache=True).submit(lambda: N)
        print(job.result(), job.id)
"""


def test_the_key_covers_the_initializer(tmp_path):
    assert [drive(tmp_path, INITIALIZED, word) for word in "aba"] == ["a 1\n", "b 2\n", "a 1\n"]


STUBBORN = """
    import os, signal, time
    import hcrt

    def linger():
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), os._exit(0)))
        open("began", "w")
        time.sleep(60)

    with hcrt.Cube(1, dir="run") as cube:
        if not os.path.exists("began"):
            cube.submit(linger)
            while not os.path.exists("began"):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_new_driver_waits_for_the_launch_of_a_killed_one_to_end(tmp_path):
    drive(tmp_path, STUBBORN, code=-9)
    drive(tmp_path, STUBBORN)
    assert [job.state for job in load(RunDirectory(tmp_path / "run")).jobs.values()] == ["cancelled"]


def test_a_search_that_is_killed_three_times_ends_alike_and_repeats_nothing(tmp_path):
    for kill_at in (5, 14, 30):
        drive(tmp_path, SEARCH, "killed", kill_at, code=-9)
    assert drive(tmp_path, SEARCH, "killed", 0) == drive(tmp_path, SEARCH, "undisturbed", 0)

    def finished(name):
        return sorted(
            job.task.key for job in load(RunDirectory(tmp_path / name)).jobs.values() if job.state == "done"
        )

    assert finished("killed") == finished("undisturbed")
