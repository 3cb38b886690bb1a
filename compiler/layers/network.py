"""The one forward pass, from which both `prefill` and `decode` are traced."""

import dataclasses
import functools
import re
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.branch import BranchCache, CacheDtype, Carry, Surroundings
from tomlm.compiler.layers.cache_layout import CacheLayout, CachePlace, lay_out
from tomlm.compiler.layers.embedding import Embedding, ImageRows, LMHead
from tomlm.compiler.layers.ends import OuterBlocks
from tomlm.compiler.layers.equations.shorthand import stored_weight_name
from tomlm.compiler.layers.expert_stream import ExpertStream
from tomlm.compiler.layers.layer import Layer, LayerCaches, LayerResult
from tomlm.compiler.layers.pooler import PoolerModule
from tomlm.compiler.layers.position import shared_rotation
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.layers.weight import Slot, Weight
from tomlm.compiler.plan.layer import KvLayout
from tomlm.compiler.plan.model import Plan
from tomlm.core.contract.compiled import Adapters, Arrays, Cache, Weights
from tomlm.core.contract.programs import block_table
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.machine import Dtype
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool

M = TypeVar("M", bound=nnx.Module)
HEAD, EMBEDDING = "head.matrix", "embedding.matrix"
LayerPlaces = dict[str, tuple[CachePlace, ...]]
"""Where the caches of each of a layer's branches are."""


class Blueprint(Generic[M]):
    """A module with no weights yet, split once. Layers with equal plans share one, and so are traced once."""

    def __init__(self, module: M) -> None:
        self.module = module
        self._graph, state = nnx.split(module)
        flat = dict(nnx.to_flat_state(state))
        # These names are stored in artifacts, so renaming a module's attribute needs a migration.
        self._names = {path: _weight_name(path) for path in flat}
        self.slots: dict[str, Slot] = {name: flat[path].get_value() for path, name in self._names.items()}

    def pick(self, weights: Weights, prefix: str) -> Weights:
        """This module's weights, out of the model's, where their names start with `prefix`."""
        return {name: weights[prefix + name] for name in self.slots}

    def fill(self, weights: Weights) -> M:
        """A copy of the module that holds these weights, ready to be called."""
        state = nnx.from_flat_state({path: Weight(weights[name]) for path, name in self._names.items()})
        return nnx.merge(self._graph, state)


def _weight_name(path: tuple[object, ...]) -> str:
    """A weight is named after the attributes that lead to it, less those that only hold others."""
    dotted = ".".join(map(str, path)).replace(".equations.by_role", "").replace(".by_role", "")
    return stored_weight_name(re.sub(r"^(branches|joins\.\d+)\.", "", dotted))


def layer_prefix(layer: int) -> str:
    """How the names of a layer's weights and adapter sites start."""
    return f"layers.{layer}."


def block_names(plan: Plan, layer: int) -> list[str]:
    """The names of the residual stream after each block of a layer, such as `layers.3.attention`."""
    return [layer_prefix(layer) + "+".join(block) for block in plan.layers[layer].layer.blocks]


def hidden_state_names(plan: Plan) -> list[str]:
    """Every point at which the residual stream can be read: after the embedding, each block and each layer."""
    names = ["embedding"]
    for layer in range(len(plan.layers)):
        names += [*block_names(plan, layer), f"layers.{layer}"]
    return names


@dataclasses.dataclass(frozen=True)
class WeightRequest:
    """A weight that the network needs."""

    name: str
    layer: int | None
    slot: Slot


