"""Features combine freely: any mix of them gives the tokens of the plain run, or is refused by name.

Some features are meant to change the output, such as an adapter or quantisation, so the plain run has them too. It
lacks those that must change nothing, it reuses no prefix, and it loads any new weights instead of being updated.
"""

import dataclasses
import functools
import itertools
import json
import random
import re
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

import tomlm
from tests.loading.test_lora import write_adapter
from tests.runtime.toy_drafter import always_drafting
from tests.support import golden, scratch_folder
from tests.support_text import open_frontend, write_tokenizer
from tests.tiny_drafters import mtp_tensors, tiny_drafter
from tomlm.authoring.pictures import VOCAB, draw_picture
from tomlm.core.kernels import profile
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions
from tomlm.runtime.execute import memory
from tomlm.runtime.execute.page_transfers import PageTransfers
from tomlm.runtime.schedule.cache.sizing import size_pool
from tomlm.runtime.speculation.costs import StepCost

SEED = 0
MODELS = {
    "llama": "",
    "mixtral": "experts",
    "deepseek_v3": "experts mtp",  # Latent attention.
    "gemma3_text": "windows",
    "mimo_v2_flash": "windows experts mtp",
    "nemotron_h": "experts mtp",  # Attention and recurrent state.
    "mamba2": "state_only",
    "rwkv": "state_only",  # This one and the next four have blocks of equations.
    "mamba": "state_only",
    "jamba": "experts",
    "deepseek_v32": "experts mtp",
    "zaya": "windows",  # It has three experts, which two devices cannot share.
    "towers/qwen2_vl": "tower",  # Positions on three axes.
    "towers/gemma3": "tower windows",  # An image's tokens see each other.
    "towers/qwen3_5.moe": "tower experts mtp",  # Attention and recurrent state.
}
"""The goldens whose tiny models are used, each with what it has that some feature depends on."""
DECODERS = {"towers/qwen2_vl": "qwen2_vl", "towers/gemma3": "gemma3", "towers/qwen3_5.moe": "qwen3_5_moe_text"}
"""The goldens of text alone whose drafters fit those with towers."""

DRAFTERS = ("ngram", "draft_model", "mtp", "eagle3", "dflash", "dspark")
CHOICES = (
    DRAFTERS,
    ("kv_in_memory", "kv_on_disk"),
    ("int8", "int4", "fp8"),
    ("update_from_folder", "update_from_tensors"),
    ("tp", "ep"),
    ("ring", "contiguous"),
    ("artifact", "relowered_artifact"),
    *zip(("image", "adapter", "grammar", "penalties", "n", "int8_cache", "expert_offload", "small_pool")),
)
"""A case has at most one feature of each of these."""
NEEDS = {"image": "tower", "mtp": "mtp", "expert_offload": "experts", "ep": "experts", "ring": "windows"}
CHANGES_OUTPUT = {"int8", "int4", "fp8", "int8_cache", "image", "adapter", "grammar", "penalties", "n"}
REFUSALS = {
    ("expert_offload", "update_from_folder"): "Offloaded experts cannot be updated.* expert_memory",
    ("artifact", "update_from_tensors"): "An artifact does not keep its checkpoint's names",
    ("relowered_artifact", "update_from_tensors"): "An artifact does not keep its checkpoint's names",
    ("mtp", "relowered_artifact"): "artifact was compiled without its drafting layers.* --draft",
    # These two are refused only at some widths, which most of the tiny models have.
    ("int4", "tp"): "--tp 2 would cut through the groups .* quantised",
    ("int8", "tp"): "--tp 2 would cut through the groups .* quantised",
}
"""No drawn case has one of these pairs, which are in alphabetical order. Any other refusal fails its case."""

