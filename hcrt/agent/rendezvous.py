"""The folder in the run directory through which agents form MPI worlds, without the launcher's help.

A file's name says most of what there is to know, so one listing serves a poll:

    call.N            the first agent wants world N formed
    here.N.AGENT      an agent answers
    agenda.N          who forms it
    round-R.N.AGENT   what the agents swap as they do
    broken.N.AGENT    an agent has lost its part of world N
    new.0.AGENT       an agent that is in no world asks to be, for as long as the file is there
    layout.0          the seats of all the processes of the launcher that has last brought new agents
    alive.0.AGENT     touched all the time

Removing the folder ends every agent.
"""

import contextlib
import os
import select
import shutil
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from hcrt.ranks.meeting import Meeting
from hcrt.wire.channel import encode
from hcrt.wire.loop import Callback, Loop

T = TypeVar("T")

_POLL_PERIOD, _URGENT_POLL_PERIOD = 0.5, 0.02


class WorldFailed(Exception):
    """An agent has not done its part in forming a world."""


class Rendezvous:
    def __init__(self, folder: Path, machine: str) -> None:
        self.folder = folder
        self.own = f"{os.urandom(4).hex()}-{machine}"
        self.names: frozenset[str] = frozenset()
        self.is_open = self.is_over = False
        self.reached = time.monotonic()  # When the folder last answered.
        self.is_urgent = False
        self._lock = threading.Lock()  # An older listing must not replace a newer one.
        self._presence = socket.socket(socket.AF_UNIX)

    def open(self) -> None:
        """Show that this agent lives, and that the earlier ones of its machine do not, if so."""
        self._presence.bind(_address_of(self.own))
        self._touch()
        self.is_open = True
        self.poll()
        for _, agent in self.find("alive"):
            if machine_of(agent) == machine_of(self.own):
                with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(OSError):
                    probe.bind(_address_of(agent))
                    self.remove("alive", 0, agent)

    def withdraw(self) -> None:
        """Show that this agent has ended, with all its workers."""
        self.is_over = True
        self.remove("alive", 0, self.own)

    def let_go(self) -> None:
        """For the process that has forked the agent."""
        self._presence.close()

    def put(self, kind: str, number: int, value: object = None, *, signed: bool = True) -> None:
        (draft := self.folder / f"draft-{self.own}").write_bytes(encode(value))
        draft.rename(self._path(kind, number, self.own if signed else ""))
        self.poll()

    def get(self, kind: str, number: int, agent: str, type: type[T]) -> T:
        return msgspec.msgpack.decode(self._path(kind, number, agent).read_bytes(), type=type)

    def remove(self, kind: str, number: int, agent: str) -> None:
        self._path(kind, number, agent).unlink(missing_ok=True)
        self.poll()

    def find(self, kind: str) -> Iterator[tuple[int, str]]:
        """Yield the number and the agent of each file of a kind, as of the last poll."""
        for name in self.names:
            if name.startswith(f"{kind}."):
                _, number, agent = name.split(".", 2)
                yield int(number), agent

    def has(self, kind: str, number: int, agent: str) -> bool:
        return self._path(kind, number, agent).name in self.names

    def latest(self, kind: str) -> int:
        return max((number for number, _ in self.find(kind)), default=-1)

    def silence(self, agent: str) -> float:
        """Return how long ago an agent last showed that it lives, by the file system's own clock."""
        try:
            with self._path("alive", 0, agent).open() as file:  # Opening it gets past NFS's cache.
                return self._touch().stat().st_mtime - os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            return float("inf")

    def poll(self) -> None:
        """Unlike a look at one missing file, a listing is not answered from NFS's cache."""
        with self._lock:
            try:
                self.names = frozenset(os.listdir(self.folder))
            except FileNotFoundError:
                self.is_over = True

    def watch(self, loop: Loop, touch_period: float, on_poll: Callback) -> None:
        """Poll from a thread, since a file system that hangs must not hold up the agent."""

        def poll_for_ever() -> None:
            known = None
            while not self.is_over:
                time.sleep(_URGENT_POLL_PERIOD if self.is_urgent else min(_POLL_PERIOD, touch_period))
                with contextlib.suppress(OSError):
                    self.poll()
                    if time.monotonic() - self.reached >= touch_period and not self.is_over:
                        self._touch()
                        self.reached = time.monotonic()
                if self.is_urgent or self.is_over or self.names != known:
                    known = self.names
                    os.eventfd_write(bell, 1)

        bell = os.eventfd(0, os.EFD_CLOEXEC)
        loop.watch(bell, lambda: (os.eventfd_read(bell), on_poll()))
        threading.Thread(target=poll_for_ever, name="hcrt rendezvous", daemon=True).start()

    def tidy(self, number: int) -> None:
        """Remove what belongs to the worlds before this one."""
        for name in self.names:
            kind, *rest = name.split(".", 2)
            if (
                rest
                and kind not in ("new", "layout", "alive")
                and "draft" not in kind
                and int(rest[0]) < number
            ):
                (self.folder / name).unlink(missing_ok=True)

    def close(self) -> None:
        while self.folder.is_dir() and os.access(self.folder, os.W_OK):  # Others may be writing.
            shutil.rmtree(self.folder, ignore_errors=True)

    def _touch(self) -> Path:
        (path := self._path("alive", 0, self.own)).touch()
        return path

    def _path(self, kind: str, number: int, agent: str) -> Path:
        return self.folder / f"{kind}.{number}.{agent}"


class RendezvousMeeting(Meeting):
    """The exchanges of one world's agents as they form it."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        number: int,
        agents: list[str],
        timeout: float,
        owner: Sequence[socket.socket],
    ) -> None:
        """An exchange is given up as soon as the `owner`, if there is one, speaks or hangs up."""
        self._owner = owner
        self._rendezvous = rendezvous
        self._number = number
        self._agents = agents
        self._timeout = timeout
        self._round = 0

    def allgather(self, data: bytes) -> list[bytes]:
        folder, number = self._rendezvous, self._number
        self._round += 1
        kind, deadline = f"round-{self._round}", time.monotonic() + self._timeout
        try:
            folder.put(kind, number, data)
            while not all(folder.has(kind, number, agent) for agent in self._agents):
                is_given_up = folder.latest("call") > number or folder.latest("broken") >= number
                if is_given_up or folder.is_over or time.monotonic() > deadline:
                    raise WorldFailed
                if select.select(self._owner, [], [], _URGENT_POLL_PERIOD / 4)[0]:
                    raise WorldFailed
                folder.poll()
            return [folder.get(kind, number, agent, bytes) for agent in self._agents]
        except OSError:
            raise WorldFailed from None


def machine_of(agent: str) -> str:
    return agent.partition("-")[2]


def _address_of(agent: str) -> str:
    return f"\0hcrt-agent-{agent.partition('-')[0]}"
