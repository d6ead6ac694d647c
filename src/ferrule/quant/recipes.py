"""Recipes: immutable descriptions of how values become codes and scales."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Final

import numpy as np

from ferrule.core.adapters import adapter_for
from ferrule.core.dtypes import DType
from ferrule.core.errors import Error, ShapeError, either
from ferrule.core.tracing import traceable_namespace
from ferrule.kernels.registry import lookup
from ferrule.quant.arrays import as_float32, beside, one_float
from ferrule.quant.declare import kernel_for
from ferrule.quant.delayed import DelayedState
from ferrule.quant.modes import MODES, modes_of
from ferrule.quant.scheme import E2M1, E2M3, E3M2, E4M3, E5M2, WHOLE, WIDE, Scheme
from ferrule.quant.shapes import product
from ferrule.quant.static import choose, choose_dtype, constant, is_integer, refuse, static
from ferrule.quant.variants import DelayedUpdate, TensorScale

_FP8: Final = (E4M3, E5M2)
_ELEMENTS: Final = (*_FP8, E2M3, E3M2, E2M1)


class Recipe:
    """The base of all recipes. `element` is the `ferrule.DType` of the codes."""

    _kind: ClassVar[str]
    #: The kind and options as JSON. Tracers and stored programs can hold a string.
    _key: str
    if TYPE_CHECKING:
        __match_args__: ClassVar[tuple[str, ...]]

        @property
        def element(self) -> Any: ...

    def __post_init__(self) -> None:
        given = [constant(getattr(self, name)) for name in self.__match_args__]
        for name, value in _settle(self._kind, *given):
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        shown = []
        for name in self.__match_args__:
            value = getattr(self, name)
            value = value.name if isinstance(value, DType) else value
            if name == "element":
                shown.append(repr(value))
            elif value != getattr(type(self), name):
                shown.append(f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    @staticmethod
    def _checked(options: dict[str, Any]) -> dict[str, Any]:
        """The options as plain values in one spelling, or an error with the valid choices."""
        raise NotImplementedError

    @property
    def is_tensor_scaling(self) -> bool:
        """Whether one scale serves the whole tensor."""
        return self._kind in ("current", "delayed")

    @property
    def is_block_scaling(self) -> bool:
        """Whether each block has a scale of its own."""
        return scheme_of(self._key).has_blocks

    @property
    def jax_scaling_mode(self) -> int | None:
        """Transformer Engine's `JAXX_Scaling_Mode`, or None where it has none."""
        return _modes(self._key)[0]

    @property
    def nvte_scaling_mode(self) -> int:
        """Transformer Engine's `NVTEScalingMode`: 100, invalid, where it has none."""
        return _modes(self._key)[1]


class _FromAmax(Recipe):
    def tensor_scale(self, amax: Any) -> tuple[Any, Any]:
        """The multiplier for a tensor with this maximum, and its reciprocal, as float32[1]."""
        like = np.empty(0) if isinstance(amax, (int, float)) else amax
        amax = one_float(like, amax, "tensor_scale: amax")
        return lookup(tensor_scale_kernel(self._key))(amax)  # type: ignore[no-any-return]


@dataclass(frozen=True, repr=False)
class Cast(Recipe):
    """No scaling: values are rounded to `element`, and saturate."""

    element: Any
    _kind = "cast"

    @staticmethod
    def _checked(options: dict[str, Any]) -> dict[str, Any]:
        return {"element": choose_dtype("Cast: element", options["element"], _ELEMENTS)}


@dataclass(frozen=True, repr=False)
class Current(_FromAmax):
    """One float32 scale, from the tensor's own maximum."""

    element: Any
    #: Whether the scale is a power of two.
    pow2: bool = False
    #: The least maximum to scale for.
    epsilon: float = 0.0
    #: The scale is rounded up to a value of this type first, so that it survives a cast to it.
    scale_dtype: Any = "float32"
    _kind = "current"

    @staticmethod
    def _checked(options: dict[str, Any]) -> dict[str, Any]:
        return _float_scale_options("Current", options)


@dataclass(frozen=True, repr=False)
class Blockwise(Recipe):
    """A float32 scale for each block; edge blocks may be partial. The options are `Current`'s."""

    element: Any
    #: (1, 128), (128, 128), or (1, None) for whole rows.
    block: tuple[int, int | None] = (1, 128)
    pow2: bool = True
    epsilon: float = 0.0
    scale_dtype: Any = "float32"
    _kind = "blockwise"

    @staticmethod
    def _checked(options: dict[str, Any]) -> dict[str, Any]:
        block = choose("Blockwise: block", options["block"], ((1, 128), (128, 128), (1, None)))
        return {**_float_scale_options("Blockwise", options), "block": block}


