"""Bitonic sort of blocks on 8 ranks. Every exchange is between ranks that differ in one bit."""

import sys

import numpy as np

import hcrt

RANKS = 8


def bitonic_sort(keys):
    """Return this rank's block of the sorted keys. The ranks must be a power of two, and divide the keys."""
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    block = np.sort(np.split(keys, comm.size)[comm.rank])
    theirs = np.empty_like(block)
    for stage in range(1, comm.size.bit_length()):
        # After this stage, each run of 2**stage ranks is sorted: upwards and downwards by turns.
        upwards = not comm.rank >> stage & 1
        for bit in reversed(range(stage)):
            partner = comm.rank ^ 1 << bit
            comm.Sendrecv(block, partner, recvbuf=theirs, source=partner)
            low, high = np.split(np.sort(np.concatenate([block, theirs])), 2)
            block = low if (comm.rank < partner) == upwards else high
    return block


keys = np.random.default_rng(0).integers(0, 10**9, RANKS * 50_000)
with hcrt.Cube(RANKS) as cube:
    blocks = cube.options(ranks=RANKS).submit(bitonic_sort, keys).rank_results()

for rank, block in enumerate(blocks):
    print(f"rank {rank} holds {len(block):,} keys, from {block[0]:>11,} to {block[-1]:>11,}")
if not np.array_equal(np.concatenate(blocks), np.sort(keys)):
    sys.exit("wrong: the result differs from numpy's")
