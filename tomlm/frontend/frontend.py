"""The frontend prepares each request (it applies the template, tokenises and checks), and submits it to the engine."""

import contextlib
import dataclasses
import functools
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tomlm.chat.style import ChatStyle, Tools
from tomlm.completion import Completion, CompletionDelta
from tomlm.core.contract.manifest import Manifest
from tomlm.core.contract.tower import IMAGE_PREFILL, TowerInfo
from tomlm.core.errors import TomlmError
from tomlm.core.forks import refuse_forked_child
from tomlm.frontend.context import RAW_NEW_TOKENS, ContextLengthError, ImagesTooLongError, encode_within, fit_to_context
from tomlm.frontend.messages import image_parts, images_in, render_unfinished, with_images, without_pixels
from tomlm.frontend.pooling import PoolingFrontend, WrongTaskError
from tomlm.frontend.prompts import Prompt, as_ids, is_chat
from tomlm.frontend.request import PreparedRequest, RunningRequest
from tomlm.frontend.weights_lock import WeightsLock
from tomlm.loading.models import LoadedModel, load_model
from tomlm.loading.updates import read_updates
from tomlm.options import LoadOptions, RequestOptions
from tomlm.runtime.engine import Engine
from tomlm.runtime.execute.placement import Progress
from tomlm.runtime.pooling import PoolingEngine
from tomlm.runtime.request import Adapter, Request, Sampling
from tomlm.text.grammar import Grammars
from tomlm.text.template import ChatTemplate, Message
from tomlm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tomlm.frontend.request_images import RequestImages


