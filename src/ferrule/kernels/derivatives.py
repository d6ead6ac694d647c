"""Applies a kernel's vjp and jvp to flat lists of arrays, and checks what they return."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ferrule.core.errors import Code, Error, ShapeError, SignatureError
from ferrule.kernels.adapter import Tensor
from ferrule.kernels.dispatch import Dispatcher
from ferrule.kernels.kernel import Kernel, Rule
from ferrule.signature.nesting import Nesting
from ferrule.signature.syntax import Array, Signature


def through_aux(label: str, output: str) -> Error:
    return Error(
        f"{label}: a derivative would pass through {output}, which is aux and has none; stop the "
        "gradient there, or declare it without aux and give its derivative",
        code=Code.UNIMPLEMENTED,
    )


class Derivatives(NamedTuple):
    """A call without its arrays. Those come in one list: the arguments', then the outputs'."""

    dispatch: Dispatcher
    kernel: Kernel
    #: One for each argument, with None for the arrays.
    scalars: Sequence[Any]
    inputs: Nesting
    outputs: Nesting
    #: As the framework gives them.
    shapes: Sequence[Sequence[Any]]

    @classmethod
    def of(
        cls, dispatch: Dispatcher, kernel: Kernel, values: Sequence[Any], outputs: Sequence[Any]
    ) -> Derivatives:
        signature = kernel.signature
        inputs, made = Nesting.of(signature.inputs, values), Nesting.of(signature.returned, outputs)
        scalars = [None if i in signature.array_positions else v for i, v in enumerate(values)]
        shapes = [array.shape for array in (*inputs.flatten(values), *made.flatten(outputs))]
        return cls(dispatch, kernel, scalars, inputs, made, shapes)

    @property
    def aux(self) -> dict[int, str]:
        """The names of the `aux` outputs, by their place among the outputs' arrays."""
        declared = (self.kernel.signature.returned[i] for i in self.outputs.positions)
        return {index: output.name for index, output in enumerate(declared) if output.aux}

    def needed_by(self, *rules: Rule | None) -> list[bool]:
        """For each array, whether one of the rules gets it."""
        signature = self.kernel.signature
        names = [signature.inputs[position].name for position in self.inputs.positions]
        names += [signature.returned[position].name for position in self.outputs.positions]
        return [any(rule and name in rule.saves for rule in rules) for name in names]

    def pull_back(
        self, rule: Rule | None, arrays: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> list[Tensor]:
        """A gradient or None for each of the arguments' arrays."""
        signature = self.kernel.signature
        if rule is None:
            raise self.kernel._no_gradient()
        nested = zip(signature.returned, self.outputs.nest(cotangents), strict=True)
        given = tuple(None if output.aux else cotangent for output, cotangent in nested)
        found = self._apply(rule, arrays, given)
        lengths = tuple(self.inputs.lengths[i] for i in signature.array_positions)
        return self._checked(found, "gradient", signature.arrays, Nesting(lengths), self.shapes)

    def push_forward(
        self, rule: Rule | None, arrays: Sequence[Tensor], tangents: Sequence[Tensor]
    ) -> list[Tensor]:
        """A tangent or None for each of the outputs' arrays."""
        signature = self.kernel.signature
        if rule is None:
            raise self.kernel._no_tangent()
        nested = self.inputs.nest(tangents)
        given = tuple(nested[position] for position in signature.array_positions)
        found = self._apply(rule, arrays, given)
        shapes = self.shapes[len(tangents) :]
        return self._checked(found, "tangent", signature.returned, self.outputs, shapes)

    def _apply(self, rule: Rule, arrays: Sequence[Tensor], given: tuple[Any, ...]) -> Any:
        signature, remaining = self.kernel.signature, iter(arrays)
        groups = (
            (signature.inputs, self.inputs.nest(remaining, self.scalars)),
            (signature.returned, self.outputs.nest(remaining)),
        )
        inputs, outputs = [
            tuple(
                None if isinstance(p, Array) and p.name not in rule.saves else value
                for p, value in zip(*group, strict=True)
            )
            for group in groups
        ]
        return rule.function(inputs, outputs, given)

    def _checked(
        self,
        found: Any,
        kind: str,
        parameters: Sequence[Array],
        nesting: Nesting,
        shapes: Sequence[Sequence[Any]],
    ) -> list[Tensor]:
        signature = self.kernel.signature
        arrays = nesting.flatten(_one_each(signature, found, kind, parameters, nesting))
        for index, position in enumerate(nesting.positions):
            if arrays[index] is None:
                continue
            name = f"the {kind} of {parameters[position].name}"
            arrays[index] = self.dispatch.accept(signature, name, arrays[index])
            expected, actual = tuple(shapes[index]), tuple(arrays[index].shape)
            if expected != actual:
                raise ShapeError(
                    f"{signature.short_name}: shape of {name} is expected to be {expected}, "
                    f"but got {actual}"
                )
        return arrays


def _one_each(
    signature: Signature, found: Any, kind: str, parameters: Sequence[Array], nesting: Nesting
) -> Sequence[Any]:
    rule, each = ("vjp", "array argument") if kind == "gradient" else ("jvp", "output")
    what = f"{signature.short_name}: the {rule} is expected to return"
    is_one_list = len(parameters) == 1 and parameters[0].is_list and isinstance(found, list)
    found = found if isinstance(found, tuple | list) and not is_one_list else (found,)
    if len(found) != len(parameters):
        raise SignatureError(
            f"{what} {len(parameters)} {kind}s, one per {each}, but returned {len(found)}"
        )
    for parameter, length, one in zip(parameters, nesting.lengths, found, strict=True):
        is_checked = parameter.is_list and length is not None and one is not None
        if is_checked and not (isinstance(one, tuple | list) and len(one) == length):
            raise SignatureError(f"{what} a list of {length} {kind}s for {parameter.name}")
    checked: Sequence[Any] = found
    return checked
