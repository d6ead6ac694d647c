"""`check`: what is tried, and in which order."""

from __future__ import annotations

import collections
import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.core import frameworks as known_frameworks
from ferrule.core.devices import CPU, backend
from ferrule.core.dtypes import DType, byte_carried
from ferrule.core.errors import Code, DTypeError, Error, SignatureError
from ferrule.frameworks.driver import Driver, Function
from ferrule.frameworks.numpy.adapter import DISPATCH
from ferrule.kernels.adapter import Tensor
from ferrule.kernels.derivatives import Derivatives
from ferrule.kernels.dispatch import unpack
from ferrule.kernels.kernel import Kernel
from ferrule.signature.nesting import arrays_in
from ferrule.signature.syntax import Signature
from ferrule.testing.arrays import Values, encode, lay_out
from ferrule.testing.cases import Case
from ferrule.testing.comparing import Reference, Tolerance, as_check_error, report
from ferrule.testing.expansion import Expansion
from ferrule.testing.generating import Generator, options
from ferrule.testing.gradients import Gradients, Tangents, differentiable
from ferrule.testing.redzones import Guards

_MAPPED_ITEMS = 3
#: Of the largest value. The reference has inputs that were not rounded.
_AUTOCAST_RTOL = 0.1
_FRAMEWORKS = known_frameworks.having("driver")


@dataclasses.dataclass
class Report:
    """What a passing check did."""

    #: How many cases passed each way: "guarded cpu", "torch", "jax.jit", "jax vmap", ...
    passed: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    #: What was left out, and why.
    skipped: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        counts = ", ".join(f"{where} ({count})" for where, count in self.passed.items())
        return "\n".join([f"passed: {counts}", *(f"skipped: {why}" for why in self.skipped)])


def check(
    kernel: Kernel,
    reference: Callable[..., Any],
    *,
    values: Mapping[str, Any] | None = None,
    frameworks: Sequence[str] | None = None,
    compiled: bool = True,
    gradients: bool | Sequence[str] = True,
    rtol: float | None = None,
    atol: float | None = None,
    widen: bool = True,
    seed: int = 0,
) -> Report:
    """Raises a CheckError unless the kernel agrees with `reference` and keeps to its signature.

    `reference` takes the kernel's arguments by position, as NumPy arrays, and returns its results.
    It may change its `mut` arrays in place instead of returning them. Floats reach it as float64,
    unless `widen` is false.

    `values` gives the choices for a dim, an axis group, a type variable or a scalar, or a function
    `(rng, shape, sizes)` that fills an array. `frameworks` defaults to all that are installed, and
    NumPy always runs. `gradients` may name the arguments whose gradients count. The check runs on
    the CPU. docs/testing.md lists what it tries, and the default tolerances.
    """
    if not isinstance(kernel, Kernel) or not callable(reference):
        raise SignatureError(
            f"check takes a kernel and a reference function, but got {type(kernel).__name__} "
            f"and {type(reference).__name__}"
        )
    arrays = [parameter.name for parameter in kernel.signature.arrays]
    wanted = (arrays if gradients else []) if isinstance(gradients, bool) else _names(gradients)
    if unknown := set(wanted).difference(arrays):
        raise SignatureError(f"gradients= takes {', '.join(arrays)}, but got {min(unknown)!r}")
    choices = values or {}
    lengths = _lengths(kernel.signature, choices)
    generators = [Generator(Expansion(kernel.signature, n), choices, seed) for n in lengths]
    checker = _Checker(
        kernel,
        Reference(reference, widen and not isinstance(reference, Kernel)),
        generators,
        Tolerance(rtol, atol),
        compiled=compiled,
    )
    names = _frameworks(frameworks, checker.report)
    # Guarded calls come first: a kernel that strays would corrupt a framework's heap.
    groups = [checker.guarded(types) for types in checker.type_combinations()]
    drivers: list[Driver] = [known_frameworks.load(name, "driver").DRIVER for name in names]
    checker.report.skipped += [f"{d.name} has no CPU backend" for d in drivers if not d.has_cpu()]
    drivers = [driver for driver in drivers if driver.has_cpu()]
    for driver in drivers:
        for group in groups:
            checker.in_framework(driver, group)
    checker.gradients(drivers, [group[0][0] for group in groups], wanted, seed)
    checker.report.skipped = list(dict.fromkeys(checker.report.skipped + generators[0].skipped))
    return checker.report


