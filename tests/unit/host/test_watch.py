"""The host's verdicts on silent nodes. Each node here is a real process that never says a word."""

import subprocess
from types import SimpleNamespace

import psutil
import pytest

from hcrt.host import watch
from hcrt.wire.loop import Loop
from tests.helpers.program import until

STARVED, STOPPED, REMOTE = 1, 2, 3


@pytest.fixture
def members():
    processes = {rank: subprocess.Popen(["sleep", "1000"]) for rank in (STARVED, STOPPED, "server")}
    stopped = psutil.Process(processes[STOPPED].pid)
    stopped.suspend()
    until(lambda: stopped.status() == psutil.STATUS_STOPPED)
    server = processes["server"].pid
    yield {rank: SimpleNamespace(pid=process.pid, fork_server=server) for rank, process in processes.items()}
    for process in processes.values():
        process.kill()
        process.wait()


def test_silence_alone_condemns_only_a_node_on_another_machine(members, monkeypatch):
    monkeypatch.setattr(watch, "_PERIOD", 0.001)
    loop, down = Loop(), []
    roster = SimpleNamespace(
        nodes={rank: rank for rank in (STARVED, STOPPED, REMOTE)},
        members=members | {REMOTE: None},
        nearby=lambda rank: rank != REMOTE,
    )
    links = SimpleNamespace(heard=lambda rank: 0.0)
    watch.Watch(loop, roster, links, None, lambda node, *_: down.append(node), None)
    loop.run(until=lambda: REMOTE in down)
    assert down == [STOPPED, REMOTE]
