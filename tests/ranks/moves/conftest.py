import pytest

from tests.helpers.moves import Stage


@pytest.fixture
def stage(cube, tmp_path):
    stage = Stage(cube, tmp_path)
    yield stage
    stage.clear()
