"""Binding on real ranks, where /sys is made to say that two CPUs are two sockets."""

import json
import os
import subprocess
import sys

import pytest

CPUS = sorted(os.sched_getaffinity(0))[:2]
DRIVER = """
import json, os, hcrt

def cpus():
    return sorted(os.sched_getaffinity(0))

with hcrt.Cube(4) as first, hcrt.Cube(4) as second:
    halves = [first.options(ranks=2, on=half).submit(cpus).rank_results() for half in ("0*", "1*")]
    wide = first.options(threads=4).submit(cpus).result()
    print(json.dumps([halves, wide, second.submit(cpus).result()]))
"""


def test_a_subcube_is_bound_to_a_socket_and_a_second_cube_is_not(tmp_path):
    if len(CPUS) < 2 or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("needs two CPUs and a mount namespace")
    mounts = ""
    for socket, cpu in enumerate(reversed(CPUS)):
        (tmp_path / str(cpu)).write_text(f"{socket}\n")
        mounts += f"mount --bind {cpu} /sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id && "
    command = f'{mounts} exec taskset -c {CPUS[0]},{CPUS[1]} "$0" -c "$1"'
    printed = subprocess.check_output(
        ["unshare", "--mount", "sh", "-c", command, sys.executable, DRIVER], cwd=tmp_path
    )
    assert json.loads(printed) == [[[CPUS[1:]] * 2, [CPUS[:1]] * 2], CPUS, CPUS]
