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
from tests.helpers.program import TIMEOUT, until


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


def agent_of(cube):
    return psutil.Process(next(node["pid"] for node in cube.nodes() if node["state"] != "down")).parent()


def host_of(cube):
    """The rank that holds the journal."""
    cube.jobs()  # This waits for a host that is ready.
    return _host_among(child.pid for child in agent_of(cube).children())


def host_on(machine):
    return _host_among(machine.processes())


def _host_among(pids):
    """The agent holds the journal too, and so does each of its children as it is forked."""
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            files = files_of(process := psutil.Process(pid))
            if (
                any(path.endswith("journal.jsonl") for path in files)
                and process.num_threads() > 1
                and not process.children()
            ):
                return process
    raise AssertionError("there is no host")


def kill_host(cube):
    """Return once the next host is ready."""
    (host := host_of(cube)).kill()
    host.wait(TIMEOUT)
    cube.jobs()


def template_of(agent):
    return next(child for child in agent.children() if "hcrt.worker.template" in child.cmdline())


def files_of(process, numbers="*"):
    found = set()
    with suppress(OSError):
        for path in Path(f"/proc/{process.pid}/fd").glob(numbers):
            with suppress(OSError):
                found.add(os.readlink(path))
    return found


def workers_of(node):
    """Return the processes whose errors this node reads, less those that they have started."""
    with suppress(psutil.NoSuchProcess):
        pipes = {name for name in files_of(node) - files_of(node, "[012]") if name.startswith("pipe:")}
        writers = [each for each in node.parent().children(recursive=True) if files_of(each, "2") & pipes]
        return [each for each in writers if _leads_group(each)]
    return []


def _leads_group(process):
    with suppress(ProcessLookupError):
        return os.getpgid(process.pid) == process.pid != os.getsid(process.pid)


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
def small_disk(path, size="256k"):
    path.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", path], capture_output=True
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
