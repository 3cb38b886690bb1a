"""Whatever the equations, chunked prefill and cached decoding on several devices equal one full pass on one."""

import random

import numpy as np
import pytest
from scipy.special import log_softmax

import tomlm
from tomlm.compiler.lower.trace import trace
from tomlm.compiler.pipeline import compile_model
from tomlm.core.options import CompileOptions

HEAD = """\
format = 1
model = {{ vocab = 64, hidden = 16, layers = 2, context = 64, enter = "enter", leave = "leave", logits = "last" }}
layer.body = "body"
position = {{ scheme = "rope", pairing = "{pairing}" }}
kv.layout = "{layout}"
moe = {{ experts = 4, active = 2, width = 16 }}
axes = {{ s = 2, g = 2, h = 4, h2 = 4, d = 8, dv = 8, e = 4, two = 2, lag = 3, hd = 32, dd = 16, split = {split} }}
block.enter = {{ out = "x * weight('streams', s)", next.sum = "lookup('table', token, h, d)" }}
block.leave = {{ out = "norm(mean(x, s) + linear(carry.sum, hidden))" }}
block.last = {{ out = "x * weight('gain', vocab)" }}
"""
STEPS = [
    "p * sigmoid(q) + sin(position / 3)",
    "norm(p, h, d) + mean(q, h)",
    "norm(p, d, per=h, type='layer', bias=true) * softmax(q, h)",
    "linear(p, h, d, bias=true) + amax(q, d, h)",
    "linear(p, d, over=d) + q",
    "linear(p, d, per=h, bias=true) - q",
    "sum(p * regroup(q, h, h2), h2) / 2",
    "sum(sum(p * regroup(q, h, h2), d) * regroup(p, h, h2), h2) / 4",
    "regroup(cumsum(regroup(p, [h, d], hd), hd), hd, [d, h]) / 4",
    "take(p, h, 3 - index(h)) + spread(slice(q, h, g, start=1), g, h)",
    "sum(linear(p, h, d, per=e, expert=(token + index(two)) % 5), two)",
    "q + sum(weight('map', h, d, hidden) * moe(h0, (token + 2 * index(two)) % 5, softmax(linear(p, two))), hidden)",
    "conv(p, 3, gap={n}, bias=true) + q",
    "past(p, gap={n}, fill=1) + sum(past(q, lag) * weight('taps', lag), lag)",
    "attend(rope(p, d), rope(q, d), p, d, window={window})",
    "attend(p, slice(q, h, g), slice(p, h, g, step=2), d, cap=2, sinks=weight('sinks', h))",
    "attend(join(p, q, dd, over=d), join(take(q, h, 0), take(p, h, 1), dd, over=d), take(q, h, 0), dd)",
    "regroup(recur(p, q / 3, regroup(p, d, dv), d, log_decay=logsigmoid(sum(q, d))), dv, d)",
    "regroup(recur(p, q / 4, regroup(q, d, dv), d, log_decay=-q ** 2, strength=sigmoid(sum(p, d))), dv, d)",
    "looped(p, q)",
]
LOOPED = """
[block.looped]
inputs = ["p", "q"]
scan.peak = "max(prev(peak, -inf) - 0.1, amax(q, h))"
scan.state = "tanh(sigmoid(q) * prev(state, weight('first', d)) + p * peak + mean(prev(other, broadcast(0, h)), h))"
scan.other = "state - p"
out = "state + other"
"""


def draw_spec(draw, steps):
    split = draw.sample(["h", "g", "hd", "d", "h2"], draw.randint(2, 5))
    pairing, layout = draw.choice(["halves", "neighbours"]), draw.choice(["paged", "ring"])
    body = ['h0 = "norm(sum(x, s))"', 'v0 = "linear(h0, h, d)"', 'v1 = "tanh(carry.sum)"']
    blocks = []
    for number, step in enumerate(steps, 2):
        text = step.format(n=draw.randint(1, 3), window=draw.choice(["null", 5]))
        blocks.append(f'[block.step{number}]\ninputs = ["p", "q", "h0"]\nout = "tanh({text})"')
        body.append(f'v{number} = "step{number}(v{number - 1} + v0, v{draw.randrange(number)}, h0)"')
    total = " + ".join(f"v{number}" for number in range(len(steps) + 2))
    body += [f'next.sum = "{total}"', f'out = "x + linear({total}, s, hidden)"']
    return "\n".join([HEAD.format(split=split, pairing=pairing, layout=layout), LOOPED, *blocks, "[block.body]", *body])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 16))])
def test_cached_decoding_equals_one_pass(tmp_path, seed):
    draw, spec = random.Random(seed), tmp_path / "drawn.toml"
    # Every four seeds use each step once.
    steps = random.Random(seed // 4).sample(STEPS, len(STEPS))[seed % 4 :: 4]
    spec.write_text(draw_spec(draw, steps))
    prompts = [[draw.randrange(64) for _ in range(length)] for length in (1, 27)]
    tp = (2, 4, 1, 4)[seed // 4]
    with tomlm.load(spec, random_weights=True, max_step_tokens=8, max_sequences=2, tp=tp) as model:
        completions = model.generate(prompts, max_new_tokens=6, seed=0, temperature=1, logprobs=True)
    compiled = compile_model(spec, CompileOptions(random_weights=True))
    for completion in completions:
        ids = [*completion.prompt_ids, *completion.token_ids]
        one_pass = log_softmax(trace(compiled, ids + [0] * (33 - len(ids)))["logits"], axis=-1)
        expected = one_pass[range(len(ids) - 1), ids[1:]]
        assert np.isfinite(expected).all()
        np.testing.assert_allclose([*completion.prompt_logprobs, *completion.token_logprobs], expected, atol=1e-3)
