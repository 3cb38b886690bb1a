"""What all nodes of the plan share: sizes, formulas, norms and a branch's place in the residual stream."""

import ast
import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from tomlm.compiler.expr import formulas
from tomlm.compiler.expr.expressions import Evaluator


def _refuse_truth_value(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would read true as 1.
        raise ValueError(f"expected a number, not {str(value).lower()}.")
    return value


Size = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_refuse_truth_value)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_truth_value)]


class Node(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


@dataclasses.dataclass(frozen=True)
class Binding:
    """What validation may consult while a spec is bound. A stored plan is validated without it."""

    norm: dict[str, Any] = dataclasses.field(default_factory=dict)
    evaluate: Callable[[ast.expr], Any] = lambda node: Evaluator()(node, dict[str, Any]().__getitem__)


def formula_of(*variables: str) -> AfterValidator:
    def close(text: str, info: ValidationInfo) -> str:
        learned = info.data.get("learned", ()) if info.field_name == "activation" else ()
        return formulas.close(text, (*variables, *learned), (info.context or Binding()).evaluate)

    return AfterValidator(close)


Formula = Annotated[str, formula_of("x")]


class Norm(Node):
    """The default for every norm. A key that places a norm takes `true`, `false`, or a table that overrides these."""

    type: Literal["rms", "layer"] = "rms"
    """`layer` subtracts the mean first."""
    eps: Annotated[float, Field(ge=0)] = 1e-6
    """Added to the mean square."""
    gain: Literal["plain", "one_plus", "none"] = "plain"
    """Multiply by the weight, by one plus the weight, or by nothing."""
    bias: bool = False
    """Add a learned bias."""


def _over_default_norm(value: Any, info: ValidationInfo) -> Any:
    if value is True or isinstance(value, dict):
        return (info.context or Binding()).norm | ({} if value is True else value)
    return value or None


OVER_DEFAULT_NORM = BeforeValidator(_over_default_norm)
NormSlot = Annotated[Norm | None, OVER_DEFAULT_NORM]
NORMED: Any = Field(default=True, validate_default=True)


class Branch(Node):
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
