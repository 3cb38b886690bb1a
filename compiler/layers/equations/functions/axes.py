"""Functions that pick from axes, and that cut, join and add them."""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from pydantic import Field

from tomlm.compiler.layers.equations.arrays import NamedArray, joint_axes, names_of, size_of
from tomlm.compiler.layers.equations.operation import AlongAxis, Operation, Run
from tomlm.compiler.layers.equations.terms import Argument, Call, Term, builtin, joint, show
from tomlm.compiler.plan.graph import Axes, Axis
from tomlm.core.expressions import ExpressionError

MAX_REPEATS = 256
STEPS_FOR_A_TURN = 30
"""What a turn of `repeat` takes of the budget of steps, so that nested ones are refused quickly."""


class Gather(AlongAxis):
    """The elements of its first operand at the indices that its second holds. Indices are clipped to the axis."""

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        x, indices = operands
        shared = [name for name in x.axes if name in indices.axes and name != self.over]
        x_only = [name for name in x.axes if name not in (*shared, self.over)]
        indices_only = [name for name in indices.axes if name not in shared]
        rows = x.flattened(shared, [self.over], x_only)
        places = indices.flattened(shared, indices_only).astype(jnp.int32)
        taken = jax.vmap(lambda table, at: jnp.take(table, at, axis=0, mode="clip"))(rows, places)
        sizes = {name: indices.sizes[name] for name in (*shared, *indices_only)}
        return NamedArray.of(taken, sizes | {name: x.sizes[name] for name in x_only})


class Slice(AlongAxis):
    """A run of elements, or one element, at a constant place on an axis."""

    start: int
    new: Axis | None
    """With None, one element is taken, and the axis goes."""
    step: int = 1

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        (x,) = operands
        at = x.axes.index(self.over)
        if self.new is None:
            return NamedArray(jax.lax.index_in_dim(x.array, self.start, at, False), x.axes[:at] + x.axes[at + 1 :])
        stop = self.start + (self.new.size - 1) * self.step + 1
        part = jax.lax.slice_in_dim(x.array, self.start, stop, self.step, at)
        return NamedArray(part, (*x.axes[:at], self.new.name, *x.axes[at + 1 :]))


class TakeLayer(AlongAxis):
    """The element at the layer's number. That is not in the plan, so the layers stay alike and are traced once."""

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        (x,) = operands
        assert run.step.layer is not None
        at = x.axes.index(self.over)
        return NamedArray(
            jax.lax.dynamic_index_in_dim(x.array, run.step.layer, at, False), x.axes[:at] + x.axes[at + 1 :]
        )


@builtin("take")
def take(call: Call, x: Term, axis: Axis, index: Argument) -> Term:
    (axis,) = x.require(axis)
    if isinstance(place := index.value(), Term):
        return call.emit(Gather(over=axis.name), x, place, axes=joint(x.without(axis), place.axes))
    if type(place) is not int or not -axis.size <= place < axis.size:
        raise ExpressionError(f"take needs a tensor, or a whole number within the axis {axis}, not {place!r}.")
    if index.is_layer():
        return call.emit(TakeLayer(over=axis.name), x, axes=x.without(axis))
    return call.emit(Slice(over=axis.name, start=place % axis.size, new=None), x, axes=x.without(axis))


@builtin("slice")
def _slice(
    call: Call,
    x: Term,
    axis: Axis,
    new: Axis,
    start: Annotated[int, Field(ge=0)] = 0,
    step: Annotated[int, Field(gt=0)] = 1,
) -> Term:
    (axis,) = x.require(axis)
    if start + (new.size - 1) * step >= axis.size:
        raise ExpressionError(f"the slice {new} from {start} runs past the end of {axis}.")
    return call.emit(Slice(over=axis.name, start=start, new=new, step=step), x, axes=(*x.without(axis), new))


class Regroup(Operation):
    """The same elements under other axes: a reshape."""

    shards_itself: ClassVar[bool] = True

    old: Axes
    new: Axes

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        (x,), sharding = operands, run.site.sharding
        cut = x.cut
        if cut in self.old:
            # Equal shares of the outermost axis are the same elements before and after.
            stays = cut == self.old[0] and self.new[:1] == (run.site.cut,)
            cut = self.new[0] if stays and sharding.divides(self.old[0]) and sharding.divides(self.new[0]) else None
            x = x if cut else sharding.recut(x, None)
        others = x.sizes_without(names_of(self.old))
        return NamedArray.of(x.flattened(others, names_of(self.old)), others | sharding.sizes_here(self.new, cut), cut)


