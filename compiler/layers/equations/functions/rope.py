"""Rotary position embedding along a named axis."""

from typing import Annotated, Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array
from pydantic import Field, TypeAdapter

from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, joint_axes
from tomlm.compiler.layers.equations.operation import AlongAxis, Run
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, joint
from tomlm.compiler.layers.position import rotation
from tomlm.compiler.plan.base import Size
from tomlm.compiler.plan.graph import Axis
from tomlm.compiler.plan.position import LongScaling, Position, Rope
from tomlm.core.expressions import ExpressionError

_POSITION: TypeAdapter[Position] = TypeAdapter(Position, config={"defer_build": True})


class Rotate(AlongAxis):
    """RoPE at each token's position. Unlike the `attention` branch's, it leaves every element in its place."""

    is_local: ClassVar[bool] = False
    also_reads: ClassVar[tuple[str, ...]] = ("position",)

    start: int
    span: Size
    """The elements from `start` on that count as the head."""
    rope: Rope
    shares_angles: bool
    """The angles are the layer's, which are worked out once for all layers."""
    backwards: bool

    @property
    def rotary_widths(self) -> tuple[int, ...]:
        return (self.span,) if self.shares_angles else ()

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        x = operands[0]
        at = operands[1] if len(operands) > 1 else NamedArray(run.step.batch.positions, (TOKEN,))
        if self.shares_angles:
            turn = run.step.rotations[self.span]
        else:
            turn = rotation(self.rope, self.span, at.array.ravel(), at.array.ravel())
        axes = [*(name for name in joint_axes([x, at]) if name != self.over), self.over]
        cos, sin = (NamedArray.of(table, at.sizes | {self.over: -1}).arranged(axes) for table in turn)
        whole = x.as_float().expanded(at.sizes).arranged(axes)
        before, inside, after = jnp.split(whole, [self.start, self.start + 2 * cos.shape[-1]], axis=-1)
        turned = self._turn(inside, cos, -sin if self.backwards else sin).reshape(inside.shape)
        return NamedArray(jnp.concatenate([before, turned, after], axis=-1), tuple(axes))

    def _turn(self, x: Array, cos: Array, sin: Array) -> Array:
        in_halves = self.rope.pairing == "halves"
        first, second = jnp.split(x, 2, axis=-1) if in_halves else (x[..., 0::2], x[..., 1::2])
        pair = [first * cos - second * sin, second * cos + first * sin]
        return jnp.stack(pair, axis=-2 if in_halves else -1)


class RotateAt(Rotate):
    """A rotation whose positions are its second operand."""

    is_local: ClassVar[bool] = True


@builtin("rope")
def _rope(
    call: Call,
    x: Term,
    axis: Axis,
    *,
    start: Annotated[int, Field(ge=0)] = 0,
    width: Size | None = None,
    at: Term | None = None,
    inverse: bool = False,
    **keys: Any,
) -> Term:
    (axis,) = x.require(axis)
    table = call.definitions.position()
    of_layer = _POSITION.validate_python(table) if table else None
    if not isinstance(of_layer, Rope) and not keys:
        if of_layer is None:
            raise ExpressionError(
                "rope needs [position] with scheme = \"rope\", or its keys, such as pairing='halves'."
            )
        return x  # This layer has no rotation.
    span = width or axis.size - start
    if span <= 0 or start + span > axis.size or (at is not None and axis.name in at.names):
        raise ExpressionError(f"rope cannot turn {span} elements from {start} of {axis}.")
    stated = {key: value for key, value in keys.items() if value is not None}
    inherited = table if isinstance(of_layer, Rope) else {"scheme": "rope"}
    rope = Rope.model_validate(inherited | ({"fraction": 1, "width": None} if width else {}) | stated)
    rope.check_width(span)
    is_layers_own = isinstance(of_layer, Rope) and rope.model_copy(update={"pairing": of_layer.pairing}) == of_layer
    shares_angles = is_layers_own and at is None and call.definitions.in_layer
    if isinstance(rope.scaling, LongScaling) and not shares_angles:
        raise ExpressionError("longrope can only be applied as [position] states it. Remove rope's other arguments.")
    operation = (Rotate if at is None else RotateAt)(
        over=axis.name, start=start, span=span, rope=rope, shares_angles=shares_angles, backwards=inverse
    )
    if at is None:
        return call.emit(operation, x, axes=x.axes, per_token=True)
    return call.emit(operation, x, at, axes=joint(x.axes, at.axes))
