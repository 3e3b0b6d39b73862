"""Follows docs/walk-through.md: saves its files, types its commands, and expects the output that it shows."""

import re
import shutil
import subprocess

import pytest

from tests.helpers.paths import ROOT
from tests.helpers.program import ENV

PAGE = (ROOT / "docs/walk-through.md").read_text()
BLOCK = re.compile(r"(?:as `(\S+)`:\n\n)?^```\w+\n(.*?)^```", re.M | re.S)
# Times, and figures that depend on the build of LAMMPS.
VARYING = re.compile(r" *\d+\.\ds\b|(?<=pressure=)\S+|(?<=msd=)\S+|(?<=Lost atoms).*")


def pattern(shown):
    """A line of `...` stands for any lines."""
    lines = VARYING.sub("#", shown).splitlines()
    return "".join(r"(?:.*\n)*" if line == "..." else re.escape(line) + "\n" for line in lines)


@pytest.mark.skipif(not shutil.which("lmp"), reason="it needs Debian's lammps")
def test_the_walk_through_goes_as_shown(tmp_path):
    for name, text in BLOCK.findall(PAGE):
        if name:
            (tmp_path / name).write_text(text)
            continue
        for step in re.split(r"^\$ ", text, flags=re.M)[1:]:
            command, _, shown = step.partition("\n")
            how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 60}
            done = subprocess.run(["bash", "-c", command], cwd=tmp_path, env=ENV, **how)
            assert re.fullmatch(pattern(shown), VARYING.sub("#", done.stdout)), f"{command}\n{done.stdout}"
            assert done.returncode == (1 if "1 failed" in shown else 0), command

    msd = {
        path.parent.name: float(path.read_text().split("msd=")[1]) for path in tmp_path.glob("runs/*/*.txt")
    }
    assert len(msd) == 7
    assert msd["1.0"] < msd["2.0"] < 0.1 < msd["3.0"] < msd["4.0"]
    assert "msd" in (tmp_path / "report.html").read_text()
