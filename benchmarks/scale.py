"""What hcrt sends on many machines, counted on its real code. Run `python benchmarks/scale.py [MACHINES...]`.

The host, every node with its fabric, and the agents' meeting are the real ones, in one process. MPI, the
launcher, the workers and the clock are pretended. Heartbeats, which never vary, are left out.
Each machine has 128 nodes. With the default of 25, 50 and 100 machines this takes some minutes.
"""

import base64
import copy
import heapq
import random
import resource
import sys
import tempfile
import time
import zlib
from collections import Counter, defaultdict
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import mpi4py

with patch.object(mpi4py.rc, "initialize", False):
    from hcrt.agent.agenda import Agenda
    from hcrt.agent.startup import convene
    from hcrt.host.host import Host
    from hcrt.host.recorder import Recorder
    from hcrt.node.node import Node
    from hcrt.ranks import meeting
    from hcrt.schedule.records import FORMAT, Command, Created, Options, Submitted
    from hcrt.store.rundir import RunDirectory
    from hcrt.topology.network import parse_network
    from hcrt.wire import pmi
    from hcrt.wire.agent import Generation
    from hcrt.wire.channel import Channel, encode
    from hcrt.wire.control import BarrierIn
    from hcrt.wire.loop import Timer
    from hcrt.wire.requests import Settings
    from hcrt.wire.roster import HOST, Member, Roster

ADDRESS_BYTES = 50  # What each rank puts at a PMI barrier, before it is written in hex.
LATENCY = 0.001
GENERATION = Generation("world", 0, 0.0, can_end=False, awaits_machines=False)


class Tally(Counter):
    def count(self, data):
        self.update(messages=1, bytes=len(data))


def address(rank):
    return {f"address-{rank}": random.Random(rank).randbytes(ADDRESS_BYTES).hex()}


class Launcher:
    """A launcher's PMI store, as one file for all its processes. Their turns are taken in order."""

    def __init__(self):
        self.tally, self._store, self._answer = Tally(), {}, b""

    def write(self, line):
        request = pmi.fields(line)
        if request["cmd"] == "put":
            self._store[request["key"]] = request["value"]
        value = self._store.get(request.get("key")) if request["cmd"] == "get" else ""
        self._answer = f"cmd=answer kvsname=store rc={-(value is None)} value={value or ''}\n".encode()
        self.tally.count(line)

    def read(self, _):
        self.tally.count(self._answer)
        return self._answer


def count_start(machines, each):
    """Return what goes through the launcher until each agent has the agenda, and at a PMI barrier."""
    launcher, size, processes = Launcher(), machines * each + 1, []
    for rank in range(size):
        seat = meeting.Seat(f"machine-{max(rank - 1, 0) // each}", list(range(each)))
        with (
            patch.object(meeting, "own_seat", partial(tuple, seat)),
            patch.object(meeting, "os", SimpleNamespace(environ={"PMI_RANK": rank, "PMI_SIZE": size})),
            patch.object(meeting, "open", lambda *_, **__: launcher, create=True),
        ):
            processes.append(meeting.PmiMeeting(0))
    first, agents = processes[0], processes[:1]
    nothing = "." + base64.b64encode(zlib.compress(encode(None))).decode()
    launcher._store |= {f"3-{1 + at * each}.0": nothing for at in range(machines)}  # As they will put it.
    convene(first, Agenda(Settings("run", size - 1), first.seats(size), GENERATION, {}))
    launcher._store["last-3.0"] = launcher._store["agent-0.0"]  # The other processes need not wait.
    for process in processes[1:]:
        if process.await_role():
            assert len(convene(process, None).seats) == size
            agents.append(process)
    start, launcher.tally = launcher.tally, Tally()
    owns = [encode([address(at * each + rank) for rank in range(each)]) for at in range(machines)]
    for agent, own in zip(agents, owns, strict=True):  # So that each finds what the later ones put.
        with suppress(zlib.error):
            copy.copy(agent).allgather(own)
    launcher.tally = Tally()
    assert all(agent.allgather(own) == owns for agent, own in zip(agents, owns, strict=True))
    return start, launcher.tally


