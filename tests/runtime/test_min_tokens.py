import numpy as np
import pytest

from tests.runtime.test_speculation import COUNTING, Script, model_drafter
from tests.runtime.toy import VOCAB, Toy, ask, run
from tomlm.runtime.engine import Engine

STOP = 63
EAGER = COUNTING + 9 * (np.arange(VOCAB) == STOP)[None, :]
"""Logits that favour the stop id, and after it the next number."""


def counting_to(least, **options):
    return ask([7, 0], 40, stop_ids=frozenset({STOP}), min_new_tokens=least, **options)


class UpToFive:
    """Any token, until after a 5 only the stop id may come."""

    def __init__(self):
        self.tokens = []

    def allowed(self):
        return np.array([0, 1 << 31] if 5 in self.tokens else [0xFFFFFFFF] * 2, np.uint32)

    def advance(self, token):
        self.tokens.append(token)

    def rewind(self, tokens):
        del self.tokens[-tokens:]


@pytest.mark.parametrize("drafter", [None, "right", "stops", pytest.param("model", marks=pytest.mark.full)])
def test_a_stop_id_comes_at_once_after_min_tokens_and_never_before(drafter):
    toy = Toy(table=EAGER)
    drafters = {
        None: lambda: None,
        "right": lambda: Script(lambda tokens: tokens[-1] + 1),
        "stops": lambda: Script(lambda tokens: STOP),
        "model": lambda: model_drafter(Toy(table=EAGER), toy),
    }
    engine = Engine(toy.compiled, drafter=drafters[drafter]())
    for least in range(22):  # Each ends at another place in a burst or a draft.
        (alone,) = run(engine, counting_to(least))
        assert (alone.ids, alone.last.finish_reason) == ([*range(1, least + 1), STOP], "stop")
    stats = engine.stats()
    assert drafter == "stops" or stats.steps < 0.8 * stats.generated_tokens  # Bursts or drafts did run.

    together = run(engine, counting_to(2), counting_to(9, new_grammar=UpToFive), counting_to(3, new_grammar=UpToFive))
    assert [sample.ids for sample in together] == [[1, 2, STOP], [1, 2, 3, 4, 5, STOP], [1, 2, 3, STOP]]
