"""Finds, for each job of an edited job file, the job of the run that it is."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from math import ceil

import msgspec

from hcrt.client.entry import Planned
from hcrt.schedule.state import JobEntry

# In Python 1 equals 1.0 and True, but a job can tell them apart.
spelled = msgspec.json.Encoder(order="sorted").encode

Either = Planned | JobEntry


def work_of(job: Either) -> dict[str, object]:
    """Return all of a job's description that decides its result, by the words for each part."""
    options = job.options
    return {
        "command" if hasattr(job.task, "argv") else "function or its arguments": spelled(job.task),
        "ranks": options.ranks,
        "environment": (*sorted(options.env),),
        "cwd": options.cwd,
        "stdin": options.stdin,
        "stdout": options.stdout,
        "stderr": options.stderr,
        "threads": options.threads,
        "gpus": ceil(options.gpus),
        "launcher": options.launcher,
    }


def match(planned: Sequence[Planned], recorded: Sequence[JobEntry]) -> dict[Planned, JobEntry]:
    """Pair jobs off, by the surest signs first. A number that hcrt has added to a name is the least sure."""
    pairs: dict[Planned, JobEntry] = {}
    by_name = {job.options.name: job for job in recorded if not job.removed}
    for job in planned:  # Most jobs of most edits, so this is kept cheap.
        old = by_name.get(job.options.name)
        if old and old.task == job.task and old.options == job.options and old.parameters == job.parameters:
            pairs[job] = old
    signs: tuple[Callable[[Either], Hashable], ...] = (
        lambda job: (_work(job), _case(job), job.options.name),
        lambda job: (_work(job), _case(job), _stem(job)),  # Rows have been added above it.
        lambda job: bool(job.parameters) and (_case(job), job.options.name),  # Its work has changed.
        lambda job: bool(job.parameters) and (_case(job), _stem(job)),
        lambda job: (_work(job), _case(job)),  # It has been renamed.
    )
    for sign in signs:
        _pair_off(pairs, planned, recorded, sign)
    _pair_off(pairs, planned, recorded, _work, _agree)  # Its table has gained or lost a column.
    # The fifth case of a sweep is not the one that was fifth before, but the one in its own folder is.
    _pair_off(
        pairs, planned, recorded, lambda job: job.options.name, lambda job, _: not (job.numbered and job.case)
    )
    folders = Counter(job.options.cwd for job in planned)
    _pair_off(pairs, planned, recorded, _place, lambda job, _: folders[job.options.cwd] == 1)
    return pairs


def _pair_off(
    pairs: dict[Planned, JobEntry],
    planned: Sequence[Planned],
    recorded: Sequence[JobEntry],
    sign: Callable[[Either], Hashable],
    fits: Callable[[Planned, JobEntry], bool] = lambda job, old: True,
) -> None:
    if len(pairs) in (len(planned), len(recorded)):
        return
    taken = set(pairs.values())
    free: defaultdict[Hashable, deque[JobEntry]] = defaultdict(deque)
    for old in sorted(recorded, key=lambda old: bool(old.removed)):
        if old not in taken and (key := sign(old)):
            free[key].append(old)
    for job in planned:
        if job not in pairs and (olds := free.get(sign(job))) and fits(job, olds[0]):
            pairs[job] = olds.popleft()


def _work(job: Either) -> Hashable:
    return tuple(work_of(job).values())


def _case(job: Either) -> Hashable:
    return spelled(job.parameters)


def _stem(job: Either) -> str:
    return re.sub(r"-\d+$", "", job.options.name)


def _place(job: Either) -> Hashable:
    return job.options.cwd and (job.options.cwd, _stem(job))


def _agree(job: Planned, old: JobEntry) -> bool:
    new, before = job.parameters or {}, old.parameters or {}
    return all(new[key] == before[key] for key in new.keys() & before.keys())