@builtin("regroup")
def _regroup(call: Call, x: Term, old: Axes, new: Axes) -> Term:
    old = x.require(*old)
    if size_of(old) != size_of(new) or len(set(old)) < len(old):
        raise ExpressionError(
            f"regroup cannot cut the {size_of(old)} elements of {show(old)} into the {size_of(new)} of {show(new)}. "
            "To take a part, use slice."
        )
    return call.emit(Regroup(old=old, new=new), x, axes=(*x.without(*old), *new))


class Spread(Operation):
    """Each element repeated to fill a longer axis, as a KV head serves several query heads."""

    shards_itself: ClassVar[bool] = True

    old: Axis
    new: Axis

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        (x,), sharding = operands, run.site.sharding
        cut = x.cut
        if cut == self.old:
            cut = self.new if run.site.cut == self.new and sharding.divides(self.new) else None
            x = x if cut else sharding.recut(x, None)
        at = x.axes.index(self.old.name)
        times = sharding.sizes_here([self.new], cut)[self.new.name] // x.sizes[self.old.name]
        return NamedArray(jnp.repeat(x.array, times, axis=at), (*x.axes[:at], self.new.name, *x.axes[at + 1 :]), cut)


@builtin("spread")
def spread(call: Call, x: Term, old: Axis, new: Axis) -> Term:
    (old,) = x.require(old)
    if new.size % old.size:
        raise ExpressionError(f"spread needs the size of {new} to be a multiple of that of {old}.")
    return call.emit(Spread(old=old, new=new), x, axes=(*x.without(old), new))


class Broadcast(Operation):
    """Its operand, repeated along new axes."""

    added: Axes

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        return operands[0].expanded(dict(self.added))


@builtin("broadcast")
def broadcast(call: Call, x: Term, *axes: Axes) -> Term:
    whole = joint(x.axes, *axes)
    added = tuple(axis for axis in whole if axis not in x.axes)
    return call.emit(Broadcast(added=added), x, axes=whole) if added else x


class Join(Operation):
    """Its operands, concatenated along a new axis."""

    along: tuple[str | None, ...]
    """The axis that each operand gives. With None, it gives one element."""
    new: str

    @property
    def across(self) -> tuple[str, ...]:
        return (self.new, *filter(None, self.along))

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        parts = list(zip(operands, self.along, strict=True))
        sizes = {name: size for part, own in parts for name, size in part.sizes.items() if name != own}
        others = [name for name in joint_axes(operands) if name in sizes]
        arrays = [part.expanded(sizes).arranged([*others, own or self.new]) for part, own in parts]
        return NamedArray(jnp.concatenate(arrays, axis=-1), (*others, self.new))


def _join(call: Call, parts: list[Term], along: list[Axis | None], new: Axis) -> Term:
    given = [axis.size if axis else 1 for axis in along]
    if sum(given) != new.size:
        found = ", ".join(show(part.axes) for part in parts)
        raise ExpressionError(
            f"tensors with the axes {found} give {' + '.join(map(str, given))} elements, but the new axis is {new}. "
            "To say which axis each one gives, add over=[...]."
        )
    others = joint(*(part.without(axis) if axis else part.axes for part, axis in zip(parts, along, strict=True)))
    operation = Join(along=tuple(axis.name if axis else None for axis in along), new=new.name)
    return call.emit(operation, *parts, axes=(*others, new))


def _parts_and_axis(call: Call, arguments: tuple[Argument, ...]) -> tuple[list[Term], Axis]:
    if len(arguments) < 2:
        raise ExpressionError("give the tensors, or a list of them, and then the new axis.")
    values = [argument.value() for argument in arguments[:-1]]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [call.as_term(item) for item in items], arguments[-1].axis()


@builtin("join")
def _concatenate(call: Call, *parts_then_axis: Argument, over: Axes = ()) -> Term:
    parts, new = _parts_and_axis(call, parts_then_axis)
    along: list[Axis | None] = []
    for place, part in enumerate(parts):
        if over:
            stated = [over[place]] if len(over) == len(parts) else over
            own = [axis for axis in part.axes if axis.name in names_of(stated)]
        else:
            own = [axis for axis in part.axes if not all(axis in other.axes for other in parts)]
        if len(own) > 1:
            raise ExpressionError(f"join cannot tell which of {show(own)} to join along. Add over=[...].")
        along.append(own[0] if own else None)
    return _join(call, parts, along, new)


@builtin("stack")
def _stack(call: Call, *parts_then_axis: Argument) -> Term:
    parts, new = _parts_and_axis(call, parts_then_axis)
    return _join(call, parts, [None] * len(parts), new)


@builtin("repeat")
def _repeat(
    call: Call, times: Annotated[int, Field(ge=0, le=MAX_REPEATS)], name: Argument, start: Term, next: Argument
) -> Term:
    call.definitions.evaluator.spend(times * STEPS_FOR_A_TURN)
    value = start
    for _ in range(times):
        value = next.given(name.name, value).term()
    return value
