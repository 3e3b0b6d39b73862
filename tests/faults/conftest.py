import pytest

from tests.faults.harm import HERE, nothing_left_in


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Every launch starts in the test's own folder, where no process may outlive it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(HERE.parent.parent)  # So that workers can import `tests.faults.work`.
    with nothing_left_in(tmp_path):
        yield tmp_path
