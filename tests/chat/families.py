"""A small chat template for each family, which writes calls as the family's own does."""

FRAME = """\
{%- macro marked(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ marked(x) }}
{{- ',' * (not loop.last) }}{% endfor %}}
{%- elif v is iterable %}[{{ marked(v[0]) }}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}
{%- macro bare(v) %}{{ v if v is string else v | tojson }}{% endmacro %}
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for m in messages %}[{{ m.role }}]{% if m.reasoning_content %}THINK{% endif %}{{ m.content }}
{%- if m.tool_calls %}BEFORE{% for c in m.tool_calls %}{% set n, a = c.function.name, c.function.arguments %}CALL
{%- if not loop.last %}COMMA{% endif %}{% endfor %}AFTER{% endif %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}"""

OBJECT = '{"name": "{{ n }}", "arguments": {{ a | tojson }}}'
THINK = "<think>%s</think>"
MISTRAL = "[THINK]%s[/THINK]"
COHERE = "<|START_THINKING|>%s<|END_THINKING|>"
NUMBERED = '{"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ n }}", "parameters": {{ a | tojson }}}'


def each(argument):
    return "{% for k, v in a.items() %}" + argument + "{% endfor %}"


def template(think, call, before="", comma="", after=""):
    parts = {"BEFORE": before, "COMMA": comma, "AFTER": after, "CALL": call}
    source = FRAME.replace("THINK", think and think % "{{ m.reasoning_content }}")
    for slot, text in parts.items():
        source = source.replace("%}" + slot, "%}" + text.replace("\n", "{{ '\\n' }}"))
    return source


DSML_ARGUMENTS = each(
    '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">{{ bare(v) }}</｜DSML｜parameter>\n'
)
DSML = '<｜DSML｜invoke name="{{ n }}">\n' + DSML_ARGUMENTS + "</｜DSML｜invoke>"
TEMPLATES = {
    "qwen": template(THINK, f"<tool_call>\n{OBJECT}\n</tool_call>"),
    "qwen_xml": template(
        THINK,
        "<tool_call>\n<function={{ n }}>\n"
        + each("<parameter={{ k }}>\n{{ bare(v) }}\n</parameter>\n")
        + "</function>\n</tool_call>",
    ),
    "gemma4": template("<|channel>thought %s<channel|>", "<|tool_call>call:{{ n }}{{ marked(a) }}<tool_call|>"),
    "glm": template(
        THINK,
        "<tool_call>{{ n }}\n"
        + each("<arg_key>{{ k }}</arg_key>\n<arg_value>{{ bare(v) }}</arg_value>\n")
        + "</tool_call>",
    ),
    "glm4_7": template(
        THINK,
        "<tool_call>{{ n }}" + each("<arg_key>{{ k }}</arg_key><arg_value>{{ bare(v) }}</arg_value>") + "</tool_call>",
    ),
    "mistral_v3": template(MISTRAL, OBJECT[:-1] + ', "id": "{{ c.id }}"}', "[TOOL_CALLS] [", ", ", "]"),
    "mistral_v11": template(MISTRAL, "[TOOL_CALLS]{{ n }}[CALL_ID]{{ c.id }}[ARGS]{{ a | tojson }}"),
    "mistral_v13": template(MISTRAL, "[TOOL_CALLS]{{ n }}[ARGS]{{ a | tojson }}"),
    "kimi": template(
        THINK,
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ a | tojson }}<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "minimax_m1": template(THINK, OBJECT, "<tool_calls>\n", "\n", "\n</tool_calls>"),
    "minimax_m2": template(
        THINK,
        '<invoke name="{{ n }}">\n' + each('<parameter name="{{ k }}">{{ bare(v) }}</parameter>\n') + "</invoke>\n",
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "deepseek_v3_2": template(THINK, DSML, "<｜DSML｜function_calls>\n", "\n", "\n</｜DSML｜function_calls>"),
    "deepseek_v4": template(THINK, DSML, "<｜DSML｜tool_calls>\n", "\n", "\n</｜DSML｜tool_calls>"),
    "lfm2": template(
        THINK,
        "{{ n }}(" + each("{{ k }}={{ v | pprint }}{{ ', ' * (not loop.last) }}") + ")",
        *("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    ),
    "granite3": template(THINK, OBJECT, "<|tool_call|>[", ", ", "]"),
    "command_r": template(COHERE, NUMBERED, "<|START_ACTION|>[\n    ", ",\n    ", "\n]<|END_ACTION|>"),
    "seed_oss": template(
        "<seed:think>%s</seed:think>",
        "<seed:tool_call>\n<function={{ n }}>\n"
        + each("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</seed:tool_call>",
    ),
    "apertus": template(
        "<|inner_prefix|>%s<|inner_suffix|>",
        '{"{{ n }}": {{ a | tojson }}}',
        *("<|tools_prefix|>[", ", ", "]<|tools_suffix|>"),
    ),
    "apriel": template("<thinking>%s</thinking>", OBJECT, "<tool_calls>[", ", ", "]</tool_calls>"),
}
