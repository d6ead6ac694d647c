"""The converter and the library give the same bits for the same recipe."""

import numpy as np
import pytest

import ferrule
from ferrule import checkpoint, recipes
from ferrule.checkpoint.conversion.defaults import RULES
from ferrule.checkpoint.model import tiles
from tests.checkpoint.support import BF16, LLAMA, RECIPES, load, noise, save
from tests.quant.vectors import assert_same_bits
from tests.support import ROOT

DOWN = "model.layers.0.mlp.down_proj.weight"
SEARCH = recipes.Blockwise("e4m3", (1, None), pow2=False, rule="search", scale_dtype="bfloat16")
OBJECTS = [
    *(recipes.PRESETS[name] for name in RECIPES),
    SEARCH,
    recipes.Current("e4m3", pow2=True),
    recipes.Blockwise("e4m3", (128, 128)),
    recipes.MX("e2m1", "floor"),
    recipes.NVFP4(rule="search"),
]


def assert_writes_the_codes_of(recipe, given, weight, folder):
    source = save(folder / "source", {DOWN: weight}, LLAMA)
    checkpoint.quantize(source, folder / "result", given)
    stored, q = load(folder / "result"), ferrule.quantize(weight, recipe)
    codes = stored.get(f"{DOWN}_packed", stored.get(DOWN))
    assert_same_bits(codes.view(np.uint8), q.data.view(np.uint8), "codes")
    assert stored[f"{DOWN}_scale"].tobytes() == q.block_scales().tobytes()


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("recipe", OBJECTS, ids=repr)
def test_a_recipe_object_gives_the_librarys_codes(recipe, dtype, tmp_path):
    weight = noise(1280, 1024, dtype=dtype)
    assert weight.size > tiles.TILE_ELEMENTS
    assert_writes_the_codes_of(recipe, recipe, weight, tmp_path)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("fp8", recipes.Current("e4m3", scale_dtype="bfloat16")),
        ("fp8-channel", SEARCH),
        ("fp8-block", recipes.Blockwise("e4m3", (128, 128), pow2=False, scale_dtype="bfloat16")),
        ("mxfp8", recipes.MX("e4m3")),
        ("mxfp4", recipes.MX("e2m1", "threshold")),
        ("nvfp4", recipes.NVFP4(rule="search")),
    ],
)
def test_a_name_means_the_recipe_that_the_docs_give(name, recipe, tmp_path):
    assert_writes_the_codes_of(recipe, name, noise(256, 384), tmp_path)


def test_the_docs_list_the_rules_of_the_code():
    rows = (ROOT / "docs" / "checkpoints.md").read_text().splitlines()
    for format, rules in RULES.items():
        row = next(row for row in rows if row.startswith(f"| `{format.name}` |"))
        assert row.split("|")[4].strip() == ", ".join(f"`{rule}`" for rule in rules)


@pytest.mark.parametrize(
    ("recipe", "options", "words"),
    [
        (recipes.Delayed("e4m3"), {}, "needs the maxima of earlier tensors"),
        (recipes.MX("e2m1"), {"rule": "floor"}, "has its own rule"),
        (recipes.MX("e2m3"), {}, "dialect holds .*, and not mxfp6"),
        (recipes.Cast("e4m3"), {}, "without scales"),
    ],
)
def test_a_recipe_that_no_checkpoint_can_hold_is_refused(recipe, options, words, tmp_path):
    source = save(tmp_path / "source", {DOWN: noise(128, 128)}, LLAMA)
    with pytest.raises(ferrule.CheckpointError, match=words):
        checkpoint.quantize(source, tmp_path / "result", recipe, **options)
    assert not (tmp_path / "result").exists()


@pytest.mark.parametrize("block", [(1, None), (128, 128)])
def test_the_report_names_a_search(block, tmp_path):
    source = save(tmp_path / "source", {DOWN: noise(128, 128)}, LLAMA)
    recipe = recipes.Blockwise("e4m3", block, pow2=False, rule="search")
    assert checkpoint.quantize(source, tmp_path / "result", recipe).rule == "search"
