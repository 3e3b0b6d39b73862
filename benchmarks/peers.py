"""hcrt on its default settings, beside each peer at its best. Run `python benchmarks/peers.py [NAME]...`.

`launch/install mpich,bench` installs the peers. Each trial is a new launch, and the contenders take turns.
A figure without a range is that of one trial, as for peers that are far behind the best.
A ratio above 1 means that hcrt is ahead, and targets are judged against the best peer of this very run.
"""

import importlib.util
import os
import shutil
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from suite.harness import TrialFailed, can_isolate, figure, options, run_trial, spread
from suite.trial import BIN

TIMEOUT = 120
CLOSE = 1.5  # A peer that its first trial shows to be further behind the best gets no more.
OFI = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "sockets", "FI_SOCKETS_IFACE": "lo"}


@dataclass(frozen=True, eq=False)
class Contender:
    label: str
    package: str
    launcher: Callable[[int], list] = lambda nodes: [sys.executable]
    env: dict = field(default_factory=dict)
    listens: bool = False  # On every interface, and runs the code that it is sent.

    def obstacle(self):
        if self.package == "parallel" and not shutil.which("parallel"):
            return "it is not installed (it is Debian's package parallel)"
        if self.listens and not importlib.util.find_spec(self.package):
            return "it is not installed (run launch/install mpich,bench)"
        if self.listens and not can_isolate():
            return "it listens on all interfaces, and `unshare` and `ip` could not make a network namespace"
        return None

    def measure(self, row, scale):
        command = [*self.launcher(row.nodes), "-m", f"suite.with_{self.package}"]
        # hcrt sets this for its jobs, and it shortens everyone's import of numpy.
        env = self.env | ({} if self is HCRT else {"OMP_NUM_THREADS": "1"})
        return run_trial(command, row.trial, [row.nodes, *row.args], scale, env, TIMEOUT * max(scale, 1))


@dataclass(frozen=True)
class Row:
    title: str
    unit: str
    trial: str
    peers: list[Contender]
    lead: float | None = None  # The ratio to reach.
    limit: float | None = None  # Or the figure to stay under, or for a percentage to reach.
    nodes: int = 8
    args: tuple = ()
    once: bool = False  # Its trial is long, or takes a median itself.

    def ratio(self, ours, theirs):
        return ours / theirs if self.unit in ("jobs/s", "%") else theirs / ours

    def close_peers(self, figures):
        """Return the peers that may turn out best, if the target depends on that."""
        return [
            peer
            for peer, own in figures.items()
            if self.lead and all(self.ratio(other, own) < CLOSE for other in figures.values())
        ]

    def verdict(self, ours, theirs):
        if self.limit and self.unit == "%":
            return f"target {self.limit:g}%: {'met' if ours >= self.limit else 'MISSED'}"
        if self.limit:
            return f"target under {self.limit:g}: {'met' if ours < self.limit else 'MISSED'}"
        if not theirs:
            return "no peer ran"
        ratio = min(self.ratio(ours, each) for each in theirs)
        outcome = "met" if ratio >= self.lead else "MISSED"
        return f"{ratio:.2f}x the best peer; target {self.lead:g}x: {outcome}"


def futures(label, env):
    def launcher(nodes):
        return [BIN / "mpiexec", "-n", str(nodes + 1), sys.executable, "-m", "mpi4py.futures"]

    return Contender(f"mpi4py.futures{label}", "mpi4py", launcher, env)


def charmrun(processes):
    return [sys.executable, "-m", "charmrun.start", "++local", f"+p{processes}", sys.executable]


HCRT = Contender("hcrt", "hcrt")
FUTURES = futures("", {})
SPINNING = futures(", backoff=0", {"MPI4PY_FUTURES_BACKOFF": "0"})
PICKLE_5 = futures(", use_pkl5", {"MPI4PY_FUTURES_USE_PKL5": "1"})
EXECUTORLIB = Contender("executorlib", "executorlib", listens=True)
CHARM = Contender("charm4py", "charm4py", lambda nodes: charmrun(nodes + 1), listens=True)
# Its processes spin, and a large message crawls once they outnumber the cores. One move needs only two.
CHARM_PAIR = Contender("charm4py, 2 processes", "charm4py", lambda nodes: charmrun(2), listens=True)
MPIEXEC = Contender("mpiexec", "mpiexec")
# The network module that hcrt chooses on one machine starts sooner, so MPI's other users get it too.
QUICK_FUTURES = futures(", ofi", OFI)
QUICK_MPIEXEC = Contender("mpiexec, ofi", "mpiexec", env=OFI)
HYPERQUEUE = Contender("HyperQueue", "hyperqueue", env=OFI, listens=True)
PARSL = Contender("Parsl's MPIExecutor", "parsl", env=OFI, listens=True)
PARALLEL = Contender("GNU parallel", "parallel", env=OFI)

