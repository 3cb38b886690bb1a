"""The Triton matmul: its real PTX executed against the XLA twin, and published shapes compiled for each card."""

import dataclasses
import functools
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("jax_triton")

from jax_triton import triton_lib
from triton.backends.nvidia.compiler import get_ptxas

from tests.core.formats.encodings import AFFINE
from tests.ptx import emulated
from tomlm.core.formats.affine import Affine
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.core.kernels.cuda.triton import matmul
from tomlm.core.kernels.cuda.triton.matmul import TritonBlocking, take, tile
from tomlm.core.kernels.profile import GPU
from tomlm.core.kernels.xla import linear as twin

pytestmark = pytest.mark.cuda

CARDS = {name: datasheet.card for name, datasheet in TARGETS.items()}
EXECUTED = ("rtx3090", "rtx4090", "h100", "b200", "rtx5090")
COMPILED = ("a100", *EXECUTED)
WHOLE_ROW = 1 << 20
QUANTIZED = [("int4", 32), ("fp4", 32), ("int8", 32), ("fp8", 128), ("fp8", WHOLE_ROW)]
ODD_GROUPS = [("fp8", 2), ("fp8", 16), ("fp8", 32), ("fp8", 48), ("fp8", 96)]
PUBLISHED = list(AFFINE.values())
PLAIN = ("plain", 0)


def cases(cards, encodings, quick):
    """Every encoding on every card. `quick` names the pairs of a card and an encoding that run by default."""
    params = [
        pytest.param(card, encoding, group, marks=() if (card, (encoding, group)) in quick else pytest.mark.full)
        for card in cards
        for encoding, group in encodings
    ]
    return pytest.mark.parametrize(("card", "encoding", "group"), params, ids=str)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype(jnp.bfloat16)


def draw(shape, encoding, group):
    """A matrix of random codes, with scales of either sign that use all their bits."""
    if encoding == "plain":
        return Matrix.plain(normal(*shape))
    random = np.random.default_rng(0)
    if isinstance(encoding, Affine):
        return Matrix.random(random, shape, encoding, min(group, shape[-1]), 1)
    like = Matrix.abstract(shape, jnp.bfloat16, encoding, min(group, shape[-1]))
    values = random.integers(0, 256, like.values.shape, np.uint8)
    scales = (
        random.integers(120, 130, like.scales.shape) if encoding == "fp4" else random.normal(size=like.scales.shape)
    )
    return dataclasses.replace(like, values=as_codes(values, like), scales=scales.astype(like.scales.dtype))


def as_codes(values, matrix):
    if matrix.encoding == "fp8":  # Its two NaNs are no weights.
        values = np.where(values & 0x7F == 0x7F, 0, values)
    return values.astype(np.uint8).view(matrix.values.dtype)


def execute(function, card, x, matrix, sizes):
    assert matmul.obstacle(matrix) is None
    with emulated(CARDS[card]) as gpu:
        result = np.asarray(function(x, tile(matrix), np.asarray(sizes, np.int32), CARDS[card]))
    assert gpu.launches == {"matmul": 1}
    return result


def assert_close(ours, twins, tolerance):
    """Relative to each row's largest value."""
    assert ours.dtype == twins.dtype
    ours, twins = np.asarray(ours, np.float32), np.asarray(twins, np.float32)
    assert (np.abs(ours - twins) / np.abs(twins).max(-1, keepdims=True)).max() <= tolerance


def check_linear(card, matrix, rows, live):
    x = normal(rows, matrix.shape[-1])
    x[live:] = np.nan
    ours = execute(matmul.linear, card, x, matrix, live)
    # The operands are rounded alike, so only the order of the float32 sums differs.
    assert_close(ours[:live], twin.linear(jnp.asarray(x[:live]), matrix, jnp.bfloat16), 1e-5)
    assert not ours[live:].any()


