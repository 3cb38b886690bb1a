"""What the scheduler is asked to run. None of it changes once it is made."""

import dataclasses

from tomlm.runtime.prompt_images import PromptImages
from tomlm.runtime.request import Adapter
from tomlm.runtime.schedule.sampler_state import SamplerState


@dataclasses.dataclass(frozen=True)
class Read:
    """Asks for the candidates' log-probs as the token that follows `position`."""

    position: int
    candidates: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class WorkItem:
    """One sequence to run: a sample of a request, a continuation of a probe, or a draft model's copy of a sample.

    Items are compared by identity, so an item also serves as its sequence's id.
    """

    prompt: tuple[int, ...]
    max_length: int
    """The sequence never has more tokens than this, prompt included."""
    sampler: SamplerState | None = None
    """With no sampler, the sequence only runs its prompt."""
    adapter: Adapter | None = None
    reads: tuple[Read, ...] = ()
    """The log-probs to read from the prompt, in order of position."""
    is_background: bool = False
    images: PromptImages | None = None
