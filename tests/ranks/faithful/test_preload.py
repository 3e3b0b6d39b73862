"""`preload` changes nothing but speed."""

import subprocess
import sys

import pytest

import hcrt
from tests.helpers.program import BIN

# Each module is imported by two jobs, in folders of their own, that print its `value`.
MODULES = {
    "constant": "value = sum(range(10))",
    "seeded": "import numpy as np\nrng = np.random.default_rng(1)\nvalue = rng.random()",
    "global_seed": "import numpy as np\nnp.random.seed(1)\ndef __getattr__(_): return np.random.random()",
    "settings": "value = open('settings.txt').read()",
    "optional": "import os\nvalue = os.path.exists('only_b')",
    "compiled": (
        "import ctypes\naccess = ctypes.CDLL(None).access\n"
        "assert not access(b'settings.txt', 0)\nvalue = access(b'only_b', 0)"
    ),
    "folder": "import pathlib\nvalue = pathlib.Path.cwd().name",
    "variable": "import os\nvalue = os.environ.get('CASE')",
    "arguments": "import sys\nvalue = sys.argv[1:]",
    "sets_variable": "import os\nos.environ['SET'] = 'yes'\ndef __getattr__(_): return os.environ['SET']",
    "handler": "import signal\nsignal.signal(15, abs)\ndef __getattr__(_): return signal.getsignal(15)",
    "banner": "print('version 1')\nvalue = 0",
    "thread": (
        "import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()\n"
        "def __getattr__(_): return threading.active_count()"
    ),
}
UNSEEDED = {
    "numpy_rng": "import numpy as np\nrng = np.random.default_rng()\ndraw = rng.random",
    "legacy_rng": "import numpy as np\ndraw = np.random.RandomState().rand",
    "python_rng": "import random\ndraw = random.Random().random",
}
DRAWN = {
    "clock": "import random, time\nseed = time.time_ns()\ndraw = lambda: seed",
    "unique": "import uuid\ntoken = uuid.uuid4()\ndraw = lambda: token",
    "noise": "import numpy as np\nnoise = np.random.rand()\ndraw = lambda: noise",
}
INSTALLED = [f"installed_{name}" for name in UNSEEDED]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    for name, source in (MODULES | UNSEEDED | DRAWN).items():
        (folder / f"{name}.py").write_text(source)
    (folder / "site-packages").mkdir()
    for name, source in zip(INSTALLED, UNSEEDED.values(), strict=True):
        (folder / f"site-packages/{name}.py").write_text(source)
    (folder / "uses_library.py").write_text("import colorsys, time\nbegan = time.time()")
    for case in ("a", "b", "."):
        (folder / case).mkdir(exist_ok=True)
        (folder / case / "settings.txt").write_text(case)
    (folder / "b/only_b").touch()
    return folder


@pytest.fixture(scope="module")
def preloaded(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHONPATH", f"{folder}:{folder}/site-packages")
        with hcrt.Cube(
            1, preload=[*MODULES, *UNSEEDED, *DRAWN, *INSTALLED, "uses_library", "asyncio"]
        ) as cube:
            yield cube


@pytest.mark.parametrize("name", MODULES)
def test_a_job_gets_what_its_own_import_would_give(preloaded, folder, name, monkeypatch):
    for case, env in ("a", {}), ("b", {"CASE": "b"} if name == "variable" else {}):
        argv = [sys.executable, "-c", f"import {name}; print({name}.value)", case]
        found = preloaded.options(cwd=case, env=env).run(argv).result().stdout
        for item in env.items():
            monkeypatch.setenv(*item)
        assert found == subprocess.check_output(argv, cwd=folder / case, text=True)


@pytest.mark.parametrize("name", [*UNSEEDED, *DRAWN, *INSTALLED])
def test_jobs_draw_different_numbers(preloaded, name):
    jobs = [preloaded.run(["python", "-c", f"import {name}; print({name}.draw())"]) for _ in range(2)]
    assert jobs[0].result().stdout != jobs[1].result().stdout


def test_what_can_be_shared_is(preloaded):
    names = ["constant", "seeded", "sets_variable", *INSTALLED, "colorsys", "uses_library"]
    job = preloaded.run(["python", "-c", f"import sys; print(*[n for n in {names} if n not in sys.modules])"])
    assert job.result().stdout == "uses_library\n"


def test_a_preloaded_module_is_imported_again_when_it_is_edited(tmp_path, monkeypatch):
    module = tmp_path / "heavy.py"
    module.write_text("form = 1")
    monkeypatch.chdir(tmp_path)
    look = ["python", "-c", "import sys; print('heavy' in sys.modules, __import__('heavy').form)"]
    with hcrt.Cube(1, preload=["heavy"]) as one:
        assert one.run(look).result().stdout == "True 1\n"
        assert one.submit(eval, "__import__('heavy').form").result() == 1
        module.write_text("form = 2")
        assert one.submit(eval, "__import__('heavy').form").result() == 2
        assert one.run(look).result().stdout == "True 2\n"
        module.write_text("form = (")
        assert "SyntaxError" in one.run(look).exception().stderr
        module.write_text("form = 3")
        assert one.run(look).result().stdout == "True 3\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("from mpi4py import MPI", "imports mpi4py.MPI"),
        (f"import ctypes; ctypes.CDLL('{BIN.parent}/lib/libmpi.so.12').MPI_Init(0, 0)", "calls MPI_Init"),
        ("1 / 0", "ZeroDivisionError"),
    ],
    ids=["mpi4py", "MPI_Init", "error"],
)
def test_a_module_that_cannot_be_preloaded_is_refused(tmp_path, monkeypatch, source, message):
    (tmp_path / "heavy.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hcrt.Refused, match=f'cannot preload "heavy".*{message}'):
        hcrt.Cube(1, preload=["heavy"])
