import enum
from typing import Literal

import pydantic
import pytest

from tomlm.core.errors import TomlmError
from tomlm.decide.fields import read_fields


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Everything(pydantic.BaseModel):
    flag: bool = pydantic.Field(description="Is it so?")
    colour: Colour
    stars: Literal[1, 2, 10] | None = None
    colours: set[Colour] = pydantic.Field(min_length=1)
    only: Literal["this"]


def test_a_pydantic_class():
    fields = read_fields(Everything.model_json_schema())
    assert {name: field.choices for name, field in fields.items()} == {
        "flag": (True, False),
        "colour": ("red", "blue"),
        "stars": (1, 2, 10, None),
        "colours": ("red", "blue"),
        "only": ("this",),
    }
    assert fields["flag"].description == "Is it so?"
    assert fields["colours"].count == range(1, 3)


def test_choices_may_have_descriptions():
    field = {"oneOf": [{"const": "p1", "description": "An outage"}, {"const": "p2"}]}
    assert read_fields({"properties": {"a": field}})["a"].notes == ("An outage", "")


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"type": "string"}, "'a' has no list of choices"),
        ({"type": "array"}, "refers to itself or to no schema"),
        ({"enum": []}, "0 choices"),
        ({"enum": [*range(256)]}, "256 choices"),
        ({"enum": [1, "1"]}, "spelt alike"),
        ({"enum": [1, True]}, "are equal"),
        ({"enum": [[1]]}, "Use strings"),
        ({"enum": ["x"], "pattern": "y"}, "'pattern', which a decision cannot honour"),
        ({"type": "boolean", "descripton": ""}, "Did you mean 'description'"),
        ({"type": "array", "items": {"enum": ["x"]}, "minItems": 2}, "cannot hold 2"),
        ({"$ref": "other.json"}, "not in the schema"),
        ({"$ref": "#/properties/a"}, "references in a row"),
        ({"anyOf": [{"$ref": "#/properties/a"}] * 50}, "nested"),
    ],
)
def test_fields_that_cannot_be_decided(field, message):
    with pytest.raises(TomlmError, match=message):
        read_fields({"properties": {"a": field}})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "boolean"}, "must be an object"),
        ({"properties": {"a": {"type": "boolean"}}, "if": {}}, "'if'"),
        ({"properties": {"a": {"type": "boolean"}}, "required": ["b"]}, "no field 'b'"),
    ],
)
def test_schemas_that_cannot_be_decided(schema, message):
    with pytest.raises(TomlmError, match=message):
        read_fields(schema)
