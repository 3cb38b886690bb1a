"""What the engine is asked, and what it answers. Everything here is token ids; text lives a level above."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float, UInt32

from tomlm.runtime.prompt_images import PromptImages

FinishReason = Literal["stop", "length", "cancelled", "error"]
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 300


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How tokens are chosen, with the meaning and order of transformers. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    seed: int | None = None


@runtime_checkable
class Grammar(Protocol):
    """One sample's place in a grammar."""

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        """Bit `id % 32` of word `id // 32` is set if that token may come next. Ids past the last word may not."""

    def advance(self, token: int) -> None: ...

    def rewind(self, tokens: int) -> None: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Adapter:
    """A low-rank update: down and up factors, scale included, for some of the manifest's adapter sites."""

    digest: str
    factors: Mapping[str, tuple[Float[np.ndarray, "_rank _inputs"], Float[np.ndarray, "_outputs _rank"]]]
    unapplied: tuple[str, ...] = ()
    """The modules that it also adapts outside the decoder, such as an image tower's. Text never reaches them."""


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt, and how to generate `n` samples from it."""

    prompt_ids: tuple[int, ...]
    max_new_tokens: int
    """This may be 0, to score the prompt alone."""
    sampling: Sampling = Sampling()
    n: int = 1
    stop_ids: frozenset[int] = frozenset()
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    adapter: Adapter | None = None
    new_grammar: Callable[[], Grammar] | None = None
    min_new_tokens: int = 0
    """No stop id is sampled until there are this many tokens, unless a grammar allows nothing else."""
    is_background: bool = False
    """Background work gives way to other requests, but is never left out altogether. Its tokens are the same."""
    images: PromptImages | None = None


@dataclasses.dataclass(slots=True)  # A frozen class is slower to make, and each step makes one for every row.
class Token:
    """A token and its log-prob, which is the model's own, before penalties and temperature."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclasses.dataclass(slots=True)
class Update:
    """What is new for one sample. Its last update, and only that one, has a `finish_reason`."""

    sample: int
    tokens: tuple[Token, ...] = ()
    """A stop id is delivered, as the last token."""
    prompt: tuple[Token, ...] | None = None
    """If they were asked for, a sample's first update holds the log-probs of each prompt token after the first."""
    cached_tokens: int = 0
    """How much of the prompt came from the prefix cache."""
    finish_reason: FinishReason | None = None
    error: Exception | None = None


Listener = Callable[[Update], bool]
"""A listener is called on the engine's thread, so it must be quick. Returning False ends that sample at once."""


@dataclasses.dataclass(frozen=True)
class Continuation:
    """Tokens that follow a probe's context. They are scored, not generated."""

    ids: tuple[int, ...]
    reads: tuple[tuple[int, tuple[int, ...]], ...]
    """Each `(index, candidates)` asks for the candidates' log-probs as the token that follows `ids[index]`."""


@dataclasses.dataclass(frozen=True)
class Probe:
    """A context that is prefilled once, and branches that each run on a fork of it."""

    context_ids: tuple[int, ...]
    branches: tuple[Continuation, ...]
    adapter: Adapter | None = None
    is_background: bool = False


@dataclasses.dataclass(frozen=True)
class ProbeResult:
    logprobs: tuple[tuple[tuple[float, ...], ...], ...]
    """The log-probs by branch, then by read, then by candidate."""
    cached_tokens: int
    prefill_seconds: float
    score_seconds: float
