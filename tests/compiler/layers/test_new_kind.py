"""A new kind of branch needs one module. This one holds a mixer that gates the running mean of its values."""

import tomllib

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest
from scipy.special import expit, log_softmax

import tomlm
from tomlm.authoring.explain import Explanation, Room
from tomlm.authoring.golden import save_checkpoint
from tomlm.authoring.schema import spec_schema
from tomlm.compiler.expr.formulas import apply
from tomlm.compiler.layers.branch import BranchKind, BranchModule, CacheNeed
from tomlm.compiler.layers.branches import BRANCH_KINDS
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.weight import Part
from tomlm.compiler.plan.base import Formula, Size
from tomlm.compiler.plan.branch import BranchPlan
from tomlm.core.options import CompileOptions


class RunningMean(BranchPlan):
    """`out(activation(gate(x)) * m)`, where `m` is the mean of the values so far."""

    width: Size
    """The width of a value."""
    activation: Formula = "sigmoid(x)"
    """A formula of `x`, applied to the gate."""


class RunningMeanModule(BranchModule):
    def __init__(self, plan, site):
        super().__init__(plan, site)
        self.plan = plan
        value, gate = (Part(site.role(role), plan.width, units=plan.width) for role in ("value", "gate"))
        self.project = Linear(site.hidden, value, gate)
        self.out = Linear(plan.width, Part(site.role("out"), site.hidden), input_units=plan.width)

    def cache_needs(self, devices):
        total = jax.ShapeDtypeStruct((devices.units_here(self.plan.width),), jnp.float32)
        return (CacheNeed("state", (total,)),)

    def explain_kernels(self, kernels):
        return {"running sum": "xla"}

    def __call__(self, inputs, step):
        batch, (cache,) = step.batch, inputs.caches
        (totals,), pages = cache.pool, cache.block_table[:, 0]
        values, gate = self.project.by_part(inputs.normed, step)
        counts = jnp.diff(batch.offsets)
        before = jnp.where((batch.lengths > counts)[:, None], totals[pages], 0)
        rows = jnp.arange(len(values))
        is_summed = (batch.owners[None, :] == batch.owners[:, None]) & (rows[None, :] <= rows[:, None])
        sums = before[batch.owners] + is_summed.astype(jnp.float32) @ values
        written = jnp.where(counts > 0, pages, len(totals))
        totals = totals.at[written].set(sums[batch.offsets[1:] - 1], mode="drop")
        means = sums / (batch.slots[:, None] + 1).astype(jnp.float32)
        return self.out(apply(self.plan.activation, x=gate) * means, step), ((totals,),)


ROLES = {"value": "The value map.", "gate": "The gate map.", "out": "The output map."}
KIND = BranchKind("mean", {RunningMean: RunningMeanModule}, ROLES, mixes_tokens=True)

VOCAB, HIDDEN, LAYERS = 40, 16, 2
WIDTHS = {"first": 8, "second": 12}
SPEC = f"""
format = 1
model = {{ vocab = {VOCAB}, hidden = {HIDDEN}, layers = {LAYERS}, context = 64, tied_head = true }}
norm.gain = "none"
layer.blocks = ["mean", "again"]
mean.width = {WIDTHS["first"]}
again = {{ kind = "mean", width = {WIDTHS["second"]}, activation = "tanh", scale = 0.5 }}

[weights]
layers = "layers.{{layer}}."
embedding = "tokens"
mean = {{ value = "first.value", gate = "first.gate", out = "first.out" }}
again = {{ value = "second.value", gate = "second.gate", out = "second.out" }}
"""


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    """In `layers/branches/`, this module would be found by itself."""
    monkeypatch.setitem(BRANCH_KINDS, KIND.name, KIND)


