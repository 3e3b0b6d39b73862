"""Only a run's owner can submit to it or read it."""

import os
import subprocess
import sys
import tempfile

import pytest

import hcrt
from tests.helpers.program import finish

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

# The user `nobody` may be unable to read this Python, so hcrt is imported while the process is still root's.
AS_NOBODY = """
import importlib, os, pkgutil, sys
import hcrt.cli
for module in pkgutil.iter_modules(hcrt.cli.__path__, "hcrt.cli."):
    importlib.import_module(module.name)
os.setgroups([])
os.setgid(65534)
os.setuid(65534)
"""


@pytest.fixture(scope="module")
def cube():
    """A run in a folder that anyone may enter, begun with a umask that keeps nothing private."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        umask = os.umask(0)
        try:
            cube = hcrt.Cube(1, dir=f"{folder}/run")
        finally:
            os.umask(umask)
        cube.run(["echo", "secret"]).result()
        yield cube
        cube.close()


def as_nobody(code, *words, exit_code):
    argv = [sys.executable, "-c", AS_NOBODY + code, *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return finish(subprocess.Popen(argv, cwd="/", text=True, **pipes), exit_code)


def hcrt_as_nobody(verb, cube, *words, exit_code=2):
    done = as_nobody("hcrt.cli.main.main()", verb, "--dir", cube.dir, *words, exit_code=exit_code)
    assert "secret" not in done.stdout
    return done.stderr


@pytest.mark.parametrize(
    "words", [("submit", "/bin/true"), ("stop",), ("jobs",), ("logs", "1")], ids=" ".join
)
def test_another_user_is_refused(cube, words):
    stderr = hcrt_as_nobody(words[0], cube, *words[1:])
    assert "another user" in stderr or "Permission denied" in stderr
    assert len(cube.jobs()) == 1


def test_another_user_can_open_no_file_of_the_run(cube):
    code = "print([path for path in sys.argv[1:] if os.access(path, os.R_OK) or os.access(path, os.W_OK)])"
    paths = [cube.dir.parent, cube.dir, *cube.dir.rglob("*")]
    assert len(paths) > 4
    assert as_nobody(code, *paths, exit_code=0).stdout == f"{[str(cube.dir.parent)]}\n"


def test_an_owner_who_shares_the_folder_still_keeps_the_cube(cube):
    cube.dir.chmod(0o755)
    (cube.dir / "socket").chmod(0o777)
    try:
        hcrt_as_nobody("submit", cube, "/bin/true", exit_code=3)
    finally:
        cube.dir.chmod(0o700)
    assert len(cube.jobs()) == 1
