"""A model's chat template, joined with the chat format that reads its replies."""

import contextlib
import copy
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from tomlm.chat.chat_format import PLAIN, ChatFormat, read_format, read_shipped_formats
from tomlm.chat.history import Turn, fit_calls, fit_roles, has_calls, join_repeats, joined
from tomlm.chat.patterns import Pattern
from tomlm.chat.probe import TemplateProbe, as_parts
from tomlm.chat.schemas import branches, listed, rewrite
from tomlm.chat.writing import write_menu
from tomlm.core.errors import TomlmError
from tomlm.text.template import ChatTemplate, Message, TemplateLimitError, plain_data, require_messages

Tools = Sequence[Mapping[str, Any]]


class ChatStyle:
    """Writes any conversation as a prompt, and knows the form of the reply. Any thread may use it.

    `chat_format` is the name or the file of a format. With none, one is chosen when it is first needed.
    """

    def __init__(self, template: ChatTemplate, chat_format: str | None = None) -> None:
        self.template = template
        self._given = (chat_format, read_format(chat_format)) if chat_format else None
        self._probe = TemplateProbe(template, with_tools=False)
        self._tool_probe = TemplateProbe(template, with_tools=True)

    @functools.cached_property
    def _chosen(self) -> tuple[str, ChatFormat]:
        if self._given:
            return self._given
        name = choose_format(self._tool_probe)
        return name, read_shipped_formats()[name]

    @property
    def name(self) -> str:
        return self._chosen[0]

    @functools.cached_property
    def form(self) -> ChatFormat:
        """The chat format. One that describes reasoning alone is given the plain form of call."""
        _, form = self._chosen
        return form if form.call else form.model_copy(update={"call": read_format(PLAIN).call})

    @property
    def sets_aside_tools(self) -> bool:
        """Whether the template asks for calls in a form that no format reads, so that the plain one replaces it."""
        name, form = self._chosen
        return self._given is None and (name == PLAIN or not form.call) and self._tool_probe.lists_tools

    def keeping_tools(self) -> Self:
        """This style, but with tools and calls left to the template even where its form of call is unknown."""
        kept = copy.copy(self)
        kept._given = self._chosen
        return kept

    @property
    def may_reason(self) -> bool:
        """Whether the template knows of reasoning at all."""
        sources = self.template.source + self.template.tool_source
        return any(Pattern.parse(pattern).opener.text.strip() in sources for pattern in self.form.reasoning)

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        **template_args: Any,
    ) -> str:
        """As `ChatTemplate.render`, but what the template has no place for is put where it does have one."""
        require_messages(messages)
        turns, tools = plain_data([messages, tools])
        faults = []
        for offered, menu in self._ways_to_offer(tools):
            try:
                fitted = self._fit(turns, self._probe if offered is None else self._tool_probe, menu)
                return self.template.render(fitted, offered, add_generation_prompt, **template_args)
            except TemplateLimitError:
                raise
            except TomlmError as fault:
                faults.append(fault)
        raise faults[0]

    def _ways_to_offer(self, tools: Tools | None) -> Iterator[tuple[Tools | None, str]]:
        """Yield the template's `tools` and a text for the system message. Each is tried if the one before fails."""
        if not tools:
            yield tools, ""
            return
        functions = [function_of(tool) for tool in tools]
        if self._tool_probe.lists_tools and not self.sets_aside_tools:
            yield tools, ""
            with contextlib.suppress(RecursionError):
                yield [{"type": "function", "function": _spelt_out(function)} for function in functions], ""
        yield None, write_menu(self.form, functions)

    def _fit(self, turns: list[Turn], probe: TemplateProbe, menu: str) -> Sequence[Message]:
        if menu and turns[0]["role"] in ("system", "developer"):
            turns = [turns[0] | {"content": joined(turns[0].get("content"), menu)}, *turns[1:]]
        elif menu:
            turns = [{"role": "system", "content": menu}, *turns]
        turns = join_repeats(turns, probe)
        if has_calls(turns):
            # Earlier calls must look like the menu's example, or the model would copy them instead.
            follows_menu = menu and self._given is None and not probe.is_read_by(self.form)
            turns = fit_calls(turns, self.form, None if follows_menu else probe.call_form(self.form), probe)
        turns = fit_roles(turns, probe)
        return as_parts(turns) if probe.needs_parts else turns


def choose_format(probe: TemplateProbe) -> str:
    """Name the shipped format that reads back a call which the template itself rendered.

    Markers decide between several that do, and for a template that renders no call.
    """
    formats = read_shipped_formats()
    written = probe.source + probe.prompt

    def markers_found(name: str) -> int:
        markers = formats[name].markers
        return len(markers) if all(marker in written for marker in markers) else 0

    with_calls = [name for name, form in formats.items() if form.call and name != PLAIN]
    if readers := [name for name in with_calls if probe.is_read_by(formats[name])]:
        return max(readers, key=lambda name: (probe.is_written_by(formats[name]), markers_found(name)))
    marked = [name for name in with_calls if markers_found(name) and not probe.renders_calls(formats[name])]
    if not probe.prompt:  # A template that fails with tools teaches the model no form of call, whatever it mentions.
        marked = []
    reasoning_alone = [name for name, form in formats.items() if not form.call and markers_found(name)]
    return max(marked or reasoning_alone, key=markers_found, default=PLAIN)


def function_of(tool: Any) -> Mapping[str, Any]:
    """A tool's function, whether the tool wraps it, as OpenAI's do, or is the function itself."""
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    return function if isinstance(function, Mapping) else {"description": tool}


def _spelt_out(function: Mapping[str, Any]) -> dict[str, Any]:
    """A function with every field that templates take for granted, and with none of a type that they don't expect."""
    parameters = function.get("parameters")
    root = {"type": "object", "properties": {}, "required": []} | (parameters if isinstance(parameters, dict) else {})

    def spell_out(schema: dict[str, Any]) -> dict[str, Any]:
        types = [kind for branch in branches(schema, root) for kind in listed(branch.get("type")) if kind != "null"]
        description = str(schema.get("description") or "")
        if not isinstance(schema.get("default", ""), str):
            description = f"{description} (default: {json.dumps(schema.pop('default'))})".lstrip()
        schema |= {"type": types[0] if types else "string", "description": description}
        if schema["type"] == "object":
            schema.setdefault("properties", {})
            schema.setdefault("additionalProperties", True)
        return schema

    return {**function, "description": function.get("description") or "", "parameters": rewrite(root, spell_out)}
