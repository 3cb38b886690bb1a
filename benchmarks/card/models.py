"""Load a model from its config alone, with random weights that take seconds to make and not minutes."""

import contextlib
import functools
import json
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import tomlm
from tomlm.core.contract.manifest import Manifest
from tomlm.core.formats.matrix import Matrix
from tomlm.runtime.execute.placement import Placement


@contextlib.contextmanager
def random_model(config: dict[str, Any], **options: Any) -> Iterator[tomlm.Model]:
    """The same config and options give the same weights, whatever the kernels."""
    place = Placement.weights

    def place_quickly(placement: Placement, read_weight: Callable[[str], Any], *rest: Any) -> Any:
        return place(placement, functools.partial(_draw, placement.manifest, read_weight), *rest)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Placement, "weights", place_quickly):
        Path(folder, "config.json").write_text(json.dumps(config))
        with tomlm.load(folder, random_weights=True, dtype="bfloat16", **options) as model:
            yield model


def _draw(manifest: Manifest, read_weight: Callable[[str], Any], name: str) -> Any:
    info, seed = manifest.weights[name], zlib.crc32(name.encode())
    if info.encoding is None:  # Norms and biases are small.
        return read_weight(name)
    deviation = info.shape[-1] ** -0.5
    if info.encoding == "plain":
        return Matrix.plain(_normal(jax.random.key(seed), info.shape, info.dtype, deviation))
    # Packed weights are tiled on the host. Their codes are drawn as they are, with nothing to quantise.
    return Matrix.random(np.random.default_rng(seed), info.shape, info.encoding, info.group, deviation)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _normal(key: jax.Array, shape: tuple[int, ...], dtype: str, deviation: float) -> jax.Array:
    return (deviation * jax.random.normal(key, shape)).astype(dtype)
