"""executorlib, with workers that stay (`block_allocation`) and no search for dependencies."""

from contextlib import ExitStack

from executorlib import SingleNodeExecutor

from suite import jobs, workloads
from suite.trial import serve


def open_pool(workers, ranks=1):
    return SingleNodeExecutor(
        max_workers=workers,
        resource_dict={"cores": ranks},
        block_allocation=True,
        disable_dependencies=True,
        hostname_localhost=True,
    )


def allreduce(nodes, sizes, seconds=0):
    """A pool has one size. So mixed sizes get a pool each, even though that takes more ranks than `nodes`."""

    def run(order, seconds):
        values = workloads.results(
            [pools[size].submit(jobs.total, i, seconds) for i, size in enumerate(order)]
        )
        return [value[0] if size > 1 else value for value, size in zip(values, order, strict=True)]

    with ExitStack() as stack:
        share = nodes // len(sizes)
        pools = {size: stack.enter_context(open_pool(max(share // size, 1), size)) for size in sizes}
        return workloads.allreduces(run, sizes, nodes, seconds)


if __name__ == "__main__":
    serve(globals() | workloads.on_pools(open_pool))
