"""The inputs and outputs that `prefill` and `decode` have only if they are asked for."""

import dataclasses

from tomlm.compiler.layers.stages import equation_widths, hidden_state_names
from tomlm.compiler.plan.model import Plan
from tomlm.core.contract.drafter import TAPS
from tomlm.core.contract.manifest import Manifest
from tomlm.core.contract.programs import Port, Program
from tomlm.core.contract.tower import IMAGE_PREFILL
from tomlm.core.errors import TomlmError, did_you_mean


@dataclasses.dataclass(frozen=True)
class ExtraPorts:
    hidden_states: tuple[str, ...] = ()
    """Outputs that hold the residual stream in float32: after the `embedding`, after a layer (`layers.3`), or after
    one of its blocks (`layers.3.attention`). An equation's value can be asked for too (`layers.3.mamba.dt`)."""
    positions: bool = False
    """Whether a `positions` input gives each token's position. Without one, that is its place in its sequence."""
    images: bool = False
    """Whether the model has a tower, and so one more program: a prefill that takes the tower's rows."""

    @classmethod
    def of(cls, manifest: Manifest) -> "ExtraPorts":
        """The extra ports that a compiled model has."""
        if manifest.pooler is not None:
            return cls()
        prefill = manifest.programs["prefill"]
        hidden_states = tuple(name for name in prefill.outputs if name not in ("hidden", TAPS))
        return cls(hidden_states, "positions" in prefill.inputs, IMAGE_PREFILL in manifest.programs)

    def added_to(self, program: Program, plan: Plan) -> Program:
        known = dict.fromkeys(hidden_state_names(plan), plan.stream_width) | equation_widths(plan)
        for name in self.hidden_states:
            if name not in known:
                hint = did_you_mean(name, known) or f" Its layers are layers.0 to layers.{len(plan.layers) - 1}."
                raise TomlmError(f"The model has no hidden state called '{name}'.{hint}")
        states = {name: Port(per="token", shape=(known[name],), dtype="float32") for name in self.hidden_states}
        inputs = dict(program.inputs)
        if self.positions or (self.images and _has_grid_positions(plan)):
            inputs["positions"] = Port(per="token")
        if "spans" in plan.masks:
            inputs["last_visible"] = Port(per="token")
        return Program(inputs=inputs, outputs=program.outputs | states, stateful=program.stateful)


def image_prefill(prefill: Program, plan: Plan) -> Program:
    """A prefill with these inputs too.

    | Input            | Meaning                                                                                    |
    |------------------|--------------------------------------------------------------------------------------------|
    | `is_placeholder` | Whether the token's embedding is replaced                                                  |
    | `image_rows`     | What replaces it, and then what is added after each of the first layers. For text, zeros.  |
    | `grid_positions` | The token's position on each of three axes, if RoPE has axes                               |
    """
    rows = (1 + plan.model.image_layers, plan.model.hidden)
    inputs = {
        "is_placeholder": Port(per="token"),
        "image_rows": Port(per="token", shape=rows, dtype=prefill.outputs["hidden"].dtype),
    }
    if _has_grid_positions(plan):
        inputs["grid_positions"] = Port(per="token", shape=(3,))
    return prefill.model_copy(update={"inputs": prefill.inputs | inputs})


def _has_grid_positions(plan: Plan) -> bool:
    return any(rope.axes for rope, _ in plan.rotations)
