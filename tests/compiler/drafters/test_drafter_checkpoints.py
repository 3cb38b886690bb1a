"""Drafters as they are published: their formats, what they share with their target, and what is refused."""

import json
import shutil

import numpy as np
import pytest

from tests.compiler.drafters.driver import SMALL, drafts_of
from tests.compiler.drafters.test_drafter_goldens import assert_matches_golden
from tests.support import golden, tiny_checkpoint
from tests.tiny_drafters import BLOCK, drafter_config, drafter_tensors, tiny_drafter, tiny_with_mtp
from tomlm import TomlmError
from tomlm.authoring.golden import draw, save_checkpoint
from tomlm.compiler.pipeline import compile_model, is_drafter, relower
from tomlm.compiler.source import Source
from tomlm.core.contract.drafter import DRAFT_BEGIN, DRAFT_STEP
from tomlm.core.options import CompileOptions

full = pytest.mark.full
LLAMA = draw(golden("llama").tensors, golden("llama").seed)
TABLES = {"embed_tokens.weight": LLAMA["model.embed_tokens.weight"], "lm_head.weight": LLAMA["lm_head.weight"]}


def compiled_with(drafter, target=None, draft_quantize=None, **options):
    chosen = CompileOptions(**SMALL | options)
    return compile_model(target or tiny_checkpoint(), chosen, drafter=drafter, draft_quantize=draft_quantize)


def in_authors_format(kind, keys, prefix="layers.0.", tensors=()):
    """The tiny drafter with a flat config, in which `keys` take the place of the `speculators` package's."""
    config = drafter_config(kind)
    stored = {name.replace("layers.0.", prefix): array for name, array in drafter_tensors(config).items()}
    return Source(config["transformer_layer_config"] | keys, stored | dict(tensors))


def recording(name=None, architectures=()):
    verifier = {"name_or_path": name, "architectures": list(architectures)}
    return tiny_drafter("dflash", speculators_config={"verifier": verifier})


BLOCK_KEYS = {"num_target_layers": 2, "block_size": BLOCK}
TAPS = {"target_layer_ids": [0, 1], "mask_token_id": 5}
EAGLE_KEYS = {"draft_vocab_size": 192, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1, 0, 1]}}
AUTHORS = {
    "eagle3": ("eagle3", {"architectures": ["LlamaForCausalLM"], **EAGLE_KEYS}, "midlayer."),
    "dflash": ("dflash", {"architectures": ["DFlashDraftModel"], **BLOCK_KEYS, "dflash_config": TAPS}),
    "dspark": (
        *("dspark", {"architectures": ["Qwen3DSparkModel"], **BLOCK_KEYS, **TAPS, "markov_rank": 16}),
        *("layers.0.", TABLES),
    ),
}


@pytest.mark.parametrize("kind", AUTHORS)
def test_the_authors_format_gives_the_plan_and_the_weights_of_speculators(kind, caplog):
    theirs, usual = compiled_with(in_authors_format(*AUTHORS[kind])), compiled_with(tiny_drafter(kind))
    plans = [json.loads(each.plan)["drafter"] for each in (theirs, usual)]
    for plan in plans:
        del plan["identity"], plan["settings"]["target"], plan["settings"]["tokens"]
    assert plans[0] == plans[1]
    assert theirs.manifest.weights == usual.manifest.weights
    name = "drafter.layers.0.ffn.mlp.down.matrix"
    assert np.array_equal(theirs.read_weight(name).to_numpy(), usual.read_weight(name).to_numpy())
    assert "does not read" not in caplog.text


def test_eagle3_taps_three_depths_unless_it_says():
    target = Source(golden("llama").config | {"num_hidden_layers": 8})
    drafter = in_authors_format("eagle3", {"draft_vocab_size": 192})
    info = compiled_with(drafter, target, random_weights=True).manifest.drafter
    assert info.taps == ("layers.1", "layers.3", "layers.4")


def test_only_a_table_that_differs_from_the_targets_is_loaded():
    tables = TABLES | {"lm_head.weight": -TABLES["lm_head.weight"]}
    weights = compiled_with(in_authors_format(*AUTHORS["dflash"], tensors=tables)).manifest.weights
    assert "drafter.head.matrix" in weights
    assert "drafter.embedding.matrix" not in weights


