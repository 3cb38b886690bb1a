import base64
import json
import math
from pathlib import Path

import pytest

from tests.support_text import byte_tokenizer
from tomlm import TomlmError
from tomlm.core.files import read_json
from tomlm.text.assets import TextAssets
from tomlm.text.growth import MAX_GROWTH, growth_by_stage

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
METASPACE = {"type": "Metaspace", "replacement": "▁"}
TEXT = {"Sequence": {"id": "A", "type_id": 0}}
MEMBERS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}


def replace(content, **pattern):
    return {"type": "Replace", "pattern": pattern, "content": content}


def precompiled(*replacements):
    trie = bytes(1024)
    table = len(trie).to_bytes(4, "little") + trie + "".join(f"{text}\0" for text in replacements).encode()
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}


def chain(stage, *rules):
    return {stage: {"type": "Sequence", MEMBERS[stage]: rules}}


def template(pieces, ids=()):
    special = {"s": {"id": "s", "ids": ids, "tokens": ["s"] * len(ids)}}
    return {"post_processor": {"type": "TemplateProcessing", "single": pieces, "pair": [], "special_tokens": special}}


def read(folder, rules):
    (folder / "tokenizer.json").write_text(json.dumps(json.loads(byte_tokenizer().to_str()) | rules))
    return TextAssets.read(folder).tokenizer


# Each only just passes the limit, so that a failure of the check cannot fill the machine's memory.
@pytest.mark.parametrize(
    "rules",
    [
        chain("normalizer", *[replace("ss", String="s")] * 16),
        chain("normalizer", *[replace("s", Regex="")] * 16),
        chain("normalizer", *[replace("s", String="")] * 16),
        chain("normalizer", *[replace("ﷺ", Regex="."), {"type": "NFKC"}] * 3),
        chain("normalizer", {"type": "Prepend", "prepend": "s" * MAX_GROWTH}),
        chain("normalizer", *[precompiled("a", "s" * 200)] * 2),
        {"normalizer": {"normalizers": [{"pattern": {"String": "s"}, "content": "ss"}] * 16}},
        chain("pre_tokenizer", *[BYTE_LEVEL] * 16),
        template([TEXT] * 10_000),
        template([{"SpecialToken": {"id": "s", "type_id": 0}}] * 200, [0] * 200),
        chain("decoder", *[replace("aa", String="a")] * 16),
        chain("decoder", *[{"type": "BPEDecoder", "suffix": ""}] * 16),
    ],
)
def test_rules_that_could_blow_a_text_up_are_refused(tmp_path, rules):
    (stage,) = rules
    with pytest.raises(TomlmError, match=rf"tokenizer\.json: .* its {stage}, .* limit of 32,768"):
        read(tmp_path, rules)


def test_a_sentencepiece_style_tokenizer_is_far_from_the_limit(tmp_path):
    prefix = {"type": "Prepend", "prepend": "▁"}
    rules = chain("normalizer", precompiled("a" * 18), replace(" ", Regex=" {2,}"), prefix, replace("▁", String=" "))
    rules |= {"pre_tokenizer": METASPACE} | chain("decoder", replace(" ", String="▁"), {"type": "Fuse"})
    assert growth_by_stage(rules) == {"normalizer": 72, "pre_tokenizer": 2, "post_processor": 1, "decoder": 1}
    assert read(tmp_path, rules).size == 256


@pytest.mark.reference
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_real_tokenizers_are_far_from_the_limit(name):
    from huggingface_hub import hf_hub_download

    stored = read_json(Path(hf_hub_download(name, "tokenizer.json")))
    assert 1 < math.prod(growth_by_stage(stored).values()) < MAX_GROWTH / 100
