"""Steps that run wrong tokens and take them back, against the same model given only the right ones."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tomlm.compiler.pipeline import compile_model
from tomlm.core.options import CompileOptions
from tomlm.runtime.execute.placement import Placement

ROLLBACK, SEQUENCES, LENGTH, STEP_TOKENS = 5, 4, 96, 96
EVERY_STATE = """\
format = 1
model = { vocab = 64, hidden = 16, layers = 1, context = 128 }
layer.blocks = ["f"]
axes = { h = 2, d = 4, e = 4, w = 3, split = ["h"] }

[block.f]
wide = "linear(x, h, d)"
q = "silu(conv(wide, 4))"
k = "linear(x, h, d) / 4 + mean(past(q, w, gap=2), w)"
v = "linear(past(x), h, e)"
b = "linear(x, h)"
delta = "recur(q, k, v, d, log_decay=logsigmoid(b), strength=sigmoid(b))"
by_channel = "recur(q, k, v, d, log_decay=logsigmoid(q))"
selective = "recur(q, k, v, d, log_decay=softplus(v) * -exp(weight('rates', h, d, e)))"
odd = "token % 2"
scan.state = "tanh(prev(state, weight('first', h, d, e)) * sigmoid(weight('keep', h, d, e)) + k * v + odd)"
scan.last = "v"
scan.read = "sum(q * state, d) + prev(last, 0)"
out = "linear(delta + by_channel + selective + read, hidden)"
"""
WITHOUT_INPUTS = """\
format = 1
model = { vocab = 64, hidden = 16, layers = 1, context = 128 }
layer.blocks = ["f"]

[block.f]
scan.count = "prev(count, 0) + 1"
out = "x * sin(count) + cos(count)"
"""


class Steps:
    """Runs a model whose whole cache is state. Sequence `s` has page `s`, which starts full of NaN."""

    def __init__(self, spec, **options):
        compiled = compile_model(spec, CompileOptions(random_weights=True, dtype="float32", **options))
        placement = Placement(compiled.manifest)
        weights = placement.weights(compiled.read_weight, lambda *progress: None)
        self.cache = jax.tree.map(lambda array: jnp.full_like(array, jnp.nan), placement.cache((SEQUENCES,)))
        self.programs = {
            name: jax.jit(functools.partial(compiled.functions[name], weights, {})) for name in ("prefill", "decode")
        }

    def run(self, chunks):
        """Each chunk is a sequence, its first slot, its tokens and its settled length. Return each one's results."""
        sequences, starts, tokens, settled = zip(*chunks, strict=True)
        counts = np.array([len(each) for each in tokens])
        is_decoding = counts.max() == 1

        def padded(values, size=SEQUENCES, mode="constant"):
            return np.pad(np.array(values, np.int32), (0, size - len(values)), mode)

        inputs = {
            "tokens": padded(np.concatenate(tokens), SEQUENCES if is_decoding else STEP_TOKENS),
            "offsets": padded([0, *counts.cumsum()], SEQUENCES + 1, "edge"),
            "lengths": padded(counts + starts),
            "total_lengths": padded(counts + starts),
            "settled_lengths": padded(settled),
            "block_table.0": padded(sequences)[:, None],
            "adapter_slots": padded([]) - 1,
        }
        outputs, self.cache = self.programs["decode" if is_decoding else "prefill"](self.cache, inputs)
        return np.split(np.asarray(outputs["hidden"]), counts.cumsum())[:-1]


@pytest.mark.full
@pytest.mark.parametrize(
    ("text", "kernels", "is_host"),
    [(EVERY_STATE, "cpu", True), (EVERY_STATE, "xla", False), (WITHOUT_INPUTS, "xla", True)],
    ids=["one_by_one", "in_groups", "without_inputs"],
)
def test_a_step_may_start_at_any_tentative_token(text, kernels, is_host, tmp_path, monkeypatch):
    spec, draw = tmp_path / "model.toml", random.Random(0)
    spec.write_text(text)
    monkeypatch.setenv("TOMLM_KERNELS", kernels)
    if not is_host:
        monkeypatch.setattr("tomlm.compiler.layers.equations.rollback._group_size", lambda *_: 3)
    texts = np.random.RandomState(0).randint(64, size=(SEQUENCES, LENGTH))
    plain, rolling = Steps(spec), Steps(spec, max_rollback=ROLLBACK)
    expected = [plain.run([(sequence, 0, ids, LENGTH)])[0] for sequence, ids in enumerate(texts)]

    # How many of each sequence's cached tokens are the right ones, and how many are settled.
    right, settled, taken_back = [0] * SEQUENCES, [0] * SEQUENCES, 0
    while unfinished := [each for each in range(SEQUENCES) if right[each] < LENGTH]:
        chunks, longest = [], draw.choice([1, 3, 12])
        for each in draw.sample(unfinished, draw.randint(1, len(unfinished))):
            start = draw.choice([right[each], draw.randint(settled[each], right[each])])
            stop = min(start + draw.randint(1, longest), LENGTH)
            settled[each] = draw.randint(max(stop - ROLLBACK, settled[each]), stop)
            right[each] = draw.choice([stop, draw.randint(max(settled[each], start), stop)])
            ids = (texts[each, start:stop] + (np.arange(start, stop) >= right[each])) % 64
            chunks.append((each, start, ids, settled[each]))
            taken_back += stop - right[each]
        for (each, start, *_), results in zip(chunks, rolling.run(chunks), strict=True):
            wanted = expected[each][start : right[each]]
            np.testing.assert_allclose(results[: len(wanted)], wanted, atol=1e-4, equal_nan=False)
    assert taken_back > 10
