"""What surrounds the layers: from ids to the residual stream, and from the stream to logits."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.norm import Normalizer
from tomlm.compiler.layers.position import waves
from tomlm.compiler.layers.step import Devices, Step
from tomlm.compiler.layers.weight import Part, Slot, Weight
from tomlm.compiler.plan.model import Model, Plan, SideInput
from tomlm.compiler.plan.position import Learned, Sinusoidal


class Table(nnx.Module):
    """A row for each id. Devices share the rows out if they divide evenly."""

    def __init__(self, role: str, vocab: int, width: int, devices: Devices):
        self.part = Part(role, vocab, vocab if devices.tp > 1 and vocab % devices.tp == 0 else 0)
        self.matrix = Weight(Slot("table", (self.part,), width))

    def embed(self, ids: Int[Array, " tokens"], devices: Devices) -> Float[Array, "tokens width"]:
        if not self.part.units:
            return devices.kernels.embed(self.matrix.get_value(), ids)
        held = devices.size_here(self.part)
        rows = devices.kernels.embed(self.matrix.get_value(), ids % held)
        return devices.sum(jnp.where((ids // held == devices.index("tp"))[:, None], rows, 0), "tp")

    def score(
        self, x: Float[Array, "rows width"], live: Int[Array, ""], devices: Devices
    ) -> Float[Array, "rows vocab"]:
        scores = devices.kernels.linear(x, self.matrix.get_value(), live)
        return jax.lax.all_gather(scores, "tp", axis=1, tiled=True) if self.part.units else scores


class SideEmbedding(nnx.Module):
    def __init__(self, plan: SideInput, model: Model, devices: Devices):
        self.plan = plan
        self.table = Table("side_table", model.vocab, model.layers * plan.width, devices)
        self.projection = Linear(model.hidden, Part("side_projection", model.layers * plan.width))
        self.norm = Normalizer(plan.norm, "side_norm", plan.width)

    def __call__(
        self, ids: Int[Array, " tokens"], x: Float[Array, "tokens hidden"], step: Step
    ) -> Float[Array, "tokens layers width"]:
        projected = self.norm(self.projection(x, step) * self.plan.projection_scale, step)
        mixed = (projected + self.table.embed(ids, step.devices) * self.plan.table_scale) * self.plan.scale
        return mixed.reshape(ids.size, -1, self.plan.width)


class Ends(nnx.Module):
    def __init__(self, plan: Plan, devices: Devices):
        model, position = plan.model, plan.added_position
        self.model, self.position = model, position
        hidden, width = model.hidden, model.embedding_width or model.hidden
        rows = model.context + position.offset if isinstance(position, Learned) else 0
        self.embedding = Table("embedding", model.vocab, width, devices)
        self.embedding_in = Linear(width, Part("embedding_in", hidden)) if width != hidden else None
        self.positions = Weight(Slot("operand", (Part("positions", rows),), hidden)) if rows else None
        self.embedding_norm = Normalizer(model.embedding_norm, "embedding_norm", hidden)
        self.side = SideEmbedding(model.side_input, model, devices) if model.side_input else None
        self.final_norm = Normalizer(model.final_norm, "final_norm", hidden)
        self.embedding_out = Linear(hidden, Part("embedding_out", width)) if width != hidden else None
        self.head = None if model.tied_head else Table("head", model.vocab, width, devices)
        self.head_bias = Weight(Slot("bias", (Part("head", model.vocab),))) if model.head_bias else None

    def enter(self, ids: Int[Array, " tokens"], step: Step) -> Float[Array, "tokens hidden"]:
        x = self.embedding.embed(ids, step.devices) * self.model.embedding_scale
        if self.embedding_in is not None:
            x = self.embedding_in(x, step)
        if isinstance(self.position, Sinusoidal):
            x += waves(self.position, step.batch.positions, self.model.hidden)
        elif self.position and self.positions is not None:
            x += self.positions.get_value()[step.batch.positions + self.position.offset].astype(jnp.float32)
        return self.embedding_norm(x, step)

    def leave(self, x: Float[Array, "tokens hidden"], step: Step) -> Float[Array, "tokens width"]:
        x = self.final_norm(x, step)
        return x if self.embedding_out is None else self.embedding_out(x, step)

    def logits(
        self, x: Float[Array, "rows width"], live: Int[Array, ""], devices: Devices
    ) -> Float[Array, "rows vocab"]:
        logits = (self.head or self.embedding).score(x, live, devices)
        if self.head_bias is not None:
            logits += self.head_bias.get_value()[None]
        logits, cap = logits * self.model.logit_scale, self.model.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)
