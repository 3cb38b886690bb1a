"""The base of every branch's plan. The kinds of branch themselves are in `layers/branches/`."""

from collections.abc import Sequence
from typing import ClassVar

from tomlm.compiler.plan.base import NORMED, Node, NormSlot
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.core.kernels.operands import Mask


class BranchPlan(Node):
    """A branch reads the residual stream and adds its output to it."""

    also_reads: ClassVar[tuple[str, ...]] = ()
    """Which of the layer's `position` and `kv` tables matter to this branch."""

    kind: str
    """Which kind of branch this is. A table that is named after its kind need not say."""
    pre_norm: NormSlot = NORMED
    """A norm on the branch's input."""
    post_norm: NormSlot = None
    """A norm on its output, before that joins the residual."""
    scale: float = 1.0
    """Multiplies its output, after `post_norm`."""
    normed_residual: bool = False
    """The residual carries on from the output of `pre_norm`, not from its input."""
    add_norm: NormSlot = None
    """A norm on the residual once the output is added."""

    @property
    def layer_tables(self) -> tuple[str, ...]:
        """Those of `also_reads` that matter with these settings."""
        return self.also_reads

    @property
    def operand_widths(self) -> dict[str, int]:
        """What the block that calls this branch must pass after its input, and how many elements each has."""
        return {}

    @property
    def calls(self) -> tuple[str, ...]:
        """The other branches of its layer that this one runs."""
        return ()

    @property
    def rotary_widths(self) -> tuple[int, ...]:
        """The widths of the vectors that this branch rotates, if the layer's position scheme is RoPE."""
        return ()

    @property
    def cache_from(self) -> int | None:
        """The earlier layer whose branch of the same name lends this one its cache."""
        return None

    @property
    def token_mask(self) -> Mask:
        """Which later tokens a token's output may depend on: none, those of its span, or all."""
        return "causal"

    def traits(self) -> list[str]:
        """A few words that describe this branch in the list of models."""
        return []

    def check_in_model(self, model: ModelSettings, earlier: Sequence["BranchPlan | None"]) -> None:
        """Raise ValueError if this branch does not fit the model. `earlier` has its namesake in each earlier layer."""
