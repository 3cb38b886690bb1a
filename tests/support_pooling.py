"""Tiny checkpoints that embed or score, with no network."""

import functools
import json
import string

from tests.support import GOLDENS, scratch_folder
from tests.support_text import open_frontend
from tomlm.authoring.golden import PoolingGolden

POOLING_GOLDENS = GOLDENS / "pooling"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters, *string.digits, *":.,?"]
VOCABULARY += [f"##{letter}" for letter in string.ascii_letters]
"""Each letter is one token."""
LIMIT = 32
ONE_PROGRAM = {"max_step_tokens": LIMIT, "max_sequences": 4}
"""Steps of over 8 tokens all use one bucket."""


def pooling_golden(name):
    return PoolingGolden.read(POOLING_GOLDENS / f"{name}.json")


def write_files(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))
    return folder


def modules(*kinds):
    """The contents of a modules.json."""
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    kinds = (f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds))
    return [{"name": str(at), "path": paths[at], "type": kind} for at, kind in enumerate(kinds)]


def tiny_encoder(name, **config):
    """A new folder with a golden's weights, and a tokenizer as the oldest checkpoints have it."""
    recipe = pooling_golden(name)
    folder = recipe.write_checkpoint(scratch_folder())
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    tokenizer = {"model_max_length": LIMIT, "do_lower_case": False, "tokenizer_class": "BertTokenizer"}
    return write_files(folder, {"config.json": recipe.config | config, "tokenizer_config.json": tokenizer})


def tiny_embedder_folder():
    files = {
        "modules.json": modules("Pooling", "Normalize"),
        "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True},
        "config_sentence_transformers.json": {"prompts": {"query": "q: "}},
    }
    return write_files(tiny_encoder("bert"), files)


@functools.cache
def tiny_embedder():
    """A frontend that tests share: don't close it."""
    return open_frontend(tiny_embedder_folder(), **ONE_PROGRAM)


@functools.cache
def tiny_reranker():
    """A frontend that tests share: don't close it."""
    return open_frontend(tiny_encoder("bert.reranker"), **ONE_PROGRAM)
