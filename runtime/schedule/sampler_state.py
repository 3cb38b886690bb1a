"""The host's half of sampling: one sample's options and history, turned into the sampler's arrays."""

import dataclasses
import hashlib

import numpy as np
from jaxtyping import Int, Int32, UInt16, UInt32

from tomlm.core.kernels.sampling import REAL_SETTINGS
from tomlm.runtime.request import Grammar, Sampling

TINY, HUGE = 1e-30, 1e30


@dataclasses.dataclass(eq=False)
class Rules:
    """Each `write` method fills one row for the next token, and one more after each token of the draft."""

    sampling: Sampling
    prompt_length: int
    seed: int
    sample: int = 0
    top_logprobs: int = 0
    stop_ids: frozenset[int] = frozenset()
    grammar: Grammar | None = None

    def __post_init__(self) -> None:
        sampling = self.sampling
        self.is_penalised = bool(
            sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        self.is_masked = self.grammar is not None or sampling.no_repeat_ngram_size > 0
        self.needs_tokens = self.is_penalised or self.is_masked
        self.error: Exception | None = None
        """Why nothing was allowed, if the grammar failed."""
        is_greedy = sampling.temperature == 0 or sampling.top_k == 1
        reals = {name: getattr(sampling, name) for name in REAL_SETTINGS}
        reals["temperature"] = 0 if is_greedy else max(sampling.temperature, TINY)
        wholes = np.array([0 if is_greedy else min(sampling.top_k, 2**30), self.top_logprobs], np.int32)
        key = np.frombuffer(hashlib.sha256(f"{self.seed:x} {self.sample}".encode()).digest()[:8], "<i4")
        self.settings = np.concatenate([_bits(list(reals.values())), wholes, key])
        """All of the sampler's settings but the last, the position."""

    def write_biases(self, out: Int32[np.ndarray, "rows 2 biases"]) -> None:
        biases = self.sampling.logit_bias
        out[:, 0, : len(biases)], out[:, 1, : len(biases)] = list(biases), _bits(list(biases.values()))

    def write_counts(self, tokens: list[int], draft: list[int], out: UInt16[np.ndarray, "rows vocab"]) -> None:
        vocab, history = out.shape[1], np.array(tokens + draft)
        for drafted, row in enumerate(out):
            seen = history[: len(tokens) + drafted]
            row[seen[seen < vocab]] = 1
            generated = seen[self.prompt_length :]
            ids, times = np.unique(generated[generated < vocab], return_counts=True)
            row[ids] = np.minimum(times + 1, 2**16 - 1)

    def write_allowed(self, tokens: list[int], draft: list[int], out: UInt32[np.ndarray, "rows words"]) -> None:
        if self.grammar is not None:
            out[:] = 0
            try:
                self._walk_grammar(self.grammar, draft, out)
            except Exception as error:  # The sampler then fails this request, and no other.
                out[:], self.error = 0, error
        if size := self.sampling.no_repeat_ngram_size:
            history = np.array(tokens + draft)
            for drafted, row in enumerate(out):
                banned = _completing_a_repeat(history[: len(tokens) + drafted], size)
                banned = banned[banned < 32 * len(row)]
                np.bitwise_and.at(row, banned >> 5, ~(1 << (banned & 31)).astype(np.uint32))

    def _walk_grammar(self, grammar: Grammar, draft: list[int], out: UInt32[np.ndarray, "rows words"]) -> None:
        """Rows after a stop, or after a token that can't be sampled, are never read."""
        walked = 0
        for row, token in zip(out, [*draft, None], strict=True):
            words = grammar.allowed()[: len(row)]
            row[: len(words)] = words
            if (
                token is None
                or token in self.stop_ids
                or token >= 32 * len(row)
                or not row[token >> 5] >> (token & 31) & 1
            ):
                break
            grammar.advance(token)
            walked += 1
        if walked:
            grammar.rewind(walked)


def _completing_a_repeat(history: Int[np.ndarray, " tokens"], size: int) -> Int[np.ndarray, " banned"]:
    """The tokens that would make the last `size` tokens a run that has occurred before."""
    starts = np.arange(max(len(history) - size + 1, 0))
    for offset in range(size - 1):
        if not len(starts):
            break
        starts = starts[history[starts + offset] == history[len(history) - size + 1 + offset]]
    return history[starts + size - 1] if len(starts) else starts


def _bits(values: list[float]) -> Int32[np.ndarray, " values"]:
    return np.clip(np.array(values, np.float64), -HUGE, HUGE).astype(np.float32).view(np.int32)
