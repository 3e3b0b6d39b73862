"""The files that jobs' options name: copies of `stdout` and `stderr`, and the `outputs` to look for."""

import contextlib
import os
from collections.abc import Callable, Mapping
from math import inf

from hcrt.schedule.state import JobEntry
from hcrt.store import logs


class NamedFiles:
    def __init__(self, folder_of: Callable[[JobEntry], str]) -> None:
        self._folder_of = folder_of
        self.copies: dict[int, dict[str, str]] = {}  # By job, the path that each stream goes to.
        self._faults: dict[int, str] = {}

    def begin(self, job: JobEntry, sizes: Mapping[str, int] | None = None) -> None:
        """Empty a job's copies as an attempt begins, or cut them to the `sizes` of its checkpoint."""
        self.forget(job.id)
        names = {"o": job.options.stdout, "e": job.options.stderr}
        folder = self._folder_of(job)
        self.copies[job.id] = {stream: os.path.join(folder, name) for stream, name in names.items() if name}
        for stream, path in self.copies[job.id].items():
            with contextlib.suppress(OSError):  # Opening the file tells the cause.
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if sizes and os.path.getsize(path) > sizes.get(stream, inf):
                    os.truncate(path, sizes[stream])
            self._write(job.id, path, "wb" if sizes is None else "ab", b"")

    def sizes(self, job: int) -> dict[str, int]:
        paths = self.copies.get(job, {})
        return {stream: os.path.getsize(path) for stream, path in paths.items() if os.path.isfile(path)}

    def copy(self, job: int, lines: bytes) -> None:
        """Add these lines of a job's log to its copies."""
        parsed = list(logs.runs(lines))
        for stream, path in self.copies[job].items():
            if data := b"".join(line.text for line in parsed if line.stream == stream):
                self._write(job, path, "ab", data)

    def check(self, job: JobEntry) -> str:
        """Return why a job that has ended well has failed all the same, or ""."""
        if not job.options.outputs or job.id in self._faults:
            return self._faults.get(job.id, "")
        folder = self._folder_of(job)
        missing = [name for name in job.options.outputs if not _exists(os.path.join(folder, name))]
        return f"it did not leave its output {', '.join(missing)} in {folder}" if missing else ""

    def forget(self, job: int) -> None:
        self.copies.pop(job, None)
        self._faults.pop(job, None)

    def _write(self, job: int, path: str, mode: str, data: bytes) -> None:
        try:
            with open(path, mode, opener=_open_at_once) as file:
                file.write(data)
        except OSError as error:
            self._faults.setdefault(job, f"its output could not be written to {path}: {error.strerror}")


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK, 0o666)  # A named pipe must not hold the host up.


def _exists(path: str) -> bool:
    with contextlib.suppress(OSError):  # Opening its folder makes NFS show what another machine has written.
        os.close(os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY))
    return os.path.exists(path)
