"""The inputs and outputs that `prefill` and `decode` have only if they are asked for."""

import dataclasses

from tomlm.compiler.layers.network import hidden_state_names
from tomlm.compiler.plan.model import Plan
from tomlm.core.contract.manifest import Manifest
from tomlm.core.contract.programs import Port, Program
from tomlm.core.errors import TomlmError, did_you_mean


@dataclasses.dataclass(frozen=True)
class ExtraPorts:
    hidden_states: tuple[str, ...] = ()
    """Outputs that hold the residual stream in float32: after the `embedding`, after a layer (`layers.3`), or after
    one of its blocks (`layers.3.attention`)."""
    positions: bool = False
    """Whether a `positions` input gives each token's position. Without one, that is its place in its sequence."""

    @classmethod
    def of(cls, manifest: Manifest) -> "ExtraPorts":
        """The extra ports that a compiled model has."""
        prefill = manifest.programs["prefill"]
        return cls(tuple(name for name in prefill.outputs if name != "hidden"), "positions" in prefill.inputs)

    def added_to(self, program: Program, plan: Plan) -> Program:
        known = hidden_state_names(plan)
        for name in self.hidden_states:
            if name not in known:
                hint = did_you_mean(name, known) or f" Its layers are layers.0 to layers.{len(plan.layers) - 1}."
                raise TomlmError(f"The model has no hidden state called '{name}'.{hint}")
        state = Port(per="token", shape=(plan.model.hidden,), dtype="float32")
        inputs = dict(program.inputs)
        if self.positions:
            inputs["positions"] = Port(per="token")
        if "spans" in plan.masks:
            inputs["last_visible"] = Port(per="token")
        return Program(
            inputs=inputs,
            outputs=program.outputs | dict.fromkeys(self.hidden_states, state),
            stateful=program.stateful,
        )
