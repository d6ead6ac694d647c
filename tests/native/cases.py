"""Inputs that reach every path of the CPU kernels, and checks of whichever back end is active."""

import dataclasses
import functools
import itertools

import ml_dtypes
import numpy as np

import ferrule
from ferrule import recipes
from ferrule.quant.ops.measure import measure
from tests.quant import reference, vectors
from tests.quant.vectors import assert_same_bits

WIDE = (ml_dtypes.bfloat16, np.float16, np.float32)
#: Zeros, infinities, and quiet and signalling NaN with a payload, each with both signs.
SPECIAL_FLOATS = np.uint32(
    [sign | bits for sign in (0, 1 << 31) for bits in (0, 0x7F800000, 0x7FFFFFFF, 0x7FA00001)]
).view(np.float32)
SCALE_LAYOUTS = ("compact", "padded", "swizzled")
_CLASSES = {
    "cast": recipes.Cast,
    "current": recipes.Current,
    "delayed": recipes.Delayed,
    "mx": recipes.MX,
    "blockwise": recipes.Blockwise,
}
#: Each is a kind, an element and the recipe's other options.
RECIPES = {
    **{f"cast-{element}": ("cast", element, {}) for element in reference.FORMATS},
    **{f"mx-{element}": ("mx", element, {}) for element in reference.FORMATS},
    "mx-floor": ("mx", "e4m3", {"rule": "floor"}),
    "mx-threshold": ("mx", "e2m3", {"rule": "threshold"}),
    "mxfp8-search": ("mx", "e4m3", {"rule": "search"}),
    "mxfp4-search": ("mx", "e2m1", {"rule": "search"}),
    "current": ("current", "e4m3", {}),
    "current-pow2": ("current", "e5m2", {"pow2": True, "epsilon": 1e-40}),
    "delayed": ("delayed", "e4m3", {}),
    "1x128": ("blockwise", "e4m3", {"block": (1, 128)}),
    "1x128-f16": ("blockwise", "e5m2", {"pow2": False, "scale_dtype": "float16"}),
    "128x128": ("blockwise", "e4m3", {"block": (128, 128), "pow2": False}),
    "channel": (
        "blockwise",
        "e4m3",
        {"block": (1, None), "pow2": False, "scale_dtype": "bfloat16"},
    ),
    "1x32": ("blockwise", "e5m2", {"block": (1, 32)}),
    "64x32": ("blockwise", "e4m3", {"block": (64, 32), "pow2": False}),
    "channel-search": (
        "blockwise",
        "e4m3",
        {"block": (1, None), "pow2": False, "scale_dtype": "bfloat16", "rule": "search"},
    ),
    "32x64-search": (
        "blockwise",
        "e5m2",
        {"block": (32, 64), "pow2": False, "scale_dtype": "float16", "rule": "search"},
    ),
    "nvfp4": ("nvfp4", "e2m1", {}),
    "nvfp4-search": ("nvfp4", "e2m1", {"rule": "search"}),
    "16x16": ("nvfp4", "e2m1", {"block": (16, 16)}),
    "16x16-search": ("nvfp4", "e2m1", {"block": (16, 16), "rule": "search"}),
}


@dataclasses.dataclass(eq=False)
class Case:
    kind: str
    element: str
    options: dict
    x: np.ndarray
    scale_layout: str = "compact"
    seed: int | None = None
    #: Delayed's.
    multiplier: float = 3.7
    layouts: tuple = ("rowwise", "colwise", "both")
    hadamard: bool = False

    def values(self, colwise):
        with np.errstate(invalid="ignore"):
            x = reference.hadamard(self.x) if self.hadamard and colwise else self.x
            return x.astype(np.float32)

    def __str__(self):
        return (
            " ".join(map(str, (self.kind, self.element, self.options, self.x.dtype, self.x.shape)))
            + f" {self.scale_layout} seed={self.seed} multiplier={self.multiplier}"
            + " with the transform" * self.hadamard
        )

    def quantize(self, layout):
        state = None
        if self.kind == "nvfp4":
            recipe = recipes.NVFP4(**self.options)
        else:
            recipe = _CLASSES[self.kind](self.element, **self.options)
        if self.kind == "delayed":
            state = recipes.DelayedState(np.float32([self.multiplier]), recipe.init().history)
        options = {"state": state, "seed": self.seed, "hadamard": self.hadamard}
        found = ferrule.quantize(self.x, recipe, layout, self.scale_layout, **options)
        return found if layout == "both" else (found,)

    @functools.cache  # noqa: B019
    def expected(self, colwise):
        return reference.quantize(
            *(self.values(colwise), self.kind, self.element),
            colwise=colwise,
            seed=self.seed,
            multiplier=self.multiplier,
            input_dtype=self.x.dtype.name,
            **self.options,
        )

    def check_stored(self, q):
        colwise, what = q.layout == "colwise", f"{self} {q.layout}"
        data, scales = reference.stored(
            *(self.expected(colwise), self.kind, self.element),
            colwise=colwise,
            scale_layout=q.scale_layout,
            block=self.options.get("block"),
        )
        if self.kind != "cast":
            assert_same_bits(vectors.host(q.scale), scales, f"{what}: scales")
        assert_same_bits(vectors.host(q.data), data, f"{what}: data")

    def check(self):
        for layout in self.layouts:
            for q in self.quantize(layout):
                self.check_stored(q)
                if q.amax is not None:
                    values = self.values(q.layout == "colwise")
                    with np.errstate(invalid="ignore"):
                        assert q.amax[0] == reference.amax(values), str(self)
                if layout == "both":
                    continue
                with np.errstate(all="ignore"):
                    values = self.expected(layout == "colwise").values.astype(self.x.dtype)
                assert_same_values(q.dequantize(), values, f"{self} {layout}: values")
                for scale_layout in set(scale_layouts(self.kind)) - {self.scale_layout}:
                    self.check_stored(q.with_scale_layout(scale_layout))


