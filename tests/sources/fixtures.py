import pytest

import ferrule
from tests.sources.support import HERE, need_program


@pytest.fixture(scope="session")
def header_library():
    """The path of header_kernels.cc, compiled once and free of warnings."""
    need_program("c++")
    flags = ["-O1", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    return ferrule.cpp(HERE / "header_kernels.cc", "convert", flags=flags).compile()


@pytest.fixture(scope="session")
def lib(header_library):
    return ferrule.load(header_library)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
