"""The folder that holds all that is known of a run. docs/run-directory.md describes its files."""

import fcntl
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from hcrt.errors import Refused
from hcrt.schedule.records import Record
from hcrt.store.files import make_folder, sync

# Linux's open file description locks. Unlike flock they can be probed, and unlike POSIX locks they outlast
# a reader's close(). Pythons built against an old libc lack their names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi0q")
_WHOLE_FILE = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_WHOLE_FILE_SHARED = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)

_DRAFT = ".journal-draft-"
_JOBS_PER_FOLDER = 1000


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.journal = self.path / "journal.jsonl"
        self.launch_log = self.path / "launch.log"
        self.all_checkpoints = self.path / "checkpoints"
        self.agents = self.path / "agents"
        self.undo_logs = self.path / "files"
        self.undelivered = self.path / "letters"  # Format 1 gave it this name.
        self._flat: dict[str, set[str]] = {}

    @classmethod
    def create(cls, path: str | os.PathLike[str], records: Iterable[Record]) -> "RunDirectory":
        """Make a run in a new or empty folder. Its journal appears with all these records, or not at all."""
        rundir = cls(path)
        taken = Refused(f"{path} already holds a run: resume it, or name a new folder")
        try:
            make_folder(rundir.path, 0o700)
            if rundir.exists():
                raise taken
            if any(not name.startswith(_DRAFT) for name in os.listdir(rundir.path)):
                raise Refused(f"{path} holds other files: name a new or empty folder as the run directory")
            rundir.path.chmod(0o700)
            if not rundir._publish(msgspec.json.Encoder().encode_lines(records)):
                raise taken
        except OSError as error:
            raise Refused(f"cannot make the run directory {path}: {error.strerror}") from None
        return rundir

    def _publish(self, lines: bytes) -> bool:
        draft = self.path / f"{_DRAFT}{os.urandom(8).hex()}"
        try:
            with draft.open("xb") as file:
                file.write(lines)
                file.flush()
                os.fsync(file.fileno())
            os.link(draft, self.journal)  # Unlike a rename, this fails if another creator was quicker.
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
        sync(self.path)
        return True

    def exists(self) -> bool:
        return self.journal.exists()

    def open_journal(self, flags: int = os.O_RDONLY) -> int:
        try:
            return os.open(self.journal, flags)
        except (FileNotFoundError, NotADirectoryError):
            raise Refused(f"{self.path} holds no run: name a folder that hcrt made") from None
        except OSError as error:
            raise Refused(f"cannot open {self.journal}: {error.strerror}") from None

    def lock(self) -> int:
        """Open the journal as its one writer, until the descriptor is closed or the process dies."""
        fd = self.open_journal(os.O_RDWR | os.O_APPEND)
        try:
            fcntl.fcntl(fd, _F_OFD_SETLK, _WHOLE_FILE)
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError | PermissionError):
                raise self.in_use() from None
            raise Refused(
                f"cannot lock {self.journal}: {error.strerror}; use a file system that has locks"
            ) from None
        return fd

    def in_use(self) -> Refused:
        return Refused(f"{self.path} is in use by a live launch: wait for it, or end it with `hcrt stop`")

    def is_live(self) -> bool:
        """Whether a host holds the lock, on this machine or another."""
        return _is_locked(self.journal)

    def is_active(self) -> bool:
        """Whether the run is live, or is being launched."""
        return self.is_live() or _is_locked(self.launch_log)

    @contextmanager
    def supervised(self) -> Iterator[None]:
        """Tell readers, by a lock on the launch's log, that a launch which dies will be started again."""
        with self.launch_log.open("a+b") as file:
            with suppress(OSError):  # The host will say that this file system has no locks.
                fcntl.fcntl(file, _F_OFD_SETLK, _WHOLE_FILE_SHARED)
            yield

    @contextmanager
    def socket_address(self, name: str = "socket") -> Iterator[str]:
        """A path to a socket in this folder that fits the 107 bytes that Linux allows an address."""
        fd = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{fd}/{name}"
        finally:
            os.close(fd)

    def log(self, job: int) -> Path:
        return self._file_of(job, "logs", ".log")

    def result(self, job: int, rank: int = 0, *, packed: bool = False) -> Path:
        """Return the file of a rank's result. A packed one is a pickle with its large buffers beside it."""
        return self._file_of(
            job, "results", f"{f'.{rank}' if rank else ''}.{'packed' if packed else 'pickle'}"
        )

    def checkpoints(self, job: int) -> Path:
        return self.all_checkpoints / str(job)

    def _file_of(self, job: int, kind: str, suffix: str) -> Path:
        """From job 1000 on, each thousand have a folder. A file that format 1 left outside it stays there."""
        name = f"{job}{suffix}"
        if job >= _JOBS_PER_FOLDER:
            if kind not in self._flat:
                self._flat[kind] = {path.name for path in (self.path / kind).glob("*.*")}
            if name not in self._flat[kind]:
                name = f"{job - job % _JOBS_PER_FOLDER}/{name}"
        return self.path / f"{kind}/{name}"


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            kind: int = _FLOCK.unpack(fcntl.fcntl(file, _F_OFD_GETLK, _WHOLE_FILE))[0]
    except OSError:
        return False
    return kind != fcntl.F_UNLCK
