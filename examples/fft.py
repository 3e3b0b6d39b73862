"""An FFT on 8 ranks: butterflies across the dimensions of the cube, then a bit reversal by `permute`."""

import numpy as np

import hcrt

DIMENSION, LENGTH = 3, 4096
RANKS = 2**DIMENSION


def transform(signal):
    """Return the frequencies rank, rank + RANKS, rank + 2 RANKS, and so on."""
    rank = hcrt.here().rank
    own = np.split(signal, RANKS)[rank]
    for bit in reversed(range(DIMENSION)):
        theirs = hcrt.net.permute(own, rank ^ 1 << bit)
        if rank >> bit & 1:
            half = len(own) << bit
            index = (rank * len(own) + np.arange(len(own))) % half
            own = (theirs - own) * np.exp(-1j * np.pi * index / half)
        else:
            own = own + theirs
    # The butterflies leave each rank with the share of the rank whose bits are its own, reversed.
    return hcrt.net.permute(np.fft.fft(own), int(f"{rank:0{DIMENSION}b}"[::-1], 2))


signal = np.random.default_rng(1).normal(size=LENGTH)
with hcrt.Cube(RANKS) as cube:
    shares = cube.options(ranks=RANKS).submit(transform, cube.share(signal)).rank_results()

error = abs(np.stack(shares, axis=1).ravel() - np.fft.fft(signal)).max()
print(f"{LENGTH} points on {RANKS} ranks; largest difference from numpy.fft: {error:.1e}")
assert error < 1e-9
