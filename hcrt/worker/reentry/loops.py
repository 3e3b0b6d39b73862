"""Saves a job at a safe point of its loops, and brings one that is entered again back to that point."""

import contextlib
import itertools
import marshal
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import IO, Any, NamedTuple

from hcrt.wire import memory, system
from hcrt.wire.blob import Blob
from hcrt.worker import spies
from hcrt.worker.causes import describe
from hcrt.worker.reentry import Declined, appends, descriptors, packages, process, rounds, saving
from hcrt.worker.reentry.descriptors import Stream
from hcrt.worker.reentry.files import JobFiles
from hcrt.worker.reentry.snapshot import Heading, Record, RecordFile, Snapshot
from hcrt.worker.reentry.survey import Survey
from hcrt.worker.reentry.variables import OwnCode

PYTHON = sys.implementation.cache_tag or ""

# A job that is entered again gets the effects of its finished loops from records, within these bounds.
_MOST_KEPT_BYTES, _MOST_LOOPS = 1 << 30, 10_000
_FREE_SECONDS, _SHARE_OF_TIME = 2.0, 0.1
_TOO_MANY = "has finished loops whose results are too many to keep: use one outer loop"
_MOST_TRIED_MEMBERS = 20_000


class LoopCall(NamedTuple):
    step: Callable[[Any, int], Any]
    until: Callable[[Any], object] | None
    steps: int | None