def check_grouped(card, matrix, rows, sizes, dtype=jnp.bfloat16):
    x, live = normal(rows, matrix.shape[-1]).astype(dtype), sum(sizes)
    x[live:] = np.nan
    ours = execute(matmul.grouped_linear, card, x, matrix, sizes)
    twins = twin.grouped_linear(jnp.asarray(x), jax.device_put(matrix), jnp.array(sizes), jnp.bfloat16)
    assert_close(ours[:live], twins[:live], 2**-7 if dtype == jnp.bfloat16 else 1e-5)
    assert np.isnan(ours[live:].astype(np.float32)).all(), (
        "the emulator's outputs start as NaN, and these have no expert"
    )


@cases(EXECUTED, QUANTIZED, quick=[("rtx3090", each) for each in QUANTIZED[:4]])
def test_every_code_in_every_place_is_rounded_exactly_as_the_twin_rounds_it(card, encoding, group):
    matrix = draw((256, 128), encoding, group)
    every_byte = np.add.outer(np.arange(256), 37 * np.arange(matrix.values.shape[1])) % 256
    random = np.random.default_rng(2)
    if encoding == "fp4":  # Every exponent whose weights are normal and finite.
        scales = random.integers(2, 253, matrix.scales.shape)
    else:  # From float16's subnormals to near its largest.
        scales = random.uniform(-1, 1, matrix.scales.shape) * 2.0 ** random.integers(-22, 16, matrix.scales.shape)
    matrix = dataclasses.replace(matrix, values=as_codes(every_byte, matrix), scales=scales.astype(matrix.scales.dtype))
    weights = execute(matmul.linear, card, np.eye(128, dtype=jnp.bfloat16), matrix, 128).T
    np.testing.assert_array_equal(weights, np.asarray(matrix.unpack(jnp.bfloat16), np.float32))


@cases(("rtx3090", "h100"), PUBLISHED, quick=[])
def test_affine_weights_are_rounded_exactly_as_the_twin_rounds_them(card, encoding, group):
    matrix = draw((24, 384), encoding, group)
    weights = execute(matmul.linear, card, np.eye(384, dtype=jnp.bfloat16)[1::7], matrix, 55).T
    np.testing.assert_array_equal(weights, matrix.to_numpy().astype(jnp.bfloat16).astype(np.float32)[:, 1::7])


@cases(EXECUTED, [AFFINE["Q3_K"], AFFINE["AWQ"], AFFINE["NVFP4"]], quick=[("rtx4090", AFFINE["Q3_K"])])
def test_affine_experts_with_split_and_ragged_inputs(card, encoding, group):
    check_grouped(card, draw((3, 20, 1072), encoding, group), rows=8, sizes=[2, 0, 3])


@pytest.mark.full
@pytest.mark.parametrize("name", AFFINE)
def test_rows_taken_from_a_tiled_affine_matrix_have_the_original_weights(name):
    matrix, ids = draw((20, 300), *AFFINE[name]), np.array([19, 0, 7, 7])
    tiled = tile(matrix)
    np.testing.assert_array_equal(jax.jit(take)(tiled, ids).to_numpy(), matrix.to_numpy()[ids])
    assert tile(jax.eval_shape(lambda same: same, matrix)) == jax.eval_shape(lambda same: same, tiled)


@cases(EXECUTED, [*QUANTIZED, ("fp8", 48), ("fp8", 96)], quick=[("rtx4090", ("int4", 32)), ("rtx5090", ("fp8", 48))])
def test_a_few_rows_split_ragged_inputs_unevenly(card, encoding, group):
    matrix = draw((70, 1312 if encoding == "fp4" else 1302), encoding, group)
    blocking = TritonBlocking.choose(8, tile(matrix), CARDS[card])
    assert blocking.splits > 1
    assert blocking.steps_per_split > blocking.stages, "the pipeline must refill"
    assert blocking.splits * blocking.steps_per_split * blocking.depth >= matrix.shape[-1] + blocking.depth
    check_linear(card, matrix, rows=8, live=3)


@cases(EXECUTED, QUANTIZED[:4], quick=[("h100", ("int4", 32))])
def test_many_rows_with_padding(card, encoding, group):
    check_linear(card, draw((136, 704), encoding, group), rows=300, live=131)


