"""What a warm crew's imports may keep from job to job, and what they may not."""

import compileall
import importlib.util
import os
import subprocess
import threading

import pytest

import hcrt
from tests.helpers.cubes import by_value

by_value(__name__)

WRITER = r"""
#include <stdio.h>
void finish(void *capsule) { FILE *file = fopen("written", "w"); fputs("at the end", file); fclose(file); }
"""
KEEPS_WRITER = """
import ctypes, {holder} as holder
new = ctypes.pythonapi.PyCapsule_New
new.restype, new.argtypes = ctypes.py_object, [ctypes.c_void_p] * 3
holder.writer = new(1, None, ctypes.cast(ctypes.CDLL("./writer.so").finish, ctypes.c_void_p))
"""


@pytest.fixture(scope="module")
def one():
    with hcrt.Cube(1) as cube:
        yield cube


@pytest.fixture
def model(one, tmp_path, monkeypatch):
    """Returns a function that writes a module, and gives the values and pids of three jobs that run it."""
    monkeypatch.syspath_prepend(tmp_path)

    def run(source, folders=("a", "a", "a"), before=""):
        (tmp_path / "model.py").write_text(source)
        call = f"import os; {before}\nimport model; found.append((model.run(), os.getpid()))"

        def job(number):
            exec(call, {"found": (found := []), "number": number})
            return found[0]

        pools = [one.options(cwd=tmp_path / folder) for folder in folders]
        return zip(*[pool.submit(job, number).result() for number, pool in enumerate(pools)], strict=True)

    return run


def test_each_folder_has_its_own_import(model):
    values, _ = model("import os\nfolder = os.path.basename(os.getcwd())\ndef run(): return folder", "abc")
    assert values == ("a", "b", "c")


@pytest.mark.parametrize(
    ("before", "read"),
    [
        ("os.environ['CASE'] = str(number)", "os.environ['CASE']"),
        ("os.mkdir(str(number)); os.chdir(str(number))", "os.path.basename(os.getcwd())"),
    ],
    ids=["variable", "folder"],
)
def test_a_module_that_a_job_has_prepared_the_ground_for_is_not_kept(model, before, read):
    values, _ = model(f"import os\ncase = {read}\ndef run(): return case", before=before)
    assert values == ("0", "1", "2")


def test_what_a_module_sets_as_it_is_imported_stays_with_it(model):
    values, pids = model(
        "import os, signal, numpy as np\n"
        "os.environ['SET'] = 'yes'; signal.signal(15, abs); np.seterr(all='raise')\n"
        "def run(): return os.environ.pop('SET'), signal.signal(15, 0), np.seterr(all='warn')['over']"
    )
    assert values == (("yes", abs, "raise"),) * 3
    assert len(set(pids)) == 1


def test_a_module_that_seeds_as_it_is_imported_does_so_for_each_job(model):
    values, _ = model("import numpy as np\nnp.random.seed(1)\ndef run(): return np.random.rand()")
    assert values == (0.417022004702574,) * 3


@pytest.mark.parametrize(
    "source",
    [
        "file = open('out', 'a')\ndef run(): file.write('x')",
        "import atexit\natexit.register(lambda: open('out', 'a').write('x'))\nrun = int",
    ],
    ids=["file", "exit handler"],
)
def test_what_a_module_leaves_for_the_end_is_done_for_each_job(model, tmp_path, source):
    model(source)
    assert (tmp_path / "a/out").read_text() == "xxx"


@pytest.mark.parametrize(
    "statement",
    [
        "import scipy.stats; scipy.stats.norm.fit([1, 2])",
        "import sklearn.svm; sklearn.svm.SVC().fit([[0], [1]], [0, 1])",
        "import pandas; pandas.DataFrame({'x': [1]}).groupby('x').size().to_csv('out')",
        "import matplotlib.pyplot as plt; plt.plot([1]); plt.savefig('out.png', dpi=20)",
        "import h5py; h5py.File('out', 'w').close()",
        "import torch; torch.set_num_threads(2); torch.ones(200, 200).matmul(torch.ones(200, 200))",
        "import tempfile, logging; logging.basicConfig(); tempfile.TemporaryDirectory().cleanup()",
    ],
    ids=lambda statement: statement.split()[1].strip(";,"),
)
def test_tidy_use_of_a_library_keeps_the_crew(model, statement):
    if not importlib.util.find_spec(statement.split()[1].strip(";,").partition(".")[0]):
        pytest.skip("it is not installed")
    _, pids = model(f"def run(): {statement}")
    assert len(set(pids)) == 1


@pytest.mark.parametrize("holder", ["__main__", "os"])
@pytest.mark.parametrize("kind", ["script", "fresh function"])
def test_objects_of_compiled_types_are_destroyed_at_the_end(one, tmp_path, holder, kind):
    (tmp_path / "writer.c").write_text(WRITER)
    subprocess.run(["gcc", "-shared", "-fPIC", "writer.c", "-o", "writer.so"], cwd=tmp_path, check=True)
    pool, source = one.options(cwd=tmp_path, fresh=True), KEEPS_WRITER.format(holder=holder)
    (pool.run(["python", "-c", source]) if kind == "script" else pool.submit(exec, source, {})).result()
    assert (tmp_path / "written").read_text() == "at the end"


def test_a_crash_at_the_end_of_the_process_fails_the_job(one):
    with pytest.raises(hcrt.JobFailed, match="exited with code 5"):
        one.submit(lambda: __import__("atexit").register(os._exit, 5) and None).result()


def test_an_edit_among_many_modules_is_noticed_and_no_bytecode_is_deleted(one, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for number in range(100):
        (tmp_path / f"part_{number}.py").write_text("value = 0")
    compileall.compile_dir(tmp_path, quiet=1)
    for path in tmp_path.glob("__pycache__/*"):
        if not path.name.startswith("part_70."):
            os.utime(path, (1, 1))  # As after a copy that has not kept the times.
    for value in range(1, 4):
        assert (
            one.submit(lambda: sum(__import__(f"part_{n}").value for n in range(100))).result() == value - 1
        )
        assert one.submit(int).result() == 0
        (tmp_path / "part_70.py").write_text(f"value = {value}")
    assert sum(path.stat().st_mtime == 1 for path in tmp_path.glob("__pycache__/*")) == 99


def test_a_failure_is_reported_although_a_thread_waits_for_ever(tmp_path):
    def fail():
        threading.Thread(target=threading.Event().wait).start()
        raise ValueError("on purpose")

    with hcrt.Cube(1, dir=tmp_path) as cube:
        assert type(cube.submit(fail).exception()) is ValueError
    assert "threads or children still run: ending them" in (tmp_path / "logs/1.log").read_text()