@dataclass(frozen=True, repr=False)
class MX(Recipe):
    """A power-of-two scale for each 32 values: MXFP8, MXFP6 and MXFP4."""

    element: Any
    #: How the scale is picked: "up", "floor", "threshold" or "search".
    rule: str = "up"
    block = (1, 32)
    _kind = "mx"

    @staticmethod
    def _checked(options: dict[str, Any]) -> dict[str, Any]:
        element = choose_dtype("MX: element", options["element"], _ELEMENTS)
        rules = ["up", "floor", "threshold", "search"]
        if element in (E5M2, E3M2):
            rules.remove("threshold")  # It is compressed-tensors' rule, which has no such formats.
        return {
            "element": element,
            "rule": choose(f"MX of {element}: rule", options["rule"], rules),
        }


@dataclass(frozen=True, repr=False)
class NVFP4(_FromAmax):
    """E2M1 codes, an E4M3 scale for each block, and the tensor's maximum."""

    #: (1, 16) or (16, 16).
    block: tuple[int, int] = (1, 16)
    #: How the block's scale is picked: "amax" or "search".
    rule: str = "amax"
    element = DType[E2M1]
    _kind = "nvfp4"

    @staticmethod
    def _checked(options: dict[str, Any]) -> dict[str, Any]:
        return {
            "block": choose("NVFP4: block", options["block"], ((1, 16), (16, 16))),
            "rule": choose("NVFP4: rule", options["rule"], ("amax", "search")),
        }


@dataclass(frozen=True, repr=False)
class Delayed(Recipe):
    """One float32 scale, from the maxima of earlier tensors. It needs only one pass."""

    element: Any
    history_len: int = 1024
    #: The multiplier leaves this many powers of two of headroom.
    margin: int = 0
    #: Which maximum counts: "max" of the history, or "most_recent".
    algo: str = "max"
    #: Whether a tensor of zeros leaves the state as it is.
    hold_on_zero: bool = False
    _kind = "delayed"

    @staticmethod
    def _checked(options: dict[str, Any]) -> dict[str, Any]:
        return {
            "element": choose_dtype("Delayed: element", options["element"], _FP8),
            "history_len": _integer("Delayed: history_len", options["history_len"], 1, 2**31 - 1),
            "margin": _integer("Delayed: margin", options["margin"], -100, 100),
            "algo": choose("Delayed: algo", options["algo"], ("max", "most_recent")),
            "hold_on_zero": choose("Delayed: hold_on_zero", options["hold_on_zero"], (True, False)),
        }

    def init(self, count: int | None = None, *, like: Any = None) -> DelayedState:
        """The first state, or a batch of `count`: in NumPy, or beside the array `like`."""
        batch = () if count is None else (_integer("init: count", count, 0, 2**31 - 1),)
        multiplier = np.ones((*batch, 1), np.float32)
        history = np.zeros((*batch, self.history_len), np.float32)
        if like is None:
            return DelayedState(multiplier, history)
        adapter = adapter_for(like, "init: like")
        return DelayedState(adapter.from_numpy(multiplier, like), adapter.from_numpy(history, like))

    def update(self, state: DelayedState, amax: Any) -> DelayedState:
        """The state after a tensor with this maximum. A batch takes one maximum for each state."""
        self._check_state(state, "update")
        if isinstance(amax, (int, float)) or adapter_for(amax, "update: amax").name == "numpy":
            like = state.multiplier
        else:
            like = amax
        adapter = adapter_for(like)
        multiplier = beside(like, state.multiplier, "update: state")
        history = beside(like, state.history, "update: state")
        if isinstance(amax, (int, float)):
            amax = one_float(like, amax, "update: amax")
        amax = adapter.stop_gradient(as_float32(beside(like, amax, "update: amax"), "update: amax"))
        wanted, shape = tuple(multiplier.shape), tuple(amax.shape)
        if shape != wanted:
            if shape != wanted[:-1] and (product(shape), product(wanted)) != (1, 1):
                refuse(
                    ShapeError,
                    f"update: shape of amax is expected to be {wanted} or {wanted[:-1]}, one value "
                    f"for each state, but got {shape}",
                )
            amax = adapter.reshape(amax, wanted)
        return DelayedState(*lookup(_update_kernel(self._key))(multiplier, history, amax))

    def _check_state(self, state: Any, caller: str) -> None:
        if not isinstance(state, DelayedState):
            refuse(
                Error,
                f"{caller}: Delayed needs the state from recipe.init() or recipe.update(), but got "
                f"{type(state).__name__}; Current, MX, Blockwise, NVFP4 and Cast need none",
            )
        if state.history.shape[-1] != self.history_len:
            refuse(
                ShapeError,
                f"{caller}: the state has a history of {state.history.shape[-1]}, but the recipe's "
                f"history_len is {self.history_len}",
            )


_CLASSES: Final[dict[str, type[Recipe]]] = {
    cls._kind: cls for cls in (Cast, Current, Delayed, MX, Blockwise, NVFP4)
}


