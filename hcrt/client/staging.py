"""Making each job's folder, with its `inputs` copied in and its `templates` filled in."""

import os
import shutil
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path

from hcrt.client.entry import Planned
from hcrt.client.placeholders import fill_template


class Staging:
    """The files that a job file puts into its jobs' folders. Making this checks them, and writes nothing."""

    def __init__(self, jobs: Iterable[Planned]) -> None:
        self._read = lru_cache(maxsize=32)(lambda path: Path(path).read_bytes())
        # By the path of each copy: its source, and for a template the job whose values fill it.
        self._copies: dict[str, tuple[str, Planned | None]] = {}
        for job in jobs:
            for source in job.inputs:
                self._plan(job, "inputs", source)
            for source in job.templates:
                self._plan(job, "templates", source)

    def source_of(self, path: str) -> str:
        """Return the file that will be copied to this path, or the path itself if there is none."""
        place = path
        while place and place not in self._copies:
            place = place.rpartition("/")[0]
        return self._copies[place][0] + path[len(place) :] if place else path

    def write(self, jobs: Iterable[Planned], run_began: float, *, again: bool = False) -> None:
        """Make these jobs' folders and files. With `again`, keep any copy that has been changed since.

        All copies are dated just before the run began, which is how an unchanged one is known later.
        """
        place = partial(_place, date=int(run_began) - 1, again=again)
        written = set()
        for job in jobs:
            try:
                if job.options.cwd:
                    os.makedirs(job.options.cwd, exist_ok=True)
                for source in job.inputs + job.templates:
                    target = _target(job, source)
                    if target in written or target not in self._copies:
                        continue
                    written.add(target)
                    if os.path.isdir(source):
                        shutil.copytree(source, target, copy_function=place, dirs_exist_ok=True)
                    else:
                        place(source, target, self._filled(*self._copies[target]))
            except OSError as error:
                raise job.refusal(f"cwd: cannot prepare {job.cwd}: {error}") from None

    def _plan(self, job: Planned, key: str, source: str) -> None:
        target, is_template = _target(job, source), key == "templates"
        if not os.access(source, os.R_OK):
            late = " (it is copied before any job starts, so no job can make it)" if job.after else ""
            raise job.refusal(f"{key}: {source} is missing or unreadable{late}")
        if is_template and not os.path.isfile(source):
            raise job.refusal(f"{key}: {source} is not a file: name each template")
        if os.path.exists(target) and os.path.samefile(source, target):
            if is_template:
                raise job.refusal(f"{key}: filling in {source} would overwrite it: give the job its own cwd")
            return
        if (job.cwd + "/").startswith(source + "/"):
            raise job.refusal(f"{key}: {source} holds the job's cwd: name the files in it that the job needs")
        copy = (source, job if is_template else None)
        earlier = self._copies.setdefault(target, copy)
        if earlier is not copy and (earlier[0] != source or self._filled(*earlier) != self._filled(*copy)):
            raise job.refusal(
                f"{key}: two different files would be written to {target}: "
                "give each job its own cwd, with the sweep's keys in it"
            )

    def _filled(self, source: str, job: Planned | None) -> bytes | None:
        return fill_template(self._read(source), job.texts) if job else None


def _target(job: Planned, source: str) -> str:
    return os.path.join(job.cwd, os.path.basename(source))


def _place(source: str, target: str, content: bytes | None = None, *, date: int, again: bool) -> None:
    if os.path.exists(target) and (
        os.path.samefile(source, target) or (again and os.path.getmtime(target) != date)
    ):
        return
    Path(target).unlink(missing_ok=True)  # Writing to it instead would follow a link out of the folder.
    if content is None:
        shutil.copyfile(source, target)
    else:
        Path(target).write_bytes(content)
    shutil.copymode(source, target)
    os.utime(target, (date, date))
