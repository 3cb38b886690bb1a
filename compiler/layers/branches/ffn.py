"""The dense feed-forward branch."""

from tomlm.compiler.layers.branch import BranchInputs, BranchKind, BranchModule, BranchResult, BranchSite
from tomlm.compiler.layers.mlp import MLP_ROLES, Mlp, MlpModule
from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.plan.base import NormSlot
from tomlm.compiler.plan.branch import BranchPlan


class Ffn(Mlp, BranchPlan):
    """A dense feed-forward branch."""

    inner_norm: NormSlot = None
    """A norm on the input of the down map."""

    def traits(self) -> list[str]:
        return ["dense"]


class FfnModule(BranchModule):
    def __init__(self, plan: Ffn, site: BranchSite):
        super().__init__(plan, site)
        self.mlp = MlpModule(plan, site.name, site, plan.inner_norm)

    def __call__(self, inputs: BranchInputs, step: StepContext) -> BranchResult:
        return self.mlp(inputs.normed, step), ()


KIND = BranchKind("ffn", {Ffn: FfnModule}, MLP_ROLES | {"inner_norm": "The norm before the down map."})
