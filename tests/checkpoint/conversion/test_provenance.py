"""A result says how it was made, in its headers and in its model card."""

import json

import pytest
from huggingface_hub import ModelCard
from safetensors import safe_open

import ferrule
from ferrule import checkpoint
from tests.checkpoint.support import LLAMA, layer, save

COMMIT = "0123456789abcdef" * 2 + "01234567"
BODY = "# Tiny\n\nCafé.\n\n---\n\nbase_model: in the text\n"


def model(folder, card=f"---\nlicense: mit\n---\n{BODY}", shards=1):
    save(folder, layer(), LLAMA, shards=shards)
    (folder / "README.md").write_bytes(card.encode())
    return folder


def snapshot(tmp_path):
    return tmp_path / "models--owner--tiny-v1.5" / "snapshots" / COMMIT


def histories(folder):
    files = sorted(folder.glob("*.safetensors"))
    return [json.loads(safe_open(file, "numpy").metadata()["ferrule"]) for file in files]


def test_every_shard_records_the_version_the_recipe_and_the_source(tmp_path):
    checkpoint.quantize(model(snapshot(tmp_path), shards=2), tmp_path / "out", "nvfp4")
    (job,), other = histories(tmp_path / "out")
    assert [job] == other
    assert (job["version"], job["recipe"], job["rule"]) == (ferrule.__version__, "nvfp4", "search")
    assert (job["source"], job["revision"]) == ("owner/tiny-v1.5", COMMIT)
    assert job["formats"] == {"nvfp4": 4}


@pytest.mark.parametrize(
    ("front", "others"),
    [
        ("", {}),
        ("---\n{}\n---\n", {}),
        ("---\r\nlicense: mit\r\nbase_model: old/one\r\n---\r\n", {"license": "mit"}),
        (
            "---\nbase_model:\n- a/b\n- c/d\nbase_model_relation: merge\ntags:\n- x\n---\n",
            {"tags": ["x"]},
        ),
    ],
)
def test_the_card_of_a_hub_model_names_it_as_the_base(front, others, tmp_path):
    checkpoint.quantize(model(snapshot(tmp_path), front + BODY), tmp_path / "out", "mxfp8")
    card = ModelCard.load(tmp_path / "out" / "README.md")
    base = {"base_model": "owner/tiny-v1.5", "base_model_relation": "quantized"}
    assert card.data.to_dict() == {**others, **base}
    assert card.text.startswith(BODY)
    assert f"Ferrule {ferrule.__version__} quantized `owner/tiny-v1.5`" in card.text
    assert "the recipe `mxfp8`" in card.text


def test_a_folder_is_recorded_by_its_name_alone(tmp_path):
    checkpoint.quantize(model(tmp_path / "tuned"), tmp_path / "out", "fp8")
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.to_dict() == {"license": "mit"} and "quantized `tuned`" in card.text
    assert str(tmp_path) not in card.content + str(histories(tmp_path / "out"))


def test_later_jobs_add_to_one_section(tmp_path):
    checkpoint.quantize(model(snapshot(tmp_path)), tmp_path / "a", "nvfp4")
    checkpoint.convert(tmp_path / "a", tmp_path / "b", "modelopt")
    checkpoint.dequantize(tmp_path / "b", tmp_path / "c")
    (jobs,) = histories(tmp_path / "c")
    assert [job["command"] for job in jobs] == ["quantize", "convert", "dequantize"]
    card = ModelCard.load(tmp_path / "c" / "README.md")
    assert card.data.base_model == "owner/tiny-v1.5"
    assert (card.text.count("## How this"), card.text.count("- Ferrule")) == (1, 3)


def test_overwriting_replaces_our_card_until_the_user_edits_it(tmp_path):
    source, card = model(tmp_path / "tiny"), tmp_path / "out" / "README.md"
    checkpoint.quantize(source, card.parent, "fp8")
    report = checkpoint.quantize(source, card.parent, "nvfp4", overwrite=True)
    assert "`nvfp4`" in card.read_text() and "`fp8`" not in card.read_text()
    assert "README" not in str(report.warnings)

    edited = card.read_text().replace("# Tiny", "# Tiny, by me")
    card.write_text(edited)
    report = checkpoint.quantize(source, card.parent, "mxfp4", overwrite=True)
    assert card.read_text() == edited and "README.md" in str(report.warnings)


@pytest.mark.parametrize(
    "entry",
    [
        "base_model:\n- a/b\n# The second.\n- c/d\n",
        "base_model:\n\n  - a/b\n\n  - c/d\n",
        "base_model:\r\n- a/b\r\n\r\n- c/d\r\n",
        '"base_model": [\n  a/b,\n  c/d\n]\n',
    ],
)
def test_no_item_of_the_old_base_model_is_left(entry, tmp_path):
    front = f"---\ntags:\n- x\n{entry}\n# Kept.\nlicense: mit\n---\n"

    checkpoint.quantize(model(snapshot(tmp_path), front + BODY), tmp_path / "out", "mxfp8")

    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert (card.data.tags, card.data.license) == (["x"], "mit")
    assert card.data.base_model == "owner/tiny-v1.5"
    assert "# Kept." in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(("relation", "kept"), [("quantized", None), ("finetune", "finetune")])
def test_a_dequantized_model_is_not_called_quantized(relation, kept, tmp_path):
    front = f"---\nbase_model_relation: {relation}\nbase_model: a/b\n---\n"
    checkpoint.quantize(model(tmp_path / "tuned", front + BODY), tmp_path / "q", "fp8")

    checkpoint.dequantize(tmp_path / "q", tmp_path / "plain")

    data = ModelCard.load(tmp_path / "plain" / "README.md").data
    assert (data.base_model, data.get("base_model_relation")) == ("a/b", kept)
