import os
import tempfile

import pytest

from tests.support import SHARED

pytest_plugins = ["tests.cuda.fixtures", "tests.sources.fixtures"]

# Compiled kernels go to a folder of this run, so that no test depends on an earlier one.
_CACHE = tempfile.TemporaryDirectory(prefix="ferrule-tests-")
os.environ.setdefault("FERRULE_CACHE_DIR", _CACHE.name)


@pytest.fixture(scope="session")
def shared_dir():
    """The folder of outside vectors and tables."""
    if SHARED is None:
        pytest.skip("FERRULE_TEST_DATA is not set")
    return SHARED
