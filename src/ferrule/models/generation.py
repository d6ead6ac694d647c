"""One reply of a language model, and how fast it came."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import TextStreamer
from transformers.utils import logging

from ferrule.core.errors import Code, Error
from ferrule.models.api import from_pretrained
from ferrule.models.tokenizer import load_tokenizer, with_type


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    new_tokens: int
    #: Until the first token, which is mostly the time to read the prompt.
    first_token_seconds: float
    #: Of the tokens after the first, or of that one if it is alone.
    tokens_per_second: float


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show
        self.pieces: list[str] = []
        #: When the prompt came, and then each token.
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.pieces.append(text)
        self._show(text)


def reply(
    source: str,
    prompt: str,
    show: Callable[[str], None],
    *,
    max_new_tokens: int,
    temperature: float | None,
    seed: int | None,
    raw: bool,
    shows_progress: bool,
    **options: Any,
) -> Reply:
    """`show` gets the text as it grows. The options are those of `from_pretrained`."""
    if not shows_progress:
        logging.disable_progress_bar()
    if any("\ud800" <= character <= "\udfff" for character in prompt):  # Undecodable bytes.
        raise Error("the prompt is not valid UTF-8")
    tokenizer = load_tokenizer(source, options.get("trust_remote_code"))
    if tokenizer.chat_template and not raw:
        inputs = _as_chat(tokenizer, prompt)
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if not inputs["input_ids"].numel():
        raise Error("the prompt is empty")
    model = from_pretrained(source, **options)
    if not model.can_generate():
        raise Error(
            f"{source} is a {type(model).__name__}, which generates no text",
            code=Code.FAILED_PRECONDITION,
        )
    settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": 1}
    if temperature is not None:
        settings |= (
            {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
        )
    # transformers would choose the same, with a warning.
    if model.generation_config.pad_token_id is None:
        settings["pad_token_id"] = tokenizer.eos_token_id
    if seed is not None:
        torch.manual_seed(seed)
    streamer = _Streamer(tokenizer, show)
    with torch.inference_mode():
        model.generate(**inputs.to(model.device), streamer=streamer, **settings)
    start, first, *rest = streamer.times
    rate = len(rest) / (rest[-1] - first) if rest else 1 / (first - start)
    text = "".join(streamer.pieces)
    return Reply(text, inputs["input_ids"].numel(), 1 + len(rest), first - start, rate)


def _as_chat(tokenizer: Any, prompt: str) -> Any:
    chat = [{"role": "user", "content": prompt}]
    try:
        return tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise Error(
            f"the model's chat template fails with {with_type(error)}; --raw skips it",
            code=Code.FAILED_PRECONDITION,
        ) from error
