"""How a run, or a wait, ends: what failed and why, what to type next, and the exit code."""

from collections import Counter
from collections.abc import Collection

from hcrt.cli.common import dir_flag
from hcrt.schedule.state import JobEntry
from hcrt.store.rundir import RunDirectory
from hcrt.views.words import (
    END_STATES,
    FAILED_STATES,
    headline,
    label,
    last_words,
    printable,
    shorten,
    span,
    tally,
)

ALL_DONE, SOME_FAILED, UNFINISHED = 0, 1, 3

_FAILURES = 10
_LAST_LINES = 8


def conclude(rundir: RunDirectory, jobs: Collection[JobEntry], seconds: float | None = None) -> int:
    """Print the summary of these jobs, and return the exit code that they call for."""
    jobs = [job for job in jobs if not job.removed]
    where = printable(dir_flag(rundir))
    failures = [job for job in jobs if job.state in FAILED_STATES]
    told = _examples(failures)
    for job in told:
        _explain(rundir, job, where)
    if len(failures) > len(told):
        print(
            f"\n{len(failures) - len(told):,} more failed: hcrt jobs --state failed --state timeout {where}"
        )
    counts: Counter[str] = Counter(job.state for job in jobs)
    print("\n" * bool(failures) + tally(counts) + ("" if seconds is None else f" in {span(seconds)}"))
    if any(state not in END_STATES for state in counts):
        print(f"To finish the run: hcrt resume {where}")
        return UNFINISHED
    if failures and not rundir.is_live():
        print(f"To run the failed jobs again: hcrt resume --failed {where}")
    return ALL_DONE if counts["done"] == len(jobs) else SOME_FAILED


def _examples(failures: list[JobEntry]) -> list[JobEntry]:
    """Choose the failures to tell in full, so that a thousand of one cause do not hide another."""
    firsts = {headline(job.note): job for job in reversed(failures)}
    chosen = dict.fromkeys([*sorted(firsts.values(), key=lambda job: job.id), *failures[:_FAILURES]])
    return sorted(list(chosen)[:_FAILURES], key=lambda job: job.id)


def _explain(rundir: RunDirectory, job: JobEntry, where: str) -> None:
    verb = "timed out" if job.state == "timeout" else "failed"
    print(f"\n{label(job)} {verb}: {shorten(printable(headline(job.note)), 400)}")
    for text in last_words(rundir, job, _LAST_LINES):
        print("  |", text)
    if rundir.log(job.id).exists():
        print(f"  All its output: hcrt logs {job.id} {where}")
