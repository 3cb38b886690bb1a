"""A drafter's three passes: fill its cache from the target's taps, begin a draft, and draft one token."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.blueprint import Blueprint, WeightRequest
from tomlm.compiler.layers.branch import CacheDtype, Surroundings
from tomlm.compiler.layers.cache_layout import CacheLayout
from tomlm.compiler.layers.equations.module import GraphModule
from tomlm.compiler.layers.network import Network
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.layers.weight import Part, Slot
from tomlm.compiler.plan.drafter import CONFIDENCE, FEATURES, MEMORY, DrafterPlan
from tomlm.core.contract.compiled import Arrays, Cache, Weights
from tomlm.core.contract.drafter import DRAFT_BEGIN, DRAFT_EXTEND, DRAFT_STEP, DRAFTER_PREFIX, TAPS
from tomlm.core.kernels.operands import Batch

DRAFT_IDS = "draft_ids"
"""With a reduced vocabulary, what to add to each row of the head to get its token's id."""
DRAFTER_ROLES = {DRAFT_IDS: "In a drafter with a reduced vocabulary: each token's id, less its row in the head."}


class DrafterNetwork:
    """A drafter's modules, built for some devices. Each pass is given the weights by the names in `weight_uses`."""

    def __init__(self, plan: DrafterPlan, devices: Devices, cache_dtype: CacheDtype) -> None:
        self.plan, self.devices = plan, devices
        self.body = Network(plan.body, devices, cache_dtype, head_rows=plan.vocab)
        graphs = {"fuse.": plan.fuse, "adjust.": plan.adjust}
        self.blocks = {prefix: Blueprint(GraphModule(graph, devices)) for prefix, graph in graphs.items() if graph}

    @staticmethod
    def of(plan: DrafterPlan, target: Network) -> "DrafterNetwork":
        kind = BlockDrafter if plan.settings.block else SteppingDrafter
        return kind(plan, target.devices, target.cache_dtype)

    def weight_uses(self) -> list[WeightRequest]:
        """Every weight that the drafter reads, its target's among them, by the drafter's own names."""
        uses = self.body.weight_uses()
        for prefix, block in self.blocks.items():
            uses += block.requests(prefix)
        if self.plan.has_reduced_vocab:
            uses.append(WeightRequest(DRAFT_IDS, None, Slot("int64", (Part(DRAFT_IDS, self.plan.vocab),), 2)))
        return uses

    def manifest_names(self) -> dict[str, str]:
        """The name in the manifest of each weight that the drafter reads."""
        return {use.name: DRAFTER_PREFIX + use.name for use in self.weight_uses()} | dict(self.plan.borrowed)

    def weight_requests(self, target_layers: int) -> list[WeightRequest]:
        """The weights to load besides the target's. The drafter's layers count on from the target's."""
        return [
            WeightRequest(DRAFTER_PREFIX + use.name, None if use.layer is None else target_layers + use.layer, use.slot)
            for use in self.weight_uses()
            if use.name not in dict(self.plan.borrowed)
        ]

    @property
    def state_width(self) -> int:
        """How many numbers a sequence hands from one pass to the next."""
        raise NotImplementedError

    def rows_read(self, use: WeightRequest) -> dict[str, int]:
        """The programs that multiply by a weight, and with how many rows for each of their own."""
        raise NotImplementedError

    def extend(self, layout: CacheLayout, weights: Weights, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        raise NotImplementedError

    def begin(self, layout: CacheLayout, weights: Weights, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        raise NotImplementedError

    def step(self, layout: CacheLayout, weights: Weights, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        raise NotImplementedError

    def _features(self, weights: Weights, inputs: Arrays) -> Float[Array, "tokens features"]:
        taps = inputs[TAPS].astype(jnp.float32)
        if self.plan.fuse is None:
            return taps
        batch = Batch.of(inputs["offsets"], inputs["lengths"], len(taps), decoding=False)
        step = StepContext(self.devices, batch, tokens=inputs["next_tokens"])
        return self._block("fuse.", weights)(step, {"x": taps}).out

    def _block(self, prefix: str, weights: Weights) -> GraphModule:
        return self.blocks[prefix].fill(self.blocks[prefix].pick(weights, prefix))

    def _over_target_vocab(self, weights: Weights, logits: Float[Array, "rows drafted"]) -> Float[Array, "rows vocab"]:
        if not self.plan.has_reduced_vocab:
            return logits
        ids = jnp.arange(self.plan.vocab) + weights[DRAFT_IDS][:, 0].astype(jnp.int32)
        return jnp.full((len(logits), self.plan.body.model.vocab), -jnp.inf).at[:, ids].set(logits, unique_indices=True)

    def _makes_keys(self, use: WeightRequest) -> bool:
        """Whether a weight of a layer belongs to a branch that keeps a cache."""
        assert use.layer is not None
        branch = self.body.layers[use.layer].module.branches.get(use.slot.parts[0].role.partition(".")[0])
        return branch is not None and bool(branch.cache_needs(self.devices))


class SteppingDrafter(DrafterNetwork):
    """Runs its layers once for each draft, as MTP and EAGLE do.

    A slot is made from the target's features there and the token of the next slot. Past the end of the sequence, the
    drafter's own last result stands in for the features.
    """

    @property
    def state_width(self) -> int:
        return self.plan.features

    def rows_read(self, use: WeightRequest) -> dict[str, int]:
        if use.name.startswith("fuse."):
            return {DRAFT_EXTEND: 1}
        if use.layer is None:
            leads_to_keys = use.name.startswith("enter.")
        else:
            leads_to_keys = use.layer + 1 < len(self.body.layers) or self._makes_keys(use)
        return {DRAFT_STEP: 1, DRAFT_EXTEND: int(leads_to_keys)}

    def extend(self, layout: CacheLayout, weights: Weights, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        features = self._features(weights, inputs)
        rows = inputs | {"tokens": inputs["next_tokens"]}
        _, cache = self.body.forward(layout, False, weights, {}, cache, rows, {FEATURES: features}, cache_only=True)
        return {"features": features}, cache

    def begin(self, layout: CacheLayout, weights: Weights, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        return {"state": inputs["features"]}, cache

    def step(self, layout: CacheLayout, weights: Weights, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        rows = inputs | _packed(inputs["live"], 1, inputs["lengths"] + inputs["index"])
        states, cache = self.body.forward(layout, True, weights, {}, cache, rows, {FEATURES: inputs["state"]})
        logits = self.body.logits(weights, states["hidden"], inputs["live"])
        fed_back = f"layers.{len(self.body.layers) - 1}" if self.plan.settings.feeds_back == "stream" else "hidden"
        state = states[fed_back].astype(jnp.float32)
        return {"logits": self._over_target_vocab(weights, logits), "state": state}, cache


class BlockDrafter(DrafterNetwork):
    """Runs its layers once for a whole block of masks, as DFlash and DSpark do.

    Every layer makes the keys and values of a slot from the target's features there. The state is the memory of
    `adjust`, and then for each draft its logits and what the head made them from.
    """

    @property
    def _draft_width(self) -> int:
        return self.plan.vocab + self.plan.body.model.hidden

    @property
    def state_width(self) -> int:
        assert self.plan.settings.block is not None
        return self.plan.memory + self.plan.settings.block.drafts * self._draft_width

    def rows_read(self, use: WeightRequest) -> dict[str, int]:
        assert self.plan.settings.block is not None
        if use.name.startswith(tuple(self.blocks)):
            return {DRAFT_EXTEND if use.name.startswith("fuse.") else DRAFT_STEP: 1}
        leads_to_keys = use.layer is not None and self._makes_keys(use)
        return {DRAFT_BEGIN: self.plan.settings.block.size, DRAFT_EXTEND: int(leads_to_keys)}

    def extend(self, layout: CacheLayout, weights: Weights, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        features = self._features(weights, inputs)
        rows = inputs | {"tokens": inputs["next_tokens"]}
        return {"features": features}, self.body.fill_caches(layout, weights, cache, rows, features)

    def begin(self, layout: CacheLayout, weights: Weights, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        block, sequences, live = self.plan.settings.block, len(inputs["tokens"]), inputs["live"]
        assert block is not None
        rows = inputs | _packed(live, block.size, inputs["lengths"] + block.size)
        tokens = jnp.full((sequences, block.size), block.mask_id, jnp.int32).at[:, 0].set(inputs["tokens"])
        rows |= {"tokens": tokens.ravel(), "last_visible": jnp.repeat(jnp.maximum(rows["lengths"] - 1, 0), block.size)}
        states, cache = self.body.forward(layout, False, weights, {}, cache, rows)
        hidden = states["hidden"].reshape(sequences, block.size, -1)[:, block.first_draft :]
        hidden = hidden.reshape(sequences * block.drafts, -1)
        logits = self.body.logits(weights, hidden, live * block.drafts)
        drafts = jnp.concatenate([logits, hidden.astype(jnp.float32)], axis=1).reshape(sequences, -1)
        return {"state": jnp.pad(drafts, [(0, 0), (self.plan.memory, 0)])}, cache

    def step(self, layout: CacheLayout, weights: Weights, cache: Cache, inputs: Arrays) -> tuple[Arrays, Cache]:
        state, memory, width = inputs["state"], self.plan.memory, self._draft_width
        draft = jax.lax.dynamic_slice_in_dim(state, memory + inputs["index"] * width, width, axis=1)
        logits, hidden = jnp.split(draft, [self.plan.vocab], axis=1)
        outputs = {}
        if self.plan.adjust is not None:
            rows = _packed(inputs["live"], 1, inputs["lengths"] + inputs["index"] + 1)
            batch = Batch.of(rows["offsets"], rows["lengths"], len(state), decoding=True)
            step = StepContext(self.devices, batch, tokens=inputs["tokens"])
            around = Surroundings({MEMORY: state[:, :memory]})
            logits = self._block("adjust.", weights)(step, {"x": logits, "h": hidden}, (), around).out
            state = state.at[:, :memory].set(around.carry[MEMORY].astype(jnp.float32))
            if self.plan.has_confidence:
                outputs["confidence"] = around.carry[CONFIDENCE][:, 0].astype(jnp.float32)
        return outputs | {"logits": self._over_target_vocab(weights, logits), "state": state}, cache


def _packed(live: Int[Array, ""], rows: int, lengths: Int[Array, " sequences"]) -> Arrays:
    """The inputs of a step in which each of the first `live` sequences has so many rows, and ends at its length."""
    bounds = jnp.arange(len(lengths) + 1, dtype=jnp.int32)
    lengths = jnp.where(bounds[:-1] < live, lengths, 0)
    return {"offsets": jnp.minimum(bounds, live) * rows, "lengths": lengths, "total_lengths": lengths}
