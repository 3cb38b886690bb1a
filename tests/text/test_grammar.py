import decimal
import enum
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from tomlm.core.errors import TomlmError
from tomlm.text import grammar_process
from tomlm.text.grammar import Grammars
from tomlm.text.json_schema import lark_definition

STOPS = (0, 1)
FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"], "additionalProperties": False}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<end>", "<eot>", "<tool>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(['{"a": true,\n    "b": false} new york'], trainer)
    return tokenizer


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer.to_str(), tokenizer.get_vocab_size() + 100, STOPS)


def allowed(grammar):
    return np.flatnonzero(np.unpackbits(grammar.allowed().view(np.uint8), bitorder="little")).tolist()


def write(grammar, ids):
    """Whether the grammar allows these tokens and then a stop. Like the engine, this tells it of the stop."""
    for token in [*ids, STOPS[0]]:
        if token not in allowed(grammar):
            return False
        grammar.advance(token)
    return True


def walk(grammar, choose, limit):
    ids = []
    while (token := choose(allowed(grammar))) not in STOPS:
        grammar.advance(int(token))
        ids.append(token)
        assert len(ids) < limit
    return ids


@pytest.mark.parametrize("blank", [" ", "\n", "\t"])
def test_a_model_that_prefers_blanks_still_finishes(grammars, tokenizer, blank):
    def blanks_first(ids):
        texts = [tokenizer.decode([token]) for token in ids]
        return max(zip(ids, texts, strict=True), key=lambda pair: (pair[1] == blank, pair[1].isspace()))[0]

    text = tokenizer.decode(walk(grammars.compile(json_schema=FLAG)(), blanks_first, limit=120))
    assert any(character.isspace() for character in text)
    jsonschema.validate(json.loads(text), FLAG)


def test_random_walks_stay_inside_a_regex_or_the_choices(grammars, tokenizer):
    choose = np.random.default_rng(0).choice
    choices = ["new", "new york", 'é "😀"\\', ""]
    by_choice, by_regex = grammars.compile(choices=choices), grammars.compile(regex=r"[a-c]{2}-\d/")
    assert {tokenizer.decode(walk(by_choice(), choose, 20)) for _ in range(100)} == set(choices)
    assert all(re.fullmatch(r"[a-c]{2}-\d/", tokenizer.decode(walk(by_regex(), choose, 20))) for _ in range(20))


def test_rewinding_retraces_every_mask_even_past_a_stop(grammars, tokenizer):
    grammar, masks = grammars.compile(json_schema=FLAG)(), []
    for token in [*tokenizer.encode('{"a": true}').ids, STOPS[1]]:
        masks.append(allowed(grammar))
        grammar.advance(token)
    assert masks[-1] == allowed(grammar) == list(STOPS)
    grammar.rewind(2)
    assert allowed(grammar) == masks[-2]
    grammar.rewind(len(masks) - 2)
    assert allowed(grammar) == masks[0]


@pytest.mark.parametrize("text", ["<end>", "b"])
def test_an_illegal_token_is_an_error(grammars, tokenizer, text):
    grammar = grammars.compile(regex="a")()
    with pytest.raises(TomlmError, match=r"could not be followed|cannot end here"):
        grammar.advance(tokenizer.token_to_id(text)) or grammar.allowed()


def test_special_tokens_and_ids_past_the_model_are_never_text(tokenizer):
    grammars = Grammars(tokenizer.to_str(), 200, STOPS)
    ids = allowed(grammars.compile(regex=".+")())
    assert grammars.special_tokens == {"<end>": 0, "<eot>": 1, "<tool>": 2}
    assert 2 < min(ids) < max(ids) < 200


def test_a_schema_inside_a_lark_grammar(grammars, tokenizer):
    grammar = grammars.compile(lark=f"start: <[2]> body\nbody{lark_definition(FLAG)}")()
    ids = walk(grammar, max, limit=120)
    assert ids[0] == 2
    jsonschema.validate(json.loads(tokenizer.decode(ids[1:])), FLAG)


def test_names_and_annotations_are_not_taken_for_keywords(grammars):
    schema = {"type": "object", "x-owner": "us", "properties": {"not": {"const": {"if": 1}, "description": "A note"}}}
    assert allowed(grammars.compile(json_schema=schema)())


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"json_schema": {"properties": {"a": {"maxLenght": 3}}}}, "'maxLenght' at #/properties/a.*'maxLength'"),
        ({"json_schema": {"anyOf": [{"type": "array", "distinct": True}]}}, "'distinct' at #/anyOf/0"),
        ({"json_schema": {"type": "string", "x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"type": "string", "format": "shoe-size"}}, "shoe-size"),
        ({"json_schema": {"enum": [1234567890123456789]}}, "would be rounded"),
        ({"json_schema": {"const": {"ids": [2**64]}}}, "would be rounded"),
        ({"json_schema": {"type": "integer", "minimum": 10**400}}, "cannot fit 64 bits"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"const": float("nan")}}, "not plain JSON"),
        ({"json_schema": nested(5000)}, "nested"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choices": []}, "one or more"),
        ({"choices": ["a" * 2**20]}, "larger than the limit"),
        ({"choices": ["a"], "regex": "a"}, "only one"),
    ],
)
def test_what_cannot_be_enforced_is_refused(grammars, form, message):
    with pytest.raises(TomlmError, match=message):
        grammars.compile(**form)


def test_a_long_chain_of_references_is_refused_and_ends_no_process(grammars):
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(12_000)}
    with pytest.raises(TomlmError, match="cannot be enforced"):
        grammars.compile(json_schema={"$defs": chain | {"d12000": {"type": "null"}}, "$ref": "#/$defs/d0"})
    assert allowed(grammars.compile(regex="still here")())


