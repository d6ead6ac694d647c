"""Triton kernels as implementations: compiled in Python, launched from native code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ferrule.core.devices import Device
from ferrule.core.dtypes import DType
from ferrule.core.errors import DeviceError, SignatureError
from ferrule.cuda import launching
from ferrule.cuda.launching import Program, Step
from ferrule.signature.syntax import Array, Signature
from ferrule.sources.triton import compiler
from ferrule.sources.triton.binding import Binder
from ferrule.sources.triton.compiler import Specialization
from ferrule.sources.triton.expressions import Scope, constant, is_aligned


@dataclass(frozen=True)
class Launch:
    """The arguments of `triton`, for one function."""

    function: Any
    grid: Sequence[int | str]
    values: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Whether FP8 arrays arrive as uint8. Triton has no E4M3 below sm_89.
    raw_bytes: bool = False
    #: An expression and a truth: the launch happens only if that says whether it is aligned.
    only_if_aligned: tuple[str, bool] | None = None


class BoundLaunch:
    """A launch for one signature and one choice of types."""

    def __init__(self, launch: Launch, signature: Signature, types: Mapping[str, DType]) -> None:
        self._launch = launch
        binder = Binder(signature, types, launch.values, launch.raw_bytes)
        try:
            self._parameters = [binder.bind(declared) for declared in launch.function.params]
            grid = (*launch.grid, 1, 1)[:3]
            condition = launch.only_if_aligned
            programs = (
                [("aligned", is_aligned(binder.scope.integer(condition[0])))] if condition else []
            )
            self._grid = tuple(step for axis in grid for step in binder.scope.integer(axis))
        except SignatureError as error:
            where = f"{signature.short_name}: in the Triton kernel {launch.function.__name__}"
            raise SignatureError(f"{where}, {error}") from None
        self.key_programs = [
            item for p in self._parameters for item in p.key_programs.items()
        ] + programs

    def specialize(
        self, key_values: Iterator[int], capability: int
    ) -> tuple[Specialization, Program] | None:
        """Takes a value for each of `key_programs`. Returns what to compile and how to call it."""
        wanted = Specialization(self._launch.function, self._launch.options, capability)
        program = self._grid
        for parameter in self._parameters:
            name = parameter.name
            found = {aspect: next(key_values) for aspect in parameter.key_programs}
            if found.get("replaced"):
                wanted.constants[name] = parameter.substitute
            elif parameter.decode:
                wanted.constants[name] = parameter.decode(found.get("value", 0), capability)
            else:
                program += parameter.program
                if found.get("aligned"):
                    wanted.aligned.add(name)
            wanted.types[name] = "constexpr" if name in wanted.constants else parameter.type
        if self._launch.only_if_aligned and next(key_values) != self._launch.only_if_aligned[1]:
            return None
        return wanted, program + constant(0) * compiler.HIDDEN_PARAMETERS


@dataclass(frozen=True)
class TritonImplementation:
    """Clears the arrays in `zero`, and then runs `launches` in order."""

    launches: Sequence[Launch]
    zero: Sequence[str] = ()

    def specialize(self, signature: Signature, types: Mapping[str, DType], device: Device) -> Any:
        if device.type != "cuda":
            raise DeviceError(f"{signature.short_name}: a Triton kernel cannot run on {device}")
        if any(array.is_list for array in signature.arrays):
            raise SignatureError(f"{signature.short_name}: a Triton kernel cannot take a list")
        clears = [_clear(signature, name) for name in self.zero]
        bound = [BoundLaunch(launch, signature, types) for launch in self.launches]

        def plan_for(key: Sequence[int]) -> list[Step]:
            key_values, steps = iter(key), list(clears)
            specialized = [launch.specialize(key_values, key[-1]) for launch in bound]
            for wanted, program in filter(None, specialized):
                binary = compiler.compile_kernel(wanted)
                steps.append(
                    Step(binary.name, program, binary.cubin, binary.threads, binary.shared_bytes)
                )
            return steps

        launching.prepare()
        key_programs = [item for launch in bound for item in launch.key_programs]
        likely = None
        if all(aspect == "aligned" for aspect, _ in key_programs):
            likely = [1] * len(key_programs) + [launching.capability(device.index)]
        key = tuple(step for _, program in key_programs for step in program)
        return launching.launcher(key, plan_for, likely)


def _clear(signature: Signature, name: str) -> Step:
    position, array = Scope(signature, {}).arguments.get(name, (0, None))
    if not isinstance(array, Array) or array not in signature.outputs:
        raise SignatureError(f"{signature.short_name}: zero= names {name!r}, which is no output")
    return Step(name, (("pointer", position, 0), ("bytes", position, 0)))


def triton(
    function: Any,
    *,
    grid: int | str | Sequence[int | str],
    values: Mapping[str, Any] | None = None,
    zero: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
) -> TritonImplementation:
    """Makes a `@triton.jit` function an implementation for the backend "cuda".

    Each parameter takes the argument, output, dim or type variable of its name, or else its
    default, unless `values` gives it a constant or, as a string, another name or an integer
    expression. `grid` is up to three such expressions, like `"cdiv(x.size, BLOCK)"`, and one with a
    0 launches nothing. The outputs in `zero` are cleared first, for atomics. `options` are Triton's
    own, such as `num_warps`; `enable_fp_fusion` is off unless you turn it on.

    Expressions are those of signatures. They may also read the names in `values`, a tuple's items
    as `pad[0]`, and an array's `.size`, `.rows` (all axes but the last), `.shape[i]` and
    `.strides[i]`. The value "capability" is the device's: 90 for sm_90.

    Integers are 64-bit and floats 32-bit, unless the parameter is annotated. An absent optional
    argument is None, and 0 in an expression. E8M0 and types below a byte arrive as uint8. Each
    value of a `tl.constexpr` parameter is compiled separately, and so are sizes and addresses that
    are multiples of 16. After a variant's first call, no Python runs.

    Lists, autotune, heuristics, tensor descriptors, clusters, and cooperative or dependent launches
    are refused.
    """
    if not hasattr(function, "params"):
        raise SignatureError(
            "ferrule.triton takes a @triton.jit function, without autotune, heuristics or "
            f"TRITON_INTERPRET, but got a {type(function).__name__}"
        )
    axes = tuple(grid) if isinstance(grid, tuple | list) else (grid,)
    if not 1 <= len(axes) <= 3 or not all(isinstance(axis, int | str) for axis in axes):
        raise SignatureError(
            f'a grid is one to three ints or expressions like "cdiv(n, BLOCK)", but got {grid!r}'
        )
    values = dict(values or {})
    if unknown := values.keys() - {declared.name for declared in function.params}:
        raise SignatureError(f"{function.__name__} has no parameter {', '.join(sorted(unknown))}")
    launch = Launch(function, axes, values, dict(options or {}))
    return TritonImplementation((launch,), (zero,) if isinstance(zero, str) else tuple(zero))