def assert_same_values(actual, expected, what):
    """Bit for bit. Whatever NaN NumPy's arithmetic gave, ours is the positive quiet one."""
    with np.errstate(invalid="ignore"):
        expected = np.where(np.isnan(expected), expected.dtype.type("nan"), expected)
    assert_same_bits(actual, expected, what)


def scale_layouts(kind):
    return SCALE_LAYOUTS[: {"mx": 3, "nvfp4": 3, "blockwise": 2}.get(kind, 1)]


def multiple_of(kind, element):
    """What both axes must be multiples of."""
    return {"mx": 32, "nvfp4": 16}.get(kind, 2 if element == "e2m1" else 1)


def matrix(shape, dtype, *, special, seed=0):
    """Bands of 32 rows in several regimes, so that each shortcut both holds and gives way."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape, np.float32)
    with np.errstate(all="ignore"):
        x[32:64] *= 2.0 ** rng.integers(-24, 4, x[32:64].shape)
        x[64:96] = np.round(x[64:96] * 16) / 8
        x[64:96, 32:96] = 0
        x[96:128] *= float(ml_dtypes.finfo(dtype).smallest_normal)
        if special and x.size:
            x[-32:] *= float(ml_dtypes.finfo(dtype).max) / 8
            x[-32:].flat[rng.integers(x[-32:].size, size=4)] = [np.nan, -np.nan, np.inf, -np.inf]
            x[0, -1] = -np.nan
        return x.astype(dtype)


def _sized(recipe, shape, dtype, *, special=False, **others):
    kind, element, options = recipe
    multiple = multiple_of(kind, element)
    shape = [-(-size // multiple) * multiple for size in shape]
    # The other rules leave non-finite input unspecified.
    special &= options.get("rule") not in ("floor", "threshold")
    return Case(*recipe, matrix(shape, dtype, special=special), **others)


def _mixed():
    """Each recipe from each type, over several tiles with ragged edges."""
    for index, (recipe, dtype) in enumerate(itertools.product(RECIPES.values(), WIDE)):
        layouts, turn = scale_layouts(recipe[0]), index + index // 3
        wide = dtype is ml_dtypes.bfloat16 and recipe[2].get("rule") != "search"
        yield _sized(
            *(recipe, (145, 1059 if wide else 131), dtype),
            special=turn % 2 == 0,
            scale_layout=layouts[turn % len(layouts)],
        )
        yield _sized(recipe, (33, 67), dtype, special=turn % 2 == 1, seed=7**index % 2**63)


def _shapes():
    """Narrow, flat and long matrices, which are cut into tiles in other ways."""
    for index, recipe in enumerate(RECIPES.values()):
        layouts = scale_layouts(recipe[0])
        for turn, shape in enumerate([(1, 1), (529, 3), (2, 300)], index):
            yield _sized(recipe, shape, WIDE[turn % 3], scale_layout=layouts[turn % len(layouts)])
    for name in ("mx-e4m3", "1x128", "nvfp4"):
        x = matrix((3, 20_000), np.float32, special=False)
        yield Case(*RECIPES[name], x, "padded", seed=1, layouts=("rowwise",))
    yield _sized(RECIPES["channel"], (2, 140_001), ml_dtypes.bfloat16)


def _transformed():
    names = ("nvfp4", "nvfp4-search", "mx-e2m1", "mx-e4m3")
    for turn, (name, dtype) in enumerate(itertools.product(names, WIDE)):
        options = {"hadamard": True, "layouts": ("colwise", "both")}
        options |= {"scale_layout": SCALE_LAYOUTS[turn // 2 % 3], "seed": (None, turn)[turn % 2]}
        wide = turn == 0
        yield _sized(RECIPES[name], (145, 4200 if wide else 145), dtype, **options)
        yield _sized(RECIPES[name], (33, 67), dtype, special=True, **options)
        x = matrix((64, 3 + 20 * turn), dtype, special=False)
        yield Case(*RECIPES[name], x, hadamard=True, layouts=("colwise",))


def _patterns():
    """Every 16-bit value, under multipliers of all sorts."""
    bits = np.arange(2**16, dtype=np.uint16)
    for dtype in WIDE[:2]:
        with np.errstate(invalid="ignore"):
            numbers = np.where(np.isnan(bits.view(dtype)), 0, bits).view(dtype).reshape(-1, 64)
        for element in reference.FORMATS:
            for x in (numbers, bits.view(dtype).reshape(-1, 64)):
                yield Case("cast", element, {}, x, layouts=("rowwise",))
            yield Case("mx", element, {}, numbers, layouts=("both",))
            yield Case("cast", element, {}, numbers.reshape(-1, 1024), seed=3, layouts=("rowwise",))
    powers = [2.0**k for k in (-127, -120, -110, -9, 100, 116, 117, 118, 127)]
    with np.errstate(invalid="ignore"):
        numbers = np.where(np.isnan(bits.view(WIDE[0])), 0, bits).view(WIDE[0]).reshape(-1, 64)
    for index, multiplier in enumerate([*powers, 0.3, 1.5, 0.0, -2.0, np.inf, np.nan]):
        element = ("e4m3", "e5m2")[index % 2]
        yield Case("delayed", element, {}, numbers, multiplier=multiplier, layouts=("rowwise",))


@functools.cache
def cases():
    return [*_mixed(), *_shapes(), *_transformed(), *_patterns()]


def check_cases():
    for case in cases():
        case.check()


def check_vectors():
    assert vectors.load()
    for vector in vectors.load():
        vectors.assert_matches(vector, vectors.steps(vector))


@functools.cache
def _decodings():
    rng = np.random.default_rng(0)
    found = []
    for element, form in reference.FORMATS.items():
        everything = np.arange(256) % (2 * form.sign)
        codes = np.tile(everything.astype(np.uint8), (256, 1))
        finite = np.where(np.isfinite(reference.decode(codes, element)), codes, 0)
        scales = np.repeat(np.arange(256, dtype=np.uint8), 8).reshape(256, 8)
        factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        for given in (codes, finite) if form.sign == 128 else (codes,):
            found.append((recipes.MX(element), element, given, scales, factors, {}))
        if form.sign == 128:
            floats = rng.integers(2**32, size=(256, 1), dtype=np.uint32).view(np.float32)
            floats[:4, 0] = [0, np.inf, np.nan, 1]
            floats[4:68].view(np.uint32)[:] &= 0xFFFFF000  # Products that tie in 16 bits.
            recipe = recipes.Blockwise(element, (1, None))
            floats[68:76, 0] = SPECIAL_FLOATS
            for given in (codes, finite):
                found.append((recipe, element, given, floats, floats, {}))
    codes = np.tile(np.arange(256, dtype=np.uint8) % 16, (256, 1))
    scales = np.repeat(np.arange(256, dtype=np.uint8), 16).reshape(256, 16)
    s = reference.decode(scales, "e4m3")
    for tensor in np.append(np.float32(0.37), SPECIAL_FLOATS).reshape(-1, 1):
        with np.errstate(all="ignore"):
            factors = {
                "amax": (s * tensor) * np.float32(1 / 2688),
                "global_scale": s * tensor,
                "global_divisor": s / tensor,
            }
        for name in factors:
            found.append((recipes.NVFP4(), "e2m1", codes, scales, factors[name], {name: tensor}))
    return found


def check_decoding():
    """Every code under every one-byte scale, and under arbitrary floats."""
    for recipe, element, codes, scales, factors, tensor in _decodings():
        data = reference.pack(codes) if element == "e2m1" else codes
        q = ferrule.Quantized.from_parts(data, scales, recipe, **tensor)
        with np.errstate(all="ignore"):
            values = reference.decode(codes, element) * factors.repeat(256 // scales.shape[1], 1)
            for dtype in WIDE:
                assert_same_values(q.dequantize(dtype), values.astype(dtype), f"{recipe} {dtype}")


def check_measure():
    for first, second in zip(WIDE, np.roll(WIDE, 1), strict=True):
        x = matrix((161, 1031), first, special=True)
        y = matrix((161, 1031), second, special=True, seed=1)
        with np.errstate(invalid="ignore"):
            a, b = (v.astype(np.float64) for v in (x, y))
        finite = np.isfinite(a) & np.isfinite(b)
        a, b, found = a[finite], b[finite], measure(x, y)
        assert (found.max_error, found.nonfinite) == (np.abs(a - b).max(), np.sum(~finite))
        sums = [np.sum(a**2), np.sum((a - b) ** 2)]
        np.testing.assert_allclose([found.signal, found.noise], sums, rtol=1e-12)


def _any_bits(rng, shape, dtype):
    """Any value at all, and one in 16 a zero, an infinity or a NaN."""
    x = np.frombuffer(rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)
    with np.errstate(invalid="ignore"):
        special = rng.choice(SPECIAL_FLOATS, shape).astype(dtype)
    return np.where(rng.integers(16, size=shape) == 0, special, x)


def results_of_any_bits():
    """The arrays that each operation gives for input that the reference leaves unspecified."""
    rng, found = np.random.default_rng(0), {}
    for (name, recipe), dtype in itertools.product(RECIPES.items(), WIDE):
        x = _any_bits(rng, (64, 160), dtype)
        multipliers = SPECIAL_FLOATS if name == "delayed" else [1]
        for seed, (i, multiplier) in itertools.product((None, 1), enumerate(multipliers)):
            for q in Case(*recipe, x, seed=seed, multiplier=multiplier).quantize("both"):
                parts = (q.data, q.scale, q.amax, *map(q.dequantize, WIDE))
                found[name, x.dtype.name, seed, i, q.layout] = [p for p in parts if p is not None]
    for dtype in WIDE:
        x, y = _any_bits(rng, (64, 160), dtype), _any_bits(rng, (64, 160), np.float32)
        sums = np.float64(measure(x, y))
        found["reductions", x.dtype.name] = [ferrule.amax(x), sums]
        for name, (i, amax) in itertools.product(("fp8", "nvfp4"), enumerate(SPECIAL_FLOATS)):
            q = ferrule.quantize(x, name, amax=amax.reshape(1))
            found[name, x.dtype.name, "amax", i] = [q.data, q.scale, q.amax, q.dequantize()]
    multiplier, history, amax = (_any_bits(rng, (1024, n), np.float32) for n in (1, 4, 1))
    for algo, hold in itertools.product(("max", "most_recent"), (False, True)):
        delayed = recipes.Delayed("e4m3", history_len=4, algo=algo, hold_on_zero=hold)
        state = delayed.update(recipes.DelayedState(multiplier, history), amax)
        found["update", algo, hold] = [state.multiplier, state.history]
    return found


@functools.cache
def _repeated(name):
    dtype = WIDE[list(RECIPES).index(name) % 3]
    return Case(*RECIPES[name], matrix((256, 256), dtype, special=False))


def check_repeated(name, repeats, layout):
    """A matrix of copies has copies of the results, so it can be large at little cost."""
    one = _repeated(name)
    for q in Case(*RECIPES[name], np.tile(one.x, repeats)).quantize(layout):
        expected, what = one.expected(q.layout == "colwise"), f"{one} {q.layout}"
        assert_same_bits(q.codes(), np.tile(expected.codes, repeats), what)
        with np.errstate(all="ignore"):
            values = expected.values.astype(one.x.dtype)
        assert_same_values(q.dequantize(), np.tile(values, repeats), what)


def check_odd_blocks():
    """Sizes that are no power of two, and blocks larger than the matrix."""
    blocks = ((1, 1), (1, 48), (3, 5), (7, 1), (100, 1500), (4096, 4096))
    for (i, block), rule in itertools.product(enumerate(blocks), ("amax", "search")):
        x = matrix((37, 50) if block == (1, 1) else (131, 1100), WIDE[i % 3], special=True)
        x = x[:40, :200].copy() if rule == "search" and np.prod(block) < 48 else x
        options = {"block": block, "pow2": False, "rule": rule}
        Case("blockwise", "e4m3", options, x, SCALE_LAYOUTS[i % 2], seed=i % 3 or None).check()


def check_threaded():
    """Enough elements for many threads, under every recipe."""
    for name in RECIPES:
        check_repeated(name, (3, 3), "both")
    for name in ("mx-e4m3", "channel", "128x128", "nvfp4"):
        check_repeated(name, (4, 9), "rowwise")
    Case(*RECIPES["mx-e2m1"], matrix((544, 544), WIDE[0], special=True), "swizzled", seed=5).check()
    check_measure()
