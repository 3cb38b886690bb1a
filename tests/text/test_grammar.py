import json
import re

import jsonschema
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tomlm.core.errors import TomlmError
from tomlm.text.grammar import Grammars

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
    with pytest.raises(TomlmError, match="could not be followed"):
        grammars.compile(regex="a")().advance(tokenizer.token_to_id(text))


def test_special_tokens_and_ids_past_the_model_are_never_text(tokenizer):
    grammars = Grammars(tokenizer.to_str(), 200, STOPS)
    ids = allowed(grammars.compile(regex=".+")())
    assert grammars.special_tokens == {"<end>": 0, "<eot>": 1, "<tool>": 2}
    assert 2 < min(ids) < max(ids) < 200


def test_a_schema_inside_a_lark_grammar(grammars, tokenizer):
    grammar = grammars.compile(lark=f"start: <[2]> body\nbody: {grammars.lark_json(FLAG)}")()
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
        ({"json_schema": {"anyOf": [{"type": "array", "uniqueItems": True}]}}, "'uniqueItems' at #/anyOf/0"),
        ({"json_schema": {"type": "string", "x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"type": "string", "format": "shoe-size"}}, "shoe-size"),
        ({"json_schema": {"oneOf": [{"type": "string"}, {"maxLength": 2}]}}, "oneOf"),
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
