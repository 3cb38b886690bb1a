"""How likely a sequence's guesses are to be accepted, judging by its recent ones."""

import dataclasses
import math
from collections.abc import Sequence

from tomlm.runtime.request import Token

CERTAIN = 0.97
"""No guess is given a better chance than this."""
PRIOR_GUESSES = 3
"""What is assumed about a new sequence weighs as much as this many guesses."""
SURENESS_RATE = 0.15
"""The weight of each new token in `TrackRecord.sureness`, which is a moving average."""
MEMORY = 0.96
"""How much of a record is left after each step. With no guesses it fades, until drafting is tried again."""


@dataclasses.dataclass
class TrackRecord:
    """How one sequence's recent guesses fared, counting those up to the first that was wrong."""

    tried: float = 0.0
    accepted: float = 0.0
    promised: float = 0.0
    """How many guesses the drafter's confidences said would be accepted."""
    sureness: float = 0.7
    """The target's own recent probability for its tokens. Text that surprises it will surprise a drafter too."""

    @property
    def rate(self) -> float:
        """The chance of a guess that has yet to be made."""
        return (self.accepted + PRIOR_GUESSES * self.sureness) / (self.tried + PRIOR_GUESSES)

    def chance(self, confidence: float) -> float:
        """The chance of a guess, given how well the drafter has kept its promises."""

        def odds(right: float) -> float:
            return (right + PRIOR_GUESSES / 2) / (self.tried - right + PRIOR_GUESSES / 2)

        scaled = confidence * odds(self.accepted) / odds(self.promised)
        return min(scaled / (scaled + 1 - confidence), CERTAIN)

    def note(self, tried: float, accepted: float, promised: float) -> None:
        self.tried, self.accepted = MEMORY * self.tried + tried, MEMORY * self.accepted + accepted
        self.promised = MEMORY * self.promised + promised

    def note_tokens(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            self.sureness += SURENESS_RATE * (math.exp(token.logprob) - self.sureness)
