"""Small specs around one block, and a way to run a block alone."""

import jax
import jax.numpy as jnp
import numpy as np

from tomlm.compiler.layers.blueprint import Blueprint
from tomlm.compiler.layers.equations.module import GraphModule
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.blocks import BlockBinder
from tomlm.compiler.spec.reader import read_spec
from tomlm.compiler.spec.scope import Scope
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import Batch

HEAD = """\
format = 1
model = { vocab = 64, hidden = 16, layers = 2, context = 64 }
position = { scheme = "rope", pairing = "halves" }
ffn.width = 16
moe = { experts = 4, active = 2, width = 16 }
axes = { a = 2, b = 3, c = 4, d = 4, ab = 6, pair = 2, split = ["c"] }
"""


def write_spec(folder, text):
    path = folder / "mine.toml"
    path.write_text(HEAD + text)
    return path


def bind_layers(folder, equations):
    """The first of the equations stands on line 9."""
    return bind(read_spec(write_spec(folder, f'layer.blocks = ["f"]\n[block.f]\n{equations}')), {})


def run_block(folder, equations, x, weights=None):
    """Apply `[block.f]` to `x`, which is `[tokens, a, b]`."""
    spec = read_spec(write_spec(folder, f"[block.f]\n{equations}"))
    graph = BlockBinder(Scope(spec, {}), spec.settings, None, {}).graph("f", {"x": ["a", "b"]})
    devices = Devices(Kernels("cpu", "float32"))
    module = Blueprint(GraphModule(graph, devices))
    step = StepContext(devices, Batch.of(jnp.array([0, len(x)]), jnp.array([len(x)]), len(x), decoding=False))
    out = jax.jit(lambda x, held: module.fill(held)(step, {"x": x}).out)(
        x, dict(zip(module.slots, weights or (), strict=True))
    )
    return np.asarray(out).reshape(len(x), *(axis.size for axis in graph.out_axes))
