"""What steps can change about their process: its folder, variables, global generators and settings."""

import contextlib
import ctypes
import importlib
import logging
import os
import random
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from hcrt.worker import settings
from hcrt.worker.reentry import Declined, descriptors, kinds
from hcrt.worker.reentry.variables import UNBOUND, Variable

_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # It is copied far faster.
_LIBRARIES = frozenset({"matplotlib", "numpy", "pandas", "torch", "warnings"})
_NUMBA_STATE_BYTES = 2516  # Its `rnd_state_t`.


class ProcessChanges:
    def __init__(self) -> None:
        self._environment: dict[bytes, bytes] = {}  # As the present loop began.
        self._modules: dict[ModuleType, dict[str, object]] = {}  # Libraries', as they were first seen.
        self._handlers: dict[str, list[logging.Handler]] = {}
        self._settings: dict[str, Any] | None = None  # As the first did.

    def enter_loop(self) -> None:
        self._environment = dict(_environment)
        self._handlers = {name: _telling_handlers(logger) for name, logger in _loggers().items()}
        if self._settings is None:
            self._settings = {name: setting.read() for name, setting in _carried().items()}

    def state(self) -> dict[str, Any]:
        self._check_loggers()
        if Path("/proc/self/fd/0").is_fifo():
            raise Declined("has a pipe as its input, which cannot be read again")
        changed = {
            name: _environment.get(name) for name, _ in _environment.items() ^ self._environment.items()
        }
        state: dict[str, Any] = {"cwd": os.getcwd(), "environment": changed, "numpy": np.geterr()}
        if (position := _input_position()) is not None:
            state["input"] = position
        if decimal := sys.modules.get("decimal"):
            state["decimal"] = decimal.getcontext()
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state()
            if torch.cuda.is_initialized():
                state["cuda"] = torch.cuda.get_rng_state_all()
        if "numba" in sys.modules:
            state["numba"] = [generator.raw for generator in _numba_generators()]
        return state

    def watch(self, modules: Iterable[ModuleType]) -> None:
        for module in modules:
            if module not in self._modules:
                self._modules[module] = vars(module).copy()

    def attributes(self, names: set[str]) -> list[tuple[ModuleType, str, object]]:
        """Return those of these names that have been set in the watched modules, other than by an import."""
        return [
            (module, name, value)
            for module, before in self._modules.items()
            for name in sorted(names & vars(module).keys())
            if (value := vars(module)[name]) is not before.get(name, UNBOUND)
            and not (type(value) is ModuleType or (callable(value) and name not in before))
        ]

    def settings(self) -> dict[str, Any]:
        """Return the settings that have changed, and those of any library that a step has imported."""
        changed: dict[str, Any] = {}
        for name, setting in _carried().items():
            value, old = setting.read(), (self._settings or {}).get(name)
            if type(value) is dict and old is not None:
                value = {key: part for key, part in value.items() if not _is_same(part, old.get(key))} or old
            if not _is_same(value, old):
                changed[name] = value
        return changed

    def _check_loggers(self) -> None:
        for name, logger in _loggers().items():
            # The first message gives the root logger a handler by itself, in any process.
            is_default = name == "root" and not self._handlers.get(name) and _has_default_handler(logger)
            if (
                name in self._handlers
                and self._handlers[name] != _telling_handlers(logger)
                and not is_default
            ):
                raise Declined(f"changes the handlers of the logger `{name}` in its loop")


def generators() -> tuple[object, ...]:
    return random._inst, np.random.mtrand._rand


def output() -> dict[str, object]:
    """Return what steps print and log to, though no variable of the job need hold it."""
    return {"sys.stdout": sys.stdout, "sys.stderr": sys.stderr, **_handlers()}


def output_variables() -> list[Variable]:
    streams = [Variable(vars(sys), name) for name in ("stdout", "stderr")]
    return streams + [Variable(it, name) for it in _handlers().values() for name in kinds.attributes_of(it)]


def check_input() -> None:
    """The loop reads from `stdin`."""
    if descriptors.path_of(0) and _input_position() is None:
        raise Declined("reads its input with next(), which hides its position: use readline()")


def restore(state: dict[str, Any], changed: dict[str, Any]) -> None:
    os.chdir(state["cwd"])
    for name, value in state["environment"].items():
        if value is None:
            os.environb.pop(name, None)
        else:
            os.environb[name] = value
    np.seterr(**state["numpy"])
    for name in changed.keys() & _LIBRARIES:
        importlib.import_module(name)
    for name, (read, write) in _carried().items():
        if name in changed and write:
            write(read() | changed[name] if type(changed[name]) is dict else changed[name])
    if "input" in state and sys.__stdin__:
        sys.__stdin__.seek(state["input"])
    if "decimal" in state:
        importlib.import_module("decimal").setcontext(state["decimal"])
    if "torch" in state:
        importlib.import_module("torch").set_rng_state(state["torch"])
    if "cuda" in state:
        sys.modules["torch"].cuda.set_rng_state_all(state["cuda"])
    if "numba" in state:
        for generator, saved in zip(_numba_generators(), state["numba"], strict=True):
            generator.raw = saved


def _carried() -> dict[str, settings.Setting]:
    libraries = {name: each for name, each in settings.of_libraries().items() if name in _LIBRARIES}
    return settings.as_plain_data() | libraries | {"loggers": settings.Setting(_read_levels, _write_levels)}


def _loggers() -> dict[str, logging.Logger]:
    named = logging.root.manager.loggerDict.copy()
    return {"root": logging.root} | {name: it for name, it in named.items() if isinstance(it, logging.Logger)}


def _handlers() -> dict[str, logging.Handler]:
    """Return those that keep what they are given, by a name that does not depend on other loggers."""
    return {
        f"handler {number} of {name}": handler
        for name, logger in _loggers().items()
        for number, handler in enumerate(logger.handlers)
        if set(kinds.attributes_of(handler)) - {"level", "filters"}
    }


def _input_position() -> int | None:
    """Return how far the job has read its `stdin` file, if it can be told."""
    with contextlib.suppress(OSError, ValueError):
        return sys.__stdin__.tell() if sys.__stdin__ and descriptors.path_of(0) else None
    return None


def _telling_handlers(logger: logging.Logger) -> list[logging.Handler]:
    return [handler for handler in logger.handlers if type(handler) is not logging.NullHandler]


def _read_levels() -> dict[str, Any]:
    levels = {name: (it.level, it.disabled, it.propagate) for name, it in _loggers().items()}
    return levels | {"": logging.root.manager.disable}


def _write_levels(levels: dict[str, Any]) -> None:
    logging.disable(levels.pop(""))
    loggers = _loggers()
    for name, (level, disabled, propagate) in levels.items():
        if logger := loggers.get(name) or (level and logging.getLogger(name)):
            logger.setLevel(level)
            logger.disabled, logger.propagate = disabled, propagate


def _has_default_handler(logger: logging.Logger) -> bool:
    formats = [(type(it), it.formatter and it.formatter._fmt) for it in logger.handlers]
    return formats == [(logging.StreamHandler, logging.BASIC_FORMAT)]


def _is_same(value: object, old: object) -> bool:
    return value is old or (type(value) is type(old) and (value == old) is True)


def _numba_generators() -> list[Any]:
    """Return the memory of those that compiled functions draw from. `rnd_get_state` omits a spare normal."""
    helpers = importlib.import_module("numba._helperlib")
    addresses = helpers.rnd_get_np_state_ptr(), helpers.rnd_get_py_state_ptr()
    return [(ctypes.c_char * _NUMBA_STATE_BYTES).from_address(address) for address in addresses]
