"""What a golden adds to test a tower: two pictures, the processor's settings, and a tokenizer with its placeholders."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import tokenizers

from tomlm.core.files import PROCESSOR_FILES
from tomlm.text.template import Message

BYTES, VOCAB = 256, 320
"""The tokenizer has an id for each byte. Its special tokens follow, and then unused ones up to `VOCAB`."""
SIZES = ((45, 70), (23, 14))
WORDS = ("Here is one: ", " and here is another: ", " What do they show?")
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else MARKER }}{% endfor %}{% endif %}"
    "{{ '\\n' }}{% endfor %}"
)

Side = Annotated[int, pydantic.Field(gt=0, le=4096)]


class GoldenImages(pydantic.BaseModel):
    """The `images` of a golden. docs/reference/towers.md describes each field."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    sizes: Annotated[tuple[tuple[Side, Side], ...], pydantic.Field(min_length=1, max_length=8)] = SIZES
    processor: dict[str, Any]
    marker: str
    special_tokens: tuple[str, ...]
    named_tokens: dict[str, str]
    step_tokens: pydantic.PositiveInt

    def chat(self) -> list[Message]:
        return chat_about([draw_picture(*size) for size in self.sizes])

    def write_files(self, folder: Path) -> None:
        """Add the processor's and the tokenizer's files to a checkpoint."""
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens(list(self.special_tokens))
        tokenizer.add_tokens([f"<unused{id}>" for id in range(tokenizer.get_vocab_size(), VOCAB)])
        named = {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": self.named_tokens}
        files = {
            "tokenizer.json": tokenizer.to_str(),
            "tokenizer_config.json": json.dumps(named),
            **dict.fromkeys(PROCESSOR_FILES, json.dumps(self.processor)),  # Each reader takes the keys that it knows.
            "chat_template.jinja": _TEMPLATE.replace("MARKER", json.dumps(self.marker)),
        }
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")


def draw_picture(height: int, width: int) -> Any:
    """Blocks of random colours under fine noise, so that it shows both how it is resized and where it is cut."""
    from PIL import Image

    random, block = np.random.RandomState([height, width]), max(min(height, width) // 8, 1)
    coarse = random.randint(0, 192, (height // block + 1, width // block + 1, 3)).repeat(block, 0).repeat(block, 1)
    return Image.fromarray((coarse[:height, :width] + random.randint(0, 64, (height, width, 3))).astype(np.uint8))


def chat_about(pictures: Sequence[Any]) -> list[Message]:
    """One message of the user's, with words before, between and after the pictures."""
    first, between, last = ({"type": "text", "text": words} for words in WORDS)
    parts: list[dict[str, Any]] = [first]
    for picture in pictures:
        parts += [{"type": "image", "image": picture}, between]
    return [{"role": "user", "content": [*parts[:-1], last]}]
