import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from tests.support_text import SPECIAL_IDS, byte_tokenizer
from tomlm.text.detokenizer import Detokenizer
from tomlm.text.tokenizer import Tokenizer

BYTES = Tokenizer(byte_tokenizer())
SENTENCEPIECE = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
)


def tokenizer_of(pieces, decoder):
    backend = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoder
    return Tokenizer(backend)


def pieces_of(tokenizer, ids, **options):
    detokenizer = Detokenizer(tokenizer, **options)
    return [*map(detokenizer.add, ids), detokenizer.flush()]


@pytest.mark.parametrize(
    ("tokenizer", "ids"), [(BYTES, [0xC3, 0xA9]), (tokenizer_of(["<0xC3>", "<0xA9>"], SENTENCEPIECE), [0, 1])]
)
def test_part_of_a_character_waits_for_the_rest(tokenizer, ids):
    assert pieces_of(tokenizer, ids) == ["", "é", ""]
    assert pieces_of(tokenizer, ids[:1]) == ["", "\ufffd"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 255)), st.booleans())
def test_joined_pieces_equal_the_librarys_own_decoding(ids, keep):
    assert "".join(pieces_of(BYTES, ids, keep_special_tokens=keep)) == BYTES.decode(ids, keep)


@pytest.mark.parametrize(
    ("pieces", "decoder"),
    [
        (["▁a", "▁b", "c"], SENTENCEPIECE),
        (["▁a", "▁b", "c"], decoders.Metaspace()),
        (["a", "Ġb", "c"], decoders.ByteLevel()),
        (["a", "b", "##c"], decoders.WordPiece()),
    ],
)
def test_a_completion_keeps_its_first_space(pieces, decoder):
    tokenizer = tokenizer_of(pieces, decoder)
    assert pieces_of(tokenizer, [1, 2]) == [" b", "c", ""]
    assert tokenizer.decode([0, 1, 2]) == "a bc"


def test_stop_strings_span_tokens_and_false_starts_are_released():
    tokenizer = tokenizer_of(["xE", "N", "Dy"], decoders.Fuse())
    assert pieces_of(tokenizer, [0, 1, 2, 0], stop=["END"]) == ["x", "", "", "", ""]
    assert pieces_of(tokenizer, [0], stop=["END"]) == ["x", "E"]
    assert pieces_of(tokenizer, [0, 1, 0], stop=["END"]) == ["x", "", "ENx", "E"]


@settings(derandomize=True, deadline=None)
@given(st.text("abé", max_size=20), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stop):
    ends = sorted((text.find(each) + len(each), text.find(each)) for each in stop if each in text)
    assert "".join(pieces_of(BYTES, text.encode(), stop=stop)) == (text[: ends[0][1]] if ends else text)


def test_special_tokens_show_only_on_request_and_unknown_ids_never():
    ids = [97, SPECIAL_IDS["<|im_start|>"], 300]
    assert "".join(pieces_of(BYTES, ids)) == "a"
    assert "".join(pieces_of(BYTES, ids, keep_special_tokens=True)) == "a<|im_start|>"
