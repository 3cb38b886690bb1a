"""`tomlm run`: compile a model and generate."""

import dataclasses
import itertools
import json
import logging
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tomlm.cli.console import Progress, stderr
from tomlm.cli.hosts import HostOptions, host_flags
from tomlm.cli.shared import ModelArgument, load_flags, open_frontend, request_flags
from tomlm.completion import Completion
from tomlm.core.errors import TomlmError
from tomlm.core.files import MAX_TEXT_BYTES, decode_text
from tomlm.options import DEFAULT_MODEL, LoadOptions, RequestOptions
from tomlm.runtime.request import Sampling

if TYPE_CHECKING:
    from tomlm.frontend import Frontend
    from tomlm.frontend.prompts import Prompt
    from tomlm.frontend.request import PreparedRequest

logger = logging.getLogger(__name__)


@load_flags
@request_flags
@host_flags
def run(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    prompt: Annotated[list[str] | None, typer.Option(help="Repeats. By default, standard input.")] = None,
    prompt_ids: Annotated[list[str] | None, typer.Option(metavar="1,2,3", help="A prompt of ids. Repeats.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each completion.")] = False,
    load_options: LoadOptions,
    request_options: RequestOptions,
    host_options: HostOptions,
) -> None:
    """Compile a model, and generate from it."""
    id_lists = [_parse_ids(ids) for ids in prompt_ids or []]
    texts = prompt or []
    if not texts and not id_lists and not host_options.is_follower:
        texts = [_read_standard_input()]
    if host_options.is_one_of_several:
        from tomlm.loading.hosts import from_first_host

        texts = from_first_host(texts)
    as_json = as_json or request_options.logprobs
    progress = Progress()
    with open_frontend(model, load_options, progress) as frontend:
        prompts = texts if raw else _as_chats(texts, frontend, request_options)
        requests = [frontend.prepare(each, request_options) for each in (*prompts, *id_lists)]
        logger.info("Sampling: %s", _describe(requests[0].request.sampling))
        is_one_sample = len(requests) == 1 and request_options.n == 1
        if host_options.is_follower:
            completions = frontend.complete(requests)
        elif is_one_sample and frontend.has_tokenizer and not as_json:
            completions = [_stream(frontend, requests[0], progress)]
        else:
            completions = frontend.complete(requests)
            progress.mute()
            print(_as_json(completions) if as_json else _as_text(completions), flush=True)
        if not as_json:
            logger.info("%s", _summary(completions))


def _as_chats(texts: Sequence[str], frontend: "Frontend", options: RequestOptions) -> Sequence["Prompt"]:
    """Make each text a user's message, unless the model cannot chat and nothing asks it to."""
    if frontend.has_chat_template or options.system or options.chat_template_kwargs:
        return [[{"role": "user", "content": text}] for text in texts]
    if texts and frontend.has_tokenizer:
        logger.info("%s has no chat template, so it continues the prompt as it is", frontend.name)
    return texts


def _parse_ids(text: str) -> list[int]:
    words = text.strip("[] ").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[0-9]{1,10}", word) for word in words):
        raise TomlmError(f"--prompt-ids takes token ids such as 1,2,3, not '{text}'.")
    return [int(word) for word in words]


def _read_standard_input() -> str:
    if sys.stdin and sys.stdin.isatty():
        stderr.print("Type a prompt. Then press Enter and Ctrl-D.")
    data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1) if sys.stdin else b""
    if len(data) > MAX_TEXT_BYTES:
        raise TomlmError(f"Standard input is longer than the limit of {MAX_TEXT_BYTES:,} bytes. Shorten the prompt.")
    lines = decode_text(data, "Standard input").split("\n")
    written = [index for index, line in enumerate(lines) if line.strip()]
    if not written:
        raise TomlmError("There is no prompt. Give --prompt or --prompt-ids, or pipe text to standard input.")
    return "\n".join(lines[written[0] : written[-1] + 1])


def _stream(frontend: "Frontend", request: "PreparedRequest", progress: Progress) -> Completion:
    deltas = frontend.deltas(request)
    # The second token may have to wait for its program. Printed now, the first would hide that progress and stall.
    for delta in itertools.chain(list(itertools.islice(deltas, 2)), deltas):
        progress.mute()
        print(delta.text, end="", flush=True)
    print(flush=True)
    assert delta.completion
    return delta.completion


def _as_json(completions: Sequence[Completion]) -> str:
    return "\n".join(json.dumps(completion.to_dict()) for completion in completions)


def _as_text(completions: Sequence[Completion]) -> str:
    texts = (",".join(map(str, each.token_ids)) if each.text is None else each.text for each in completions)
    return "\n\n".join(texts)


def _describe(sampling: Sampling) -> str:
    """The values in effect, leaving out those that change nothing."""
    neutral = dataclasses.asdict(Sampling())
    values = {name: value for name, value in dataclasses.asdict(sampling).items() if value != neutral[name]}
    values.pop("temperature", None)
    first = f"temperature {sampling.temperature:g}" if sampling.temperature else "greedy"
    return ", ".join([first, *(f"{name} {value}" for name, value in values.items())])


def _summary(completions: Sequence[Completion]) -> str:
    tokens = sum(len(completion.token_ids) for completion in completions)
    parts = [f"{tokens} tokens in {max(completion.timings.total_seconds for completion in completions):.1f} s"]
    if len(completions) == 1 and (rate := completions[0].timings.decode_tokens_per_second):
        parts.append(f"decoding {rate:.1f} a second")
    if any(completion.finish_reason == "length" for completion in completions):
        parts.append("cut off by --max-new-tokens or the context")
    return ", ".join(parts)
