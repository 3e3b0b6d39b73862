"""Imports point as docs/architecture.md says, and the pure packages stay pure."""

import ast
import re
import subprocess
import sys
from collections import Counter

import networkx
import pytest

from tests.helpers.paths import ROOT

PACKAGE = ROOT / "hcrt"

MAY_IMPORT = {
    "errors": set(),
    "topology": set(),
    "schedule": {"topology"},
    "store": {"schedule", "wire"},
    "wire": {"topology", "schedule"},
    "fabric": {"topology", "wire"},
    "worker": {"schedule", "store", "wire"},
    "net": {"topology", "wire", "worker"},
    "node": {"topology", "store", "wire", "fabric"},
    "host": {"topology", "schedule", "store", "wire", "fabric"},
    "ranks": {"topology", "store", "wire", "fabric", "node", "host"},
    "agent": {"topology", "schedule", "store", "wire", "ranks"},
    "client": {"topology", "schedule", "store", "wire", "ranks"},
    "views": {"topology", "schedule", "store"},
    "cli": {"topology", "schedule", "store", "wire", "ranks", "client", "views"},
}
IMPURE = {"mpi4py", "os", "sys", "io", "time", "datetime", "pathlib", "socket", "subprocess", "threading"}


def imports(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_every_part_has_a_rule():
    assert {path.stem for path in PACKAGE.glob("[a-z]*") if path.name != "py.typed"} == MAY_IMPORT.keys()


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    allowed = MAY_IMPORT[part] | {part, "errors"}
    ours = [(path, name) for path, name in imports(part) if name.startswith("hcrt.")]
    assert [(path.name, name) for path, name in ours if name.split(".")[1] not in allowed] == []


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = networkx.DiGraph()
    for part in MAY_IMPORT:
        for path, name in imports(part):
            if imported := files.get(name) or files.get(name.rpartition(".")[0]):
                graph.add_edge(str(path.relative_to(PACKAGE)), str(imported.relative_to(PACKAGE)))
    assert len(graph) > len(files) // 2
    assert [files for files in networkx.strongly_connected_components(graph) if len(files) > 1] == []


def test_no_class_name_is_defined_twice():
    trees = (ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py"))
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("part", ["topology", "schedule"])
def test_the_core_has_no_mpi_clock_or_files(part):
    assert [(path.name, name) for path, name in imports(part) if name.split(".")[0] in IMPURE] == []


@pytest.mark.parametrize("part", ["agent", "host", "node", "fabric"])
def test_the_host_and_the_nodes_never_unpickle(part):
    assert [(path.name, name) for path, name in imports(part) if "pickle" in name.lower().split(".")[0]] == []
    assert [name for _, name in imports(part) if name.startswith("hcrt.wire.pickles")] == []


def test_nothing_needs_what_condas_python_lacks():
    lacking = re.compile(r"os\.(memfd_create|pidfd_open)|signal\.pidfd_send_signal")
    assert [path.name for path in PACKAGE.rglob("*.py") if lacking.search(path.read_text())] == []


def test_importing_hcrt_does_not_initialise_mpi():
    code = (
        "import sys, hcrt; hcrt.Cube, hcrt.iterate, hcrt.here, hcrt.net; print('mpi4py.MPI' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
