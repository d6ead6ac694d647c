"""Reads the golden vectors, and compares a back end's results with every key of one."""

import functools
import json
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import ferrule
from ferrule import recipes
from ferrule.quant.arrays import on_host
from tests.support import ROOT, SHARED

DATA = ROOT / "tests" / "data"
SIDES = ("rowwise", "colwise")
_STORED = {"F32": "f4", "F16": "f2", "U16": "u2", "U8": "u1", "I64": "i8"}
_CLASSES = {
    "cast": recipes.Cast,
    "current": recipes.Current,
    "delayed": recipes.Delayed,
    "mx": recipes.MX,
    "fp8_block": recipes.Blockwise,
    "nvfp4": recipes.NVFP4,
}


@dataclass(frozen=True, eq=False)
class Vector:
    name: str
    #: The file's `recipe`: a key of `_CLASSES`, "swizzle" or "scale_shape".
    kind: str
    options: dict
    #: In its own type; bfloat16 is ml_dtypes'.
    input: np.ndarray
    expected: dict

    @property
    def flatten_axis(self):
        return self.options.get("flatten_axis", -1)

    @functools.cached_property
    def recipe(self):
        cls, options = _CLASSES[self.kind], {"element": self.options["format"], **self.options}
        return cls(**{name: options[name] for name in cls.__match_args__ if name in options})


def _read(path):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    metadata, arrays = header.pop("__metadata__"), {}
    for key, entry in header.items():
        begin, end = entry["data_offsets"]
        flat = np.frombuffer(content[start + begin : start + end], _STORED[entry["dtype"]])
        arrays[key] = flat.reshape(entry["shape"]).copy()
    x = arrays.pop("input")
    x = x.view(ml_dtypes.bfloat16) if x.dtype == np.uint16 else x
    return Vector(path.stem, metadata["recipe"], json.loads(metadata["options"]), x, arrays)


def files():
    """The committed vectors, and those of the outside folder that are not among them."""
    folders = [SHARED, DATA] if SHARED else [DATA]
    found = {path.name: path for folder in folders for path in folder.glob("vectors/*.safetensors")}
    return [found[name] for name in sorted(found)]


@functools.cache
def _all():
    return [_read(path) for path in files()]


def load(*kinds):
    """The vectors of these kinds, or of all that quantize."""
    return [vector for vector in _all() if vector.kind in (kinds or _CLASSES)]


def compute(x, recipe, flatten_axis=-1, state=None):
    """All that a vector may hold, by key, as `Quantized`s and arrays. It can be compiled."""
    swizzles = isinstance(recipe, (recipes.MX, recipes.NVFP4)) and len(x.shape) == 2
    scale_layout = "swizzled" if swizzles else "compact"
    rowwise, colwise = ferrule.quantize(x, recipe, "both", scale_layout, flatten_axis, state)
    found = {"rowwise": rowwise, "colwise": colwise}
    amax = found["rowwise"].amax
    if state is not None:
        state = recipe.update(state, amax)
        found["multiplier"], found["history"] = state.multiplier, state.history
    elif amax is not None:
        found["multiplier"] = recipe.tensor_scale(amax)[0]
    return found


def compute_apart(x, recipe, flatten_axis=-1, state=None):
    """As `compute`, but with a call for each direction, and compact scales first."""
    found = compute(x, recipe, flatten_axis, state)
    for side in SIDES:
        q = ferrule.quantize(x, recipe, side, "compact", flatten_axis, state)
        found[side] = q.with_scale_layout(found[side].scale_layout)
    return found


def host(array):
    """Any framework's array in NumPy; as bytes, if its elements take a byte or less."""
    return on_host(array)


def observed(found):
    """What `compute` found, under the vectors' keys."""
    arrays = {key: host(value) for key, value in found.items() if key not in SIDES}
    for side in SIDES:
        q = found[side]
        arrays[f"{side}.codes"], arrays[f"{side}.scales"] = q.codes(), q.block_scales()
        arrays[f"{side}.packed"] = host(q.data)
        if q.scale_layout == "swizzled":
            arrays[f"{side}.swizzled"] = host(q.scale)
    if q.amax is not None:
        arrays["amax"] = host(q.amax)
    return arrays


def steps(vector, convert=np.asarray, run=compute):
    """The arrays of a vector from `run`, on inputs that `convert` puts in a framework."""
    if vector.kind != "delayed":
        return observed(run(convert(vector.input), vector.recipe, vector.flatten_axis))
    state, seen = vector.recipe.init(like=convert(vector.input[0])), []
    for x in vector.input:
        found = run(convert(x), vector.recipe, -1, state)
        state = recipes.DelayedState(found["multiplier"], found["history"])
        seen.append(observed(found))
    return {key: np.stack([step[key] for step in seen]) for key in seen[0]}


def assert_same_bits(actual, expected, what=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    if actual.tobytes() != expected.tobytes():
        bits = f"u{expected.itemsize}"
        np.testing.assert_array_equal(actual.view(bits), expected.view(bits), what)


def assert_matches(vector, arrays):
    """Every key of the vector must be there, bit for bit."""
    for key, expected in vector.expected.items():
        assert_same_bits(arrays[key], expected, f"{vector.name}: {key}")