CONTEXT, STEP_TOKENS, ROWS = 128, 24, 12
SMALL = {"dtype": "float32", "max_context": CONTEXT, "max_step_tokens": STEP_TOKENS, "max_sequences": ROWS}
COMPILE_OPTIONS = {
    **{encoding: {"quantize": encoding} for encoding in ("int8", "int4", "fp8")},
    **{layout: {"kv_layout": layout} for layout in ("ring", "contiguous")},
    "int8_cache": {"kv_dtype": "int8"},
    "expert_offload": {"expert_memory": 1000},
    "tp": {"tp": 2},
    "ep": {"ep": 2},
}
LETTERS = "abc"
"""Replies are biased to these, so that a random drafter is often right, and a reply's text gives its tokens back."""
PATTERN = "(ab|bca|cc)*"
CHANGED_MAPS = re.compile(r"(?!.*vis).*\.(v_proj|kv_b_proj|o_proj|out_proj|down_proj|w2|value)\.weight")
"""The tensors that an adapter adapts. Those of them that are not experts get new weights."""


class Case(NamedTuple):
    model: str
    features: frozenset[str]

    @classmethod
    def of(cls, words):
        model, *features = words.split()
        return cls(model, frozenset(features))

    def __str__(self):
        return "+".join([self.model, *sorted(self.features)])

    def has(self, *features):
        return not self.features.isdisjoint(features)

    @property
    def is_updated(self):
        return self.has("update_from_folder", "update_from_tensors")

    @property
    def plain(self):
        return Case(self.model, self.features & CHANGES_OUTPUT)

    def pairs(self):
        return set(itertools.combinations(sorted({self.model, *self.features}), 2))


def draw_case(draw, model):
    traits = MODELS[model].split()
    features = {draw.choice(choices) for choices in CHOICES if choices is DRAFTERS or draw.random() < 0.5}
    features -= {feature for feature, trait in NEEDS.items() if trait not in traits}
    return Case(model, frozenset(features - ({"int8_cache", "contiguous"} if "state_only" in traits else set())))


def draw_cases(count):
    """Of many draws for each model in turn, keep the one with the most pairs that no earlier case has."""
    draw, cases, seen = random.Random(SEED), [], set()
    for model in itertools.islice(itertools.cycle(MODELS), count):
        drawn = [draw_case(draw, model) for _ in range(30)]
        served = [case for case in drawn if case.pairs().isdisjoint(REFUSALS)]
        cases.append(max(served, key=lambda case: len(case.pairs() - seen)))
        seen |= cases[-1].pairs()
    return cases


class Checkpoint(NamedTuple):
    """A tiny model that reads text, the same with new weights, and an adapter for both."""

    folder: Path
    new_folder: Path
    new_tensors: dict
    adapter: Path


@functools.cache
def checkpoint(model):
    recipe, root = golden(model), scratch_folder()
    folder = recipe.write_checkpoint(root / "old")
    if recipe.images is None:
        write_tokenizer(folder)
    else:  # A grammar needs a token to end on.
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": VOCAB - 1}))
    tensors = load_file(folder / "model.safetensors")
    # As drawn, recurrent state fades within a few tokens, and a wrong snapshot of it would not show.
    tensors |= {name: tensor - 4 for name, tensor in tensors.items() if name.endswith(("A_log", "time_decay"))}
    changed = list(filter(CHANGED_MAPS.fullmatch, tensors))
    write_adapter(root / "adapter", folder, [name.removesuffix(".weight") for name in changed])
    new_tensors = {name: -tensors[name] for name in changed if ".experts." not in name}
    if "mtp" in MODELS[model]:
        tensors |= mtp_tensors(DECODERS.get(model, model))
    save_file(tensors, folder / "model.safetensors")
    new_folder = shutil.copytree(folder, root / "new")
    save_file(tensors | new_tensors, new_folder / "model.safetensors")
    return Checkpoint(folder, new_folder, new_tensors, root / "adapter")


def compile_options(case):
    """The options that an artifact holds."""
    options = SMALL | {name: value for each in case.features for name, value in COMPILE_OPTIONS.get(each, {}).items()}
    for kind in case.features & {"eagle3", "dflash", "dspark"}:
        layers = {"vocab_size": VOCAB} if case.model in DECODERS else None
        options["draft"] = tiny_drafter(kind, DECODERS.get(case.model, case.model), layers)
    return options | ({"draft": "mtp"} if case.has("mtp") else {})


