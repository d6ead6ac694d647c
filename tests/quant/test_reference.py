"""The reference is the oracle of the other tests, so outside oracles vouch for it here."""

import ml_dtypes
import numpy as np
import pytest

import ferrule
from tests.quant import reference, vectors
from tests.quant.vectors import SIDES, assert_matches, assert_same_bits


@pytest.mark.parametrize("element", reference.FORMATS)
def test_casts_like_ml_dtypes_within_range(element):
    target, largest = ferrule.dtype(element).to("numpy"), reference.FORMATS[element].max
    patterns = np.arange(2**16, dtype=np.uint16)
    for source in (np.float16, ml_dtypes.bfloat16):
        x = patterns.view(source).astype(np.float32)
        x = x[np.abs(x) <= largest]
        codes = reference.cast(x, element)
        assert_same_bits(codes, x.astype(target).view(np.uint8))
        assert_same_bits(reference.decode(codes, element), x.astype(target).astype(np.float32))


def one_step(vector, x, **extra):
    options = dict(vector.options)
    element, kind = options.pop("format"), vector.kind.replace("fp8_block", "blockwise")
    options.pop("flatten_axis", None)
    block = tuple(options.get("block", ())) or None
    options = extra or {**options, "input_dtype": x.dtype.name}
    x = x.astype(np.float32)
    arrays = {"amax": reference.amax(x).reshape(1)}
    for side in SIDES:
        colwise = side == "colwise"
        result = reference.quantize(x, kind, element, colwise=colwise, **options)
        arrays[f"{side}.codes"], arrays[f"{side}.scales"] = result.codes, result.scales
        arrays[f"{side}.packed"], arrays[f"{side}.swizzled"] = reference.stored(
            result, kind, element, colwise=colwise, scale_layout="swizzled", block=block
        )
    if kind == "nvfp4":
        arrays["multiplier"] = reference.global_multiplier(arrays["amax"][0]).reshape(1)
    elif kind == "current":
        arrays["multiplier"], _ = reference.float_scale(
            arrays["amax"], element, options["pow2"], options["epsilon"]
        )
    return arrays


@pytest.mark.parametrize("kind", ["cast", "current", "mx", "fp8_block", "nvfp4"])
def test_matches_the_vectors(kind):
    matrices = [vector for vector in vectors.load(kind) if vector.input.ndim == 2]
    assert matrices
    for vector in matrices:
        assert_matches(vector, one_step(vector, vector.input))


def test_matches_the_delayed_vectors():
    assert vectors.load("delayed")
    for vector in vectors.load("delayed"):
        options = dict(vector.options)
        m, history = np.ones(1, np.float32), np.zeros(options.pop("history_len"), np.float32)
        element, seen = options.pop("format"), []
        for x in vector.input:
            arrays = one_step(vector, x, multiplier=m)
            m, history = reference.delayed_update(m, history, arrays["amax"][0], element, **options)
            seen.append({**arrays, "multiplier": m, "history": history})
        assert_matches(vector, {key: np.stack([step[key] for step in seen]) for key in seen[0]})
