"""The global settings of well-known modules that one job may change, and that the next must not inherit."""

from collections.abc import Callable
from typing import Any, NamedTuple


class ModuleSetting(NamedTuple):
    """Both functions take the module first. Without `write`, a change makes the process unfit for more."""

    read: Callable[[Any], object]
    write: Callable[[Any, Any], object] | None = None


def _attribute(name: str) -> ModuleSetting:
    return ModuleSetting(lambda module: getattr(module, name), lambda module, to: setattr(module, name, to))


def _read_numpy(numpy: Any) -> dict[str, object]:
    generator = numpy.random.get_bit_generator()
    return {"errors": numpy.geterr(), "printing": numpy.get_printoptions(), "generator": generator}


def _write_numpy(numpy: Any, to: dict[str, Any]) -> None:
    numpy.random.set_bit_generator(to["generator"])
    numpy.seterr(**to["errors"])
    numpy.set_printoptions(**to["printing"])


def _read_decimal(decimal: Any) -> dict[str, object]:
    context = decimal.getcontext()
    return {"prec": context.prec, "rounding": context.rounding}


def _write_decimal(decimal: Any, to: dict[str, Any]) -> None:
    for name, value in to.items():
        setattr(decimal.getcontext(), name, value)


def _read_logging(logging: Any) -> dict[str, object]:
    root = logging.root
    return {
        "level": root.level,
        "disabled": root.manager.disable,
        "handlers": root.handlers[:],
        # Code that gives its own logger a handler may remember that it has, so those cannot be taken back.
        "others": len(logging._handlerList) - len(root.handlers),
    }


def _write_logging(logging: Any, to: dict[str, Any]) -> None:
    for handler in set(logging.root.handlers) - set(to["handlers"]):
        handler.flush()
    logging.root.handlers[:] = to["handlers"]
    logging.root.setLevel(to["level"])
    logging.disable(to["disabled"])


def _read_pandas(pandas: Any) -> dict[str, object]:
    options, pending = {}, [("", pandas._config.config._global_config)]
    for prefix, group in pending:
        for name, value in group.items():
            if type(value) is dict:
                pending.append((f"{prefix}{name}.", value))
            else:
                options[prefix + name] = value
    return options


def _write_pandas(pandas: Any, to: dict[str, Any]) -> None:
    for name, value in _read_pandas(pandas).items():
        if value != to[name]:
            pandas.set_option(name, to[name])


def _read_matplotlib(matplotlib: Any) -> dict[str, object]:
    parameters = dict(dict.items(matplotlib.rcParams))
    del parameters["backend"]  # It is chosen when it is first needed, and is then in use.
    return parameters


def _read_torch(torch: Any) -> dict[str, object]:
    return {
        "set_default_dtype": torch.get_default_dtype(),
        "set_grad_enabled": torch.is_grad_enabled(),
        "set_num_threads": torch.get_num_threads(),
        "use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
    }


def _write_torch(torch: Any, to: dict[str, Any]) -> None:
    for setter, value in _read_torch(torch).items():
        if value != to[setter]:
            getattr(torch, setter)(to[setter])


def _read_mpi(mpi: Any) -> object:
    if not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    world, alone = mpi.COMM_WORLD, mpi.COMM_SELF
    handlers = world.Get_errhandler(), alone.Get_errhandler(), mpi.FILE_NULL.Get_errhandler()
    found = [world.Get_name(), alone.Get_name(), *[handler.handle for handler in handlers]]
    for handler in handlers:
        handler.Free()
    return found


SETTINGS = {
    "asyncio.events": _attribute("_event_loop_policy"),  # It remembers that `run` has closed the loop.
    "decimal": ModuleSetting(_read_decimal, _write_decimal),
    "logging": ModuleSetting(_read_logging, _write_logging),
    "matplotlib": ModuleSetting(
        _read_matplotlib, lambda matplotlib, to: dict.update(matplotlib.rcParams, to)
    ),
    "matplotlib.pyplot": ModuleSetting(
        lambda pyplot: pyplot.get_fignums(), lambda pyplot, _: pyplot.close("all")
    ),
    "mpi4py.MPI": ModuleSetting(_read_mpi),
    "multiprocessing": ModuleSetting(
        lambda module: module.get_start_method(allow_none=True),
        lambda module, to: module.set_start_method(to, force=True),
    ),
    "numpy": ModuleSetting(_read_numpy, _write_numpy),
    "pandas": ModuleSetting(_read_pandas, _write_pandas),
    "socket": ModuleSetting(
        lambda socket: socket.getdefaulttimeout(), lambda socket, to: socket.setdefaulttimeout(to)
    ),
    "tempfile": _attribute("tempdir"),
    "torch": ModuleSetting(_read_torch, _write_torch),
    "warnings": ModuleSetting(
        lambda warnings: warnings.filters[:], lambda warnings, to: setattr(warnings, "filters", to[:])
    ),
}
