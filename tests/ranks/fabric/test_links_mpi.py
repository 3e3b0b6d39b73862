"""The pipes, with rank 0 in the host's place."""

import os
import random
import signal
import time

import psutil
import pytest

from hcrt.wire.loop import Loop

pytestmark = pytest.mark.mpi(min_size=6)

SIZES = [0, 1, 8000, 8001, 30_000, 1 << 20, (1 << 20) + 1, 3 << 20]


@pytest.fixture
def inbox(rank):
    inbox = []
    rank.links.listen(0, lambda source, data: inbox.append((source, data)))
    rank.meet()
    return inbox


def test_short_and_long_messages_keep_their_order_both_ways(rank, inbox):
    draw = random.Random(0)
    messages = [draw.randbytes(size) for size in SIZES + draw.choices(SIZES[:5], k=200)]
    peers = {0: [1, 2, 3], 1: [0], 2: [0], 3: [0]}.get(rank.number, [])
    for peer in peers:
        for message in messages:
            rank.links.send(peer, 0, message)
    rank.loop.run(lambda: len(inbox) == len(peers) * len(messages) and rank.links.flushed)
    rank.meet()
    for peer in peers:
        assert [data for source, data in inbox if source == peer] == messages


def test_stopped_peers_stall_nobody_else_and_lose_nothing(rank, inbox):
    links, stopped = rank.links, [2, 3, 4, 5]
    messages = [bytes([index]) * size for index, size in enumerate([2 << 20] * 4 + [50] * 200)]
    if rank.number in stopped:

        def stop_in_mid_transfer(source, size):
            if not inbox:
                rank.loop.after(0, lambda: os.kill(os.getpid(), signal.SIGSTOP))
            return bytearray(size)

        links.listen(0, lambda source, data: inbox.append((source, data)), stop_in_mid_transfer)
    rank.comm.Barrier()  # The loop must not run: a rank that stopped in a barrier would hold others there.

    if rank.number == 0:
        for peer in stopped:
            for message in messages:
                links.send(peer, 0, message)
        processes = [psutil.Process(rank.pids[peer]) for peer in stopped]
        rank.poll(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
        for message in messages:
            links.send(1, 0, message)
        rank.loop.run(lambda: inbox)
        backlogs, drained = [links.backlog(peer) for peer in stopped], []
        for peer, process in zip(stopped, processes, strict=True):
            links.on_drained(peer, lambda peer=peer: drained.append(links.backlog(peer)))
            process.resume()
        rank.loop.run(lambda: links.flushed)
    elif rank.number <= 5:
        rank.loop.run(lambda: len(inbox) == len(messages))
        if rank.number == 1:
            links.send(0, 0, b"all here")
    rank.meet()

    if rank.number == 0:
        assert all(backlogs)
        assert drained == [0] * 4
    elif rank.number <= 5:
        assert [data for _, data in inbox] == messages


def test_across_machines_only_the_poller_calls_mpi_and_not_once_it_is_muted(rank):
    from hcrt.fabric.links import Links
    from tests.helpers.fabric_ranks import RecordingComm

    loop, received = Loop(), []
    machines = [str(number) for number in range(rank.size)]
    links = Links(loop, RecordingComm(rank.comm), machines, f"mute-{rank.pids[0]}")
    links.listen(0, lambda source, data: (received.append(data), links.send(source, 0, data), links.mute()))
    rank.destinations.clear()
    if rank.number == 0:
        links.send(1, 0, b"first")
        links.send(1, 0, b"second")
        assert not rank.destinations
        loop.run(lambda: links.flushed)
    rank.comm.Barrier()
    if rank.number == 1:
        loop.run(lambda: received)
        links.send(2, 0, b"later")
        assert (loop.poller(), received, rank.destinations) == (None, [b"first"], set())
        while not links._short.Iprobe():
            pass
        links._short.Recv(bytearray(6))  # MPI_Finalize would report it.
    rank.meet()


def test_one_rank_on_each_machine_polls_and_wakes_the_others(rank):
    from hcrt.fabric.links import Links

    loop, received, last = Loop(), [], rank.size - 1
    links = Links(loop, rank.comm, [str(number % 2) for number in range(rank.size)], f"quiet-{rank.pids[0]}")
    links.listen(0, lambda source, data: received.append(len(data)))
    sender = last - 1  # The two are on different machines, and neither is the first on its own.
    for size in (1, 3 << 20, 2):
        if rank.number > 1:
            loop.run(lambda: loop.poller() is None)  # From here on it would sleep until its doorbell rings.
        else:
            assert loop.poller() is not None
        rank.comm.Barrier()
        if rank.number == sender:
            links.send(last, 0, bytes(size))
            loop.run(lambda: links.flushed)
        elif rank.number == last:
            loop.run(lambda: received)
            assert received.pop() == size
        done = rank.comm.Ibarrier()
        while not done.Test():
            time.sleep(loop.poller() or 0.001)
