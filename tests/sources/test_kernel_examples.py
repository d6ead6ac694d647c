"""The kernels in examples/kernels pass their own checks."""

import runpy

import numpy as np
import pytest

from tests.support import ROOT, need

EXAMPLES = ROOT / "examples" / "kernels"


@pytest.mark.parametrize("name", ["attention", "adam", "swiglu_mxfp8"])
def test_the_example_passes_its_check(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    printed = capsys.readouterr().out
    assert "guarded cpu" in printed and ("gradient" in printed) == (name == "attention")


def test_adam_is_torchs():
    torch, adam = need("torch"), runpy.run_path(str(EXAMPLES / "adam.py"))["adam"]
    theirs = [torch.randn(n, 3, requires_grad=True) for n in range(40)]
    ours = [p.detach().clone() for p in theirs]
    moments = [[torch.zeros_like(p) for p in ours] for _ in range(2)]
    optimizer = torch.optim.AdamW(theirs, 0.01, weight_decay=0.1)

    for step in (1, 2, 3):
        for p in theirs:
            p.grad = p.detach().sin()
        optimizer.step()
        adam(ours, [p.grad for p in theirs], *moments, step, rate=0.01, decay=0.1)

    np.testing.assert_allclose(torch.cat(ours), torch.cat(theirs).detach(), atol=1e-6)
