"""Published models' shapes, compiled for cards that are not here. Nothing runs."""

import re

import jax
import jax.numpy as jnp
import pytest

from tests.tools.gpu.programs import LAUNCHES_OUTSIDE_LAYERS, buffers, full, real_model, step, weight_copies
from tomlm.core.kernels.cuda import driver
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.runtime.execute import memory
from tomlm.runtime.schedule.cache import sizing
from tomlm.tools.gpu.report import pool_on, step_bytes, target_report

pytestmark = pytest.mark.cuda
MIB = 2**20
TRITON_CARDS = ["rtx3090", "l4", "b200", "rtx5090"]
SIXTEEN = {"tp": 2, "ep": 8}


@pytest.fixture
def spills(monkeypatch, capfd):
    """A function that gives the bytes spilled by each Mosaic kernel that this test was the first to compile."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    return lambda: [int(size) for size in re.findall(r"(\d+) bytes spill stores", "".join(capfd.readouterr()))]


def assert_lean(model, report, hlo, spills):
    assert set(model.manifest.attention_kernels["decode"]) == {"mosaic"}
    assert report.aliased_bytes >= report.cache_bytes
    # The cache is gigabytes an array, so this also shows that no array of it is copied.
    assert report.scratch_bytes < 128 * MIB
    assert not weight_copies(model, hlo)
    assert not any(spills())


@pytest.mark.full
@pytest.mark.parametrize("batch", [1, 32])
def test_llama_8b_decodes_as_one_graph_of_eleven_launches_a_layer(batch, spills):
    model = real_model("llama-3.1-8b")
    report, hlo = step(model, "decode", batch)
    assert_lean(model, report, hlo, spills)
    assert (report.graphs, report.launches_outside_graphs) == (1, 0)
    assert 11 * 32 <= report.launches <= 11 * 32 + LAUNCHES_OUTSIDE_LAYERS
    assert sizing.capacity(model.manifest, pool_on("h100", model.manifest), 4096) >= 32


@pytest.mark.full
@pytest.mark.parametrize(("size", "batch"), [("20b", 32), ("120b", 1)])
def test_gpt_oss_decodes_as_one_graph(size, batch, spills):
    model = real_model(f"gpt-oss-{size}", layers=2)
    report, hlo = step(model, "decode", batch)
    assert_lean(model, report, hlo, spills)
    assert (report.graphs, report.launches_outside_graphs) == (1, 0)


@pytest.mark.full
@pytest.mark.parametrize("batch", [1, 32])
def test_deepseek_v3_decodes_on_two_hosts(batch, spills):
    assert {device.process_index for device in TARGETS["h100"].mesh(**SIXTEEN).devices.flat} == {0, 1}
    model = real_model("deepseek-v3", layers=4, **SIXTEEN)
    assert_lean(model, *step(model, "decode", batch), spills)


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepseek-v3.2", "glm-5", "deepseek-v4-flash"])
def test_four_layers_of_sparse_attention_copy_no_cache_and_fit_their_scratch(name):
    model = real_model(name, layers=4, **SIXTEEN)
    decode, prefill = (step(model, phase, tokens)[0] for phase, tokens in [("decode", 32), ("prefill", None)])
    for report in (decode, prefill):
        assert report.aliased_bytes >= report.cache_bytes
        assert report.scratch_bytes <= memory.scratch_bytes(model.manifest, report.tokens)
    assert decode.scratch_bytes < 512 * MIB


@pytest.mark.parametrize(
    ("name", "options"),
    [
        full("gpt-oss-20b", {"quantize": "int4"}),
        full("llama-3.1-8b", {"quantize": "int8"}),
        full("llama-3.1-8b", {"quantize": "fp8"}),
        full("gpt-oss-20b", {"changes": {"quantization_config": None}}),
        full("deepseek-v3", SIXTEEN),
    ],
)
def test_the_largest_prefill_fits_the_room_kept_for_it(name, options, spills):
    model = real_model(name, layers=4 if name == "deepseek-v3" else 1, **options)
    report, _ = step(model, "prefill")
    assert report.aliased_bytes >= report.cache_bytes
    assert report.scratch_bytes <= memory.scratch_bytes(model.manifest, report.tokens)
    spilled = spills()
    assert spilled
    assert not any(spilled)


@pytest.mark.full
@pytest.mark.parametrize("kernels", ["triton", "xla"])
def test_there_is_room_for_a_prefill_on_a_small_card_even_if_xla_unpacks(monkeypatch, kernels):
    monkeypatch.setenv("TOMLM_KERNELS", kernels)
    model = real_model("qwen3-8b", layers=1, target="rtx4090", quantize="int4", max_sequences=8)
    report, _ = step(model, "prefill", target="rtx4090")
    assert report.scratch_bytes <= memory.scratch_bytes(model.manifest, report.tokens)


@pytest.mark.full
@pytest.mark.parametrize("target", [*TRITON_CARDS, "h100"])
def test_a_layer_of_qwen3_8b_in_int4_takes_at_most_sixteen_launches(target):
    models = [real_model("qwen3-8b", layers, target, quantize="int4") for layers in (2, 4)]
    (shorter, _), (longer, hlo) = (step(model, "decode", 1, target) for model in models)
    assert 8 <= (longer.launches - shorter.launches) / 2 <= 16
    assert (longer.graphs, longer.launches_outside_graphs) == (1, 0)
    assert not weight_copies(models[1], hlo)


@pytest.mark.full
def test_qwen3_32b_in_awq_fits_an_rtx_4090_and_no_weight_is_unpacked():
    sizes = {"hidden_size": 5120, "intermediate_size": 25600, "num_attention_heads": 64}
    changes = sizes | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}}
    whole, short = (real_model("qwen3-8b", layers, "rtx4090", changes) for layers in (64, 2))
    # 31.2 billion weights of 4.19 bits, and two tables in bfloat16.
    assert whole.manifest.weight_bytes == pytest.approx(31.2e9 * 4.1875 / 8 + 2 * 151936 * 5120 * 2, rel=0.001)
    pool = pool_on("rtx4090", whole.manifest)
    assert sizing.capacity(whole.manifest, pool, 2048) >= 1
    for phase, tokens in (("decode", 1), ("prefill", pool.max_step_tokens)):
        report, hlo = step(short, phase, tokens, "rtx4090")
        # A step's queries, keys and values happen to have as many elements as a packed matrix has words.
        assert {shape for _, shape in weight_copies(short, hlo)} <= {(tokens, 10240)}
        assert report.scratch_bytes <= memory.scratch_bytes(whole.manifest, report.tokens)


@pytest.mark.full
@pytest.mark.parametrize("target", TRITON_CARDS)
def test_gpt_oss_unpacks_no_expert_on_any_card(target):
    model = real_model("gpt-oss-20b", 2, target)
    report, hlo = step(model, "decode", 1, target)
    assert (report.graphs, report.launches_outside_graphs) == (1, 0)
    assert not weight_copies(model, hlo)


@pytest.mark.full
def test_a_recurrent_prefill_stays_in_its_graph():
    target = "b200"
    model = real_model("qwen3.5-9b", 2, target, changes={"full_attention_interval": 2})
    report, _ = step(model, "prefill", target=target)
    assert (report.graphs, report.launches_outside_graphs) == (1, 0)
    assert report.aliased_bytes >= report.cache_bytes
    assert report.scratch_bytes <= memory.scratch_bytes(model.manifest, report.tokens)


@pytest.mark.full
@pytest.mark.parametrize("mode", ["no-loops", "off"])
def test_the_switch_takes_loops_or_everything_out_of_graphs(monkeypatch, mode):
    monkeypatch.setenv("TOMLM_CUDA_GRAPHS", mode)
    report, _ = step(real_model("llama-3.2-1b", 1, "l4"), "decode", 1, "l4")
    assert report.launches_outside_graphs > 0
    assert (report.graphs > 0) == (mode == "no-loops")


FITTING = [("gpt-oss-120b", "h100", {}), ("deepseek-v3", "h100", SIXTEEN), ("qwen3-8b", "rtx4090", {})]


@pytest.mark.parametrize(("name", "target", "options"), FITTING)
def test_weights_a_cache_and_the_room_for_scratch_fit(name, target, options):
    model = real_model(name, target=target, **options)
    pool, manifest = pool_on(target, model.manifest), model.manifest
    assert sizing.capacity(manifest, pool, 4096) >= 4
    needed = manifest.weight_bytes_per_device + pool.bytes + memory.scratch_bytes(manifest, pool.max_step_tokens)
    assert needed <= driver.usable_bytes(TARGETS[target].memory_bytes)


@pytest.mark.full
@pytest.mark.parametrize(("name", "target", "options"), [*FITTING, ("qwen3-8b", "a100", {})])
def test_the_whole_model_compiles_and_fits(name, target, options):
    report = target_report(real_model(name, target=target, **options), target)
    assert report.fits
    assert report.decode.scratch_bytes < 128 * MIB


@pytest.mark.full
def test_plain_xla_decodes_in_one_graph_too(monkeypatch):
    monkeypatch.setenv("TOMLM_KERNELS", "xla")
    model = real_model("qwen3-8b", layers=1, target="a100", max_step_tokens=32)
    report = target_report(model, "a100")
    assert model.manifest.kernels.name == "xla"
    assert report.fits
    assert report.to_json()["decode"]["aliased_bytes"] >= report.decode.cache_bytes
    assert (report.decode.graphs, report.decode.launches_outside_graphs) == (1, 0)
    assert report.decode.scratch_bytes < 128 * MIB
    assert "estimate" in dict(report.rows())["Bandwidth floor"]


@pytest.mark.full
def test_a_model_that_is_too_large_is_reported_and_not_refused():
    report = target_report(real_model("deepseek-v3", layers=5, target="rtx4090"), "rtx4090")
    assert not report.fits
    assert report.needed_bytes > report.usable_bytes


def test_the_floor_counts_the_bytes_that_a_step_reads():
    # Llama-3.1-8B has 8,030,261,248 parameters, of which the embedding's are only looked up.
    by_hand = 2 * (8_030_261_248 - 128_256 * 4096) + 4096 * 32 * 2 * 8 * 128 * 2
    assert step_bytes(real_model("llama-3.1-8b"), 1, 4096) == pytest.approx(by_hand, rel=1e-3)
    # In gpt-oss-20b a token takes 4 of 32 experts, at 4.25 bits a weight.
    dense = 2 * (24 * 2880 * (2 * 4096 + 2 * 512) + 201_088 * 2880)
    by_hand = dense + 24 * 4 * 3 * 2880**2 * 4.25 / 8 + 12 * (4096 + 128) * 2 * 512 * 2
    assert step_bytes(real_model("gpt-oss-20b"), 1, 4096) == pytest.approx(by_hand, rel=1e-2)


def test_the_search_for_copies_finds_a_weight_that_xla_unpacks():
    model = real_model("llama-3.1-8b", layers=1, quantize="int4")
    everywhere = jax.sharding.NamedSharding(TARGETS["h100"].mesh(), jax.sharding.PartitionSpec())
    matrix = model.manifest.weights["layers.0.attention.out.matrix"].abstract()
    matrix = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=everywhere), matrix)
    hlo = jax.jit(lambda matrix: matrix.unpack(jnp.bfloat16)).lower(matrix).compile().as_text()
    assert list(buffers(hlo))
    assert weight_copies(model, hlo)
