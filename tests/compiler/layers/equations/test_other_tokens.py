"""Selection, biases, groups and the kernels' recurrences, each against the same mathematics in plainer equations."""

import numpy as np
import pytest
from scipy.special import log_softmax

import tomlm
from tomlm import TomlmError
from tomlm.compiler.lower.trace import trace
from tomlm.compiler.pipeline import compile_model
from tomlm.core.options import CompileOptions

LENGTH = 41
SPEC = """\
format = 1
model = {{ vocab = 64, hidden = 16, layers = 2, context = 64 }}
layer.blocks = ["f"]
kv.layout = "ring"

[axes]
part = 3
g = 2
m = 2
h = 4
d = 8
e = 8
best = 5
w = 3
far = 6
span = 41
other = 41
split = ["g", "m", "h"]

[block.f]
y = "{equation}"
all = "linear(x, g, m, part, d)"
q = "take(all, part, 0)"
k = "take(take(all, part, 1), m, 0)"
v = "regroup(take(take(all, part, 1), m, 1), d, e)"
free = "take(all, part, 2)"
b = "mean(free, m, d)"
pooled = "norm(sum(past(k, w) * softmax(past(b, w, fill=-inf), w), w), d)"
table = "slice(free, d, far)"
rates = "-exp(weight('rates', g, d, e))"
at = "position - 40 + index(span)"
out = "linear(y, hidden)"
{more}

[block.dense]  # Attention to the whole past, with something added to each score.
inputs = ["q", "k", "v", "added", "sink"]
scores = "sum(q * past(k, span), d) / sqrt(size(d)) + added + past(0, span, fill=-inf)"
weights = "exp(scores - logaddexp(logsumexp(max(scores, -1e30), span), sink))"
out = "sum(weights * past(v, span), span)"

[block.among_best]  # A repeated token has the same score in the first layer, and then the earlier one wins.
rivals = "regroup(x, span, other)"
ahead = "rivals > x or (rivals == x and index(other) < index(span))"
out = "0 if sum(ahead, other) < size(best) else -inf"

[block.looped]
inputs = ["q", "k", "v", "log_decay", "strength", "is_delta"]
scan.faded = "exp(log_decay) * prev(state, broadcast(0, g, m, d, e))"
scan.state = "faded + k * (strength * (v - sum(k * faded, d)) if is_delta else v)"
scan.out = "sum(q * state, d)"
"""
EQUALS = {
    "a_bias_that_selects_for_each_kv_head": (
        "attend(q, k, v, d, bias=kept(b), keys=select(kept(b), best))",
        "dense(q, k, v, past(b, span) + among_best(past(b, span, fill=-inf)), -1e9)",
    ),
    "a_bias_and_sinks_for_kv_heads_that_the_queries_do_not_name": (
        "attend(regroup(q, [g, m], h), k, v, d, bias=kept(b), keys=select(kept(b), best), sinks=b)",
        "regroup(dense(q, k, v, past(b, span) + among_best(past(b, span, fill=-inf)), b), [g, m], h)",
    ),
    "a_bias_by_distance_in_a_window_with_sinks_for_each_token": (
        "attend(q, k, v, d, window=9, bias=take(table, far, position - key_position), sinks=mean(free, d))",
        "dense(q, k, v, take(table, far, position - at) if position - at < 9 else -inf, mean(free, d))",
    ),
    "groups_that_straddle_pages": (
        "attend(q, pooled, v, d, every=3, keys=select(sum(q * kept(pooled, every=3), m, d), best))",
        "dense(q, pooled, v, (among_best(sum(q * past(pooled, span), m, d) if at % 3 == 2 and at > 0 else -inf)"
        " if at % 3 == 2 else -inf), -1e9)",
    ),
    "one_softmax_from_two": (
        "attend(q, k, v, d) * sigmoid(logsum(attend(q, k, v, d)) - b)",
        "dense(q, k, v, 0, b)",
    ),
    "an_earlier_layers_cache": (
        "attend(q, k, v, d, bias=kept(b, kv_from=0 if layer else null), kv_from=0 if layer else null)",
        "dense(q, carry.k, carry.v, past(carry.b, span), -1e9) if layer else dense(q, k, v, past(b, span), -1e9)",
    ),
    "a_decay_for_each_key_channel": (
        "recur(q, k / 4, v, d, log_decay=logsigmoid(free), strength=sigmoid(b))",
        "looped(q, k / 4, v, logsigmoid(free), sigmoid(b), true)",
    ),
    "the_selective_scan": (
        "recur(q, k, v, d, log_decay=softplus(v) * rates)",
        "looped(q, k, v, softplus(v) * rates, 0, false)",
    ),
}


