import functools

import pytest

from ferrule import checkpoint
from tests.support import need


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, PyTorch's threads spin for longer than these small models take."""
    torch = need("torch")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Gives the folder of a family's tiny float32 model."""
    from tests.models.support import write_plain

    @functools.cache
    def folder(family):
        path = tmp_path_factory.mktemp(family)
        write_plain(family, path)
        return path

    return folder


@pytest.fixture(scope="session")
def quantized(plain, tmp_path_factory):
    """Gives the folder of that model after `checkpoint.quantize`."""

    @functools.cache
    def folder(family="llama", recipe="nvfp4", **options):
        path = tmp_path_factory.mktemp(f"{family}-{recipe}")
        checkpoint.quantize(plain(family), path, recipe, **options)
        return path

    return folder
