"""The feed-forward network that dense branches, experts and shared experts all use."""

from typing import Annotated

from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field, model_validator

from tomlm.compiler.expr.formulas import apply
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part, vector
from tomlm.compiler.plan.base import Formula, Node, Norm, Size, formula_of

MLP_ROLES = {"gate": "The gate map.", "up": "The up map.", "down": "The down map."}


class Mlp(Node):
    width: Size
    """The inner width."""
    gated: bool = True
    """`down(glu)` if true, and `down(activation(up))` if not."""
    learned: tuple[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], ...] = ()
    """Names of learned scalars that `activation` reads. Each is also a key of the weight map."""
    activation: Formula = "silu(x)"
    """A function's name, or a formula of `x`."""
    glu: Annotated[str, formula_of("gate", "up", "act")] = "act * up"
    """A formula of `gate`, `up`, and `act`, which is the activation of `gate`."""
    bias: bool = False
    """The maps have biases."""

    @model_validator(mode="after")
    def _glu_has_a_gate(self) -> "Mlp":
        if not self.gated and self.glu != Mlp.model_fields["glu"].default:
            raise ValueError('glu needs gated = true. To undo an inherited one, write glu = "=null".')
        return self


class Activation(nnx.Module):
    """The activation and gating between the maps up and the map down."""

    def __init__(self, plan: Mlp, name: str):
        self.plan = plan
        roles = ("gate", "up") if plan.gated else ("up",)
        self.parts = tuple(Part(f"{name}.{role}", plan.width, plan.width) for role in roles)
        self.learned = nnx.List([vector(f"{name}.{scalar}", 1) for scalar in plan.learned])

    def __call__(self, parts: list[Float[Array, "tokens width"]]) -> Float[Array, "tokens width"]:
        scalars = {name: each.get_value()[0] for name, each in zip(self.plan.learned, self.learned, strict=True)}
        act = apply(self.plan.activation, x=parts[0], **scalars)
        return apply(self.plan.glu, gate=parts[0], up=parts[1], act=act) if self.plan.gated else act


class MlpModule(nnx.Module):
    """A dense network, whose roles in the weight map are under `name`."""

    def __init__(self, plan: Mlp, name: str, hidden: int, inner_norm: Norm | None = None):
        self.activation = Activation(plan, name)
        self.up = Linear(hidden, *self.activation.parts, bias=plan.bias)
        self.inner_norm = NormModule(inner_norm, f"{name}.inner_norm", plan.width, units=plan.width)
        self.down = Linear(plan.width, Part(f"{name}.down", hidden), bias=plan.bias, input_units=plan.width)

    def __call__(self, x: Float[Array, "tokens hidden"], step: StepContext) -> Float[Array, "tokens hidden"]:
        return self.down(self.inner_norm(self.activation(self.up.by_part(x, step)), step), step)