def run_options(case, tmp_path):
    files, options = checkpoint(case.model), {"kv_memory": "8MiB"}
    if case.has("ngram"):
        options["draft"] = "ngram"
    if case.has("draft_model"):
        options["draft"] = files.folder if case.is_updated else files.new_folder
    if case.has("kv_in_memory", "kv_on_disk"):
        options |= {"kv_offload": "32MiB", "kv_offload_dir": tmp_path / "kv" if case.has("kv_on_disk") else None}
    return options


def requests(case, model):
    """The options of each request in a batch, by name.

    One has all of the case's features. For each feature, another differs only in that, and so tempts the prefix cache.
    """
    options = {
        "adapter": ({"adapter": checkpoint(case.model).adapter}, {"adapter": None}),
        "grammar": ({"regex": PATTERN}, {"regex": None}),
        "penalties": ({"frequency_penalty": 6}, {"frequency_penalty": None}),
        "image": ({"image": draw_picture(24, 24)}, {"image": draw_picture(24, 24).rotate(90)}),
    }
    options = {feature: pair for feature, pair in options.items() if case.has(feature)}
    bias = dict.fromkeys(model.tokenize(LETTERS, add_special_tokens=False), 100)
    every = {"max_new_tokens": 30, "temperature": 2, "seed": 1, "top_logprobs": 1, "logit_bias": bias}
    every |= {name: value for own, _ in options.values() for name, value in own.items()}
    twins = {feature: every | other for feature, (_, other) in options.items()}
    return {"greedy": every | {"temperature": 0}, **twins, "all": every | {"n": 2 if case.has("n") else 1}}


def converse(case, model, **options):
    """Two turns of a batch. The second goes on from the first's replies, so it reads the pages that those wrote."""
    batch, marker = requests(case, model), golden(case.model).images.marker if case.has("image") else ""
    prompts = [f"{'Greedily' if name == 'greedy' else 'At random'}, {marker} say some letters: " for name in batch]
    first = model.generate(prompts, per_prompt=list(batch.values()), **options)
    prompts = [f"{prompt}{reply.text} More: " for prompt, reply in zip(prompts, first, strict=False)]
    return first + model.generate(prompts, per_prompt=list(batch.values()), **options)


def logprobs(reply):
    return [logprob for top in reply.top_logprobs for logprob in top.values()]


def plain_replies(case):
    files, plain = checkpoint(case.model), case.plain
    folder = files.new_folder if case.is_updated else files.folder
    with tomlm.load(folder, kv_memory="8MiB", **compile_options(plain)) as model:
        replies = converse(plain, model, logprobs=True)  # A prompt that is scored is run whole.
        first = dict(zip(requests(plain, model), replies, strict=False))
    assert not any(reply.timings.cached_tokens for reply in replies)
    for feature in first.keys() & case.features:
        assert logprobs(first[feature]) != pytest.approx(logprobs(first["all"]), abs=0.01), f"{feature} did nothing"
    return replies


def assert_same(replies, expected):
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    for reply, other in zip(replies, expected, strict=True):
        assert logprobs(reply) == pytest.approx(logprobs(other), abs=1e-3)


def small_pool(manifest, budget):
    """Pages for one sequence of the greatest length, and windows or state for three."""
    pages = tuple(group.pages_for(CONTEXT) * (3 if group.is_bounded else 1) for group in manifest.cache_groups)
    return dataclasses.replace(size_pool(manifest, budget), pages=pages)


def open_case(case, tmp_path):
    source, options = checkpoint(case.model).folder, compile_options(case)
    if case.has("artifact", "relowered_artifact"):
        stored, options = (options, {}) if case.has("artifact") else (compile_options(case.plain), options)
        save_artifact(source, tmp_path / "artifact", LoadOptions.parse(kv_memory="8MiB", **stored), lambda *_: None)
        source = tmp_path / "artifact"
    frontend = open_frontend(source, **options | run_options(case, tmp_path))
    speculator = frontend.engine._loop.speculator
    if case.has("ngram", "draft_model"):  # With a tiny model, drafting would seldom pay.
        speculator._cost = StepCost(1, 0)
        speculator.drafter.cost = speculator.drafter.cost and StepCost(0, 0)
    elif speculator is not None:
        always_drafting(speculator)
    return frontend


