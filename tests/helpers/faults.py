"""Finds the processes of a test's own launch, and what its journal says of the harm done to them."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import hcrt
from hcrt.store.journal import JournalReader
from hcrt.store.rundir import RunDirectory
from tests.helpers.program import until


def launch_in(folder):
    """Return the processes that work in a folder. Unlike a walk down from mpiexec, this finds orphans."""
    return [
        process
        for process in psutil.process_iter(["cwd"])
        if process.info["cwd"] == str(folder) and process.pid != os.getpid()
    ]


@contextmanager
def nothing_left_in(folder):
    try:
        yield
        until(lambda: not launch_in(folder))
    finally:
        for process in launch_in(folder):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def doomed_cube(size, **settings):
    """A cube in the working directory, ended at once when the test is over, whatever it still runs."""
    cube = hcrt.Cube(size, dir="run", **settings)
    try:
        yield cube
    finally:
        cube.close()


def node_processes(records):
    return {node["address"]: psutil.Process(node["pid"]) for node in records}


def host_of(cube):
    """The only rank without a fork server."""
    nodes = node_processes(cube.nodes()).values()
    keepers = next(iter(nodes)).parent().parent().children()
    [host] = {rank for keeper in keepers for rank in keeper.children()} - set(nodes)
    return host


def workers_of(node):
    with suppress(psutil.NoSuchProcess):
        return [worker for server in node.children() for worker in server.children()]
    return []


def shared_memory(processes):
    """Return the files in /dev/shm that these processes have mapped."""
    files = set()
    for process in processes:
        with suppress(OSError):
            files.update(re.findall(r"/dev/shm/\S+", Path(f"/proc/{process.pid}/maps").read_text()))
    return files


def spring(trap, cause=lambda: None):
    """Return once a job is held in the middle of saving or restoring its state."""
    Path(trap).touch()
    until(lambda: os.path.exists("sprung") or cause())


@contextmanager
def small_disk(path):
    path.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", path], capture_output=True
    ).returncode:
        pytest.skip("mounting is not allowed here")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def journal(kind, folder="run"):
    return [record for record in JournalReader(RunDirectory(folder)).read() if isinstance(record, kind)]


def states(cube):
    return {node["address"]: node["state"] for node in cube.nodes()}
