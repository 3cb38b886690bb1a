"""The branch that gates a second, per-layer embedding with the residual stream: shorthand for a shipped block."""

from collections.abc import Sequence

from tomlm.compiler.layers.branch import BranchKind, BranchSite
from tomlm.compiler.layers.equations.block import BlockModule
from tomlm.compiler.layers.equations.shorthand import expand
from tomlm.compiler.plan.base import Formula
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.graph import Axis
from tomlm.compiler.plan.settings import ModelSettings


class Side(BranchPlan):
    """`down(activation(gate(x)) * s)`, where `s` is this layer's slice of `model.side_input`."""

    activation: Formula = "silu(x)"
    """A function's name, or a formula of `x`."""

    def check_in_model(self, model: ModelSettings, earlier: Sequence[BranchPlan | None]) -> None:
        if model.side_input is None:
            raise ValueError("a side branch needs [model.side_input].")


class SideModule(BlockModule):
    def __init__(self, plan: Side, site: BranchSite):
        assert site.model.side_input is not None
        width = site.model.side_input.width
        carries = {"side_input": (Axis("depth", site.model.layers), Axis("side", width))}
        graph = expand("side", site.name, plan, site.model, carries=carries, constants={"width": width})
        super().__init__(plan, site, graph)


KIND = BranchKind("side", {Side: SideModule}, {"gate": "The gate map.", "down": "The down map."})
