"""Keeps a job's files in step with its state, as it is saved and as it is entered again.

From the first loop on, what the job does to files goes into the undo log, so that it can be taken back to a
checkpoint. All that code does to them while it runs for the second time is undone afterwards. The files that
steps read or write are also remembered, to see whether someone else has changed them.
"""

import contextlib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn

import xxhash

from hcrt.worker.reentry import Declined, audit, descriptors
from hcrt.worker.reentry.activity import FileActivity
from hcrt.worker.reentry.changes import REPEATING, Change, status_of
from hcrt.worker.reentry.descriptors import Stream
from hcrt.worker.reentry.repeats import StandIns
from hcrt.worker.reentry.undo import UndoLog

SavedFiles = dict[str, Any]  # What a snapshot knows of the files, in plain types.


class JobFiles:
    def __init__(
        self, log: UndoLog, copies: Path, first_folder: Callable[[], str], decline: Callable[[str], NoReturn]
    ) -> None:
        """`first_folder` returns the working folder in which the job began, if it has been followed since."""
        self.activity = FileActivity(log, copies, decline)
        self.unobserved = self.activity.unobserved
        self._steps = self.activity.steps
        self._log = log
        self._first_folder = first_folder
        self._saved: SavedFiles = {}
        self._streams: list[Stream] = []
        self._folder = ""

    def repeat(self, saved: SavedFiles, point: int, attempt: int | None, is_aware: bool) -> None:
        """The code before the loop is about to run again: in this attempt from a checkpoint, or in a move.

        Code that `is_aware` of this may make other files on purpose.
        """
        activity, steps = self.activity, self._steps
        self._saved = saved
        activity.appended, activity.written = set(saved["appended"]), set(saved["written"])
        activity.read, activity.exclusive = set(saved["read"]), set(saved.get("exclusive", ()))
        activity.prepared = set(prepared := saved.get("prepared", {}))
        steps.lines, steps.checkpoints, steps.takes_locks = saved.get("steps", (set(), [], False))
        with self.unobserved():
            if attempt:
                _compare(saved, self._log.go_back(point, f"attempt {attempt}"))
                steps.add_checkpoint(point)
            elif saved["machine"] != os.uname().nodename:  # A file may be on the old machine's own disk.
                _compare(saved, saved["sizes"])
            stand_ins = StandIns(
                self._log,
                prepared,
                activity.exclusive | saved["positions"].keys(),
                {*saved["sizes"], *saved["written"]},
                "" if is_aware else saved.get("own folder", ""),
            )
            activity.begin_repeats(stand_ins)
            for path in saved["unbuffered"]:  # The hook will not see C code open these.
                stand_ins.appending(path)

    def enter_loop(self) -> None:
        if not self.activity.stand_ins:
            streams = descriptors.writers(self._log.fd)
            self.activity.enter_loop([stream.path for stream in streams if stream.flags & os.O_APPEND])

    def check(self, mapped: set[str]) -> list[Stream]:
        """Decline if the job's files could not be put back as they are now. Return those open for writing."""
        activity = self.activity
        streams = [stream for stream in descriptors.writers(self._log.fd) if stream.path not in mapped]
        descriptors.check(streams)
        if activity.obstacle:
            raise Declined(activity.obstacle)
        if activity.program and (paths := {stream.path for stream in streams} | activity.written | mapped):
            raise Declined(f"runs `{activity.program}` before its loop, which might change {min(paths)}")
        for folder in filter(os.path.isdir, activity.temporary):
            raise Declined(f"works in the temporary folder {folder}, which would be another")
        return streams

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # It is reported when the files are saved.
            descriptors.flush(descriptors.writers(self._log.fd))

    def pass_point(self, point: int) -> None:
        """What is changed from now on must be undone to go on from this point."""
        self._steps.pass_point(point)

    def save(self, read: set[str], mapped: set[str], is_checkpoint: bool) -> SavedFiles:
        """Every rank is holding at the point that was passed last, and has flushed its files."""
        activity, steps = self.activity, self._steps
        with self.unobserved():
            streams = self.check(mapped)
            descriptors.flush(streams)
            for stream in streams:
                os.fsync(stream.fd)  # Another machine may be the next to write.
            if is_checkpoint:
                steps.add_checkpoint(steps.point)
            self._log_streams(streams)
            paths = activity.appended | {stream.path for stream in streams}
            return {
                "positions": {stream.path: stream.file.tell() for stream in streams if stream.file},
                "unbuffered": [stream.path for stream in streams if not stream.file],
                "sizes": {path: status[0] for path in paths if (status := status_of(path))},
                "digests": {stream.path: _digest(stream.path) for stream in streams if _updates(stream)},
                "appended": list(activity.appended),
                "written": [path for path in activity.written if (status_of(path) or [0])[0]],
                "read": {path: _stamp(path) for path in (activity.read | read) - mapped},
                "mapped": list(mapped),
                "prepared": {path: os.path.lexists(path) for path in activity.prepared},
                "exclusive": list(filter(os.path.lexists, activity.exclusive)),
                "own folder": self._saved.get("own folder", "") if self._saved else self._first_folder(),
                "steps": (steps.lines, steps.checkpoints, steps.takes_locks),
                "machine": os.uname().nodename,
            }

    def detach(self, reached: list[Stream]) -> None:
        """The job is back at its loop. Drop what the repeated code has left in its buffers."""
        self._folder = os.getcwd()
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
                change = self._log.repeated_change(stream.path)
                if stream.path != streams[stream.fd].path and change == "new":
                    os.unlink(stream.path)  # Its name has come out differently, as one with the time does.
                elif stream.path == streams[stream.fd].path and change == "created":
                    mapped.update({stream.path} - positions.keys())
            descriptors.flush(writers)
            for path in mapped:  # The stand-in has been given the saved content, or there is no other.
                self._log.add(Change("kept", REPEATING, path))

    def attach(self, point: int, crew: str) -> None:
        """Every rank is back at its loop, and this crew goes on. Give it the real files."""
        with self.unobserved():
            self.activity.end_repeats()
            self._log.undo_repeats(f"for {crew}", keep=True)
            os.chdir(self._folder)  # It may have been in a stand-in.
            self._log.take_over()
            for stream in self._streams:
                stream.point_at(stream.path)
                if stream.file:
                    stream.file.seek(0, os.SEEK_END)
                    if stream.position >= 0 and not stream.flags & os.O_APPEND:
                        stream.file.seek(stream.position)
            self._steps.pass_point(point)
            self._steps.is_first_step = False
            self._log_streams([stream for stream in self._streams if stream.flags & os.O_ACCMODE])
        self._streams = []

    def give_up(self, crew: str) -> None:
        """This attempt has not got back to its loop, so leave the files as the checkpoint needs them."""
        with self.unobserved(), contextlib.suppress(OSError):
            for stream in descriptors.writers(self._log.fd):
                stream.point_at(os.devnull)
            self._log.undo_repeats(f"by {crew}, process {os.getpid()}")

    def reclaim(self, successors: str) -> None:
        """A move has been given up, and this process goes on."""
        with self.unobserved(), contextlib.suppress(OSError):  # Then the successors had no log either.
            self._log.outlast_successors(successors)

    def close(self, returned: bool) -> None:
        audit.listen(None)
        self.activity.end_repeats()
        self._log.close(returned)

    def _log_streams(self, streams: list[Stream]) -> None:
        for stream in streams:
            self.activity.appending(stream.path)
            if _updates(stream):
                self._steps.changing(stream.path)


def _updates(stream: Stream) -> bool:
    return stream.flags & (os.O_RDWR | os.O_APPEND) == os.O_RDWR


def _compare(saved: SavedFiles, shared: Collection[str]) -> None:
    """Decline unless the files are as they were when the job was saved."""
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
