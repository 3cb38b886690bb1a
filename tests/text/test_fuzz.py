"""Random schemas and patterns, some malformed and some costly. Each is refused, or gives output that is valid."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

from tests.support_text import EOS, byte_tokenizer
from tomlm.core.errors import TomlmError
from tomlm.text import grammar_process
from tomlm.text.grammar import Grammars

NUMBERS = [0, 1, -1, 7, 2.5, 10**6, 2**53 + 1, -(2**63), 2**63 - 1, 2**64, 1e300]
JUNK = [None, True, "", "#", [], [[]], {}, {"a": 1}, -1, 10**30]
ENDINGS = [EOS, *b'"]}']


@pytest.fixture(scope="module")
def grammars():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grammar_process, "MAX_CPU_SECONDS", 0.5)
        return Grammars(byte_tokenizer().to_str(), 256, [EOS])


def random_regex(chance, depth=3):
    if not depth:
        return chance.choice(["a", "é", "[0-9]", "[a-f]", "xy", "<s>", "/", r"\.", " "])
    one, other = random_regex(chance, depth - 1), random_regex(chance, depth - 1)
    repeat = chance.choice(["?", "*", "+", "{2}", "{0,3}", "{1,9}", "{99999}"])
    odd = chance.choice([f"({one}", f"({one})?" * 3000, "(" * 500 + one + ")" * 500])
    return chance.choices([one + other, f"({one}|{other})", f"({one}){repeat}", odd], [20, 20, 10, 1])[0]


def random_schema(chance, depth=3):
    def inner():
        return random_schema(chance, depth - 1)

    bound = chance.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
    leaves = [
        lambda: {"type": chance.choice(["integer", "number"]), bound: chance.choice(NUMBERS)},
        lambda: {"type": "string", "pattern": f"^{random_regex(chance, 2)}$"},
        lambda: {"type": "string", "format": chance.choice(["uuid4", "path", "date"])},
        lambda: {"enum": chance.sample(NUMBERS + JUNK, 2)},
        lambda: {"type": chance.choice(["boolean", "null"])},
    ]
    branches = [
        lambda: {"type": "array", "items": inner(), "maxItems": 3, "uniqueItems": chance.random() < 0.3},
        lambda: {"type": "object", "properties": {"a": inner(), "b": inner()}, "required": ["b"]},
        lambda: {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": inner()},
        lambda: {chance.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
        lambda: {"type": "array", "items": {"$ref": "#"}},
    ]
    schema = chance.choice(leaves + branches if depth else leaves)()
    if chance.random() < 0.05:
        schema[chance.choice([*schema, "$ref", "discriminator"])] = chance.choice(JUNK)
    return schema


def random_output(grammar, chance):
    """The text of a walk that likes to close what is open, or None if it does not end soon."""
    text = bytearray()
    for _ in range(150):
        allowed = np.flatnonzero(np.unpackbits(grammar.allowed().view(np.uint8), bitorder="little")).tolist()
        endings = [token for token in ENDINGS if token in allowed]
        token = chance.choice(endings if endings and chance.random() < 0.5 else allowed)
        grammar.advance(token)
        if token == EOS:
            return text.decode()
        text.append(token)
    return None


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 40))])
@pytest.mark.parametrize("form", ["json_schema", "regex"])
def test_a_random_grammar_gives_valid_output_or_a_refusal(grammars, form, seed):
    chance, finished = random.Random(seed), 0
    for _ in range(25):
        rule = random_regex(chance) if form == "regex" else random_schema(chance)
        try:
            text = random_output(grammars.compile(**{form: rule})(), chance)
        except TomlmError:
            continue
        if text is None or len(str(rule)) > 2000:  # Python's own matcher would take too long over a costly pattern.
            continue
        finished += 1
        if form == "regex":
            assert re.fullmatch(rule, text), rule
        elif jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(rule):
            # Formats count, as they do in the grammar. They may be all that tells the branches of a oneOf apart.
            validator = jsonschema.Draft202012Validator(rule, format_checker=jsonschema.FormatChecker())
            assert validator.is_valid(json.loads(text)), (rule, text)
    assert finished >= 5
