"""Triton's paged attention: its real PTX, executed on the CPU against the XLA twin, and what it asks of each card."""

import dataclasses
import itertools
import mmap
import re
import subprocess
import zlib
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ptx import emulated
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.core.kernels.graphs import compiler_options
from tomlm.core.kernels.operands import AttentionShape, Batch
from tomlm.core.kernels.xla import attention as twin
from tomlm.tools.gpu.launches import Launches
from tomlm.tools.gpu.steps import no_compilation_cache

pytestmark = pytest.mark.cuda
triton_lib = pytest.importorskip("jax_triton.triton_lib")
attention = pytest.importorskip("tomlm.core.kernels.cuda.triton.attention")

PAGE = 64
TOLERANCE = 2 * 2.0**-7
"""Two steps of bfloat16: the twin rounds its weights at another scale, and the kernel rounds each split's result."""

CARDS = {target.sm: target.card for target in TARGETS.values()}
EMULATED = ("sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
PHASES = ("decode", "prefill")


def heads(count, kv_count, key_dim, value_dim=None, cache="bfloat16", **features):
    return AttentionShape(count, kv_count, key_dim, value_dim or key_dim, key_dim**-0.5, cache, **features)


def sweep(quick, rest):
    """The cases that are not `quick` run only under `-m full`."""
    slow = [case for case in dict.fromkeys(rest) if case not in quick]
    return [*quick, *(pytest.param(*case, marks=pytest.mark.full) for case in slow)]


def on_cards(cards, names, on_every_card):
    """Both phases of each name on one of the cards in turn, and of a few on all. Each case takes seconds to compile."""
    in_turn = zip(itertools.cycle(cards), itertools.product(names, PHASES))
    return [(sm, *case) for sm, case in in_turn] + list(itertools.product(cards, on_every_card, PHASES))


@dataclasses.dataclass(frozen=True)
class Step:
    """Sequences with `new` tokens each, after which they have `lengths`. Slots that no query sees hold NaN."""

    new: tuple[int, ...]
    lengths: tuple[int, ...]
    tokens: int
    decoding: bool = False

    @property
    def batch(self):
        offsets = np.cumsum([0, *self.new])
        return Batch.of(jnp.asarray(offsets), jnp.asarray(self.lengths), self.tokens, self.decoding)

    def operands(self, shape, ring_pages=None):
        """The arguments of `read`, by name."""
        random = np.random.default_rng(0)
        width = ring_pages or -(-max(self.lengths) // PAGE)
        table = random.permutation(len(self.new) * width).reshape(-1, width).astype(np.int32)
        pool = [
            np.full((table.size, *page.shape), 127 if page.dtype == np.int8 else np.nan, page.dtype)
            for page in twin.page_shapes(shape, PAGE, "cuda")
        ]
        for pages, new, length in zip(table, self.new, self.lengths, strict=True):
            seen = np.arange(int(shape.first_visible(jnp.asarray(length - new))), length if new else 0)
            at = pages[seen // PAGE % width], seen % PAGE
            if shape.cache_dtype == "int8":
                pool[0][at] = random.integers(-127, 128, pool[0][at].shape)
                pool[1][at] = random.uniform(0.005, 0.02, pool[1][at].shape)
            else:
                pool[0][at] = random.standard_normal(pool[0][at].shape)

        # Large queries make the softmax sharp. A flat one would hide a key too few or too many.
        queries = 2 * random.standard_normal((self.tokens, shape.heads, shape.key_dim))
        queries[sum(self.new) :] = np.nan
        per_head = random.standard_normal(shape.heads, np.float32)
        return {
            "queries": queries.astype(jnp.bfloat16),
            "pool": tuple(pool),
            "table": table,
            "batch": self.batch,
            "sinks": 3 * per_head + 3 if shape.sinks else None,
            "position_bias": per_head**2 / 20 if shape.alibi else None,
        }


STEPS = {
    "decode": Step((1, 1, 1, 1, 1, 0), (1, PAGE, PAGE + 1, 2 * PAGE - 1, 700, 0), tokens=6, decoding=True),
    # A prompt from its start, an idle sequence, a decoding row, a draft, and a later chunk of a long prompt.
    "prefill": Step((PAGE + 3, 0, 1, 2, 21, 0), (PAGE + 3, 9, 2 * PAGE, 2 * PAGE + 1, 650, 0), tokens=96),
}

FEATURES = {
    "grouped": heads(8, 2, 128),
    "ungrouped-80": heads(2, 2, 80),
    "odd-group-96-alibi": heads(6, 2, 96, alibi=True),
    "group-of-7-112": heads(7, 1, 112),
    "group-of-19": heads(19, 1, 64),
    "window-sinks": heads(8, 1, 64, window=100, sinks=True),
    "short-window": heads(2, 1, 64, window=5),
    "chunks": heads(4, 1, 64, window=40, aligned_window=True),
    "cap-256": heads(2, 1, 256, cap=2.0),
    "192-128": heads(2, 2, 192, 128),
    "wider-values": heads(2, 1, 64, 128),
    "512": heads(2, 1, 512),
    "tiny": heads(4, 2, 8),
    "unaligned-36": heads(2, 1, 36),
    "latent": heads(4, 1, 576, 512, latent=True),
    "latent-narrow": heads(5, 1, 112, 96, latent=True),
    "int8": heads(4, 2, 128, cache="int8"),
    "int8-everything": heads(6, 2, 96, 64, "int8", window=150, cap=3.0, sinks=True, alibi=True),
    "int8-latent": heads(4, 1, 288, 256, "int8", latent=True),
}


def shrunk(sm):
    """On a card of two cores, short sequences get both several splits and splits that refill the pipeline."""
    return dataclasses.replace(CARDS[sm], cores=2)


def execute(shape, card, operands):
    with emulated(card) as gpu:
        out = np.asarray(attention.read(shape, card, **operands), np.float32)
    assert gpu.launches == {"paged_attention": 1, "merge_splits": 1}
    return out


def twins_result(shape, operands):
    return np.asarray(jax.jit(twin.read, static_argnums=0)(shape, **operands), np.float32)


def assert_agrees(ours, expected, live):
    """Errors are relative to the largest value of their head. Padding only has to be finite."""
    assert np.isfinite(ours).all()
    errors = np.abs(ours - expected)[:live] / np.abs(expected[:live]).max(-1, keepdims=True)
    assert errors.max() <= TOLERANCE


def check(shape, card, step, **layout):
    operands = step.operands(shape, **layout)
    assert_agrees(execute(shape, card, operands), twins_result(shape, operands), sum(step.new))


QUICK = [
    ("sm_89", "grouped", "prefill"),
    ("sm_89", "grouped", "decode"),
    ("sm_86", "window-sinks", "prefill"),
    ("sm_90", "int8-everything", "prefill"),
    ("sm_120", "latent", "decode"),
]


@pytest.mark.parametrize(
    ("sm", "feature", "phase"), sweep(QUICK, on_cards(EMULATED, FEATURES, ["grouped", "int8-everything"]))
)
def test_the_ptx_agrees_with_the_twin(sm, feature, phase):
    check(FEATURES[feature], shrunk(sm), STEPS[phase])


@pytest.mark.parametrize(("sm", "phase"), sweep([("sm_86", "prefill")], [("sm_120", "decode")]))
def test_a_ring_wraps_round_its_table(sm, phase):
    check(FEATURES["window-sinks"], shrunk(sm), STEPS[phase], ring_pages=3)


@pytest.mark.parametrize(("sm", "phase"), sweep([("sm_89", "decode")], [("sm_90", "prefill")]))
def test_a_long_sequence_is_split_across_a_whole_card(sm, phase):
    """Its 40 splits are more than the merge takes in one step."""
    step = Step((1, 1), (40 * PAGE - 5, 3), 2, decoding=True) if phase == "decode" else Step((9, 1), (40 * PAGE, 3), 16)
    check(FEATURES["grouped"], CARDS[sm], step)


@pytest.mark.parametrize("phase", PHASES)
def test_a_step_of_nothing_but_padding_gives_finite_rows(phase):
    shape, step = FEATURES["grouped"], Step((0, 0), (0, 1), tokens=2, decoding=phase == "decode")
    assert np.isfinite(execute(shape, shrunk("sm_89"), step.operands(shape))).all()


def test_a_row_sees_up_to_its_last_visible_slot():
    shape, step = FEATURES["grouped"], Step((70, 5), (70, 133), tokens=75)
    operands = step.operands(shape)
    causal = operands["batch"]
    last_visible = jnp.minimum(causal.slots // 50 * 50 + 49, causal.lengths[causal.owners] - 1)  # Spans, as of images.
    ours = execute(shape, shrunk("sm_89"), operands | {"batch": dataclasses.replace(causal, last_visible=last_visible)})

    # Each row must equal the last token of a sequence that ends with its span.
    alone = Batch.of(jnp.arange(step.tokens + 1), last_visible + 1, step.tokens, decoding=True)
    expected = twins_result(shape, operands | {"batch": alone, "table": operands["table"][causal.owners]})
    assert_agrees(ours, expected, step.tokens)


@pytest.mark.full
@pytest.mark.parametrize(("sm", "width"), [("sm_89", 32), ("sm_90", 72)])
def test_an_encoder_sees_both_ways_with_a_bias_by_distance(sm, width):
    shape, step = heads(2, 2, width, mask="full", window=50, bias_reach=9), Step((90, 1, 20), (90, 1, 20), tokens=112)
    operands = step.operands(shape)
    operands["batch"] = dataclasses.replace(step.batch, last_visible=shape.last_visible(step.batch))
    operands["position_bias"] = np.random.default_rng(0).standard_normal((2, 19), np.float32)
    assert_agrees(execute(shape, shrunk(sm), operands), twins_result(shape, operands), sum(step.new))


@pytest.mark.full
def test_pages_past_two_billion_elements_are_reached():
    shape, step = FEATURES["int8"], STEPS["decode"]
    operands = step.operands(shape)
    skipped = 2**31 // operands["pool"][0][0].size

    def after_untouched_pages(array):
        memory = mmap.mmap(-1, (skipped + len(array)) * array[0].nbytes, flags=mmap.MAP_PRIVATE)
        pages = np.frombuffer(memory, array.dtype).reshape(-1, *array.shape[1:])
        pages[skipped:] = array
        return pages

    far = {"pool": tuple(map(after_untouched_pages, operands["pool"])), "table": operands["table"] + skipped}
    assert_agrees(execute(shape, shrunk("sm_89"), operands | far), twins_result(shape, operands), sum(step.new))


def test_it_says_what_it_does_not_cover():
    card = CARDS["sm_89"]
    assert [name for name, shape in (FEATURES | MODELS).items() if attention.obstacle(shape, card)] == []
    assert "float32" in attention.obstacle(heads(2, 1, 64, cache="float32"), card)
    assert "1024" in attention.obstacle(heads(2, 1, 1024), card)
    assert "Ampere" in attention.obstacle(heads(2, 1, 64), dataclasses.replace(card, capability=(7, 5)))


MODELS = {
    "qwen3-8b": heads(32, 8, 128),
    "qwen3-8b-int8": heads(32, 8, 128, cache="int8"),
    "gpt-oss-20b": heads(64, 8, 64, window=128, sinks=True),
    "phi-2": heads(32, 32, 80),
    "phi-3": heads(32, 32, 96),
    "gemma-2": heads(16, 8, 256, window=4096, cap=50.0),
    "gemma-2-int8": heads(16, 8, 256, cache="int8", window=4096, cap=50.0),
    "gemma-4-global": heads(16, 2, 512),
    "mimo-v2": heads(64, 4, 192, 128),
    "deepseek-v3": heads(128, 1, 576, 512, latent=True),
    "deepseek-v3-int8": heads(128, 1, 576, 512, "int8", latent=True),
    "the-widest": heads(4, 1, attention.MAX_KEY_DIM, attention.MAX_VALUE_DIM),
}


def abstract_step(shape, phase, sharding=None, pages=1000):
    """The shapes of a step's queries, pool, table, offsets, lengths and values for each head."""
    tokens, sequences = (8, 8) if phase == "decode" else (2048, 64)

    def array(dtype, *dimensions):
        return jax.ShapeDtypeStruct(dimensions, dtype, sharding=sharding)

    return (
        array(jnp.bfloat16, tokens, shape.heads, shape.key_dim),
        tuple(array(page.dtype, pages, *page.shape) for page in twin.page_shapes(shape, PAGE, "cuda")),
        array(jnp.int32, sequences, 512),
        array(jnp.int32, sequences + 1),
        array(jnp.int32, sequences),
        array(jnp.float32, shape.heads),
    )


def reader(shape, card, phase):
    @jax.jit
    def read(queries, pool, table, offsets, lengths, per_head):
        batch = Batch.of(offsets, lengths, queries.shape[0], phase == "decode")
        return attention.read(shape, card, queries, pool, table, batch, per_head if shape.sinks else None, None)

    return read


def compile_kernel(shape, card, phase):
    """What Triton makes of the first kernel."""
    results, compile_ttir = {}, triton_lib.compile_ttir_inplace

    def record(*arguments):
        result = compile_ttir(*arguments)
        results[result.name] = result
        return result

    with (
        mock.patch.object(triton_lib, "compile_ttir_inplace", record),
        mock.patch.object(attention.paged_attention, "_jT_kernel_cache", {}, create=True),
    ):
        reader(shape, card, phase).trace(*abstract_step(shape, phase)).lower(lowering_platforms=("cuda",))
    return results["paged_attention"]


def machine_code_of_loops(ptx, folder):
    """Assembles the PTX as JAX would, and returns the code from each label to the last branch back to it."""
    import nvidia
    import triton

    (ptxas,) = (found for root in nvidia.__path__ for found in Path(root).glob("*/bin/ptxas"))
    (folder / "kernel.ptx").write_text(ptx)
    target = re.search(r"\.target (\w+)", ptx)[1]
    subprocess.run([ptxas, "-arch", target, "kernel.ptx", "-o", "kernel.cubin"], cwd=folder, check=True)
    code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", "kernel.cubin"], cwd=folder, text=True)
    return "".join(loop[0] for loop in re.finditer(r"^(\.L_x_\d+):.*`\(\1\)", code, re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize(
    ("sm", "model", "phase"),
    sweep(
        [("sm_86", "qwen3-8b", "prefill"), ("sm_120", "deepseek-v3", "decode")],
        on_cards(CARDS, MODELS, ["qwen3-8b"]) + [("sm_86", model, "prefill") for model in MODELS],
    ),
)
def test_real_shapes_fit_the_card_and_use_its_fast_instructions(sm, model, phase, tmp_path):
    kernel = compile_kernel(MODELS[model], CARDS[sm], phase)
    assert kernel.shared_mem_bytes <= CARDS[sm].shared_bytes_per_block
    # A short tile's last 16 columns of queries are one element for each thread. Nothing else is loaded so narrowly.
    assert len(re.findall(r"ld\.global\S*\.[bus](8|16)\b", kernel.binary)) <= 1
    loops = machine_code_of_loops(kernel.binary, tmp_path)
    assert re.search(r"\b(HMMA|HGMMA|UTCHMMA)\b", loops), "the tensor cores are idle"
    assert re.search(r"\bLDGSTS\S*\.128", loops), "no load of 16 bytes is pipelined"
    assert not re.search(r"\b(LDL|STL)\b", loops), "registers are spilled"


@pytest.mark.parametrize(
    ("model", "phase"), sweep([("qwen3-8b", "decode")], [("gpt-oss-20b", "decode"), ("qwen3-8b", "prefill")])
)
def test_one_more_layer_takes_three_more_launches_in_the_same_graph(model, phase, tmp_path):
    """They are the cache's write, the kernel and the merge. The list of work is shared."""
    shape, target = MODELS[model], TARGETS["rtx4090"]
    mesh = target.mesh()
    queries, pool, *rest = abstract_step(shape, phase, jax.NamedSharding(mesh, jax.P()))

    def layers(x, pools, table, offsets, lengths, per_head):
        batch, written = Batch.of(offsets, lengths, x.shape[0], phase == "decode"), []
        for pool in pools:
            written.append(twin.write(shape, x[:, : shape.kv_heads], x[:, -shape.kv_heads :], pool, table, batch))
            x = attention.read(
                shape, target.card, x, written[-1], table, batch, per_head if shape.sinks else None, None
            )
        return x, written

    def launches(count):
        folder = tmp_path / str(count)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), no_compilation_cache():
            lowered = jax.jit(layers, donate_argnums=1).lower(queries, [pool] * count, *rest)
            lowered.compile(
                compiler_options(choose_kernels("bfloat16", "rtx4090"), "all") | {"xla_dump_to": str(folder)}
            )
        return Launches.read(next(folder.glob("*thunk_sequence_after_thunk_passes.txt")).read_text())

    two, three = launches(2), launches(3)
    assert (three.total - two.total, three.graphs, three.outside_graphs) == (3, 1, 0)


def test_an_export_serves_any_pool_and_holds_no_path():
    shape, (pages,) = FEATURES["tiny"], jax.export.symbolic_shape("pages")
    allowed = [jax.export.DisabledSafetyCheck.custom_call(triton_lib.CUSTOM_CALL_TARGET_NAME)]
    export = jax.export.export(reader(shape, CARDS["sm_80"], "decode"), platforms=["cuda"], disabled_checks=allowed)
    with mock.patch.object(triton_lib, "zlib", wraps=zlib) as compressor:  # It is given each launch's PTX and source.
        exported = export(*abstract_step(shape, "decode", pages=pages))
    assert str(exported.in_avals[1].shape[0]) == "pages"
    launches = [call.args[0] for call in compressor.compress.call_args_list]
    assert [(b".entry" in launch, b"attention_kernels.py" in launch) for launch in launches] == [(True, False)] * 2
