"""The one forward pass, from which both `prefill` and `decode` are traced."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.attention import AttentionModule, CacheDtype
from tomlm.compiler.layers.branch import Memory
from tomlm.compiler.layers.cache_layout import CacheLayout, lay_out
from tomlm.compiler.layers.ends import Ends
from tomlm.compiler.layers.layer import Layer
from tomlm.compiler.layers.position import rotation
from tomlm.compiler.layers.step import Devices, Rotation, Step
from tomlm.compiler.layers.weight import Slot, Weight
from tomlm.compiler.plan.attention import KvLayout
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.plan.position import Rope
from tomlm.core.contract.compiled import Adapters, Arrays, Cache, Weights
from tomlm.core.contract.programs import block_table
from tomlm.core.kernels.choice import Dtype
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool

M = TypeVar("M", bound=nnx.Module)


class Blueprint(Generic[M]):
    """A module with no weights yet, split once. Layers with equal plans share one, and so are traced once."""

    def __init__(self, module: M) -> None:
        self.module = module
        self._graph, state = nnx.split(module)
        flat = dict(nnx.to_flat_state(state))
        self._paths = {".".join(map(str, path)).removeprefix("branches."): path for path in flat}
        self.slots: dict[str, Slot] = {name: flat[path].get_value() for name, path in self._paths.items()}

    def pick(self, weights: Weights, prefix: str) -> Weights:
        return {name: weights[prefix + name] for name in self.slots}

    def fill(self, weights: Weights) -> M:
        state = nnx.from_flat_state({path: Weight(weights[name]) for name, path in self._paths.items()})
        return nnx.merge(self._graph, state)


def layer_prefix(layer: int | None) -> str:
    return "" if layer is None else f"layers.{layer}."


@dataclasses.dataclass(frozen=True)
class WeightRequest:
    """A weight that the network needs."""

    name: str
    layer: int | None
    slot: Slot


class Network:
    def __init__(self, plan: Plan, devices: Devices, cache_dtype: CacheDtype) -> None:
        self.plan, self.devices, self.cache_dtype = plan, devices, cache_dtype
        self.ends = Blueprint(Ends(plan, devices))
        distinct = {each: Blueprint(Layer(each, plan.model, devices, cache_dtype)) for each in set(plan.layers)}
        self.layers = [distinct[each] for each in plan.layers]

    @classmethod
    def plain(cls, plan: Plan, platform: str = "cpu", dtype: Dtype = "float32") -> "Network":
        """On one device, with the XLA kernels."""
        return cls(plan, Devices(Kernels(platform, dtype)), dtype)

    def attention_shapes(self) -> list[AttentionShape]:
        branches = (branch for layer in self.layers for branch in layer.module.branches.values())
        return list(dict.fromkeys(branch.shape for branch in branches if isinstance(branch, AttentionModule)))

    def cache_layout(self, forced: KvLayout | None, max_context: int, max_step_tokens: int) -> CacheLayout:
        return lay_out([layer.module for layer in self.layers], self.devices, forced, max_context, max_step_tokens)

    def wanted(self) -> Iterator[WeightRequest]:
        yield from (WeightRequest(name, None, slot) for name, slot in self.ends.slots.items())
        for index, layer in enumerate(self.layers):
            yield from (WeightRequest(layer_prefix(index) + name, index, slot) for name, slot in layer.slots.items())

    def forward(
        self, layout: CacheLayout, decoding: bool, weights: Weights, adapters: Adapters, cache: Cache, inputs: Arrays
    ) -> tuple[dict[str, Float[Array, "tokens _width"]], Cache]:
        """The residual stream after each stage, by label, and the cache. The last stage is what the head reads."""
        batch = Batch.of(inputs["offsets"], inputs["lengths"], inputs["tokens"].size, decoding)
        step = Step(self.devices, batch, adapter_slots=inputs["adapter_slots"][batch.owners] if adapters else None)
        turns = dict.fromkeys(layer.rotation for layer in self.plan.layers if layer.rotation)
        rotations = {turn: self._rotation(*turn, batch, inputs["total_lengths"][batch.owners]) for turn in turns}
        arrays = [list(group) for group in cache]

        ends = self.ends.fill(weights)
        x = ends.enter(inputs["tokens"], step)
        side = None if ends.side is None else ends.side(inputs["tokens"], x, step)
        stages = {"embedding": x}
        for index, (plan, layer) in enumerate(zip(self.plan.layers, self.layers, strict=True)):
            prefix, places = layer_prefix(index), layout.places[index]
            memories = {
                name: Memory(tuple(arrays[at.group][at.arrays]), inputs[block_table(at.group)])
                for name, at in places.items()
            }
            here = dataclasses.replace(
                step,
                adapters={
                    site.removeprefix(prefix): each for site, each in adapters.items() if site.startswith(prefix)
                },
                rotation=rotations[plan.rotation] if plan.rotation else None,
                side_input=None if side is None else side[:, index],
            )
            streams, pools = _run_layer(layer, layer.pick(weights, prefix), x, memories, here)
            for name, at in places.items():
                arrays[at.group][at.arrays] = pools[name]
            stages |= {prefix + "+".join(block): each for block, each in zip(plan.layer.blocks, streams, strict=True)}
            x = streams[-1]
        stages["final_norm"] = step.as_operand(ends.leave(x, step))
        return stages, tuple(map(tuple, arrays))

    def _rotation(self, rope: Rope, width: int, batch: Batch, total_lengths: Int[Array, " tokens"]) -> Rotation:
        table = functools.partial(rotation, rope, width, batch.positions, total_lengths)
        if self.devices.kernels.platform != "cpu":
            return table()
        # XLA:CPU would fuse cos and sin into every layer, and work them out for each head. Only a branch stops it.
        turn: Rotation = jax.lax.cond(
            batch.live > 0, table, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(table))
        )
        return turn

    def head(
        self, weights: Weights, rows: Float[Array, "rows width"], live: Int[Array, ""]
    ) -> Float[Array, "rows vocab"]:
        return self.ends.fill(weights).logits(rows, live, self.devices)


@functools.partial(jax.jit, static_argnums=0)
def _run_layer(
    layer: Blueprint[Layer], weights: Weights, x: Float[Array, "tokens hidden"], memories: dict[str, Memory], step: Step
) -> tuple[list[Float[Array, "tokens hidden"]], dict[str, Pool]]:
    return layer.fill(weights)(x, memories, step)
