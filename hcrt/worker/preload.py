"""What the process that forks workers has taken in, and whether a job could tell."""

import importlib
import os
import re
import sys
from collections.abc import Mapping, Sequence

# Variables that Python, the loader, numpy or MPI's own libraries have read before a worker is forked.
_READ_AT_START = re.compile(
    r"PYTHON|LD_|LANG|LC_|TZ$|MALLOC_|GLIBC_|G?OMP_|KMP_|OPENBLAS_|MKL_|NPY_|NUMPY_|MPI4PY_|UCX_"
)


def _read_at_start(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if _READ_AT_START.match(name)}


_settled = _read_at_start(os.environ)


def load(modules: Sequence[str], folders: Sequence[str]) -> str:
    """Import the user's modules, and return what is wrong with them."""
    path = sys.path[:]
    sys.path[:0] = folders
    sys.modules["mpi4py.MPI"] = None  # type: ignore[assignment]  # Makes importing it fail.
    try:
        for name in modules:
            importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ImportError) and error.name in ("mpi4py", "mpi4py.MPI"):
            return (
                f'cannot preload "{name}": it imports mpi4py.MPI, which would make every rank a job of its '
                "own; leave it out, and preload the libraries that it uses"
            )
        return f'cannot preload "{name}": {type(error).__name__}: {error}'
    finally:
        del sys.modules["mpi4py.MPI"]
        sys.path[:] = path
    return ""


def suits(env: Mapping[str, str], cwd: str, script: Sequence[str]) -> bool:
    """Return whether a fork of this process can stand in for a new Python with these variables and folder."""
    return _read_at_start(env) == _settled


def after_fork() -> None:
    """Called in a new worker, once it has its job's descriptors, folder and variables."""
