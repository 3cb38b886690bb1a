"""A loaded model, and the one path that every request takes: `prepare`, then `submit`."""

import functools
import os
import queue
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tomlm.completion import Completion, Delta
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.generation import Generation, Prepared
from tomlm.loading.adapters import AdapterFolders
from tomlm.options import RequestOptions
from tomlm.prompts import RAW_NEW_TOKENS, Prompt, as_ids, each_prompt, fit_to_context, is_chat
from tomlm.runtime.engine import Engine
from tomlm.runtime.request import Adapter, Request
from tomlm.text.assets import TextAssets
from tomlm.text.template import ChatTemplate, Message, check_template_args
from tomlm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tomlm.decide import Decision
    from tomlm.text.grammar import Grammars

PUBLIC_METHODS = ("generate", "chat", "stream", "decide", "decide_many", "close")

Tools = Sequence[Mapping[str, Any]]


class Model:
    """Made by `tomlm.load`. Requests from any number of threads share one batch.

    Only the methods in `PUBLIC_METHODS` are public. The rest serves the commands, and may change in any release.
    """

    def __init__(
        self,
        name: str,
        engine: Engine,
        text: TextAssets,
        with_adapter_slots: Callable[[int], CompiledSpec | None],
    ) -> None:
        self.name = name
        self.engine = engine
        self._stop_ids = frozenset(
            id for id in (*text.stop_ids, *engine.manifest.stop_ids) if 0 <= id < engine.manifest.vocab_size
        )
        self._text = text
        self._adapters = AdapterFolders(engine, with_adapter_slots)

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[Completion]:
        """Continue raw texts, lists of ids or chats, all in one batch. Each prompt gives `n` completions, in order."""
        checked = RequestOptions.parse(**options)
        return self.complete([self.prepare(prompt, checked) for prompt in each_prompt(prompts)])

    def chat(self, messages: Sequence[Message], *, tools: Tools | None = None, **options: Any) -> Completion:
        """The assistant's next message."""
        if tools and "tools" not in self.chat_template.tool_source:
            raise TomlmError(f"The chat template of {self.name} never reads tools. Describe them in a system message.")
        return self.complete([self.prepare_chat(messages, _one_sample("chat", options), tools)])[0]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of text as they come. Closing the iterator cancels the request."""
        self.tokenizer  # noqa: B018 - Refuse now, and not at the first piece.
        deltas = self.deltas(self.prepare(prompt, _one_sample("stream", options)))
        return (delta.text for delta in deltas if delta.text)

    def decide(self, schema: Any, context: str, **options: Any) -> "Decision[Any]":
        """Typed values with probabilities for the fields of a Pydantic class or a JSON Schema. No text is generated."""
        from tomlm.decide import DecideOptions, Decider

        return Decider(self, schema, DecideOptions.parse(**options)).decide(context)

    def decide_many(self, schema: Any, contexts: Iterable[str], **options: Any) -> "Iterator[Decision[Any]]":
        """A decision for each context, in order."""
        from tomlm.decide import DecideOptions, Decider

        return Decider(self, schema, DecideOptions.parse(**options)).decide_many(contexts)

    def close(self) -> None:
        """Cancel what is running. Memory is freed once nothing refers to the model."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tomlm.Model {self.name}>"

    def __dir__(self) -> Iterable[str]:
        return PUBLIC_METHODS

    def prepare(self, prompt: Prompt, options: RequestOptions) -> Prepared:
        """Do all of a request's slow work on the caller's thread."""
        if is_chat(prompt):
            return self.prepare_chat(prompt, options)  # type: ignore[arg-type]
        if options.system is not None or options.chat_template_kwargs:
            raise TomlmError("A system message and template arguments need a chat. Leave them out of a raw prompt.")
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else as_ids(prompt)
        return self._prepare(ids, options, RAW_NEW_TOKENS)

    def prepare_chat(
        self, messages: Sequence[Message], options: RequestOptions, tools: Tools | None = None
    ) -> Prepared:
        if options.system is not None and is_chat(messages):
            if messages[0].get("role") == "system":
                raise TomlmError("The chat already starts with a system message. Leave out the system option.")
            messages = [{"role": "system", "content": options.system}, *messages]
        check_template_args(options.chat_template_kwargs)
        text = self.chat_template.render(messages, tools, **options.chat_template_kwargs)
        return self._prepare(self.tokenizer.encode(text, add_special_tokens=False), options, self.engine.max_context)

    def submit(self, prepared: Prepared, on_delta: Callable[[Delta], object] | None = None) -> Generation:
        """Never blocks. `on_delta` runs on the engine's thread, so it must be quick."""
        return Generation(prepared, self._text.tokenizer, self.engine.submit, on_delta)

    def complete(self, requests: Sequence[Prepared]) -> list[Completion]:
        """Submit requests together, and wait for them all."""
        generations: list[Generation] = []
        try:
            with self.engine.together():
                generations.extend(self.submit(prepared) for prepared in requests)
            return [completion for generation in generations for completion in generation.future.result()]
        except BaseException:
            for generation in generations:
                generation.cancel()
            raise

    def deltas(self, prepared: Prepared) -> Iterator[Delta]:
        """Submit a request, and wait for each of its deltas."""
        arrived: queue.SimpleQueue[Delta | None] = queue.SimpleQueue()
        generation = self.submit(prepared, arrived.put)
        generation.future.add_done_callback(lambda _: arrived.put(None))
        try:
            while delta := arrived.get():
                yield delta
            generation.future.result()
        finally:
            generation.cancel()

    def adapter(self, folder: str | os.PathLike[str]) -> Adapter:
        return self._adapters.get(Path(folder))

    @property
    def manifest(self) -> Manifest:
        return self.engine.manifest

    @property
    def has_tokenizer(self) -> bool:
        return self._text.tokenizer is not None

    @property
    def has_chat_template(self) -> bool:
        return self._text.chat_template is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._text.tokenizer is None:
            raise TomlmError(
                f"{self.name} has no tokenizer.json, so it cannot read or write text. "
                "Give it token ids (--prompt-ids), or name a tokenizer (--tokenizer)."
            )
        return self._text.tokenizer

    @property
    def chat_template(self) -> ChatTemplate:
        if self._text.chat_template is None:
            raise TomlmError(
                f"{self.name} has no chat template, so it cannot chat. "
                "Give it a raw prompt, use an instruction-tuned model, or add a chat_template.jinja to its folder."
            )
        return self._text.chat_template

    @functools.cached_property
    def grammars(self) -> "Grammars":
        from tomlm.text.grammar import Grammars

        return Grammars(self.tokenizer.json, self.manifest.vocab_size, self._stop_ids)

    def _prepare(self, ids: Sequence[int], options: RequestOptions, default_new_tokens: int) -> Prepared:
        if not ids:
            raise TomlmError("The prompt is empty. Give at least one token.")
        if options.stop:
            self.tokenizer  # noqa: B018 - Stop strings need one.
        wanted = self._text.defaults.max_new_tokens or default_new_tokens
        ids, new_tokens = fit_to_context(ids, options, wanted, self.engine.max_context)
        request = Request(
            prompt_ids=tuple(ids),
            max_new_tokens=new_tokens,
            sampling=self._text.defaults.sampling(dict(options)),
            n=options.n,
            stop_ids=frozenset() if options.ignore_eos else self._stop_ids,
            top_logprobs=options.top_logprobs,
            prompt_logprobs=options.logprobs,
            adapter=self.adapter(options.adapter) if options.adapter else None,
            new_grammar=self.grammars.compile(**options.constraint) if options.constraint else None,
        )
        return Prepared(request, options)


def _one_sample(method: str, options: dict[str, Any]) -> RequestOptions:
    checked = RequestOptions.parse(**options)
    if checked.n > 1:
        raise TomlmError(f"{method} gives one sample. For n={checked.n}, use generate, which takes chats too.")
    return checked
