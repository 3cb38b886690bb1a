"""`tomlm run`: compile a model and generate."""

import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tomlm.cli import stdin
from tomlm.cli.console import Progress
from tomlm.cli.hosts import host_flags
from tomlm.cli.shared import ModelArgument, load_flags, open_frontend, request_flags
from tomlm.cli.summary import summarize
from tomlm.completion import Completion
from tomlm.core.errors import TomlmError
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
    join_stdin: Annotated[bool, typer.Option("--stdin", help="Add standard input after each --prompt.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each completion.")] = False,
    load_options: LoadOptions,
    request_options: RequestOptions,
) -> None:
    """Compile a model, and generate from it."""
    id_lists = [_parse_ids(ids) for ids in prompt_ids or []]
    texts = _with_standard_input(prompt or [], bool(id_lists), join_stdin)
    as_json = as_json or request_options.logprobs
    progress = Progress()
    with open_frontend(model, load_options, progress) as frontend:
        prompts = texts if raw else _as_chats(texts, frontend, request_options)
        requests = [frontend.prepare(each, request_options) for each in (*prompts, *id_lists)]
        logger.info("Sampling: %s", _describe(requests[0].request.sampling))
        is_one_sample = len(requests) == 1 and request_options.n == 1
        if is_one_sample and frontend.has_tokenizer and not as_json:
            completions = [_stream(frontend, requests[0], progress)]
        else:
            completions = frontend.complete(requests)
            progress.mute()
            print(_as_json(completions) if as_json else _as_text(completions), flush=True)
        if not as_json:
            logger.info("%s", summarize(completions))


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


def _with_standard_input(texts: list[str], has_ids: bool, join: bool) -> list[str]:
    """The text prompts. Standard input is read only if asked, or if there is no other, since it may never end."""
    if join and has_ids:
        raise TomlmError("--stdin adds text, which can't be joined to --prompt-ids. Give one.")
    if (texts or has_ids) and not join:
        if stdin.may_hold_text():
            logger.warning("Standard input is not read, since there is a prompt. --stdin adds it after --prompt.")
        return texts
    piped = stdin.read_all()
    if not piped and texts:
        raise TomlmError("Standard input is empty. Pipe text to it, or leave out --stdin.")
    if not piped:
        raise TomlmError("There is no prompt. Give --prompt or --prompt-ids, or pipe text to standard input.")
    return [f"{text}\n\n{piped}" for text in texts] or [piped]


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
