import pytest

import hcrt


@pytest.fixture(scope="module")
def cube(tmp_path_factory):
    """Eight nodes. Jobs that a failed test has left running are ended with the launch."""
    cube = hcrt.Cube(8, dir=tmp_path_factory.mktemp("run"))
    yield cube
    cube.close()