def update(case, frontend):
    files = checkpoint(case.model)
    frontend.update_weights(files.new_folder if case.has("update_from_folder") else files.new_tensors)


def features_that_acted(case, engine, replies, pages_were_filled):
    stats, manifest = engine.stats(), engine.manifest
    cached = {array.dtype for group in manifest.cache_groups for array in group.arrays}
    signs = {
        **dict.fromkeys(DRAFTERS, stats.drafted_tokens > stats.accepted_tokens > 0),
        **dict.fromkeys(("kv_in_memory", "kv_on_disk"), pages_were_filled),
        **{info.encoding: True for name, info in manifest.weights.items() if name.startswith("layers.")},
        **{group.layout: True for group in manifest.cache_groups},
        "int8_cache": "int8" in cached,
        "expert_offload": manifest.bytes_residing("disk") > 0,
        "tp": manifest.tp > 1,
        "ep": manifest.ep > 1,
        "n": replies[-1].prompt_ids == replies[-2].prompt_ids and replies[-1].text != replies[-2].text,
        # With no paged group, a sequence takes all of its pages at the start, and so it waits instead.
        "small_pool": stats.preemptions > 0 or all(group.layout != "paged" for group in manifest.cache_groups),
    }
    return {feature: signs[feature] for feature in case.features & (signs.keys() | COMPILE_OPTIONS.keys())}


@pytest.fixture(autouse=True)
def _few_programs_and_own_cache_folder(monkeypatch, tmp_path):
    one_bucket_each = dataclasses.replace(profile.CPU, prefill_buckets=(STEP_TOKENS,), decode_buckets=(ROWS,))
    monkeypatch.setattr(profile, "CPU", one_bucket_each)
    monkeypatch.setenv("TOMLM_CACHE", str(tmp_path / "cache"))


ALWAYS = [
    "towers/qwen2_vl image ngram",
    "mixtral adapter expert_offload kv_in_memory small_pool",
    "rwkv int8 kv_on_disk update_from_tensors",
]
"""Images with drafting, offload with adapters, equations with quantised weights, and live weights with a disk cache."""
AIMED = [
    "towers/qwen3_5.moe image mtp kv_on_disk update_from_folder small_pool n",
    "mamba int4 tp adapter draft_model kv_on_disk update_from_folder relowered_artifact",
]


@pytest.mark.parametrize(
    "case",
    [
        *map(Case.of, ALWAYS),
        *(pytest.param(case, marks=pytest.mark.full) for case in (*map(Case.of, AIMED), *draw_cases(len(MODELS)))),
    ],
    ids=str,
)
def test_features_together_give_the_tokens_of_the_plain_run(case, tmp_path, monkeypatch):
    expected = plain_replies(case)
    if case.has("small_pool", "kv_in_memory"):  # Only pages that are evicted go to memory.
        monkeypatch.setattr(memory, "size_pool", small_pool)
    fill = mock.create_autospec(PageTransfers.fill, side_effect=PageTransfers.fill)
    monkeypatch.setattr(PageTransfers, "fill", fill)

    with open_case(case, tmp_path) as frontend:
        model = tomlm.Model(frontend)
        if case.is_updated:  # The caches first fill with pages that the update makes wrong.
            assert logprobs(converse(case, model)[0]) != pytest.approx(logprobs(expected[0]), abs=0.01)
            update(case, frontend)
        assert_same(replies := converse(case, model), expected)
        if case.has("kv_in_memory", "kv_on_disk"):
            if case.has("kv_on_disk"):  # This leaves the pages in the folder alone, as a restart does.
                frontend.engine.update_weights({})
            fill.reset_mock()
            assert_same(converse(case, model), expected)
        acted = features_that_acted(case, frontend.engine, replies, fill.called)
    assert all(acted.values()), acted


@pytest.mark.full
@pytest.mark.parametrize(("features", "message"), REFUSALS.items(), ids=["+".join(pair) for pair in REFUSALS])
def test_features_that_cannot_work_together_are_refused_by_name(features, message, tmp_path):
    case = Case("nemotron_h", frozenset(features))
    with pytest.raises(tomlm.TomlmError, match=message), open_case(case, tmp_path) as frontend:
        update(case, frontend)
