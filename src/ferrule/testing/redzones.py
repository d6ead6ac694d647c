"""Runs a kernel on arrays with guard bytes around them, to see where it writes."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Final

import numpy as np

from ferrule.core.memory import RawArray
from ferrule.frameworks.raw.adapter import BRIDGE
from ferrule.kernels.failures import native_error
from ferrule.kernels.kernel import Kernel
from ferrule.signature.binding import ArraySpec
from ferrule.signature.lowering import make_plan
from ferrule.signature.syntax import BATCH, Array
from ferrule.sources.write_watch import WriteWatch, watches_work
from ferrule.testing.arrays import Values, decode, encode, lay_out
from ferrule.testing.cases import Case
from ferrule.testing.comparing import Fault, Tolerance

#: Bytes on each side of an array: more than a stray tile of 128 by 128 float32 values covers.
_MARGIN: Final = 2**17
#: NaN in most float types, then an ordinary number. No written result is both.
_FILLS: Final = (0xFF, 0x3C)
_MAX_SLICES: Final = 8


class _Guarded:
    """An array in the middle of its own memory, of which there is a copy from before the call."""

    def __init__(self, parameter: Array, stored: Values, layout: str, fill: int) -> None:
        self.parameter = parameter
        self.array = lay_out(stored, layout, margin=_MARGIN, fill=fill)
        self._memory: Values = np.asarray(self.array.base)
        self._start = self.array.ctypes.data - self._memory.ctypes.data
        self._before = self._memory.copy()
        self._watch: WriteWatch | None = None

    def watch(self) -> None:
        """Also notices a write that changes nothing: other threads may be reading meanwhile."""
        self._watch = WriteWatch(self._memory)
        self._memory = self._watch.array
        self.array = self._view(self._memory)

    def verify(self, *, writable: bool) -> None:
        name, before = self.parameter.name, self._view(self._before)
        if not writable and before.tobytes() != self.array.tobytes():
            raise Fault(f"the kernel writes to its input {name}, which is not declared mut")
        before[...] = self.array
        if not np.array_equal(self._before, self._memory):
            stray = np.flatnonzero(self._before != self._memory) - self._start
            raise Fault(
                f"the kernel writes outside {name}: bytes {stray[0]} to {stray[-1]} from its "
                f"first element, where it has {self.array.nbytes} bytes"
            )
        if self._watch and self._watch.written():
            raise Fault(f"the kernel writes to its input {name}, though it restores the values")

    def _view(self, memory: Values) -> Values:
        like = self.array
        return np.ndarray(like.shape, like.dtype, memory, self._start, like.strides)


class Guards:
    """Calls a kernel with memory that the check owns, workspace included."""

    def __init__(self, kernel: Kernel) -> None:
        signature = kernel.signature
        outputs = tuple(dataclasses.replace(p, scratch=False) for p in signature.outputs)
        exposed = dataclasses.replace(signature, outputs=outputs)
        explain = functools.partial(native_error, kernel.name)
        self._plan = make_plan(kernel.name, exposed, kernel._resolve, explain)

    def run(self, case: Case, tolerance: Tolerance) -> list[Values]:
        """The results, which must not depend on what lies around the arrays or in the outputs."""
        runs = [self._call(case, fill) for fill in _FILLS]
        results = case.results
        for parameter, *stored in zip(results, *runs, strict=True):
            untouched = [_holds(array, fill) for array, fill in zip(stored, _FILLS, strict=True)]
            if count := np.count_nonzero(untouched[0] & untouched[1]):
                raise Fault(
                    f"the kernel leaves {count} of the {stored[0].size} stored elements of "
                    f"{parameter.name} unwritten"
                )
        second = [
            decode(a, case.specs[p.name].dtype) for p, a in zip(results, runs[1], strict=True)
        ]
        try:
            tolerance.compare(case, runs[0], second, "an equal call's")
        except Fault as fault:
            raise Fault(
                "the kernel reads outside its inputs, reads an output before writing it, or does "
                f"not repeat itself: {fault}"
            ) from None
        return runs[0]

    def check_batch(self, case: Case, tolerance: Tolerance) -> None:
        """Holds the kernel to `...`: a call on one item gives what the whole call gave for it."""
        batch = case.named.get(BATCH, ())
        if not batch or case.empty:
            return
        declared = (*case.signature.arrays, *case.signature.outputs)
        batched = {p.name for p in declared if p.group == BATCH}
        specs = {
            name: ArraySpec(spec.dtype, spec.shape[len(batch) * (name in batched) :])
            for name, spec in case.specs.items()
        }
        if any(spec.dtype.bits <= 4 and not spec.shape for spec in specs.values()):
            return  # One item is part of a byte.
        names = [p.name for p in case.results]
        stored = self._call(case, _FILLS[0])
        whole = [decode(a, specs[name].dtype) for name, a in zip(names, stored, strict=True)]
        items = list(np.ndindex(*batch))
        # The whole repeats one item. An item alone has no axis that repeats.
        layout = "contiguous" if case.layout == "broadcast" else case.layout
        for at in items[:: -max(1, len(items) // _MAX_SLICES)]:
            arrays = {i: a[(*at, ...)] for i, p, a in case.arrays() if p.name in batched}
            alone = dataclasses.replace(case.with_arrays(arrays), specs=specs, layout=layout)
            parts = [
                a[(*at, ...)] if n in batched else a for n, a in zip(names, whole, strict=True)
            ]
            try:
                tolerance.compare(alone, self._call(alone, _FILLS[0]), parts, "the whole call's")
            except Fault as fault:
                raise Fault(
                    f"the kernel breaks the promise of `...`, that items are independent: for "
                    f"item {list(at)} alone, {fault}. Declare `*s` if that is meant"
                ) from None

    def _call(self, case: Case, fill: int) -> list[Values]:
        def guard(parameter: Array, stored: Values) -> _Guarded:
            return _Guarded(parameter, stored, case.layout_of(parameter), fill)

        def raw(guarded: _Guarded) -> RawArray:
            return RawArray(guarded.array, case.specs[guarded.parameter.name].dtype)

        inputs = {i: guard(p, encode(a, case.specs[p.name].dtype)) for i, p, a in case.arrays()}
        made = [*filter(case.has, case.signature.outputs)]
        outputs = [guard(p, _filled(case.specs[p.name], fill)) for p in made]
        remaining, declared = map(raw, outputs), case.expansion.declared.outputs
        flat = [next(remaining) if case.has(p) else None for p in case.signature.outputs]
        nested = zip(declared, case.expansion.nest(declared, flat), strict=True)
        out = tuple(None if p.name in case.absent else arrays for p, arrays in nested)
        values: list[Any] = list(case.values)
        for index, guarded in inputs.items():
            if fill == _FILLS[-1] and not guarded.parameter.mut and watches_work():
                guarded.watch()
            values[index] = raw(guarded)
        if self._plan.call(BRIDGE, tuple(case.arguments(values)), {"out": out}) is NotImplemented:
            raise Fault("the call refuses arguments that fit its signature")
        for guarded in outputs:
            guarded.verify(writable=True)
        for guarded in inputs.values():
            guarded.verify(writable=guarded.parameter.mut)
        return [g.array.copy() for g in (*inputs.values(), *outputs) if g.parameter in case.results]


def _filled(spec: ArraySpec, fill: int) -> Values:
    stored = encode(np.zeros(spec.shape, spec.dtype.to("numpy")), spec.dtype)
    stored.reshape(-1).view(np.uint8)[:] = fill
    return stored


def _holds(array: Values, fill: int) -> Values:
    """For each element, whether all its bytes are `fill`."""
    by_element = array.reshape(-1).view(np.uint8).reshape(-1, array.itemsize)
    return np.asarray((by_element == fill).all(axis=1))
