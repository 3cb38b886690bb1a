"""What a kind of branch declares, and what a layer gives its branches. The kinds themselves are in `branches/`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import jax
from flax import nnx
from jaxtyping import Array, Float, Int
from pydantic import Field, TypeAdapter

from tomlm.compiler.layers.norm import NormModule
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.plan.base import BranchValidator
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.compiler.plan.layer import KvLayout, LayerPlan
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Pool

CacheDtype = Literal["float32", "bfloat16", "int8"]

BRANCH_ROLES = {
    "pre_norm": "The norm on the input.",
    "post_norm": "The norm on the output.",
    "add_norm": "The norm after the add.",
}


@dataclasses.dataclass(frozen=True)
class BranchSite:
    """Where a branch is built: its name in its layer, and everything around it."""

    name: str
    layer: LayerPlan
    model: ModelSettings
    devices: Devices
    cache_dtype: CacheDtype

    @property
    def hidden(self) -> int:
        return self.model.hidden

    def role(self, role: str) -> str:
        """The key of one of the branch's weights in the spec's weight map, such as `attention.q`."""
        return f"{self.name}.{role}"


@dataclasses.dataclass(frozen=True)
class CacheNeed:
    """Arrays that a branch keeps between steps: pages of tokens, or with the `state` layout one page a sequence."""

    layout: KvLayout | Literal["state"]
    pages: tuple[jax.ShapeDtypeStruct, ...]
    """One page of each array, on one device."""
    window: int | None = None
    """How many of the latest tokens the branch reads, if it does not read all."""
    label: str = ""
    """What another layer calls this cache, to read it."""
    lender: int | None = None
    """The earlier layer whose cache of the same label meets this need."""
    with_rollback: Callable[[int], tuple[jax.ShapeDtypeStruct, ...]] | None = None
    """For state: a function from the number of tokens that it must be able to roll back to the `pages` for that."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BranchCache:
    """The arrays that meet one `CacheNeed`, and each sequence's pages in them."""

    pool: Pool
    block_table: Int[Array, "sequences width"]


Carry = dict[str, Array]
"""The values that blocks hand on to later ones, each as `[tokens, width]`."""


@dataclasses.dataclass
class Surroundings:
    """What a block reaches beyond its own input and caches."""

    carry: Carry = dataclasses.field(default_factory=dict)
    call: Callable[[str, Array, tuple[Array, ...]], Array] | None = None
    """Runs another branch of the layer, by its name, on an input and any operands."""
    equations: dict[str, Array] = dataclasses.field(default_factory=dict)
    """The value of each equation that has run, as `[tokens, width]`."""
    callbacks: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    """The functions that a shorthand lists as its `[callbacks]`. They take and give `[tokens, width]` arrays."""


@dataclasses.dataclass(frozen=True)
class BranchInputs:
    """A branch's input, before and after its `pre_norm`, and a cache for each of its needs."""

    residual: Float[Array, "tokens hidden"]
    normed: Float[Array, "tokens hidden"]
    caches: tuple[BranchCache, ...]
    operands: tuple[Array, ...] = ()
    """What a block passes after the input: one `[tokens, width]` array for each of the plan's `operand_widths`."""
    surroundings: Surroundings | None = None


BranchResult = tuple[Float[Array, "tokens hidden"], tuple[Pool, ...]]
"""A branch's output, and the pool of each of its caches after the step."""


class BranchModule(nnx.Module):
    """The weights and the forward pass of a branch. The layer applies the three norms that are declared here."""

    def __init__(self, plan: BranchPlan, site: BranchSite):
        self.pre_norm = NormModule(plan.pre_norm, site.role("pre_norm"), site.hidden)
        self.post_norm = NormModule(plan.post_norm, site.role("post_norm"), site.hidden)
        self.add_norm = NormModule(plan.add_norm, site.role("add_norm"), site.hidden)

    def __call__(self, inputs: BranchInputs, step: StepContext) -> BranchResult:
        raise NotImplementedError

    def cache_needs(self, devices: Devices) -> tuple[CacheNeed, ...]:
        return ()

    def attention_shapes(self) -> tuple[AttentionShape, ...]:
        """The shapes that the branch passes to the attention kernel, which is checked on them before it is used."""
        return ()

    def explain_kernels(self, kernels: Kernels) -> dict[str, str]:
        """For each piece of the branch's work other than its linear maps, the kernel that does it."""
        return {}


@dataclasses.dataclass(frozen=True, eq=False)
class BranchKind:
    """Everything that the rest of the compiler knows about one kind of branch."""

    name: str
    modules: Mapping[type[BranchPlan], type[BranchModule]]
    """The module for each plan class. If there are several, a spec chooses between them with the key `type`."""
    roles: Mapping[str, str]
    """What each weight in the weight map is, beyond `BRANCH_ROLES`. Maps are stored as `[outputs, inputs]`."""
    mixes_tokens: bool = False
    """Whether a token's output depends on earlier tokens."""
    keys_with_operands: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The keys that a block sets by passing the branch more than its input."""

    @property
    def plan_type(self) -> Any:
        """The annotation of this kind's table in a spec."""
        union = functools.reduce(operator.or_, self.modules)
        return Annotated[union, Field(discriminator="type")] if len(self.modules) > 1 else union

    @functools.cached_property
    def validator(self) -> BranchValidator:
        return TypeAdapter(self.plan_type).validate_python

    @property
    def also_reads(self) -> set[str]:
        return {table for plan_class in self.modules for table in plan_class.also_reads}

    def build(self, plan: BranchPlan, site: BranchSite) -> BranchModule:
        return self.modules[type(plan)](plan, site)
