"""Every tower against what transformers' processor and model computed, and what a tower's spec may get wrong."""

import json
import shutil

import numpy as np
import pytest

from tests.images.support import checkpoint, complete, golden, open_frontend
from tests.support import GOLDENS
from tomlm import TomlmError
from tomlm.authoring import GoldenMismatch, check_golden
from tomlm.authoring.pictures import draw_picture
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.reader import shipped_towers
from tomlm.compiler.tower import bind_tower_of
from tomlm.core.options import CompileOptions
from tomlm.images.preprocessing import prepare_image
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions

NAMES = sorted(path.stem for path in GOLDENS.glob("towers/*.json"))
QUICK = ("idefics3", "gemma3")
"""With Qwen2-VL's in test_requests.py, these cover tiles, spans that see each other, and positions on three axes."""


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.full) for name in NAMES]
)
def test_a_tower_matches_its_golden(name):
    check_golden(golden(name))


def test_every_tower_has_a_golden_that_reaches_it_and_whose_keys_it_knows():
    assert {name.partition(".")[0] for name in NAMES} == shipped_towers().keys() - {"vit"}
    for name in NAMES:
        recipe = golden(name)
        decoder = bind(find_spec(recipe.config), recipe.config)
        tower = bind_tower_of(Source(recipe.config), decoder, recipe.images.processor)
        assert (tower.body.scope.spec.name, tower.unread_keys) == (name.partition(".")[0], [])


def own_spec(folder, wrapper, tower, in_wrapper="", in_tower=""):
    (folder / "tower.toml").write_text(f'extends = "{tower}"\n{in_tower}\n')
    (folder / "model.toml").write_text(f'extends = "{wrapper}"\ntower = "tower.toml"\n{in_wrapper}\n')
    return folder / "model.toml"


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "wrapper", "in_wrapper", "in_tower"),
    [
        ("qwen2_5_vl", "qwen2_vl", "", "image.windowed_layers = []"),
        ("qwen2_vl", "qwen2_vl", "position.axes = []", ""),
        ("qwen3_vl", "qwen3_vl", "", 'block.tap.out = "0 * linear(gelu(wide), text, bias=true)"'),
        ("gemma3", "gemma3", 'attention.mask = "causal"', ""),
        ("idefics3", "llava", "", "image.resample = 3"),
    ],
)
def test_a_golden_catches_a_mistake(tmp_path, name, wrapper, in_wrapper, in_tower):
    with pytest.raises(GoldenMismatch, match="prompt log-probs are off"):
        check_golden(golden(name), own_spec(tmp_path, wrapper, name, in_wrapper, in_tower))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ('image.text = "[placeholder] * rowz"', r"tower.toml:2: image.text: 'rowz' is not defined"),
        ("image.merg = 2", "tower.toml:2: image.merg"),
        ('attention.mask = "causal"', "keeps no cache"),
        ("axes.text = 7", "gives rows of 7 numbers, and 64 are needed"),
        ('weights.projector.out = "merger.mlp.3"', "has no 'visual.merger.mlp.3'"),
    ],
)
def test_a_fault_in_a_towers_spec_is_named_and_leaves_text_alone(tmp_path, mistake, message):
    spec = own_spec(tmp_path, "qwen2_vl", "qwen2_vl", in_tower=mistake)
    compiled = compile_model(checkpoint("qwen2_vl"), CompileOptions(spec=spec))
    with pytest.raises(TomlmError, match=message):
        compiled.open_tower()


def test_a_processors_files_are_needed_and_a_key_that_is_not_read_is_named(tmp_path, caplog):
    folder = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(TomlmError, match="has no preprocessor_config"):
        compile_model(folder).open_tower()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"do_flip": True}}))
    compile_model(folder).open_tower()
    assert "does not read these keys: processor.do_flip." in caplog.text


def test_steps_can_put_the_whole_picture_first_and_an_odd_picture_is_refused(tmp_path):
    steps = '[{ type = "tile", size = "[16, 16]", whole = "first" }, { type = "resize", size = "[16, 16]" }]'
    spec = own_spec(tmp_path, "llava", "idefics3", in_tower=f"image.steps = {steps}")
    tower = compile_model(checkpoint("idefics3"), CompileOptions(spec=spec)).open_tower().manifest.tower
    picture = draw_picture(16, 32)
    _, left, right = prepare_image(picture, tower).tiles
    assert np.array_equal(np.hstack([left, right]), picture)
    with pytest.raises(TomlmError, match="cut into over 1,024 tiles"):
        prepare_image(picture.resize((20_000, 1)), tower)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2_5_vl", {"tp": 2}),
        ("gemma4.flipped", {"tp": 2}),
        ("idefics3", {"tp": 4}),
        ("gemma3", {"kv_layout": "ring"}),
    ],
)
def test_a_tower_matches_its_golden_under_other_options(name, options):
    check_golden(golden(name), **options)


