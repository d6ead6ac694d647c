"""Recipes as data, and the wording for what makes no sense."""

import copy
import dataclasses
import pickle
import re
import typing

import numpy as np
import pytest

import ferrule
from ferrule import DeviceError, DTypeError, Error, ShapeError, quantize, recipes, scale_shape
from ferrule.recipes import MX, NVFP4, Blockwise, Cast, Current, Delayed
from tests.quant.cases import RECIPES, normal, put
from tests.quant.vectors import assert_same_bits

X, CUBE = normal((32, 64)), normal((2, 32, 64))
DELAYED = Delayed("e4m3", history_len=4)
BYTES = np.zeros((32, 64), np.uint8)
from_parts = ferrule.Quantized.from_parts


def test_presets():
    assert {
        "fp8": Current("float8_e4m3fn", pow2=False, epsilon=0.0),
        "fp8-channel": Blockwise("e4m3", [1, None], pow2=False),
        "fp8-block": Blockwise("e4m3", (128, 128), pow2=False),
        "mxfp8": MX("e4m3", "up"),
        "mxfp6": MX("e2m3"),
        "mxfp4": MX(ferrule.dtype("fp4")),
        "nvfp4": NVFP4((1, 16), "amax"),
    } == recipes.PRESETS
    assert quantize(X, "MXFP8").recipe == recipes.resolve("mxfp8")


def test_recipes_are_values():
    assert len(set(RECIPES)) == len(RECIPES)
    for recipe in (*RECIPES, DELAYED):
        assert eval(repr(recipe)) == pickle.loads(pickle.dumps(recipe)) == recipe
    changed = dataclasses.replace(MX("e2m1"), rule="search")
    assert quantize(X, changed).recipe == MX("e2m1", "search")
    with pytest.raises(dataclasses.FrozenInstanceError):
        changed.rule = "up"
    with pytest.raises(dataclasses.FrozenInstanceError):
        DELAYED.init().multiplier = None


def test_a_quantized_tensor_can_be_copied_and_pickled():
    q = quantize(CUBE, "nvfp4", "colwise", "swizzled")
    for other in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert_same_bits(other.dequantize(), q.dequantize())
    assert repr(q) == (
        "Quantized(nvfp4, shape=(2, 32, 64), dtype=float32, layout='colwise', "
        "scale_layout='swizzled')"
    )


@pytest.mark.parametrize(
    ("recipe", "jax_mode", "nvte_mode", "scaling"),
    [
        (Cast("e4m3"), 0, 0, None),
        (Delayed("e4m3"), 1, 0, "tensor"),
        (MX("e4m3"), 2, 1, "block"),
        (Current("e4m3"), 3, 0, "tensor"),
        (NVFP4(), 4, 4, "block"),
        (NVFP4((16, 16)), 5, 4, "block"),
        (Blockwise("e4m3"), None, 2, "block"),
        (Blockwise("e4m3", (128, 128)), None, 3, "block"),
        (Blockwise("e4m3", (1, None)), None, 100, "block"),
        (MX("e2m1"), None, 100, "block"),
    ],
    ids=repr,
)
def test_scaling_modes(recipe, jax_mode, nvte_mode, scaling):
    assert (recipe.jax_scaling_mode, recipe.nvte_scaling_mode) == (jax_mode, nvte_mode)
    assert recipe.is_tensor_scaling == (scaling == "tensor")
    assert recipe.is_block_scaling == (scaling == "block")
    if jax_mode is not None:
        assert recipes.from_scaling_mode(jax_mode) == recipe


def test_layouts_have_numbers():
    assert [quantize(X, "mxfp8", ferrule.Layout(n)).layout for n in (0, 1)] == [
        "rowwise",
        "colwise",
    ]
    assert [q.layout for q in quantize(X, "mxfp8", 2)] == ["rowwise", "colwise"]


def stacked():
    q = quantize(X, "fp8-block")
    q.data, q.scale = q.data[None, None], q.scale[None, None]
    return q


