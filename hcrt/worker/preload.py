"""Imports modules once for all the workers that are forked, in such a way that no job can tell.

A module of the user's own is first tried out by `trial.py`. What any module takes from the process as it is
imported is noted, and a job that would give it something else gets a new Python instead of a fork.
"""

import contextlib
import ctypes
import gc
import importlib
import importlib.util
import os
import random
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy.random

from hcrt.worker import generators, sources
from hcrt.worker.spies import paths_used, spy, variables_read
from hcrt.worker.teardown import Teardown
from hcrt.worker.trial import try_out

# Variables that Python, the loader, or compiled libraries read as they are loaded.
_READ_AT_START = re.compile(
    r"PYTHON|LD_|LANG|LC_|TZ$|MALLOC_|GLIBC_|G?OMP_|KMP_|OPENBLAS_|MKL_|BLIS_|NPY_|NUMPY_|MPI4PY_|UCX_"
)
_MPI_LIBRARY = re.compile(r"/.*/libmpi(?:ch)?(?:_\w+)?\.so[.\d]*$", re.M)
_CURE = "which would make every rank a job of its own; leave it out, and preload the libraries that it uses"


class _Imports:
    """What the preloaded modules have taken from this process, and what they have done to it."""

    def __init__(self) -> None:
        self.env, self.cwd = dict(os.environ), ""
        self.can_fork = True
        self.variables: set[str] = set()
        self.prefixes: set[str] = (
            set()
        )  # A package's name: DASK, for one, begins the variables that it reads.
        self.paths: set[str] = set()  # Relative ones that were looked for, such as matplotlibrc.
        self.effects: list[Callable[[], object]] = []  # To be done again in each worker.

    def read_from(self, env: Mapping[str, str]) -> dict[str, str]:
        return {
            name: value
            for name, value in env.items()
            if _READ_AT_START.match(name) or name in self.variables or name.partition("_")[0] in self.prefixes
        }


_imports = _Imports()


def load(modules: Sequence[str], folders: Sequence[str]) -> str:
    """Import the user's modules, and return what is wrong with them."""
    added = [os.path.abspath(folder) for folder in folders]
    sys.path[:0] = added
    sys.modules["mpi4py.MPI"] = None  # type: ignore[assignment]  # Makes importing it fail.
    try:
        for name in modules:
            error, shareable = try_out(name, _import) if _is_own(name) else ("", [name])
            if not error:
                with _noting_effects():
                    error = next(filter(None, map(_import, shareable)), "")
            if error:
                return f'cannot preload "{name}": {error}'
    finally:
        del sys.modules["mpi4py.MPI"]
        for folder in added:
            sys.path.remove(folder)
    return ""


def suits(env: Mapping[str, str], cwd: str, script: Sequence[str]) -> bool:
    """Return whether a fork of this process can stand in for a new Python with these variables and folder."""
    paths = () if cwd == _imports.cwd else _imports.paths
    return (
        _imports.can_fork
        and _imports.read_from(env) == _imports.read_from(_imports.env)
        and not any(
            os.path.exists(os.path.join(folder, path)) for path in paths for folder in (cwd, _imports.cwd)
        )
    )


def after_fork() -> None:
    """Finish a new worker, once it has its job's descriptors, folder and variables."""
    Teardown(inherits_foreign_code=bool(_imports.effects))
    for effect in _imports.effects:
        effect()


def _is_own(name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except (ImportError, ValueError):  # Importing it will say what is wrong.
        return False
    if spec is None or spec.origin in ("built-in", "frozen"):
        return False
    return not sources.is_installed(spec.origin or f"{next(iter(spec.submodule_search_locations or []))}/")


def _import(name: str) -> str:
    """Import a module, and return what is wrong with it."""
    try:
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ImportError) and error.name in ("mpi4py", "mpi4py.MPI"):
            return f"it imports mpi4py.MPI, {_CURE}"
        return f"{type(error).__name__}: {error}"
    return f"it calls MPI_Init, {_CURE}" if _has_initialised_mpi() else ""


def _has_initialised_mpi() -> bool:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        libraries = set(_MPI_LIBRARY.findall(maps.read()))
    flag = ctypes.c_int()
    for library in libraries:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(library, os.RTLD_NOLOAD | os.RTLD_LAZY).MPI_Initialized(ctypes.byref(flag))
        if flag.value:
            return True
    return False


@contextlib.contextmanager
def _noting_effects() -> Iterator[None]:
    env, modules, watch = dict(os.environ), set(sys.modules), generators.UseDetector()
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    _imports.cwd = os.getcwd()
    with variables_read(_imports.variables.add), paths_used(_note_path), _reseeding_generators():
        yield
    _imports.prefixes |= {name.upper() for name in sys.modules.keys() - modules if "." not in name}
    _imports.prefixes -= {"HCRT", *map(str.upper, sys.stdlib_module_names)}
    # A fork has only one thread, and its global generators are seeded anew.
    _imports.can_fork &= threading.active_count() == 1 and not watch.were_seeded()
    _imports.effects += [
        generators.reseed_torch,
        partial(os.environ.update, os.environ.items() - env.items()),
    ]
    for number, handler in handlers.items():
        if signal.getsignal(number) != handler:
            _imports.effects.append(partial(signal.signal, number, signal.signal(number, handler)))


def _note_path(path: str) -> None:
    if not os.path.isabs(path) and os.path.normpath(path) != ".":
        _imports.paths.add(path)


@contextlib.contextmanager
def _reseeding_generators() -> Iterator[None]:
    """Have each worker seed anew the generators that are made without a seed meanwhile."""
    unseeded: list[random.Random] = []

    def note_seed(generator: random.Random, a: object = None, *_: object, **__: object) -> None:
        unseeded[:] = [each for each in unseeded if each is not generator] + [generator] * (a is None)

    entropies: list[int] = []
    draw = numpy.random.bit_generator.randbits  # type: ignore[attr-defined]

    def draw_entropy(bits: int) -> int:
        entropies.append(draw(bits))
        return entropies[-1]

    numpy.random.bit_generator.randbits = draw_entropy  # type: ignore[attr-defined]
    try:
        with spy(random.Random, "seed", note_seed):
            yield
    finally:
        numpy.random.bit_generator.randbits = draw  # type: ignore[attr-defined]
    _imports.effects += [generator.seed for generator in unseeded]
    for generator in gc.get_objects() if entropies else ():
        if issubclass(type(generator), numpy.random.BitGenerator):
            entropy = getattr(generator.seed_seq, "entropy", None)
            if type(entropy) is int and entropy in entropies:
                _imports.effects.append(generator.__init__)
