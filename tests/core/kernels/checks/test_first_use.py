"""Checks that pass, fail, abort and hang, in real child processes. The device is the CPU."""

import dataclasses
import os
import resource
import signal
import sys
import time
from pathlib import Path

import jax.numpy as jnp
import pytest

from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.checks import first_use
from tomlm.core.kernels.checks.trials import MOST_WEIGHTS, AttentionTrial, MatrixTrial
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape

KERNELS = Kernels("cuda", "bfloat16", TARGETS["l4"].card)


@dataclasses.dataclass(frozen=True)
class Scripted:
    """A check that does as it is told, and writes down which process ran it."""

    act: str
    diary: Path
    parent: int = dataclasses.field(default_factory=os.getpid)

    def subject(self, kernels):
        return self.act

    def problem(self, kernels):
        where = "parent" if os.getpid() == self.parent else "child"
        with self.diary.open("a") as diary:
            print(f"{self.act} in {where}", file=diary)
        if self.act == "abort":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()
        if self.act == "hang":
            time.sleep(600)
        if self.act == "raise":
            raise RuntimeError("ptxas gave up")
        if self.act == "interrupt":
            raise KeyboardInterrupt
        if self.act == "need memory" and where == "child":
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 byte")
        if self.act == "need cuBLAS" and where == "child":
            raise RuntimeError("INTERNAL: Failed to initialize BLAS support")
        if self.act == "be killed" and where == "child":
            signal.raise_signal(signal.SIGKILL)
        if self.act == "read the record":
            return first_use.record_of(kernels, self).read_text()
        return None


@pytest.fixture
def diary(monkeypatch, tmp_path):
    monkeypatch.setenv("TOMLM_CACHE", str(tmp_path))
    monkeypatch.setattr(first_use, "_known", {})
    return tmp_path / "diary"


@pytest.fixture
def no_child(monkeypatch):
    monkeypatch.setattr("sys.executable", "/no/such/python")


def test_an_abort_a_hang_and_an_error_fail_one_check_each_and_are_remembered(diary, monkeypatch):
    monkeypatch.setattr(first_use, "SECONDS_PER_CHECK", 2.0)
    acts = ["pass", "abort", "hang", "raise"]
    checks = [Scripted(act, diary) for act in acts]
    failed = first_use.failures(KERNELS, checks)
    problems = {check.act: problem for check, problem in failed.items()}
    assert problems.keys() == {"abort", "hang", "raise"}
    assert "status -6" in problems["abort"]
    assert problems["hang"] == "it did not finish in 2 s"
    assert problems["raise"] == "RuntimeError: ptxas gave up"

    first_use._known.clear()  # As at the next start.
    assert first_use.failures(KERNELS, checks) == failed
    assert diary.read_text().splitlines() == [f"{act} in child" for act in acts]


@pytest.mark.parametrize("act", ["need memory", "need cuBLAS", "be killed"])
def test_a_child_that_is_short_of_memory_leaves_the_check_to_the_parent(diary, monkeypatch, act):
    monkeypatch.setattr(sys, "path", [*sys.path, diary.parent])  # Programs often add a `Path`, which Python skips.
    assert not first_use.failures(KERNELS, [Scripted(act, diary)])
    assert diary.read_text().splitlines() == [f"{act} in child", f"{act} in parent"]


def test_a_check_in_the_parent_counts_as_failed_until_it_returns(diary, no_child):
    (recorded,) = first_use.failures(KERNELS, [Scripted("read the record", diary)]).values()
    assert "an earlier process ended while running it" in recorded
    with pytest.raises(KeyboardInterrupt):
        first_use.failures(KERNELS, [Scripted("interrupt", diary)])
    assert not first_use.record_of(KERNELS, Scripted("interrupt", diary)).exists()


def test_another_card_another_build_or_a_damaged_record_is_checked_again(diary, no_child, monkeypatch):
    check = Scripted("pass", diary)

    def runs_after_a_start(kernels):
        first_use._known.clear()
        assert not first_use.failures(kernels, [check])
        return len(diary.read_text().splitlines())

    assert [runs_after_a_start(KERNELS), runs_after_a_start(KERNELS)] == [1, 1]
    assert runs_after_a_start(dataclasses.replace(KERNELS, card=TARGETS["b200"].card)) == 2
    first_use.record_of(KERNELS, check).write_text("{")
    assert runs_after_a_start(KERNELS) == 3
    monkeypatch.setattr(first_use, "_build", lambda: "a newer driver")
    assert runs_after_a_start(KERNELS) == 4


def test_a_cache_that_cannot_be_written_costs_only_time(diary, no_child, monkeypatch):
    diary.touch()
    monkeypatch.setenv("TOMLM_CACHE", str(diary))
    assert first_use.failures(KERNELS, [Scripted("raise", diary)])


def test_a_matrix_is_tried_at_its_own_widths_unless_it_is_huge():
    def tried(*shape):
        return MatrixTrial.of(Matrix.abstract(shape, jnp.bfloat16, "int4", 32)).shape

    assert tried(4096, 14336) == (4096, 14336)
    assert tried(32, 5760, 2880) == (4, 5760, 2880)
    assert tried(50257, 4096) == (MOST_WEIGHTS // 4096 + 50257 % 128, 4096)


@pytest.mark.parametrize("cache_dtype", ["bfloat16", "int8"])
def test_a_trial_passes_the_twin_and_fails_a_window_that_is_off_by_one(cache_dtype):
    class OffByOne(Kernels):
        def attend(self, shape, *operands):
            return super().attend(dataclasses.replace(shape, window=shape.window - 1), *operands)

    trial = AttentionTrial(AttentionShape(2, 1, 16, 16, 0.25, cache_dtype, window=5), decoding=True, longest=100)
    assert trial.problem(KERNELS) is None
    assert "it is off by" in trial.problem(OffByOne("cuda", "bfloat16"))
