"""The umask and the soft limits: reading a submitter's, and giving them to a job."""

import os
import resource
from collections.abc import Mapping

from hcrt.wire import descendants
from hcrt.wire.agent import ProcessTraits

_LIMITS: dict[str, int] = {
    name.removeprefix("RLIMIT_"): number
    for name, number in vars(resource).items()
    if name.startswith("RLIMIT_") and name != "RLIMIT_OFILE"
}
_last_umask = 0o077


def umask() -> int:
    """Reading it means setting it, so set what it probably is: other threads may be making files."""
    global _last_umask
    if (found := os.umask(_last_umask)) != _last_umask:
        os.umask(_last_umask := found)
    return found


def fingerprint() -> tuple[object, ...]:
    """Return something that changes whenever the umask or a limit does."""
    return umask(), *map(resource.getrlimit, _LIMITS.values())


def soft_limits() -> dict[str, int]:
    return {name: resource.getrlimit(number)[0] for name, number in _LIMITS.items()}


def allow_all_descriptors() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def adopt(wanted: ProcessTraits, own: ProcessTraits) -> None:
    """Change this process from what it has to what is wanted."""
    descendants.set_tag(wanted.tag)
    os.umask(wanted.umask)
    if wanted.cpus != own.cpus:
        os.sched_setaffinity(0, wanted.cpus)
    _set_soft_limits({name: soft for name, soft in wanted.limits.items() if soft != own.limits.get(name)})
    os.chdir(wanted.cwd)


def current(cwd: str) -> ProcessTraits:
    """Describe this process, which is in this folder."""
    descendants.set_tag(tag := descendants.set_tag(0))
    return ProcessTraits(cwd, umask(), soft_limits(), sorted(os.sched_getaffinity(0)), tag)


def _set_soft_limits(limits: Mapping[str, int]) -> None:
    for name, soft in limits.items():
        hard = resource.getrlimit(_LIMITS[name])[1]
        # No limit is -1, which the modulus makes the largest.
        resource.setrlimit(_LIMITS[name], (min(soft, hard, key=lambda limit: limit % (1 << 64)), hard))
