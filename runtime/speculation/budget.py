"""How many tokens a round should verify and draft, so that it gives the most tokens for its time."""

import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

from tomlm.runtime.speculation.costs import RoundCost, StepCost

LEAST_GAIN = 1.1
"""The costs are rough, so drafting must promise to be this much faster than plain steps."""

_Key = TypeVar("_Key")


def share_out(
    chances: Mapping[_Key, Sequence[float]], running: int, spare_rows: int, step: StepCost, overhead: float
) -> Counter[_Key]:
    """How many tokens of each draft to verify, given each token's chance if all before it are accepted.

    A token counts only if those before it are accepted too, so its worth is the running product of the chances. The
    tokens of all drafts are taken in order of worth, up to where expected tokens over the round's cost stop rising.
    `overhead` is what the round costs beside its step.
    """
    worths = [(worth, key) for key, each in chances.items() for worth in itertools.accumulate(each, operator.mul)]
    worths.sort(key=operator.itemgetter(0), reverse=True)
    expected, best_count, best_speed = float(running), 0, running / (step.for_rows(running) + overhead)
    # Later rows share experts with earlier ones and cost less, so a dip in speed need not be the end.
    for count, (worth, _) in enumerate(worths[:spare_rows], 1):
        expected += worth
        if (speed := expected / (step.for_rows(running + count) + overhead)) > best_speed:
            best_count, best_speed = count, speed
    return Counter(key for _, key in worths[:best_count])


def best_depth(rate: float, sequences: int, running: int, spare_rows: int, longest: int, cost: RoundCost) -> int:
    """How many tokens to draft for some of the running sequences, whose guesses are right at this rate. It may be 0.

    The drafter's confidence is taken to end a draft at its first wrong token, so the rest is never verified.
    """
    best, best_speed, verified = 0, 0.0, 0.0
    for depth in range(1, longest + 1):
        verified = min(verified + sequences * rate ** (depth - 1), spare_rows)
        time = cost.target.for_rows(running + verified) + cost.drafting(sequences, depth)
        if (speed := (running + rate * verified) / time) <= best_speed:
            break
        best, best_speed = depth, speed
    return best if best_speed > LEAST_GAIN * running / cost.target.for_rows(running) else 0
