import pytest
from support import SHARED


@pytest.fixture(scope="session")
def shared_dir():
    """The folder of outside vectors and tables."""
    if SHARED is None:
        pytest.skip("FERRULE_TEST_DATA is not set")
    return SHARED
