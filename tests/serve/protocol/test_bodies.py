import pytest
from pydantic import ValidationError

from tomlm.serve.protocol import RequestError
from tomlm.serve.protocol.bodies import MAX_SCHEMA_BYTES, ChatBody, CompletionBody


@pytest.mark.parametrize(
    ("body", "field"),
    [(CompletionBody, "prompt"), *((ChatBody, field) for field in ("messages", "stop", "choices", "modalities"))],
)
def test_a_long_list_of_bad_items_is_given_up_at_the_first(body, field):
    with pytest.raises(ValidationError) as caught:
        body.model_validate({field: [-1] * 1000})
    assert caught.value.error_count() < 10


@pytest.mark.parametrize(
    "holding",
    [
        lambda text: {"regex": text},
        lambda text: {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": text}}}},
    ],
    ids=["regex", "schema"],
)
def test_the_size_of_a_rule_is_counted_in_utf8_bytes(holding):
    CompletionBody.parse({"prompt": "a"} | holding("é" * (MAX_SCHEMA_BYTES // 2 - 10)))
    with pytest.raises(RequestError, match="limit"):
        CompletionBody.parse({"prompt": "a"} | holding("é" * (MAX_SCHEMA_BYTES // 2 + 1)))


def test_a_bad_token_id_is_not_told_to_be_a_string():
    with pytest.raises(RequestError, match=r"prompt\.0: Input should be greater than or equal to 0"):
        CompletionBody.parse({"prompt": [-1]})
