"""The names of a job file's jobs, and the order that their `after` and `after_any` put them in."""

from collections import defaultdict
from collections.abc import Iterator
from fnmatch import filter as matching
from functools import cache
from itertools import chain

from msgspec.structs import replace

from hcrt.client.entry import Planned
from hcrt.client.options import suggest, to_ranges
from hcrt.schedule.records import JobRanges
from hcrt.schedule.state import JobEntry

# What each name in an `after` stands for.
Groups = dict[str, list[Planned]]


def in_order(jobs: list[Planned]) -> list[Planned]:
    """Give each job a name of its own and the ids that it waits for, and return the jobs in order of id.

    That is the file's order, except that a job comes after all that it waits for.
    """
    groups = _groups(jobs, _name(jobs))
    if not groups:
        return jobs
    ids = {job: number for number, job in enumerate(_sorted(jobs, groups), start=1)}

    @cache
    def ranges(name: str) -> JobRanges:
        return to_ranges((ids[job], ids[job]) for job in groups[name])

    @cache
    def merged(names: tuple[str, ...]) -> JobRanges:
        return to_ranges(chain(*map(ranges, names)))

    for job in jobs:
        if job.after or job.after_any:
            job.options = replace(job.options, after=merged(job.after), after_any=merged(job.after_any))
    return list(ids)


def _name(jobs: list[Planned]) -> Groups:
    """Number the jobs that would share a name. Return the jobs by their names, both before and after."""
    named: Groups = defaultdict(list)
    for job in jobs:
        named[job.options.name or JobEntry(0, job.task, job.options, 0, None, 0.0).name].append(job)
    for name, sharers in list(named.items()):
        if len(sharers) == 1:
            if not sharers[0].options.name:
                sharers[0].options = replace(sharers[0].options, name=name)
            continue
        if len({job.entry for job in sharers if job.options.name}) > 1:
            raise sharers[-1].refusal(f'name: an earlier job is also called "{name}": rename one')
        for number, job in enumerate(sharers, start=1):
            numbered = f"{name}-{number}"
            if numbered in named:
                raise job.refusal(f'name: numbering gives it "{numbered}", which another job has: rename one')
            job.options, job.numbered = replace(job.options, name=numbered), True
            named[numbered] = [job]
    return named


def _groups(jobs: list[Planned], named: Groups) -> Groups:
    typed: Groups = defaultdict(list)
    for job in jobs:
        typed[job.entry.name].append(job)
    groups: Groups = {}
    for job in jobs:
        for name in job.after + job.after_any:
            if name not in groups:
                groups[name] = named.get(name) or typed.get(name) or _fitting(name, job, named)
            if not groups[name]:
                choices = [other or sharers[0].options.name for other, sharers in typed.items()]
                key = "after" if name in job.after else "after_any"
                raise job.refusal(f'{key}: no job is called "{name}"; {suggest(name, choices)}')
    return groups


def _fitting(pattern: str, job: Planned, named: Groups) -> list[Planned]:
    if not job.entry.awaits_as_typed(pattern):  # A sweep's values are text, never patterns.
        return []
    return [
        other for name in matching(named, pattern) for other in named[name] if other.entry is not job.entry
    ]


def _sorted(jobs: list[Planned], groups: Groups) -> Iterator[Planned]:
    """Walk depth first, without recursion, as chains can be long.

    Names are steps of the walk too, so a sweep that waits for a sweep costs their sum and not their product.
    """
    placed: set[Planned | str] = set()
    path: dict[Planned | str, Iterator[Planned | str]] = {"": iter(jobs)}
    while path:
        last = next(reversed(path))
        step = next((step for step in path[last] if step not in placed), None)
        if step is None:
            path.popitem()
            placed.add(last)
            if isinstance(last, Planned):
                yield last
        elif step in path:
            steps = list(path)
            cycle = [job for job in steps[steps.index(step) :] if isinstance(job, Planned)]
            names = [job.options.name for job in cycle[:8]] + ["..."] * (len(cycle) > 8)
            raise cycle[0].refusal(
                f"after: it waits for itself, in a cycle: {' -> '.join([*names, names[0]])}"
            )
        else:
            path[step] = iter(groups[step] if isinstance(step, str) else step.after + step.after_any)
