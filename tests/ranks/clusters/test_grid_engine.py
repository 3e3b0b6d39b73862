"""A real Grid Engine on a test machine. It needs Debian's gridengine-master, -exec and -client."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.helpers.machines import Machines, can_make_machines
from tests.helpers.program import ENV, Shell, until
from tests.helpers.scripts import LAUNCH

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SHARE, TOOLS = Path("/usr/share/gridengine"), Path("/usr/lib/gridengine")
JOBS = """
[[job]]
name = "total"
function = "work:total"
ranks = 3
kwargs = { x = 14 }

[[job]]
name = "count"
function = "work:count"
after = ["total"]
"""


def with_settings(text, **settings):
    for key, value in settings.items():
        text = re.sub(rf"(?m)^{key}\s.*", f"{key} {value}", text)
    return text


class GridEngine:
    def __init__(self, root, machine):
        self._root, self._machine = root, machine
        self._env = ENV | {"SGE_ROOT": str(root), "SGE_CELL": "default"}

    def run(self, *argv, cwd="/", check=True):
        argv = [*self._machine.enter, "env", "-C", cwd, *argv]
        return subprocess.run(argv, env=self._env, stdout=subprocess.PIPE, text=True, check=check).stdout

    def load(self, command, text, **settings):
        (self._root / "settings").write_text(with_settings(text, **settings))
        self.run(*command, self._root / "settings")

    def submit(self, shell, *options):
        script = LAUNCH / "sge.qsub", "jobs.toml"
        return self.run("qsub", "-terse", "-o", "out", *options, *script, cwd=shell.path).strip()

    def await_end(self):
        until(lambda: not self.run("qstat"))


@pytest.fixture(scope="module")
def grid_engine(tmp_path_factory):
    if not (can_make_machines() and (TOOLS / "sge_qmaster").exists() and (TOOLS / "sge_execd").exists()):
        pytest.skip("it needs Grid Engine, and the right to make namespaces")
    root = tmp_path_factory.mktemp("sge")
    for folder in ("default/common", "database", "qmaster/job_scripts", "execd"):
        (root / folder).mkdir(parents=True)
    for name in ("bin", "lib", "util", "utilbin"):
        (root / name).symlink_to(f"/var/lib/gridengine/{name}")
    places = {"spooling_params": root / "database", "qmaster_spool_dir": root / "qmaster"}
    bootstrap = with_settings((SHARE / "default-bootstrap").read_text(), admin_user="none", **places)
    (root / "default/common/bootstrap").write_text(bootstrap)
    (root / "default/common/act_qmaster").write_text("alpha\n")
    with Machines(root, ("alpha",)) as machines:
        engine = GridEngine(root, machines["alpha"])
        engine.run(TOOLS / "spoolinit", "berkeleydb", "libspoolb", root / "database", "init")
        own = {"min_uid": 0, "min_gid": 0, "execd_spool_dir": root / "execd", "login_shells": "none"}
        defaults = TOOLS / "spooldefaults"
        engine.load((defaults, "configuration"), (SHARE / "default-configuration").read_text(), **own)
        engine.run(defaults, "complexes", SHARE / "util/resources/centry")
        engine.run(defaults, "usersets", SHARE / "util/resources/usersets")
        engine.run(defaults, "managers", "root")
        engine.run("/usr/sbin/sge_qmaster")
        until(lambda: engine.run("qconf", "-sh", check=False))
        engine.run("qconf", "-as", "alpha")
        engine.run("/usr/sbin/sge_execd")
        engine.load(("qconf", "-Msconf"), engine.run("qconf", "-ssconf"), schedule_interval="0:0:1")
        engine.load(
            ("qconf", "-Ap"),
            "pe_name mpi\nslots 8\nuser_lists NONE\nxuser_lists NONE\nstart_proc_args NONE\n"
            "stop_proc_args NONE\nallocation_rule $fill_up\ncontrol_slaves TRUE\njob_is_first_task FALSE\n"
            "urgency_slots min\naccounting_summary FALSE\nqsort_args NONE\n",
        )
        queue = {"hostlist": "alpha", "slots": 8, "pe_list": "mpi", "load_thresholds": "NONE"}
        engine.load(("qconf", "-Aq"), engine.run("qconf", "-sq"), qname="all.q", **queue)
        yield engine


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path, JOBS)


@pytest.mark.parametrize("ending", ["qdel", "the time limit"])
def test_the_script_fills_its_slots_checkpoints_and_goes_on_in_a_later_job(grid_engine, shell, ending):
    job = grid_engine.submit(shell, "-pe", "mpi", "3", *(() if ending == "qdel" else ("-l", "h_rt=0:0:20")))
    shell.await_file("stepping")
    assert [node["machine"] for node in shell.json("nodes")] == ["alpha"] * 3
    if ending == "qdel":
        grid_engine.run("qdel", job)
    grid_engine.await_end()
    assert ("SIGTERM" if ending == "qdel" else "walltime") in shell.read("out")
    shell.write("go", "")
    grid_engine.submit(shell, "-pe", "mpi", "5", "-v", f"HCRT_DIR=hcrt-runs/sge-{job}")
    grid_engine.await_end()
    assert len(shell.json("nodes")) == 5
    total, first_step = (row["result"] for row in shell.json("export"))
    assert total == {"sum": 42} and first_step > 0
