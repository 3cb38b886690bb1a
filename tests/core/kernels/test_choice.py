"""Which kernels a machine gets, and what a manifest's record of them allows."""

import dataclasses
import logging
import pkgutil
import sys
from unittest import mock

import jax.numpy as jnp
import pytest
from pydantic import TypeAdapter

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels import backends, registry
from tomlm.core.kernels.checks import first_use
from tomlm.core.kernels.choice import KernelChoice, check_kernels, choose_kernels
from tomlm.core.kernels.cuda import targets
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.core.kernels.machine import Card
from tomlm.core.kernels.operands import AttentionShape
from tomlm.core.kernels.registry import Implementation, Refusal, Verdict
from tomlm.core.kernels.xla import kernels as xla_kernels

SHAPE = AttentionShape(2, 1, 64, 64, 0.125, "bfloat16", window=100)
MATRIX = Matrix.abstract((128, 128), jnp.bfloat16, "int8", 32)
AS_JSON = TypeAdapter(KernelChoice)


@pytest.fixture(autouse=True)
def notices(caplog):
    caplog.set_level(logging.INFO, "tomlm")


def sit_at(monkeypatch, card, broken=()):
    """Pretend that this card is here, and that the named kernels fail on it. Returns the kernels that get checked."""
    checked = []

    def failures(kernels, trials):
        reached = {trial: trial.verdict(kernels).kernel for trial in trials}
        checked.extend(reached.values())
        return {trial: "ptxas gave up" for trial, kernel in reached.items() if kernel in broken}

    monkeypatch.setattr(targets, "local_card", lambda: card)
    monkeypatch.setattr(first_use, "failures", failures)
    return checked


def exported_for(target):
    kernels = check_kernels(choose_kernels("bfloat16", target), [SHAPE], [MATRIX])
    return AS_JSON.validate_json(AS_JSON.dump_json(KernelChoice.of(kernels)))


@pytest.mark.parametrize("target", [None, "h100"])
def test_the_environment_can_force_plain_xla(monkeypatch, target):
    monkeypatch.setenv("TOMLM_KERNELS", "xla")
    kernels = choose_kernels("bfloat16", target)
    assert kernels.name == "xla"
    assert kernels.explain_linear(MATRIX) == "xla: TOMLM_KERNELS=xla is set"


@pytest.mark.parametrize(
    ("known", "target"),
    [("cpu.tiling:BITS", None), pytest.param("cuda.triton.unpack:UNPACKERS", "rtx4090", marks=pytest.mark.cuda)],
)
def test_an_encoding_that_a_fast_kernel_does_not_know_falls_back_to_xla(known, target):
    with mock.patch.dict(
        pkgutil.resolve_name(f"tomlm.core.kernels.{known}")
    ) as encodings:  # It restores the order too.
        del encodings["int8"]
        assert choose_kernels("bfloat16", target).explain_linear(MATRIX) == "xla: it cannot unpack int8"


def test_an_unknown_backend_in_the_environment_is_reported(monkeypatch, caplog):
    monkeypatch.setenv("TOMLM_KERNELS", "fastest")
    assert choose_kernels("float32").only is None
    assert "TOMLM_KERNELS=fastest is ignored" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "card", "reason"),
    [
        ("float32", TARGETS["h100"].card, "the GPU kernels work in bfloat16"),
        ("bfloat16", Card("Tesla T4", (7, 5), 40, 2**16), "need sm_80 or later, and the Tesla T4 is sm_75"),
    ],
)
def test_a_gpu_without_kernels_says_why(monkeypatch, caplog, dtype, card, reason):
    checked = sit_at(monkeypatch, card)
    kernels = check_kernels(choose_kernels(dtype), [SHAPE], [MATRIX])
    assert (kernels.name, kernels.platform, checked) == ("xla", "cuda", [])
    assert reason in kernels.explain_attention(SHAPE, decoding=True)
    assert caplog.text.count(reason) == 1


@pytest.mark.cuda
@pytest.mark.parametrize(("installed", "reason"), [(None, "it is not installed"), ("3.5.1", "3.5.1 is installed")])
def test_a_missing_or_old_triton_says_so(monkeypatch, caplog, installed, reason):
    monkeypatch.setattr(backends, "installed_version", {"jax-triton": "0.4.1", "triton": installed}.get)
    assert check_kernels(choose_kernels("bfloat16", "l4"), [SHAPE], [MATRIX]).name == "xla"
    assert f"need triton 3.9 or later, and {reason}" in caplog.text
    assert choose_kernels("bfloat16", "h100").name == "mosaic"


@pytest.mark.cuda
def test_a_triton_that_cannot_be_imported_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    monkeypatch.setattr(backends, "_import_obstacle", backends._import_obstacle.__wrapped__)
    assert choose_kernels("bfloat16", "l4").explain_linear(MATRIX).startswith("xla: jax_triton can't be imported")


@pytest.mark.cuda
@pytest.mark.parametrize("target", TARGETS)
def test_every_target_has_kernels_of_its_own(target):
    kernels, best = choose_kernels("bfloat16", target), "mosaic" if target == "h100" else "triton"
    assert kernels.attention_verdict(SHAPE, decoding=True) == Verdict("decode attention", best)
    assert kernels.linear_verdict(MATRIX) == Verdict("int8 matmul", best)
    assert kernels.linear_verdict(Matrix.abstract((128, 128), jnp.bfloat16, "plain", 0)) == Verdict(
        "plain matmul", "xla"
    )


