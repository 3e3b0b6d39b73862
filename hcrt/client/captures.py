"""Finds the globals of a function that each rank would have had its own value of, had it run the script.

A function that is sent by value takes its globals along. So after `rank = comm.rank` at the top of the
client's script, `rank` would be 0 on every rank of the job, and the answer silently wrong. After
`rng = default_rng()`, every job would draw the same numbers.
"""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from hcrt.errors import Refused

_PROPERTIES = frozenset({"rank", "size"})
_METHODS = frozenset({"Get_rank", "Get_size"})
_MAKES_COMMUNICATOR = re.compile(r"Dup|Clone|Split.*|Create.*|Sub|Get_group")
# What these return is the same on every rank, whatever they are given.
_SAME_EVERYWHERE = frozenset({"bcast", "Cube", "connect", "options", "submit", "map", "run", "result"})
_LIKE_COMMUNICATOR = re.compile(r"comm|world|cart", re.IGNORECASE)
_GENERATORS = frozenset({"Generator", "RandomState", "Random"})
_WITHOUT_SEED = re.compile(
    r"[\w.]*(default_rng|RandomState|Random|Generator)"
    r"\(((seed=)?None|[\w.]*(PCG64|MT19937|Philox|SFC64)\w*\(\))?\)"
)
_SEEDS = frozenset({"seed", "setstate", "set_state", "state"})
_USUAL_NAMES = frozenset({"rank", "myrank", "my_rank", "RANK"})  # For when there is no source to read.
_DEFAULT = "a default argument"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def refuse_captured_rank(function: FunctionType, captured: Mapping[str, Any]) -> None:
    """`captured` holds the globals and the variables of enclosing functions that the function uses."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None:
        return
    code, scope = function.__code__, function.__globals__
    sources = _sources(function)
    if any(sources):
        communicators = frozenset(name for name, value in list(scope.items()) if isinstance(value, mpi.Comm))
        own = _source(code.co_filename, scope)
        tainted, copies = _tainted(sources, own, code.co_firstlineno, communicators)
        # A name that should hold the rank or the size, and holds neither, has been given another value.
        world = mpi.COMM_WORLD
        own_place = (world.rank, world.size) if mpi.Is_initialized() and not mpi.Is_finalized() else (0, 1)
        suspects = tainted - {name for name in copies if not _is_among(captured.get(name), own_place)}
    else:
        suspects = frozenset(name for name in _USUAL_NAMES if type(captured.get(name)) is int)
    for name in sorted(suspects & (captured.keys() | {_DEFAULT})):
        if name == _DEFAULT or not isinstance(captured[name], mpi.Comm | FunctionType):
            what = name if name == _DEFAULT else f"`{name}`"
            raise Refused(
                f"{function.__qualname__} uses {what}, which was worked out "
                "from this process's own MPI rank or size and would be the same on every rank of the job: "
                "ask MPI.COMM_WORLD inside the function instead"
            )


def unseeded_generators(function: FunctionType, captured: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the random generators among a function's globals that its script has made without a seed."""
    for name, value in captured.items():
        kind = type(value)
        is_generator = kind.__name__ in _GENERATORS and kind.__module__.startswith(("random", "numpy."))
        is_global = is_generator and function.__globals__.get(name) is value
        if is_global and _is_unseeded(_sources(function), name):
            yield value


@functools.lru_cache(maxsize=256)
def _is_unseeded(sources: tuple[str, ...], name: str) -> bool:
    """Return whether the name is only ever assigned a generator without a seed, and is never given one."""
    unseeded = False
    for source in sources:
        changes = without_seed = 0
        for node in ast.walk(_parse(source)):
            match node:
                case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), _, value):
                    without_seed += bool(
                        target == name and value and _WITHOUT_SEED.fullmatch(ast.unparse(value))
                    )
                case ast.Name(target, ast.Store()):
                    changes += target == name
                case ast.Attribute(_, method) if method in _SEEDS:
                    changes += ast.unparse(node).startswith(f"{name}.")
        if changes:  # A notebook's later cell overrules an earlier one.
            unseeded = changes == without_seed
    return unseeded


def _sources(function: FunctionType) -> tuple[str, ...]:
    cells = function.__globals__.get("_ih")  # What has been typed into IPython.
    return (
        tuple(cells)
        if isinstance(cells, list)
        else (_source(function.__code__.co_filename, function.__globals__),)
    )


def _is_among(value: object, numbers: tuple[int, ...]) -> bool:
    return type(value) is int and value in numbers


