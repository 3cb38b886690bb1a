"""Measure the chat formats on a folder of chat templates: `python -m benchmarks.chat_formats FOLDER`.

Each template renders a turn with reasoning and two calls, and the chosen format must read back all of it, fed at once
and by character. Each also renders a whole tool loop, in which every message must show.
"""

import argparse
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from tomlm.chat.chat_format import PLAIN
from tomlm.chat.parser import ReplyParser, gather
from tomlm.chat.style import ChatStyle
from tomlm.core.errors import TomlmError
from tomlm.text.template import ChatTemplate

PROPERTIES = {
    "city": {"type": "string", "description": "The place"},
    "postcode": {"type": "string", "description": "Its postcode"},
    "days": {"type": "integer", "description": "How far ahead"},
    "metric": {"type": "boolean", "description": "Whether to use Celsius"},
    "hours": {"type": "array", "items": {"type": "string"}, "description": "Times of day"},
    "area": {"type": "object", "properties": {"radius": {"type": "number"}}, "description": "Around the place"},
    "unit": {"enum": ["C", "F", None], "default": None},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Weather", "parameters": PARAMETERS}}]
ARGUMENTS = [
    {"city": "Nîmes (old town), {south}", "postcode": "30000", "days": 2, "metric": True},
    {"city": "Utrecht", "hours": ["dawn", "12"], "area": {"radius": 1.5}},
]
REASONING = "Two places, so 1 < 2 calls."
QUESTION = {"role": "user", "content": "Will it rain?"}
ANSWER = {"role": "assistant", "content": "Yes"}
PIECE = re.compile(r"<[^<>]+>|\w+|\S")
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
THINKING = {"enable_thinking": True, "thinking": True}


class WatchedTemplate(ChatTemplate):
    """Remembers whether its last render was handed calls, since calls that we wrote ourselves would prove nothing."""

    had_calls = False

    def render(self, messages: Any, *arguments: Any, **keywords: Any) -> str:
        self.had_calls = "tool_calls" in messages[-1]
        return super().render(messages, *arguments, **keywords)


def turn(arguments: list[Any], content: str | None = "") -> dict[str, Any]:
    calls = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": "forecast", "arguments": each}}
        for index, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": REASONING, "tool_calls": calls}


def renders_a_call(template: ChatTemplate) -> bool:
    """Ask the template directly, so that the count does not depend on the code that is measured."""
    simple = {"type": "object", "properties": {"city": PROPERTIES["city"]}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "forecast", "description": "Weather", "parameters": simple}}]
    for arguments, content in itertools.product([{"city": "Utrecht"}, '{"city": "Utrecht"}'], ["", None]):
        try:
            if "Utrecht" in template.render([QUESTION, turn([arguments], content)], tools, False):
                return True
        except TomlmError:
            continue
    return False


def round_trip(style: ChatStyle, template: WatchedTemplate, arguments: list[dict[str, Any]]) -> tuple[str | None, bool]:
    """What goes wrong when a turn with these calls is read back, if anything, and whether it shows its reasoning."""
    switches = {name: value for name, value in THINKING.items() if template.reads(name)}
    prompt, whole = (
        style.render(messages, TOOLS, len(messages) == 1, **switches).rpartition(QUESTION["content"])[2]
        for messages in ([QUESTION], [QUESTION, turn(list(arguments))])
    )
    if not template.had_calls:
        return "the template was not handed the calls", False
    header = re.sub(r"<[^<>]*$", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071 (These are not paths.)
    reply = whole.removeprefix(header)
    expected = REASONING if REASONING in reply else ""
    for parts in ([reply], list(reply)):
        parser = ReplyParser(style.form, {"forecast": PARAMETERS}, style.form.leaves_reasoning_open(header))
        pieces = [piece for part in parts for piece in parser.feed(part)] + parser.feed("", last=True)
        reasoning, content, calls = gather(pieces)
        try:
            if [(name, json.loads(text)) for name, text in calls] != [("forecast", each) for each in arguments]:
                return f"the calls came back as {calls}", bool(expected)
        except ValueError:
            return f"the arguments came back as {calls}", bool(expected)
        if reasoning != expected:
            return f"the reasoning came back as {reasoning!r}", bool(expected)
        if not is_only_frame(content, style.render([QUESTION, ANSWER], TOOLS, False), style.form.tags):
            return f"{content!r} was left as content", bool(expected)
    return None, bool(expected)


def is_only_frame(content: str, plain_chat: str, tags: set[str]) -> bool:
    """Whether content is only what surrounds any turn, and perhaps one token that ends a turn of calls."""
    frame = PIECE.findall(plain_chat.rpartition(QUESTION["content"])[2])
    pieces = PIECE.findall(content)
    others = [piece for piece in pieces if piece not in frame]
    markup = tags.intersection(pieces) - {frame[-1]}
    return not markup and (not others or (others == pieces[-1:] and others[0].endswith(">")))


def tool_loop(style: ChatStyle) -> str | None:
    """What a prompt for the last step of a tool loop lacks, if anything."""
    results = [{"role": "tool", "tool_call_id": f"call0000{index}", "content": f"Result{index}"} for index in range(2)]
    messages = [{"role": "system", "content": "Rule0"}, {"role": "developer", "content": "Rule1"}, QUESTION]
    messages += [turn([json.dumps(each) for each in ARGUMENTS]), *results]
    try:
        text = style.render(messages, TOOLS)
        interrupted = style.render([*messages, {"role": "user", "content": "Aside"}], TOOLS)
    except TomlmError as error:
        return str(error)
    words = ("Rule0", "Rule1", "rain", "How far ahead", "30000", "Utrecht", "Result0", "Result1")
    missing = [word for word in words if word not in text or word not in interrupted]
    if "Aside" not in interrupted:
        missing.append("Aside")
    return f"the prompt lacks {missing}" if missing else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A folder of .jinja files")
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    counts = dict.fromkeys(("render a call", "whole", "with reasoning", "one call a turn", "wrong", "tool loop"), 0)
    for path in paths:
        template = WatchedTemplate(path.read_text(encoding="utf-8"), TOKENS, path.name)
        style, verdict = ChatStyle(template), "renders no call"
        if renders_a_call(template):
            counts["render a call"] += 1
            if style.name == PLAIN or style.sets_aside_tools:
                verdict = "no format reads its calls"
            else:
                turns = [ARGUMENTS] if style.form.parallel_calls else [[each] for each in ARGUMENTS]
                trips = [round_trip(style, template, arguments) for arguments in turns]
                fault = next((fault for fault, _ in trips if fault), None)
                verdict = fault or ("whole" if len(turns) == 1 else "whole, one call a turn")
                counts["wrong" if fault else "whole"] += 1
                counts["with reasoning"] += not fault and all(shown for _, shown in trips)
                counts["one call a turn"] += not fault and len(turns) > 1
        lacking = tool_loop(style)
        counts["tool loop"] += not lacking
        print(f"{path.stem:50} {style.name:15} {verdict}" + (f"; tool loop: {lacking}" if lacking else ""))
    print(f"\n{len(paths)} templates:", ", ".join(f"{name} {count}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
