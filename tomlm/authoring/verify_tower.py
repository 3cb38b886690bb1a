"""Ask a checkpoint about two pictures, here and in transformers, and compare. It needs torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tomlm.authoring import image_reference, reference
from tomlm.authoring.pictures import chat_about, draw_picture
from tomlm.authoring.record import GREEDY_TOKENS, log_softmax
from tomlm.core.options import CompileOptions
from tomlm.frontend.frontend import Frontend
from tomlm.options import LoadOptions, RequestOptions
from tomlm.runtime.execute.tower import TowerRunner
from tomlm.runtime.prompt_images import PromptImages

SIZES = ((90, 400), (150, 110))
MAX_ROW_ERROR = 1e-3


def verify_tower(folder: Path, options: CompileOptions, say: Callable[[str], None], limit: float) -> bool:
    """Compare the ids, and then the log-probs of the text. If those differ, the tower's rows show where."""
    chat = chat_about([draw_picture(*size) for size in SIZES])
    inputs = image_reference.model_inputs(image_reference.load_processor(folder), chat)
    greedy = RequestOptions.parse(
        max_new_tokens=GREEDY_TOKENS, temperature=0, repetition_penalty=1.0, ignore_eos=True, logprobs=True
    )
    with Frontend.open(folder, LoadOptions.parse(**{"dtype": "float32"} | options.given())) as frontend:
        placeholder = frontend.tokenizer.token_id(frontend.require_image_tower().preprocessing.token)
        prepared = frontend.prepare(chat, greedy.replace(logit_bias={placeholder or 0: -100}))
        ours, theirs = list(prepared.request.prompt_ids), inputs["input_ids"][0].tolist()
        if ours != theirs:
            pairs = enumerate(zip(ours, theirs, strict=False))
            place = next((at for at, (one, other) in pairs if one != other), min(len(ours), len(theirs)))
            say(
                f"With two pictures, the prompt has {len(ours)} ids and the processor's has {len(theirs)}. "
                f"They part at {place}. Look at image.steps and image.text."
            )
            return False
        (done,) = frontend.complete([prepared])
        images, tower = prepared.request.images, frontend.engine.tower
    assert images is not None
    assert tower is not None

    *ids, _ = whole = ours + done.token_ids
    model = reference.load(folder)
    embeddings: list[Any] = []
    with model.get_decoder().register_forward_pre_hook(
        lambda module, arguments, keywords: embeddings.append(keywords["inputs_embeds"][0].numpy().copy()),
        with_kwargs=True,
    ):
        expected = log_softmax(image_reference.logits_given(model, inputs)(ids))[np.arange(len(ids)), whole[1:]]
    gaps = np.abs(expected - [*(done.prompt_logprobs or ()), *(done.token_logprobs or ())])
    gap = gaps[~images.is_placeholder(1, len(whole))].max()  # Nothing is trained to predict a placeholder.
    error = _row_error(images, tower, embeddings[0])
    say(
        f"Two pictures against {reference.NAME}: the same {len(ours)} ids, the tower's rows within {error:.1e} of "
        f"their size, largest log-prob gap {gap:.1e}."
    )
    if gap <= limit:
        return True
    if error <= MAX_ROW_ERROR:
        say("The rows agree, so look at image.taps, and at the decoder's position.axes, masks and model.image_layers.")
    else:
        say("First divergence: the tower. Look at image.steps, then at block.patches, its layers and block.projector.")
    return False


def _row_error(images: PromptImages, tower: TowerRunner, embeddings: np.ndarray) -> float:
    """The largest relative error of a row that replaces a placeholder's embedding."""
    ours = np.concatenate([tower.rows(tile)[:, 0] for tile in images.tiles])
    theirs = embeddings[np.concatenate([tile.slots.ravel() for tile in images.tiles])]
    return float((np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).max())
