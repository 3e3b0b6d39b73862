"""GNU parallel. It counts jobs and not cores, so it gets one run for each size."""

import shlex
import subprocess
from contextlib import contextmanager

from suite.programs import launched, on_runners
from suite.trial import serve


@contextmanager
def open_runner(nodes):
    def run(jobs, capture):
        outputs = {}
        for size in {ranks for ranks, _ in jobs}:
            lines = {n: shlex.join(launched(*job)) + "\n" for n, job in enumerate(jobs) if job[0] == size}
            argv = [
                "parallel",
                "--will-cite",
                f"--jobs={nodes // size}",
                "--keep-order" if capture else "--ungroup",
            ]
            text = subprocess.check_output(argv, input="".join(lines.values()), text=True)
            outputs.update(zip(lines, text.splitlines(), strict=False))
        return capture and [outputs[number] for number in range(len(jobs))]

    yield run


if __name__ == "__main__":
    serve(on_runners(open_runner))
