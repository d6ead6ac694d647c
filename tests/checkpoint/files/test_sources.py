"""Folders as people have them, and files that nobody should trust."""

import contextlib
import json
import pickle
import zipfile

import pytest

from ferrule import CheckpointError, Code, checkpoint
from tests.checkpoint.support import (
    LLAMA,
    Q,
    contents,
    file_bytes,
    layer,
    load,
    noise,
    save,
    save_file,
    without_history,
)

INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source", layer(), LLAMA, shards=2)


@pytest.fixture
def expected(tmp_path, source):
    return converted(source, tmp_path / "expected")


def converted(source, out):
    checkpoint.quantize(source, out, "nvfp4")
    return without_history(contents(out))


def test_a_hub_cache_of_links_is_read_by_path(tmp_path, source):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).write_text("{}")
    expected = converted(source, tmp_path / "expected")
    repository = tmp_path / "hub" / "models--someone--tiny"
    snapshot = repository / "snapshots" / "abc"
    for folder in (snapshot, repository / "blobs"):
        folder.mkdir(parents=True)
    for number, path in enumerate([*source.iterdir()]):
        path.rename(repository / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")

    assert converted(snapshot, tmp_path / "by path") == expected
    assert not any(path.is_symlink() for path in (tmp_path / "by path").iterdir())


def test_spaces_accents_and_brackets_in_paths(tmp_path, source, expected):
    moved = source.rename(tmp_path / "mes modèles [v2]")

    assert converted(str(moved), tmp_path / "résultat 1" / "größe *") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_json_as_windows_saves_it(tmp_path, source, expected, name, encoding):
    text = json.dumps(json.loads((source / name).read_text()), indent=2)
    (source / name).write_text(text, encoding=encoding, newline="\r\n")

    assert converted(source, tmp_path / "out") == expected


@pytest.mark.parametrize("staleness", ["absent", "wrong", "renamed", "partial"])
def test_the_shards_outrank_a_stale_index(tmp_path, source, expected, staleness):
    files = json.loads((source / INDEX).read_text())["weight_map"]
    stale = {
        "wrong": dict(zip(files, reversed(files.values()), strict=True)),
        "renamed": dict.fromkeys(files, "model-00001-of-00007.safetensors"),
        "partial": {Q: files[Q]},
    }
    (source / INDEX).unlink()
    if staleness in stale:
        (source / INDEX).write_text(json.dumps({"weight_map": stale[staleness]}))

    report = checkpoint.quantize(source, tmp_path / "out", "nvfp4")

    assert without_history(contents(tmp_path / "out")) == expected
    assert any("stale" in warning for warning in report.warnings) == (staleness in stale)


def test_a_single_file_outranks_shards_as_it_does_in_transformers(tmp_path, source):
    save_file(source / "model.safetensors", {Q: noise(32, 32)})

    report = checkpoint.quantize(source, tmp_path / "out", "fp8")

    assert sorted(contents(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert load(tmp_path / "out")[Q].shape == (32, 32)
    assert "not the shards" in report.warnings[0]


def test_a_lone_file_brings_none_of_its_neighbours(tmp_path):
    (tmp_path / "taxes.txt").write_text("private")
    checkpoint.quantize(save_file(tmp_path / "w.safetensors", layer()), tmp_path / "out", "fp8")

    assert sorted(contents(tmp_path / "out")) == ["config.json", "model.safetensors"]


def test_companions_come_along_and_other_weights_do_not(tmp_path, source):
    wanted = ["tokenizer.json", "LICENSE", "modeling_x.py", "1_Pooling/config.json"]
    for name in [*wanted, "pytorch_model.bin", "onnx/model.onnx", ".git/HEAD"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)

    report = checkpoint.quantize(source, tmp_path / "out", "fp8")

    others = {n: text for n, text in contents(tmp_path / "out").items() if "safetensors" not in n}
    assert others.pop("config.json")
    assert others == {name: name.encode() for name in wanted}
    assert "onnx/, pytorch_model.bin" in report.warnings[0]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("zipped", [False, True])
def test_a_pickle_is_named_and_never_loaded(tmp_path, zipped):
    path, content = tmp_path / "pytorch_model.bin", pickle.dumps(Trap(tmp_path / "ran"))
    path.write_bytes(content)
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", content)

    for location in (path, tmp_path):
        with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is .*pickle"):
            checkpoint.check(location)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model-00002-of-00002.safetensors", lambda _: POINTER, "is a Git LFS pointer"),
        ("model-00002-of-00002.safetensors", lambda _: b"GGUF\3\0\0\0" * 4, "is a GGUF file"),
        ("model-00002-of-00002.safetensors", lambda _: b"<!DOCTYPE html>", "is a web page"),
        ("model-00002-of-00002.safetensors", lambda content: content[:-1], "is truncated"),
        ("model-00002-of-00002.safetensors", lambda content: content[:40], "is truncated"),
        ("model-00002-of-00002.safetensors", lambda _: b"", "is truncated: it is empty"),
        ("model-00002-of-00002.safetensors", None, "is missing"),
        ("tokenizer.json", lambda _: POINTER, "is a Git LFS pointer"),
        ("config.json", lambda content: content[:-1], "is not valid JSON"),
        ("config.json", lambda _: b"[]", "is not a JSON object"),
        (INDEX, lambda _: b'{"weight_map": {"a": 1}}', "has no weight_map"),
        (INDEX, lambda _: b"[" * 100_000, "is nested"),
    ],
)
def test_a_damaged_file_is_named_for_what_it_is(tmp_path, source, name, damage, message):
    (source / name).touch()
    content = (source / name).read_bytes()
    (source / name).unlink()
    if damage:
        (source / name).write_bytes(damage(content))

    with pytest.raises(CheckpointError, match=f"{name} {message}"):
        checkpoint.quantize(source, tmp_path / "out", "fp8")

    assert [*tmp_path.iterdir()] == [source]


def test_a_source_that_does_not_exist(tmp_path):
    with pytest.raises(CheckpointError, match="absent does not exist") as caught:
        checkpoint.check(tmp_path / "absent")

    assert caught.value.code == Code.NOT_FOUND


@pytest.mark.parametrize(
    "name", ["../outside.safetensors", "a/../../b", "..\\b", "{}/b", "", "a\0"]
)
def test_shard_names_that_leave_the_folder(tmp_path, source, name):
    save_file(tmp_path / "outside.safetensors", layer())
    (source / INDEX).write_text(json.dumps({"weight_map": {Q: name.format(tmp_path)}}))

    with pytest.raises(CheckpointError, match="outside the folder"):
        checkpoint.open(source)


def corruptions(node):
    """Copies of a JSON value, each with one part replaced by something of another kind."""
    yield from (None, -1, 2**70, "re:(", "\ud800", [], [[]], {"a": {}})
    parts = (
        node.items() if isinstance(node, dict) else enumerate(node) if type(node) is list else ()
    )
    for key, part in parts:
        for replacement in corruptions(part):
            copy = node.copy()
            copy[key] = replacement
            yield copy


@pytest.mark.parametrize(
    ("recipe", "dialect"),
    [("fp8-block", "compressed-tensors"), ("mxfp8", "mxfp8"), ("nvfp4", "modelopt")],
)
def test_no_value_in_a_config_gives_another_kind_of_error(tmp_path, recipe, dialect):
    folder = tmp_path / "quantized"
    source = save(tmp_path / "source", {Q: noise(32, 32)}, LLAMA)
    checkpoint.quantize(source, folder, recipe, dialect=dialect)
    outcomes = []

    for config in corruptions(json.loads((folder / "config.json").read_text())):
        (folder / "config.json").unlink()
        (folder / "config.json").write_text(json.dumps(config))
        with contextlib.suppress(CheckpointError):
            outcomes.append(checkpoint.check(folder).ok)
            checkpoint.convert(folder, tmp_path / "out", "compressed-tensors", dry_run=True)

    assert any(outcomes)


def entry(shape=(4,), offsets=(0, 4), dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


HEADERS = {
    "overlap": file_bytes({"a": entry(), "b": entry(offsets=(2, 6))}, bytes(6)),
    "gap": file_bytes({"a": entry(offsets=(4, 8))}, bytes(8)),
    "truncated": file_bytes({"a": entry((2**40,), (0, 2**40))}),
    "after its last tensor": file_bytes({"a": entry()}, bytes(5)),
    "impossible offsets": file_bytes({"a": entry(offsets=(-4, 0))}),
    "impossible offsets.*4, 0": file_bytes({"a": entry(offsets=(4, 0))}),
    "impossible shape": file_bytes({"a": entry((2**32, 2**32, 0), (0, 0))}),
    "impossible shape.*-2": file_bytes({"a": entry((-2, -2))}, bytes(4)),
    "impossible shape.*True": file_bytes({"a": entry((True, 4.0))}, bytes(4)),
    "impossible shape.*1, 1": file_bytes({"a": entry((1,) * 1000, (0, 1))}, bytes(1)),
    "does not fit its offsets": file_bytes({"a": entry(dtype="F32")}, bytes(4)),
    "unknown dtype": file_bytes({"a": entry(dtype="Q4_K")}, bytes(4)),
    "appears twice": file_bytes(b'{"a": 1, "a": 2}'),
    "nested": file_bytes(b'{"a":' * 100_000),
    "nested more": file_bytes(b'{"a":' * 99 + b"1" + b"}" * 99),
    "impossibly long": file_bytes({"a." * 10**6: entry()}, bytes(4)),
    "not UTF-8": file_bytes(b'{"\xff": 1}'),
    "not valid Unicode": file_bytes({"\ud800": entry()}, bytes(4)),
    "not valid JSON": file_bytes(b'{"a": ' + b"9" * 5000 + b"}"),
    "__metadata__": file_bytes({"__metadata__": {"a": 1}}),
    "limit is 100 MB": (100_000_001).to_bytes(8, "little") + b"{}",
}


@pytest.mark.parametrize("message", HEADERS)
def test_a_hostile_header_is_refused(tmp_path, message):
    (tmp_path / "bad.safetensors").write_bytes(HEADERS[message])

    with pytest.raises(CheckpointError, match=f"bad.safetensors.*{message}"):
        checkpoint.open(tmp_path / "bad.safetensors")
