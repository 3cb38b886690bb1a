"""The embedding, which leads from ids to the residual stream, and the LM head, which leads from there to logits."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.position import waves
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.layers.weight import Part, Slot, Weight
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.plan.position import Learned, Sinusoidal
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.core.contract.compiled import Arrays

MODEL_ROLES = {
    "embedding": "The token table.",
    "embedding_in": "The map from `embedding_width` to `hidden`.",
    "embedding_out": "The map from `hidden` to `embedding_width`.",
    "embedding_norm": "The norm on the embedding.",
    "positions": "The learned position table.",
    "token_types": "The table of token types.",
    "side_table": "The second embedding, for all layers.",
    "side_projection": "The projection of the first embedding, for all layers.",
    "side_norm": "The norm on that projection.",
    "final_norm": "The norm after the last layer.",
    "head": "The map to the logits.",
}


@dataclasses.dataclass(frozen=True)
class ImageRows:
    """What a tower gave for the placeholders among a step's tokens. The rows of other tokens are zeros."""

    is_placeholder: Bool[Array, " tokens"]
    rows: Float[Array, "tokens features hidden"]

    @classmethod
    def among(cls, inputs: Arrays) -> "ImageRows | None":
        return cls(inputs["is_placeholder"] > 0, inputs["image_rows"]) if "image_rows" in inputs else None

    def feature(self, index: int) -> Float[Array, "tokens hidden"]:
        """Feature 0 replaces the embedding, and feature `n` is added after `n` layers."""
        return self.rows[:, index].astype(jnp.float32)


class VocabTable(nnx.Module):
    """A matrix with a row for each id. Devices share the rows out if they divide evenly."""

    def __init__(self, role: str, vocab: int, width: int, devices: Devices, pieces: int = 1):
        is_sharded = devices.tp > 1 and vocab % devices.tp == 0
        self.part = Part(role, vocab, units=vocab if is_sharded else 0, pieces=pieces)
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


class Embedding(nnx.Module):
    """Everything before the first layer."""

    def __init__(self, plan: Plan, devices: Devices):
        model, position = plan.model, plan.added_position
        self.model, self.position = model, position
        hidden, width = model.hidden, model.head_width
        rows = model.context + position.offset if isinstance(position, Learned) else 0
        self.embedding = VocabTable("embedding", model.vocab, width, devices)
        self.positions = Weight(Slot("operand", (Part("positions", rows),), hidden)) if rows else None
        types = Slot("operand", (Part("token_types", model.token_types),), hidden)
        self.token_types = Weight(types) if model.token_types else None
        self.embedding_norm = NormModule(model.embedding_norm, "embedding_norm", hidden)

    def lookup(self, ids: Int[Array, " tokens"], step: StepContext) -> Float[Array, "tokens width"]:
        return self.embedding.embed(ids, step.devices) * self.model.embedding_scale

    def finish(
        self,
        x: Float[Array, "tokens hidden"],
        step: StepContext,
        images: ImageRows | None = None,
        types: Int[Array, " tokens"] | None = None,
    ) -> Float[Array, "tokens hidden"]:
        """Put in the images' rows, add positions and token types, and normalise."""
        if images is not None:
            x = jnp.where(images.is_placeholder[:, None], images.feature(0), x)
        if isinstance(self.position, Sinusoidal):
            x += waves(self.position, step.batch.positions, self.model.hidden)
        elif self.position and self.positions is not None:
            x += self.positions.get_value()[step.batch.positions + self.position.offset].astype(jnp.float32)
        if self.token_types is not None:
            types = jnp.zeros(len(x), jnp.int32) if types is None else jnp.minimum(types, self.model.token_types - 1)
            x += self.token_types.get_value()[types].astype(jnp.float32)
        return self.embedding_norm(x, step)


class LMHead(nnx.Module):
    """Everything after the last layer. Its two halves belong to different programs."""

    def __init__(self, model: ModelSettings, devices: Devices, gives_logits: bool = True):
        self.model = model
        hidden, width = model.hidden, model.head_width
        self.final_norm = NormModule(model.final_norm, "final_norm", hidden)
        # Weights are named after attributes, so a tied head asks for the very weight that the embedding does.
        self.embedding = VocabTable("embedding", model.vocab, width, devices) if model.tied_head else None
        self.head = VocabTable("head", model.vocab, width, devices) if gives_logits and not model.tied_head else None
        bias = Slot("bias", (Part("head", model.vocab),))
        self.head_bias = Weight(bias) if gives_logits and model.head_bias else None

    def logits(
        self, x: Float[Array, "rows width"], live: Int[Array, ""], devices: Devices
    ) -> Float[Array, "rows vocab"]:
        table = self.head or self.embedding
        assert table is not None
        logits = table.score(x, live, devices)
        if self.head_bias is not None:
            logits += self.head_bias.get_value()[None]
        logits, cap = logits * self.model.logit_scale, self.model.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)
