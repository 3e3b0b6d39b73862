"""Where every worker of hcrt's own begins. Importing this is what makes a template warm."""

import contextlib
import faulthandler
import os
from importlib.machinery import ExtensionFileLoader
from types import ModuleType

from hcrt.errors import Refused
from hcrt.wire import system
from hcrt.wire.agent import WORKER_FDS, Setup
from hcrt.wire.environment import network_settings
from hcrt.wire.mpi import mpi_library
from hcrt.worker import functions, link, scripts


def work(script: list[str]) -> None:
    """Run a script as `python` would with these arguments or, given none, batches of functions."""
    faulthandler.enable()
    node = link.current = link.Link()
    _tend_mpi_init(node.setup)
    if script:
        scripts.run(node, script)
    else:
        functions.Worker(node).serve()


def _tend_mpi_init(setup: Setup) -> None:
    """Choose MPI's network while mpi4py initialises it, and afterwards leave no trace of the launch."""
    exec_module = ExtensionFileLoader.exec_module
    with contextlib.suppress(Refused):  # A job that imports mpi4py will get the error itself.
        mpi_library()  # Debian's MPICH must have its usual name before mpi4py looks for it.

    def exec_tended(loader: ExtensionFileLoader, module: ModuleType) -> None:
        if module.__name__ != "mpi4py.MPI":
            return exec_module(loader, module)
        settings = network_settings(os.environ, setup.on_one_machine, mpi_library())
        os.environ.update(settings)
        try:
            exec_module(loader, module)
        finally:
            for name in settings:
                del os.environ[name]
        if link.live_mpi():
            # Every local rank has attached, and a launch that is killed whole would leave the files.
            system.unlink_mpi_memory(setup.world, [os.getpid()])
            if os.environ.pop("PMI_FD", None):  # A child that imports mpi4py is then a world of its own.
                os.set_inheritable(WORKER_FDS.pmi, False)
                for name in [name for name in os.environ if name.startswith(("PMIX_", "OMPI_MCA_schizo"))]:
                    del os.environ[name]

    ExtensionFileLoader.exec_module = exec_tended  # type: ignore[method-assign,assignment]
