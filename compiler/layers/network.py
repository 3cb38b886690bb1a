"""The one forward pass, from which both `prefill` and `decode` are traced."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.blueprint import Blueprint, WeightRequest, layer_prefix
from tomlm.compiler.layers.branch import BranchCache, CacheDtype, Carry, Surroundings
from tomlm.compiler.layers.cache_layout import CacheLayout, CachePlace, lay_out
from tomlm.compiler.layers.embedding import Embedding, ImageRows, LMHead
from tomlm.compiler.layers.expert_stream import ExpertStream
from tomlm.compiler.layers.layer import LayerCaches
from tomlm.compiler.layers.outer_blocks import OuterBlocks
from tomlm.compiler.layers.pooler import PoolerModule
from tomlm.compiler.layers.position import shared_rotation
from tomlm.compiler.layers.stack import build_layers, distinct_attention_shapes, fill_layer_caches, run_layer
from tomlm.compiler.layers.stages import block_state_names
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.plan.layer import KvLayout
from tomlm.compiler.plan.model import Plan
from tomlm.core.contract.compiled import Adapters, Arrays, Cache, Weights
from tomlm.core.contract.programs import block_table
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.machine import Dtype
from tomlm.core.kernels.operands import AttentionShape, Batch, Pool

HEAD, EMBEDDING = "head.matrix", "embedding.matrix"
LayerPlaces = dict[str, tuple[CachePlace, ...]]
"""Where the caches of each of a layer's branches are."""


class Network:
    """A plan's modules, built for some devices. It holds no weights: each call is given them."""

    def __init__(self, plan: Plan, devices: Devices, cache_dtype: CacheDtype, head_rows: int | None = None) -> None:
        """`head_rows` is for a head that scores only a part of the vocabulary."""
        self.plan, self.devices, self.cache_dtype = plan, devices, cache_dtype
        self.embedding = Blueprint(Embedding(plan, devices))
        self.outer_blocks = Blueprint(OuterBlocks(plan, devices))
        self.layers = build_layers(plan, devices, cache_dtype)
        scored = plan.model.model_copy(update={"vocab": head_rows or plan.model.vocab})
        self.lm_head = Blueprint(LMHead(scored, devices, plan.pooler is None or plan.pooler.reads_logits))
        self.pooler = Blueprint(PoolerModule(plan.pooler, plan.model.head_width)) if plan.pooler else None

    @classmethod
    def plain(cls, plan: Plan, platform: str = "cpu", dtype: Dtype = "float32") -> "Network":
        """The network on one device, with the XLA kernels."""
        return cls(plan, Devices(Kernels(platform, dtype)), dtype)

    def with_plan(self, plan: Plan) -> "Network":
        """The network of another plan, on the same devices."""
        return Network(plan, self.devices, self.cache_dtype)

    def attention_shapes(self) -> list[AttentionShape]:
        return distinct_attention_shapes(self.layers)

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
        """A request for each place that reads a weight, even where several places share one."""
        outside_layers = (
            self.outer_blocks.slots
            | self.embedding.slots
            | self.lm_head.slots
            | (self.pooler.slots if self.pooler else {})
        )
        requests = [WeightRequest(name, None, outside_layers[name]) for name in sorted(outside_layers)]
        for index, layer in enumerate(self.layers):
            requests += layer.requests(layer_prefix(index), index)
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
        `carry` is handed to the first block. With `cache_only`, only the new cache may be used.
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
        settled_lengths = inputs.get("settled_lengths")
        step = StepContext(self.devices, batch, adapters, adapter_slots, tokens=tokens, settled_lengths=settled_lengths)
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
            states |= zip(block_state_names(self.plan, index), streams, strict=True)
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
            _put_back(places, groups, fill_layer_caches(layer, own_weights, x, caches, layer_steps[index]))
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
    """The last layer with a cache, if it has only one. No later cache depends on that layer's attention."""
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