@pytest.mark.parametrize("prefix", ["", "x{40}"])
def test_a_costly_grammar_fails_alone_whenever_its_cost_comes(tokenizer, monkeypatch, prefix):
    monkeypatch.setattr(grammar_process, "MAX_CPU_SECONDS", 0.3)
    grammars = Grammars(tokenizer.to_str(), 300, STOPS)
    other = grammars.compile(regex="ab")()
    with pytest.raises(TomlmError, match=r"went past the limit|too many expressions"):
        walk(grammars.compile(regex=prefix + "a?" * 30_000)(), max, limit=100)
    assert tokenizer.decode(walk(other, max, limit=5)) == "ab"


def test_thousands_of_optional_properties_are_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(grammar_process, "MAX_CPU_SECONDS", 0.3)
    schema = {"type": "object", "properties": {f"p{n}": {} for n in range(6000)}}
    with pytest.raises(TomlmError, match="cannot be enforced"):
        Grammars(tokenizer.to_str(), 300, STOPS).compile(json_schema=schema)


def test_bounds_past_2_to_the_53_hold_and_the_int64_range_is_accepted(grammars, tokenizer):
    def allows(number, **bounds):
        return write(grammars.compile(json_schema={"type": "integer", **bounds})(), tokenizer.encode(str(number)).ids)

    for number in (-(2**63) - 1, -(2**62), 0, 2**62, 2**63):
        assert allows(number, minimum=-(2**63), maximum=2**63 - 1) == (abs(number) < 2**63)
    assert allows(5, minimum=0, maximum=2**64 - 1)
    assert allows(2**53 + 2, minimum=2**53 + 1, maximum=2**53 + 3)
    assert not any(allows(2**53 + n, minimum=2**53 + 1, maximum=2**53 + 3) for n in (0, 4))
    assert not allows(2**60, exclusiveMinimum=2**60)


@pytest.mark.parametrize(
    ("schema", "start", "digit"),
    [
        ({"type": "integer"}, "", "7"),
        ({"type": "number"}, "0.", "3"),
        ({"type": "number"}, "1e-", "9"),
        ({"type": "number", "exclusiveMinimum": 0}, "0.", "0"),
        ({"type": "object"}, '{"population": ', "1"),
    ],
)
def test_a_model_that_prefers_digits_still_ends_its_number(grammars, tokenizer, schema, start, digit):
    grammar = grammars.compile(json_schema=schema)()
    for token in tokenizer.encode(start).ids:
        grammar.advance(token)
    likes = [tokenizer.token_to_id(digit), *STOPS, *map(tokenizer.token_to_id, "}5")]
    ids = walk(grammar, lambda ids: next(token for token in likes if token in ids), limit=25)
    jsonschema.validate(json.loads(start + tokenizer.decode(ids)), schema)


@pytest.mark.parametrize("rules", [{}, {"pattern": "^[0-9]+$"}])
def test_a_string_may_hold_any_number_of_digits(grammars, tokenizer, rules):
    grammar = grammars.compile(json_schema={"type": "string"} | rules)()
    assert write(grammar, tokenizer.encode(json.dumps("1" * 50)).ids)


def test_forced_text_is_written_even_if_the_tokenizer_would_change_it(tokenizer):
    changing = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    changing.add_tokens(["<think>"])
    changing.normalizer = normalizers.NFC()
    for add_prefix_space in (False, True):
        changing.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
        grammars = Grammars(changing.to_str(), 400, STOPS)
        for text in ("\u09b9\u09df", "<think>abc", "a<end>", "york"):
            assert changing.decode(walk(grammars.compile(choices=[text])(), max, limit=20)) == text
            assert changing.decode(walk(grammars.compile(regex=text)(), max, limit=20)) == text


def test_forced_text_keeps_the_tokenizers_own_spelling(grammars, tokenizer):
    assert allowed(grammars.compile(choices=["new york"])()) == tokenizer.encode("new").ids


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (Path, '"/tmp/a"', "1"),
        (pydantic.UUID4, '"12345678-1234-4234-8234-123456789abc"', '"12345678-1234-1234-8234-123456789abc"'),
        (dict[Colour, int], '{"red": 1, "blue": 2}', '{"green": 1}'),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], '{"kind": "dog"}', "{}"),
        (decimal.Decimal, '"1.5"', "true"),
        (pydantic.IPvAnyAddress, '"10.0.0.1"', '"home"'),
    ],
)
def test_ordinary_pydantic_types_are_served(grammars, tokenizer, kind, good, bad):
    adapter = pydantic.TypeAdapter(kind)
    new_grammar = grammars.compile(json_schema=adapter.json_schema())
    adapter.validate_json(good)
    assert write(new_grammar(), tokenizer.encode(good).ids)
    assert not write(new_grammar(), tokenizer.encode(bad).ids)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (pydantic.TypeAdapter(set[str]).json_schema(), '["a", "b"]', '["a", "a"]'),
        ({"oneOf": [{"const": 1}, {"const": 2}, {"enum": [2, 3]}]}, "1", "2"),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, '{"a": 1}', '{"ab": 1}'),
        ({"type": "integer", "not": {"multipleOf": 3}}, "10", "12"),
    ],
)
def test_what_no_grammar_can_enforce_is_checked_at_the_end(grammars, tokenizer, schema, good, bad):
    new_grammar = grammars.compile(json_schema=schema)
    assert write(new_grammar(), tokenizer.encode(good).ids)
    with pytest.raises(TomlmError, match="schema was not met: the output breaks"):
        write(new_grammar(), tokenizer.encode(bad).ids)