@pytest.mark.full
@pytest.mark.parametrize("rows", [16, 27, 64])
@pytest.mark.parametrize("card", EXECUTED)
def test_the_heights_of_tile_in_between(card, rows):
    check_linear(card, draw((136, 704), "int4", 32), rows, live=rows - 1)


def test_more_tiles_than_a_band_holds():
    rows = (matmul.BAND.value + 2) * matmul.MAX_TILE_ROWS
    check_linear("rtx4090", draw((130, 32), "int8", 32), rows, rows)


@cases(EXECUTED, [PLAIN, *QUANTIZED], quick=[("rtx5090", ("fp4", 32)), ("rtx3090", PLAIN)])
def test_a_few_rows_over_experts_some_of_them_empty(card, encoding, group):
    matrix = draw((7, 72, 1056), encoding, group)
    assert TritonBlocking.choose(16, tile(matrix), CARDS[card]).splits > 1
    check_grouped(card, matrix, rows=16, sizes=[0, 1, 0, 0, 10, 2, 0])


@cases(EXECUTED, [PLAIN, ("fp4", 32), ("fp8", 128)], quick=[("h100", PLAIN)])
def test_many_rows_over_experts_with_skewed_routing(card, encoding, group):
    check_grouped(card, draw((4, 136, 352), encoding, group), rows=300, sizes=[129, 0, 128, 30])


@pytest.mark.parametrize("sizes", [[1, 1, 1], [0, 0, 3]])
def test_float32_rows_of_an_odd_width_over_experts(sizes):
    check_grouped("rtx4090", draw((3, 5, 67), *PLAIN), rows=3, sizes=sizes, dtype=np.float32)


def test_an_expert_with_no_rows_costs_nothing():
    """A block that multiplied would also store, and then a result would not be NaN."""
    result = execute(matmul.grouped_linear, "rtx4090", normal(3, 67), draw((3, 5, 67), *PLAIN), [0, 0, 0])
    assert np.isnan(result.astype(np.float32)).all()


@pytest.mark.parametrize(("encoding", "group"), [*QUANTIZED, *ODD_GROUPS])
@pytest.mark.parametrize("inputs", [32, 2880])
def test_rows_taken_from_a_tiled_matrix_are_the_original_rows(encoding, group, inputs):
    matrix, ids = draw((100, inputs), encoding, group), np.array([99, 0, 47, 47])
    tiled = tile(matrix)
    taken = jax.jit(take)(tiled, ids)
    assert jax.tree.structure(taken) == jax.tree.structure(matrix.take(ids))
    for ours, original in zip(jax.tree.leaves(taken), jax.tree.leaves(matrix.take(ids)), strict=True):
        assert (ours.dtype, np.asarray(ours).tobytes()) == (original.dtype, original.tobytes())
    assert tile(jax.eval_shape(lambda same: same, matrix)) == jax.eval_shape(lambda same: same, tiled)


@pytest.mark.parametrize(
    ("dtype", "encoding", "group", "reason"),
    [
        (jnp.float32, "plain", 0, "the weights are float32"),
        (jnp.bfloat16, "fp8", 3, "weights are unpacked in pairs, and 3 share a scale"),
        (jnp.bfloat16, "int4", 16, "int4 in groups of 16"),
    ],
)
def test_what_is_not_covered_is_refused_with_a_reason(dtype, encoding, group, reason):
    assert matmul.obstacle(Matrix.abstract((64, 256), dtype, encoding, group)) == reason


QWEN3_8B = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (151936, 4096)]
GPT_OSS_20B_DENSE = [(5120, 2880), (2880, 4096), (201088, 2880)]
GPT_OSS_20B_EXPERTS = [(32, 5760, 2880), (32, 2880, 2880)]
ACTIVE_EXPERTS = 4


