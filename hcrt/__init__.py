"""Run many parallel jobs of mixed sizes inside one MPI launch.

Each name is imported when it is first used, so that the command line and the ranks load only what they need.
"""

import importlib

from hcrt.errors import CubeLost, JobFailed, JobTimeout, Refused, Unreachable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from hcrt.client.cube import Cube, connect
    from hcrt.client.executor import Executor
    from hcrt.client.job import Job
    from hcrt.store.results import results
    from hcrt.worker.here import here
    from hcrt.worker.iterate import iterate

__all__ = [
    "Cube",
    "CubeLost",
    "Executor",
    "Job",
    "JobFailed",
    "JobTimeout",
    "Refused",
    "Unreachable",
    "connect",
    "here",
    "iterate",
    "results",
]

_HOMES = {
    "Cube": "client.cube",
    "connect": "client.cube",
    "Executor": "client.executor",
    "Job": "client.job",
    "results": "store.results",
    "here": "worker.here",
    "iterate": "worker.iterate",
}


def __getattr__(name: str) -> object:
    if name == "net":
        return importlib.import_module("hcrt.net")
    if name not in _HOMES:
        raise AttributeError(f"module 'hcrt' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"hcrt.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "net"]
