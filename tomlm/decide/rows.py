"""A question's answers as a trie of tokens. Only the points where the answers part need the model."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from tomlm.runtime.request import Continuation

Ids = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Scores:
    """For each answer, its log-prob and the least share that allowed tokens had on the way to it."""

    logprobs: Float[np.ndarray, " answers"]
    allowed_mass: Float[np.ndarray, " answers"]

    def without(self, priors: Sequence["Scores"]) -> "Scores":
        """These scores, divided by the geometric mean of the priors' probabilities."""
        bias = np.mean([prior.logprobs for prior in priors], axis=0)
        return Scores(_normalised(self.logprobs - bias), self.allowed_mass)


@dataclasses.dataclass(frozen=True)
class _Fork:
    """A point of the trie where answers part, and the tokens that lead to it."""

    path: Ids
    answers_by_token: dict[int, list[int]]


class AnswerRows:
    """The branches that score one question. They cover every fork of the trie, and read each once."""

    def __init__(self, answers: Sequence[Ids]) -> None:
        """No answer may be a prefix of another, and all must start with the same token."""
        self._size = len(answers)
        self._forks = list(_forks(answers, list(range(len(answers)))))
        # In depth-first order, a fork that extends the one before it can share that one's branch.
        runs: list[list[_Fork]] = []
        for fork in self._forks:
            if runs and fork.path[: len(runs[-1][-1].path)] == runs[-1][-1].path:
                runs[-1].append(fork)
            else:
                runs.append([fork])
        self.branches = tuple(
            Continuation(run[-1].path, tuple((len(fork.path) - 1, tuple(fork.answers_by_token)) for fork in run))
            for run in runs
        )

    def scores(self, logprobs: Sequence[Sequence[Sequence[float]]]) -> Scores:
        """Score the answers from the model's log-probs, which come by branch, read and candidate."""
        total, mass = np.zeros(self._size), np.ones(self._size)
        reads = (np.array(read, np.float64) for branch in logprobs for read in branch)
        for fork, read in zip(self._forks, reads, strict=True):
            for answers, logprob in zip(fork.answers_by_token.values(), _normalised(read), strict=True):
                total[answers] += logprob
                mass[answers] = np.minimum(mass[answers], np.exp(read).sum())
        return Scores(total, mass)


def shared_length(sequences: Sequence[Ids]) -> int:
    """How many tokens all the sequences start with."""
    first, last = min(sequences), max(sequences)  # In sorted order, these two part soonest.
    return next((index for index, token in enumerate(first) if token != last[index]), len(first))


def _forks(answers: Sequence[Ids], among: list[int]) -> Iterator[_Fork]:
    if len(among) > 1:
        depth = shared_length([answers[index] for index in among])
        answers_by_token = defaultdict(list)
        for index in among:
            answers_by_token[answers[index][depth]].append(index)
        yield _Fork(answers[among[0]][:depth], answers_by_token)
        for group in answers_by_token.values():
            yield from _forks(answers, group)


def _normalised(logprobs: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
    return np.asarray(logprobs - np.logaddexp.reduce(logprobs))
