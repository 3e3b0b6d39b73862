"""HyperQueue, with one worker. It writes no output file unless the answer is needed."""

import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
from hyperqueue.ffi.protocol import ResourceRequest

from suite.programs import launched, on_runners
from suite.trial import check, serve


def wait(client, job):
    """Its own wait looks once a second, which would be all that a short trial measures."""

    def interrupt(counts):
        if (count := counts[job.id])["finished"] + count["failed"] < count["total"]:
            raise InterruptedError

    while True:
        with suppress(InterruptedError):
            return check(client.connection.wait_for_jobs([job.id], interrupt), [])
        time.sleep(0.01)


@contextmanager
def open_runner(nodes):
    def run(jobs, capture):
        job = Job()
        for number, (ranks, command) in enumerate(jobs):
            out = f"{number}.out" if capture else None
            job.program(
                launched(ranks, command), stdout=out, stderr=None, resources=ResourceRequest(cpus=ranks)
            )
        wait(client, client.submit(job))
        return capture and [Path(f"{number}.out").read_text() for number in range(len(jobs))]

    os.mkdir("server")
    with LocalCluster(os.path.abspath("server"), WorkerConfig(nodes)) as cluster:
        client = cluster.client()
        yield run


if __name__ == "__main__":
    serve(on_runners(open_runner))
