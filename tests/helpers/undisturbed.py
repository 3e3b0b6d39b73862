"""The folders that the programs of `natural` run in, and what they leave there without hcrt."""

import subprocess
import sys

from tests.helpers import natural
from tests.helpers.program import BIN


def prepared(folder, *signs):
    folder.mkdir()
    (folder / "appended").write_text("from before\n")
    for sign in signs:
        (folder / sign).touch()
    return folder


def contents(folder):
    """Return the content of each file, and None for each folder."""
    paths = (path for path in folder.rglob("*") if path.name not in natural.SIGNS)
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in paths}


def plain_run(folder, names, ranks=1, script=natural.__file__):
    launcher = [BIN / "mpiexec", "-n", str(ranks)] if ranks > 1 else []
    subprocess.run([*launcher, sys.executable, script, names], cwd=prepared(folder), check=True)
    return contents(folder)
