"""Tiny checkpoints that read and write text, with no network."""

import functools
import json
import shutil

import tokenizers

import tomlm
from tests.support import scratch_folder, tiny_checkpoint
from tomlm.frontend import Frontend
from tomlm.loading.adapters import AdapterLoader
from tomlm.loading.models import LoadedModel
from tomlm.options import LoadOptions
from tomlm.text.tokenizer import BYTE_OF_LETTER

# UTF-8 never uses these 13 bytes, so their ids are free, and every other byte is its own id.
SPECIAL_IDS = {"<|endoftext|>": 255, "<|im_start|>": 254, "<|im_end|>": 253, "<s>": 252}
MARKER_IDS = {"<tool_call>": 251, "</tool_call>": 250, "<think>": 249, "</think>": 248}
BOS, EOS = SPECIAL_IDS["<s>"], SPECIAL_IDS["<|im_end|>"]

CHATML = """\
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}
Call one as <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def byte_tokenizer(add_bos=False):
    added = SPECIAL_IDS | MARKER_IDS
    vocabulary = {letter: byte for letter, byte in BYTE_OF_LETTER.items() if byte not in added.values()} | added
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(added))
    if add_bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def write_tokenizer(folder, chat_template=CHATML, add_bos=False):
    folder.mkdir(parents=True, exist_ok=True)
    byte_tokenizer(add_bos).save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def tiny_text_checkpoint(name="llama", chat_template=CHATML, add_bos=False, **config):
    """Shared between tests: copy it before you change it."""
    folder = shutil.copytree(tiny_checkpoint(name, **{"eos_token_id": EOS} | config), scratch_folder() / name)
    return write_tokenizer(folder, chat_template, add_bos)


def open_frontend(model, **options):
    """Like `tomlm.load`, for a test that looks at the engine, the manifest or the tokenizer."""
    return Frontend.open(model, LoadOptions.parse(**options))


def frontend_over(engine, text, name="model"):
    """The real request path over an engine of the test's own, which can gain no adapter slots."""
    return Frontend(LoadedModel(name, engine, text, AdapterLoader(engine, opened=None)))


@functools.cache
def tiny_frontend(name="llama", **options):
    """Shared between tests: don't close it."""
    return open_frontend(tiny_text_checkpoint(name), **{"kv_memory": "16MiB"} | options)


def tiny_model(name="llama", **options):
    """The public face of `tiny_frontend`."""
    return tomlm.Model(tiny_frontend(name, **options))


AWKWARD_TEXTS = [
    "",
    " ",
    "Hello, world!",
    " a leading space, and a trailing one ",
    "two  three   four    spaces," + " " * 37 + "and many",
    "tabs\tand\nnew lines\n\n\n and\r\nreturns \n",
    "def f(x):\n        return x**2  # ===== done =====\n",
    "I'm sure they'll've DON'T he'S",
    "1234567 3.14159 1,000,000 x86_64 ١٢٣ ½ ²",
    "naïve café nai\u0308ve Straße ÅNGSTRÖM",
    "日本語のテキスト、中文文本。한국어 텍스트",
    "Привет мир, नमस्ते दुनिया, مرحبا بالعالم",
    "👩‍👩‍👧 🦙🦙 🇯🇵 \u00a0\u2003\u200b\ufeff",
    "https://example.com/a/b?c=d&e=f#g <div class='x'></div> $100 `code` ~~~",
    "aaaaaaaaaaaaaaaaa ................ ------------- ▁ <0x41>",
]
