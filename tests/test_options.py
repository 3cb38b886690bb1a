import math

import pydantic
import pytest

from tomlm import TomlmError
from tomlm.options import RequestOptions
from tomlm.options.load import parse_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 3}, "Did you mean 'max_new_tokens'"),
        ({"temperature": -1}, "temperature: -1"),
        ({"temperature": math.nan}, "finite"),
        ({"top_p": 1.5}, "top_p: 1.5"),
        ({"max_new_tokens": 1.5}, "max_new_tokens"),
        ({"repetition_penalty": 0}, "greater than 0"),
        ({"stop": [""]}, "stop"),
        ({"n": 0}, "for n"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices"),
        ({"regex": "a", "ignore_eos": True}, "Leave out ignore_eos"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(TomlmError, match=message):
        RequestOptions.parse(**options)


def test_convenient_spellings():
    class Answer(pydantic.BaseModel):
        sure: bool

    options = RequestOptions.parse(stop="END", n=None, logit_bias={"7": -1}, json_schema=Answer)
    assert (options.stop, options.n, options.logit_bias) == (("END",), 1, {7: -1.0})
    assert options.constraint == {"json_schema": Answer.model_json_schema()}


@pytest.mark.parametrize(
    ("size", "count"),
    [("4GiB", 2**32), ("1.5 gb", 1_500_000_000), ("512M", 2**29), ("64Ki", 2**16), (4096, 4096), (2e9, 2 * 10**9)],
)
def test_sizes(size, count):
    assert parse_size(size) == count


@pytest.mark.parametrize("size", ["", "GiB", "4 bananas", "-1GB", 0, 0.9, True, math.inf])
def test_bad_sizes(size):
    with pytest.raises(TomlmError, match="such as 4GiB"):
        parse_size(size)
