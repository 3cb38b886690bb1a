"""The process in which a chat template runs.

Jinja's sandbox keeps a template from Python and from files, but not from `9 ** (9 ** 9)` or endless loops. Only the
operating system can bound those, so templates get a small process of their own. It answers each line of JSON with
another, and is run by its path so that it imports nothing but Jinja.
"""

import contextlib
import datetime
import functools
import json
import resource
import signal
import sys
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox


class GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only shows them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.cache
def compile_template(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(source)


def answer(source: str, variables: dict[str, Any], max_characters: int) -> dict[str, str]:
    try:
        text = compile_template(source).render(variables)
    except MemoryError:
        return {"limit": "memory"}
    except jinja2.TemplateSyntaxError as error:
        return {"fault": f"line {error.lineno}: {error.message}"}
    except Exception as error:  # A template can raise whatever Python can.
        return {"refusal" if type(error) is jinja2.TemplateError else "fault": str(error)[:1000]}
    return {"text": text} if len(text) <= max_characters else {"limit": "output"}


def serve(max_seconds: float, max_bytes: int, max_characters: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit, and a user's may be lower already.
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, max_seconds)  # Nothing handles the signal, so it ends the process.
        print(json.dumps(answer(*json.loads(line), max_characters)), flush=True)  # type: ignore[call-arg]


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
