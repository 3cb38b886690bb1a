"""A block as a branch of a layer."""

from typing import Literal

from tomlm.compiler.layers.branch import BranchInputs, BranchKind, BranchModule, BranchResult, BranchSite, CacheNeed
from tomlm.compiler.layers.equations import functions  # noqa: F401 - A stored graph may name any operation.
from tomlm.compiler.layers.equations.branch_call import BranchCall
from tomlm.compiler.layers.equations.module import GraphModule
from tomlm.compiler.layers.equations.operation import Operation
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.graph import Graph
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Mask

MAX_STATE_BYTES = 2**30


class BlockBranch(BranchPlan):
    """A branch that is written as equations."""

    kind: Literal["block"] = "block"
    graph: Graph

    @property
    def operations(self) -> list[Operation]:
        return [each.operation for each in self.graph.instructions if isinstance(each.operation, Operation)]

    @property
    def layer_tables(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(table for operation in self.operations for table in operation.also_reads))

    @property
    def calls(self) -> tuple[str, ...]:
        return tuple(operation.name for operation in self.operations if isinstance(operation, BranchCall))

    @property
    def rotary_widths(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(width for operation in self.operations for width in operation.rotary_widths))

    @property
    def token_mask(self) -> Mask:
        masks = [operation.token_mask for operation in self.operations]
        return "full" if "full" in masks else "spans" if "spans" in masks else "causal"

    def traits(self) -> list[str]:
        return ["equations"]


class BlockModule(BranchModule):
    """A branch that runs a graph: a spec's own block, or the one that a shorthand expands to."""

    def __init__(self, plan: BranchPlan, site: BranchSite, graph: Graph):
        super().__init__(plan, site)
        self.equations = GraphModule(graph, site.devices, site.cache_dtype, site.layer)
        states = [page for need in self.equations.cache_needs() if need.layout == "state" for page in need.pages]
        if (state_bytes := sum(page.size * page.dtype.itemsize for page in states)) > MAX_STATE_BYTES:
            raise TomlmError(
                f"The block '{site.name}' keeps {state_bytes:,} bytes of state for each sequence, and may keep "
                f"{MAX_STATE_BYTES:,}. Check the axes of its prev, past and recur."
            )

    def __call__(self, inputs: BranchInputs, step: StepContext) -> BranchResult:
        out, pools = self.equations(step, {"x": inputs.normed}, inputs.caches, inputs.surroundings)
        return out, pools

    def cache_needs(self, devices: Devices) -> tuple[CacheNeed, ...]:
        return self.equations.cache_needs()

    def attention_shapes(self) -> tuple[AttentionShape, ...]:
        return tuple(shape for site in self.equations.sites for shape in site.operation.attention_shapes(site))

    def explain_kernels(self, kernels: Kernels) -> dict[str, str]:
        explained = (site.operation.explain_kernels(site, kernels) for site in self.equations.sites)
        return {work: kernel for each in explained for work, kernel in each.items()}


class SpecBlockModule(BlockModule):
    def __init__(self, plan: BlockBranch, site: BranchSite):
        super().__init__(plan, site, plan.graph)


BLOCK = BranchKind("block", {BlockBranch: SpecBlockModule}, {}, mixes_tokens=True)
