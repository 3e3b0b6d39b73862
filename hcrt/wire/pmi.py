"""The names of MPI worlds, and the text of the PMI-1 wire protocol (Flux RFC 13)."""

import itertools
import os
from collections.abc import Sequence


def new_world_name() -> str:
    """PMIx admits whoever knows a world's name, so other users must never see more than `public_name`."""
    return f"hcrt_{os.urandom(20).hex()}"


def public_name(world: str) -> str:
    """Return the part of a world's name after which its files and sockets may be named."""
    return world[:21]


def fields(line: bytes) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in line.decode("latin-1").split())


def process_mapping(machines: Sequence[int]) -> str:
    """Say which ranks share a machine, as blocks of (first machine, machines, ranks on each).

    >>> process_mapping([0, 0, 1, 1, 2])
    '(vector,(0,2,2),(2,1,1))'
    """
    blocks: list[list[int]] = []
    for machine, ranks in itertools.groupby(machines):
        count = len(list(ranks))
        if blocks and blocks[-1][0] + blocks[-1][1] == machine and blocks[-1][2] == count:
            blocks[-1][1] += 1
        else:
            blocks.append([machine, 1, count])
    return f"(vector,{','.join(f'({first},{many},{each})' for first, many, each in blocks)})"
