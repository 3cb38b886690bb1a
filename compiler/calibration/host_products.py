"""Run the one forward pass with its products on the host, which so sees the inputs of every matrix.

The device holds no matrix. Each is read when its turn comes, and dropped after its product.
"""

import abc
import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, Float, Float32, Int

from tomlm.compiler.layers.network import Network
from tomlm.compiler.layers.step import Devices
from tomlm.compiler.lower.pooling import reusing_pages
from tomlm.compiler.plan.model import Plan
from tomlm.core.contract.compiled import Arrays, WeightReader, Weights
from tomlm.core.contract.programs import block_table
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.backends import XLA
from tomlm.core.kernels.base import MatmulKernel
from tomlm.core.kernels.choice import choose_kernels
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.registry import Verdict

Rows = Float32[np.ndarray, "rows width"]


class Host(abc.ABC):
    """Does the work of a model's matrices, in the order of the forward pass."""

    @abc.abstractmethod
    def look_up(self, name: str, ids: Int[np.ndarray, " rows"]) -> Rows:
        """Give some rows of a table."""

    @abc.abstractmethod
    def multiply(self, name: str, expert: int, x: Rows, out: Rows) -> None:
        """Write `x @ matrix.T` to `out`. A matrix that is not a stack counts as expert 0."""


def run_on_host(
    plan: Plan, read_weight: WeightReader, host: Host, texts: Sequence[Sequence[int]]
) -> Float[Array, "tokens width"]:
    """Prefill all the texts in one step, in float32, and give the last hidden states.

    `read_weight` is asked only for the weights that are not matrices.
    """
    calls = _Calls(host)
    network = Network(plan, Devices(_HostKernels(**vars(choose_kernels("float32")), calls=calls)), "float32")
    weights: Weights = {}
    for request in network.weight_requests():
        if request.slot.kind in ("linear", "table", "exact"):
            weights[request.name] = calls.stand_in(request.name, request.slot.shape)
        else:
            array = read_weight(request.name)
            weights[request.name] = array if request.slot.kind == "int64" else array.astype(np.float32)
    lengths = np.array([len(ids) for ids in texts], np.int32)
    inputs = {
        "tokens": np.concatenate(texts, dtype=np.int32),
        "offsets": np.cumsum([0, *lengths], dtype=np.int32),
        "lengths": lengths,
        "total_lengths": lengths,
    }
    prefill = jax.jit(functools.partial(_prefill, network, int(lengths.max())))
    return calls.serve(lambda: prefill(weights, inputs).block_until_ready())


def _prefill(network: Network, longest: int, weights: Weights, inputs: Arrays) -> Array:
    layout, texts = reusing_pages(network.cache_layout("paged", longest, longest)), inputs["lengths"].size
    cache, tables = [], {}
    for index, group in enumerate(layout.groups):
        pages = texts * group.table_width
        cache.append(tuple(jnp.zeros((pages, *array.shape), array.dtype) for array in group.arrays))
        tables[block_table(index)] = jnp.arange(pages, dtype=jnp.int32).reshape(texts, -1)
    states, _ = network.forward(layout, False, weights, {}, tuple(cache), inputs | tables)
    return states["hidden"]


class _Calls:
    """Passes the program's calls to a host. JAX would hide the host's errors in its own, so they are kept here."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._names: list[str] = []
        self._error: BaseException | None = None

    def stand_in(self, name: str, shape: tuple[int, ...]) -> Matrix:
        """A matrix that holds only its own number. Layers with equal plans can then still share one trace."""
        self._names.append(name)
        return Matrix(np.int32(len(self._names) - 1), None, shape)

    def serve(self, run: Callable[[], Array]) -> Array:
        """Run the program in another thread, so that Ctrl-C reaches this one."""
        with concurrent.futures.ThreadPoolExecutor(1, "tomlm-calibrate") as thread:
            try:
                result = thread.submit(run).result()
            except BaseException as error:
                self._error = self._error or error
        if self._error:
            raise self._error
        return result

    def look_up(self, matrix: Matrix, ids: Array) -> Array:
        def fill(name: str, out: Rows, ids: np.ndarray) -> None:
            out[:] = self._host.look_up(name, ids)

        return self._call(fill, matrix, (ids.size, matrix.shape[-1]), ids)

    def multiply(self, matrix: Matrix, x: Array, sizes: Array) -> Array:
        def fill(name: str, out: Rows, x: Rows, sizes: np.ndarray) -> None:
            ends = np.cumsum(sizes)
            for expert in np.flatnonzero(sizes).tolist():
                rows = slice(ends[expert] - sizes[expert], ends[expert])
                self._host.multiply(name, expert, x[rows], out[rows])

        return self._call(fill, matrix, (len(x), matrix.shape[-2]), x.astype(jnp.float32), sizes)

    def _call(self, fill: Callable[..., None], matrix: Matrix, shape: tuple[int, int], *operands: Array) -> Array:
        def on_host(number: Array, *arrays: Array) -> Rows:
            out = np.zeros(shape, np.float32)
            if self._error is None:  # After an error, the program runs to its end on zeros.
                try:
                    fill(self._names[int(np.asarray(number))], out, *map(np.asarray, arrays))
                except Exception as error:
                    self._error = error
            return out

        result: Array = io_callback(
            on_host, jax.ShapeDtypeStruct(shape, jnp.float32), matrix.values, *operands, ordered=True
        )
        return result


@dataclasses.dataclass(frozen=True)
class _HostMatmul(MatmulKernel):
    calls: _Calls

    def embed(self, matrix: Matrix, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        return self.calls.look_up(matrix, ids)

    def linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, live: Int[Array, ""]
    ) -> Float[Array, "rows outputs"]:
        return self.calls.multiply(matrix, x, live[None])

    def grouped_linear(
        self, x: Float[Array, "rows inputs"], matrix: Matrix, sizes: Int[Array, " experts"]
    ) -> Float[Array, "rows outputs"]:
        return self.calls.multiply(matrix, x, sizes)


@dataclasses.dataclass(frozen=True)
class _HostKernels(Kernels):
    """The device's own kernels, for all but products."""

    calls: _Calls = dataclasses.field(kw_only=True)

    def _matmul(self, matrix: Matrix) -> tuple[MatmulKernel, Verdict]:
        return _HostMatmul(self, self.calls), Verdict("matmul", XLA.name)
