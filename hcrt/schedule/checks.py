"""Refuse a job that could never run, before it is queued."""

from functools import lru_cache

from hcrt.errors import Refused
from hcrt.schedule.commands import Shape
from hcrt.schedule.records import Options, Site
from hcrt.schedule.space import Space
from hcrt.topology.network import parse_network

QUEUES = ("backfill", "fcfs")


def shape_of(options: Options) -> Shape:
    return Shape(options.ranks, options.threads, options.gpus, options.split, options.on, options.memory)


def check_queue(queue: str) -> None:
    if queue not in QUEUES:
        raise Refused(f"unknown queue {queue!r}; write {' or '.join(QUEUES)}")


def check_numbers(options: Options) -> None:
    for name, least in (("ranks", 1), ("threads", 1), ("gpus", 0), ("memory", 0), ("retries", 0)):
        if (value := getattr(options, name)) < least:
            raise Refused(f"{name} is {value}; it must be at least {least}")
    if not (options.gpus % 1 == 0 or 0.001 <= options.gpus < 1):
        raise Refused(f"gpus is {options.gpus:g}; give a whole number, or a fraction from 0.001 to 1")
    if options.timeout is not None and not options.timeout > 0:
        raise Refused(f"timeout is {options.timeout:g}; give more than 0 seconds, or leave it out")


def check_size(
    options: Options, size: int | None, topology: str = "hypercube", allocator: str = "auto"
) -> None:
    """Refuse a job that a launch of this size could not run. Its machines are not known yet."""
    check_numbers(options)
    space = _one_machine(size, topology, allocator)
    if obstacle := space.obstacle(shape_of(options).without_supplies, space.present):
        raise Refused(obstacle)


@lru_cache(1)
def _one_machine(size: int | None, topology: str, allocator: str) -> Space:
    network = parse_network(topology, size)
    return Space(network, allocator, [Site(node, "") for node in network.nodes])
