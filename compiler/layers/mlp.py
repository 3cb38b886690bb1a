"""The feed-forward network that dense branches, experts and shared experts all use."""

import re
from typing import Annotated

from flax import nnx
from jaxtyping import Array, Float
from pydantic import Field, model_validator

from tomlm.compiler.expr.formulas import apply, check_can_be_shared
from tomlm.compiler.layers.branch import BranchSite
from tomlm.compiler.layers.equations.module import GraphModule
from tomlm.compiler.layers.equations.operation import OperationSite
from tomlm.compiler.layers.equations.shorthand import expand
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part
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

    @property
    def is_swiglu(self) -> bool:
        return self.gated and (self.activation, self.glu) == ("silu(x)", "act * up")

    @model_validator(mode="after")
    def _glu_has_a_gate(self) -> "Mlp":
        if not self.gated and self.glu != Mlp.model_fields["glu"].default:
            raise ValueError('glu needs gated = true. To undo an inherited one, write glu = "=null".')
        return self


class LearnedActivation(GraphModule):
    """The equations that `learned` stands for, on one device's share of the inner width."""

    def __init__(self, plan: Mlp, name: str, site: BranchSite):
        self.roles = tuple(f"{name}.{scalar}" for scalar in plan.learned)
        formula = re.sub(rf"\b({'|'.join(plan.learned)})\b(?!\()", r"weight('\1')", plan.activation)
        keys = {"formula": formula, "names": list(plan.learned), "channels": site.devices.units_here(plan.width)}
        super().__init__(expand("learned", name, plan, site.model, constants=keys), site.devices)

    def key_of(self, site: OperationSite) -> str:
        """Artifacts know a scalar by its place in `learned`."""
        return str(self.roles.index(site.operation.roles[0]))


class Activation(nnx.Module):
    """The activation and gating between the maps up and the map down."""

    def __init__(self, plan: Mlp, name: str, site: BranchSite):
        self.plan = plan
        for formula in (plan.activation, plan.glu):
            check_can_be_shared(formula, site.devices.tp)
        roles = ("gate", "up") if plan.gated else ("up",)
        self.parts = tuple(Part(f"{name}.{role}", plan.width, plan.width) for role in roles)
        self.learned = LearnedActivation(plan, name, site) if plan.learned else None

    def __call__(self, parts: list[Float[Array, "tokens width"]], step: StepContext) -> Float[Array, "tokens width"]:
        x = parts[0]
        act = apply(self.plan.activation, x=x) if self.learned is None else self.learned.by_part(x, step)[0]
        return apply(self.plan.glu, gate=x, up=parts[1], act=act) if self.plan.gated else act


class MlpModule(nnx.Module):
    """A dense network, whose roles in the weight map are under `name`."""

    def __init__(self, plan: Mlp, name: str, site: BranchSite, inner_norm: Norm | None = None):
        hidden = site.hidden
        self.activation = Activation(plan, name, site)
        self.up = Linear(hidden, *self.activation.parts, bias=plan.bias)
        self.inner_norm = NormModule(inner_norm, f"{name}.inner_norm", plan.width, units=plan.width)
        self.down = Linear(plan.width, Part(f"{name}.down", hidden), bias=plan.bias, input_units=plan.width)

    def __call__(self, x: Float[Array, "tokens hidden"], step: StepContext) -> Float[Array, "tokens hidden"]:
        if self.activation.plan.is_swiglu and self.up.is_bare_product(step):
            inner = step.devices.kernels.swiglu(x, self.up.matrix.get_value(), step.batch.live)
        else:
            inner = self.activation(self.up.by_part(x, step), step)
        return self.down(self.inner_norm(inner, step), step)
