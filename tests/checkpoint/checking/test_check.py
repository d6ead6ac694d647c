"""Each fault that `check` promises to find, put into an otherwise sound checkpoint."""

import json
import math
from html.parser import HTMLParser

import ml_dtypes
import numpy as np
import pytest

from ferrule import checkpoint
from ferrule.checkpoint.model import tiles
from tests.checkpoint.support import (
    BF16,
    E4M3,
    EMBEDDING,
    LLAMA,
    NORM,
    UP,
    K,
    Q,
    V,
    config_of,
    decode,
    layer,
    load,
    noise,
    save,
    snr,
)


class Subject:
    """A quantized checkpoint, open for damage."""

    def __init__(self, folder, recipe, dialect="compressed-tensors", tensors=None):
        self.original = save(folder / "original", tensors or layer(), LLAMA)
        self.folder = folder / "quantized"
        checkpoint.quantize(self.original, self.folder, recipe, dialect=dialect)
        self.tensors, self.config = load(self.folder), config_of(self.folder)

    def check(self, *, against=False):
        save(self.folder, self.tensors, self.config)
        return checkpoint.check(self.folder, self.original if against else None)

    def errors(self, *, against=False):
        report = self.check(against=against)
        assert not report.ok
        return "\n".join(str(f) for f in report.findings if f.severity == "error")


@pytest.mark.parametrize(
    ("recipe", "byte"), [("mxfp8", 0xFF), ("mxfp4", 0xFF), ("nvfp4", 0x7F), ("nvfp4", 0xFF)]
)
def test_a_scale_byte_that_means_nan_is_located(tmp_path, monkeypatch, recipe, byte):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 1024)
    subject = Subject(tmp_path, recipe)
    subject.tensors[f"{UP}_scale"].view(np.uint8)[200, 3] = byte

    assert subject.errors() == f"{UP}_scale holds NaN at [200, 3]"


@pytest.mark.parametrize(
    ("recipe", "name", "index", "value", "message"),
    [
        ("fp8-block", f"{UP}_scale", (1, 0), np.inf, "holds inf at [1, 0]"),
        ("fp8-channel", f"{UP}_scale", (9, 0), -2, "holds -2 at [9, 0]"),
        ("nvfp4", f"{UP}_global_scale", 0, 0, "is 0, and must be positive and finite"),
        ("nvfp4", f"{UP}_global_scale", 0, np.nan, "is NaN, and must be positive and finite"),
        ("fp8", UP, (3, 4), np.nan, "holds NaN at [3, 4]"),
        ("fp8", EMBEDDING, (2, 5), np.nan, "holds NaN at [2, 5]"),
    ],
)
@pytest.mark.parametrize("against", [False, True])
def test_impossible_numbers_are_located(tmp_path, against, recipe, name, index, value, message):
    subject = Subject(tmp_path, recipe)
    subject.tensors[name][index] = value

    assert subject.errors(against=against) == f"{name} {message}"


def test_a_mask_of_infinities_is_no_fault(tmp_path):
    subject = Subject(tmp_path, "fp8", tensors={**layer(), "mask": np.float32([0, -np.inf])})

    assert subject.check(against=True).findings == ()


@pytest.mark.parametrize(
    ("recipe", "dialect", "suffix"),
    [
        ("nvfp4", "compressed-tensors", "_global_scale"),
        ("nvfp4", "modelopt", "_scale_2"),
        ("fp8-block", "fp8", "_scale_inv"),
        ("fp8", "compressed-tensors", "_scale"),
    ],
)
@pytest.mark.parametrize("against", [False, True])
def test_an_inverted_scale_is_found(tmp_path, recipe, dialect, suffix, against):
    subject = Subject(tmp_path, recipe, dialect)
    subject.tensors[UP + suffix] = np.asarray(1 / subject.tensors[UP + suffix])

    assert subject.errors(against=against).startswith(f"{UP}{suffix} looks inverted")


def test_all_missing_and_misshapen_scales_are_listed(tmp_path):
    subject = Subject(tmp_path, "nvfp4")
    del subject.tensors[f"{Q}_scale"], subject.tensors[f"{K}_global_scale"]
    subject.tensors[f"{V}_scale"] = subject.tensors[f"{V}_scale"].T

    errors = subject.errors(against=True).splitlines()

    assert sorted(errors) == [
        f"{K}_packed is missing its global scale, {K}_global_scale",
        f"{Q}_packed is missing its scale, {Q}_scale",
        f"{V}_packed has the float8_e4m3fn scale {V}_scale of shape [8, 64]; "
        "nvfp4 for [64, 128] needs float8_e4m3fn of shape [64, 8]",
    ]


