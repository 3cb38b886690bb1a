"""Collect the inputs of a layer's matrices, and round those matrices once the forward pass has left the layer."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float32, Int

from tomlm.compiler.calibration.host_products import Host, Rows, run_on_host
from tomlm.compiler.layers.network import Network
from tomlm.compiler.stored_plan import read_plan
from tomlm.compiler.weights.sources import unpacked
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.errors import TomlmError
from tomlm.core.formats.feedback import SeenInputs, round_with_feedback
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.selection import WHOLE

Keep = Callable[[str, int, Matrix], None]
"""Is given a weight's name, the number of one of its experts (or 0), and that matrix, rounded."""


def calibrate(
    compiled: CompiledSpec,
    names: Sequence[str],
    texts: Sequence[Sequence[int]],
    keep: Keep,
    progress: Callable[[int, int], None],
) -> None:
    """Round the named weights, which are among `compiled.unrounded`. Each sees the inputs of the unrounded model."""
    plan = read_plan(compiled.plan)
    calibrator = _Calibrator(compiled, Network.plain(plan), names, keep, progress)
    run_on_host(plan, compiled.read_weight, calibrator, texts)
    calibrator.finish()


class _Calibrator(Host):
    def __init__(
        self,
        compiled: CompiledSpec,
        network: Network,
        names: Sequence[str],
        keep: Keep,
        progress: Callable[[int, int], None],
    ) -> None:
        self._compiled, self._keep, self._progress, self._layers = compiled, keep, progress, len(network.layers)
        owners = dict(network.plan.shared_weights)
        self._users: dict[str, list[int | None]] = collections.defaultdict(list)
        """The layers that use each weight. None stands for the blocks before and after them."""
        for use in network.weight_uses():
            self._users[owners.get(use.name, use.name)].append(use.layer)
        self._waiting: dict[str, dict[int, SeenInputs]] = {name: {} for name in names}
        """The inputs so far of each expert of each weight that is not yet rounded."""
        self._layer = -1

    def look_up(self, name: str, ids: Int[np.ndarray, " rows"]) -> Rows:
        distinct, places = np.unique(ids, return_inverse=True)
        return unpacked(self._compiled.read_weight(name, {0: distinct})).astype(np.float32)[places]

    def multiply(self, name: str, expert: int, x: Rows, out: Rows) -> None:
        self._enter(min(layer or 0 for layer in self._users[name]))
        weight = self._read(name, expert)
        with _blaming(name):
            if not np.isfinite(weight).all():
                raise ValueError("the weight holds NaN or infinity")
            if name in self._waiting:
                self._waiting[name].setdefault(expert, SeenInputs(x.shape[1])).add(x)
        np.matmul(x, weight.T, out=out)

    def finish(self) -> None:
        for name in list(self._waiting):
            self._round(name)
        self._progress(self._layers, self._layers)

    def _enter(self, layer: int) -> None:
        """Round each weight that neither this layer nor anything after it uses."""
        if layer <= self._layer:
            return
        self._layer = layer
        self._progress(layer, self._layers)
        for name in list(self._waiting):
            if all(user is not None and user < layer for user in self._users[name]):
                self._round(name)

    def _round(self, name: str) -> None:
        seen = self._waiting.pop(name)
        *stack, _, inputs = self._compiled.manifest.weights[name].shape
        for expert in range(stack[0] if stack else 1):
            with _blaming(name):
                rounded = round_with_feedback(self._read(name, expert), seen.pop(expert, SeenInputs(inputs)))
            self._keep(name, expert, rounded)

    def _read(self, name: str, expert: int) -> Float32[np.ndarray, "outputs inputs"]:
        shape = self._compiled.manifest.weights[name].shape
        selection = {0: np.array([expert])} if len(shape) == 3 else WHOLE
        if name in self._compiled.unrounded:
            weight = self._compiled.unrounded[name](selection)
        else:
            weight = self._compiled.read_weight(name, selection)
        return unpacked(weight).astype(np.float32, copy=False).reshape(shape[-2:])


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise TomlmError(f"Cannot quantise {name}: {error}. Check that the checkpoint is sound.") from None