@pytest.mark.cuda
def test_what_mosaic_refuses_goes_to_triton_and_is_logged(caplog):
    odd = dataclasses.replace(SHAPE, key_dim=80, value_dim=80)
    verdict = check_kernels(choose_kernels("bfloat16", "h100"), [odd], []).attention_verdict(odd, decoding=False)
    refusal = Refusal("mosaic", "head sizes 80 and 80 are not both multiples of 64")
    assert verdict == Verdict("prefill attention", "triton", (refusal,))
    assert f"Some prefill attention falls back to triton: {refusal.reason}" in caplog.text


@pytest.mark.cuda
def test_a_card_that_is_not_in_the_table_is_read_from_its_device(monkeypatch):
    unlisted = dataclasses.replace(TARGETS["rtx3090"], device_kind="NVIDIA GeForce RTX 3060", cores=28)
    card = Card.of(unlisted.mesh().devices.flat[0])
    assert card == unlisted.card
    sit_at(monkeypatch, card)
    assert exported_for(None).restore().attention_verdict(SHAPE, decoding=True).backend == "triton"


def test_a_new_kernel_is_one_class_and_one_line(monkeypatch):
    class OnlyWideKeys(xla_kernels.XlaRecurrence):
        def obstacle(self, key_dim, value_dim, decoding):
            return None if key_dim == 128 else "keys must be 128 wide"

    class New(backends.Backend):
        name = "new"

    monkeypatch.setattr(xla_kernels, "OnlyWideKeys", OnlyWideKeys, raising=False)
    monkeypatch.setattr(
        registry, "RECURRENCE", [Implementation(New(), "xla.kernels:OnlyWideKeys"), registry.RECURRENCE[-1]]
    )
    kernels = choose_kernels("float32")
    assert str(kernels.recurrence_verdict(128, 64, decoding=True)) == "new"
    assert str(kernels.recurrence_verdict(64, 64, decoding=True)) == "xla: keys must be 128 wide"


def test_a_record_restores_only_the_same_version():
    record = KernelChoice.of(choose_kernels("float32"))
    assert KernelChoice.of(record.restore()) == record
    assert record.obstacle() is None
    later = dataclasses.replace(record, version=record.version + 1)
    assert later.restore() is None
    assert "can't run here" in later.obstacle()


def test_the_first_release_s_record_of_a_hopper_card_parses_and_is_lowered_again(monkeypatch):
    shape = dataclasses.asdict(SHAPE)
    trials = [{"shape": shape, "decoding": True, "longest": 10_000}]
    trials += [{"shape": [256, 4096], "encoding": "int4", "group": 32, "rows": [3, 300]}]
    stored = {"name": "hopper", "version": 1, "platform": "cuda", "dtype": "bfloat16"}
    record = AS_JSON.validate_python(stored | {"disabled": ["decode attention"], "trials": trials})
    sit_at(monkeypatch, TARGETS["h100"].card)
    assert record.obstacle() == "it was compiled for version 1 of the hopper kernels, which can't run here"
    assert AS_JSON.validate_python(stored | {"name": "xla", "disabled": [], "trials": []}).obstacle() is None


@pytest.mark.cuda
def test_exported_functions_serve_only_their_own_card_once_it_passes_their_checks(monkeypatch):
    record = exported_for("l4")
    assert record.obstacle() == "it was compiled for cuda and this is cpu"

    checked = sit_at(monkeypatch, TARGETS["rtx4090"].card)
    assert record.obstacle() == "it was compiled for the NVIDIA L4 and this is the NVIDIA GeForce RTX 4090"
    assert exported_for("l4").restore().card == TARGETS["l4"].card
    assert not checked

    checked = sit_at(monkeypatch, TARGETS["l4"].card)
    assert record.obstacle() is None
    assert checked == ["triton decode attention", "triton prefill attention", "triton int8 matmul"]

    sit_at(monkeypatch, TARGETS["l4"].card, broken=["triton int8 matmul"])
    assert record.obstacle() == "the triton int8 matmul kernel failed its check on this card"
    monkeypatch.setenv("TOMLM_KERNELS", "xla")
    assert "TOMLM_KERNELS=xla is set" in record.obstacle()


@pytest.mark.cuda
def test_a_kernel_that_fails_gives_way_to_the_next_which_is_checked_too(monkeypatch, caplog):
    broken = ("mosaic decode attention", "mosaic int8 matmul", "triton int8 matmul")
    checked = sit_at(monkeypatch, TARGETS["h100"].card, broken)
    kernels = check_kernels(choose_kernels("bfloat16"), [SHAPE], [MATRIX])
    assert kernels.disabled == broken
    assert kernels.attention_verdict(SHAPE, decoding=False).backend == "mosaic"
    assert kernels.attention_verdict(SHAPE, decoding=True).backend == "triton"
    assert "triton decode attention" in checked
    assert kernels.linear_verdict(MATRIX).backend == "xla"
    assert kernels.tile(MATRIX) is MATRIX
    assert "THE MOSAIC DECODE ATTENTION KERNEL FAILED" in caplog.text
    assert "ptxas gave up" in caplog.text
    assert KernelChoice.of(kernels).restore().linear_verdict(MATRIX) == kernels.linear_verdict(MATRIX)