def _names(given: Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _lengths(signature: Signature, choices: Mapping[str, Any]) -> list[int]:
    """Of the lists. The first is tried in every way, and the others once."""
    names = [array.length_name for array in signature.arrays if array.is_list]
    given = [length for name in names if name in choices for length in options(choices[name])]
    return given or ([3, 1, 0] if names else [1])


def _frameworks(chosen: Sequence[str] | None, report: Report) -> list[str]:
    if chosen is None:
        absent = [name for name in _FRAMEWORKS if importlib.util.find_spec(name) is None]
        report.skipped += [f"{name} is not installed" for name in absent]
        return [name for name in _FRAMEWORKS if name not in absent]
    if unknown := set(_names(chosen)).difference(_FRAMEWORKS):
        raise Error(f"unknown framework {min(unknown)!r}; there are {', '.join(_FRAMEWORKS)}")
    return list(dict.fromkeys(["numpy", *_names(chosen)]))


def _as_function(kernel: Kernel, case: Case) -> Function:
    """The case's call, with its scalars held fixed."""
    positions = [index for index, _, _ in case.arrays()]
    template = [None if index in positions else value for index, value in enumerate(case.values)]
    count = len(kernel.signature.results)

    def call(*arrays: Tensor) -> tuple[Tensor, ...]:
        values = list(template)
        for index, array in zip(positions, arrays, strict=True):
            values[index] = array
        return tuple(case.flat_results(unpack(kernel(*case.arguments(values)), count)))

    return call


def _array(driver: Driver, values: Values, element: DType, layout: str = "contiguous") -> Tensor:
    """A new array, with the layout's strides if the framework has such."""
    array = driver.adapter.from_numpy(lay_out(encode(values, element), layout))
    return driver.adapter.bitcast(array, element) if byte_carried(element) else array


class _Checker:
    def __init__(
        self,
        kernel: Kernel,
        reference: Reference,
        generators: Sequence[Generator],
        tolerance: Tolerance,
        *,
        compiled: bool,
    ) -> None:
        self._kernel = kernel
        self._reference = reference
        self._generator, *self._other_lengths = generators
        self._tolerance = tolerance
        self._compiled = compiled
        self.report = Report()

    def type_combinations(self) -> list[dict[str, DType]]:
        """Those that have an implementation on the CPU."""
        implementations = self._kernel._implementations
        served: dict[str, list[DType]] = {}
        for implementation in implementations.all:
            if implementation.backend.device_type != "cpu":
                self.report.skipped.append(f"{implementation.backend.name} is not on the CPU")
            for name, named in implementation.types.items():
                served[name] = sorted({*served.get(name, ()), *named}, key=lambda t: t.value)
        found = []
        for types in self._generator.type_combinations(served):
            try:
                implementations.choose(CPU, types, self._kernel._forced)
                found.append(types)
            except DTypeError as error:
                self.report.skipped.append(str(error))
        if not found:
            raise DTypeError(self.report.skipped[-1], code=Code.UNIMPLEMENTED)
        return found

    def guarded(self, types: Mapping[str, DType]) -> list[tuple[Case, list[Values]]]:
        """Checks each backend's memory accesses and values; returns the cases and their answers."""
        group = []
        others = filter(None, (other.ordinary_case(types) for other in self._other_lengths))
        for case in (*self._generator.cases(types), *others):
            try:
                group.append((case, self._reference(case)))
            except Error:
                if not (group and case.empty):
                    raise
                self.report.skipped.append(f"the reference has no answer for {case}")
        for name, variant in self._variants(types):
            guards, where = Guards(variant), f"guarded {name}"
            for case, expected in group:
                with as_check_error(case, where):
                    results = guards.run(case, self._tolerance)
                    guards.check_batch(case, self._tolerance)
                    self._tolerance.compare(case, results, expected)
                self.report.passed[where] += 1
        return group

    def _variants(self, types: Mapping[str, DType]) -> Iterator[tuple[str, Kernel]]:
        """The kernel as a caller gets it, then held to its fallback if that serves too."""
        kernel = self._kernel
        first = kernel._implementations.choose(CPU, types, kernel._forced).backend
        yield first.name, kernel
        if first.fallback and not kernel._forced:
            try:
                kernel._implementations.choose(CPU, types, backend(first.fallback))
            except Error:
                return
            yield first.fallback, kernel.using(first.fallback)

    def in_framework(self, driver: Driver, group: list[tuple[Case, list[Values]]]) -> None:
        first, answer = group[0]
        if not self._holds(driver, first):
            return
        for case, expected in (pair for pair in group if self._holds(driver, pair[0])):
            self._run(driver, driver.name, case, _as_function(self._kernel, case), expected)
        if self._compiled and driver.compiler:
            function = driver.compile(_as_function(self._kernel, first))
            self._run(driver, driver.compiler, first, function, answer)
        if driver.has_vmap:
            self._map(driver, first)
        if driver.has_autocast and self._kernel._autocast:
            self._autocast(driver, first, answer)

    def _autocast(self, driver: Driver, case: Case, expected: list[Values]) -> None:
        """The types that the casts lead to are served, and give nearly the same values."""
        where = f"{driver.name} autocast"
        with driver.autocast(), as_check_error(case, where):
            results = _as_function(self._kernel, case)(*self._arrays(driver, case))
        for p, result, wanted in zip(case.results, results, expected, strict=True):
            if differentiable(case.specs[p.name].dtype):
                found = driver.adapter.to_numpy(result).astype(np.float64)
                allowed = _AUTOCAST_RTOL * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                with as_check_error(case, where):
                    agree = np.isclose(found, wanted, rtol=0, atol=allowed, equal_nan=True)
                    report(p.name, agree, found, wanted, "the reference")
        self.report.passed[where] += 1

    def _holds(self, driver: Driver, case: Case) -> bool:
        if not any(case.arrays()) and driver.has_autograd:
            self.report.skipped.append(f"no array argument can say that a call is {driver.name}'s")
            return False
        lacking = [spec.dtype for spec in case.specs.values() if not driver.holds(spec.dtype)]
        self.report.skipped += [f"{driver.name} has no {element}" for element in lacking]
        return not lacking

    def _arrays(self, driver: Driver, case: Case) -> list[Any]:
        return [
            # No framework writes through every layout, and the guarded calls have tried them.
            _array(driver, a, case.specs[p.name].dtype, "contiguous" if p.mut else case.layout)
            for _, p, a in case.arrays()
        ]

    def _run(
        self, driver: Driver, where: str, case: Case, function: Function, expected: list[Values]
    ) -> None:
        with driver.scope(spec.dtype for spec in case.specs.values()), as_check_error(case, where):
            results = function(*self._arrays(driver, case))
            self._tolerance.compare(case, list(map(driver.adapter.to_numpy, results)), expected)
        self.report.passed[where] += 1

    def _map(self, driver: Driver, case: Case) -> None:
        """vmap equals a loop: over all arrays, and over only the first and those written to."""
        every = [index for index, _, _ in case.arrays()]
        fewest = [index for index, p, _ in case.arrays() if p.mut or index == every[0]]
        for mapped in [every, *([fewest] if fewest != every else [])]:
            fresh = [self._generator.refilled(case) for _ in range(_MAPPED_ITEMS)]
            items = [case.with_arrays({i: other.values[i] for i in mapped}) for other in fresh]
            answers = [self._reference(item) for item in items]
            expected = [np.stack(each) for each in zip(*answers, strict=True)]
            stacked = {i: np.stack([item.values[i] for item in items]) for i in mapped}
            axes = tuple(0 if index in mapped else None for index in every)
            function = driver.vmap(_as_function(self._kernel, case), axes)
            self._run(driver, f"{driver.name} vmap", case.with_arrays(stacked), function, expected)

    def gradients(
        self, drivers: list[Driver], cases: list[Case], names: Sequence[str], seed: int
    ) -> None:
        vjp, jvp = self._kernel._vjp, self._kernel._jvp
        if names and not vjp:
            self.report.skipped.append("the kernel has no vjp")
        if not (names and (vjp or jvp)):
            return
        # Differences are sharpest in wide types, where every framework also has the operators.
        wide = [
            c
            for c in cases
            if all(s.dtype.bits != 16 for s in c.specs.values() if differentiable(s.dtype))
        ]
        if not wide and not self._reference.widen:
            self.report.skipped.append("gradients need float32 or widen=True")
            return
        for case in wide or cases[:1]:
            if jvp:
                tangents = Tangents(case, self._reference, names, np.random.default_rng(seed))
                able = [d for d in drivers if d.has_forward_mode and self._holds(d, case)]
                for driver in (able or drivers[:1]) if tangents.direction else ():
                    self._push_forward(driver, case, tangents)
            if not vjp:
                continue
            expected = Gradients(case, self._reference, names, np.random.default_rng(seed))
            if not (expected.positions and expected.cotangents):
                self.report.skipped.append(f"nothing has a gradient in {case}")
                continue
            # NumPy has no autograd, so alone it calls the vjp itself.
            for driver in drivers[1:] or drivers:
                if self._holds(driver, case):
                    self._pull_back(driver, case, expected, compiled=False)
                    if self._compiled and driver.compiler:
                        self._pull_back(driver, case, expected, compiled=True)

    def _pull_back(
        self, driver: Driver, case: Case, expected: Gradients, *, compiled: bool
    ) -> None:
        where = f"{driver.compiler if compiled else driver.name} gradient"
        function = _as_function(self._kernel, case)
        present = [index for index, _, _ in case.arrays()]
        specs = [case.specs[parameter.name] for parameter in case.results]
        with driver.scope(spec.dtype for spec in case.specs.values()), as_check_error(case, where):
            arrays = self._arrays(driver, case)
            cotangents = {
                i: _array(driver, c, specs[i].dtype) for i, c in expected.cotangents.items()
            }
            if not driver.has_autograd:
                call, saved = self._derivatives(case, arrays)
                every = [
                    cotangents.get(i, np.zeros_like(y)) for i, y in enumerate(saved[len(arrays) :])
                ]
                flat = call.pull_back(self._kernel._vjp, saved, every)
                found: Sequence[Any] = [flat[present.index(i)] for i in expected.positions]
            else:
                wanted = [present.index(index) for index in expected.positions]
                function = driver.compile(function) if compiled else function
                found = driver.pull_back(function, arrays, wanted, cotangents)
            expected.compare([None if g is None else driver.adapter.to_numpy(g) for g in found])
        self.report.passed[where] += 1

    def _push_forward(self, driver: Driver, case: Case, expected: Tangents) -> None:
        where = f"{driver.name} forward mode"
        with driver.scope(spec.dtype for spec in case.specs.values()), as_check_error(case, where):
            arrays = self._arrays(driver, case)
            tangents = {
                place: _array(driver, expected.direction[i], case.specs[p.name].dtype)
                for place, (i, p, _) in enumerate(case.arrays())
                if i in expected.direction
            }
            if driver.has_forward_mode:
                function = _as_function(self._kernel, case)
                found = driver.push_forward(function, arrays, tangents, expected.positions)
            else:
                call, saved = self._derivatives(case, arrays)
                every = [tangents.get(i, np.zeros_like(x)) for i, x in enumerate(arrays)]
                flat = call.push_forward(self._kernel._jvp, saved, every)
                found = [flat[index] for index in expected.positions]
            expected.compare([None if t is None else driver.adapter.to_numpy(t) for t in found])
        self.report.passed[where] += 1

    def _derivatives(self, case: Case, arrays: list[Values]) -> tuple[Derivatives, list[Values]]:
        """For calling a rule itself: the call, and its inputs and outputs."""
        present = [index for index, _, _ in case.arrays()]
        values = case.arguments(case.with_arrays(dict(zip(present, arrays, strict=True))).values)
        outputs = unpack(self._kernel(*values), len(self._kernel.signature.results))
        call = Derivatives.of(DISPATCH, self._kernel, values, outputs)
        return call, [*arrays, *arrays_in(outputs)]
