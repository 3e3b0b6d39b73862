"""What a machine offers, from descriptions of real ones. Their CPUs are numbered as `lscpu` shows."""

import random
from collections import Counter
from itertools import chain

import pytest

from hcrt.agent import gpus, hardware, members
from hcrt.errors import Refused
from hcrt.ranks.meeting import Meeting, Seat
from hcrt.schedule.sizes import MIB
from hcrt.topology.network import parse_network
from hcrt.wire.roster import Roster

# Cores, threads of each, and a core's socket, NUMA node and last cache. Further threads follow all cores.
MACHINES = {
    "2 Xeon Gold 6242, numbered in turn": (32, 1, lambda core: (core % 2, core % 2, core % 2)),
    "2 Xeon E5-2680 v4, numbered in turn": (28, 2, lambda core: (core % 2, core % 2, core % 2)),
    "2 Xeon Platinum 8260": (48, 2, lambda core: (core // 24, core // 24, core // 24)),
    "2 EPYC 7352": (48, 2, lambda core: (core // 24, core // 24, core // 3)),
    "2 EPYC 7742, four NUMA nodes each": (128, 2, lambda core: (core // 64, core // 16, core // 4)),
}


@pytest.fixture(scope="module", params=MACHINES)
def machine(request, tmp_path_factory):
    """Return its cores, and what hcrt reads from its files in /sys."""
    cores, threads, where = MACHINES[request.param]
    root, cpus = tmp_path_factory.mktemp("cpu"), range(cores * threads)
    for cpu in cpus:
        socket, node, _ = own = where(cpu % cores)
        for name, numbers in {
            "topology/physical_package_id": [socket],
            "topology/thread_siblings_list": cpus[cpu % cores :: cores],
            "cache/index3/shared_cpu_list": [other for other in cpus if where(other % cores) == own],
            f"node{node}/cpulist": [],
        }.items():
            (path := root / f"cpu{cpu}" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(",".join(map(str, numbers)) + "\n")
    locations = hardware.locate(cpus, root)
    assert len({each.domain for each in locations.values()}) == len(set(map(where, range(cores))))
    return cores, locations


@pytest.fixture
def launch(machine, monkeypatch):
    def launch(cpus_by_node, same_agent=False):
        if not same_agent:
            agents.append([])
            monkeypatch.setattr(members, "_reservations", agents[-1])
        seats = [Seat("here", cpus) for cpus in (sorted(machine[1]), *cpus_by_node)]
        network = parse_network("hypercube", len(cpus_by_node))
        roster = Roster(network, members.gather_members(Meeting(), seats, "here"), 0)
        return roster, [roster.member(node).cpus for node in network.nodes]

    monkeypatch.setattr(hardware, "locate", lambda cpus: {cpu: machine[1][cpu] for cpu in cpus})
    agents = []  # The reservations of each.
    monkeypatch.setattr(hardware, "reserve", lambda cpus, real=hardware.reserve: real([*cpus, salt]))
    salt = random.SystemRandom().getrandbits(60)  # Other tests, and real cubes, may be running.
    yield launch
    for reservation in chain(*agents):
        reservation.close()


def check_subcubes(roster, cpus, locations):
    """Each socket, NUMA node and cache has a subcube of the largest power of two that its cores allow."""
    for level in (1, 2, 3):
        parts = [locations[own[0]][:level] for own in cpus]
        for part, cores in Counter(parts).items():
            size = 1 << cores.bit_length() - 1
            starts = [at for at in range(0, len(parts), size) if parts[at : at + size] == [part] * size]
            assert starts
            assert len(roster.network.pieces(roster.network.nodes[starts[0] : starts[0] + size])) == 1


def test_a_cube_that_has_the_whole_machine_binds_each_node_to_one_domain(machine, launch):
    cores, locations = machine
    roster, cpus = launch([sorted(locations)] * cores)
    for own, nodes in Counter(map(tuple, cpus)).items():
        domain = locations[own[0]].domain
        assert list(own) == [cpu for cpu in locations if locations[cpu].domain == domain]
        assert nodes == len({locations[cpu].core for cpu in own})
    check_subcubes(roster, cpus, locations)
    assert not roster.homes


def test_ranks_that_a_launcher_has_bound_keep_their_cpus_and_are_put_in_order(machine, launch):
    cores, locations = machine
    given = [[core] for core in random.Random(1).sample(range(cores), cores)]
    roster, cpus = launch(given)
    assert [member.cpus for member in roster.members[1:]] == given
    check_subcubes(roster, cpus, locations)


def test_a_smaller_cube_and_a_second_one_are_left_to_the_kernel(machine, launch):
    cores, every = machine[0], sorted(machine[1])
    assert launch([every] * (cores // 2))[1] == [every] * (cores // 2)
    assert every not in launch([every] * cores)[1]
    assert launch([every] * cores)[1] == [every] * cores


def test_a_cube_that_starts_its_ranks_again_binds_them_again(machine, launch):
    cores, every = machine[0], sorted(machine[1])
    first = launch([every] * cores)[1]
    assert every not in first
    assert launch([every] * cores, same_agent=True)[1] == first


def test_a_machine_that_describes_nothing_is_one_domain(tmp_path):
    assert hardware.deal_domains(hardware.locate(range(4), tmp_path), 4) == []


def test_jobs_get_what_is_available_or_allocated_less_what_hcrt_needs():
    def room(**env):
        return members.memory_for_jobs(env, 10_000 * MIB, 3) // MIB

    assert room() == room(SLURM_MEM_PER_NODE="0") == room(SLURM_MEM_PER_NODE="64000") == 9900
    assert room(SLURM_MEM_PER_NODE="4000") == room(SLURM_MEM_PER_CPU="500", SLURM_CPUS_ON_NODE="8") == 3900
    assert room(SLURM_MEM_PER_NODE="4G") == 9900  # Not Slurm's doing, but a user's request to srun.
    assert room(HCRT_MEMORY="20G") == 20480
    with pytest.raises(Refused, match="HCRT_MEMORY: 'lots' is no size"):
        room(HCRT_MEMORY="lots")


def test_gpus_are_found_by_each_makers_variable_or_driver(tmp_path):
    nvidia, amd = tmp_path / "nvidia", tmp_path / "amd"
    assert gpus.find({}, nvidia, amd) == ()
    for variable in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"):
        assert gpus.find({variable: "2,3"}, nvidia, amd) == ("2", "3")
    for node, number in enumerate([0, 0, 51234, 7, 99]):
        (amd / str(node)).mkdir(parents=True)
        (amd / str(node) / "gpu_id").write_text(f"{number}\n")
    assert gpus.find({}, nvidia, amd) == ("0", "1", "2")
    assert gpus.find({"ROCR_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "0"}, nvidia, amd) == ("2",)
    (nvidia / "0000:01:00.0").mkdir(parents=True)
    assert gpus.find({}, nvidia, amd) == ("0",)


def test_on_amd_the_variables_that_count_within_rocrs_list_start_from_zero():
    env = {"HIP_VISIBLE_DEVICES": "5", "GPU_DEVICE_ORDINAL": "5"}
    gpus.show_only(env, ["2", "3"], amd=True)
    assert env == {"ROCR_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "0,1", "ZE_AFFINITY_MASK": "2,3"}