class Process:
    """A rank's loop, its links, and its socket to its agent."""

    def __init__(self, cube, rank):
        self.cube, self.rank, self.alive = cube, rank, True
        self.spans_machines = True
        self.settle = self.ring = lambda: None
        self.handlers, self.last_heard, self.watchers, self.unread = {}, defaultdict(float), {}, b""

    def after(self, seconds, callback):
        self.cube.schedule(seconds, self, timer := Timer(callback))
        return timer

    def every(self, period, callback):
        self.after(period, lambda: (callback(), self.every(period, callback)))

    def watch(self, fd, callback, writing=False):
        self.watchers[fd] = callback

    def listen(self, channel, handler, place=None):
        self.handlers[channel] = handler

    def send(self, rank, channel, data, wake=True):
        if wake:
            self.cube.tally.count(data)
        other = self.cube.processes[rank]
        self.cube.schedule(LATENCY, other, Timer(partial(other.arrive, self.rank, channel, data)))

    def arrive(self, rank, channel, data):
        self.last_heard[rank] = time.monotonic()
        self.handlers[channel](rank, data)

    def heard(self, rank):
        return self.last_heard[rank]

    def backlog(self, rank):
        return 0

    def forget(self, rank):
        pass

    def agent_socket(self):
        def recvmsg(*_):
            return self.unread, [], 0, None

        return SimpleNamespace(setblocking=bool, fileno=lambda: "agent", send=len, recvmsg=recvmsg)

    def hear_from_agent(self, message):
        Channel(SimpleNamespace(sendall=lambda data, _: setattr(self, "unread", data)), None).send(message)
        self.watchers["agent"]()


class Cube:
    """A launch with one job on all its nodes."""

    def __init__(self, machines, each, recorder):
        self.now, self.tally, self._due, self._times = 0.0, Tally(), defaultdict(list), []
        names = [f"machine-{max(rank - 1, 0) // each}" for rank in range(machines * each + 1)]
        members = [Member(name, 0, [0], (), 0, rank) for rank, name in enumerate(names)]
        roster = Roster(parse_network("hypercube", machines * each), members, HOST)
        self.processes = [Process(self, rank) for rank in range(len(members))]
        for process in self.processes[1:]:
            own = copy.copy(roster)
            own.rank = process.rank
            Node(process, process, own, process.agent_socket(), GENERATION, 1.0, [], {})
        host, listener = self.processes[HOST], SimpleNamespace(fileno=lambda: "clients", listen=int)
        Host(host, host, roster, Settings("run"), recorder, listener, host.agent_socket(), GENERATION, {})

    def schedule(self, seconds, process, timer):
        if (at := round(self.now + seconds, 4)) not in self._due:
            heapq.heappush(self._times, at)
        self._due[at].append((process, timer))

    def run(self, seconds):
        """Return what is sent in this time, and since the last call."""
        end = self.now + seconds
        self.processes[HOST].settle()
        while self._times[0] <= end:
            self.now = heapq.heappop(self._times)
            for process, timer in self._due.pop(self.now):
                if process.alive and timer.callback:
                    timer.callback()
            self.processes[HOST].settle()
        self.now, tally, self.tally = end, self.tally, Tally()
        return tally


def count(machines, each):
    """Return the messages and bytes of each event."""
    counts = dict(zip(("start", "the cube's PMI exchange"), count_start(machines, each), strict=True))
    job = Submitted(0.0, 1, Command(("solver",)), Options(ranks=machines * each))
    with tempfile.TemporaryDirectory() as folder:
        rundir = RunDirectory.create(folder, [Created(0.0, FORMAT), job])
        with closing(Recorder(SimpleNamespace(watch=lambda *_: None), rundir, durable=False)) as recorder:
            run_state = recorder.journal.replay()
            recorder.journal.replay = lambda: run_state  # To see what the host makes of it.
            cube = Cube(machines, each, recorder)
            nodes = cube.processes[1:]
            counts["Spawn on all nodes"] = cube.run(0.1)
            for node in nodes:
                node.hear_from_agent(BarrierIn(1, address(node.rank)))
            counts["that job's PMI exchange"] = cube.run(1)
            # Both are lost in silence, on another machine than the host's. It gives them up after 20 s.
            for event, lost in (
                ("loss of a node", nodes[-1:]),
                ("loss of a machine", nodes[each : 2 * each]),
            ):
                for node in lost:
                    node.alive = False
                counts[event] = cube.run(23)
    assert list(run_state.node_states.values()).count("down") == each + 1
    return counts


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"{'':26}{'nodes':>8}{'messages':>12}{'a node':>8}{'bytes':>14}{'a node':>8}")
    for machines in map(int, sys.argv[1:] or (25, 50, 100)):
        nodes = 128 * machines
        for event, tally in count(machines, 128).items():
            messages, size = tally["messages"], tally["bytes"]
            print(f"{event:26}{nodes:8,}{messages:12,}{messages / nodes:8.1f}{size:14,}{size / nodes:8,.0f}")
        print(flush=True)


if __name__ == "__main__":
    main()
