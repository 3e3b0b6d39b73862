"""What batch systems and cgroups grant, read from their documented variables and files."""

import socket

import pytest

from hcrt import Refused
from hcrt.ranks import batch
from hcrt.ranks.batch import Allocation, allocation, cpu_quotas, slurm_names
from hcrt.ranks.launchers import deal

HERE = socket.gethostname()
SLURM = {"SLURM_TASKS_PER_NODE": "4(x2),3", "SLURM_JOB_NODELIST": "n[09-10],gpu", "SLURM_CPUS_ON_NODE": "2"}
STEP = SLURM | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    ("env", "cores"),
    [
        (SLURM, {"n09": 4, "n10": 4, "gpu": 3}),
        (SLURM | {"SLURM_CPUS_PER_TASK": "2"}, {"n09": 8, "n10": 8, "gpu": 6}),
        (STEP, {HERE: 2}),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, {"n09": 4, "n10": 4, "gpu": 3}),
        ({"PBS_NODEFILE": "a\na\nb\na\n"}, {"a": 3, "b": 1}),
        ({"PBS_NODEFILE": "a\nb\n", "NCPUS": "8"}, {"a": 8, "b": 8}),
        ({"PBS_NODEFILE": "a\na\nb\nb\n", "NCPUS": "2"}, {"a": 2, "b": 2}),
        ({"LSB_MCPU_HOSTS": "a 1 b 4 a 2 "}, {"a": 3, "b": 4}),
        (
            {"PE_HOSTFILE": "a 2 all.q@a UNDEFINED\nb 3 all.q@b 0,1\na 1 fast.q@a UNDEFINED\n"},
            {"a": 3, "b": 3},
        ),
        ({"NSLOTS": "1", "SGE_TASK_ID": "undefined"}, {HERE: 1}),
        (SLURM | {"HCRT_JOB": "1"}, None),
        ({}, None),
    ],
)
def test_each_machines_cores(tmp_path, env, cores):
    env = dict(env)
    for name in env.keys() & {"PBS_NODEFILE", "PE_HOSTFILE"}:
        (tmp_path / name).write_text(env[name])
        env[name] = str(tmp_path / name)
    granted = allocation(env)
    assert (granted and granted.cores) == cores


def test_a_missing_list_of_machines_is_named():
    with pytest.raises(Refused, match=r"PBS_NODEFILE, /no/list.*first machine"):
        allocation({"PBS_NODEFILE": "/no/list"})


def test_slurms_names_may_have_several_ranges():
    assert list(slurm_names("r[1-2]n[8,10],x")) == ["r1n8", "r1n10", "r2n8", "r2n10", "x"]


@pytest.mark.parametrize("size", range(1, 25))
def test_nodes_fill_the_first_machines_and_exceed_no_machines_cores_needlessly(size):
    cores = {"a": 4, "b": 1, "c": 3}
    nodes = deal(size, Allocation("PBS", cores))
    assert sum(nodes.values()) == size and list(nodes) == list(cores)[: len(nodes)]
    excess = [nodes.get(name, 0) - count for name, count in cores.items()]
    assert max(excess) <= 0 if size <= 8 else max(excess) - min(excess) <= 1


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "250000 100000\n"}, [3]),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, [1]),
        (
            # In a container of cgroup v1, the group's own files lie at the top.
            "3:cpuset:/docker/1\n2:cpu,cpuacct:/docker/1\n",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            [4],
        ),
        ("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_cpu_quotas(tmp_path, groups, files, quotas):
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert list(cpu_quotas(tmp_path)) == quotas


def test_a_quota_bounds_the_default_size(monkeypatch):
    monkeypatch.setenv("LSB_MCPU_HOSTS", "a 16")
    monkeypatch.setattr(batch, "cpu_quotas", lambda: [6, 3])
    assert batch.default_size() == 3