@pytest.mark.full
def test_a_quantised_model_keeps_its_tower_plain():
    recipe = golden("qwen2_vl")
    with open_frontend(checkpoint("qwen2_vl"), quantize="int8") as frontend:
        (done,) = complete(frontend, recipe.images.chat(), logprobs=True)
    assert 1e-3 < np.abs(np.subtract(done.prompt_logprobs, recipe.prompt_logprobs)).max() < 0.2
    tower = compile_model(checkpoint("qwen2_vl"), CompileOptions(quantize="int8")).open_tower()
    assert {info.encoding for info in tower.manifest.weights.values()} == {"plain", None}


@pytest.mark.full
def test_an_artifact_holds_its_tower_and_reads_it_only_for_an_image(tmp_path):
    recipe, artifact = golden("qwen3_vl"), tmp_path / "artifact"
    small = {"dtype": "float32", "max_step_tokens": 8, "max_sequences": 1, "max_context": 256}
    save_artifact(checkpoint("qwen3_vl"), artifact, LoadOptions.parse(**small), lambda *progress: None)
    for relower in (False, True):
        with open_frontend(artifact, relower=relower) as frontend:
            assert tuple(complete(frontend, recipe.images.chat())[0].token_ids) == recipe.greedy_ids
    (artifact / "tower" / "plan.json").write_text("{}")
    with open_frontend(artifact) as frontend, pytest.raises(TomlmError, match=r"plan\.json was changed"):
        complete(frontend, recipe.images.chat())


@pytest.mark.full
def test_a_span_must_fit_a_step_and_waits_for_room_in_a_batch():
    recipe = golden("gemma3")
    with open_frontend(checkpoint("gemma3"), max_step_tokens=3) as small, pytest.raises(TomlmError, match="one step"):
        complete(small, recipe.images.chat())
    with open_frontend(checkpoint("gemma3"), max_step_tokens=5, max_sequences=4) as frontend:
        *_, done = complete(frontend, "a", "b", "c", recipe.images.chat())
    assert tuple(done.token_ids) == recipe.greedy_ids


@pytest.mark.full
def test_the_cache_gives_way_to_a_tower_that_would_not_fit(monkeypatch):
    recipe = golden("qwen2_vl")
    with open_frontend(checkpoint("qwen2_vl"), max_sequences=4) as frontend:
        engine = frontend.engine
        (before,) = complete(frontend, "Hello")
        pages = engine.stats().pages_total
        # As on a GPU, where the cache has taken all that the text needs no room for.
        monkeypatch.setattr("tomlm.runtime.execute.memory.scratch_bytes", lambda manifest: 0)
        monkeypatch.setattr("tomlm.runtime.execute.memory._activation_bytes_per_token", lambda manifest: 0)
        engine._free_bytes = compile_model(checkpoint("qwen2_vl")).open_tower().manifest.weight_bytes
        done, after = complete(frontend, recipe.images.chat(), "Hello")
        assert 0 < engine.stats().pages_total < pages
    assert (tuple(done.token_ids), after.token_ids) == (recipe.greedy_ids, before.token_ids)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("target", "vision"),
    [
        ("rtx4090", {"model_type": "qwen2_5_vl", "hidden_size": 1280}),
        pytest.param("h100", {"model_type": "qwen2_5_vl", "hidden_size": 1280}, marks=pytest.mark.full),
        pytest.param("h100", {"model_type": "idefics3", "hidden_size": 768}, marks=pytest.mark.full),
        pytest.param("rtx4090", {"model_type": "idefics3", "hidden_size": 768}, marks=pytest.mark.full),
    ],
)
def test_a_tower_of_real_width_compiles_for_a_card_with_our_attention(target, vision):
    from tomlm.core.kernels.cuda.targets import TARGETS
    from tomlm.runtime.execute.placement import Placement
    from tomlm.runtime.execute.tower import lower_tower
    from tomlm.tools.gpu.steps import no_compilation_cache

    sizes = {"depth": 2, "fullatt_block_indexes": [1]}
    if vision["model_type"] == "idefics3":
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 12, "image_size": 364, "patch_size": 14}
    text = {"hidden_size": 1024, "num_hidden_layers": 1, "num_attention_heads": 8, "intermediate_size": 1024}
    config = {"model_type": vision["model_type"], "text_config": text, "vision_config": vision | sizes}
    options = CompileOptions(random_weights=True, dtype="bfloat16", target=target)
    tower = compile_model(Source(config), options).open_tower()
    placement = Placement(tower.manifest, TARGETS[target].mesh(1, 1))
    with no_compilation_cache():
        program = placement.compile(lower_tower(tower, tower.manifest.tower.buckets[0], placement))
    (verdict,) = tower.manifest.attention_kernels["prefill"]
    assert verdict.startswith(("triton", "mosaic"))
    assert verdict.partition(":")[0].split()[0] in program.as_text()