class Frontend:
    """Takes the requests of `tomlm.Model`, the commands, batch files and the server. Any thread may call it."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.name = loaded.name
        self.any_engine = loaded.engine
        """The engine, whether the model generates or pools."""
        self.weights_lock = WeightsLock()
        """Work that takes several engine requests, such as a decision, holds this while it submits them."""
        self._text = loaded.text
        self._adapters, self._opened = loaded.adapters, loaded.opened
        self._pooling = None
        if isinstance(loaded.engine, PoolingEngine):
            self._pooling = PoolingFrontend(loaded.name, loaded.engine, loaded.text)
        self._open_pooling = loaded.open_pooling
        self._pooling_lock = threading.Lock()
        self._is_closed = False
        stop_ids = (*loaded.text.stop_ids, *self.manifest.stop_ids)
        self._stop_ids = frozenset(id for id in stop_ids if 0 <= id < self.manifest.vocab_size)

    @classmethod
    def open(cls, model: Any, options: LoadOptions, progress: Progress | None = None) -> Self:
        """Load whatever `tomlm.load` takes."""
        refuse_forked_child()
        return cls(load_model(model, options, progress))

    @property
    def engine(self) -> Engine:
        """The engine that generates. This raises `WrongTaskError` for a model that only embeds or scores."""
        if isinstance(self.any_engine, PoolingEngine):
            raise WrongTaskError(self.name, "generate", self.tasks)
        return self.any_engine

    @property
    def tasks(self) -> tuple[str, ...]:
        """What the model can do. If it both generates and pools, its pooling tasks appear once `pooler` is opened."""
        generating = () if self.manifest.pooler else ("generate",)
        return generating + (self._pooling.info.tasks if self._pooling else ())

    @property
    def pooler(self) -> PoolingFrontend | None:
        """The frontend that embeds or scores, if the model can. If the model also generates, first use opens it."""
        with self._pooling_lock:
            if self._pooling is None and self._open_pooling is not None:
                if self._is_closed:
                    raise TomlmError("The model is closed. Load it again.")
                self._pooling = PoolingFrontend(self.name, self._open_pooling(), self._text)
            return self._pooling

    def pooling(self, task: str) -> PoolingFrontend:
        """Return `pooler`, or raise if the model cannot do this task, which is "embed", "rerank" or "classify"."""
        pooler = self.pooler
        self._require_task(task)
        assert pooler is not None
        return pooler

    def prepare(self, prompt: Prompt, options: RequestOptions, raw_new_tokens: int = RAW_NEW_TOKENS) -> PreparedRequest:
        """Turn a prompt and its options into a request that is ready to submit. This runs on the caller's thread.

        `raw_new_tokens` is the default limit on new tokens for a prompt that is not a chat.
        """
        self._require_task("generate")
        if is_chat(prompt):
            return self.prepare_chat(prompt, options)
        if options.system is not None or options.chat_template_kwargs:
            raise TomlmError("A system message and template arguments need a chat. Leave them out of a raw prompt.")
        if options.continue_final_message or options.add_generation_prompt:
            raise TomlmError(
                "A raw prompt has no messages. Leave out continue_final_message and add_generation_prompt."
            )
        if options.image:
            return self._prepare_raw_with_images(prompt, options, raw_new_tokens)
        ids = self.encode(prompt, may_crop=options.crop_prompt) if isinstance(prompt, str) else as_ids(prompt)
        return self._prepare_ids(ids, options, raw_new_tokens)

    def prepare_chat(
        self,
        messages: Sequence[Message],
        options: RequestOptions,
        tools: Tools | None = None,
        style: ChatStyle | None = None,
    ) -> PreparedRequest:
        """Prepare a chat, as `prepare` does. With no `style`, the model's own template and chat format are used."""
        refuse_forked_child()
        if options.image:
            messages = with_images(messages, options.image)
        images = None
        if is_chat(messages) and (parts := images_in(messages)):
            images, messages = self._read_images(parts), without_pixels(messages)
        if options.system is not None and is_chat(messages):
            if messages[0].get("role") == "system":
                raise TomlmError("The chat already starts with a system message. Leave out the system option.")
            messages = [{"role": "system", "content": options.system}, *messages]
        style = style or self.chat_style
        opens_reply = not options.continue_final_message and options.add_generation_prompt is not False

        def render(messages: Sequence[Message]) -> str:
            return style.render(messages, tools, opens_reply, **options.chat_template_kwargs)

        is_unfinished = options.continue_final_message and is_chat(messages)
        text = render_unfinished(render, messages) if is_unfinished else render(messages)
        if images is not None:
            return self._prepare_with_images(text, images, options, self.engine.max_context, add_special_tokens=False)
        ids = self.encode(text, add_special_tokens=False, may_crop=options.crop_prompt)
        return self._prepare_ids(ids, options, self.engine.max_context)

    def encode(self, text: str, add_special_tokens: bool = True, may_crop: bool = False) -> list[int]:
        """Tokenise a request's text. One that is far longer than the context is refused, or cropped, beforehand."""
        return encode_within(self.tokenizer, text, self.any_engine.max_context, add_special_tokens, may_crop)

    def submit(
        self, prepared: PreparedRequest, on_delta: Callable[[CompletionDelta], object] | None = None
    ) -> RunningRequest:
        """Start a request, without blocking. `on_delta` runs on the engine's thread, so it must be quick."""
        return RunningRequest(prepared, self._text.tokenizer, self.engine, on_delta)

    def complete(self, requests: Sequence[PreparedRequest]) -> list[Completion]:
        """Submit requests together, and wait for them all."""
        with self.running(requests) as started:
            return [completion for running in started for completion in running.future.result()]

    @contextlib.contextmanager
    def running(self, requests: Sequence[PreparedRequest]) -> Iterator[list[RunningRequest]]:
        """Submit requests together. Those that are unfinished when the block ends are cancelled."""
        started: list[RunningRequest] = []
        try:
            with self.engine.together():
                for prepared in requests:
                    started.append(self.submit(prepared))
            yield started
        finally:
            for running in started:
                running.cancel()

    def deltas(self, prepared: PreparedRequest) -> Generator[CompletionDelta, None, None]:
        """Submit a request, and wait for each of its deltas. Closing the generator cancels it."""
        arrived: queue.SimpleQueue[CompletionDelta | None] = queue.SimpleQueue()
        running = self.submit(prepared, arrived.put)
        running.future.add_done_callback(lambda _: arrived.put(None))
        try:
            while delta := arrived.get():
                yield delta
            running.future.result()
        finally:
            running.cancel()

    def adapter(self, folder: str | os.PathLike[str]) -> Adapter:
        """Load a LoRA adapter, or find it loaded already."""
        if self._adapters is None:
            raise TomlmError(f"{self.name} embeds or scores, so it takes no LoRA adapter. Merge it into the weights.")
        return self._adapters.load(Path(folder))

    def update_weights(self, weights: Any) -> None:
        """Replace some weights, once the running requests have ended. New requests wait for that."""
        if self._opened is None:
            raise TomlmError(f"{self.name} embeds or scores, and its weights cannot be updated. Load the new ones.")
        updates = read_updates(self._opened, weights)
        with self.weights_lock.updating():
            self.engine.update_weights(updates)

    def close(self) -> None:
        self.any_engine.close()
        with self._pooling_lock:
            self._is_closed = True
            if self._pooling is not None:
                self._pooling.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def manifest(self) -> Manifest:
        return self.any_engine.manifest

    @property
    def defaults(self) -> dict[str, Any]:
        """What the checkpoint gives to the options that a request leaves out."""
        settings = self._text.defaults.model_dump(exclude_defaults=True, exclude={"eos_token_id"})
        return settings | {"stop_ids": sorted(self._stop_ids)}

    @property
    def has_tokenizer(self) -> bool:
        return self._text.tokenizer is not None

    @property
    def has_chat_template(self) -> bool:
        return self._text.chat_template is not None and "generate" in self.tasks

    @property
    def tokenizer(self) -> Tokenizer:
        return self.require_tokenizer()

    def require_tokenizer(self) -> Tokenizer:
        if self._text.tokenizer is None:
            raise TomlmError(
                f"{self.name} has no tokenizer.json, so it cannot read or write text. "
                "Give it token ids (--prompt-ids), or name a tokenizer (--tokenizer)."
            )
        return self._text.tokenizer

    @property
    def has_image_tower(self) -> bool:
        return IMAGE_PREFILL in self.manifest.programs

    def require_image_tower(self) -> TowerInfo:
        """The model's tower, which is loaded by the first call."""
        if not self.has_image_tower:
            raise TomlmError(f"{self.name} has no image tower, so it reads only text. Remove the image.")
        return self.engine.load_tower()

    @property
    def chat_template(self) -> ChatTemplate:
        refuse_forked_child()
        self._require_task("generate")
        if self._text.chat_template is None:
            raise TomlmError(
                f"{self.name} has no chat template, so it cannot chat. "
                "Give it a raw prompt, use an instruction-tuned model, or add a chat_template.jinja to its folder."
            )
        return self._text.chat_template

    @functools.cached_property
    def chat_style(self) -> ChatStyle:
        return ChatStyle(self.chat_template)

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer.json, self.manifest.vocab_size, self._stop_ids)

    def _require_task(self, task: str) -> None:
        if task not in self.tasks:
            raise WrongTaskError(self.name, task, self.tasks)

    def _read_images(self, parts: Sequence[Mapping[str, Any]]) -> "RequestImages":
        from tomlm.frontend.request_images import RequestImages  # Text alone never imports Pillow.

        tower = self.require_image_tower()
        return RequestImages.read(parts, tower, self.engine.max_context)

    def _prepare_raw_with_images(self, prompt: Prompt, options: RequestOptions, new_tokens: int) -> PreparedRequest:
        """A raw text says where its images go, with the marker that a chat template would write."""
        images = self._read_images(image_parts(options.image))
        marker = images.tower.preprocessing.marker
        if not isinstance(prompt, str) or prompt.count(marker) != len(options.image):
            raise TomlmError(f"A raw prompt with images must be text that holds {marker} once for each. Or use a chat.")
        return self._prepare_with_images(prompt, images, options, new_tokens, add_special_tokens=True)

    def _prepare_with_images(
        self, text: str, images: "RequestImages", options: RequestOptions, new_tokens: int, add_special_tokens: bool
    ) -> PreparedRequest:
        try:
            ids = self.encode(images.written_into(text), add_special_tokens)
            request = self._prepare_ids(ids, options.model_copy(update={"crop_prompt": False}), new_tokens).request
        except ContextLengthError as error:
            raise ImagesTooLongError(error) from None
        if request.adapter and request.adapter.unapplied:
            raise TomlmError(
                f"The adapter also changes {request.adapter.unapplied[0]}, which takes none here, so it serves only "
                "text. To use it with images, merge it into the weights with PEFT's merge_and_unload()."
            )
        placed = images.placed_in(ids, self.tokenizer, self.manifest)
        return PreparedRequest(dataclasses.replace(request, images=placed), options)

    def _prepare_ids(self, ids: Sequence[int], options: RequestOptions, default_new_tokens: int) -> PreparedRequest:
        refuse_forked_child()
        if not ids:
            raise TomlmError("The prompt is empty. Give at least one token.")
        if options.stop:
            self.require_tokenizer()
        defaults = self._text.defaults
        ids, new_tokens = fit_to_context(
            ids, options, defaults.max_new_tokens or default_new_tokens, self.engine.max_context
        )
        request = Request(
            prompt_ids=tuple(ids),
            max_new_tokens=new_tokens,
            min_new_tokens=options.min_tokens,
            sampling=self._sampling(options),
            n=options.n,
            stop_ids=self._stop_ids_for(options),
            top_logprobs=options.top_logprobs,
            prompt_logprobs=options.logprobs,
            adapter=self.adapter(options.adapter) if options.adapter else None,
            new_grammar=self.grammars.compile(**options.constraint) if options.constraint else None,
        )
        return PreparedRequest(request, options)

    def _sampling(self, options: RequestOptions) -> Sampling:
        if options.top_k == -1:  # Clients send -1 by default, so unlike other filters it does not turn sampling on.
            return dataclasses.replace(self._text.defaults.sampling(options.replace(top_k=None)), top_k=0)
        return self._text.defaults.sampling(options)

    def _stop_ids_for(self, options: RequestOptions) -> frozenset[int]:
        asked, size = frozenset(options.stop_token_ids), self.manifest.vocab_size
        if asked and max(asked) >= size:
            raise TomlmError(f"stop_token_ids holds the token id {max(asked)}. Use ids from 0 to {size - 1}.")
        return asked if options.ignore_eos else asked | self._stop_ids
