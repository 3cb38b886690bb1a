"""One sample's options, in the form that the sampler takes them."""

import dataclasses
import hashlib

import numpy as np
from jaxtyping import Int32

from tomlm.core.kernels.sampling import REAL_SETTINGS, SETTINGS
from tomlm.runtime.request import Request

TINY, HUGE = 1e-30, 1e30
"""Options are clipped to these sizes, which float32 can hold."""


@dataclasses.dataclass(frozen=True, eq=False)
class SamplerState:
    settings: bytes
    """The sampler's int32 settings, but for the last one, which is the position."""
    biases: Int32[np.ndarray, "2 biases"] | None
    """The tokens of `logit_bias` and the bits of their biases, if there are any."""
    stop_ids: frozenset[int]
    min_length: int
    """No stop id may follow fewer tokens than this, prompt included."""
    top_logprobs: int
    no_repeat_ngram_size: int
    has_penalty: bool
    has_grammar: bool
    is_masked: bool
    """Whether the host works out which tokens are allowed, for which it must know the token before."""

    @classmethod
    def of(cls, request: Request, seed: int, sample: int) -> "SamplerState":
        """The state for the request's sample of this number. Each sample draws its own noise from the seed."""
        sampling = request.sampling
        is_greedy = sampling.temperature == 0 or sampling.top_k == 1
        reals = {name: getattr(sampling, name) for name in REAL_SETTINGS}
        reals["temperature"] = 0 if is_greedy else max(sampling.temperature, TINY)
        top_k = 0 if is_greedy else min(sampling.top_k, 2**30)
        key = np.frombuffer(hashlib.sha256(f"{seed:x} {sample}".encode()).digest()[:8], "<i4")
        settings = np.array([*_float_bits(list(reals.values())), top_k, request.top_logprobs, *key], np.int32)
        biases = sampling.logit_bias
        return cls(
            settings=settings.tobytes(),
            biases=np.array([list(biases), _float_bits(list(biases.values()))], np.int32) if biases else None,
            stop_ids=request.stop_ids,
            min_length=len(request.prompt_ids) + request.min_new_tokens if request.stop_ids else 0,
            top_logprobs=request.top_logprobs,
            no_repeat_ngram_size=sampling.no_repeat_ngram_size,
            has_penalty=(
                sampling.repetition_penalty != 1 or sampling.presence_penalty != 0 or sampling.frequency_penalty != 0
            ),
            has_grammar=request.new_grammar is not None,
            is_masked=request.new_grammar is not None or sampling.no_repeat_ngram_size > 0,
        )

    def for_drafting(self) -> "SamplerState":
        """The same options and noise, with no grammar and no top log-probs."""
        settings = np.frombuffer(self.settings, np.int32).copy()
        settings[SETTINGS.index("top_logprobs")] = 0
        is_masked = self.no_repeat_ngram_size > 0
        return dataclasses.replace(
            self, settings=settings.tobytes(), top_logprobs=0, has_grammar=False, is_masked=is_masked
        )


def _float_bits(values: list[float]) -> Int32[np.ndarray, " values"]:
    return np.clip(np.array(values, np.float64), -HUGE, HUGE).astype(np.float32).view(np.int32)
