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
from tomlm.cli.hosts import host_flags
from tomlm.cli.shared import DEFAULT_MODEL, ModelArgument, Options, compile_flags, load_model, request_flags
from tomlm.core.errors import TomlmError
from tomlm.core.files import MAX_TEXT_BYTES, decode_text

if TYPE_CHECKING:
    from tomlm.completion import Completion
    from tomlm.generation import Prepared
    from tomlm.model import Model
    from tomlm.prompts import Prompt
    from tomlm.runtime.request import Sampling

logger = logging.getLogger(__name__)


@compile_flags
@request_flags
@host_flags
def run(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    prompt: Annotated[list[str] | None, typer.Option(help="Repeats. By default, standard input.")] = None,
    prompt_ids: Annotated[list[str] | None, typer.Option(metavar="1,2,3", help="A prompt of ids. Repeats.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each completion.")] = False,
    compile_options: Options,
    request_options: Options,
    host_index: int | None,
) -> None:
    """Compile a model, and generate from it."""
    from tomlm.options import RequestOptions

    options = RequestOptions.parse(**request_options)
    id_lists = [_parse_ids(ids) for ids in prompt_ids or []]
    is_follower = bool(host_index)
    texts = prompt or ([] if id_lists or is_follower else [_read_standard_input()])
    if host_index is not None:
        from tomlm.loading.hosts import from_first_host

        texts = from_first_host(texts)
    progress = Progress()
    with load_model(model, compile_options, progress) as loaded:
        chatting = not raw and (loaded.has_chat_template or options.system or options.chat_template_kwargs)
        if texts and not raw and not chatting and loaded.has_tokenizer:
            logger.info("%s has no chat template, so it continues the prompt as it is", loaded.name)
        prompts: list[Prompt] = [[{"role": "user", "content": text}] if chatting else text for text in texts]
        requests = [loaded.prepare(each, options) for each in (*prompts, *id_lists)]
        logger.info("Sampling: %s", _describe(requests[0].request.sampling))
        as_json = as_json or options.logprobs
        if is_follower:
            completions = loaded.complete(requests)
        elif len(requests) == options.n == 1 and loaded.has_tokenizer and not as_json:
            completions = [_stream(loaded, requests[0], progress)]
        else:
            completions = loaded.complete(requests)
            progress.mute()
            print(*map(_as_json if as_json else _as_text, completions), sep="\n" if as_json else "\n\n", flush=True)
        if not as_json:
            logger.info("%s", _summary(completions))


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


def _stream(model: "Model", request: "Prepared", progress: Progress) -> "Completion":
    deltas = model.deltas(request)
    # The second token may have to wait for its program. Printed now, the first would hide that progress and stall.
    for delta in itertools.chain(list(itertools.islice(deltas, 2)), deltas):
        progress.mute()
        print(delta.text, end="", flush=True)
    print(flush=True)
    assert delta.completion
    return delta.completion


def _as_json(completion: "Completion") -> str:
    return json.dumps(completion.to_dict())


def _as_text(completion: "Completion") -> str:
    return ",".join(map(str, completion.token_ids)) if completion.text is None else completion.text


def _describe(sampling: "Sampling") -> str:
    """The values in effect, leaving out those that change nothing."""
    neutral = dataclasses.asdict(type(sampling)())
    values = {name: value for name, value in dataclasses.asdict(sampling).items() if value != neutral[name]}
    values.pop("temperature", None)
    first = f"temperature {sampling.temperature:g}" if sampling.temperature else "greedy"
    return ", ".join([first, *(f"{name} {value}" for name, value in values.items())])


def _summary(completions: Sequence["Completion"]) -> str:
    tokens = sum(len(completion.token_ids) for completion in completions)
    parts = [f"{tokens} tokens in {max(completion.timings.total_seconds for completion in completions):.1f} s"]
    if len(completions) == 1 and (rate := completions[0].timings.decode_tokens_per_second):
        parts.append(f"decoding {rate:.1f} a second")
    if any(completion.finish_reason == "length" for completion in completions):
        parts.append("cut off by --max-new-tokens or the context")
    return ", ".join(parts)
