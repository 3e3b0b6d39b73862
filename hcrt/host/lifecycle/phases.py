"""The phases that a grant goes through while its jobs run, and how long each may last."""

from math import inf
from typing import Literal, NamedTuple

Phase = Literal[
    "granted",
    "starting",
    "running",
    "preparing",
    "pausing",
    "saving",
    "entering",
    "detaching",
    "attaching",
    "overdue",
    "closing",
    "stopping",
    "signalled",
    "released",
]


class Rule(NamedTuple):
    awaits: str
    seconds: float  # A job that is large or slow is allowed more, as `deadline` says.
    deadline: str  # For the manual; `{}` stands for the seconds.
    next: tuple[Phase, ...]


# A job can end, fail or reach its time limit in any phase in which it runs.
_ENDS: tuple[Phase, ...] = ("starting", "closing", "overdue", "stopping", "released")
_GOES_ON: tuple[Phase, ...] = ("running", *_ENDS)

PHASES: dict[Phase, Rule] = {
    "granted": Rule("a warm crew, or a new one", 0, "at once", ("starting", "running")),
    "starting": Rule(
        "the next job of the batch to begin",
        300,
        "{}, or 10 s past the job's time limit; more for many ranks or large arguments",
        _GOES_ON,
    ),
    "running": Rule(
        "the job's end", inf, "the job's time limit", ("preparing", "pausing", "detaching", *_ENDS)
    ),
    "preparing": Rule("a new crew at the target of a move", 60, "{}", ("pausing", *_GOES_ON)),
    "pausing": Rule(
        "every rank to hold at the same step",
        5,
        "{} and three steps without progress",
        ("saving", *_GOES_ON),
    ),
    "saving": Rule(
        "the state to reach the host or the new crew",
        300,
        "{}, and 1 s for each 10 MB",
        ("entering", *_GOES_ON),
    ),
    "entering": Rule(
        "the new crew to get back to that step",
        60,
        "{}, 1 s for each 10 MB, and three times the code before the loop",
        _GOES_ON,
    ),
    "detaching": Rule("the modules' records to reach their new nodes", 10, "{}", ("attaching", *_GOES_ON)),
    "attaching": Rule("the new nodes to take over the workers", 10, "{}", _GOES_ON),
    "overdue": Rule("the nodes to confirm that a limit has passed", 30, "{}", _GOES_ON),
    "closing": Rule("the crew to check what its last job left", 10, "{}", ("stopping", "released")),
    "stopping": Rule("the workers to exit", 10, "{} past the job's `grace`", ("signalled", "released")),
    # A signal to the whole launch can reach a worker before the host, and is then no failure of the job.
    "signalled": Rule("the signal that killed a worker to reach the host too", 0.3, "{}", ("released",)),
    "released": Rule("nothing: its nodes are free, and its crew warm or gone", inf, "none", ()),
}

# These can end in any way that "running" can.
_DETOURS = ("preparing", "pausing", "saving", "entering", "detaching", "attaching")

SLOWEST_RATE = 10e6  # Bytes a second that data is allowed, for being sent or opened.


def drawing() -> str:
    """Return the phases as Markdown: a Mermaid graph of the usual ways, and a table of them all."""
    edges = [
        f"    {phase} --> {following}"
        for phase, rule in PHASES.items()
        for following in rule.next
        if following != phase and (following not in _ENDS or phase not in _DETOURS)
    ]
    rows = [
        f"| {phase} | {rule.awaits} | {rule.deadline.format(f'{rule.seconds:g} s')} |"
        for phase, rule in PHASES.items()
    ]
    heading = ["| Phase | Waits for | Deadline |", "|---|---|---|"]
    return "\n".join(["```mermaid", "stateDiagram-v2", *edges, "```", "", *heading, *rows, ""])
