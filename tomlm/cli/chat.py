"""`tomlm chat`: a conversation in the terminal."""

import logging
import os
import sys
from typing import Annotated

import typer

from tomlm.cli import stdin
from tomlm.cli.console import BAD_INPUT, show_error
from tomlm.cli.conversation import Conversation
from tomlm.cli.shared import ChatFormatOption, ModelArgument, load_flags, request_flags
from tomlm.core.errors import TomlmError
from tomlm.options import DEFAULT_MODEL, LoadOptions, RequestOptions

logger = logging.getLogger(__name__)


@load_flags
@request_flags
def chat(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    chat_format: ChatFormatOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each reply.")] = False,
    load_options: LoadOptions,
    request_options: RequestOptions,
) -> None:
    """Talk with a model. If standard input is not a terminal, each of its lines is a turn."""
    if request_options.n > 1 or request_options.continue_final_message:
        raise TomlmError("A conversation has one new reply a turn. For --n or --continue-final-message, use tomlm run.")
    is_typed = stdin.is_terminal() and sys.stderr.isatty()
    conversation = Conversation(
        model,
        load_options,
        request_options,
        chat_format=chat_format,
        as_json=as_json or request_options.logprobs,
        warms_up=is_typed,
    )
    if is_typed:
        logger.info("This is %s. /help lists the commands, and Ctrl-D leaves.", model)
        _from_keyboard(conversation)
    else:
        _from_pipe(conversation)


def _from_keyboard(conversation: Conversation) -> None:
    from tomlm.cli.line_editor import typed_lines

    load = conversation.load
    for line in typed_lines(load):
        try:
            conversation.take(line)
        except KeyboardInterrupt:
            logger.info("Stopped.")
        except TomlmError as error:
            if error is load.failure:
                raise
            show_error(str(error))
        if conversation.is_over:
            break
    if load.is_running:
        os._exit(0)  # A normal exit would wait for downloads and compilations.
    load.wait().close()


def _from_pipe(conversation: Conversation) -> None:
    frontend, has_failed = conversation.load.wait(), False
    for line in stdin.read_lines():
        try:
            conversation.take(line)
        except TomlmError as error:
            show_error(str(error))
            has_failed = True
        if conversation.is_over:
            break
    frontend.close()
    if has_failed:
        raise typer.Exit(BAD_INPUT)