class Network:
    """A plan's modules, built for some devices. It holds no weights: each call is given them."""

    def __init__(self, plan: Plan, devices: Devices, cache_dtype: CacheDtype, head_rows: int | None = None) -> None:
        """`head_rows` is for a head that scores only a part of the vocabulary."""
        self.plan, self.devices, self.cache_dtype = plan, devices, cache_dtype
        self.embedding = Blueprint(Embedding(plan, devices))
        self.outer_blocks = Blueprint(OuterBlocks(plan, devices))
        distinct = {each: Blueprint(Layer(each, plan.model, devices, cache_dtype)) for each in set(plan.layers)}
        self.layers = [distinct[each] for each in plan.layers]
        scored = plan.model.model_copy(update={"vocab": head_rows or plan.model.vocab})
        self.lm_head = Blueprint(LMHead(scored, devices, plan.pooler is None or plan.pooler.reads_logits))
        width = plan.model.embedding_width or plan.model.hidden
        self.pooler = Blueprint(PoolerModule(plan.pooler, width)) if plan.pooler else None

    @classmethod
    def plain(cls, plan: Plan, platform: str = "cpu", dtype: Dtype = "float32") -> "Network":
        """The network on one device, with the XLA kernels."""
        return cls(plan, Devices(Kernels(platform, dtype)), dtype)

    def attention_shapes(self) -> list[AttentionShape]:
        branches = (branch for layer in self.layers for branch in layer.module.branches.values())
        return list(dict.fromkeys(shape for branch in branches for shape in branch.attention_shapes()))

    def cache_layout(
        self, forced: KvLayout | None, max_context: int, max_step_tokens: int, rollback: int = 0
    ) -> CacheLayout:
        layers = [layer.module for layer in self.layers]
        return lay_out(layers, self.devices, forced, max_context, max_step_tokens, rollback)

    def weight_requests(self) -> list[WeightRequest]:
        """The weights to load. One that several places share is asked for once."""
        borrowed = dict(self.plan.shared_weights)
        return [request for request in self.weight_uses() if request.name not in borrowed]

    def with_shared(self, weights: Weights) -> Weights:
        """The loaded weights, under the name of each place that uses them."""
        return weights | {name: weights[owner] for name, owner in self.plan.shared_weights}

    def weight_uses(self) -> list[WeightRequest]:
        outside_layers = (
            self.outer_blocks.slots
            | self.embedding.slots
            | self.lm_head.slots
            | (self.pooler.slots if self.pooler else {})
        )
        requests = [WeightRequest(name, None, outside_layers[name]) for name in sorted(outside_layers)]
        for index, layer in enumerate(self.layers):
            requests += [WeightRequest(layer_prefix(index) + name, index, slot) for name, slot in layer.slots.items()]
        return requests

    def forward(
        self,
        layout: CacheLayout,
        decoding: bool,
        weights: Weights,
        adapters: Adapters,
        cache: Cache,
        inputs: Arrays,
        carry: Carry | None = None,
        cache_only: bool = False,
    ) -> tuple[Arrays, Cache]:
        """Run one step, and return the hidden states and the new cache.

        The states are those of `hidden_state_names`, each equation's value, and `hidden`, which is what the head reads.
        `carry` is handed to the first block. With `cache_only`, the states need not mean anything.
        """
        batch = Batch.of(inputs["offsets"], inputs["lengths"], inputs["tokens"].size, decoding)
        if "positions" in inputs:
            batch = dataclasses.replace(batch, positions=inputs["positions"])
        if "last_visible" in inputs:
            batch = dataclasses.replace(batch, last_visible=inputs["last_visible"])
        adapter_slots = inputs["adapter_slots"][batch.owners] if adapters else None
        tokens, images = inputs["tokens"], ImageRows.among(inputs)
        if images is not None and self.plan.model.placeholder_id is not None:
            tokens = jnp.where(images.is_placeholder, self.plan.model.placeholder_id, tokens)
        step = StepContext(self.devices, batch, adapters=adapters, adapter_slots=adapter_slots, tokens=tokens)
        step = dataclasses.replace(step, settled_lengths=inputs.get("settled_lengths"))
        layer_steps = self._layer_steps(step, inputs)
        if cache_only and (last := _layer_of_last_cache(layout)) is not None:
            only_writes = dataclasses.replace(batch, cache_only=True)
            layer_steps[last] = dataclasses.replace(layer_steps[last], batch=only_writes)
        groups = [list(group) for group in cache]

        weights = self.with_shared(weights)
        embedding, outer_blocks = self.embedding.fill(weights), self.outer_blocks.fill(weights)
        x = outer_blocks.after_lookup(embedding.lookup(tokens, step), step)
        x = embedding.finish(x, step, images, inputs.get("token_types"))
        outside = Surroundings(dict(carry or {}))
        x = outer_blocks.after_embedding(x, step, outside)
        states = {"embedding": x}
        picked = [layer.pick(weights, layer_prefix(index)) for index, layer in enumerate(self.layers)]
        expert_stream = ExpertStream(picked, [layer.slots for layer in self.layers], inputs["tokens"].size)
        for index, (layer, places) in enumerate(zip(self.layers, layout.places, strict=True)):
            layer_weights, x = expert_stream.weights_for(index, x)
            streams, pools, outside.carry, equations = run_layer(
                layer, layer_weights, x, _caches_at(places, groups, inputs), layer_steps[index], outside.carry
            )
            states |= {layer_prefix(index) + label: value for label, value in equations.items()}
            _put_back(places, groups, pools)
            if images is not None and index < self.plan.model.image_layers:
                streams[-1] += images.feature(index + 1)
            states |= zip(block_names(self.plan, index), streams, strict=True)
            x = states[f"layers.{index}"] = streams[-1]
        x = outer_blocks.after_layers(x, step, outside)
        states |= outside.equations
        x = self.lm_head.fill(weights).final_norm(x, step)
        states["hidden"] = step.as_operand(outer_blocks.before_head(x, step))
        return states, tuple(map(tuple, groups))

    def fill_caches(
        self, layout: CacheLayout, weights: Weights, cache: Cache, inputs: Arrays, x: Float[Array, "tokens hidden"]
    ) -> Cache:
        """Make every layer's keys and values for a step's rows from `x`, and not from the residual stream."""
        batch = Batch.of(inputs["offsets"], inputs["lengths"], len(x), decoding=False)
        step = StepContext(self.devices, dataclasses.replace(batch, cache_only=True), tokens=inputs["tokens"])
        groups, layer_steps = [list(group) for group in cache], self._layer_steps(step, inputs)
        for index, (layer, places) in enumerate(zip(self.layers, layout.places, strict=True)):
            own_weights, caches = layer.pick(weights, layer_prefix(index)), _caches_at(places, groups, inputs)
            _put_back(places, groups, _fill_layer_caches(layer, own_weights, x, caches, layer_steps[index]))
        return tuple(map(tuple, groups))

    def logits(
        self, weights: Weights, rows: Float[Array, "rows width"], live: Int[Array, ""]
    ) -> Float[Array, "rows vocab"]:
        weights = self.with_shared(weights)
        logits = self.lm_head.fill(weights).logits(rows, live, self.devices)
        return self.outer_blocks.fill(weights).after_head(logits, live, self.devices)

    def _layer_steps(self, step: StepContext, inputs: Arrays) -> list[StepContext]:
        """The step as each layer sees it, with its own adapters, rotations and number."""
        positions = inputs.get("grid_positions", step.batch.positions)
        rotations = {
            (rope, width): shared_rotation(rope, width, positions, inputs["total_lengths"][step.batch.owners], step)
            for rope, width in self.plan.rotations
        }

        def adapters_under(prefix: str) -> Adapters:
            return {site.removeprefix(prefix): each for site, each in step.adapters.items() if site.startswith(prefix)}

        return [
            dataclasses.replace(
                step,
                adapters=adapters_under(layer_prefix(index)),
                rotations={width: rotations[rope, width] for rope, width in layer.module.plan.rotations},
                layer=jnp.int32(index),
            )
            for index, layer in enumerate(self.layers)
        ]


