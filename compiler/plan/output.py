"""The end of a model that gives a vector or scores for a whole text: a spec's `[output]` table, and its plan."""

from typing import Annotated, Literal

from pydantic import Field

from tomlm.compiler.plan.base import Formula, Node, Norm, NormSlot, Size
from tomlm.core.contract.pooling import PoolerInfo

Pooling = Literal["first", "last", "mean", "max", "sqrt_mean", "weighted_mean"]


class ClassifierHead(Node):
    """What a `...ForSequenceClassification` checkpoint of this family adds. The defaults are those of a decoder."""

    pooling: Pooling = "last"
    """How the tokens' states become one. `last` passes over the config's `pad_token_id`."""
    activation: Formula | None = None
    """If set, a square map and this formula of `x` come before the scores."""
    dense_bias: bool = True
    """That map has a bias."""
    norm: NormSlot = None
    """A norm just before the scores."""
    bias: bool = False
    """The scores have a bias."""


class OutputSettings(Node):
    """A model with this table, or with a `full` mask, gives a vector or scores for a text and does not generate.

    sentence-transformers' files, where a checkpoint has them, take the place of `pooling` and `normalize`.
    """

    pooling: Pooling | None = None
    """How the tokens' states become one vector. By default, `mean` with a `full` mask and `last` without."""
    normalize: bool = False
    """Scale the vector to unit length."""
    classifier: ClassifierHead = ClassifierHead()
    """The head that gives scores."""


class DenseStep(Node):
    type: Literal["dense"] = "dense"
    role: str
    width: Size
    bias: bool
    activation: str = "x"
    residual: bool = False
    """The input is added to the result, through a map of its own if their widths differ."""


class NormStep(Node):
    type: Literal["norm"] = "norm"
    role: str
    norm: Norm


class UnitLengthStep(Node):
    type: Literal["unit_length"] = "unit_length"


class TokenScoreStep(Node):
    """The LM head's logit for one token, less that for another."""

    type: Literal["token_score"] = "token_score"
    true_id: Annotated[int, Field(ge=0)]
    false_id: Annotated[int, Field(ge=0)] | None = None


PoolerStep = Annotated[DenseStep | NormStep | UnitLengthStep | TokenScoreStep, Field(discriminator="type")]


class Pooler(Node):
    """Everything between the last layer's norm and a text's result."""

    poolings: tuple[Pooling, ...]
    """The ways in which the tokens' states are pooled. Their results are concatenated."""
    skips_prompt: bool = False
    pad_id: int | None = None
    """`last` takes the last token that is not this one."""
    steps: tuple[PoolerStep, ...] = ()
    info: PoolerInfo

    @property
    def reads_logits(self) -> bool:
        return any(isinstance(step, TokenScoreStep) for step in self.steps)


def width_after(step: PoolerStep, width: int) -> int:
    if isinstance(step, TokenScoreStep):
        return 1
    return step.width if isinstance(step, DenseStep) else width
