"""Calls the C++ sampler. On a CPU its XLA twin takes a second to compile, and up to a millisecond a row."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tomlm.core.kernels.cpu import library
from tomlm.core.kernels.sampling import LogitEdits, Sampler


@dataclasses.dataclass(frozen=True)
class CpuSampler(Sampler):
    build: str = library.BEST

    def sample(
        self,
        logits: Float[Array, "rows padded"],
        settings: Int[Array, "rows settings"],
        edits: LogitEdits,
        live: Int[Array, ""],
    ) -> Int[Array, "rows results"]:
        shape = jax.ShapeDtypeStruct((len(logits), 2 + 2 * self.top), jnp.int32)
        call = jax.ffi.ffi_call(library.target("sample", self.build), shape)
        return call(logits, settings, *edits, live, top=np.int64(self.top))

    def score(
        self,
        logits: Float[Array, "rows padded"],
        candidates: Int[Array, "rows candidates"],
        wants_top: Bool[Array, ""],
        live: Int[Array, ""],
    ) -> Int[Array, "rows results"]:
        shape = jax.ShapeDtypeStruct((len(logits), candidates.shape[1] + 2 * self.top), jnp.int32)
        call = jax.ffi.ffi_call(library.target("score", self.build), shape)
        return call(logits, candidates, wants_top, live, vocab=np.int64(self.vocab), top=np.int64(self.top))
