"""What transformers' modules of stacked experts compute. Subclasses replace the products."""

from __future__ import annotations

import torch
from torch import nn

from ferrule.nn.converted import plain_class

STACKS = ("gate_up_proj", "up_proj", "down_proj")


class _Experts(nn.Module):
    def _project(
        self, name: str, x: torch.Tensor, experts: torch.Tensor, sizes: torch.Tensor
    ) -> torch.Tensor:
        """The rows of `x` are sorted by their `experts`, and each of those has `sizes` of them."""
        stack = self._parameters[name]
        pairs = zip(
            x.split(sizes.tolist()), stack if is_transposed(self) else stack.mT, strict=True
        )
        return torch.cat([rows @ matrix for rows, matrix in pairs])


class RoutedExperts(_Experts):
    """For every class of transformers' experts interface, whose flags say what it computes."""

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        tokens, top_k = top_k_index.shape
        experts, order = top_k_index.reshape(-1).sort(stable=True)
        # Unlike bincount's, this size does not depend on the values.
        sizes = experts.new_zeros(self.num_experts).index_add_(0, experts, torch.ones_like(experts))

        def project(name: str, x: torch.Tensor) -> torch.Tensor:
            y = self._project(name, x, experts, sizes)
            return y + getattr(self, f"{name}_bias")[experts] if self.has_bias else y

        x = hidden_states[order // top_k]
        if self.has_gate:
            x = self._apply_gate(project("gate_up_proj", x))
        else:
            x = self.act_fn(project("up_proj", x))
        x = project("down_proj", x)
        if getattr(self, "has_post_expert_norm", False):  # Older versions have no such flag.
            x = self._apply_post_expert_norm(x, experts)
        x = x[order.argsort()].view(tokens, top_k, x.shape[-1])
        return (x * top_k_weights.reshape(tokens, top_k, 1)).sum(1).to(hidden_states.dtype)


class Llama4Experts(_Experts):
    """Each expert gets a row for every token, which is zero unless the token was routed to it."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        x = hidden_states.reshape(-1, self.hidden_size)
        tokens = x.shape[0] // self.num_experts
        numbers = torch.arange(self.num_experts, device=x.device)
        experts, sizes = numbers.repeat_interleave(tokens), torch.full_like(numbers, tokens)
        gate, up = self._project("gate_up_proj", x, experts, sizes).chunk(2, -1)
        return self._project("down_proj", up * self.act_fn(gate), experts, sizes)


def form_of(module: nn.Module) -> type[nn.Module] | None:
    if _is_llama4(module):
        return Llama4Experts
    return RoutedExperts if hasattr(module, "has_gate") and hasattr(module, "_apply_gate") else None


def is_transposed(module: nn.Module) -> bool:
    """Whether its plain stacks are `[experts, in, out]`."""
    return _is_llama4(module) or bool(module.is_transposed)


def is_interleaved(module: nn.Module) -> bool:
    """Whether the rows of the gate and of the up projection alternate, as in gpt-oss."""
    return not getattr(module, "is_concatenated", True)


def projections(module: nn.Module, stack: str) -> tuple[str, ...]:
    """The weights whose rows follow each other in each matrix of a stack."""
    is_joined = stack == "gate_up_proj" and not is_interleaved(module)
    return ("gate_proj", "up_proj") if is_joined else (stack,)


def _is_llama4(module: nn.Module) -> bool:
    return plain_class(module).__name__ == "Llama4TextExperts"
