"""Which crews must go, so that a job finds free the GPUs that it is granted.

A crew keeps what it has put on a GPU while it is idle, and until its processes have ended.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from hcrt.schedule.commands import Gpus
from hcrt.schedule.records import Options, Site
from hcrt.schedule.supplies import WHOLE_GPU, gpu_parts

GpuUse = Counter[tuple[str, str]]  # The parts that a crew may be using of each GPU, by machine and name.


def gpu_use(options: Options, sites: Sequence[Site], gpus: Gpus) -> GpuUse:
    """`sites` and `gpus` are by rank. A crew that is not told which GPUs to use may use all."""
    if not gpus:
        return Counter({(site.machine, name): WHOLE_GPU for site in sites for name in site.gpus})
    use: GpuUse = Counter()
    for site, names in zip(sites, gpus, strict=True):
        use.update({(site.machine, name): gpu_parts(options.gpus) for name in names})
    return use


def in_the_way(wanted: GpuUse, busy: Iterable[GpuUse], unused: Mapping[int, GpuUse]) -> list[int]:
    """Return as many of the unused crews, in their order, as it takes for no wanted GPU to be overfull."""
    load = Counter(wanted)
    for use in (*busy, *unused.values()):
        load.update(use)
    leaving = []
    for crew, use in unused.items():
        if any(load[gpu] > WHOLE_GPU for gpu in use if gpu in wanted):
            leaving.append(crew)
            load.subtract(use)
    return leaving
