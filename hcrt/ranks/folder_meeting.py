"""A meeting through a folder, for launchers that serve no PMI-1: Open MPI's, and srun without pmi2."""

import contextlib
import marshal
import os
import socket
import time
from collections.abc import Iterable, Sequence

from hcrt.ranks.meeting import Meeting, Seat, own_seat

_ARRIVAL_TIMEOUT, _LEAVING_TIMEOUT = 120.0, 5.0
_LONGEST_PAUSE = 0.25


class FolderMeeting(Meeting):
    """Each process writes small files, and polls for the others'. Removing the folder ends the launch."""

    has_launcher = True

    def __init__(self, name: str, rank: int, size: int, on_one_machine: bool) -> None:
        self.rank, self._size = rank, size
        self._name = f"hcrt-meeting-{os.getuid()}-{name}"
        self._folder = os.path.join(_parent(on_one_machine), f".{self._name}")
        self._agents: Sequence[int] = ()
        self._round = 0
        self._presence = socket.socket(socket.AF_UNIX)  # The others of its machine wait on an agent's.
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._folder, 0o700)
        if os.lstat(self._folder).st_uid != os.getuid():
            raise SystemExit(f"hcrt: {self._folder} is another user's: start hcrt again")
        self._put(f"seat-{rank}", marshal.dumps(tuple(own_seat())))
        if not self._await(self._seat_files() if rank == 0 else ["seat-0"], _ARRIVAL_TIMEOUT):
            self._remove()
            raise SystemExit(
                f"hcrt: not all {size} processes have arrived in {os.path.dirname(self._folder)}: "
                "start hcrt in a folder that all machines share"
            )

    def seats(self, size: int) -> list[Seat]:
        return [Seat(*marshal.loads(self._get(name))) for name in self._seat_files()]

    def appoint(self, agents: Sequence[int]) -> None:
        self._agents = agents
        self._listen()
        self._put("agents", marshal.dumps(list(agents)))

    def await_role(self) -> bool:
        try:
            self._await(["agents"])
            self._agents = marshal.loads(self._get("agents"))
            if self.rank in self._agents:
                self._listen()
                return True
            # Some launchers end a launch soon after its first process, so this one waits for its agent.
            self._await(f"listening-{agent}" for agent in self._agents)
            self._presence.connect(f"\0{self._name}")
            self._presence.recv(1)
        except ConnectionResetError:
            if len(self._agents) == 1:  # The only agent has ended, and may have been killed.
                self._remove()
        except (OSError, SystemExit):
            pass
        return False

    def allgather(self, data: bytes) -> list[bytes]:
        self._round += 1
        self._put(f"{self._round}-{self.rank}", data)
        names = [f"{self._round}-{agent}" for agent in self._agents]
        self._await(names)
        return [self._get(name) for name in names]

    def is_over(self) -> bool:
        return not os.path.isdir(self._folder)

    def close(self, in_order: bool) -> None:
        with contextlib.suppress(OSError, SystemExit):
            if in_order:
                self._put(f"left-{self.rank}", b"")
                if self.rank:
                    return
                self._await([f"left-{agent}" for agent in self._agents], _LEAVING_TIMEOUT)
        self._remove()

    def disown(self) -> None:
        self._presence.close()

    def _seat_files(self) -> list[str]:
        return [f"seat-{rank}" for rank in range(self._size)]

    def _listen(self) -> None:
        with contextlib.suppress(OSError):  # Machines with different names may share one network.
            self._presence.bind(f"\0{self._name}")
            self._presence.listen()
        self._put(f"listening-{self.rank}", b"")

    def _put(self, name: str, data: bytes) -> None:
        path = os.path.join(self._folder, name)
        with open(f"{path}.new", "wb") as file:
            file.write(data)
        os.rename(f"{path}.new", path)

    def _get(self, name: str) -> bytes:
        with open(os.path.join(self._folder, name), "rb") as file:
            return file.read()

    def _await(self, names: Iterable[str], timeout: float = float("inf")) -> bool:
        """Unlike a look at one missing file, a listing is not answered from NFS's cache."""
        wanted, since = set(names), time.monotonic()
        try:
            while not wanted.issubset(os.listdir(self._folder)):
                if (waited := time.monotonic() - since) > timeout:
                    return False
                time.sleep(min(0.002 + waited / 10, _LONGEST_PAUSE))
        except OSError:
            raise SystemExit("hcrt: another of the launcher's processes has ended the launch") from None
        return True

    def _remove(self) -> None:
        import shutil  # The processes that are no agents import as little as they can.

        shutil.rmtree(self._folder, ignore_errors=True)


def _parent(on_one_machine: bool) -> str:
    if on_one_machine:
        return os.environ.get("TMPDIR") or "/tmp"
    return os.getcwd() if os.access(os.curdir, os.W_OK) else os.path.expanduser("~")
