"""When loops go into CUDA graphs. The card is a pretence, and programs run on the CPU."""

import jax
import pytest

from tomlm.core.kernels import graphs
from tomlm.core.kernels.checks import first_use
from tomlm.core.kernels.cuda import targets
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.core.kernels.interface import Kernels

KERNELS = Kernels("cuda", "bfloat16", TARGETS["l4"].card)
GRAPH_ERROR = jax.errors.JaxRuntimeError("INTERNAL: Failed to add conditional node to a CUDA graph")


@pytest.fixture(autouse=True)
def at_the_card(monkeypatch, tmp_path):
    monkeypatch.setenv("TOMLM_CACHE", str(tmp_path))
    monkeypatch.setattr(targets, "local_card", lambda: KERNELS.card)
    monkeypatch.setattr(first_use, "_known", {})
    graphs._warn_once.cache_clear()


class RefusesLoops:
    """A lowered program that compiles to its list of graph commands."""

    def compile(self, options):
        commands = options["xla_gpu_enable_command_buffer"]
        if "WHILE" in commands:
            raise GRAPH_ERROR
        return commands


def test_loops_are_used_once_their_trial_has_passed_in_a_child():
    assert graphs.graph_mode(KERNELS) == "all"
    assert first_use.record_of(KERNELS, graphs.LoopTrial()).exists()


def test_a_failed_trial_leaves_loops_out_and_says_so_once(monkeypatch, caplog):
    monkeypatch.setattr(first_use, "_run_in_child", lambda kernels, checks: ["it did not finish"])
    assert [graphs.graph_mode(KERNELS), graphs.graph_mode(KERNELS)] == ["no-loops", "no-loops"]
    assert caplog.text.count("A CUDA graph with loops failed") == 1


def test_a_program_that_fails_with_loops_is_compiled_without_and_later_starts_know(caplog):
    first_use.remember(KERNELS, graphs.LoopTrial(), None)
    assert graphs.compile_program(RefusesLoops(), KERNELS) == graphs.COMMANDS["no-loops"]
    assert "Failed to add conditional node" in caplog.text
    assert not graphs.drop_loops(KERNELS, GRAPH_ERROR), "there are no loops left to drop"
    first_use._known.clear()
    assert graphs.graph_mode(KERNELS) == "no-loops"


def test_other_errors_and_other_devices_keep_their_loops():
    first_use.remember(KERNELS, graphs.LoopTrial(), None)
    assert not graphs.drop_loops(KERNELS, RuntimeError("RESOURCE_EXHAUSTED: Failed to instantiate CUDA graph"))
    assert not graphs.drop_loops(KERNELS, ValueError("shapes differ"))
    assert not graphs.drop_loops(Kernels("cpu", "float32"), GRAPH_ERROR)
    assert graphs.graph_mode(KERNELS) == "all"


def test_the_user_s_choice_stands(monkeypatch, caplog):
    monkeypatch.setenv("TOMLM_CUDA_GRAPHS", "off")
    assert graphs.compile_program(RefusesLoops(), KERNELS) == ""
    monkeypatch.setenv("TOMLM_CUDA_GRAPHS", "all")
    with pytest.raises(jax.errors.JaxRuntimeError):
        graphs.compile_program(RefusesLoops(), KERNELS)
    monkeypatch.setenv("TOMLM_CUDA_GRAPHS", "yes")
    assert graphs.graph_mode(Kernels("cuda", "bfloat16", TARGETS["b200"].card)) == "all"
    assert "TOMLM_CUDA_GRAPHS=yes is ignored" in caplog.text