REFUSALS = [
    (lambda: Current("e2m1"), DTypeError, "float8_e4m3fn or float8_e5m2, but got float4_e2m1fn"),
    (lambda: Cast("float16"), DTypeError, "float6_e3m2fn or float4_e2m1fn, but got float16"),
    (lambda: MX("fp8"), DTypeError, "MX: element is expected to be float8_e4m3fn, float8_e5m2,"),
    (lambda: MX("e4m3", "amax"), Error, "'up', 'floor', 'threshold' or 'search', but got 'amax'"),
    (lambda: MX("e5m2", "threshold"), Error, "'up', 'floor' or 'search', but got 'threshold'"),
    (lambda: NVFP4((1, 32)), Error, "(1, 16) or (16, 16), but got (1, 32)"),
    (lambda: NVFP4(rule="up"), Error, "'amax' or 'search'"),
    (lambda: Blockwise("e4m3", 128), Error, "(128, 128), or (1, None), but got 128"),
    (lambda: Blockwise("e4m3", (0, 4)), Error, "two positive sizes"),
    (lambda: Blockwise("e4m3", (1, 65537)), Error, "sizes of at most 65536"),
    (lambda: Blockwise("e4m3", rule="search"), Error, "pass pow2=False"),
    (lambda: Current("e4m3", pow2="no"), Error, "pow2 is expected to be True or False"),
    (lambda: Current("e4m3", epsilon=-1.0), Error, "epsilon is expected to be finite and 0 or"),
    (lambda: Current("e4m3", epsilon=np.nan), Error, "but got nan"),
    (lambda: Current("e4m3", scale_dtype="e8m0"), DTypeError, "float32, bfloat16 or float16"),
    (lambda: Delayed("e4m3", history_len=0), Error, "history_len is expected to be an integer"),
    (lambda: Delayed("e4m3", margin=0.5), Error, "from -100 to 100, but got 0.5"),
    (lambda: Delayed("e4m3", algo="mean"), Error, "'max' or 'most_recent'"),
    (lambda: recipes.from_scaling_mode(6), Error, "from 0 to 5, but got 6"),
    (lambda: recipes.from_scaling_mode(2, "e2m1"), DTypeError, "float8_e4m3fn or float8_e5m2"),
    (lambda: quantize(X, "int4"), Error, "fp8, fp8-channel, fp8-block, mxfp8, mxfp6, mxfp4 or"),
    (lambda: quantize(X, NVFP4), Error, "but got the class NVFP4"),
    (lambda: quantize([1.0], "fp8"), Error, "quantize: x is expected to be a NumPy,"),
    (lambda: quantize(BYTES, "fp8"), DTypeError, "quantize: dtype of x is expected to be float32,"),
    (lambda: quantize(X.astype(float), "fp8"), DTypeError, "or float16, but got float64"),
    (lambda: quantize(X, "fp8", "row"), Error, "'rowwise' (0), 'colwise' (1) or 'both' (2)"),
    (lambda: quantize(X, "fp8", True), Error, "but got True"),
    (lambda: quantize(X, "fp8", {}), Error, "but got {}"),
    (lambda: quantize(X, "fp8", 0, "swizzled"), Error, "for fp8 is expected to be 'compact' or"),
    (lambda: quantize(X, "mxfp8", 0, "tiled"), Error, "'compact', 'padded' or 'swizzled'"),
    (lambda: quantize(CUBE, "fp8", flatten_axis=0), ShapeError, "be 1, 2, -2 or -1 for rank 3"),
    (lambda: quantize(X, "fp8", flatten_axis=1.0), ShapeError, "but got 1.0"),
    (lambda: quantize(X[0, 0], "fp8"), ShapeError, "takes 1 to 8 axes, not 0"),
    (lambda: quantize(X[(None,) * 7], "fp8"), ShapeError, "takes 1 to 8 axes, not 9"),
    (lambda: quantize(X[0], "fp8", "both"), ShapeError, "colwise fp8 takes 2 to 8 axes"),
    (lambda: quantize(X[:, :33], "mxfp8"), ShapeError, "x has the shape (32, 33), but rowwise"),
    (lambda: quantize(X[:8], "nvfp4", "both"), ShapeError, "along axis 0, and 8 is not a multiple"),
    (lambda: quantize(X[:8], NVFP4((16, 16))), ShapeError, "8 is not a multiple of 16"),
    (lambda: quantize(CUBE[:, :16], "mxfp8", 1), ShapeError, "blocks of 32 values along axis 1"),
    (lambda: quantize(X[:, :3], Cast("e2m1")), ShapeError, "3 is not a multiple of 2"),
    (lambda: quantize(CUBE[:, :3], "mxfp8", 0, "padded"), ShapeError, "'compact' or 'swizzled'"),
    (lambda: quantize(X, DELAYED), Error, "Delayed needs the state from recipe.init()"),
    (lambda: quantize(X, Delayed("e4m3"), state=DELAYED.init()), ShapeError, "history of 4"),
    (lambda: quantize(X, DELAYED, state=DELAYED.init(2)), ShapeError, "pass one, as state[i]"),
    (lambda: quantize(X, "mxfp8", state=DELAYED.init()), Error, "state= is for Delayed"),
    (lambda: quantize(X, "mxfp8", amax=1.0), Error, "amax= is for Current and NVFP4"),
    (lambda: quantize(X, "fp8", amax=-1.0), Error, "amax is expected to be 0 or more"),
    (lambda: quantize(X, "nvfp4", amax=np.float32(-1)), Error, "0 or more, but got -1.0"),
    (lambda: quantize(X, "nvfp4", amax=np.float32("nan")), Error, "0 or more, but got nan"),
    (lambda: quantize(X, "fp8", amax=X[0]), ShapeError, "amax is expected to hold one value"),
    (lambda: quantize(X, "fp8", amax=put(X[0, :1], "torch")), DeviceError, "got a torch array"),
    (lambda: quantize(X, "fp8", seed=-1), Error, "seed is expected to be from 0 to 2**64 - 1"),
    (lambda: quantize(X, "fp8", seed=0.5), Error, "quantize: seed is expected to be"),
    (lambda: quantize(X, "fp8", seed=X[0, :1]), DTypeError, "dtype of seed is expected to be int"),
    (lambda: quantize(X, "fp8", out=BYTES), Error, "out is expected to be a Quantized"),
    (lambda: quantize(X, "mxfp8", out=quantize(X, "fp8")), Error, "but is rowwise fp8 from"),
    (lambda: quantize(X, "mxfp8", out=quantize(X[:1], "mxfp8")), ShapeError, "but got (1, 64)"),
    (lambda: quantize(CUBE, "fp8-block").dequantize(out=CUBE[::-1]), ShapeError, "contiguous"),
    (lambda: quantize(X, "fp8").dequantize("float64"), DTypeError, "float32, bfloat16 or float16"),
    (lambda: ferrule.dequantize(X), Error, "q is expected to be a Quantized, but got ndarray"),
    (lambda: stacked().dequantize(), ShapeError, "quantized with 2 axes, but its data has 4"),
    (lambda: ferrule.fake_quantize(X, "fp8", "both"), Error, "'rowwise' or 'colwise'"),
    (lambda: DELAYED.update(DELAYED.init(3), X[0, :2]), ShapeError, "be (3, 1) or (3,)"),
    (lambda: DELAYED.update(None, 1.0), Error, "update: Delayed needs the state"),
    (lambda: DELAYED.init()[0], ShapeError, "init(count) makes a batch"),
    (lambda: scale_shape((64, 100), "mxfp8"), ShapeError, "100 is not a multiple of 32"),
    (lambda: scale_shape((-32, 32), "mxfp8"), ShapeError, "integers of 0 or more"),
    (lambda: scale_shape((None, 32), "mxfp8"), ShapeError, "but got (None, 32)"),
    (lambda: scale_shape(32, "mxfp8"), ShapeError, "expected to be a sequence"),
    (lambda: scale_shape((32, 32), "mxfp8", "both"), Error, "'rowwise' or 'colwise'"),
    (lambda: from_parts(X, BYTES[:, :2], "mxfp8"), DTypeError, "data is expected to be float8_e4"),
    (lambda: from_parts(BYTES, X[:, :2], "mxfp8"), DTypeError, "scale is expected to be float8_e8"),
    (lambda: from_parts(BYTES, BYTES[:, :2], "mxfp4"), ShapeError, "be (32, 4), but got (32, 2)"),
    (lambda: from_parts(BYTES, None, "fp8"), Error, "fp8 needs a scale"),
    (lambda: from_parts(BYTES, 1.0, Cast("e4m3")), Error, "has no scale"),
    (
        lambda: from_parts(BYTES, BYTES[:, :8], "nvfp4"),
        Error,
        "exactly one of amax=, global_scale=",
    ),
    (lambda: from_parts(BYTES, 1.0, "fp8", global_scale=2.0), Error, "fp8 has no global_scale"),
]


@pytest.mark.parametrize(("call", "kind", "words"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_nonsense_is_refused(call, kind, words):
    with pytest.raises(kind, match=re.escape(words)):
        call()


@dataclasses.dataclass(frozen=True)
class Noted(MX):
    note: str = ""


def test_a_subclass_keeps_its_fields_and_quantizes_as_its_base():
    recipe = Noted("e2m1", np.str_("floor"), "mine")
    assert copy.deepcopy(recipe) == pickle.loads(pickle.dumps(recipe)) == recipe
    assert copy.deepcopy(recipe).note == "mine" and type(recipe.rule) is str
    assert ferrule.quantize(np.ones(32, np.float32), recipe).recipe == MX("e2m1", "floor")


@pytest.mark.parametrize("cls", [MX, Current, ferrule.Quantized, ferrule.recipes.DelayedState])
def test_type_hints_resolve(cls):
    assert {field.name for field in dataclasses.fields(cls)} <= typing.get_type_hints(cls).keys()
