"""The file format: headers against the gguf package's reader, and block types against its arithmetic."""

import contextlib
import io
import math
import shutil
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gguf import files
from tests.gguf.files import tiny_gguf
from tomlm import TomlmError
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.formats.gguf.blocks import BLOCK_TYPES
from tomlm.core.formats.gguf.file import GgufFile
from tomlm.core.formats.gguf.header import parse_header
from tomlm.core.formats.gguf.names import choose_model
from tomlm.core.formats.gguf.store import GgufStore, Rewrite
from tomlm.loading.locating import locate
from tomlm.text.assets import TextAssets


def random_blocks(kind, shape):
    """Random bytes, but for those that would make a scale infinite."""
    numbers, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (2 * math.prod(shape) // numbers, block_bytes), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = 100 + blocks[:, 0] // 8
    with np.errstate(all="ignore"):
        finite = blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)]
    return finite[: len(blocks) // 2].reshape(*shape[:-1], -1)


def store_of(folder, kind, blocks, rewrite=None):
    path = files.write(folder / "tensor.gguf", "llama", {}, {"w": (kind, blocks)})
    return GgufStore(GgufFile.open(path), {"w": rewrite or Rewrite()})


def test_a_header_reads_as_in_the_gguf_package():
    path = tiny_gguf("qwen35", Type.Q4_0)
    ours, theirs = GgufFile.open(path), gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == {key: pytest.approx(value) for key, value in fields.items()}
    assert {name: (info.shape, info.type, info.offset, info.nbytes) for name, info in ours.tensors.items()} == {
        each.name: (tuple(each.shape[::-1]), each.tensor_type, each.data_offset, each.n_bytes)
        for each in theirs.tensors
    }


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_a_block_type_is_repacked_exactly_and_barely_grows(tmp_path, kind):
    blocks = random_blocks(kind, (3, 100, 512))
    matrix = store_of(tmp_path, kind, blocks).read_packed("w")
    np.testing.assert_array_equal(matrix.to_numpy(), gguf.dequantize(blocks, kind))
    assert sum(array.nbytes for array in matrix.arrays().values()) <= 1.2 * blocks.nbytes


@pytest.mark.parametrize("kind", [Type.Q4_K, Type.Q6_K, Type.Q8_0], ids=lambda kind: kind.name)
def test_rows_and_columns_are_reordered_while_packed(tmp_path, kind):
    blocks = random_blocks(kind, (8, 768))
    store = store_of(tmp_path, kind, blocks, Rewrite(rows=[1, 3, 2, 1], columns=[1, 3, 2, 128]))
    expected = gguf.dequantize(blocks, kind)[[0, 1, 2, 4, 6, 3, 5, 7]].reshape(8, 6, 128)[:, [0, 2, 4, 1, 3, 5]]
    np.testing.assert_array_equal(store.read_packed("w").to_numpy(), expected.reshape(8, 768))


def test_another_block_type_is_unpacked_with_a_notice(tmp_path, caplog):
    blocks = random_blocks(Type.TQ2_0, (4, 256))
    store = store_of(tmp_path, Type.TQ2_0, blocks)
    assert store.headers["w"].encoding == "plain"
    np.testing.assert_array_equal(store.read("w"), gguf.dequantize(blocks, Type.TQ2_0))
    assert "holds TQ2_0, which cannot stay packed" in caplog.text


def test_a_split_model_opens_from_any_part_or_its_folder_and_needs_them_all(tmp_path):
    files.write_case(tmp_path / "model.gguf", split_max_tensors=10, small_first_shard=True)
    first, second, third = sorted(tmp_path.iterdir())
    whole = Source.of(tiny_gguf())
    for split in (Source.of(second), Source.of(locate(tmp_path, weights=True))):
        assert (split.config, split.open().fingerprint()) == (whole.config, whole.open().fingerprint())
    shutil.copy(second, third)
    with pytest.raises(TomlmError, match="is not part 3 of 3"):
        Source.of(first)
    third.unlink()
    with pytest.raises(TomlmError, match=r"00003-of-00003.gguf is missing"):
        Source.of(first)
    with pytest.raises(TomlmError, match="Keep the names"):
        Source.of(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_with_no_suffix_is_known_by_its_first_bytes(tmp_path):
    path = shutil.copy(tiny_gguf(), tmp_path / "sha256-0123")
    assert Source.of(locate(path, weights=True)).config["model_type"] == "llama"


def start(tensors=0, keys=1, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


KEY = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "is not a GGUF file"),
        (start(version=1), "version 1 of GGUF"),
        (start(version=3 << 24), "big-endian"),
        (start(), "is truncated"),
        (start(tensors=2**60), "tensors, and the limit is"),
        (start(keys=2**60), "metadata keys, and the limit is"),
        (start() + struct.pack("<Q", 2**60), "claims more than the limit"),
        (start() + KEY + struct.pack("<IIQ", 9, 0, 2**60), "items in 'k', and the limit is"),
        (start() + KEY + struct.pack("<IIQ", 9, 9, 1), "is not a number, a text or a list of those"),
        (start(1, 0) + KEY + struct.pack("<IQIQ", 1, 2**60, 0, 0), "is truncated: it has"),
        (start(1, 0) + KEY + struct.pack("<IQIQ", 1, 32, 999, 0), "type 999"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, data, message):
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(TomlmError, match=rf"model\.gguf .*{message}"):
        Source.of(locate(tmp_path / "model.gguf", weights=True))


def test_a_file_cut_anywhere_is_refused_as_truncated():
    data = tiny_gguf().read_bytes()
    for size in (*range(4, 7000, 97), len(data) - 1):
        with pytest.raises(TomlmError, match="is truncated"):
            parse_header(io.BytesIO(data[:size]).read, size, "model.gguf")


@pytest.mark.full
@settings(max_examples=300, deadline=None, database=None)
@given(st.sampled_from(["llama3", "qwen35", "gemma3", "deepseek2_split"]), st.randoms(use_true_random=True))
def test_a_header_with_random_faults_opens_or_is_refused(tmp_path_factory, case, random):
    source = tiny_gguf(case, Type.Q8_0)
    data, end = bytearray(source.read_bytes()), min(info.offset for info in GgufFile.open(source).tensors.values())
    for _ in range(random.randint(1, 3)):  # The model's keys come first, and deserve the most faults.
        data[random.randrange(random.choice([1200, end]))] = random.choice([0, 1, 8, 9, 255, random.randrange(256)])
    (path := tmp_path_factory.mktemp("fuzz") / "model.gguf").write_bytes(data)
    with contextlib.suppress(TomlmError):
        compile_model(Source.of(path))
    with contextlib.suppress(TomlmError):
        TextAssets.read(path)


PUBLISHED = [
    *("M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "m.q8_0.gguf", "M-BF16.gguf", "M-F16.gguf"),
    *("mmproj-F16.gguf", "Q6_K/M-Q6_K-00002-of-00002.gguf", "Q6_K/M-Q6_K-00001-of-00002.gguf", "README.md"),
    *("M-Q5_0.gguf", "M-Q5_0-00001-of-00002.gguf", "A-Q2_K.gguf", "B-Q2_K.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("Q4_K_M", "M-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "M-UD-Q4_K_M.gguf"),
        ("q4_k_xl", "M-UD-Q4_K_XL.gguf"),
        ("Q8_0", "m.q8_0.gguf"),
        ("F16", "M-F16.gguf"),
        ("Q6_K", "Q6_K/M-Q6_K-00001-of-00002.gguf"),
        ("Q5_0", "M-Q5_0.gguf"),
        ("B-Q2_K.gguf", "B-Q2_K.gguf"),
    ],
)
def test_a_tag_picks_one_model(tag, chosen):
    assert choose_model(PUBLISHED, tag, "repo") == chosen


@pytest.mark.parametrize(("tag", "message"), [("Q4_K", "has no Q4_K.* It has BF16, F16"), ("Q2_K", "several files")])
def test_a_tag_that_picks_none_or_several_lists_the_choices(tag, message):
    with pytest.raises(TomlmError, match=message):
        choose_model(PUBLISHED, tag, "repo")
