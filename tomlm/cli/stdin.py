"""Standard input: as one prompt, as a line for each turn, or as something that is not being read."""

import codecs
import io
import itertools
import json
import select
import sys
import typing
from collections.abc import Iterator

from tomlm.cli.console import stderr
from tomlm.core.errors import TomlmError
from tomlm.core.files import MAX_TEXT_BYTES, decode_text

_TOO_LONG = f"Standard input is longer than the limit of {MAX_TEXT_BYTES:,} bytes. Shorten the prompt."


def is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_all() -> str:
    """All of standard input, less the blank lines around it and the last line end."""
    if is_terminal():
        stderr.print("Type a prompt. Then press Enter and Ctrl-D.")
    data = _bytes().read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise TomlmError(_TOO_LONG)
    lines = decode_text(data, "Standard input").split("\n")
    written = [index for index, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[written[0] : written[-1] + 1]) if written else ""


def read_lines() -> Iterator[str]:
    """Yield each line as soon as it has come, since the writer may wait for a reply before it sends the next."""
    stream = _bytes()
    start = stream.read1()
    blocks = itertools.chain([start], iter(stream.read1, b""))
    unfinished = ""
    try:
        for text in codecs.iterdecode(blocks, json.detect_encoding(start)):
            *lines, last = text.split("\n")
            for line in lines:
                yield (unfinished + line).removesuffix("\r")
                unfinished = ""
            unfinished += last
            if len(unfinished) > MAX_TEXT_BYTES:
                raise TomlmError(_TOO_LONG)
    except UnicodeDecodeError:
        raise TomlmError("Standard input is not UTF-8 text. Save it as UTF-8.") from None
    yield unfinished


def may_hold_text() -> bool:
    """Whether a pipe or a file has more to give. It takes nothing, and never waits: a script may need the rest."""
    stream = _bytes()
    if is_terminal():
        return False
    if stream.seekable():
        position = stream.tell()
        end = stream.seek(0, io.SEEK_END)
        stream.seek(position)
        return end > position
    pipe = select.poll()
    pipe.register(stream, select.POLLIN)
    is_empty_and_closed = [events for _, events in pipe.poll(0)] == [select.POLLHUP]
    return not is_empty_and_closed


def _bytes() -> io.BufferedIOBase:
    """Standard input as bytes. Python has no `sys.stdin` if the process began with it closed."""
    return io.BytesIO() if sys.stdin is None else typing.cast(io.BufferedIOBase, sys.stdin.buffer)
