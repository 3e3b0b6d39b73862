"""charm4py: its pool for tasks, and a chare for the move."""

from contextlib import nullcontext
from types import SimpleNamespace

from charm4py import Array, Chare, Future, charm

from suite import jobs, workloads
from suite.trial import serve


class Pool:
    def submit(self, function, *args):
        return SimpleNamespace(result=charm.pool.Task(function, args, ret=True).get)


class Module(Chare):
    def __init__(self):
        self.traveller = jobs.Traveller(charm.myPe())

    def leave(self, arrived):
        self.arrived = arrived
        self.traveller.step(charm.myPe())
        self.migrate(1 - charm.myPe())

    def migrated(self):
        self.traveller.step(charm.myPe())
        self.arrived.send()

    def report(self):
        return self.traveller.report()


def move(nodes):
    module = Array(Module, 1)[0]
    for _ in range(jobs.MOVES):
        module.leave(arrived := Future())
        arrived.get()
    return workloads.median_pause([module.report(ret=True).get()])


def main(_):
    serve(globals() | workloads.on_pools(lambda nodes: nullcontext(Pool())))
    charm.exit()


if __name__ == "__main__":
    charm.start(main)