def _layer_of_last_cache(layout: CacheLayout) -> int | None:
    """The last layer with a cache, if it has only one. No cache is then filled from what its attention gives."""
    owners = [index for index, places in enumerate(layout.places) for own in places.values() for _ in own]
    return owners[-1] if owners and owners.count(owners[-1]) == 1 else None


def _caches_at(places: LayerPlaces, groups: list[list[Array]], inputs: Arrays) -> LayerCaches:
    return {
        name: tuple(BranchCache(tuple(groups[at.group][at.arrays]), inputs[block_table(at.group)]) for at in own)
        for name, own in places.items()
    }


def _put_back(places: LayerPlaces, groups: list[list[Array]], pools: dict[str, tuple[Pool, ...]]) -> None:
    for name, own in places.items():
        for at, pool in zip(own, pools[name], strict=True):
            groups[at.group][at.arrays] = pool


@functools.partial(jax.jit, static_argnums=0)
def _fill_layer_caches(
    layer: Blueprint[Layer], weights: Weights, x: Float[Array, "tokens hidden"], caches: LayerCaches, step: StepContext
) -> dict[str, tuple[Pool, ...]]:
    # Seeing one input to every layer's product, XLA would join their weights into one matrix, anew at each step.
    x, weights = jax.lax.optimization_barrier((x, weights))
    return layer.fill(weights).fill_caches(x, caches, step)


@functools.partial(jax.jit, static_argnums=0)
def run_layer(
    layer: Blueprint[Layer],
    weights: Weights,
    x: Float[Array, "tokens stream"],
    caches: LayerCaches,
    step: StepContext,
    carry: Carry | None = None,
) -> LayerResult:
    return layer.fill(weights)(x, caches, step, carry)
