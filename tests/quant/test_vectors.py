"""Every key of every golden vector, from every framework."""

import functools

import numpy as np
import pytest

import ferrule
from tests.quant import vectors
from tests.quant.cases import FRAMEWORKS, compiled, put
from tests.quant.vectors import SIDES, assert_matches, assert_same_bits
from tests.support import need

KINDS = ("cast", "current", "delayed", "mx", "fp8_block", "nvfp4")


def load(kind):
    found = vectors.load(kind)
    assert found
    return found


def traits(vectors):
    """Each value of each option, input type and rank that occurs with a recipe."""
    return {
        (vector.kind, name, str(value))
        for vector in vectors
        for name, value in {
            **vector.options,
            "dtype": vector.input.dtype,
            "rank": vector.input.ndim,
        }.items()
    }


def test_no_vector_is_left_out():
    assert len(vectors.load(*KINDS, "swizzle", "scale_shape")) == len(vectors.files()) > 100


def test_the_committed_vectors_cover_the_outside_ones(shared_dir):
    everything = vectors.load(*KINDS, "swizzle", "scale_shape")
    names = {path.stem for path in vectors.DATA.glob("vectors/*")}
    assert len(everything) > len(names)
    assert traits(vector for vector in everything if vector.name in names) == traits(everything)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("framework", ["numpy", "torch", "paddle"])
@pytest.mark.parametrize("run", [vectors.compute, vectors.compute_apart])
def test_eager(kind, framework, run):
    for vector in load(kind):
        assert_matches(vector, vectors.steps(vector, lambda x: put(x, framework), run))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "delayed"])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_compiled(kind, framework):
    cases = load(kind)
    options = [(case.recipe, case.flatten_axis) for case in cases]

    def compute_all(inputs):
        return [vectors.compute(x, *rest) for x, rest in zip(inputs, options, strict=True)]

    run = compiled(compute_all, framework, dynamic=False)
    results = run([put(case.input, framework) for case in cases])
    for case, found in zip(cases, results, strict=True):
        assert_matches(case, vectors.observed(found))


def test_delayed_under_jax_scan():
    jax = need("jax")

    def step(recipe, state, x):
        found = vectors.compute(x, recipe, state=state)
        return ferrule.recipes.DelayedState(found["multiplier"], found["history"]), found

    for vector in load("delayed"):
        body = functools.partial(step, vector.recipe)
        _, stacked = jax.lax.scan(body, vector.recipe.init(), vector.input)
        stacked = jax.tree.map(np.asarray, stacked)
        seen = [
            vectors.observed(jax.tree.map(lambda leaf, i=i: leaf[i], stacked))
            for i in range(len(vector.input))
        ]
        assert_matches(vector, {key: np.stack([one[key] for one in seen]) for key in seen[0]})


def test_delayed_under_torch_compile():
    for vector in load("delayed"):
        run = compiled(vectors.compute, "torch", dynamic=False)
        assert_matches(vector, vectors.steps(vector, lambda x: put(x, "torch"), run))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_swizzling_existing_scales(framework):
    for vector in load("swizzle"):
        rows, columns = vector.input.shape
        shapes = {"rowwise": (rows, columns * 32), "colwise": (rows * 32, columns)}
        for side in SIDES:
            data, scale = (put(a, framework) for a in (np.zeros(shapes[side], "u1"), vector.input))
            q = ferrule.Quantized.from_parts(data, scale, "mxfp8", layout=side)
            swizzled = q.with_scale_layout("swizzled")
            assert_same_bits(vectors.host(swizzled.scale), vector.expected[f"{side}.swizzled"])
            assert_same_bits(swizzled.block_scales(), vector.input)


def test_scale_shapes():
    def answer(shape, side, axis):
        try:
            return ferrule.scale_shape(shape, "mxfp8", side, "padded", axis)
        except ferrule.ShapeError:
            return (-1,) * len(shape)

    for vector in load("scale_shape"):
        found = {
            f"{side}.padded_shape": np.array(
                [answer(shape, side, vector.flatten_axis) for shape in vector.input]
            )
            for side in SIDES
        }
        assert_matches(vector, found)