def spec_of(folder, equation, more=""):
    path = folder / f"{len(list(folder.iterdir()))}.toml"
    path.write_text(SPEC.format(equation=equation, more=more))
    return path


def compiled(spec):
    return compile_model(spec, CompileOptions(random_weights=True, dtype="float32"))


@pytest.mark.full
@pytest.mark.parametrize(("equation", "plainer"), EQUALS.values(), ids=EQUALS)
def test_chunked_and_cached_on_two_devices_it_equals_plainer_equations(tmp_path, equation, plainer):
    prompts = [np.random.default_rng(0).permutation(64)[:length].tolist() for length in (1, LENGTH - 6)]
    options = {"random_weights": True, "dtype": "float32", "max_step_tokens": 8, "max_sequences": 2, "tp": 2}
    with tomlm.load(spec_of(tmp_path, equation), **options) as model:
        completions = model.generate(prompts, max_new_tokens=6, seed=0, temperature=2, logprobs=True)
    reference = compiled(spec_of(tmp_path, plainer, 'next = { k = "k", v = "v", b = "b" }'))
    for completion in completions:
        ids = [*completion.prompt_ids, *completion.token_ids]
        one_pass = log_softmax(trace(reference, ids + [0] * (LENGTH - len(ids)))["logits"], axis=-1)
        expected = one_pass[range(len(ids) - 1), ids[1:]]
        assert np.isfinite(expected).all()
        np.testing.assert_allclose([*completion.prompt_logprobs, *completion.token_logprobs], expected, atol=1e-3)


def test_groups_take_a_row_for_each_and_their_past_is_a_ring(tmp_path):
    manifest = compiled(spec_of(tmp_path, "attend(q, pooled, v, d, every=4)")).manifest
    layers, kv_heads, key_and_value, float32 = 2, 2, 16, 4
    assert manifest.kv_bytes_per_token == layers * kv_heads * key_and_value * float32 // 4
    assert {(group.layout, group.window) for group in manifest.cache_groups} == {("paged", None), ("ring", 3)}


FAULTS = {
    "q * kept(v)": "cannot run on a value that differs by key",
    "attend(q, kept(k), v, d)": r"attend's k cannot read kept\(...\)",
    "attend(q, k, v, d, keys=select(b, best))": "select needs a score that differs by key",
    "attend(q, k, v, d, keys=select(sum(q * kept(k), d), best))": r"keys may differ by KV head, \[g=2\]",
    "attend(q, k, v, d, keys=select(kept(b, every=2), best, block=w))": "must be a multiple of 2",
    "attend(q, k, v, d, keys=select(kept(b), best, open=inf))": "needs kept",
    "attend(q, k, v, d, bias=kept(b, every=2))": "Match `every`",
    "attend(q, k, v, d, bias=kept(k))": "bias may have the axes of the heads",
    "attend(q, k, v, d, bias=b, mask='full')": "need the causal mask",
    "v * logsum(2 * attend(q, k, v, d))": "logsum takes a result of attend",
    "attend(q, k, v, d, kv_from=1)": "Layer 0 reads the cache of f.y from layer 1, which must come earlier",
    "attend(q, k, v, d, kv_from=0 if layer else null, every=1 + layer)": "Layer 1 reads the cache of f.y",
}


@pytest.mark.parametrize("equation", FAULTS)
def test_a_fault_names_its_cause(tmp_path, equation):
    with pytest.raises(TomlmError, match=FAULTS[equation]):
        compiled(spec_of(tmp_path, equation))