CORES = len(os.sched_getaffinity(0))
RUNNERS = [HYPERQUEUE, PARSL, PARALLEL]
GANGS = [FUTURES, SPINNING, EXECUTORLIB]
CARRIERS = [PICKLE_5, EXECUTORLIB]
STARTERS = [QUICK_FUTURES, FUTURES, EXECUTORLIB, CHARM]


def busy(seconds, gangs=GANGS, **target):
    title = f"Jobs of 1 and 2 ranks that compute for {seconds:g} s, as a share of the ideal"
    return Row(title, "%", "allreduce", gangs + RUNNERS, nodes=CORES, args=([1, 2], seconds), **target)


ROWS = {
    "noop": Row("No-op jobs through submit", "jobs/s", "noop", [*GANGS, CHARM], 5),
    "impure": Row("The same, not known to be pure", "jobs/s", "noop", GANGS, 2, args=("impure_echo",)),
    "allreduce": Row("4-rank jobs, one allreduce each", "jobs/s", "allreduce", GANGS, 4, args=([4],)),
    "mixed": Row("The same, sizes 1, 2, 4 and 8", "jobs/s", "allreduce", GANGS, 5, args=([1, 2, 4, 8],)),
    "round-trip": Row("One job at a time, round trip", "ms", "round_trip", [*GANGS, CHARM], 1),
    "scripts": Row("Fresh 4-rank numpy scripts", "jobs/s", "scripts", [MPIEXEC, QUICK_MPIEXEC, *RUNNERS], 5),
    "plain": Row("Plain programs (/bin/true)", "jobs/s", "plain", RUNNERS, 2),
    "busy-1ms": busy(0.001, lead=1),
    "busy-100ms": busy(0.1, limit=95),
    "busy-2s": busy(2, [FUTURES], limit=95, once=True),
    "array": Row(
        "64 MiB to a job and back, mean of the first 11", "ms", "array", CARRIERS, 3, args=("mean",)
    ),
    "array-warm": Row("The same, their median", "ms", "array", [PICKLE_5], 3, once=True),
    "start-8": Row("Start to first result", "s", "start", STARTERS, 1),
    "start-16": Row("Start to first result", "s", "start", STARTERS, 1.5, nodes=16),
    "start-64": Row("Start to first result", "s", "start", [QUICK_FUTURES, EXECUTORLIB, CHARM], 3, nodes=64),
    "start-128": Row("Start to first result", "s", "start", [], limit=1.5, nodes=128),
    "memory-128": Row("Memory of a node", "MiB", "node_memory", [], limit=10, nodes=128),
    "move": Row("Pause to move 64 MiB one hop", "ms", "move", [CHARM_PAIR], 2.5),
    "move-far": Row("The same, three hops", "ms", "move", [], args=(1, 3), once=True),
    "move-4": Row("Pause to move 4 modules of 64 MiB one hop", "ms", "move", [], args=(4,), once=True),
    "move-8": Row(
        "Pause to move 8 modules of 64 MiB one hop", "ms", "move", [], nodes=16, args=(8,), once=True
    ),
    "idle": Row(
        "Idle processor use", "cores", "idle", [FUTURES, EXECUTORLIB], limit=0.02, nodes=16, once=True
    ),
    "long": Row("A long job that computes and exchanges", "s", "long", [MPIEXEC], 0.97, nodes=2),
}


def compare(row, repeats, scale):
    """Print a row, and return whether every trial that could run gave right answers."""
    contenders = [HCRT, *row.peers]
    notes = {each.label: f"not run: {why}" for each in contenders if (why := each.obstacle())}
    skipped = len(notes)
    samples = {each.label: [] for each in contenders}
    for repeat in range(1 if row.once else repeats):
        for each in contenders[:: -1 if repeat % 2 else 1]:
            try:
                if each.label not in notes:
                    samples[each.label].append(each.measure(row, scale))
            except TrialFailed as error:
                notes[each.label] = f"FAILED: {error}"
        if not repeat:
            peers = {each: values[0] for each in row.peers if (values := samples[each.label])}
            contenders = [HCRT, *row.close_peers(peers)]

    medians = {label: statistics.median(values) for label, values in samples.items() if label not in notes}
    ours = medians.get(HCRT.label)
    for label, values in samples.items():
        if label in notes:
            print(f"  {label:28}{notes[label]}")
            continue
        ratio = f"{row.ratio(ours, medians[label]):.2f}x" if ours and label != HCRT.label else ""
        print(f"  {label:28}{figure(medians[label]):>9} {row.unit:7}{ratio:>8}  {spread(values)}".rstrip())
    if ours and (row.peers or row.limit):
        print(f"  {row.verdict(ours, [value for label, value in medians.items() if label != HCRT.label])}")
    return len(notes) == skipped


@options(ROWS, repeats=3)
def main(names, repeats, scale):
    """Compare hcrt with its peers. Exits with 1 if a trial fails or gives a wrong answer."""
    right = True
    for name in names:
        print(f"\n{name}: {ROWS[name].title}, {ROWS[name].nodes} nodes", flush=True)
        right &= compare(ROWS[name], repeats, scale)
    return right


if __name__ == "__main__":
    main()