@pytest.fixture
def assemble(monkeypatch, tmp_path):
    """A function that compiles one product for a card, checks that it fits the card, and returns its PTX."""
    results, compile_to_ptx = [], triton_lib.compile_ttir_inplace

    def record(*arguments):
        results.append(compile_to_ptx(*arguments))
        return results[-1]

    def assemble(card, shape, encoding, group, rows):
        monkeypatch.setattr(matmul.matmul, "_jT_kernel_cache", {}, raising=False)
        matrix = tile(Matrix.abstract(shape, jnp.bfloat16, encoding, min(group, shape[-1])))
        function = matmul.linear if len(shape) == 2 else matmul.grouped_linear
        x, sizes = jax.ShapeDtypeStruct((rows, shape[-1]), jnp.bfloat16), jax.ShapeDtypeStruct(shape[:-2], jnp.int32)
        uncached = jax.jit(functools.partial(function, card=CARDS[card]))
        uncached.trace(x, matrix, sizes).lower(lowering_platforms=("cuda",))
        result = results.pop()
        assert result.shared_mem_bytes <= CARDS[card].shared_bytes_per_block

        (tmp_path / "matmul.ptx").write_text(result.binary)
        architecture, number = re.search(r"\.target (sm_(\d+)a?)", result.binary).groups()
        command = [get_ptxas(int(number)).path, "-v", "-arch", architecture, "matmul.ptx"]
        log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        assert " 0 bytes spill stores" in log
        return result.binary

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", record)
    return assemble


@cases(COMPILED, [PLAIN, ("int4", 32), ("fp4", 32)], quick=[("rtx3090", ("fp4", 32)), ("b200", ("int4", 32))])
def test_the_largest_prefill_of_gpt_oss_fits_the_card(card, encoding, group, assemble):
    assemble(card, GPT_OSS_20B_EXPERTS[0], encoding, group, ACTIVE_EXPERTS * GPU.prefill_buckets[-1])


@cases(COMPILED, [("int4", 32), ("fp8", 16), AFFINE["Q2_K"], AFFINE["Q6_K"], AFFINE["GPTQ8"]], quick=[])
def test_the_lowest_and_the_most_deeply_pipelined_tile_fit_the_card(card, encoding, group, assemble):
    for rows in (32, 1024):
        assemble(card, GPT_OSS_20B_EXPERTS[1], encoding, group, rows)


@pytest.mark.full
@pytest.mark.parametrize("card", COMPILED)
def test_every_dense_shape_of_qwen3_and_gpt_oss_fits_the_card(card, assemble):
    for shape in [*QWEN3_8B, *GPT_OSS_20B_DENSE]:
        assemble(card, shape, "int4", 32, GPU.decode_buckets[0])
    assemble(card, QWEN3_8B[2], "int4", 32, GPU.prefill_buckets[-1])


@pytest.mark.parametrize("card", COMPILED)
def test_one_sequence_gives_every_core_a_block(card):
    for shape in [*QWEN3_8B, *GPT_OSS_20B_DENSE, *GPT_OSS_20B_EXPERTS]:
        experts_used = ACTIVE_EXPERTS if len(shape) == 3 else 1
        matrix = tile(Matrix.abstract(shape, jnp.bfloat16, "int4", 32))
        blocking = TritonBlocking.choose(experts_used * GPU.decode_buckets[0], matrix, CARDS[card])
        assert experts_used * blocking.strips * blocking.splits >= 2 * CARDS[card].cores


@cases(("rtx3090", "rtx5090"), [*QUANTIZED[:4], *PUBLISHED], quick=[("rtx3090", ("int4", 32))])
def test_weights_arrive_in_wide_copies_and_stay_in_registers_once_unpacked(card, encoding, group, assemble, request):
    ptx = assemble(card, QWEN3_8B[1], encoding, group, rows=8)
    loop = re.search(r"^(\$L__BB\w+):[^\n]*Inner Loop Header(.*?)bra\s+\1;", ptx, re.MULTILINE | re.DOTALL)[2]
    assert re.search(r"cp\.async\.cg\.shared\.global .* 0x10", loop)
    assert "ld.global" not in loop
    if (encoding, group) in (AFFINE["Q5_0"], AFFINE["MLX6"], AFFINE["int7"]):
        reason = "Triton moves these through shared memory, since the shifts of a narrow plane differ by column"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert not re.search(r"st\.shared|stmatrix|shfl", loop)
