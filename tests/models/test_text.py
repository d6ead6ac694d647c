import hashlib
import json

import pytest

import ferrule
from tests.models.support import torch, transformers
from tests.models.words import spelled, tokenizer

from ferrule.models import text  # isort: skip


@pytest.fixture
def read(tmp_path):
    def windows(content, tokens=100, length=5, name="text.txt", words=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return text.read(path, words or tokenizer(), tokens, length).tolist()

    return windows


def lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def test_windows_are_spread_evenly_and_start_as_the_tokenizer_does(read):
    content = spelled(range(10, 70))

    assert read(content, 15) == [[1, *range(n, n + 4)] for n in (10, 30, 50)]
    assert read(content, 10, words=tokenizer(adds_bos=False)) == [
        [*range(n, n + 5)] for n in (10, 40)
    ]


def test_a_short_text_gives_fewer_or_shorter_windows(read):
    assert read(spelled(range(10, 19))) == [[1, 10, 11, 12, 13], [1, 14, 15, 16, 17]]
    assert read("\ufeffw10\r\nw11\r\n") == [[1, 10, 11]]


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
def test_documents_are_separated_and_messages_go_through_the_template(read, name):
    content = lines(
        {"id": 1, "text": "w10 w11"},
        {"text": " "},
        {"messages": [{"role": "user", "content": "w12"}]},
    )

    assert read(f"\n{content}\n", length=99, name=name) == [[1, 10, 11, 2, 1, 7, 12, 8]]


@pytest.mark.parametrize("form", ["plain", "short documents", "one document"])
def test_only_excerpts_of_a_large_file_are_tokenized(read, form, monkeypatch):
    quarters = [f"w{n} " * 20_000 for n in (10, 20, 30, 40)]
    content = {
        "plain": "".join(quarters),
        "short documents": lines(*({"text": q[:40]} for q in quarters for _ in range(2000))),
        "one document": lines({"text": "".join(quarters)}),
    }[form]
    words, sizes = tokenizer(), []
    call = type(words).__call__
    monkeypatch.setattr(
        type(words), "__call__", lambda self, x, **kw: sizes.append(len(x)) or call(self, x, **kw)
    )

    rows = read(content, 15, words=words)

    assert rows == [[1, n, n, n, n] for n in (10, 20, 30)]
    assert sum(sizes) < 1000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "a.txt is empty"),
        ("a.jsonl", '{"text": ""}\n', "a.jsonl is empty"),
        ("a.txt", b"w4\nw5\ncaf\xe9", "a.txt, line 3 is not UTF-8"),
        ("a.txt", "w4".encode("utf-16-le"), "a.txt, line 1 is not UTF-8"),
        ("a.jsonl", '{"text": "w4"}\n\n{"text": \n', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", '{"prompt": "w4"}', 'a.jsonl, line 1 is expected .* "text"'),
        ("a.jsonl", '{"messages": ["w4"]}', 'line 1 has a message .* "role"'),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1 does not suit the model's chat"),
    ],
)
def test_a_bad_text_is_named_with_its_line(read, name, content, message):
    with pytest.raises(ferrule.Error, match=message):
        read(content, name=name)


def test_a_large_file_of_blank_lines_is_empty(read):
    words = tokenizer()
    words.add_tokens(["\n"])

    with pytest.raises(ferrule.Error, match="is empty"):
        read("\n" * 10_000, words=words)


def test_the_digest_is_sha256_and_a_missing_file_is_named(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")

    assert text.digest(tmp_path / "a") == hashlib.sha256(b"abc").hexdigest()
    with pytest.raises(ferrule.Error, match=r"cannot read .*b: No such file"):
        text.digest(tmp_path / "b")


@pytest.fixture
def model(plain):
    return transformers.AutoModelForCausalLM.from_pretrained(plain("llama"))


def test_written_text_depends_on_the_seed_alone(model):
    first = text.write(model, tokenizer(), 64, 16, text.CALIBRATION_SEED)
    model.generation_config.update(
        repetition_penalty=9.0, num_beams=2, suppress_tokens=[*range(50)]
    )
    state = torch.manual_seed(5).get_state()

    assert torch.equal(text.write(model, tokenizer(), 64, 16, text.CALIBRATION_SEED), first)
    assert not torch.equal(text.write(model, tokenizer(), 64, 16, text.EVALUATION_SEED), first)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.generation_config.num_beams == 2


def test_written_tokens_follow_the_models_fifty_likeliest(model):
    model.config.max_position_embeddings = 24
    steps = []
    with torch.no_grad():
        model.lm_head.weight *= 3
        rows = text.write(model, tokenizer(), 40 * 24, 256, 0, lambda *step: steps.append(step))
        logits = model(rows).logits[:, 1:-1].index_fill(-1, torch.tensor([0, 2]), -torch.inf)
    likely = logits.masked_fill(logits < logits.topk(50).values[..., -1:] - 1e-4, -torch.inf)
    chances = likely.softmax(-1)
    surprise = -chances.gather(-1, rows[:, 2:, None]).log().mean()

    assert (rows.shape, rows.dtype, steps[-1]) == ((40, 24), torch.int64, (880, 880))
    assert (rows[:, 0] == 1).all() and (rows[:, 1] > 2).all()
    assert abs(surprise - torch.special.entr(chances).sum(-1).mean()) < 0.15
