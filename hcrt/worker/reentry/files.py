"""Keeps a job's files in step with its state.

An audit hook shows what Python code is about to do to a file. From the first loop on, appends go into the
undo log, and the files that steps read or write are remembered, to be compared when the job goes on from a
checkpoint. All that code does to files while it runs for the second time is undone afterwards.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import xxhash

from hcrt.worker.reentry import Declined, descriptors
from hcrt.worker.reentry.descriptors import Stream
from hcrt.worker.reentry.undo import REPEATING, Change, UndoLog, status_of
from hcrt.worker.reentry.variables import is_library_file

_PROGRAMS = frozenset({"os.system", "os.posix_spawn", "subprocess.Popen"})
_CHANGES = frozenset({"os.remove", "os.rename", "os.truncate", "shutil.rmtree"})
_EVENTS = _PROGRAMS | _CHANGES | {"open", "sqlite3.connect", "tempfile.mkdtemp"}
_NOT_FILES = ("/proc/", "/sys/", "/dev/fd/", "/dev/std", "/dev/null", *descriptors.OF_MPI)

SavedFiles = dict[str, Any]  # What a snapshot knows of the files, in plain types.


class JobFiles:
    def __init__(self, log: UndoLog, decline: Callable[[str], NoReturn]) -> None:
        """`decline` gives up entering the job again, from within code that is running for the second time."""
        self.in_loop = False
        self._log = log
        self._decline = decline
        self._point: int | None = (
            None  # Changes are logged as made after this one. None before the first loop.
        )
        self._logged: set[str] = set()
        self._first_status: dict[str, tuple[int, int, int] | None] = {}  # Of files appended to before that.
        self._appended: set[str] = set()
        self._written: set[str] = set()
        self._read: set[str] = set()
        self._temporary: list[str] = []
        self._program = ""  # One that the job has run before its loop.
        self._obstacle = ""
        self._saved: SavedFiles = {}
        self._streams: list[Stream] = []
        self._lock = threading.RLock()
        self._busy = False
        self._pid = os.getpid()
        self.follow()

    def follow(self) -> None:
        """Have the audit hook report to this object, as it does from the start."""
        _follow(self)

    def start_over(self, attempt: int, ranks: int) -> None:
        """Take back what earlier attempts have appended, unless the last one did all its work."""
        with self.unobserved(), contextlib.suppress(OSError):  # The job will meet that error for itself.
            self._log.settle(ranks)
            self._log.undo(0, f"attempt {attempt}")

    def repeat(self, saved: SavedFiles, point: int, attempt: int | None) -> None:
        """The code before the loop is about to run again: in this attempt from a checkpoint, or in a move."""
        self._saved, self._point = saved, REPEATING
        self._appended, self._written, self._read = (
            set(saved[key]) for key in ("appended", "written", "read")
        )
        with self.unobserved():
            if attempt:
                _compare(saved, self._log.undo(point, f"attempt {attempt}"))
            for path in saved["unbuffered"]:  # The hook will not see C code open these.
                self._log_size(path)

    def enter_loop(self) -> None:
        if self._point is None:
            self._point = 0
        if self._point != REPEATING:
            for stream in descriptors.writers(self._log.fd):
                if stream.flags & os.O_APPEND:
                    self.notice("open", (stream.path, None, stream.flags))

    def check(self, mapped: set[str]) -> list[Stream]:
        """Decline if the job's files could not be put back as they are now. Return those open for writing."""
        streams = [stream for stream in descriptors.writers(self._log.fd) if stream.path not in mapped]
        descriptors.check(streams)
        if self._obstacle:
            raise Declined(self._obstacle)
        if self._program and (paths := {stream.path for stream in streams} | self._written | mapped):
            raise Declined(f"runs {self._program} before its loop, which might change {min(paths)}")
        for folder in filter(os.path.isdir, self._temporary):
            raise Declined(f"works in the temporary folder {folder}, which would be another")
        return streams

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # It is reported when the files are saved.
            descriptors.flush(descriptors.writers(self._log.fd))

    def save(self, point: int, read: set[str], mapped: set[str]) -> SavedFiles:
        """Every rank is holding at this point, and has flushed its files."""
        with self.unobserved():
            streams = self.check(mapped)
            descriptors.flush(streams)
            for stream in streams:
                os.fsync(stream.fd)  # Another machine may be the next to write.
            self._log_sizes(streams)
            paths = self._appended | {stream.path for stream in streams}
            updated = [
                stream.path for stream in streams if stream.flags & (os.O_RDWR | os.O_APPEND) == os.O_RDWR
            ]
            return {
                "positions": {stream.path: stream.file.tell() for stream in streams if stream.file},
                "unbuffered": [stream.path for stream in streams if not stream.file],
                "sizes": {path: status[0] for path in paths if (status := status_of(path))},
                "digests": {path: _digest(path) for path in updated},
                "appended": list(self._appended),
                "written": [path for path in self._written if (status_of(path) or [0])[0]],
                "read": {path: _stamp(path) for path in (self._read | read) - mapped},
                "mapped": list(mapped),
            }

    def pass_point(self, point: int) -> None:
        """What is changed from now on must be undone to go on from this point."""
        self._point = point
        self._logged.clear()

    def detach(self, reached: list[Stream]) -> None:
        """The job is back at its loop. Drop what the repeated code has left in its buffers."""
        mapped, positions = set(self._saved["mapped"]), self._saved["positions"]
        with self.unobserved():
            writers = self.check(mapped)
            streams = {it.fd: it._replace(position=positions.get(it.path, -1)) for it in writers}
            streams.update((stream.fd, stream) for stream in reached if stream.path not in mapped)
            self._streams = list(streams.values())
            for path in positions.keys() - {stream.path for stream in self._streams}:
                raise Declined(f"has not opened {path} again")
            for stream in writers:
                stream.point_at(os.devnull)
                if stream.path != streams[stream.fd].path and self._log.is_new(stream.path):
                    os.unlink(stream.path)  # Its name has come out differently, as one with the time does.
            descriptors.flush(writers)
            for path in mapped:  # The stand-in has been given the saved content.
                self._log.add(Change("kept", REPEATING, path))

    def attach(self, point: int, crew: str) -> None:
        """Every rank is back at its loop, and this crew goes on. Give it the real files."""
        with self.unobserved():
            self._log.undo(REPEATING, f"for {crew}", keep=True)
            self._log.take_over()
            for stream in self._streams:
                stream.point_at(stream.path)
                if stream.file:
                    stream.file.seek(0, os.SEEK_END)
                    if stream.position >= 0 and not stream.flags & os.O_APPEND:
                        stream.file.seek(stream.position)
            self.pass_point(point)
            self._log_sizes([stream for stream in self._streams if stream.flags & os.O_ACCMODE])
        self._streams = []

    def give_up(self, crew: str) -> None:
        """This attempt has not got back to its loop, so leave the files as the checkpoint needs them."""
        with self.unobserved(), contextlib.suppress(OSError):
            for stream in descriptors.writers(self._log.fd):
                stream.point_at(os.devnull)
            self._log.undo(REPEATING, f"by {crew}, process {self._pid}")

    def reclaim(self, successors: str) -> None:
        """A move has been given up, and this process goes on."""
        with self.unobserved(), contextlib.suppress(OSError):  # Then the successors had no log either.
            self._log.outlast_successors(successors)

    def close(self, returned: bool) -> None:
        _follow(None)
        self._log.close(returned)

    def unobserved(self) -> contextlib.ExitStack:
        """Return a context in which what this thread does to files is hcrt's own doing."""
        stack = contextlib.ExitStack()
        stack.enter_context(self._lock)
        stack.callback(setattr, self, "_busy", self._busy)
        self._busy = True
        return stack

    def notice(self, event: str, arguments: tuple[Any, ...]) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._busy:
                return
            self._busy = True
            try:
                self._notice(event, arguments)
            except OSError as error:
                self._obstruct(f"cannot keep track of {error.filename or self._log.path}: {error.strerror}")
            finally:
                self._busy = False

    def _notice(self, event: str, arguments: tuple[Any, ...]) -> None:
        first = arguments[0]
        if event == "open":
            if not isinstance(first, int) and (path := _data_file(first)):
                self._on_open(path, arguments[2])
        elif event in _PROGRAMS:
            self._on_program(f"`{os.fsdecode(first)}`")
        elif event == "tempfile.mkdtemp":
            self._on_temporary_folder(_entry(first, None))
        elif event == "sqlite3.connect":
            name = os.fsdecode(first)
            if self.in_loop and name not in ("", ":memory:") and "mode=ro" not in name:
                self._obstruct(f"opens the database {name} in its loop, whose changes cannot be undone")
        elif self._point == REPEATING and not isinstance(first, int):
            self._on_change(event, arguments)

    def _on_open(self, path: str, flags: int) -> None:
        writes, empties = flags & os.O_ACCMODE != os.O_RDONLY, flags & os.O_TRUNC
        appends = writes and flags & os.O_APPEND and not empties
        if self._point is None:
            if appends:
                self._first_status.setdefault(path, status_of(path))
            return
        if appends:
            self._log_size(path)
        if self._point == REPEATING:
            if flags & os.O_EXCL:
                if path in self._saved["positions"] or not os.path.lexists(path):
                    self._log.set_aside(path, "none")
            elif writes and not appends:
                self._log.set_aside(path, "empty" if empties else "copy")
        elif self.in_loop:
            if writes:
                self._written.add(path)
                self._appended.add(path) if appends else self._appended.discard(path)
            if flags & os.O_ACCMODE != os.O_WRONLY and not empties:
                self._read.add(path)

    def _on_temporary_folder(self, path: str) -> None:
        self._temporary.append(path)
        if self._point == REPEATING and not os.path.lexists(path):
            self._log.add(Change("temporary", REPEATING, path))

    def _on_change(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.truncate":
            self._log.set_aside(os.path.realpath(os.fsdecode(arguments[0])), "copy")
        elif event == "os.rename":
            source, target = map(_entry, arguments[:2], arguments[2:])
            if _is_data(target) and _can_rename(source, target):
                self._log.renaming(source, target)
        elif os.path.lexists(path := _entry(*arguments)) and _is_data(path):
            self._log.set_aside(path, "empty")

    def _on_program(self, name: str) -> None:
        frame = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__") in (__name__, "os", "subprocess"):
            frame = frame.f_back
        if is_library_file(frame.f_code.co_filename):  # Libraries ask programs about the machine.
            return
        if self.in_loop:
            self._obstruct(f"runs {name} in its loop, whose files hcrt cannot follow")
        elif self._point == REPEATING and (paths := [*self._saved["sizes"], *self._written]):
            self._obstruct(f"runs {name} before its loop, which might change {min(paths)}")
        self._program = name

    def _obstruct(self, reason: str) -> None:
        self._obstacle = self._obstacle or reason
        if self._point == REPEATING:
            self._decline(str(Declined(reason)))

    def _log_sizes(self, streams: list[Stream]) -> None:
        for stream in streams:
            self._log_size(stream.path)

    def _log_size(self, path: str) -> None:
        assert self._point is not None
        if path in self._first_status:
            self._log.add(Change("grown", 0, path, status=self._first_status.pop(path)))
        if path not in self._logged:
            self._log.add(Change("grown", self._point, path, status=status_of(path)))
            self._logged.add(path)


def _compare(saved: SavedFiles, shared: set[str]) -> None:
    """Decline unless the files are as they were when the checkpoint was taken."""
    for path, size in saved["sizes"].items():
        status = status_of(path)
        if not status or status[0] < size or (status[0] > size and path not in shared):
            raise Declined(f"writes {path}, which has changed since")
    for path, digest in saved["digests"].items():
        if _digest(path) != digest:
            raise Declined(f"updates {path}, which has changed since")
    for path, stamp in saved["read"].items():
        if _stamp(path) != stamp:
            raise Declined(f"reads {path} in its loop, which has changed since")
    for path in (*saved["written"], *saved["mapped"]):
        if not os.path.exists(path):
            raise Declined(f"has written {path}, which is gone")


def _stamp(path: str) -> tuple[int, ...] | None:
    status = status_of(path)
    return status and (status[0], status[2])


def _digest(path: str) -> int:
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
    return digest.intdigest()


def _can_rename(source: str, target: str) -> bool:
    """The hook is called before the renaming, and one that is going to fail must leave its target there."""
    try:
        # Folders are compared, because a file on an overlay file system may show the device of its layer.
        devices = {os.stat(os.path.dirname(path)).st_dev for path in (source, target)}
    except OSError:
        return False
    return len(devices) == 1 and source != target and os.path.lexists(source)


def _is_data(path: str) -> bool:
    return not (path.startswith(_NOT_FILES) or "__pycache__" in path or is_library_file(path))


def _data_file(name: Any) -> str | None:
    """Return the real path of a regular file, or of one to come, that is not code or part of the system."""
    path = os.fsdecode(name)
    if "\0" in path or not _is_data(path):
        return None
    path = os.path.realpath(path)
    return path if os.path.isfile(path) or not os.path.lexists(path) else None


def _entry(name: Any, folder_fd: int | None) -> str:
    """Return the path of a folder's entry, which may itself be a link."""
    base = "" if folder_fd in (None, -1) else f"/proc/self/fd/{folder_fd}"
    folder, last = os.path.split(os.path.join(base, os.fsdecode(name)).rstrip(os.sep))
    return os.path.join(os.path.realpath(folder), last)


_followed: JobFiles | None = None


def _follow(files: JobFiles | None) -> None:
    global _followed
    _followed = files
    _add_hook()


@functools.cache
def _add_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _followed:
            _followed.notice(event, arguments)

    sys.addaudithook(hook)  # It can never be removed.