@pytest.fixture
def tensors():
    shapes = {"tokens": (VOCAB, HIDDEN)}
    for layer in range(LAYERS):
        for name, width in WIDTHS.items():
            maps = {"value": (width, HIDDEN), "gate": (width, HIDDEN), "out": (HIDDEN, width)}
            shapes |= {f"layers.{layer}.{name}.{role}": shape for role, shape in maps.items()}
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}


@pytest.fixture
def checkpoint(tmp_path, tensors):
    folder = save_checkpoint(tmp_path, {}, tensors)
    (folder / "tomlm.toml").write_text(SPEC)
    return folder


def reference_logprobs(tensors, ids):
    def normed(x):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-6)

    x = tensors["tokens"][ids].astype(np.float64)
    for layer in range(LAYERS):
        for name, activation, scale in [("first", expit, 1), ("second", np.tanh, 0.5)]:
            value, gate, out = (tensors[f"layers.{layer}.{name}.{role}"] for role in ("value", "gate", "out"))
            means = np.cumsum(normed(x) @ value.T, axis=0) / np.arange(1, len(ids) + 1)[:, None]
            x = x + scale * (activation(normed(x) @ gate.T) * means) @ out.T
    return log_softmax(normed(x) @ tensors["tokens"].T, axis=-1)[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("tp", [1, 2])
def test_chunked_prefill_and_cached_decoding_equal_numpy(checkpoint, tensors, tp):
    prompts = [[5, 9, 3], list(range(1, 20))]
    with tomlm.load(checkpoint, max_step_tokens=8, max_sequences=2, tp=tp, kv_memory="1MiB") as model:
        completions = model.generate(prompts, max_new_tokens=6, seed=0, temperature=1, logprobs=True)
    for done in completions:
        expected = reference_logprobs(tensors, [*done.prompt_ids, *done.token_ids])
        assert len(done.token_ids) == 6
        np.testing.assert_allclose([*done.prompt_logprobs, *done.token_logprobs], expected, atol=1e-4)


def test_explain_shows_its_settings_its_kernels_and_its_state(checkpoint):
    explanation = Explanation(str(checkpoint), CompileOptions(), Room())
    rows = dict(explanation.sections())["Layers 0..1"]
    assert ("mean", "pre_norm=(type=rms, gain=none), width=8") in rows
    assert ("kernel", "running sum: xla") in rows
    assert ("kernel", "again's running sum: xla") in rows
    assert explanation.to_json()["state_bytes_per_sequence"] == LAYERS * sum(WIDTHS.values()) * 4


def test_the_schema_knows_its_keys_and_its_roles():
    schema = jsonschema.Draft202012Validator(spec_schema())
    assert schema.is_valid(tomllib.loads(SPEC))
    for right, wrong in [("mean.width", "mean.widht"), ('kind = "mean", ', ""), ('value = "first', 'valeu = "first')]:
        assert not schema.is_valid(tomllib.loads(SPEC.replace(right, wrong)))


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("mean.width", "mean.widht", "'widht' is not a key of mean. Did you mean 'width'"),
        ("width = 12", "widht = 12", "'widht' is not a key of again. Did you mean 'width'"),
        ("width = 12", "width = 0", "again.width: expected greater than 0"),
        ('value = "second', 'valeu = "second', "no weight has the role 'valeu'. Did you mean 'value'"),
        ('"mean", "again"', '"mean", "agian"', "not 'agian'. Did you mean 'again'"),
        ('kind = "mean"', 'kind = "meen"', "again.kind: expected one of .*, not 'meen'. Did you mean 'mean'"),
        ("mean.width", 'mean.kind = "ffn"\nmean.width', "'mean' is of the kind 'mean'. Give this branch another name"),
        ("again = { kind", '"a.b" = { kind', "a branch's name is made of small letters"),
    ],
)
def test_mistakes_in_its_tables_are_explained(checkpoint, right, wrong, message):
    (checkpoint / "tomlm.toml").write_text(SPEC.replace(right, wrong))
    with pytest.raises(tomlm.TomlmError, match=message):
        tomlm.load(checkpoint)
