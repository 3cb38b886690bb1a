"""A real frontend, tokenizer, template and grammar, over an engine that plays a script."""

import contextlib
import functools
import json
import random
import re
import tempfile
import types
from pathlib import Path

import numpy as np

from tests.support_text import CHATML, EOS, byte_tokenizer, frontend_over, write_tokenizer
from tomlm.chat.chat_format import read_format, shipped_formats
from tomlm.runtime.request import Token, Update
from tomlm.serve.protocol import Service
from tomlm.text.assets import TextAssets

SPECIAL = r'<[|｜][\w▁"]+[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]+\]|｜DSML｜|</?seed:think>'


class ScriptedEngine:
    """Says `script`, or with none wanders through the request's grammar, drawn to whatever ends a part."""

    max_context = 4096
    together = contextlib.nullcontext

    def __init__(self, size):
        self.manifest = types.SimpleNamespace(stop_ids=(EOS,), vocab_size=size, pooler=None, programs={})
        self.script, self.error, self.request, self._pending = None, None, None, []
        self.by_token = False
        self.cancelled = 0
        self.closings = []

    def submit(self, request, listener):
        self.request = request
        for sample in range(request.n):
            ids = [*self.script, EOS] if self.script is not None else self._wander(request)
            tokens = [Token(id, -1.0) for id in ids[: request.max_new_tokens]]
            reason = "error" if self.error else "stop" if tokens[-1].id == EOS else "length"
            self._pending += [(listener, Update(sample, (token,))) for token in tokens[:-1]]
            self._pending.append((listener, Update(sample, (tokens[-1],), finish_reason=reason, error=self.error)))
        while self._pending and not self.by_token:
            self.step()
        return self

    def step(self):
        listener, update = self._pending.pop(0)
        if not listener(update):  # The sample has ended, perhaps at a stop string.
            ended = (listener, update.sample)
            self._pending = [(each, later) for each, later in self._pending if (each, later.sample) != ended]

    def cancel(self):
        self.cancelled += 1
        self._pending.clear()

    def _wander(self, request):
        grammar, chance, ids = request.new_grammar(), random.Random(request.sampling.seed), []
        while len(ids) < request.max_new_tokens and EOS not in ids[-1:]:
            allowed = np.flatnonzero(np.unpackbits(grammar.allowed().view(np.uint8), bitorder="little")).tolist()
            # Where any text may come, the only way on might be to spell out a closing tag.
            text = bytes(id for id in ids if id < 128)
            following = dict(sorted((_next_byte(text, closing) for closing in self.closings), key=lambda x: x[1]))
            weights = [following.get(id, 300 if id >= 248 else 30 if id in b'"}],)' else 1) for id in allowed]
            ids += chance.choices(allowed, weights)
            grammar.advance(ids[-1])
        return ids


def _next_byte(text, closing):
    """The byte that would spell more of `closing`, and its weight."""
    spelt = max(count for count in range(len(closing)) if text.endswith(closing[:count]))
    return closing[spelt], 5000 if spelt else 300


@functools.cache
def _assets(template):
    written = "".join(path.read_text(encoding="utf-8") for path in shipped_formats().values())
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(sorted(set(re.findall(SPECIAL, written))))
    if isinstance(template, tuple):
        template = [{"name": name, "template": source} for name, source in template]
    with tempfile.TemporaryDirectory() as name:
        folder = write_tokenizer(Path(name), template)
        tokenizer.save(str(folder / "tokenizer.json"))
        return TextAssets.read(folder)


def scripted(script=None, template=CHATML, chat_format=None):
    assets = _assets(template)
    engine = ScriptedEngine(assets.tokenizer.size)
    engine.script = None if script is None else assets.tokenizer.encode(script)
    if chat_format:
        form = read_format(chat_format)
        closers = [pattern.partition("{text}")[2] for pattern in (form.argument or "", *form.reasoning[:1])]
        closers.append(form.call_frame[1])
        engine.closings = [bytes(byte for byte in closer.encode() if byte < 128) for closer in closers if closer]
        engine.closings = [closing.replace(b"DSML", b"") for closing in engine.closings if closing]
    return Service(frontend_over(engine, assets, "scripted"), chat_format=chat_format)


def chat(service, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
    return json.loads(json.dumps(service.answer("/v1/chat/completions", body).result()))


def prompt(service):
    return service.frontend.tokenizer.decode(service.frontend.engine.request.prompt_ids, keep_special_tokens=True)
