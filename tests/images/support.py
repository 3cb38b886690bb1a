"""Tiny models with towers, drawn from the goldens with pictures."""

import base64
import functools
import io

from tests.support import GOLDENS, scratch_folder
from tomlm.authoring.golden import Golden
from tomlm.frontend import Frontend
from tomlm.options import LoadOptions, RequestOptions

SMALL = {"dtype": "float32", "max_step_tokens": 8, "max_sequences": 1, "max_context": 256, "kv_memory": "1MiB"}


def golden(name):
    return Golden.read(GOLDENS / "towers" / f"{name}.json")


@functools.cache
def checkpoint(name):
    return golden(name).write_checkpoint(scratch_folder())


def open_frontend(model, **options):
    return Frontend.open(model, LoadOptions.parse(**SMALL | options))


@functools.cache
def shared_frontend():
    """Qwen2-VL, whose tokens have positions on three axes. One prefill bucket serves a batch of four."""
    return open_frontend(checkpoint("qwen2_vl"), max_sequences=4)


def complete(frontend, *prompts, **options):
    greedy = RequestOptions.parse(**{"max_new_tokens": 12, "temperature": 0, "ignore_eos": True} | options)
    return frontend.complete([frontend.prepare(prompt, greedy) for prompt in prompts])


def encoded(picture, form="PNG", **options):
    file = io.BytesIO()
    picture.save(file, form, **options)
    return file.getvalue()


def data_url(picture):
    return "data:image/png;base64," + base64.b64encode(encoded(picture)).decode()
