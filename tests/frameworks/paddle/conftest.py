import functools

import pytest

from tests.support import need


@pytest.fixture(params=["eager", "static"])
def run(request):
    """Gives a function as it is, or as a static graph."""
    static = functools.partial(need("paddle").jit.to_static, full_graph=True)
    return static if request.param == "static" else lambda function: function
