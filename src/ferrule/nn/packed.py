"""Modules whose weights stay packed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ferrule.nn import experts, forms
from ferrule.nn.converted import Converted, become
from ferrule.nn.parts import Packed, Part
from ferrule.nn.readonly import ReadOnly, refuse_write
from ferrule.quant.ops.linear import grouped_linear, linear
from ferrule.quant.quantized import Quantized
from ferrule.quant.recipes import Recipe
from ferrule.quant.spec import QuantizedSpec


class _Slot(NamedTuple):
    """A `Part` without its tensors: the names of their buffers, and the types that those hide."""

    spec: QuantizedSpec
    inputs: Recipe | None
    data: str
    scale: str
    tensor_scale: str
    input_scale: str
    data_dtype: torch.dtype
    scale_dtype: torch.dtype

    def part(self, buffers: Mapping[str, torch.Tensor]) -> Part:
        data, scale = buffers[self.data], buffers[self.scale]
        q = Quantized(
            self.spec,
            data.view(self.data_dtype),
            scale.view(self.scale_dtype),
            buffers[self.tensor_scale],
        )
        return Part(q, self.inputs, buffers[self.input_scale])

    @property
    def keys(self) -> tuple[str, ...]:
        return self.data, self.scale, self.tensor_scale, self.input_scale


class PackedModule(Converted):
    """Holds codes and scales as buffers, in place of some of a plain module's parameters.

    One-byte types are held as uint8, which every collective, file format and device can move.
    """

    _prefix = "Packed"
    _added = ("_slots", "_dtype")
    #: By the parameter's name: its parts, and whether it is transposed.
    _slots: dict[str, tuple[tuple[_Slot, ...], bool]]
    #: The type that the parameters would have.
    _dtype: torch.dtype

    @property
    def packed_names(self) -> list[str]:
        return [*self._slots]

    @property
    def packed_buffers(self) -> list[str]:
        return [key for slots, _ in self._slots.values() for slot in slots for key in slot.keys]

    def packed(self, name: str) -> Packed:
        slots, transposed = self._slots[name]
        return Packed(tuple([slot.part(self._buffers) for slot in slots]), transposed)

    def unpack(self, *, requires_grad: bool) -> None:
        """Makes it the plain module again."""
        values = {name: self.packed(name).dequantize(self._dtype) for name in self._slots}
        for key in self.packed_buffers:
            del self._buffers[key]
        self._restore()
        for name, value in values.items():
            self.register_parameter(name, nn.Parameter(value, requires_grad))

    def extra_repr(self) -> str:
        formats = {slot.spec.format.name for slots, _ in self._slots.values() for slot in slots}
        return ", ".join(filter(None, [super().extra_repr(), *sorted(formats)]))

    def _hold(self, name: str, weight: Packed) -> None:
        slots = []
        for number, (q, inputs, input_scale) in enumerate(weight.parts):
            stem = name if len(weight.parts) == 1 else f"{name}_{number}"
            leaves = ("codes", "scale", q._spec.tensor_scale_kind or "amax", "input_scale")
            keys = [f"{stem}_{leaf}" for leaf in leaves]
            tensors = (_plain(q.data), _plain(q.scale), q._tensor_scale, input_scale)
            for key, tensor in zip(keys, tensors, strict=True):
                self.register_buffer(key, tensor)
            slots.append(_Slot._make([q._spec, inputs, *keys, q.data.dtype, q.scale.dtype]))
        self._slots[name] = tuple(slots), weight.transposed

    def _parameter(self, name: str) -> torch.Tensor:
        """What other code gets when it asks for the parameter."""
        if name not in self._slots:
            if name not in self._parameters:
                raise AttributeError(name)
            return self._parameters[name]
        weight = self.packed(name)
        if torch.compiler.is_compiling():  # The compiler drops it if only its type is read.
            return weight.dequantize(self._dtype)
        like = torch.empty(weight.shape, dtype=self._dtype, device="meta")
        read = functools.partial(weight.dequantize, self._dtype)
        tensor = ReadOnly(like, weight.parts[0].q.data.device, read)
        tensor.packed, tensor._is_param = weight, True  # So that `get_parameter` returns it.
        return tensor

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_slots", ()):
            super().__setattr__(name, value)
        elif isinstance(value, ReadOnly) and hasattr(value, "packed"):  # Weights are being tied.
            self._hold(name, value.packed)
        else:
            refuse_write()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Moves codes and scales, and never casts them."""
        held = {key: t for key in self.packed_buffers if (t := self._buffers[key]) is not None}
        self._buffers.update(dict.fromkeys(held))
        try:
            super()._apply(fn, recurse)
            probe = fn(next(iter(held.values())).new_empty(0, dtype=self._dtype))
            self._dtype = probe.dtype
            for key, tensor in held.items():
                is_cast = fn(tensor.new_empty(0)).dtype != tensor.dtype
                held[key] = tensor.to(probe.device) if is_cast else fn(tensor)
        finally:
            self._buffers.update(held)
        return self


def parameter(name: str) -> property:
    """A class's attribute for a parameter that may be packed."""
    return property(lambda self: self._parameter(name))


class PackedLinear(PackedModule, nn.Linear):
    weight = parameter("weight")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        part = self._slots["weight"][0][0].part(self._buffers)
        q, inputs, input_scale = part
        if inputs is not None and input_scale is not None:
            input, inputs = part.prepared(input), None
        return linear(input, q, inputs, bias=self._parameters["bias"])


class PackedEmbedding(PackedModule, nn.Embedding):
    """Expands only the rows that are asked for, so each must have scales of its own."""

    weight = parameter("weight")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        slot, buffers, rows = self._slots["weight"][0][0], dict(self._buffers), input.reshape(-1)
        for key in (slot.data, slot.scale) if slot.spec.format.has_blocks else (slot.data,):
            buffers[key] = buffers[key].index_select(0, rows)
        values = slot.part(buffers).q.dequantize(self._dtype)
        return values.reshape(*input.shape, self.embedding_dim)


class _Experts(PackedModule):
    gate_up_proj, up_proj, down_proj = map(parameter, experts.STACKS)

    def _project(
        self, name: str, x: torch.Tensor, numbers: torch.Tensor, sizes: torch.Tensor
    ) -> torch.Tensor:
        if name not in self._slots:
            plain: torch.Tensor = super()._project(name, x, numbers, sizes)
            return plain
        products = []
        for part in self.packed(name).parts:
            if part.inputs is None or part.input_scale is None:
                products.append(grouped_linear(x, part.q, sizes, part.inputs))
            else:
                products.append(grouped_linear(part.prepared(x, numbers), part.q, sizes))
        return products[0] if len(products) == 1 else torch.cat(products, -1)


class PackedRoutedExperts(_Experts, experts.RoutedExperts):
    pass


class PackedLlama4Experts(_Experts, experts.Llama4Experts):
    pass


KINDS: dict[Any, type[PackedModule]] = {
    nn.Linear: PackedLinear,
    nn.Embedding: PackedEmbedding,
    experts.RoutedExperts: PackedRoutedExperts,
    experts.Llama4Experts: PackedLlama4Experts,
}


def pack(module: nn.Module, weights: Mapping[str, Packed]) -> None:
    """Replaces parameters of a module whose form is among the `KINDS`."""
    kind, keeps_forward = KINDS[forms.form_of(module)], forms.extends_forward(module)
    dtype = module._parameters[next(iter(weights))].dtype
    for name in weights:
        del module._parameters[name]
    become(module, kind, keeps_forward=keeps_forward)
    module._slots, module._dtype = {}, dtype
    for name, weight in weights.items():
        module._hold(name, weight)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
