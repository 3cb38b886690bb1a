"""The weights and the forward pass of a graph."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.layers.branch import BranchCache, CacheDtype, CacheNeed, Surroundings
from tomlm.compiler.layers.equations.arrays import TOKEN, NamedArray, names_of
from tomlm.compiler.layers.equations.operation import Deferred, OperationSite, Run, SelectRows, Supply
from tomlm.compiler.layers.equations.sharding import Sharding
from tomlm.compiler.layers.step import Devices, StepContext
from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.plan.layer import LayerPlan
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.operands import Pool


class GraphResult(NamedTuple):
    out: Float[Array, "tokens width"]
    pools: tuple[Pool, ...]


class GraphModule(nnx.Module):
    """A graph with its weights. `layer` is None for a block outside the layers."""

    def __init__(
        self, graph: Graph, devices: Devices, cache_dtype: CacheDtype = "float32", layer: LayerPlan | None = None
    ):
        self.origin = OperationSite(graph, 0, Sharding(devices, graph.split), cache_dtype, layer)
        for site in self.sites:
            if site.cut and site.cut.size % devices.tp and devices.tp % site.cut.size:
                raise TomlmError(
                    f"--tp {devices.tp} does not divide the {site.cut.size} heads or channels of {graph.name} "
                    f"(its axis '{site.cut.name}'). Choose a divisor."
                )
        self.by_role = nnx.data(
            {self.key_of(site): site.operation.weights(site) for site in self.sites if site.operation.roles}
        )

    @property
    def sites(self) -> list[OperationSite]:
        return [dataclasses.replace(self.origin, index=index) for index in range(len(self.origin.graph.instructions))]

    def key_of(self, site: OperationSite) -> str:
        """What an operation's weights are called in this module, and so in an artifact."""
        return site.operation.roles[0].removeprefix(f"{site.graph.name}.")

    def cache_needs(self) -> tuple[CacheNeed, ...]:
        return tuple(need for site in self.sites for need in site.operation.cache_needs(site))

    def __call__(
        self,
        step: StepContext,
        inputs: Mapping[str, Array],
        caches: Sequence[BranchCache] = (),
        surroundings: Surroundings | None = None,
    ) -> GraphResult:
        """Run the graph. What it hands on, and the value of each of its equations, go to `surroundings`."""
        graph, surroundings = self.origin.graph, surroundings or Surroundings()
        run = _GraphRun(self, step, inputs, surroundings)
        pools = run.run_all(caches)
        outputs = {key: run.whole(index) for key, index in graph.outputs}
        out = outputs.pop("out").astype(jnp.float32)
        surroundings.carry |= {key.removeprefix("next."): value for key, value in outputs.items()}
        surroundings.equations |= {
            label: run.whole(index).astype(jnp.float32) for label, index in graph.equations if index in run.values
        }
        return GraphResult(out, pools)

    def by_part(self, x: Float[Array, "tokens inputs"], step: StepContext) -> list[Float[Array, "tokens _part"]]:
        """This device's share of each output, as a `Linear` gives its parts."""
        run = _GraphRun(self, step, {"x": x}, Surroundings())
        run.run_all(())
        return [run.flat(index, run.values[index]) for _, index in self.origin.graph.outputs]


class _GraphRun:
    """The values of a graph's instructions while one step is traced."""

    def __init__(
        self, module: GraphModule, step: StepContext, inputs: Mapping[str, Array], surroundings: Surroundings
    ) -> None:
        self.module, self.step, self.inputs, self.surroundings = module, step, inputs, surroundings
        self.sites, self.instructions = module.sites, module.origin.graph.instructions
        self.values: dict[int, Any] = {}

    def run_all(self, caches: Sequence[BranchCache]) -> tuple[Pool, ...]:
        """Evaluate every instruction that is not deferred to a loop, and return the caches' new pools."""
        pools: tuple[Pool, ...] = ()
        for site, instruction in zip(self.sites, self.instructions, strict=True):
            if not instruction.deferred:
                count = len(site.operation.cache_needs(site))
                run = self._run(site, tuple(caches[len(pools) : len(pools) + count]))
                operands = [self.values.get(index, Deferred(index)) for index in instruction.operands]
                with jax.numpy_dtype_promotion("standard"):  # The language lets whole numbers and floats mix.
                    self.values[site.index] = _evaluate(run, operands)
                pools += run.pools
        return pools

    def whole(self, index: int) -> Array:
        """An instruction's value as `[tokens, width]`, the same on every device."""
        return self.flat(index, self.sites[index].sharding.recut(self.values[index], None))

    def flat(self, index: int, value: NamedArray) -> Array:
        return value.expanded({TOKEN: self.step.batch.slots.size}).flattened([TOKEN], names_of(self.sites[index].axes))

    def replay(
        self,
        wanted: Sequence[Deferred | NamedArray],
        supply: Supply,
        select_rows: SelectRows,
        given: Mapping[int, NamedArray] | None = None,
    ) -> list[NamedArray]:
        """Evaluate deferred instructions for one turn of a loop. See `Run.replay`."""
        outside = {**self.values, **(given or {})}
        needed = {each.index for each in wanted if isinstance(each, Deferred)}
        for index in reversed(range(len(self.instructions))):
            if index in needed:
                needed |= {operand for operand in self.instructions[index].operands if operand not in outside}
        inside: dict[int, NamedArray] = {}

        def in_loop(value: Any) -> Any:
            if isinstance(value, Deferred):
                return inside[value.index]
            return select_rows(value) if isinstance(value, NamedArray) and TOKEN in value.axes else value

        for index in sorted(needed):
            site = self.sites[index]
            operands = [outside.get(each, Deferred(each)) for each in self.instructions[index].operands]
            if site.operation.opens:
                inside[index] = site.sharding.recut(supply(site, *operands), site.cut)
            else:
                inside[index] = _evaluate(self._run(site, ()), [in_loop(operand) for operand in operands])
        return [in_loop(each) for each in wanted]

    def _run(self, site: OperationSite, caches: tuple[BranchCache, ...]) -> Run:
        weights = self.module.by_role[self.module.key_of(site)] if site.operation.roles else None
        return Run(site, self.step, weights, caches, self.inputs, self.surroundings, self.values, self.replay)


def _evaluate(run: Run, operands: list[Any]) -> Any:
    """Evaluate an operation, and leave its result cut as its axes say."""
    site, operation = run.site, run.site.operation
    if operation.shards_itself:
        result = operation.evaluate(run, *operands)
    else:
        arrays = [each for each in operands if isinstance(each, NamedArray)]
        is_along = site.cut and site.cut.name not in operation.across and any(site.cut.name in x.axes for x in arrays)
        cut = site.cut if is_along else None
        alike = [site.sharding.recut(each, cut) if isinstance(each, NamedArray) else each for each in operands]
        result = operation.evaluate(run, *alike)
        result = dataclasses.replace(result, cut=cut) if isinstance(result, NamedArray) else result
    return site.sharding.recut(result, site.cut) if isinstance(result, NamedArray) else result