def test_fused_weights_with_different_global_scales(tmp_path):
    subject = Subject(tmp_path, "nvfp4")
    subject.tensors[f"{V}_global_scale"] *= 1.01

    (finding,) = subject.check().findings

    assert (finding.severity, finding.kind, finding.tensor) == (
        "error",
        "fused",
        f"{V}_global_scale",
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda c: c["quantization_config"]["ignore"].append("re:.*up_proj"),
            "calls it unquantized",
        ),
        (lambda c: c["quantization_config"].update(ignore=[]), "lm_head.weight is not quantized"),
        (lambda c: c.pop("quantization_config"), "has no quantization_config"),
        (
            lambda c: c.update(quantization_config={"quant_method": "fp8"}),
            "needs float32 of shape",
        ),
        (lambda c: c.update(quantization_config={"quant_method": "modelopt"}), "config says nvfp4"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors(tmp_path, change, message):
    subject = Subject(tmp_path, "mxfp8")
    change(subject.config)

    assert message in subject.errors()


def test_a_plain_weight_that_the_config_calls_quantized(tmp_path):
    subject = Subject(tmp_path, "mxfp8")
    subject.tensors[UP] = layer()[UP]
    del subject.tensors[f"{UP}_scale"]

    assert subject.errors() == f"{UP} is bfloat16, but the config says mxfp8"


def test_mx_scales_typed_e8m0(tmp_path):
    subject = Subject(tmp_path, "mxfp8")
    subject.tensors[f"{Q}_scale"] = subject.tensors[f"{Q}_scale"].view(ml_dtypes.float8_e8m0fnu)

    assert subject.errors().startswith(f"{Q}_scale is typed F8_E8M0")


@pytest.mark.parametrize(
    ("name", "config", "word"),
    [
        ("h.0.mlp.c_fc.weight", {"model_type": "gpt2"}, "Conv1D"),
        (EMBEDDING, {}, "embedding"),
        ("lm_head.weight", {"tie_word_embeddings": True}, "tied"),
    ],
)
def test_quantized_weights_that_loaders_misread(tmp_path, name, config, word):
    subject = Subject(tmp_path, "fp8")
    subject.tensors |= {name: noise(32, 64, dtype=E4M3), f"{name}_scale": np.float32([0.1])}
    subject.config |= config

    assert any(f.tensor == name and word in f.message for f in subject.check().findings)


def test_an_index_that_disagrees_with_the_shards(tmp_path):
    folder = save(tmp_path / "model", layer(), shards=2)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    files = index["weight_map"]
    files |= {Q: files[K], "ghost": files.pop(V)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    report = checkpoint.check(folder)

    assert not report.ok
    assert {(f.kind, f.tensor) for f in report.findings} == {("index", n) for n in (Q, V, "ghost")}


def test_swapped_nibbles_show_only_against_the_original(tmp_path):
    subject = Subject(tmp_path, "mxfp4")
    packed = subject.tensors[f"{K}_packed"]
    packed[:] = packed << 4 | packed >> 4

    assert subject.check().ok
    assert subject.errors(against=True).endswith("its nibbles are swapped")
    assert subject.check(against=True).tensors[0].name == K


def test_tensors_come_worst_first_with_their_true_ratios(tmp_path):
    subject = Subject(tmp_path, "nvfp4")

    tensors = subject.check(against=True).tensors

    expected = sorted((snr(layer()[n], decode(subject.tensors, n)), n) for n in (Q, K, V, UP))
    assert [(pytest.approx(t.snr_db, abs=1e-3), t.name) for t in tensors[:4]] == expected
    assert [t.snr_db for t in tensors[4:]] == [math.inf] * 2


def test_tensors_that_are_lost_reshaped_or_replaced(tmp_path):
    subject = Subject(tmp_path, "fp8", tensors={**layer(), "bias": noise(8)})
    del subject.tensors[NORM]
    subject.tensors |= {EMBEDDING: noise(41, 128), "bias": np.zeros(8, BF16)}

    assert subject.errors(against=True).splitlines() == [
        "bias is far from the original, with a signal-to-noise of 0.0 dB",
        f"{EMBEDDING} has shape [41, 128], and in the original [40, 128]",
        f"{NORM} is in the original, but missing here",
    ]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.append(dict(attributes))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_page_has_a_heat_map_and_shows_names_as_text(tmp_path):
    hostile = 'model.layers.1."><script>alert(1)</script><img src=x>\x1b.weight'
    tensors = {**layer(), hostile: noise(32, 32)}
    subject = Subject(tmp_path, "mxfp4", tensors=tensors)
    subject.tensors[f"{K}_scale"] += 3

    page = Page(subject.check(against=True).to_html())

    assert page.tags.isdisjoint({"script", "img", "link"})
    assert not any({"src", "href"} & attributes.keys() for attributes in page.attributes)
    assert hostile.replace("\x1b", "\\x1b") in page.texts
    assert {"model.layers.0", "model.layers.1", "self_attn.q_proj"} <= {*page.texts}
    colours = {cell["title"]: cell["style"] for cell in page.attributes if "title" in cell}
    assert len(colours) == 5
    assert "hsl(0 " in colours[K]
    assert "hsl(0 " not in colours[Q]


def test_integers_that_were_cast_to_floats_differ_from_the_original(tmp_path):
    ids = np.arange(25000, 26024)
    original = save(tmp_path / "original", {"position_ids": ids})
    cast = save(tmp_path / "cast", {"position_ids": ids.astype(np.float16)})
    (finding,) = checkpoint.check(cast, against=original).findings
    assert "differs from the original in 960 of its values" in finding.message


def test_an_infinity_that_only_the_original_has_is_found(tmp_path):
    weight = noise(32, 32)
    checkpoint.quantize(save(tmp_path / "finite", {UP: weight}), tmp_path / "out", "fp8")
    weight[3, 4] = np.inf
    report = checkpoint.check(tmp_path / "out", against=save(tmp_path / "original", {UP: weight}))
    assert "at [3, 4], unlike the original" in report.findings[0].message
