"""Jobs for the tests of `hcrt.net`. Test and job tell each other things by files."""

import time

import numpy as np

import hcrt
from tests.helpers.cubes import by_value

by_value(__name__)


def await_file(path):
    while not path.exists():
        time.sleep(0.01)


def message(sender, number):
    """Small, middling and, now and then, several chunks long."""
    size = 300_000 if number % 16 == 15 else 9000 if number % 4 == 3 else 1
    return sender, number, np.arange(size) * (sender + 1) + number


def check(received, counts):
    sender, number, data = received
    assert number == counts.get(sender, 0)
    assert np.array_equal(data, message(sender, number)[2])
    counts[sender] = number + 1


def produce(to, count, mode="single"):
    for number in range(count):
        hcrt.net.send(message(0, number), 0, job=to, mode=mode)


def consume(count, gate=None):
    if gate:
        await_file(gate)
    counts = {}
    for _ in range(count):
        check(hcrt.net.recv(), counts)
    return counts.get(0, 0)


def all_to_all(count, modes=("single", "redundant")):
    """Every rank sends to every rank before it receives. Return how many came from each."""
    me, counts = hcrt.here(), {}
    for number in range(count):
        for rank in range(me.size):
            hcrt.net.send(message(me.rank, number), rank, mode=modes[number % len(modes)])
    for _ in range(count * me.size):
        check(hcrt.net.recv(), counts)
    return [counts[rank] for rank in range(me.size)]


def cast(root):
    sent = message(root, 15)
    received = hcrt.net.broadcast(sent if hcrt.here().rank == root else None, root)
    return np.array_equal(received[2], sent[2])


def stream(to, stop, mode):
    """Send until the file appears, then 20 messages more and an end mark. Return their number."""
    number, left = 0, 20
    while left:
        hcrt.net.send(message(0, number), 0, job=to, mode=mode)
        number, left = number + 1, left - stop.exists()
    hcrt.net.send(None, 0, job=to, mode=mode)
    return number


def drain(flowing):
    counts = {}
    while (received := hcrt.net.recv()) is not None:
        check(received, counts)
        flowing.touch()
    return counts[0]


def through_faults(cube, folder, source, target, mode, faults):
    """Inject faults into a stream as it flows, and see that all of it arrives."""
    flowing, stop = folder / f"flowing-{mode}", folder / f"stop-{mode}"
    consumer = cube.options(on=target).submit(drain, flowing)
    producer = cube.options(on=source).submit(stream, consumer.id, stop, mode)
    await_file(flowing)
    for *ends, corrupt in faults:
        cube.fault(*ends, corrupt=corrupt)
    stop.touch()
    assert consumer.result() == producer.result() >= 20


def are_disjoint(paths):
    inner = [node for path in paths for node in path[1:-1]]
    return len(set(inner)) == len(inner) and len(set(map(tuple, paths))) == len(paths)
