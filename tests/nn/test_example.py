"""The language model of examples/train_lm learns alike in bfloat16 and in low precision."""

import functools
import runpy

import pytest

from tests.support import ROOT, need

EXAMPLE = ROOT / "examples" / "train_lm"


@pytest.mark.parametrize("framework", ["torch", "flax"])
def test_the_loss_in_mxfp8_tracks_bfloat16(framework, monkeypatch, request):
    module = need(framework)
    if framework == "torch":  # On a busy machine, its threads mostly wait for one another.
        request.addfinalizer(functools.partial(module.set_num_threads, module.get_num_threads()))
        module.set_num_threads(1)
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr("task.BATCH", 4)
    train = runpy.run_path(EXAMPLE / f"in_{framework}.py")["train"]

    (losses, plain), (_, quantized) = (train(recipe, 40) for recipe in (None, "mxfp8-training"))

    assert plain < 0.6 * losses[0]
    assert quantized != plain
    assert quantized == pytest.approx(plain, rel=0.01)
