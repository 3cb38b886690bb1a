"""What an operation of a block declares, and what it is given when it is built and when it runs."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from jaxtyping import Array
from pydantic import Field, PlainSerializer

from tomlm.compiler.layers.branch import BranchCache, CacheDtype, CacheNeed, Surroundings
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray
from tomlm.compiler.layers.equations.sharding import Sharding
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.plan.graph import Axes, Axis, Graph, OperationPlan
from tomlm.compiler.plan.layer import LayerPlan
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape, Mask, Pool

ExtendedFloat = Annotated[float, Field(allow_inf_nan=True), PlainSerializer(repr, when_used="json")]
"""A float that may be infinite. JSON has no infinity, so it is stored as text."""


@dataclasses.dataclass(frozen=True)
class OperationSite:
    """Where an operation stands: its place in a graph, and everything around that."""

    graph: Graph
    index: int
    sharding: Sharding
    cache_dtype: CacheDtype
    layer: LayerPlan | None
    """None outside the layers."""

    @property
    def devices(self) -> Devices:
        return self.sharding.devices

    @property
    def operation(self) -> "Operation":
        operation = self.graph.instructions[self.index].operation
        assert isinstance(operation, Operation)
        return operation

    @property
    def axes(self) -> Axes:
        return self.graph.instructions[self.index].axes

    @property
    def cut(self) -> Axis | None:
        """The axis along which the result is cut."""
        return self.sharding.cut_of(self.axes)

    @property
    def operands(self) -> list["OperationSite"]:
        return [dataclasses.replace(self, index=index) for index in self.graph.instructions[self.index].operands]

    @property
    def readers(self) -> list["OperationSite"]:
        """The operations that read this one's result."""
        reading = (index for index, each in enumerate(self.graph.instructions) if self.index in each.operands)
        return [dataclasses.replace(self, index=index) for index in reading]


@dataclasses.dataclass(frozen=True)
class Deferred:
    """An operand that has not been worked out, since it belongs inside its reader's loop. See `Run.replay`."""

    index: int


Supply = Callable[..., NamedArray]
"""A function that gives the value of an operation that opens a loop, from its `OperationSite` and its operands."""
SelectRows = Callable[[NamedArray], NamedArray]
Replay = Callable[..., list[NamedArray]]


@dataclasses.dataclass
class Run:
    """What an operation reads, besides its operands, while a step is traced."""

    site: OperationSite
    step: StepContext
    weights: Any
    """What `Operation.weights` declared, filled."""
    caches: tuple[BranchCache, ...]
    """One for each of `Operation.cache_needs`."""
    inputs: Mapping[str, Array]
    surroundings: Surroundings
    values: Mapping[int, Any]
    """The results of the earlier instructions that are not deferred."""
    replay: Replay
    """`replay(operands, supply, select_rows, given={})` works out deferred operands for one turn of a loop. Every value
    from outside the loop that has the token axis passes through `select_rows`. `given` replaces some of `values`."""
    pools: tuple[Pool, ...] = ()
    """The operation sets this to the pool of each of its caches after the step."""

    def for_each_token(self, value: NamedArray) -> NamedArray:
        return value.expanded({TOKEN: self.step.batch.slots.size})


class Operation(OperationPlan):
    """One kind of instruction. Its fields are its settings, and are stored in the plan."""

    is_local: ClassVar[bool] = True
    """Whether it treats alike all the axes that it does not name, the token's too, and so may run inside a loop."""
    opens: ClassVar[str | None] = None
    """The kind of loop that supplies its value. Whatever reads it is deferred."""
    closes: ClassVar[str | None] = None
    """The kind of loop that it runs. Operands that are in such a loop arrive as `Deferred`."""
    keeps_cache: ClassVar[bool] = False
    """Whether it reads other tokens, and so may stand only in a layer."""
    also_reads: ClassVar[tuple[str, ...]] = ()
    """Which of the layer's `position` and `kv` tables matter to it."""
    shards_itself: ClassVar[bool] = False
    """Whether it deals with `--tp` itself: its operands then arrive cut as they are, and its result says how it is cut.
    Otherwise they arrive whole along `across`, and all cut alike along any other axis."""
    adapts_weights: ClassVar[bool] = False
    """Whether it multiplies two operands, and adds the LoRA update of one that is a bare weight."""

    @property
    def across(self) -> tuple[str, ...]:
        """The axes along which one element of the result reads many."""
        return ()

    @property
    def roles(self) -> tuple[str, ...]:
        """The keys of its weights in the weight map."""
        return ()

    @property
    def rotary_widths(self) -> tuple[int, ...]:
        """The widths of the vectors that it turns with the layer's RoPE."""
        return ()

    @property
    def token_mask(self) -> Mask:
        """Which later tokens its result may depend on."""
        return "causal"

    def weights(self, site: OperationSite) -> Any:
        """A `Weight`, or a module that holds some, if it has `roles`."""
        raise NotImplementedError

    def cache_needs(self, site: OperationSite) -> tuple[CacheNeed, ...]:
        return ()

    def attention_shapes(self, site: OperationSite) -> tuple[AttentionShape, ...]:
        return ()

    def explain_kernels(self, site: OperationSite, kernels: Kernels) -> dict[str, str]:
        """For each piece of its work other than linear maps, the kernel that does it."""
        return {}

    def evaluate(self, run: Run, *operands: Any) -> Any:
        """Return a `NamedArray`, or anything else that all its readers understand."""
        raise NotImplementedError


class AlongAxis(Operation):
    """An operation that works along one axis, and treats all others alike."""

    over: str

    @property
    def across(self) -> tuple[str, ...]:
        return (self.over,)


class Output(NamedTuple):
    """The rows of a weight that one call makes."""

    role: str
    axes: Axes


class Fusable(Operation):
    """An operation with weights that is joined with others of its class into one, which gives a tuple of results."""

    is_local: ClassVar[bool] = False
    shards_itself: ClassVar[bool] = True

    outputs: tuple[Output, ...]
    """One for each call that has been fused into this."""

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(output.role for output in self.outputs)

    def fusion_key(self, operand: Hashable, operands_key: Hashable | None) -> Hashable:
        """Operations with equal keys are fused. `operands_key` is the fusion key of the operand, if it has one."""
        raise NotImplementedError

    @staticmethod
    def fused(members: Sequence["Fusable"]) -> "Fusable":
        """The one operation for these. Its operands are all of theirs, in order."""
        return members[0].model_copy(update={"outputs": tuple(each for member in members for each in member.outputs)})


class Pick(Operation):
    """One result of an operation that has several."""

    shards_itself: ClassVar[bool] = True

    result: int

    def evaluate(self, run: Run, *operands: Any) -> Any:
        return operands[0][self.result]