def test_mtp_layers_cost_nothing_unless_asked_for():
    plain, with_layers = (
        compiled_with(None, each).manifest for each in (tiny_checkpoint("glm4_moe"), tiny_with_mtp("glm4_moe"))
    )
    assert with_layers.model_copy(update={"identity": plain.identity}) == plain


def test_costs_count_only_the_experts_that_a_token_reads():
    manifest = compiled_with("mtp", tiny_with_mtp()).manifest
    sizes = {name: info.nbytes for name, info in manifest.weights.items() if name.startswith(("drafter.", "head."))}
    experts = 8 * 3 * 32 * 64 * 4
    assert manifest.drafter.costs[DRAFT_STEP].weight_bytes == sum(sizes.values()) - experts * 6 // 8
    assert manifest.drafter.costs[DRAFT_BEGIN].weight_bytes == 0


REFUSALS = {
    "hidden states of size 32": lambda: tiny_drafter("eagle3", layers={"hidden_size": 32}),
    "vocabulary has 320 tokens": lambda: tiny_drafter("eagle3", layers={"vocab_size": 320}),
    "after 5 layers": lambda: tiny_drafter("dflash", aux_hidden_state_layer_ids=[1, 5]),
    "target has 36 layers": lambda: tiny_drafter("dflash", num_target_layers=36),
    "mask token 256": lambda: tiny_drafter("dflash", mask_token_id=256),
    "mask_id: it is required": lambda: tiny_drafter("dflash", mask_token_id=None),
    "none of eagle3, dflash and dspark": lambda: Source({"speculators_model_type": "peagle"}),
    "DFlash 2": lambda: Source({"architectures": ["DFlash2DraftModel"], "dflash_config": {}}),
    "distinct ids from 0 to 255": lambda: in_authors_format(*AUTHORS["eagle3"], {"d2t": np.full(192, 100)}),
    "extra: the spec does not use": lambda: in_authors_format(*AUTHORS["dflash"], tensors={"extra": np.zeros(2)}),
    "does not serve the spec 'llama'": lambda: "mtp",
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_drafter_that_does_not_fit_is_refused_by_name(message):
    with pytest.raises(TomlmError, match=message):
        compiled_with(REFUSALS[message]())


@pytest.mark.parametrize(("target", "message"), [("glm4_moe", "saved without"), ("inkling_text", "recurrent state")])
def test_mtp_is_refused_where_there_is_none_to_use(target, message):
    with pytest.raises(TomlmError, match=message):
        compiled_with("mtp", tiny_checkpoint(target))


def test_a_drafter_with_another_tokenizer_is_refused(tmp_path):
    for name, folder in (("target", tiny_checkpoint()), ("drafter", tiny_drafter("dflash"))):
        (shutil.copytree(folder, tmp_path / name) / "vocab.json").write_text(json.dumps({name: 0}))
    with pytest.raises(TomlmError, match="its tokenizer differs"):
        compiled_with(tmp_path / "drafter", tmp_path / "target")


def test_a_recorded_target_counts_only_where_the_model_contradicts_it(tmp_path, caplog):
    config = golden("llama").config | {"architectures": ["LlamaForCausalLM"]}
    from_hub = save_checkpoint(tmp_path / "models--maker--Tiny-8B-FP8/snapshots/b4", config, LLAMA)
    assert compiled_with(recording("owner/tiny-8b", ["LlamaForCausalLM"]), from_hub).manifest.drafter
    assert "trained for" not in caplog.text
    assert compiled_with(recording("owner/Tiny-4B"), tiny_checkpoint()).manifest.drafter
    assert "trained for owner/Tiny-4B" in caplog.text
    with pytest.raises(TomlmError, match="trained for owner/Tiny-4B, and the model is maker/Tiny-8B-FP8"):
        compiled_with(recording("owner/Tiny-4B"), from_hub)
    with pytest.raises(TomlmError, match="trained for a Qwen3ForCausalLM, and the model is a LlamaForCausalLM"):
        compiled_with(recording(architectures=["Qwen3ForCausalLM"]), from_hub)


def test_a_placeholder_for_the_targets_architecture_passes_only_with_the_right_name(tmp_path):
    config = golden("llama").config | {"architectures": ["MimicForCausalLM"]}
    target = save_checkpoint(tmp_path / "Tiny-8B", config, LLAMA)
    assert compiled_with(recording("owner/Tiny-8B", ["LlamaForCausalLM"]), target).manifest.drafter
    for name, architecture in (("owner/Other-8B", "LlamaForCausalLM"), ("owner/Tiny-8B", "Qwen3ForCausalLM")):
        with pytest.raises(TomlmError, match=f"trained for a {architecture}"):
            compiled_with(recording(name, [architecture]), target)


def test_a_drafter_is_told_from_a_model_and_cannot_run_alone():
    assert [is_drafter(each) for each in (tiny_drafter(), tiny_checkpoint(), tiny_with_mtp())] == [True, False, False]
    with pytest.raises(TomlmError, match="is a drafter"):
        compile_model(tiny_drafter())


def test_a_users_spec_serves_beside_the_weights_or_for_the_targets_own_layers(tmp_path):
    folder = shutil.copytree(tiny_drafter("eagle3"), tmp_path / "drafter")
    (folder / "tomlm.toml").write_text('extends = "eagle3"\n[drafter]\ntokens = 5')
    assert compiled_with(folder).manifest.drafter.usual_tokens == 5
    (spec := tmp_path / "mine.toml").write_text('extends = "mtp"\n[drafter]\ntaps = ["=target.layers"]')
    assert is_drafter(spec)
    assert compiled_with(spec, tiny_with_mtp()).manifest.drafter.taps == ("layers.3",)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('[drafter]\nfuse = "fuze"', r"tomlm.toml:3: drafter.fuse: there is no \[block.fuze\]"),
        ("[drafter]\ntaps = []", "drafter.taps"),
        ("[drafter]\ntapz = [1]", "drafter.tapz"),
        ('[model]\nenter = "=null"', "no earlier block hands on 'embedding'"),
        ('[block.paired]\nboth = "stack(past(embedding), state, pair)"', "no recurrent state"),
    ],
)
def test_a_fault_in_a_drafters_spec_is_named(tmp_path, lines, message):
    folder = shutil.copytree(tiny_drafter("eagle3"), tmp_path / "drafter")
    (folder / "tomlm.toml").write_text(f'extends = "eagle3"\n{lines}')
    with pytest.raises(TomlmError, match=message):
        compiled_with(folder)


