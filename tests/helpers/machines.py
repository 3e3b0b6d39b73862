"""Test machines on one computer, with real TCP between them. The benchmarks use them too.

Each has its own network, host name, /dev/shm and System V IPC, and all but the first their own process ids.
A bridge in one more namespace joins them, and nothing joins them to the computer's network. The namespaces
have no names: each is held by a process that ends with this one, so none can be left behind.
"""

import contextlib
import functools
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil

# With these MPICH takes each rank for a machine, and needs no namespaces.
LOOPBACK_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
_OWN = ("--net", "--uts", "--ipc", "--mount")


@functools.cache
def can_make_machines():
    trial = ["unshare", *_OWN, "--pid", "--fork", "--mount-proc", "sh", "-c"]
    links = "ip link add trial type bridge && ip link add near type veth peer name far"
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return tools and subprocess.run([*trial, links], capture_output=True).returncode == 0


class Machine:
    def __init__(self, name, hosts, own_pids):
        self.name = name
        pids = ("--pid", "--fork", "--mount-proc") if own_pids else ()
        script = (
            f"hostname {name} && mount -t tmpfs shm /dev/shm"
            f" && mount --bind {shlex.quote(str(hosts))} /etc/hosts"
            " && ip link set lo up && echo ready && read -r _"
        )
        self._holder = subprocess.Popen(
            ["unshare", *_OWN, *pids, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"ready\n"
        holder = psutil.Process(self._holder.pid)
        self.pid = holder.children()[0].pid if own_pids else holder.pid
        self._network = _network_of(self.pid)
        # The words that run a command here, in the root folder.
        self.enter = ("nsenter", "--target", str(self.pid), *_OWN, *pids[:1])

    def run(self, *argv):
        return subprocess.run([*self.enter, *argv], check=True, stdout=subprocess.PIPE, text=True).stdout

    def processes(self):
        """Return what has been started here and still runs."""
        own = self.pid, self._holder.pid
        return [pid for pid in psutil.pids() if pid not in own and _network_of(pid) == self._network]

    def shared_memory(self):
        return os.listdir(f"/proc/{self.pid}/root/dev/shm") if self._holder.poll() is None else []

    def crash(self):
        """Kill all that runs here. The machine stays up, as if it had started again."""
        for number in (signal.SIGSTOP, signal.SIGKILL):  # None is to see another die.
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        for name in self.shared_memory():
            Path(f"/proc/{self.pid}/root/dev/shm/{name}").unlink(missing_ok=True)

    def switch_off(self):
        if self._holder.poll() is None:  # After that, the namespace's number may be another's.
            self.crash()
            self._holder.communicate()


class Machines:
    """`Cube(8, mpiexec_args=["-hosts", "alpha:5,beta:4"])` spans two, with `environment` in os.environ.

    The client counts as being on the first, where the launcher runs.
    """

    def __init__(self, folder, names=("alpha", "beta")):
        folder = Path(folder)
        addresses = {name: f"10.77.0.{number}" for number, name in enumerate(names, 1)}
        hosts = folder / "hosts"
        hosts.write_text(
            "127.0.0.1 localhost\n" + "".join(f"{at} {name}\n" for name, at in addresses.items())
        )
        self._switch = Machine("switch", hosts, own_pids=False)
        self._switch.run("ip", "link", "add", "bridge0", "up", "type", "bridge")
        self._all = {name: Machine(name, hosts, own_pids=name != names[0]) for name in names}
        for name, machine in self._all.items():
            cable = f"ip link add {name} up master bridge0 type veth peer name eth0 netns {machine.pid}"
            self._switch.run(*cable.split())
            machine.run("sh", "-c", f"ip address add {addresses[name]}/24 dev eth0 && ip link set eth0 up")
        # As ssh would, this drops the environment and gives the words to a shell.
        cases = "".join(f"{m.name}) enter='{' '.join(m.enter)}' ;;\n" for m in self)
        ssh = self.ssh = _script(
            folder / "ssh",
            f'while [ "${{1#-}}" != "$1" ]; do shift; done\ncase $1 in\n{cases}*) exit 255 ;;\nesac\n'
            'shift\nexec $enter env -i PATH=/usr/bin:/bin HOME="$HOME" sh -c "$*"',
        )
        hydra = [Path(sys.executable).with_name("mpiexec"), "-launcher", "ssh", "-launcher-exec", ssh]
        self.mpiexec = _script(
            folder / "mpiexec",
            f'exec {shlex.join(self[names[0]].enter)} env -C "$PWD" {shlex.join(map(str, hydra))} "$@"',
        )
        self.environment = {"HCRT_MPIEXEC": str(self.mpiexec)}

    def open_mpirun(self, path):
        """Return a launcher like `mpiexec`, but made of Open MPI's."""
        agents = f"OMPI_MCA_plm_rsh_agent={self.ssh} PRTE_MCA_plm_ssh_agent={self.ssh}"
        enter = shlex.join(next(iter(self)).enter)
        return _script(self.ssh.with_name("mpirun"), f'exec {enter} env -C "$PWD" {agents} {path} "$@"')

    def __getitem__(self, name):
        return self._all[name]

    def __iter__(self):
        return iter(self._all.values())

    def cut(self, name):
        """Drop all that goes to or from a machine. It sees no sign of that."""
        self._switch.run("ip", "link", "set", name, "nomaster")

    def mend(self, name):
        self._switch.run("ip", "link", "set", name, "master", "bridge0")

    def delay(self, name, milliseconds):
        """Delay a machine's link in both directions. It needs vde-switch and vde-wirefilter."""
        near, far, hub = f"{name}-near", f"{name}-far", shlex.quote(str(self.ssh.with_name(f"{name}-hub")))
        steps = [
            f"ip link add {name}-bridge up type bridge",
            *(f"ip tuntap add {tap} mode tap" for tap in (near, far)),
            *(f"ip link set {end} up master {name}-bridge" for end in (name, near)),
            f"ip link set {far} up master bridge0",
            f"vde_switch --daemon --hub --tap {near} --sock {hub}",
            f'setsid -f sh -c "sleep infinity | wirefilter -v {hub}:tap://{far} -d {milliseconds}"',
        ]
        self._switch.run("sh", "-c", f"({' && '.join(steps)}) </dev/null >/dev/null")

    def bytes_sent(self, name):
        lines = Path(f"/proc/{self[name].pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[9]) for line in lines if line.split()[0] == "eth0:")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for machine in (*self, self._switch):
            machine.switch_off()


def _network_of(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None


def _script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path
