import dataclasses

from tests.serve.protocol.scripted import scripted
from tests.support_text import EOS


def test_echo_with_no_tokenizer_gives_the_prompts_ids():
    service = scripted("c")
    service.frontend._text = dataclasses.replace(service.frontend._text, tokenizer=None)
    for echo, expected in {False: [99, EOS], True: [97, 98, 99, EOS]}.items():
        reply = service.answer("/v1/completions", {"prompt": [97, 98], "echo": echo}).result()
        assert reply["choices"][0]["token_ids"] == expected
