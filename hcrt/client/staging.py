"""Making each job's folder, with its `inputs` copied in and its `templates` filled in."""

import os
import shutil
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache, partial
from pathlib import Path

from hcrt.client.entry import Planned
from hcrt.client.placeholders import template_filler
from hcrt.errors import Refused


class Staging:
    """The files that a job file puts into its jobs' folders. Making this checks them, and writes nothing."""

    def __init__(self, jobs: Iterable[Planned]) -> None:
        self._filler = lru_cache(maxsize=32)(
            lambda path, entry: template_filler(Path(path).read_bytes(), entry.sweep.keys)
        )
        # A sweep asks the same questions for each of its cases.
        self._is_readable = cache(lambda path: os.access(path, os.R_OK))
        self._is_file = cache(os.path.isfile)
        self._identity = cache(_identity)
        # By the path of each copy: its source, and for a template the job whose values fill it.
        self._copies: dict[str, tuple[str, Planned | None]] = {}
        for job in jobs:
            for source in job.inputs:
                self._plan(job, "inputs", source)
            for source in job.templates:
                self._plan(job, "templates", source)

    def source_of(self, path: str) -> str:
        """Return the file that will be copied to this path, or the path itself if there is none."""
        place = path if self._copies else ""
        while place and place not in self._copies:
            place = place.rpartition("/")[0]
        return self._copies[place][0] + path[len(place) :] if place else path

    def filled(self, source: str, job: Planned) -> bytes:
        """Return a template with the job's case filled in."""
        try:
            return self._filler(source, job.entry)(job.case)
        except Refused as error:
            raise job.refusal(f"templates: {source}: {error}") from None

    def compare(self, job: Planned, run_began: float) -> Iterator[tuple[str, bool]]:
        """Yield the source of each of a job's copies that can tell, and whether it is still as that copy."""
        for source in job.inputs + job.templates:
            if (target := _target(job, source)) in self._copies and os.path.isfile(target):
                content = self._filled(*self._copies[target])
                same = (Path(source).read_bytes() if content is None else content) == Path(
                    target
                ).read_bytes()
                if same or os.path.getmtime(target) == _date(run_began):
                    yield source, same

    def write(self, jobs: Iterable[Planned], run_began: float, *, again: bool = False) -> None:
        """Make these jobs' folders and files. With `again`, keep any copy that has been changed since.

        All copies are dated just before the run began, which is how an unchanged one is known later.
        """
        place = partial(_place, date=_date(run_began), again=again)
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
        if not self._is_readable(source):
            late = " (it is copied before any job starts, so no job can make it)" if job.after else ""
            raise job.refusal(f"{key}: {source} is missing or unreadable{late}")
        if is_template and not self._is_file(source):
            raise job.refusal(f"{key}: {source} is not a file: name each template")
        if _identity(target) == self._identity(source):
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
        return self.filled(source, job) if job else None


def _target(job: Planned, source: str) -> str:
    return f"{job.cwd.rstrip('/')}/{source.rpartition('/')[2]}"


def _date(run_began: float) -> int:
    return int(run_began) - 1


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _place(source: str, target: str, content: bytes | None = None, *, date: int, again: bool) -> None:
    if os.path.exists(target) and (
        os.path.samefile(source, target) or (again and os.path.getmtime(target) != date)
    ):
        return
    # Writing to the target would follow a link out of the folder, and a running job may be reading it.
    draft = Path(os.path.dirname(target), ".hcrt-draft")
    draft.unlink(missing_ok=True)
    try:
        if content is None:
            shutil.copyfile(source, draft)
        else:
            draft.write_bytes(content)
        shutil.copymode(source, draft)
        os.utime(draft, (date, date))
        draft.replace(target)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
