"""Faults that are planted in the real kernels' PTX must be caught, or a passing kernel would prove nothing."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ptx import Fault, emulated
from tomlm.core.kernels.checks.trials import BFLOAT16_STEP
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.core.kernels.operands import AttentionShape, Batch

pytestmark = pytest.mark.cuda

SHAPE = AttentionShape(6, 2, 64, 64, 0.125, "bfloat16")
WRONG_RESULT = None

TRITON_FAULTS = {
    "no wait for copies": (r"cp\.async\.wait_group\s+\d+;", "", WRONG_RESULT),
    "a wait for one group too few": (
        r"(cp\.async\.wait_group\s+)(\d+)",
        lambda m: f"{m[1]}{int(m[2]) + 1}",
        WRONG_RESULT,
    ),
    "no barrier after a wait": (r"(cp\.async\.wait_group\s+\d+;)\s*bar\.sync\s+0;", r"\1", "a race"),
    "copies with no mask": (r"(cp\.async\.cg[^;]*0x10), %r\d+;", r"\1;", WRONG_RESULT),
    "a mask that is off by one": (r"setp\.lt\.s32", "setp.le.s32", WRONG_RESULT),
    "a shifted store": (r"(st\.global[^;]*\[ ?%rd\d+) \+ 0", r"\1 + 1", "misaligned"),
    "a load far away": (r"(cp\.async\.cg[^;]*\[ ?%rd\d+) \+ 0", r"\1 + 16777216", "out of bounds"),
    "values that are not transposed": (r"\.trans", "", WRONG_RESULT),
    "a reduction over the wrong lanes": (r"(shfl\.sync\.bfly\.b32\s+%r\d+, %r\d+), 2,", r"\1, 4,", WRONG_RESULT),
    "another card's code": (r"\.target sm_89", ".target sm_86", "compiled for sm_86"),
}
MOSAIC_FAULTS = {
    "no wait for copies": (r"(?s)LAB_WAIT:.*?DONE:", "", "copy in flight"),
    "too many arrivals expected": (r"(mbarrier\.init\S* \[%r\d+\]), %r\d+", r"\1, 512", "deadlock"),
    "no proxy fence": (r"fence\.proxy\.async\S*;", "", "no proxy fence"),
    "no barriers": (r"bar\.sync[^;]*;", "", "a race"),
    "no wgmma fence": (r"wgmma\.fence\S*;", "", "no wgmma.fence"),
    "no wait for wgmma": (r"wgmma\.wait_group[^;]*;", "", "while a wgmma owns it"),
    "no wait for the output": (r"cp\.async\.bulk\.wait_group[^;]*;", "", "copy in flight"),
    "a shifted copy": (r"(complete_tx::bytes \[%r\d+)\]", r"\1+16]", "multiple of 128"),
    "values that are not transposed": (r"p, 1, 1, 1;", "p, 1, 1, 0;", "shared access out of bounds"),
    "a mask that is off by one": (r"setp\.lt\.s32", "setp.le.s32", WRONG_RESULT),
}
BLACKWELL_FAULTS = {
    "no wait for products": (r"(?s)waitLoop:.*?waitLoop;", "", "in flight still"),
    "products that are never committed": (r"@%p\d+ tcgen05\.commit[^;]*;", "", "deadlock"),
    "too little tensor memory": (r"(tcgen05\.alloc[^;]*), \d+;", r"\1, 32;", "tensor memory out of bounds"),
}
FAULTS = {"l4": TRITON_FAULTS, "h100": MOSAIC_FAULTS, "b200": BLACKWELL_FAULTS}


@functools.cache
def attention(target, only=None):
    """A step in which a short sequence and a long one have 20 new tokens each. Unused slots hold NaN."""
    kernels, random = choose_kernels("bfloat16", target), np.random.default_rng(0)
    # With one core there are few splits, so that a block goes round its pipeline several times.
    kernels = dataclasses.replace(kernels, card=dataclasses.replace(kernels.card, cores=1), only=only)
    lengths = np.array([20, 600])
    entries = random.standard_normal((2, 640, 2, 128))
    entries[np.arange(640) >= lengths[:, None]] = np.nan
    queries = 2 * random.standard_normal((40, 6, 64))

    @jax.jit
    def attend(queries, entries):
        batch = Batch.of(jnp.array([0, 20, 40]), jnp.asarray(lengths), 40, decoding=False)
        return kernels.attend(SHAPE, queries, None, None, (entries,), jnp.arange(20).reshape(2, 10), batch)[0]

    operands = queries.astype(jnp.bfloat16), entries.reshape(20, 64, 2, 128).astype(jnp.bfloat16)
    return lambda: np.asarray(attend(*operands), np.float32)


def agrees(target, mutate):
    with emulated(TARGETS[target].card, mutate) as gpu:
        ours = attention(target)()
    assert gpu.launches["paged_attention"] == 1
    twins = attention("l4", only="xla")()
    return bool((np.abs(ours - twins) <= 2 * BFLOAT16_STEP * np.abs(twins).max(-1, keepdims=True)).all())


@pytest.mark.parametrize("target", FAULTS)
def test_the_kernel_passes_with_no_fault(target):
    assert agrees(target, mutate=lambda ptx: ptx)


@pytest.mark.parametrize(("target", "name"), [(target, name) for target in FAULTS for name in FAULTS[target]])
def test_a_planted_fault_is_caught(target, name):
    pattern, replacement, message = FAULTS[target][name]

    def plant(ptx):
        if ".entry paged_attention" not in ptx:
            return ptx
        faulty = re.sub(pattern, replacement, ptx)
        assert faulty != ptx, "the kernel no longer has the code that this fault changes"
        return faulty

    if message is WRONG_RESULT:
        assert not agrees(target, plant)
    else:
        with pytest.raises(Fault, match=message):
            agrees(target, plant)
