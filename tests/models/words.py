"""A tokenizer for the tiny models, in which the word `w17` is token 17."""

from tests.models.support import transformers
from tests.support import need

tokenizers = need("tokenizers")

TEMPLATE = "<s>{% for m in messages %} w7 {{ m.content + ' w8' }} {% endfor %}"


def tokenizer(*, adds_bos=True, template=TEMPLATE):
    vocabulary = {"<pad>": 0, "<s>": 1, "</s>": 2} | {f"w{n}": n for n in range(3, 96)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if adds_bos:
        words.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template, **special
    )


def spelled(tokens):
    return " ".join(f"w{token}" for token in tokens)
