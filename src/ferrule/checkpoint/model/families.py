"""What each tensor is to a loader, told from its name and the config alone."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ferrule.checkpoint.files.configs import text_config
from ferrule.checkpoint.files.json_io import Json
from ferrule.core.dtypes import DType
from ferrule.quant.formats import FLOAT_TYPES


class Role(enum.Enum):
    """The value is the reason to leave such a tensor as it is."""

    LINEAR = ""
    OTHER = "not the weight of a linear layer"
    EMBEDDING = "an embedding, whose scales loaders ignore"
    CONV1D = "a Conv1D, which is not a linear layer: loaders ignore its scales"
    TIED_HEAD = "the output layer, tied to the embedding"
    HEAD = "an output layer, or outside the repeated layers"
    ROUTER = "a router, where a small error picks another expert"
    TOWER = "in the vision or audio encoder, which servers expect unquantized"
    STACKED = "experts stacked in one tensor, which loaders expect unquantized"

    @property
    def is_misread(self) -> bool:
        """Whether a loader takes the bare codes for values."""
        return self in (Role.EMBEDDING, Role.CONV1D, Role.TIED_HEAD)


#: Matches a module with no layer number in its name, in the syntax that loaders use too.
OUTSIDE_LAYERS = r"(?!(.*\.)?\d+\.)"

_EMBEDDING = re.compile(
    r"\w*emb(ed(d?ings?)?)?(_(?!proj|out|fc|linear)\w+)?|shared|w[tp]e|\w*(attention|position)_bias"
    r"|\w*_tokens?|codebook|position_encoding|query_feat|reference_points"
)
_HEAD = re.compile(r"\w*head|output|embed_out|classifier|score")
_DRAFT_HEAD = re.compile(r".*\.(eh_proj|shared_head\.head)")
_ROUTER = re.compile(r"(.*\.)?((\w+_)?router(_\w+)?(\..*)?|gate(\.wg)?|shared_expert_gate)")
_TOWER = re.compile(r"(.*\.)?(visual|(vision|audio)(_\w+)?|multi_modal_projector|mm_projector)\..*")
_EXPERT = re.compile(r"(.*\.)?experts\.\d+\..*")
_STACKED = re.compile(r"(.*\.)?(gate_up_proj|down_proj)")
_EXPERT_STACK = re.compile(r"experts|\.(in|out)put_linear\.weight$")
_CONV1D_LEAVES = ("c_attn", "q_attn", "c_proj", "c_fc")
_CONV1D_FAMILIES = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
# Siblings that a server joins into one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wi_0", "wi_1"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("wq_a", "wkv_a_with_mqa", "wkv_a"),
)
_FUSED_NAMES = {leaf: "+".join(leaves) for leaves in _FUSED for leaf in leaves}
_FOLLOWED = {leaf for leaves in _FUSED for leaf in leaves[:-1]}


class Architecture:
    def __init__(self, config: Json, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._config = config
        self._shapes = shapes
        #: None where no config names a model, so that no loader's limits apply.
        self.family = str(config["model_type"]) if config.get("model_type") else None
        #: Those of its parts too, such as a vision encoder's.
        self.families = frozenset(_families(config))
        self.is_layered = self.family is not None and any(
            len(shape) > 1 and not re.match(OUTSIDE_LAYERS, name.removesuffix(".weight"))
            for name, shape in shapes.items()
        )
        self._has_conv1d = not _CONV1D_FAMILIES.isdisjoint(self.families) or any(
            name.endswith("c_attn.weight") and len(shape) == 2 and shape[1] == 3 * shape[0]
            for name, shape in shapes.items()
        )

    @property
    def dtype(self) -> DType | None:
        """The type that a loader computes in."""
        declared = self._config.get("dtype") or self._config.get("torch_dtype")
        return next((element for element in FLOAT_TYPES if element.name == declared), None)

    @property
    def hidden_size(self) -> int | None:
        size = text_config(self._config).get("hidden_size")
        return size if isinstance(size, int) else None

    def including(self, shapes: Mapping[str, tuple[int, ...]]) -> Architecture:
        return Architecture(self._config, {**self._shapes, **shapes})

    @property
    def has_head(self) -> bool:
        """Whether the loaded model has a linear `lm_head`, stored or not."""
        return "ForCausalLM" in str(self._config.get("architectures"))

    def role(self, name: str) -> Role:
        shape = self._shapes[name]
        if len(shape) == 3 and (_EXPERT_STACK.search(name) or _STACKED.fullmatch(name)):
            return Role.STACKED
        module, _, parameter = name.rpartition(".")
        leaf = module.rpartition(".")[2]
        if len(shape) != 2 or parameter != "weight" or "norm" in leaf.lower():
            return Role.OTHER
        if self._has_conv1d and leaf in _CONV1D_LEAVES:
            return Role.CONV1D
        if leaf == "lm_head" and self._config.get("tie_word_embeddings"):
            return Role.TIED_HEAD
        # A list of embeddings has a number for its last name.
        if _EMBEDDING.fullmatch(module.rstrip(".0123456789").rpartition(".")[2]):
            return Role.EMBEDDING
        if _ROUTER.fullmatch(module):
            return Role.ROUTER
        if _TOWER.fullmatch(module):
            return Role.TOWER
        if _DRAFT_HEAD.fullmatch(module):
            return Role.HEAD
        if re.match(OUTSIDE_LAYERS, module) and (self.is_layered or _HEAD.fullmatch(leaf)):
            return Role.HEAD
        return Role.LINEAR

    def is_transposed_stack(self, name: str) -> bool:
        """Whether it is gpt-oss's `[experts, in, out]`."""
        is_stack = len(self._shapes[name]) == 3 and bool(_STACKED.fullmatch(name))
        return is_stack and self.family in (None, "gpt_oss")


def is_expert(module: str) -> bool:
    """Whether it is one expert's layer, which transformers stacks with the others as it loads."""
    return bool(_EXPERT.fullmatch(module))


def expert_layer(module: str) -> str:
    """The name that the experts of one layer begin with."""
    return module[: module.rfind("experts.")] + "experts"


def stack_layer(module: str) -> str:
    """What loaders call the layer that holds a stack of experts, whatever its name on disk."""
    return module.rpartition(".")[0].removesuffix(".experts") + ".experts"


def fused_group(module: str) -> str:
    """A name that the modules which a server fuses have in common."""
    parent, dot, leaf = module.rpartition(".")
    return parent + dot + _FUSED_NAMES.get(leaf, leaf)


def loading_unit(module: str) -> str:
    """A name for all the modules that a server loads with one scheme."""
    return expert_layer(module) if is_expert(module) else fused_group(module)


def is_followed_when_fused(module: str) -> bool:
    """Whether a server puts the rows of a sibling after this module's."""
    return module.rpartition(".")[2] in _FOLLOWED


def _families(config: Any) -> Iterator[str]:
    if isinstance(config, dict):
        yield str(config.get("model_type"))
        for part in config.values():
            yield from _families(part)