@full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("eagle3", {"tp": 2}),
        ("dspark", {"tp": 4, "kv_layout": "ring"}),
        ("mtp.deepseek_v3", {"tp": 2, "ep": 2}),
    ],
)
def test_a_drafter_that_is_lowered_again_for_other_devices_matches_its_reference(name, options):
    first = compiled_with("mtp", tiny_with_mtp()) if "mtp" in name else compiled_with(tiny_drafter(name))
    assert_matches_golden(
        relower(first.plan, first.manifest, first.read_weight, CompileOptions(**SMALL | options)), name
    )


@full
def test_a_compiled_model_takes_another_drafter():
    first = compiled_with(tiny_drafter("eagle3"))
    again = relower(first.plan, first.manifest, first.read_weight, CompileOptions(**SMALL), tiny_drafter("dflash"))
    assert_matches_golden(again, "dflash")


@full
def test_a_quantised_drafter_stays_near_the_plain_one():
    plain, packed = (compiled_with(tiny_drafter("dspark"), draft_quantize=each) for each in (None, "int8"))
    rounded = {name for name, info in packed.manifest.weights.items() if info.encoding == "int8"}
    assert "drafter.layers.0.ffn.mlp.down.matrix" in rounded
    assert all(name.startswith("drafter.") for name in rounded)
    error = np.abs(drafts_of(packed, 3)["logits"] - drafts_of(plain, 3)["logits"]).max()
    assert 0 < error < 0.2
