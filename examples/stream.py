"""A producer job streams to a consumer job while the links between them fail."""

from concurrent.futures import wait
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import hcrt


def block(number):
    return np.random.default_rng(number).random(4096)


def produce(stop):
    """Send numbered blocks until the file `stop` appears, and return how many."""
    sent = 0
    while not stop.exists():
        hcrt.net.send(block(sent), 0, job="consumer", mode="redundant")
        sent += 1
    hcrt.net.send(None, 0, job="consumer", mode="redundant")
    return sent


def consume(flowing):
    """Return how many blocks came. Each must be the next, and intact."""
    received = 0
    while (data := hcrt.net.recv()) is not None:
        assert np.array_equal(data, block(received)), f"block {received} is wrong"
        flowing.touch()
        received += 1
    return received


with TemporaryDirectory() as folder, hcrt.Cube(8) as cube:
    flowing, stop = Path(folder, "flowing"), Path(folder, "stop")
    consumer = cube.options(name="consumer", on="111").submit(consume, flowing)
    producer = cube.options(name="producer", on="000").submit(produce, stop)

    def await_block():
        flowing.unlink(missing_ok=True)
        while not flowing.exists() and not wait([consumer], timeout=0.3).done:
            pass

    await_block()
    # Three paths join 000 and 111 without sharing a node, so the stream outlasts any two faults.
    for link, corrupt in [(("000", "001"), False), (("110", "111"), True)]:
        cube.fault(*link, corrupt=corrupt)
        await_block()
        print(f"link {'-'.join(link)} {'corrupts' if corrupt else 'drops'} messages, and blocks still arrive")
    stop.touch()
    print(f"{producer.result()} blocks sent, {consumer.result()} received intact and in order")
    assert producer.result() == consumer.result() > 0