def _source(filename: str, scope: dict[str, Any]) -> str:
    if filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(filename, scope))


@functools.lru_cache(maxsize=256)
def _tainted(
    sources: tuple[str, ...], own: str, line: int, communicators: frozenset[str]
) -> tuple[frozenset[str], frozenset[str]]:
    """Return the names, visible to the function that starts at this line, that come from a rank or size.

    The second set has those of them that were assigned the rank or the size itself.
    """
    analysis = _Analysis(communicators)
    for source in sources:
        analysis.follow(_parse(source))
    for node in ast.walk(_parse(own)):  # Outer functions come first.
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            first = min([node.lineno, *(mark.lineno for mark in getattr(node, "decorator_list", ()))])
            if first < line <= (node.end_lineno or 0):
                analysis.enter(node)
            elif first == line and any(map(analysis.is_tainted, node.args.defaults)):
                analysis.tainted.add(_DEFAULT)
    return frozenset(analysis.tainted), frozenset(analysis.copies)


@functools.lru_cache(maxsize=1024)
def _parse(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # A cell that never ran.
        return ast.Module([], [])


class _Analysis:
    def __init__(self, communicators: frozenset[str]) -> None:
        self.tainted: set[str] = set()
        self.copies: set[str] = set()
        self._communicators = {"COMM_WORLD", *communicators}

    def enter(self, function: ast.FunctionDef | ast.Lambda) -> None:
        self.tainted -= {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        self.follow(function)

    def follow(self, scope: ast.AST, conditional: bool = False) -> None:
        for node in ast.iter_child_nodes(scope):
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, node.value, conditional or isinstance(node, ast.AugAssign))
                if isinstance(node, ast.AugAssign):
                    self.copies.discard(getattr(node.target, "id", ""))
            elif isinstance(node, ast.For):
                self._assign(node.target, node.iter, conditional)
            elif isinstance(node, ast.withitem) and node.optional_vars:
                self._assign(node.optional_vars, node.context_expr, conditional)
            if not isinstance(node, _SCOPES):
                self.follow(node, conditional or isinstance(node, ast.If | ast.Try))

    def is_tainted(self, value: ast.AST, hidden: frozenset[str] = frozenset()) -> bool:
        """`hidden` holds the variables of the comprehensions that the value is part of."""
        match value:
            case ast.Name(name):
                return name in self.tainted and name not in hidden
            case ast.Lambda():  # Its body is not worked out until it is called.
                return False
            case ast.Call(ast.Attribute(_, name) | ast.Name("Cube" as name)) if name in _SAME_EVERYWHERE:
                return False
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                targets = (node for loop in value.generators for node in ast.walk(loop.target))
                hidden |= {node.id for node in targets if isinstance(node, ast.Name)}
        return self._is_place(value) or any(
            self.is_tainted(each, hidden) for each in ast.iter_child_nodes(value)
        )

    def _assign(self, target: ast.expr, value: ast.expr, may_keep: bool) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            paired = isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts)
            for index, part in enumerate(target.elts):
                self._assign(part, value.elts[index] if paired else value, may_keep)  # type: ignore[attr-defined]
        elif isinstance(target, ast.Name):
            if self._is_communicator(value):
                self._communicators.add(target.id)
            elif self.is_tainted(value):
                self.tainted.add(target.id)
                (self.copies.add if self._is_place(value) else self.copies.discard)(target.id)
            elif not may_keep:
                self.tainted.discard(target.id)

    def _is_place(self, value: ast.AST) -> bool:
        """Return whether an expression asks a communicator for its rank or size."""
        match value:
            case ast.Attribute(owner, name) if name in _PROPERTIES:
                return self._is_communicator(owner)
            case ast.Call(ast.Attribute(owner, name)) if (
                name in _METHODS and _last_name(owner) != "COMM_SELF"
            ):
                # Datatypes and files have a Get_size too.
                is_likely = name == "Get_rank" or _LIKE_COMMUNICATOR.search(_last_name(owner))
                return bool(is_likely) or self._is_communicator(owner)
        return False

    def _is_communicator(self, value: ast.expr) -> bool:
        if isinstance(value, ast.Call) and isinstance(method := value.func, ast.Attribute):
            return bool(_MAKES_COMMUNICATOR.fullmatch(method.attr)) and self._is_communicator(method.value)
        return _last_name(value) in self._communicators


def _last_name(value: ast.expr) -> str:
    return value.attr if isinstance(value, ast.Attribute) else getattr(value, "id", "")
