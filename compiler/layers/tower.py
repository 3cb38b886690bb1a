"""An image tower's forward pass: pixels to patches, ordinary layers that see the whole tile, and cells to rows."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from tomlm.compiler.layers.blueprint import Blueprint, WeightRequest, layer_prefix
from tomlm.compiler.layers.branch import Carry
from tomlm.compiler.layers.equations.module import GraphModule
from tomlm.compiler.layers.position import shared_rotation
from tomlm.compiler.layers.stack import branches_of, build_layers, distinct_attention_shapes, run_layer
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.plan.tower import TowerPlan
from tomlm.core.contract.compiled import Arrays, Weights
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.operands import AttentionShape, Batch


class TowerNetwork:
    """A tower's modules, built for some devices. It holds no weights: each call is given them."""

    def __init__(self, plan: TowerPlan, devices: Devices) -> None:
        self.plan, self.devices = plan, devices
        self.layers = build_layers(plan.body, devices, devices.kernels.dtype)
        self.patches = Blueprint(GraphModule(plan.patches, devices))
        self.projector = Blueprint(GraphModule(plan.projector, devices))
        self.taps = {
            layer: Blueprint(GraphModule(tap, devices)) for layer, tap in zip(plan.image.taps, plan.taps, strict=True)
        }
        if any(branch.cache_needs(devices) for branch in branches_of(self.layers)):
            raise TomlmError('A tower keeps no cache. Give its attention mask = "full", and use no recurrent branch.')

    def attention_shapes(self) -> list[AttentionShape]:
        return distinct_attention_shapes(self.layers)

    def weight_requests(self) -> list[WeightRequest]:
        requests = self.patches.requests("patches.") + self.projector.requests("projector.")
        for index, layer in enumerate(self.layers):
            requests += layer.requests(layer_prefix(index), index)
        for index, tap in self.taps.items():
            requests += tap.requests(f"taps.{index}.", index)
        return requests

    def forward(self, weights: Weights, inputs: Arrays) -> Float[Array, "rows features hidden"]:
        image = self.plan.image
        # Class tokens come first. They have no pixels, and their row and column count down from -1.
        before = -1 - np.arange(image.class_tokens, dtype=np.int32)
        positions = jnp.concatenate([before[:, None].repeat(2, axis=1), inputs["positions"]])
        pixels = jnp.pad(self._normalized(inputs["pixels"]), [(image.class_tokens, 0), (0, 0), (0, 0), (0, 0)])
        tokens, live_patches = len(positions), inputs["grid"].prod()
        whole = self._one_sequence(image.class_tokens + live_patches, tokens)
        by_cell = self._one_sequence(live_patches // image.merge**2, len(inputs["positions"]) // image.merge**2)

        def through(block: Blueprint[GraphModule], prefix: str, step: StepContext, **arrays: Array) -> Array:
            return block.fill(block.pick(weights, prefix))(step, arrays).out

        def rows_of(block: Blueprint[GraphModule], prefix: str, sources: Sequence[int]) -> Array:
            cells = [streams[each][image.class_tokens :].reshape(by_cell.batch.slots.size, -1) for each in sources]
            return through(block, prefix, by_cell, x=jnp.concatenate(cells, axis=-1))

        (row, col), (rows, cols) = positions.T, jnp.broadcast_to(inputs["grid"][:, None], (2, tokens))
        x = through(self.patches, "patches.", whole, x=pixels, row=row, col=col, rows=rows, cols=cols)
        streams = self._layers(weights, x, jnp.pad(positions, [(0, 0), (1, 0)]), whole, inputs.get("window_offsets"))
        features = [rows_of(self.projector, "projector.", image.sources or [-1])]
        features += [rows_of(tap, f"taps.{layer}.", [layer + 1]) for layer, tap in self.taps.items()]
        return whole.as_operand(jnp.stack(features, axis=1))

    def _normalized(self, pixels: UInt8[Array, "patches 3 side side"]) -> Float[Array, "patches 3 side side"]:
        image = self.plan.image
        mean, std = (np.array(each, np.float32).reshape(1, 3, 1, 1) for each in (image.mean, image.std))
        return (pixels.astype(jnp.float32) * image.scale - mean) / std

    def _one_sequence(self, length: Int[Array, ""], tokens: int) -> StepContext:
        return StepContext(self.devices, _batch(jnp.stack([jnp.zeros_like(length), length]), tokens))

    def _layers(
        self,
        weights: Weights,
        x: Float[Array, "tokens hidden"],
        positions: Int[Array, "tokens 3"],
        whole: StepContext,
        window_offsets: Int[Array, " bounds"] | None,
    ) -> list[Float[Array, "tokens hidden"]]:
        """The stream before the layers, and after each. To a windowed layer, each window is a sequence of its own."""
        windows = whole.batch if window_offsets is None else _batch(window_offsets, len(x))
        rotations = {
            (rope, width): shared_rotation(rope, width, positions, whole.batch.slots, whole)
            for rope, width in self.plan.body.rotations
        }
        streams = [x]
        carry: Carry = {}
        for index, layer in enumerate(self.layers):
            step = dataclasses.replace(
                whole,
                batch=windows if index in self.plan.image.windowed_layers else whole.batch,
                rotations={width: rotations[rope, width] for rope, width in layer.module.plan.rotations},
                layer=jnp.int32(index),
            )
            no_caches = dict.fromkeys(layer.module.branches, ())
            own_weights = layer.pick(weights, layer_prefix(index))
            after_blocks, _, carry, _ = run_layer(layer, own_weights, streams[-1], no_caches, step, carry)
            streams.append(after_blocks[-1])
        return streams


def _batch(offsets: Int[Array, " bounds"], tokens: int) -> Batch:
    return Batch.of(offsets, jnp.diff(offsets), tokens, decoding=False)
