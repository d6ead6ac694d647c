"""Windows of tokens to calibrate or evaluate on: from a file, or written by the model itself."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ferrule.checkpoint.files.source import Location
from ferrule.checkpoint.parallel.workers import Progress
from ferrule.core.errors import Code, Error

#: They differ, so that a model is never judged on the text that it was calibrated on.
CALIBRATION_SEED, EVALUATION_SEED = 0, 1
LENGTH = 256

_TOP_K = 50
_BATCH = 32
#: More characters than a token has on average, in any ordinary text.
_CHARACTERS = 16
_CHUNK = 1 << 16
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*\{\s*"(?:.*"|)(?:text|messages)"\s*:')
# Bytes that are not UTF-8 are read as surrogates, and UTF-16 is full of NULs.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def window(config: Any, length: int = LENGTH) -> int:
    """The length of a window, which is lower for a model that takes fewer tokens."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return min(length, limit) if limit and limit > 1 else length


def digest(path: Location) -> str:
    found = hashlib.sha256()
    with _reading(path), Path(path).open("rb") as file:
        while chunk := file.read(1 << 20):
            found.update(chunk)
    return found.hexdigest()


def read(path: Location, tokenizer: Any, tokens: int, length: int = LENGTH) -> torch.Tensor:
    """Windows `[sequences, length]`, spread evenly. A short text gives fewer, or a shorter one."""
    prefix = _prefix(tokenizer)
    count, length = _shape(tokens, length, prefix)
    body, span = length - len(prefix), length * _CHARACTERS
    size = sum(passage.size for passage in _passages(path))

    def render(passage: _Passage) -> str:
        return passage.render(tokenizer, prefix)

    def encode(text: str) -> list[int]:
        ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids

    def unprefixed(ids: list[int]) -> list[int]:
        return ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids

    if size <= 2 * span * count:
        text = "".join(map(render, _passages(path)))
        ids = unprefixed(encode(text)) if text.strip() else []
        count = max(1, min(count, len(ids) // body))
        starts = [n * len(ids) // count for n in range(count)]
        rows = [unprefixed(ids[start : start + length])[:body] for start in starts]
    else:
        marks = [n * size // count for n in range(count)]
        excerpts = _excerpts(_passages(path), render, marks, span)
        rows = [unprefixed(encode(excerpt))[:body] for excerpt in excerpts if excerpt.strip()]
    longest = max(map(len, rows), default=0)
    if not longest or len(prefix) + longest < 2:
        raise Error(f"{path} has only one token" if longest else f"{path} is empty")
    return torch.tensor([prefix + row for row in rows if len(row) == longest])


def require_known(windows: torch.Tensor, config: Any, path: Location) -> None:
    largest, size = int(windows.max()), config.get_text_config().vocab_size
    if largest >= size:
        raise Error(
            f"{path} has token {largest}, but the model knows only {size} tokens",
            code=Code.FAILED_PRECONDITION,
        )


def write(
    model: Any,
    tokenizer: Any,
    tokens: int,
    length: int,
    seed: int,
    progress: Progress | None = None,
) -> torch.Tensor:
    """Windows `[sequences, length]` on the CPU, each sampled from one random token on.

    Without a tokenizer, the special tokens are those that the model's config names.
    """
    prefix = [] if tokenizer is None else _prefix(tokenizer)
    count, length = _shape(tokens, window(model.config, length), prefix)
    config = model.config.get_text_config()
    ends = _ids("eos_token_id", "pad_token_id", of=(config, model.generation_config, tokenizer))
    special = {*ends, *_ids("bos_token_id", "all_special_ids", of=(config, tokenizer))}
    size = config.vocab_size if tokenizer is None else min(config.vocab_size, len(tokenizer))
    ordinary = torch.tensor([token for token in range(size) if token not in special])
    draws = torch.rand(count, length, generator=torch.Generator().manual_seed(seed), device="cpu")
    first = ordinary[(draws[:, :1] * len(ordinary)).long()]
    prompts = torch.cat([first.new_tensor([prefix]).expand(count, -1), first], 1)
    steps, done = length - prompts.shape[1], 0

    def advance(rows: int) -> None:
        nonlocal done
        done += rows
        if progress:
            progress(done, count * steps)

    # With no end of text, nothing stops early and nothing is padded.
    banned = [token for token in ends if 0 <= token < config.vocab_size]
    settings = GenerationConfig(max_new_tokens=steps, suppress_tokens=banned or None)
    # `generate` fills in whatever is not set from the model's own settings.
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        batches = [
            model.generate(
                input_ids=batch.to(model.device),
                attention_mask=torch.ones_like(batch, device=model.device),
                generation_config=settings,
                logits_processor=LogitsProcessorList([_Draw(numbers.to(model.device), advance)]),
            ).cpu()
            for batch, numbers in zip(prompts.split(_BATCH), draws.split(_BATCH), strict=True)
        ]
    finally:
        model.generation_config = own
    return torch.cat(batches)


class _Draw(LogitsProcessor):
    """Leaves one of the likeliest tokens. transformers would draw on the global random state."""

    def __init__(self, draws: torch.Tensor, advance: Callable[[int], None]) -> None:
        self._draws, self._advance = draws, advance

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        best, tokens = scores.topk(min(_TOP_K, scores.shape[-1]))
        bounds = best.softmax(-1).cumsum(-1)
        draw = self._draws[:, input_ids.shape[1], None] * bounds[:, -1:]
        chosen = tokens.gather(1, (bounds < draw).sum(-1, keepdim=True))
        self._advance(len(scores))
        return torch.full_like(scores, -math.inf).scatter_(1, chosen, 0)


def _shape(tokens: int, length: int, prefix: list[int]) -> tuple[int, int]:
    if tokens < 1:
        raise Error(f"the number of tokens is expected to be 1 or more, but got {tokens}")
    length = max(min(length, tokens), len(prefix) + 2)
    return math.ceil(tokens / length), length


def _prefix(tokenizer: Any) -> list[int]:
    """The special tokens that the tokenizer puts before a text."""
    whole = tokenizer("a")["input_ids"]
    first = tokenizer("a", add_special_tokens=False)["input_ids"][:1]
    return [*itertools.takewhile(lambda token: token not in first, whole)]


def _ids(*names: str, of: tuple[Any, ...]) -> list[int]:
    values = [getattr(owner, name, None) for owner in of for name in names]
    lists = [[value] if isinstance(value, int) else value or [] for value in values]
    return sorted({token for tokens in lists for token in tokens})


class _Passage(NamedTuple):
    """A piece of a plain text, or one line's document or conversation."""

    content: str | list[dict[str, Any]]
    #: The file and line of a document or a conversation.
    place: str | None = None

    @property
    def size(self) -> int:
        if isinstance(self.content, str):
            return len(self.content)
        return sum(1 + len(str(message.get("content") or "")) for message in self.content)

    def render(self, tokenizer: Any, prefix: list[int]) -> str:
        if isinstance(self.content, str):
            if self.place is None:
                return self.content
            start = "".join(tokenizer.convert_ids_to_tokens(prefix))
            return start + self.content + (tokenizer.eos_token or "\n\n")
        if not tokenizer.chat_template:
            raise Error(f'{self.place} has "messages", but the model has no chat template')
        try:
            text: str = tokenizer.apply_chat_template(self.content, tokenize=False)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise Error(f"{self.place} does not suit the model's chat template: {error}") from None
        return _SURROGATE.sub("\ufffd", text)


def _passages(path: Location) -> Iterator[_Passage]:
    with _reading(path), Path(path).open(encoding="utf-8-sig", errors="surrogateescape") as file:
        is_json = Path(path).suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(file.read(4096))
        file.seek(0)
        line = 1
        for text in file if is_json else iter(lambda: file.read(_CHUNK), ""):
            if fault := _NOT_TEXT.search(text):
                line += text.count("\n", 0, fault.start())
                raise Error(f"{path}, line {line} is not UTF-8 text; save the file as UTF-8")
            if not is_json:
                yield _Passage(text)
            elif text.strip() and (content := _parse(text, f"{path}, line {line}")):
                yield _Passage(content, f"{path}, line {line}")
            line += text.count("\n")


def _parse(line: str, place: str) -> str | list[dict[str, Any]]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise Error(f"{place} is not JSON ({reason}); expected one object on each line") from None
    fields = record if isinstance(record, dict) else {}
    text, messages = fields.get("text"), fields.get("messages")
    if isinstance(messages, list) and (messages or text is None):
        if all(isinstance(message, dict) and "role" in message for message in messages):
            return messages
        raise Error(f'{place} has a message that is no object with a "role"')
    if isinstance(text, str):
        # JSON can spell half of a character, which tokenizers refuse.
        return _SURROGATE.sub("\ufffd", text) if text.strip() else ""
    raise Error(f'{place} is expected to be an object with a string "text" or a list "messages"')


def _excerpts(
    passages: Iterator[_Passage], render: Callable[[_Passage], str], marks: list[int], span: int
) -> list[str]:
    """`span` characters near each mark, from the start of its passage if that is close."""
    excerpts: list[str] = []
    position = 0
    for passage in passages:
        start, position, text = position, position + passage.size, None
        if excerpts and len(excerpts[-1]) < span:
            text = render(passage)
            excerpts[-1] += text[: span - len(excerpts[-1])]
        while len(excerpts) < len(marks) and marks[len(excerpts)] < position:
            text = text or render(passage)
            offset = (marks[len(excerpts)] - start) // span * span
            if offset:  # Not in the middle of a word.
                offset = max(offset, text.find(" ", offset, offset + 2 * _CHARACTERS))
            excerpts.append(text[offset : offset + span])
    return excerpts


@contextlib.contextmanager
def _reading(path: Location) -> Iterator[None]:
    try:
        if Path(path).exists() and not Path(path).is_file():  # A pipe can be read only once.
            raise Error(f"cannot read {path}: it is not a regular file")
        yield
    except OSError as error:
        code = Code.NOT_FOUND if isinstance(error, FileNotFoundError) else Code.UNAVAILABLE
        raise Error(f"cannot read {path}: {error.strerror}", code=code) from None
