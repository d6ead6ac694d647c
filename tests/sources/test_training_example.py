"""examples/rms_norm: one C++ kernel with one vjp trains a model in every framework."""

import importlib

import numpy as np
import pytest

from tests.sources.support import check_everywhere, need_program
from tests.support import ROOT, need


@pytest.fixture(scope="module")
def train():
    need_program("c++")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples" / "rms_norm")
        return importlib.import_module("train")


@pytest.mark.parametrize("framework", ["torch", "jax", "paddle"])
def test_the_loss_follows_that_of_the_frameworks_own_operators(train, framework):
    need(framework)
    ours, own = (list(train.TRAINERS[framework](ours)) for ours in (True, False))
    np.testing.assert_allclose(ours, own, rtol=1e-5)
    assert ours[-1] < ours[0] / 5


def test_the_script_prints_a_row_for_its_framework(train, capsys):
    need("torch")
    train.main(["torch"])
    name, first, ours, own = capsys.readouterr().out.splitlines()[1].split()
    assert (name, float(ours)) == ("torch", pytest.approx(float(own), abs=2e-6))
    assert float(ours) < float(first)


def test_the_kernel_and_its_gradient_pass_the_check(train):
    passed = check_everywhere(train.rms_norm).passed
    for way in ("torch", "jax", "paddle", "torch.compile", "jax.jit", "paddle.jit.to_static"):
        assert passed[f"{way} gradient"] == 1