def _integer(what: str, value: Any, least: int, most: int) -> int:
    if not is_integer(value) or not least <= value <= most:
        raise Error(
            f"{what} is expected to be an integer from {least} to {most}, but got {value!r}"
        )
    return int(value)


def _float_scale_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    epsilon = options["epsilon"]
    is_number = is_integer(epsilon) or isinstance(epsilon, float | np.floating)
    if not is_number or not 0 <= float(epsilon) <= DType["float32"].max:
        raise Error(f"{name}: epsilon is expected to be finite and 0 or more, but got {epsilon!r}")
    return {
        "element": choose_dtype(f"{name}: element", options["element"], _FP8),
        "pow2": choose(f"{name}: pow2", options["pow2"], (True, False)),
        "epsilon": abs(float(epsilon)),
        "scale_dtype": choose_dtype(f"{name}: scale_dtype", options["scale_dtype"], WIDE),
    }


@static
def _settle(kind: str, *values: Any) -> tuple[tuple[str, Any], ...]:
    """The attributes of a recipe with these options."""
    cls = _CLASSES[kind]
    options = cls._checked(dict(zip(cls.__match_args__, values, strict=True)))
    key = json.dumps({"kind": kind, **options})
    for name in options.keys() & {"element", "scale_dtype"}:
        options[name] = DType[options[name]]
    return (*options.items(), ("_key", key))


_BY_KEY: Final = traceable_namespace()


@static
def _load(key: str) -> str:
    options, name = json.loads(key), f"recipe_{key.encode().hex()}"
    setattr(_BY_KEY, name, _CLASSES[options.pop("kind")](**options))
    return name


def from_key(key: str) -> Recipe:
    return getattr(_BY_KEY, _load(key))  # type: ignore[no-any-return]


@static
def scheme_of(key: str) -> Scheme:
    recipe = from_key(key)
    rows, columns = getattr(recipe, "block", (None, None))
    return Scheme(
        recipe._kind,
        recipe.element.name,
        (rows or WHOLE, columns or WHOLE),
        getattr(recipe, "rule", ""),
        getattr(recipe, "pow2", False),
        float(np.float32(getattr(recipe, "epsilon", 0))),
        str(getattr(recipe, "scale_dtype", "float32")),
    )


@static
def tensor_scale_kernel(key: str) -> str:
    return kernel_for(TensorScale(scheme_of(key))).name


@static
def _update_kernel(key: str) -> str:
    options = json.loads(key)
    names = ("element", "margin", "algo", "hold_on_zero")
    return kernel_for(DelayedUpdate(*(options[name] for name in names))).name


PRESETS: Final[Mapping[str, Recipe]] = MappingProxyType(
    {
        "fp8": Current(E4M3),
        "fp8-channel": Blockwise(E4M3, (1, None), pow2=False),
        "fp8-block": Blockwise(E4M3, (128, 128), pow2=False),
        "mxfp8": MX(E4M3),
        "mxfp6": MX(E2M3),
        "mxfp4": MX(E2M1),
        "nvfp4": NVFP4(),
    }
)


@static
def _preset_key(name: str) -> str:
    if name.lower() not in PRESETS:
        raise Error(f"unknown recipe {name!r}; the presets are {either(PRESETS)}")
    return PRESETS[name.lower()]._key


def key_of(recipe: Recipe | str) -> str:
    if isinstance(recipe, str):
        return _preset_key(recipe)
    if not isinstance(recipe, Recipe):
        got = f"the class {recipe.__name__}" if isinstance(recipe, type) else type(recipe).__name__
        raise Error(
            f"a recipe is expected to be made by ferrule.recipes, or to be {either(PRESETS)}, "
            f"but got {got}"
        )
    return recipe._key


def resolve(recipe: Recipe | str) -> Recipe:
    """The recipe itself, or the preset of that name."""
    return recipe if isinstance(recipe, Recipe) else from_key(key_of(recipe))


def label_of(key: str) -> str:
    """A preset's name, or else the recipe spelled out."""
    recipe = from_key(key)
    return next((name for name, known in PRESETS.items() if known == recipe), repr(recipe))


@static
def _modes(key: str) -> tuple[int | None, int]:
    return modes_of(scheme_of(key))


def from_scaling_mode(mode: int, element: Any = None) -> Recipe:
    """The recipe with this `JAXX_Scaling_Mode`. The element is E4M3 by default; NVFP4's is E2M1."""
    known = {number: found for found, (number, _) in MODES.items() if number is not None}
    kind, block = known[_integer("from_scaling_mode: mode", mode, 0, len(known) - 1)]
    allowed = {"cast": _ELEMENTS, "nvfp4": (E2M1,)}.get(kind, _FP8)
    what = f"from_scaling_mode: the element of mode {mode}"
    element = allowed[0] if element is None else choose_dtype(what, element, allowed)
    options: dict[str, Any] = {"block": block} if kind == "nvfp4" else {"element": element}
    return _CLASSES[kind](**options)
