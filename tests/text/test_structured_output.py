import json
import re
import runpy
import sys

import jsonschema
import pytest

from tests.support_text import tiny_frontend, tiny_text_checkpoint
from tomlm.core.errors import TomlmError
from tomlm.options import RequestOptions


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


BOOLEAN = {"type": "boolean"}
WORD = {"type": "string", "minLength": 1, "maxLength": 5}
SCHEMAS = [
    record(ok=BOOLEAN, name=WORD),
    {"type": "array", "items": {"type": "integer", "minimum": -5, "maximum": 120}, "minItems": 1, "maxItems": 4},
    {"enum": ["é😀", 'a"b', 3.5, None, {"k": [1]}]},
    {"anyOf": [record(a=WORD), {"type": "null"}, {"type": "number", "exclusiveMinimum": 0, "maximum": 1}]},
    {"oneOf": [record(kind={"const": "a"}, x=BOOLEAN), record(kind={"const": "b"})]},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"}, day={"type": "string", "format": "date"}),
    {"type": "array", "prefixItems": [BOOLEAN, WORD], "items": False, "minItems": 2},
    {"$defs": {"list": record(next={"anyOf": [{"$ref": "#/$defs/list"}, {"type": "null"}]})}, "$ref": "#/$defs/list"},
    record(a=BOOLEAN, b={"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 99}) | {"required": ["b"]},
    {"allOf": [{"type": "string", "maxLength": 4}, {"minLength": 2}]},
]


def test_200_generations_in_mixed_batches_all_validate():
    frontend, cases = tiny_frontend(), [(seed, SCHEMAS[seed % len(SCHEMAS)]) for seed in range(200)]
    options = [
        RequestOptions.parse(json_schema=schema, seed=seed, temperature=1, max_new_tokens=150) for seed, schema in cases
    ]
    completions = frontend.complete([frontend.prepare("JSON:", each) for each in options])
    finished = [
        (done.text, schema)
        for done, (_, schema) in zip(completions, cases, strict=True)
        if done.finish_reason == "stop"
    ]
    for text, schema in finished:
        jsonschema.validate(json.loads(text), schema)
    assert {done.finish_reason for done in completions} <= {"stop", "length"}
    assert all(sum(schema is each for _, each in finished) >= 5 for schema in SCHEMAS)
    assert len({text for text, _ in finished}) > 100


def test_output_that_fails_its_check_fails_its_request():
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    prepared = tiny_frontend().prepare("JSON:", RequestOptions.parse(json_schema=schema))
    with pytest.raises(TomlmError, match="breaks its 'uniqueItems'"):
        tiny_frontend().complete([prepared])


def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tiny_text_checkpoint())])
    runpy.run_path("examples/structured_output.py")
    city, date, verdict = capsys.readouterr().out.removesuffix("\n").split("\n")
    assert [*json.loads(city)] == ["name", "founded", "is_capital"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\d", date)
    assert verdict in ("Yes", "No")
