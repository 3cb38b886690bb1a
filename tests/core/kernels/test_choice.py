import dataclasses
import logging

import jax.numpy as jnp
import pytest
from pydantic import TypeAdapter

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels import choice
from tomlm.core.kernels.choice import KernelChoice, check_kernels, choose_kernels
from tomlm.core.kernels.cuda import trials
from tomlm.core.kernels.operands import AttentionShape
from tomlm.core.kernels.xla import attention as xla_attention

SHAPE = AttentionShape(2, 1, 64, 64, 0.125, "bfloat16", window=100)
MATRIX = Matrix.abstract((64, 64), jnp.bfloat16, "int8", 32)


@pytest.mark.parametrize("target", [None, "h100"])
def test_the_environment_can_force_plain_xla(monkeypatch, target):
    monkeypatch.setenv("TOMLM_KERNELS", "xla")
    kernels = choose_kernels("bfloat16", target)
    assert kernels.name == "xla"
    assert kernels.explain_linear(MATRIX) == "xla: TOMLM_KERNELS=xla is set"


@pytest.mark.parametrize(
    ("dtype", "target", "reason"), [("bfloat16", "a100", "Hopper"), ("float32", "h100", "bfloat16")]
)
def test_a_gpu_without_kernels_says_why(caplog, dtype, target, reason):
    with caplog.at_level(logging.INFO, "tomlm"):
        kernels = choose_kernels(dtype, target)
    assert (kernels.name, kernels.platform) == ("xla", "cuda")
    assert reason in kernels.explain_attention(SHAPE, decoding=True)
    assert reason in caplog.text


def test_a_record_restores_only_the_same_version():
    record = KernelChoice.of(choose_kernels("float32"))
    assert KernelChoice.of(record.restore()) == record
    assert dataclasses.replace(record, version=record.version + 1).restore() is None


@pytest.fixture
def faulty_hopper(monkeypatch):
    """A pretend H100 whose decode attention is a tenth too large, and whose matmul does not compile."""

    def attend(shape, queries, entries, table, batch, sinks, slopes):
        return xla_attention.read(shape, queries, (entries,), table, batch, sinks, slopes) * (
            1.1 if batch.decoding else 1
        )

    def refuse(*_):
        raise RuntimeError("ptxas gave up")

    monkeypatch.setattr(choice, "_capability", lambda: choice.HOPPER)
    monkeypatch.setattr("tomlm.core.kernels.cuda.mosaic.attention.read", attend)
    monkeypatch.setattr("tomlm.core.kernels.cuda.mosaic.matmul.linear", refuse)
    yield
    trials.failure.cache_clear()


@pytest.mark.cuda
def test_a_wrong_or_broken_kernel_is_replaced_by_its_twin(request, caplog):
    as_json = TypeAdapter(KernelChoice)
    exported = KernelChoice.of(check_kernels(choose_kernels("bfloat16", "h100"), [SHAPE], [MATRIX]))
    exported = as_json.validate_json(as_json.dump_json(exported))
    assert exported.restore().name == "hopper"

    request.getfixturevalue("faulty_hopper")
    kernels = check_kernels(choose_kernels("bfloat16"), [SHAPE], [MATRIX])
    assert kernels.disabled == ("decode attention", "int8 matmul")
    assert "DECODE ATTENTION KERNEL FAILED" in caplog.text
    assert "ptxas gave up" in caplog.text
    assert kernels.explain_attention(SHAPE, decoding=False) == "hopper"
    assert "failed its check" in kernels.explain_attention(SHAPE, decoding=True)
    assert trials.disagreement(trials.AttentionTrial(SHAPE, True, longest=200), kernels) == 0
    assert trials.disagreement(trials.MatrixTrial((64, 64), "int8", 32, rows=(3,)), kernels) == 0

    assert KernelChoice.of(kernels).restore() == kernels
    assert exported.restore() is None, "functions exported elsewhere hold the faulty kernels"