class LoopRecorder:
    def __init__(self, files: JobFiles) -> None:
        self.obstacle = ""  # Why no state of this job can be saved any more.
        self.streams: list[Stream] = []  # The open files that the last record to be restored refers to.
        self._files = files
        self._survey: Survey | None = None
        self._initial: list[object] = []
        self._rounds: rounds.Rounds = []
        self._process = process.ProcessChanges()
        self._packages = packages.PackageData()
        self._spill: IO[bytes] | None = None
        self._kept: RecordFile | None = None
        self._records: list[Record] = []
        self._began, self._spent = time.monotonic(), 0.0

    def enter(self, loop: LoopCall, initial: object, caller: FrameType, restoring: bool) -> None:
        """Name the objects that exist as a loop begins."""
        if self.obstacle and not restoring:
            return
        roots = {
            "step": loop.step,
            "until": loop.until,
            "initial": initial,
            "generators": process.generators(),
        }
        self._initial = [initial] if callable(initial) else []
        with self._bookkeeping("has variables that hcrt cannot look into:"):
            self._survey = Survey(OwnCode(caller), roots, process.output(), keep=restoring)
            self._rounds = rounds.rounds_of(self._survey.program.frames)
            self._process.enter_loop()
            self._packages.watch(self._survey.packages, self._survey.program)
            self._process.watch(self._survey.modules)

    def watching_imports(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which the data of what the job imports is noted too."""

        @contextlib.contextmanager
        def noting(name: str) -> Iterator[None]:
            yield
            if survey := self._survey:
                with self._bookkeeping(f"imports {name}, which hcrt cannot look into:"):
                    self._packages.watch(survey.code_names & {name, name.partition(".")[0]}, survey.program)

        return spies.around_imports(noting)

    def foresee(self, loop: LoopCall) -> str:
        """Return a reason why saving would be declined, if one shows without much work."""
        try:
            with self._files.unobserved():
                self._files.check(descriptors.mapped_paths())
                self._check_appends()
                if self._survey and self._survey.members < _MOST_TRIED_MEMBERS:
                    saving.save(self._survey, self._roots(loop, None), [], _Nowhere, trial=True)
        except Declined as why:
            return str(why)
        return self.obstacle

    def estimate(self, state: object) -> int:
        """Guess the size of a snapshot in constant time."""
        is_named = self._survey and self._survey.name_of(state)
        others = self._survey.array_bytes if self._survey else 0
        return others + (0 if is_named else _estimate(state)) + (self._kept.size if self._kept else 0)

    def leave(self, loop: LoopCall, state: object) -> None:
        """Record what a loop has returned and changed. It goes to disk, where it takes no memory."""
        if self._survey and not self.obstacle:
            with self._bookkeeping("has an earlier loop whose result cannot be kept:"):
                if not self._kept:
                    self._spill = tempfile.TemporaryFile(dir=_disk_folder())  # noqa: SIM115
                    self._kept = RecordFile(self._spill.fileno(), _admit_kept)
                _admit_kept(_estimate(state))
                self._records.append(
                    self._kept.add(self._survey, self._roots(loop, state), self._initial, once=True)[0]
                )
            allowed = _FREE_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._began)
            if len(self._records) > _MOST_LOOPS or self._spent > allowed:
                self.obstacle = _TOO_MANY
        self._survey, self._initial = None, []
        if self.obstacle:
            self.close()

    def save(
        self, loop: LoopCall, state: object, heading: Heading, room: Blob | None, neighbours: int
    ) -> Blob:
        """Return a snapshot, in `room` if given. `neighbours` counts the job's ranks on this machine."""
        if self.obstacle:
            raise Declined(self.obstacle)
        assert self._survey
        self._check_appends()
        with self._files.unobserved():
            self._files.check(descriptors.mapped_paths())
            admit = _memory_check(heading.is_move, room.size if room else 0, neighbours)
            blob = room or Blob(system.memory_file("hcrt"), 0)
            file = RecordFile(blob.fd, admit)
            if self._kept:
                file.copy(self._kept)
            libraries = {"settings": self._process.settings(), "packages": self._packages.changes()}
            libraries["attributes"] = self._process.attributes(self._survey.code_names)
            roots = self._roots(loop, state) | libraries
            others = [*self._survey.program.frames, *self._survey.operands, *process.output_variables()]
            record, saved = file.add(self._survey, roots, others)
            files = self._files.save(saved.read, saved.mapped, not heading.is_move)
            records, is_aware = [*self._records, record], self._survey.program.asks_if_resumed()
            file.finish(heading._replace(records=records, files=files, python=PYTHON, is_aware=is_aware))
        blob.size = file.size
        return blob

    def restore(self, snapshot: Snapshot, number: int, loop: LoopCall) -> tuple[LoopCall, Any]:
        """Return the loop and its state as they were saved, having restored all that was saved with them."""
        if not (survey := self._survey):
            raise Declined(self.obstacle)
        if snapshot.heading.files is None:
            state = snapshot.load_old(number)
        else:
            loader = snapshot.load(number, survey)
            roots, self.streams = loader.roots, loader.streams
            for (name, saved), (_, fresh) in zip(roots.get("rounds", ()), self._rounds, strict=False):
                if saved != fresh:
                    raise Declined(f"has reached its loop with another `{name}` than at first")
            for module, name, value in roots.get("attributes", ()):
                setattr(module, name, value)
            process.restore(roots["process"], roots.get("settings", {}))
            self._packages.apply(roots.get("packages", []), survey.program)
            loop, state = LoopCall(roots["step"], roots["until"], roots["steps"]), roots[saving.STATE]
        survey.found.clear()
        return loop, state

    def close(self) -> None:
        if self._spill:
            self._spill.close()
        self._spill = self._kept = self._survey = None

    def _check_appends(self) -> None:
        if self._survey and (name := appends.unseen_append(self._survey.program, not self._records)):
            raise Declined(f"adds to a file with `{name}`, which hcrt cannot undo")

    def _roots(self, loop: LoopCall, state: object) -> dict[str, object]:
        assert self._survey
        calls = [(marshal.dumps(frame.f_code), frame.f_lasti) for frame in self._survey.program.frames]
        common = {"generators": process.generators(), "process": self._process.state()}
        return {saving.CALLS: calls, "rounds": self._rounds, **common, saving.STATE: state, **loop._asdict()}

    @contextlib.contextmanager
    def _bookkeeping(self, failure: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            with self._files.unobserved():
                yield
        except Declined as why:
            self.obstacle = str(why) if str(why) == _TOO_MANY else f"had an earlier loop in which it {why}"
        except Exception as error:
            self.obstacle = describe(error, failure)
        self._spent += time.monotonic() - began


class _Nowhere:
    def write(self, data: object) -> None:
        pass


def _admit_kept(size: int) -> None:
    if size > _MOST_KEPT_BYTES:
        raise saving.NoRoom(_TOO_MANY)


def _memory_check(is_move: bool, prepared: int, neighbours: int) -> Callable[[int], None]:
    """Return a function that declines a size of snapshot for which there is too little memory.

    In a move there is a second snapshot at the destination, and a second process. So much room may have been
    `prepared` for each of the three.
    """
    free, process = memory.available(), max(memory.private_bytes() - prepared, 0) if is_move else 0

    def admit(size: int) -> None:
        if why := memory.shortage(neighbours * ((1 + is_move) * max(size - prepared, 0) + process), free):
            raise saving.NoRoom(why)

    return admit


def _disk_folder() -> str:
    return os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often memory.


def _estimate(item: Any, depth: int = 3) -> int:
    if isinstance(size := getattr(item, "nbytes", None), int):
        return size
    if depth and isinstance(item, dict | list | tuple) and item:
        sample = list(itertools.islice(item.values() if isinstance(item, dict) else item, 8))
        return sum(_estimate(member, depth - 1) for member in sample) * len(item) // len(sample)
    if depth and type(getattr(item, "__dict__", None)) is dict:
        return _estimate(item.__dict__, depth)
    return sys.getsizeof(item, 0)
