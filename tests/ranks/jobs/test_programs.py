"""Unmodified programs behave as they do under mpiexec, and forked scripts as if they were executed."""

import subprocess
import sys

import pytest

import hcrt
from tests.helpers.program import BIN

SUM_IN_C = r"""
#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d of %d: %d %s\n", rank, size, sum, argv[1]);
    return MPI_Finalize();
}
"""

OWN_INIT = """
import mpi4py
mpi4py.rc(initialize=False, finalize=False)
from mpi4py import MPI
assert not MPI.Is_initialized()
MPI.Init()
print(MPI.COMM_WORLD.allreduce(1))
MPI.Finalize()
"""

WINDOW_AND_FILE = """
import numpy as np
from mpi4py import MPI
comm = MPI.COMM_WORLD
held = np.zeros(1, "u1")
window = MPI.Win.Create(held, comm=comm)
window.Fence()
window.Put(np.array([65 + comm.rank], "u1"), (comm.rank + 1) % comm.size)
window.Fence()
window.Free()
file = MPI.File.Open(comm, "letters", MPI.MODE_CREATE | MPI.MODE_WRONLY)
file.Write_at_all(comm.rank, held)
file.Close()
"""

SELF_PORTRAIT = """
import atexit, os, signal, sys, threading, time
import __main__
atexit.register(print, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread ends"))).start()
print(sys.argv, sys.path, __name__, __main__.__dict__ is globals(), sorted(globals()), sep="\\n")
print(globals().get("__file__"), __spec__ and __spec__.name, __package__, os.getcwd(), repr(sys.stdin.read()))
print([signal.getsignal(number) for number in (2, 13, 15, 17)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
print(sys.flags.optimize, sys.orig_argv[1:], sys.getrecursionlimit())
unclosed = open("unclosed", "w")
unclosed.write("flushed at exit")
"""


def outputs(job):
    return [done.stdout for done in job.rank_results()]


def test_mpi4pys_ring_test(cube):
    done = cube.options(ranks=4).run("python -m mpi4py.bench ringtest").result()
    assert "(4 processes, 1 bytes)" in done.stdout


def test_a_c_program(cube, tmp_path):
    (tmp_path / "sum.c").write_text(SUM_IN_C)
    subprocess.run([BIN / "mpicc", "sum.c", "-o", "sum"], cwd=tmp_path, check=True)
    job = cube.options(ranks=3, cwd=tmp_path).run(["./sum", "$(a b)"])
    assert outputs(job) == [f"{rank} of 3: 3 $(a b)\n" for rank in range(3)]


def test_a_helper_module_that_reads_its_rank_at_import(cube, tmp_path):
    (tmp_path / "place.py").write_text("from mpi4py.MPI import COMM_WORLD as c\nrank, size = c.rank, c.size")
    (tmp_path / "main.py").write_text("import place\nprint(place.rank, place.size)")
    for size in (2, 4, 2):
        job = cube.options(ranks=size, cwd=tmp_path).run("python main.py")
        assert outputs(job) == [f"{rank} {size}\n" for rank in range(size)]


def test_a_script_that_initialises_mpi_itself(cube):
    assert outputs(cube.options(ranks=2).run(["python", "-c", OWN_INIT])) == ["2\n"] * 2


def test_one_sided_calls_and_file_io(cube, tmp_path):
    cube.options(ranks=4, cwd=tmp_path).run(["python", "-c", WINDOW_AND_FILE]).result()
    assert (tmp_path / "letters").read_text() == "DABC"


@pytest.mark.parametrize(
    "words",
    [
        ["app/__main__.py", "-x", "a b"],
        ["./link.py"],
        ["-m", "app", "x"],
        ["app"],
        ["-c", SELF_PORTRAIT, "x"],
        ["-u", "link.py"],
        ["-O", "link.py"],
    ],
    ids=["file", "link", "module", "folder", "text", "forked flag", "other flag"],
)
def test_a_script_sees_what_python_would_show_it(cube, tmp_path, words):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(SELF_PORTRAIT)
    (tmp_path / "link.py").symlink_to("app/__main__.py")
    argv = [sys.executable, *words]

    seen = cube.options(cwd=tmp_path).run(argv).result().stdout

    assert (tmp_path / "unclosed").read_text() == "flushed at exit"
    assert seen == subprocess.check_output(argv, cwd=tmp_path, stdin=subprocess.DEVNULL, text=True)


@pytest.mark.parametrize(
    "source",
    ["raise SystemExit(7)", "raise SystemExit('why')", "def f(): 1 / 0\nf()", "def (", "import absent", None],
)
def test_a_script_fails_as_it_would_under_python(cube, tmp_path, source):
    if source:
        (tmp_path / "script.py").write_text(source)
    argv = [sys.executable, "script.py"]
    expected = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)

    error = cube.options(cwd=tmp_path).run(argv).exception()

    assert (error.returncode, error.stderr) == (expected.returncode, expected.stderr)


@pytest.mark.parametrize(
    "source",
    [
        "import pathlib; pathlib.kept = open('out', 'w'); pathlib.kept.write('unflushed')",
        "import os\nclass Last:\n    def __del__(self, write=os.write): write(1, b'deleted')\nlast = Last()",
        "def steps():\n    try: yield\n    finally: print('closed')\nheld = steps(); next(held)",
        "import ctypes; libc = ctypes.CDLL(None); libc.printf(b'buffered in C')",
        "import atexit; atexit.register(lambda: print(__import__('json').dumps([])))",
    ],
    ids=["open file", "finaliser", "generator", "C output", "exit handler"],
)
def test_a_script_ends_as_it_would_under_python(cube, tmp_path, source):
    def written():
        return [path.read_text() for path in tmp_path.iterdir()]

    argv = [sys.executable, "-c", source]
    found = cube.options(cwd=tmp_path).run(argv).result().stdout, written()
    assert any(found)
    assert found == (subprocess.check_output(argv, cwd=tmp_path, text=True), written())


def test_python_behind_a_wrapper_keeps_its_own_path_and_sitecustomize(cube, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    argv = ["sh", "-c", "python -c 'import sys; print(sys.path[1])'"]
    job = cube.options(ranks=2, env={"PYTHONPATH": str(tmp_path)}).run(argv)
    assert outputs(job) == [f"mine\n{tmp_path}\n"] * 2


def test_a_scripts_own_modules_win_over_those_that_hcrt_has_imported(cube, tmp_path):
    (tmp_path / "queue.py").write_text("mine = 1")
    (tmp_path / "msgspec").mkdir()
    (tmp_path / "msgspec/__init__.py").write_text("mine = 2")
    (tmp_path / "main.py").write_text("import queue, msgspec\nprint(queue.mine, msgspec.mine)")
    assert cube.options(cwd=tmp_path).run("python main.py").result().stdout == "1 2\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_script_may_use_multiprocessing(cube, tmp_path, method):
    (tmp_path / "main.py").write_text(f"""
import multiprocessing
def square(x): return x * x
if __name__ == "__main__":
    with multiprocessing.get_context("{method}").Pool(1) as pool:
        print(pool.map(square, range(4)))
""")
    assert cube.options(cwd=tmp_path).run("python main.py").result().stdout == "[0, 1, 4, 9]\n"


def test_a_missing_program_is_named(cube):
    with pytest.raises(hcrt.JobFailed, match="could not start: no-such-solver: No such file") as caught:
        cube.options(ranks=2).run("no-such-solver").result()
    assert caught.value.returncode == 127
