"""The branch that gates a second, per-layer embedding with the residual stream."""

from collections.abc import Sequence

from tomlm.compiler.expr.formulas import apply
from tomlm.compiler.layers.branch import BranchInputs, BranchKind, BranchModule, BranchResult, BranchSite
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part
from tomlm.compiler.plan.base import Formula
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.settings import ModelSettings


class Side(BranchPlan):
    """`down(activation(gate(x)) * s)`, where `s` is this layer's slice of `model.side_input`."""

    activation: Formula = "silu(x)"
    """A function's name, or a formula of `x`."""

    def check_in_model(self, model: ModelSettings, earlier: Sequence[BranchPlan | None]) -> None:
        if model.side_input is None:
            raise ValueError("a side branch needs [model.side_input].")


class SideModule(BranchModule):
    def __init__(self, plan: Side, site: BranchSite):
        super().__init__(plan, site)
        assert site.model.side_input is not None
        self.plan, width = plan, site.model.side_input.width
        self.gate = Linear(site.hidden, Part(site.role("gate"), width))
        self.down = Linear(width, Part(site.role("down"), site.hidden))

    def __call__(self, inputs: BranchInputs, step: StepContext) -> BranchResult:
        assert step.side_input is not None
        gate = apply(self.plan.activation, x=self.gate(inputs.normed, step))
        return self.down(gate * step.side_input, step), ()


KIND = BranchKind("side", {Side: SideModule}, {"gate": "The gate map.", "down": "The down map."})
