"""A hash of several ids, as n-gram embeddings use it. Its arithmetic has 64 bits, in words of 32."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from tomlm.compiler.layers.equations.arrays import NamedArray, joint_axes
from tomlm.compiler.layers.equations.operation import Operation, OperationSite, Run
from tomlm.compiler.layers.equations.terms import Call, Term, builtin, joint
from tomlm.compiler.layers.weight import Part, Slot, Weight
from tomlm.compiler.plan.graph import Axis
from tomlm.core.expressions import ExpressionError

Words = UInt32[Array, "..."]


class Hash(Operation):
    """The XOR of each id times its stored 64-bit multiplier, modulo the second operand."""

    is_local: ClassVar[bool] = False

    role: str
    over: Axis

    @property
    def across(self) -> tuple[str, ...]:
        return (self.over.name,)

    @property
    def roles(self) -> tuple[str, ...]:
        return (self.role,)

    def weights(self, site: OperationSite) -> Weight:
        return Weight(Slot("int64", (Part(self.role, self.over.size),), inputs=2))

    def evaluate(self, run: Run, *operands: NamedArray) -> NamedArray:
        others = tuple(name for name in joint_axes(operands) if name != self.over.name)
        ids = operands[0].arranged([*others, self.over.name]).astype(jnp.uint32)
        low, high = (jax.lax.broadcast_to_rank(word, ids.ndim) for word in run.weights.get_value().T)
        products = ids * high + _high_word_of_product(ids, low), ids * low
        high, low = (jnp.bitwise_xor.reduce(word, axis=-1) for word in products)
        return NamedArray(_remainder(high, low, operands[1].arranged(others).astype(jnp.int32)), others)


def _high_word_of_product(a: Words, b: Words) -> Words:
    (a_high, a_low), (b_high, b_low) = ((word >> 16, word & 0xFFFF) for word in (a, b))
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + ((a_low * b_high + (middle & 0xFFFF)) >> 16)


def _remainder(high: Words, low: Words, modulus: Int[Array, "..."]) -> Int[Array, "..."]:
    """The remainder of a signed 64-bit number, by long division. Like Python's, it is never negative."""
    rest, divisor = (high.astype(jnp.int32) % modulus).astype(jnp.uint32), modulus.astype(jnp.uint32)
    for bit in reversed(range(32)):
        rest = jax.lax.rem(*jnp.broadcast_arrays(2 * rest + (low >> bit & 1), divisor))
    return rest.astype(jnp.int32)


@builtin("hash")
def _hash(call: Call, role: str, ids: Term, axis: Axis, modulus: Term) -> Term:
    (axis,) = ids.require(axis)
    if axis.name in modulus.names:
        raise ExpressionError(f"hash has one modulus for all of {axis}, but is given one for each.")
    return call.emit(Hash(role=call.role(role), over=axis), ids, modulus, axes=joint(ids.without(axis), modulus.axes))
