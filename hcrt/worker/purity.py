"""Recognises calls that can only compute and communicate, and so cannot change their process.

Looking over the process after a job costs more than such a call does. A call is pure if it starts from plain
values, and every name in its code is on a short list, so that it can reach nothing else.
"""

import builtins
import dis
import functools
import math
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from hcrt.wire.pickles import PLAIN

_MODULES = frozenset(
    {"math", "random", "time", "os", "numpy", "numpy.random", "mpi4py", "mpi4py.MPI", "hcrt"}
)
_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in """abs all any bool complex dict divmod enumerate float int len list max min pow range
    reversed round set sorted str sum tuple zip""".split()  # noqa: SIM905
)
_ATTRIBUTES = frozenset(
    {name for kind in (math, str, list, dict, set, complex) for name in dir(kind) if name[0] != "_"}
    | {name for name, value in vars(np).items() if isinstance(value, np.ufunc)}
    | set(
        """T arange array dot empty full linspace max mean min ones reshape shape std sum zeros
        linalg norm solve random default_rng rand randn normal uniform gauss integers randint choice
        time perf_counter monotonic process_time thread_time sleep getpid here job node
        MPI COMM_WORLD rank size Get_rank Get_size SUM MAX MIN IN_PLACE send recv sendrecv Send Recv Sendrecv
        barrier bcast reduce allreduce gather allgather scatter alltoall
        Barrier Bcast Reduce Allreduce Gather Allgather Scatter Alltoall""".split()  # noqa: SIM905
    )
) - {"format", "format_map"}  # Those look up attributes.
_READS_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"})
_DEPTH, _MOST_ITEMS = 3, 100


def is_pure(function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    """Return whether this call is sure to leave its process as it finds it."""
    values = (*args, *kwargs.values()) if kwargs else args
    return _is_harmless(function, _DEPTH) and (
        PLAIN.issuperset(map(type, values)) or all(_is_harmless(value, _DEPTH) for value in values)
    )


def _is_harmless(value: Any, depth: int) -> bool:
    kind = type(value)
    if kind is FunctionType:
        return depth > 0 and _is_pure_function(value, depth - 1)
    if kind is ModuleType:
        return value.__name__ in _MODULES
    if kind is BuiltinFunctionType or kind is type:
        return value in _BUILTINS or getattr(value, "__self__", None) is math
    if kind is tuple or kind is list:
        return len(value) <= _MOST_ITEMS and PLAIN.issuperset(map(type, value))
    if kind is np.ndarray:
        return not value.dtype.hasobject
    return kind in PLAIN or value is getattr(sys.modules.get("mpi4py.MPI"), "COMM_WORLD", None)


def _is_pure_function(function: FunctionType, depth: int) -> bool:
    names = _globals_of(function.__code__)
    if names is None or function.__kwdefaults__:
        return False
    try:
        if function.__closure__ and not all(
            _is_harmless(cell.cell_contents, depth) for cell in function.__closure__
        ):
            return False
    except ValueError:  # A variable that has no value yet.
        return False
    scope = function.__globals__
    for name in names:
        if not _is_harmless(scope[name] if name in scope else vars(builtins).get(name), depth):
            return False
    return not function.__defaults__ or PLAIN.issuperset(map(type, function.__defaults__))


@functools.lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    """Return the globals that code reads, or None if it names anything else that is not on the lists."""
    names = set()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation == "LOAD_GLOBAL":
            names.add(name)
        elif operation == "LOAD_BUILD_CLASS":
            return None
        elif instruction.opcode in dis.hasname:
            allowed = _MODULES if operation == "IMPORT_NAME" else _ATTRIBUTES
            if name not in allowed or operation not in (*_READS_ATTRIBUTE, "IMPORT_NAME"):
                return None
    for inner in (_globals_of(each) for each in code.co_consts if isinstance(each, CodeType)):
        if inner is None:
            return None
        names.update(inner)
    return tuple(names)
