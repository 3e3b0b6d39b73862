import pytest

from tests.moves.common import Stage


@pytest.fixture
def stage(cube, tmp_path):
    stage = Stage(cube, tmp_path)
    yield stage
    stage.clear()
