"""Gravity among 128 bodies. Each rank keeps its own, and passes copies round a ring of fabric neighbours."""

import numpy as np

import hcrt

RANKS, BODIES, STEPS, DT = 8, 128, 10, 1e-3
START = np.random.default_rng(1).normal(size=(BODIES, 3))


def pull(on, by):
    apart = by[None] - on[:, None]
    return (apart / ((apart**2).sum(axis=2, keepdims=True) + 0.01) ** 1.5).sum(axis=1)


def advance(positions, acceleration):
    velocities = np.zeros_like(positions)
    for _ in range(STEPS):
        velocities += DT * acceleration(positions)
        positions = positions + DT * velocities
    return positions


def simulate():
    ring = hcrt.net.embed("ring")
    _, after = ring.neighbours

    def acceleration(own):
        total, visitors = pull(own, own), own
        for _ in range(RANKS - 1):
            hcrt.net.send(visitors, after)
            visitors = hcrt.net.recv()
            total += pull(own, visitors)
        return total

    own = np.split(START, RANKS)[hcrt.here().rank]
    return advance(own, acceleration), ring.place, hcrt.here().node


with hcrt.Cube(RANKS) as cube:
    parts, places, nodes = zip(*cube.options(ranks=RANKS).submit(simulate).rank_results(), strict=True)

error = abs(np.concatenate(parts) - advance(START, lambda bodies: pull(bodies, bodies))).max()
print("the ring:", " -> ".join(node for _, node in sorted(zip(places, nodes, strict=True))))
print(f"largest difference from a serial run after {STEPS} steps: {error:.1e}")
assert error < 1e-12
