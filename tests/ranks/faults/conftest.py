import pytest

from tests.helpers.faults import nothing_left_in
from tests.helpers.paths import ROOT


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Every launch starts in the test's own folder, where no process may outlive it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)  # So that workers can import `tests.helpers.work`.
    with nothing_left_in(tmp_path):
        yield tmp_path
