"""transformers as the reference for images: its own processor, and then its own tower. It needs torch."""

import importlib
import importlib.util
import inspect
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tomlm.authoring import reference
from tomlm.authoring.golden import Golden, save_checkpoint
from tomlm.authoring.pictures import GoldenImages
from tomlm.authoring.record import Logits, record_golden
from tomlm.compiler.source import Source
from tomlm.compiler.tower import read_processor
from tomlm.core.errors import TomlmError
from tomlm.text.template import Message


def load_processor(folder: Path) -> Any:
    """The checkpoint's processor on Pillow. Its parts for video and audio, which need torchvision, are left out."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    model_type = transformers.AutoConfig.from_pretrained(folder).model_type
    stated = (read_processor(Source({}, folder)) or {}).get("processor_class")
    name = stated or PROCESSOR_MAPPING_NAMES.get(model_type)
    if name not in transformers._class_to_module:
        raise TomlmError(f"{reference.NAME} has no processor {name or f'for the model type {model_type!r}'}.")
    published = _processor_class(name)

    class ForImages(published):  # type: ignore[misc, valid-type]
        def check_argument_for_proper_class(self, *arguments: Any) -> None:
            pass

    parts = dict.fromkeys(published.get_attributes()) | {
        "image_processor": transformers.AutoImageProcessor.from_pretrained(folder, backend="pil"),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }
    settings, _ = published.get_processor_dict(folder)
    accepted = inspect.signature(published.__init__).parameters
    return ForImages(**{key: value for key, value in settings.items() if key in accepted} | parts)


def _processor_class(name: str) -> Any:
    """Import a processor without torchvision. Where it imports its image processor for that, the Pillow twin serves."""
    module = f"transformers.{transformers._class_to_module[name]}"
    usual, twin = (module.replace(".processing_", f".image_processing{each}_") for each in ("", "_pil"))
    stands_in = not importlib.util.find_spec("torchvision") and importlib.util.find_spec(twin)
    if stands_in:
        sys.modules[usual] = importlib.import_module(twin)
    try:
        return getattr(importlib.import_module(module), name)
    finally:
        if stands_in:
            del sys.modules[usual]


def model_inputs(processor: Any, chat: Sequence[Message]) -> dict[str, Any]:
    """The ids, the pixels and whatever else the processor makes of a chat."""
    text = processor.tokenizer.apply_chat_template(
        chat, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )
    pictures = [part["image"] for message in chat for part in message["content"] if part["type"] == "image"]
    return dict(processor(text=[text], images=[pictures], add_special_tokens=False, padding=False, return_tensors="pt"))


def logits_given(model: Any, inputs: Mapping[str, Any]) -> Logits:
    """The model as a function of ids that begin with those of `inputs`. The rest must be text, or it gives NaN."""
    prompt = inputs["input_ids"]

    def logits(ids: list[int]) -> Any:
        if model.config.image_token_id in ids[prompt.shape[1] :]:  # A random model may generate one.
            return np.full((len(ids), model.config.get_text_config().vocab_size), np.nan)
        longer = {
            name: torch.nn.functional.pad(value, (0, len(ids) - prompt.shape[1]))
            if name.endswith("type_ids")
            else value
            for name, value in inputs.items()
            if name != "attention_mask"
        }
        return model(**longer | {"input_ids": torch.tensor([ids])}, use_cache=False).logits[0].float().numpy()

    return logits


def record(config: Mapping[str, Any], images: GoldenImages, seed: int = 0) -> Golden:
    """Record a golden whose prompt is a chat about the pictures."""
    with tempfile.TemporaryDirectory() as folder:
        images.write_files(save_checkpoint(Path(folder), config, {}))
        try:
            inputs = model_inputs(load_processor(Path(folder)), images.chat())
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            repair = "Change them with --set processor.KEY=VALUE."
            raise TomlmError(
                f"{reference.NAME} cannot use these processor's settings: {error!r:.300}. {repair}"
            ) from error
    golden = record_golden(
        config,
        reference.stored_tensors(config),
        lambda path: logits_given(reference.load(path), inputs),
        reference=reference.NAME,
        seed=seed,
        prompt_ids=inputs["input_ids"][0].tolist(),
    )
    return golden.model_copy(update={"images": images})
