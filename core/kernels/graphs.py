"""How XLA is asked to compile a step for a GPU: as one CUDA graph, with its loops if the card can run them so."""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tomlm.core.kernels.checks import first_use
from tomlm.core.kernels.cuda import targets
from tomlm.core.kernels.interface import Kernels

logger = logging.getLogger(__name__)

GraphMode = Literal["all", "no-loops", "off"]
STRAIGHT_COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION"
COMMANDS: dict[GraphMode, str] = {
    "all": f"{STRAIGHT_COMMANDS},CONDITIONAL,WHILE",
    "no-loops": STRAIGHT_COMMANDS,  # Loops and branches are the same kind of node to CUDA, so both stay out.
    "off": "",
}
GRAPH_ERROR = re.compile(r"CUDA (executable )?graph|command.?buffer|capture|conditional", re.IGNORECASE)


def compile_program(
    lowered: jax.stages.Lowered, kernels: Kernels, extra: Mapping[str, Any] | None = None
) -> jax.stages.Compiled:
    """Compile a program for the kernels' platform. `extra` holds more options for XLA."""
    mode = graph_mode(kernels)
    options = {**compiler_options(kernels, mode), **(extra or {})}
    try:
        return lowered.compile(options or None)
    except jax.errors.JaxRuntimeError as error:
        if drop_loops(kernels, error) or graph_mode(kernels) != mode:  # Another thread may have dropped them.
            return compile_program(lowered, kernels, extra)
        raise


def graph_mode(kernels: Kernels) -> GraphMode:
    """What TOMLM_CUDA_GRAPHS says, or else "all" unless a graph with loops has failed on this card."""
    if chosen := _chosen_mode():
        return chosen
    if not targets.is_local(kernels.card):
        return "all"
    problem = first_use.failures(kernels, [LoopTrial()]).get(LoopTrial())
    if problem is None:
        return "all"
    _warn_once(
        f"A CUDA graph with loops failed on this GPU, so loops now run between graphs, which is slower: {problem}. "
        f"To try again, delete {first_use.record_of(kernels, LoopTrial())}. "
        "If steps still fail, set TOMLM_CUDA_GRAPHS=off."
    )
    return "no-loops"


def drop_loops(kernels: Kernels, error: BaseException) -> bool:
    """Leave loops out of later graphs if they may have caused this error. True means: compile again, and retry."""
    if _chosen_mode() or not targets.is_local(kernels.card) or graph_mode(kernels) != "all":
        return False
    if not GRAPH_ERROR.search(str(error)) or first_use.OUT_OF_MEMORY.search(str(error)):
        return False
    first_use.remember(kernels, LoopTrial(), str(error))
    return graph_mode(kernels) == "no-loops"


def compiler_options(kernels: Kernels, mode: GraphMode) -> dict[str, Any]:
    if kernels.platform != "cuda":
        return {}
    is_plain = not kernels.backends
    return {
        "xla_gpu_enable_command_buffer": COMMANDS[mode],
        "xla_gpu_graph_min_graph_size": 1,
        # The pool fills the card on purpose. XLA would take that for pressure, and recompute things in each layer.
        "xla_disable_hlo_passes": "rematerialization",
        # XLA would time fusions on copies of their operands. One may be an array of the pool, which has no room twice.
        "xla_gpu_experimental_enable_fusion_autotuner": False,
        # The plain kernels need these to unpack and to pick an expert with no copy. cuBLAS saves a launch over Triton.
        "xla_gpu_enable_triton_gemm": is_plain,
        "xla_gpu_enable_dynamic_slice_fusion": is_plain,
    }


@dataclasses.dataclass(frozen=True)
class LoopTrial:
    """A graph with what a step's has: a loop around a product, inside a branch. It is replayed on new buffers."""

    def subject(self, kernels: Kernels) -> str:
        return f"a CUDA graph with loops, beside the {kernels.name} kernels"

    def problem(self, kernels: Kernels) -> str | None:
        size = 128
        shift = jnp.asarray(np.roll(np.eye(size), 1, axis=1), jnp.bfloat16)
        start = np.arange(size * size).reshape(size, size) % 251  # bfloat16 holds these exactly.

        def roll(x: Array, shift: Array, turns: Array) -> Array:
            rolled: Array = jax.lax.cond(
                turns > 0, lambda: jax.lax.fori_loop(0, turns, lambda _, x: x @ shift, x), lambda: -x
            )
            return rolled

        inputs = [(jnp.asarray(start, jnp.bfloat16), shift, jnp.int32(turns)) for turns in (3, 0, 5, 1)]
        program = jax.jit(roll).lower(*inputs[0]).compile(compiler_options(kernels, "all") or None)
        for x, _, turns in inputs:
            expected = np.roll(start, int(turns), axis=1) if turns else -start
            if not np.array_equal(np.asarray(program(x, shift, turns), np.float32), expected):
                return f"a loop of {turns} turns gave a wrong result"
        return None


def _chosen_mode() -> GraphMode | None:
    wanted = os.environ.get("TOMLM_CUDA_GRAPHS", "")
    if wanted in COMMANDS:
        return wanted
    if wanted:
        _warn_once(f"TOMLM_CUDA_GRAPHS={wanted} is ignored: set it to one of {', '.join(COMMANDS)}, or unset it.")
    return None


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
