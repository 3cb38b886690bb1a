"""The forward pass as a pure function of weights and token ids, for training and analysis."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from tomlm.compiler.layers.network import Network
from tomlm.compiler.layers.step import Devices
from tomlm.compiler.stored_plan import read_plan
from tomlm.compiler.weights.sources import unpacked
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import WeightInfo
from tomlm.core.contract.programs import block_table
from tomlm.core.errors import TomlmError, did_you_mean
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.xla.loops import differentiable

Params = dict[str, Array]
Logits = Float[Array, "*batch tokens vocab"]
HiddenStates = tuple[Float[Array, "*batch tokens _width"], ...]


def read_params(compiled: CompiledSpec) -> Params:
    """Every weight that can have a gradient, as an ordinary array. Those that the checkpoint packs are unpacked."""
    return {name: _read(compiled, name) for name, info in compiled.manifest.weights.items() if _is_float(info)}


def _is_float(info: WeightInfo) -> bool:
    return bool(jnp.issubdtype(jnp.dtype(info.dtype), jnp.floating))


def _read(compiled: CompiledSpec, name: str) -> Array:
    return jnp.asarray(unpacked(compiled.read_weight(name)).astype(compiled.manifest.weights[name].dtype))


class ModelFunction:
    """The `apply` of `as_function`. Each sequence is one prefill step of the engine's forward pass, on the XLA kernels.

    The step writes its keys and states to arrays that it makes for itself, so nothing is kept between calls.
    """

    def __init__(self, compiled: CompiledSpec) -> None:
        manifest = compiled.manifest
        devices = Devices(Kernels(manifest.kernels.platform, manifest.kernels.dtype))
        # Narrower keys would be stored as integers on a CPU, and those have no gradient.
        self._network = Network(read_plan(compiled.plan), devices, "float32")
        self._weights = {name: info for name, info in manifest.weights.items() if _is_float(info)}
        # `jax.grad` refuses a tree that holds integers, such as a hash's multipliers.
        self._constants = {name: _read(compiled, name) for name in manifest.weights if name not in self._weights}
        self._vocab, self._max_context = manifest.vocab_size, manifest.max_context
        self._run = jax.jit(self._run_batch, static_argnums=3)

    @overload
    def __call__(
        self, params: Params, ids: ArrayLike, mask: ArrayLike | None = None, *, hidden_states: Literal[False] = False
    ) -> Logits: ...

    @overload
    def __call__(
        self, params: Params, ids: ArrayLike, mask: ArrayLike | None = None, *, hidden_states: Literal[True]
    ) -> tuple[Logits, HiddenStates]: ...

    def __call__(
        self, params: Params, ids: ArrayLike, mask: ArrayLike | None = None, *, hidden_states: bool = False
    ) -> Logits | tuple[Logits, HiddenStates]:
        """Give each token's float32 logits. Where `mask` is false, a token is padding, and its results are zero."""
        ids = _as_array(ids, "ids")
        mask = np.ones(ids.shape, bool) if mask is None else _as_array(mask, "mask").astype(bool)
        self._check_params(params)
        self._check_ids(ids, mask)
        logits, states = _with_automatic_sharding(self._run, params, ids, mask, hidden_states)
        return (logits, states) if hidden_states else logits

    def _run_batch(
        self, params: Params, ids: Int[Array, "*batch tokens"], mask: Bool[Array, "*batch tokens"], wants_states: bool
    ) -> tuple[Logits, HiddenStates]:
        weights = {name: Matrix.plain(each) if self._weights[name].encoding else each for name, each in params.items()}
        run: Any = functools.partial(self._run_sequence, weights | self._constants)
        for _ in ids.shape[:-1]:
            run = jax.vmap(run)
        with differentiable(True):
            logits, *states = run(ids.astype(jnp.int32), mask)
        return logits, tuple(states) if wants_states else ()

    def _run_sequence(
        self, weights: dict[str, Any], ids: Int[Array, " tokens"], mask: Bool[Array, " tokens"]
    ) -> list[Float[Array, "tokens _width"]]:
        network, length = self._network, ids.size
        layout = network.cache_layout("paged", length, length)
        cache = tuple(
            tuple(jnp.zeros((group.table_width, *array.shape), array.dtype) for array in group.arrays)
            for group in layout.groups
        )
        # The padding moves behind the real tokens, which then neither see it nor count it in their positions.
        order = jnp.argsort(~mask)
        inputs = {
            "tokens": jnp.where(mask, ids, 0)[order],
            "offsets": jnp.array([0, length]),
            "lengths": jnp.array([length]),
            "total_lengths": jnp.count_nonzero(mask)[None],
            **{block_table(index): jnp.arange(group.table_width)[None] for index, group in enumerate(layout.groups)},
        }
        states, _ = network.forward(layout, False, weights, {}, cache, inputs)
        names = ["embedding", *(f"layers.{layer}" for layer in range(len(network.layers) - 1)), "hidden"]
        results = [network.logits(weights, states["hidden"], jnp.int32(length)), *(states[name] for name in names)]
        return [jnp.where(mask[:, None], result[jnp.argsort(order)], 0) for result in results]

    def _check_params(self, params: Params) -> None:
        if not isinstance(params, Mapping):
            raise TomlmError(f"params is a {type(params).__name__}. Pass the dict that as_function gave, first.")
        for name in sorted(params.keys() | self._weights.keys()):
            if name not in self._weights:
                raise TomlmError(f"The model has no weight '{name}'.{did_you_mean(name, self._weights)}")
            shape = self._weights[name].shape
            if name not in params or params[name].shape != shape:
                raise TomlmError(f"params must hold '{name}', with the shape {list(shape)}.")

    def _check_ids(self, ids: Any, mask: Any) -> None:
        if not ids.ndim or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TomlmError(f"ids is {ids.dtype}{list(ids.shape)}. Give integers, in the shape [batch, tokens].")
        if mask.shape != ids.shape:
            raise TomlmError(f"mask has the shape {list(mask.shape)}. Give it that of ids, {list(ids.shape)}.")
        if ids.shape[-1] > self._max_context:
            raise TomlmError(f"There are {ids.shape[-1]:,} tokens, and the context is {self._max_context:,}. Cut them.")
        if isinstance(ids, np.ndarray) and isinstance(mask, np.ndarray):  # Other arrays may have no values yet.
            wrong = ids[mask & ((ids < 0) | (ids >= self._vocab))]
            if wrong.size:
                raise TomlmError(f"ids holds {wrong[0]}. Use ids from 0 to {self._vocab - 1}, or mask it as padding.")


def _as_array(values: Any, name: str) -> Any:
    if isinstance(values, jax.Array):
        return values
    try:
        return np.asarray(values)
    except ValueError:
        raise TomlmError(f"The rows of {name} differ in length. Pad them to one length, and pass a mask.") from None


def _with_automatic_sharding(run: Any, params: Params, ids: Any, mask: Any, wants_states: bool) -> Any:
    """On a mesh with explicit axes, let XLA shard the forward pass, and shard its results as the ids are."""
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves((ids, mask, params)))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return run(params, ids, mask, wants_states)
    like_ids = PartitionSpec(*jax.typeof(ids).sharding.spec)

    @jax.jit
    def run_on_mesh(*arrays: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(lambda *each: run(*each, wants_states), out_sharding=like_ids)(*arrays)

    return run_on_mesh(params, ids, mask)
