"""The pieces that all nodes of the plan are made of: sizes, formulas and norms."""

import ast
import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from tomlm.compiler.expr import formulas
from tomlm.core.expressions import Evaluator


def _refuse_truth_value(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would read true as 1.
        raise ValueError(f"expected a number, not {str(value).lower()}.")
    return value


Size = Annotated[int, Field(gt=0, lt=2**31), BeforeValidator(_refuse_truth_value)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_refuse_truth_value)]


class Node(BaseModel):
    # This class has no docstring, since those of nodes are printed in the spec reference.
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


BranchValidator = Callable[..., Node]
"""A function that turns a branch's table into its plan. It takes the `Binding` as `context`."""


def _evaluate_constant(node: ast.expr) -> Any:
    no_names: dict[str, Any] = {}
    return Evaluator()(node, no_names.__getitem__)


@dataclasses.dataclass(frozen=True)
class Binding:
    """What validators may consult, as pydantic's context. A stored plan needs only `branch_validators`."""

    norm: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The spec's `[norm]` table, which gives every norm its defaults."""
    evaluate: Callable[[ast.expr], Any] = _evaluate_constant
    """Works out the parts of a formula that read the config."""
    branch_names: tuple[str, ...] | None = None
    """The names that `layer.blocks` may use. With None, it may use any."""
    branch_validators: Mapping[str, BranchValidator] = dataclasses.field(default_factory=dict)
    """The validator of each kind of branch, by the kind's name."""


def binding_of(info: ValidationInfo) -> Binding:
    return info.context or Binding()


def formula_of(*variables: str) -> AfterValidator:
    """A validator that folds config values into a formula, so that only these variables are left in it."""

    def close(text: str, info: ValidationInfo) -> str:
        learned = info.data.get("learned", ()) if info.field_name == "activation" else ()
        return formulas.close(text, (*variables, *learned), binding_of(info).evaluate)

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
    if value is True:
        return binding_of(info).norm
    if isinstance(value, dict):
        return binding_of(info).norm | value
    return value or None


OVER_DEFAULT_NORM = BeforeValidator(_over_default_norm)
NormSlot = Annotated[Norm | None, OVER_DEFAULT_NORM]
NORMED: Any = Field(default=True, validate_default=True)
"""The default of a `NormSlot` that has a norm unless the spec says otherwise."""
