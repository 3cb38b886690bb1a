import pytest
import tokenizers

from tomlm import TomlmError
from tomlm.text.tokenizer import Tokenizer


def test_a_pattern_that_backtracks_without_end_is_an_error():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"(a*)*\1b"), "isolated")
    with pytest.raises(TomlmError, match="cannot encode"):
        Tokenizer(backend).encode("a" * 40 + "cb")


def test_a_decoder_that_panics_is_an_error():
    """A panic is no Exception, so it would end the engine's thread and leave every request waiting."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"_": 0}, []))
    backend.decoder = tokenizers.decoders.Strip("_", 1, 1)
    tokenizer = Tokenizer(backend)
    with pytest.raises(TomlmError, match="cannot decode"):
        tokenizer.token_bytes(0)
    with pytest.raises(TomlmError, match="cannot decode"):
        tokenizer.decode([0])
