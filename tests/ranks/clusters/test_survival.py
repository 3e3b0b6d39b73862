"""A cube on three machines loses only what has failed. A seed fixes the jobs and blows, not the timing."""

import random
import time
from collections import Counter
from contextlib import contextmanager

import pytest

import hcrt
from hcrt.schedule.records import Launched
from tests.helpers.cubes import running
from tests.helpers.faults import doomed_cube, host_on, journal
from tests.helpers.machines import Machines, can_make_machines
from tests.helpers.paths import ROOT
from tests.helpers.program import TIMEOUT, until
from tests.helpers.steady import Load

NAMES = "alpha", "beta", "gamma"
WHOLE = {"alpha": 2, "beta": 2, "gamma": 2}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 100))]


@pytest.fixture
def machines(tmp_path, tmp_path_factory, monkeypatch):
    if not can_make_machines():
        pytest.skip("it needs the right to make namespaces")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("HCRT_SILENCE", "6")
    with Machines(tmp_path_factory.mktemp("machines"), NAMES) as machines:
        monkeypatch.setenv("HCRT_MPIEXEC", str(machines.mpiexec))
        yield machines


def hosts(nodes):
    return ["-hosts", ",".join(f"{name}:{count + (name == 'alpha')}" for name, count in nodes.items())]


@contextmanager
def cube_on(machines, nodes):
    with doomed_cube(sum(nodes.values()), mpiexec_args=hosts(nodes)) as cube:
        yield cube
    until(lambda: not any(machine.processes() for machine in machines))
    assert [file for machine in machines for file in machine.shared_memory()] == []


def await_nodes(cube, nodes, launches=0):
    """Wait until the cube has these nodes on these machines, in a later launch than so many."""
    until(
        lambda: (
            len(journal(Launched)) > launches and Counter(node["machine"] for node in cube.nodes()) == nodes
        )
    )


def kill_host(machines):
    (host := host_on(machines["alpha"])).kill()
    host.wait(TIMEOUT)


def occupy(cube, load):
    """Put a long job on each machine, and return them by machine."""
    jobs = [load.function(2) for _ in NAMES]
    until(lambda: len(load.starts()) == len(jobs))
    by_machine = {load.starts()[job.id][0][0]: job for job in jobs}
    assert by_machine.keys() == set(NAMES)
    return by_machine


def attempts(cube, jobs):
    return {name: cube.jobs()[job.id - 1]["attempts"] for name, job in jobs.items()}


@pytest.mark.parametrize("loss", ["crash", "off", "cut"])
def test_the_loss_of_a_machine_costs_only_its_own_jobs(machines, loss):
    with cube_on(machines, WHOLE) as cube:
        jobs = occupy(cube, load := Load(cube, random.Random(0)))
        for _ in range(20):
            load.add()
        if loss == "crash":
            machines["beta"].crash()
            await_nodes(cube, WHOLE, launches=1)
        else:
            machines["beta"].switch_off() if loss == "off" else machines.cut("beta")
            await_nodes(cube, {"alpha": 2, "gamma": 2})
        if loss == "cut":
            machines.mend("beta")
            await_nodes(cube, WHOLE)
        load.finish(lost=["beta"])
        assert attempts(cube, jobs) == {"alpha": 1, "beta": 2, "gamma": 1}


def test_a_node_that_dies_on_another_machine_is_replaced(machines):
    with cube_on(machines, WHOLE) as cube:
        jobs = occupy(cube, load := Load(cube, random.Random(0)))
        pid = next(node["pid"] for node in cube.nodes() if node["machine"] == "gamma")
        machines["gamma"].run("sh", "-c", f"kill -9 {pid}")
        await_nodes(cube, WHOLE, launches=1)
        load.finish(lost=["gamma"])
        assert attempts(cube, jobs) == {"alpha": 1, "beta": 1, "gamma": 2}


def test_a_cube_grows_onto_more_machines_and_shrinks_under_load(machines):
    with cube_on(machines, {"alpha": 4}) as cube:
        load = Load(cube, random.Random(0))
        running(cube, load.function(2)), running(cube, load.command())
        for nodes in ({"alpha": 4, "beta": 4, "gamma": 4}, {"alpha": 4, "gamma": 2}):
            for _ in range(30):
                load.add()
            cube.resize(sum(nodes.values()), hosts(nodes))
            assert Counter(node["machine"] for node in cube.nodes()) == nodes
        until(lambda: not machines["beta"].processes())
        with pytest.raises(hcrt.Refused, match="has not brought up every machine"):
            cube.resize(5, hosts({"alpha": 4, "nowhere": 1}))
        load.finish()


@pytest.mark.timeout(400)
@pytest.mark.parametrize("seed", SEEDS)
def test_every_job_ends_once_with_the_right_answer(machines, seed):
    rng, nodes, lost = random.Random(seed), dict(WHOLE), set()
    with cube_on(machines, nodes) as cube:
        load = Load(cube, rng)
        load.command()
        running(cube, load.command())
        for blow in rng.sample(["host", "host", "crash", "node", "resize", "resize", "cut"], 4):
            victim, launches = rng.choice(sorted(nodes.keys() - {"alpha"})), len(journal(Launched))
            pid = rng.choice([node["pid"] for node in cube.nodes() if node["machine"] == victim])
            for _ in range(15):
                load.add()
            time.sleep(rng.uniform(0, 0.3))
            print(f"{time.time():.3f}", blow, victim)
            if blow == "host":
                kill_host(machines)
            elif blow == "resize":
                others = rng.choice([["beta"], ["gamma"], ["beta", "gamma"]])
                nodes = {"alpha": nodes["alpha"] + 1} | {name: rng.randint(2, 3) for name in others}
                cube.resize(sum(nodes.values()), hosts(nodes))
            elif blow == "crash":
                machines[victim].crash()
            elif blow == "node":
                machines[victim].run("sh", "-c", f"kill -9 {pid}")
            else:
                machines.cut(victim)
                await_nodes(cube, {name: count for name, count in nodes.items() if name != victim})
                machines.mend(victim)
            lost |= {victim} if blow in ("crash", "node", "cut") else set()
            await_nodes(cube, nodes, launches)
        load.finish(lost)
