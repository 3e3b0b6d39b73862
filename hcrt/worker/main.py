"""Where every worker of hcrt's own begins. Importing this is what makes a fork server warm."""

import faulthandler
from importlib.machinery import ExtensionFileLoader
from types import ModuleType

from hcrt.wire import system
from hcrt.worker import functions, link, scripts


def work(script: list[str]) -> None:
    """Run a script as `python` would with these arguments or, given none, batches of functions."""
    faulthandler.enable()
    node = link.current = link.Link()
    if node.setup.size > 1:
        _unlink_memory_on_import(node.setup.world)
    if script:
        scripts.run(node, script)
    else:
        functions.Worker(node).serve()


def _unlink_memory_on_import(world: str) -> None:
    """After MPI_Init every local rank has attached. A launch that is killed whole would leave the files."""
    exec_module = ExtensionFileLoader.exec_module

    def exec_and_unlink(loader: ExtensionFileLoader, module: ModuleType) -> None:
        exec_module(loader, module)
        if module.__name__ == "mpi4py.MPI" and link.live_mpi():
            system.unlink_world_memory(world)

    ExtensionFileLoader.exec_module = exec_and_unlink  # type: ignore[method-assign,assignment]
