"""Recipes. Each is a format, and a rule that chooses its scales.

A new rule is also named in native/cpu/formats.h and runtime/options.cc, and has its arithmetic in
native/cpu/simd/scales.h and `quant.triton.scales`.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Final, Literal

import numpy as np

from ferrule.core import saving
from ferrule.core.dtypes import DType, DTypeLike
from ferrule.core.errors import Error, ShapeError, either
from ferrule.core.tracing import constant, keep, kept, never_rewritten
from ferrule.frameworks import pytrees
from ferrule.kernels.adapter import Tensor, adapter_for
from ferrule.quant.delayed import DelayedState
from ferrule.quant.formats import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    FLOAT32,
    FLOAT_TYPES,
    PER_TENSOR,
    WHOLE,
    Format,
    Rule,
)
from ferrule.quant.ops import delayed_update, tensor_scale
from ferrule.quant.options import (
    cache_by_options,
    choose,
    choose_dtype,
    choose_integer,
    is_integer,
    raise_in_trace,
    trace_constant,
)
from ferrule.quant.scaling_modes import SCALING_MODES, scaling_modes_of

_FP8: Final = (E4M3, E5M2)
_ELEMENTS: Final = (*_FP8, E2M3, E3M2, E2M1)
_LARGEST_BLOCK: Final = 1 << 16
#: What a recipe derives from its options, in this version or the first.
_NOT_SAVED: Final = ("_format", "_rule", "_key", "version")
_Options = dict[str, Any]


class Recipe:
    """The base of all recipes, which are frozen dataclasses.

    `element` is the type of the codes: "e4m3", "e5m2", "e2m3", "e3m2" or "e2m1", in any spelling
    that `ferrule.dtype` takes. The attribute holds it as a `ferrule.DType`.
    """

    #: The class's name in saved files.
    _kind: ClassVar[str]
    _format: Format
    _rule: Rule

    if TYPE_CHECKING:
        __match_args__: ClassVar[tuple[str, ...]]

        @property
        def element(self) -> Any: ...

    @staticmethod
    def _validate(options: _Options) -> tuple[Format, Rule]:
        """Gives each option its one spelling, or raises an error with the valid choices."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        for name, value in kept(_attributes(self._kind, *constant(self._options()))):
            object.__setattr__(self, name, value)

    def _record_class(self) -> type[Recipe]:
        """The class of Ferrule's own that this is, or that a user derived it from."""
        own: type[Recipe] = CLASSES[self._kind]
        return own

    def _options(self) -> tuple[Any, ...]:
        return tuple([getattr(self, name) for name in self._record_class().__match_args__])

    def __repr__(self) -> str:
        shown = []
        for name, value in _plain_options(self).items():
            if name == "element":
                shown.append(repr(value))
            elif value != getattr(self._record_class(), name):
                shown.append(f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __getstate__(self) -> _Options:
        own = {name: value for name, value in vars(self).items() if name not in _NOT_SAVED}
        return {**own, **_plain_options(self), "version": saving.VERSION}

    def __setstate__(self, state: _Options) -> None:
        saving.check_version(state, type(self).__name__)
        vars(self).update({name: state[name] for name in state.keys() - _NOT_SAVED})
        Recipe.__post_init__(self)

    @property
    def is_tensor_scaling(self) -> bool:
        """Whether one scale serves the whole tensor. `Cast` has neither kind of scaling."""
        return self._format.has_one_scale

    @property
    def is_block_scaling(self) -> bool:
        """Whether each block has a scale of its own."""
        return self._format.has_blocks

    @property
    def jax_scaling_mode(self) -> int | None:
        """Transformer Engine's `JAXX_Scaling_Mode`, as `from_scaling_mode` lists them."""
        return scaling_modes_of(self._kind, self._format)[0]

    @property
    def nvte_scaling_mode(self) -> int:
        """Transformer Engine's `NVTEScalingMode`, as `from_scaling_mode` lists them."""
        return scaling_modes_of(self._kind, self._format)[1]


class _TensorScaled(Recipe):
    @never_rewritten
    def tensor_scale(self, amax: float | Tensor) -> tuple[Tensor, Tensor]:
        """The multiplier for a tensor with this maximum, and its reciprocal, as float32[1].

        NVFP4's multiplier is 2688 / amax. It is 1 for a maximum of 0 or Inf.
        """
        return tensor_scale.tensor_scale(self._format, self._rule, amax)


@saving.saved_in("ferrule.recipes")
@dataclass(frozen=True, repr=False)
class Cast(Recipe):
    """No scaling: values are rounded to `element`, and saturate."""

    element: DTypeLike
    _kind = "cast"

    @staticmethod
    def _validate(options: _Options) -> tuple[Format, Rule]:
        options["element"] = choose_dtype("Cast: element", options["element"], _ELEMENTS)
        return Format(options["element"]), Rule()


@saving.saved_in("ferrule.recipes")
@dataclass(frozen=True, repr=False)
class Current(_TensorScaled):
    """E4M3 or E5M2 codes and one float32 scale, from the tensor's own maximum.

    With `pow2` the scale is a power of two. `epsilon` is the least maximum to scale for. With a
    `scale_dtype` of bfloat16 or float16, the scale is rounded up to a value of that type and the
    codes are made with its reciprocal, so that a loader's cast of the scale changes nothing.
    """

    element: DTypeLike
    pow2: bool = False
    epsilon: float = 0.0
    scale_dtype: DTypeLike = "float32"
    _kind = "current"

    @staticmethod
    def _validate(options: _Options) -> tuple[Format, Rule]:
        rule = _validate_float_scales("Current", options)
        return Format(options["element"], PER_TENSOR, FLOAT32), rule


@saving.saved_in("ferrule.recipes")
@dataclass(frozen=True, repr=False)
class Blockwise(Recipe):
    """E4M3 or E5M2 codes and a float32 scale for each block. Edge blocks may be partial.

    `block` is rows and columns of up to 65,536 each, or (1, None) for whole rows. That, (1, 128)
    and (128, 128) are the fastest. `pow2`, `epsilon` and `scale_dtype` are as for `Current`.

    The rule "amax" scales by the block's maximum. "search" takes the best of 128 scales, from that
    one to twice it. It needs `pow2=False` and a CPU, and a rare block comes out slightly worse.
    """

    element: DTypeLike
    block: tuple[int, int | None] = (1, 128)
    pow2: bool = True
    epsilon: float = 0.0
    scale_dtype: DTypeLike = "float32"
    rule: Literal["amax", "search"] = "amax"
    _kind = "blockwise"

    @staticmethod
    def _validate(options: _Options) -> tuple[Format, Rule]:
        rows, columns = options["block"] = _checked_block(options["block"])
        rule = _validate_float_scales("Blockwise", options)
        name = options["rule"] = choose("Blockwise: rule", options["rule"], ("amax", "search"))
        if name == "search" and rule.pow2:
            raise Error("Blockwise: rule='search' chooses a scale's significand; pass pow2=False")
        format = Format(options["element"], (rows, columns or WHOLE), FLOAT32)
        return format, rule._replace(name=name)


@saving.saved_in("ferrule.recipes")
@dataclass(frozen=True, repr=False)
class MX(Recipe):
    """A power-of-two scale for each 32 values: MXFP8, MXFP6 and MXFP4. `rule` chooses it:

    - "up" is the least under which nothing saturates, as in Transformer Engine and torchao's RCEIL.
    - "floor" follows the exponent of the maximum, as in the OCP specification and torchao's FLOOR.
    - "threshold" is compressed-tensors' rule, for E4M3, E2M3 and E2M1.
    - "search" is the better of "up" and half of it. It pays with FP4 and FP6, and hardly with FP8.
    """

    element: DTypeLike
    rule: Literal["up", "floor", "threshold", "search"] = "up"
    block = (1, 32)
    _kind = "mx"

    @staticmethod
    def _validate(options: _Options) -> tuple[Format, Rule]:
        element = options["element"] = choose_dtype("MX: element", options["element"], _ELEMENTS)
        rules = ["up", "floor", "threshold", "search"]
        if element in (E5M2, E3M2):
            rules.remove("threshold")  # It is compressed-tensors' rule, which has no such formats.
        options["rule"] = choose(f"MX of {element}: rule", options["rule"], rules)
        return Format(element, MX.block, E8M0), Rule(options["rule"])


@saving.saved_in("ferrule.recipes")
@dataclass(frozen=True, repr=False)
class NVFP4(_TensorScaled):
    """E2M1 codes, an E4M3 scale for each block of (1, 16) or (16, 16), and the tensor's maximum.

    The rule "amax" scales by the block's maximum. "search" also tries eight scales around that one,
    and keeps the one with the least squared error. Dequantizing overflows if the tensor's maximum
    is above 7.5e35.
    """

    block: tuple[int, int] = (1, 16)
    rule: Literal["amax", "search"] = "amax"
    element = E2M1
    _kind = "nvfp4"

    @staticmethod
    def _validate(options: _Options) -> tuple[Format, Rule]:
        block = options["block"] = choose("NVFP4: block", options["block"], ((1, 16), (16, 16)))
        options["rule"] = choose("NVFP4: rule", options["rule"], ("amax", "search"))
        return Format(E2M1, block, E4M3, has_tensor_scale=True), Rule(options["rule"])


@saving.saved_in("ferrule.recipes")
@dataclass(frozen=True, repr=False)
class Delayed(Recipe):
    """E4M3 or E5M2 codes and one float32 scale, from the maxima of earlier tensors.

    It needs only one pass, and a state from `init`. The multiplier leaves `margin` powers of two of
    headroom over the largest of the last `history_len` maxima, or over the newest with
    `algo="most_recent"`. With `hold_on_zero`, a tensor of zeros leaves the whole state as it is.
    """

    element: DTypeLike
    history_len: int = 1024
    margin: int = 0
    algo: Literal["max", "most_recent"] = "max"
    hold_on_zero: bool = False
    _kind = "delayed"

    @staticmethod
    def _validate(options: _Options) -> tuple[Format, Rule]:
        options.update(
            element=choose_dtype("Delayed: element", options["element"], _FP8),
            history_len=choose_integer(
                "Delayed: history_len", options["history_len"], 1, 2**31 - 1
            ),
            margin=choose_integer("Delayed: margin", options["margin"], -100, 100),
            algo=choose("Delayed: algo", options["algo"], ("max", "most_recent")),
            hold_on_zero=choose("Delayed: hold_on_zero", options["hold_on_zero"], (True, False)),
        )
        return Format(options["element"], PER_TENSOR, FLOAT32), Rule("delayed")

    def init(self, count: int | None = None, *, like: Tensor = None) -> DelayedState:
        """The first state, or a batch of `count`, of which `states[i]` is one.

        Its arrays are where the array `like` is. Otherwise they are NumPy's, and follow the first
        tensor into its framework. A CUDA graph needs `like`.
        """
        batch = () if count is None else (choose_integer("init: count", count, 0, 2**31 - 1),)
        multiplier = np.ones((*batch, 1), np.float32)
        history = np.zeros((*batch, self.history_len), np.float32)
        if like is None:
            return DelayedState(multiplier, history)
        adapter = adapter_for(like, "init: like")
        return DelayedState(adapter.from_numpy(multiplier, like), adapter.from_numpy(history, like))

    @never_rewritten
    def update(self, state: DelayedState, amax: float | Tensor) -> DelayedState:
        """The state after a tensor with this maximum. A batch takes one maximum for each state.

        The multiplier stays as it is if the maximum that `algo` chooses is 0 or Inf.
        """
        self._check_state(state, "update")
        options = (self._format.element, self.margin, self.algo, self.hold_on_zero)
        return delayed_update.update(options, state, amax)

    def _check_state(self, state: object, caller: str) -> DelayedState:
        if not isinstance(state, DelayedState):
            raise_in_trace(
                Error,
                f"{caller}: Delayed needs the state from recipe.init() or recipe.update(), but got "
                f"{type(state).__name__}; Current, MX, Blockwise, NVFP4 and Cast need none",
            )
        if state.history.shape[-1] != self.history_len:
            found, wanted = constant((state.history.shape[-1], self.history_len))
            raise_in_trace(
                ShapeError,
                f"{caller}: the state has a history of {found}, but the recipe's history_len is "
                f"{wanted}",
            )
        return state


CLASSES: Final[dict[str, Any]] = {
    cls._kind: cls for cls in (Cast, Current, Delayed, MX, Blockwise, NVFP4)
}
pytrees.register(*CLASSES.values())


def _checked_block(block: object) -> tuple[int, int | None]:
    if isinstance(block, tuple) and block == (1, None):
        return 1, None
    sizes = block if isinstance(block, tuple) else ()
    if len(sizes) != 2 or not all(is_integer(n) and 0 < n <= _LARGEST_BLOCK for n in sizes):
        raise Error(
            f"Blockwise: block is expected to be two positive sizes of at most {_LARGEST_BLOCK}, "
            f"such as (1, 128) or (128, 128), or (1, None), but got {block!r}"
        )
    return int(sizes[0]), int(sizes[1])


def _validate_float_scales(name: str, options: _Options) -> Rule:
    epsilon = options["epsilon"]
    is_number = is_integer(epsilon) or isinstance(epsilon, float | np.floating)
    if not is_number or not 0 <= float(epsilon) <= FLOAT32.max:
        raise Error(f"{name}: epsilon is expected to be finite and 0 or more, but got {epsilon!r}")
    options.update(
        element=choose_dtype(f"{name}: element", options["element"], _FP8),
        pow2=choose(f"{name}: pow2", options["pow2"], (True, False)),
        epsilon=abs(float(epsilon)),
        scale_dtype=choose_dtype(f"{name}: scale_dtype", options["scale_dtype"], FLOAT_TYPES),
    )
    exact = float(np.float32(options["epsilon"]))
    return Rule("amax", options["pow2"], exact, options["scale_dtype"])


@trace_constant
@cache_by_options
def _attributes(kind: str, *values: object) -> str:
    """The name under which the attributes of a recipe with these options are kept."""
    options = dict(zip(CLASSES[kind].__match_args__, values, strict=True))
    format, rule = CLASSES[kind]._validate(options)
    return keep((*options.items(), ("_format", format), ("_rule", rule)))


def _plain_options(recipe: Recipe) -> _Options:
    pairs = zip(recipe._record_class().__match_args__, recipe._options(), strict=True)
    return {name: value.name if isinstance(value, DType) else value for name, value in pairs}


def to_saved(recipe: Recipe) -> _Options:
    return {"kind": recipe._kind, **_plain_options(recipe)}


def from_saved(saved: Mapping[str, Any]) -> Recipe:
    recipe: Recipe = CLASSES[saved["kind"]](**{k: v for k, v in saved.items() if k != "kind"})
    return recipe


#: They have Transformer Engine's rules. The converter has its own defaults for the same names.
_PRESETS: Final[dict[str, Recipe]] = {
    "fp8": Current(E4M3),
    "fp8-channel": Blockwise(E4M3, (1, None), pow2=False),
    "fp8-block": Blockwise(E4M3, (128, 128), pow2=False),
    "mxfp8": MX(E4M3),
    "mxfp6": MX(E2M3),
    "mxfp4": MX(E2M1),
    "nvfp4": NVFP4(),
}
PRESETS: Final[Mapping[str, Recipe]] = MappingProxyType(_PRESETS)


def _moved(name: str) -> Any:
    """Version 1's pickles look for the public `resolve` here."""
    if name != "resolve":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("ferrule.recipes").resolve


globals()["__getattr__"] = _moved  # Unseen by mypy, which would accept any name.


def resolve_single(recipe: Recipe | str) -> Recipe:
    """The recipe for one tensor: the given one, or the preset of that name."""
    if isinstance(recipe, Recipe):
        return recipe
    if type(recipe).__name__ == "Training" or (isinstance(recipe, str) and "-training" in recipe):
        raise_in_trace(
            Error,
            "a training recipe is for a layer with an unquantized weight; here, pass one of its "
            "three recipes, such as recipes.resolve('mxfp8-training').weight",
        )
    if not isinstance(recipe, str):
        got = f"the class {recipe.__name__}" if isinstance(recipe, type) else type(recipe).__name__
        raise_in_trace(
            Error,
            f"a recipe is expected to be made by ferrule.recipes, or to be {either(_PRESETS)}, "
            f"but got {got}",
        )
    if recipe.lower() not in _PRESETS:
        raise_in_trace(Error, f"unknown recipe {recipe!r}; the presets are {either(_PRESETS)}")
    return _PRESETS[recipe.lower()]


def label_of(recipe: Recipe) -> str:
    """A preset's name, or else the recipe spelled out."""
    return next((name for name, known in _PRESETS.items() if known == recipe), None) or repr(recipe)


def check_hadamard(caller: str, recipe: Recipe) -> None:
    if not recipe._format.has_byte_scales or recipe._format.has_2d_blocks:
        raise_in_trace(
            Error,
            f"{caller}: the Hadamard transform is for MX, and for NVFP4 with 1x16 blocks, but the "
            f"recipe is {label_of(recipe)}",
        )


@functools.cache
def default_recipe(format: Format) -> Recipe:
    """The recipe that has this format and its usual rule."""
    rows, columns = format.block
    if format.has_tensor_scale:
        return NVFP4(format.block)
    if format.scale is E8M0:
        return MX(format.element)
    if format.has_blocks:
        return Blockwise(format.element, (rows, columns or None), pow2=False)
    return Cast(format.element) if format.scale is None else Current(format.element)


def from_scaling_mode(mode: int, element: DTypeLike | None = None) -> Recipe:
    """The recipe with this `JAXX_Scaling_Mode`. The element is E4M3 by default; NVFP4's is E2M1.

    These are Transformer Engine's numbers:

        Recipe                     jax_scaling_mode   nvte_scaling_mode
        Cast                       0                  0
        Delayed                    1                  0
        MX in FP8                  2                  1
        Current                    3                  0
        NVFP4 1x16, 16x16          4, 5               4
        Blockwise 1x128, 128x128   None               2, 3
        Others                     None               100, which means invalid
    """
    known = {number: found for found, (number, _) in SCALING_MODES.items() if number is not None}
    kind, block = known[choose_integer("from_scaling_mode: mode", mode, 0, len(known) - 1)]
    cls = CLASSES[kind]
    allowed = {Cast: _ELEMENTS, NVFP4: (E2M1,)}.get(cls, _FP8)
    what = f"from_scaling_mode: the element of mode {mode}"
    element = allowed[0] if element is None else choose_dtype(what, element, allowed)
    recipe: Recipe = NVFP4(block) if cls is NVFP4 else cls(element)
    return recipe
