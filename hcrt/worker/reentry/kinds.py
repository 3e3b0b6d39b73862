"""What hcrt knows of particular types and libraries."""

import functools
import gc
import io
import re
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from hcrt.wire.installed import is_installed

# These cannot change, and hold nothing that can.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, CodeType, *np.sctypeDict.values()}
)
ATOMS -= {np.void}

FILES = (io.TextIOWrapper, io.BufferedRandom, io.BufferedWriter, io.BufferedReader, io.FileIO)  # Outer first.

# Handles hold nothing that a step changes and an answer depends on, so the ones that the code before the loop
# makes again will do.
_HANDLES = frozenset(
    {
        "_csv.writer",
        "_thread.RLock",
        "_thread.lock",
        "builtins.SuperLU",
        "concurrent.futures._base.Executor",
        "functools._lru_cache_wrapper",
        "logging.Filterer",
        *(f"mpi4py.MPI.{name}" for name in ("Comm", "Datatype", "Group", "Info", "Op", "Prequest")),
        "multiprocessing.pool.Pool",
        "os._Environ",
        "scipy.sparse.linalg._dsolve._superlu.SuperLU",
        "tqdm.std.tqdm",
        "weakref.ReferenceType",
    }
)

# These open files where Python cannot see it, so what a step writes with them could not be undone.
_UNSEEN_WRITERS = frozenset({"adios2", "netCDF4", "tables"})
# The same, as names in code.
UNSEEN_WRITES = frozenset({"HDFStore", "MODE_APPEND", "MODE_RDWR", "netCDF4", "to_hdf", "to_netcdf"})

# Cloudpickle makes copies of these, which would no longer follow what they are views of.
DICT_VIEWS = {
    type(getattr(kind(), method)()): method
    for kind in (dict, OrderedDict)
    for method in ("keys", "values", "items")
}


def base_names(kind: type) -> list[str]:
    return [f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__]


def handle_name(item: object) -> str:
    """Return what kind of handle this is, or nothing if it is none."""
    return _handle_name(type(item))  # type: ignore[arg-type]


@functools.lru_cache(256)
def _handle_name(kind: type) -> str:
    return next((name.rpartition(".")[2] for name in base_names(kind) if name in _HANDLES), "")


def carried_with(handle: Any) -> list[object]:
    """Return the objects behind a handle that steps can change through it."""
    match handle_name(handle):
        case "writer":
            return [part for part in gc.get_referents(handle) if isinstance(part, BuiltinFunctionType)]
        case "_lru_cache_wrapper":
            return [handle.__wrapped__]
    return []


def attributes_of(handle: Any) -> tuple[str, ...]:
    """Return those of a handle's attributes that steps change and code may look at."""
    if handle_name(handle) != "Filterer":
        return ("n", "total", "desc") if handle_name(handle) == "tqdm" else ()
    parts = vars(handle)
    if is_installed(getattr(sys.modules.get(type(handle).__module__), "__file__", None) or ""):
        names = {"level", "filters", "buffer"}
    else:
        names = parts.keys() - {"lock", "stream", "manager", "parent", "handlers", "_cache"}
    return tuple(
        sorted(names & parts.keys() | ({"stream"} if type(parts.get("stream")) is io.StringIO else set()))
    )


def fingerprint(handle: Any) -> object:
    """Return what would show that a handle has been made from other values."""
    match handle_name(handle):
        case "Comm" if handle:
            return handle.rank, handle.size
        case "lock":
            return handle.locked() or None
        case "SuperLU":
            return handle.solve(np.ones(handle.shape[0], np.float32)).tobytes()
    return None


def count_arguments(count: object) -> tuple[int, int] | None:
    """Return the next value and the step of an `itertools.count` of integers, which only its text shows."""
    found = re.fullmatch(r"count\((-?\d+)(?:, (-?[1-9]\d*))?\)", repr(count))
    return found and (int(found[1]), int(found[2] or 1))


def raw_file(item: Any) -> io.FileIO | None:
    """Return the file under a stream, if it is a plain one with nothing but Python's buffers in between."""
    for kinds, attribute in ((FILES[:1], "buffer"), (FILES[1:4], "raw")):
        if type(item) in kinds:
            item = getattr(item, attribute)
    return item if type(item) is io.FileIO else None


def is_importable(item: FunctionType | type) -> bool:
    found: Any = sys.modules.get(item.__module__)
    for name in item.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is item


def is_written_in_c(kind: type) -> bool:
    return not kind.__flags__ & 1 << 9 or bool(kind.__flags__ & 1 << 8)  # It is static, or immutable.


def pickles_itself(kind: type) -> bool:
    methods = ("__reduce_ex__", "__reduce__", "__getstate__")
    return any(getattr(kind, method) is not getattr(object, method) for method in methods)


def is_filled_once(kind: type) -> bool:
    """On an object that exists, pybind11 ignores `__setstate__`, and nanobind refuses it."""
    owner = next((base for base in kind.__mro__ if "__setstate__" in vars(base)), None)
    if owner is None or isinstance(vars(owner)["__setstate__"], FunctionType):
        return False
    return owner.__module__.partition(".")[0] not in (*sys.stdlib_module_names, "numpy")


def hidden_state(item: object, owns: Callable[[ModuleType], bool]) -> str:
    """Return why steps that use this module, class or function may change what hcrt cannot see."""
    if isinstance(item, ModuleType):
        name = item.__name__
    elif isinstance(item, type | BuiltinFunctionType | FunctionType) or "cython_func" in type(item).__name__:
        name = str(item.__module__)
    else:
        return ""
    module = sys.modules.get(name)
    if name.partition(".")[0] in _UNSEEN_WRITERS:
        return "whose files hcrt cannot follow"
    if name == "atexit":
        return "whose handlers hcrt cannot save"
    if module and str(vars(module).get("__file__")).endswith(".so") and owns(module):
        return "compiled code whose own variables hcrt cannot save"
    if name == "matplotlib.pyplot" and module and module.get_fignums():
        return "whose open figures hcrt cannot save"
    return ""
