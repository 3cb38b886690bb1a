"""A host's shard of a weight, read alone, against the same part of the whole."""

import jax
import numpy as np
import pytest

from tests.core.formats.test_published import CASES, checkpoints
from tests.support import tiny_checkpoint
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.weights.sources import unpacked
from tomlm.core.formats import safetensors
from tomlm.core.options import CompileOptions
from tomlm.runtime.execute.sharding import cut, shard_of


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt_oss", {"tp": 2, "ep": 2}),  # Transposed stacks, with gate and up interleaved.
        ("deepseek_v3", {"tp": 2, "ep": 2}),  # A tensor for each expert.
        ("deepseek_v3", {"tp": 2, "ep": 2, "quantize": "fp8"}),
        ("gpt2", {"tp": 4}),  # Queries, keys and values in one tensor.
    ],
)
def test_a_shard_is_read_without_its_whole_tensor(name, options, monkeypatch):
    compiled = compile_model(tiny_checkpoint(name), CompileOptions(**options))
    manifest = compiled.manifest
    wholes = {name: compiled.read_weight(name) for name, info in manifest.weights.items() if info.splits}
    if "quantize" not in options:  # Rows are rounded whole.
        monkeypatch.delattr(safetensors.SafetensorsStore, "read")
    checked = 0
    for name, whole in wholes.items():
        info = manifest.weights[name]
        for host in ([0], [2, 3], [3]):
            if not (shard := shard_of(info, manifest, host)):
                continue
            part, expected = compiled.read_weight(name, shard), unpacked(whole)
            for axis, indices in shard.items():
                expected = expected.take(indices, axis)
            np.testing.assert_array_equal(unpacked(part), expected, name)
            shares = cut(part, info, manifest, host[-1], shard), cut(whole, info, manifest, host[-1])
            np.testing.assert_equal(*map(jax.tree.leaves, shares))
            checked += 1
    assert checked >= 2 * len(wholes) > 0


@pytest.mark.parametrize("case", CASES)
def test_a_part_of_a_packed_checkpoint_equals_that_part_unpacked(case):
    packed, plain = map(compile_model, checkpoints(case))
    for name, info in packed.manifest.weights.items():
        selection = {0: np.arange(1, info.shape[0], 2)}
        expected = unpacked(plain.read_weight(name))[1::2]
        if 0 < info.group < info.shape[-1] and info.abstract().order is None:  # An order moves the columns.
            selection[len(info.shape) - 1] = np.arange(info.group, info.shape[-1])
            expected = expected[..., info.group :]
        np.testing.assert_array_equal(unpacked(packed.read_weight(name, selection)), expected, name)
