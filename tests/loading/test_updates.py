"""`model.update_weights`: afterwards, a model is the one that a fresh load of the same weights gives."""

import functools
import json
import shutil
import threading

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tomlm
from tests.support import scratch_folder, tiny_checkpoint, tiny_compiled
from tomlm import TomlmError
from tomlm.compiler.source import Source
from tomlm.compiler.updating import match_updates
from tomlm.core.options import CompileOptions
from tomlm.options import RequestOptions

PROMPT = list(range(3, 43))
SMALL = {"kv_memory": "4MiB", "max_step_tokens": 8, "max_sequences": 1}
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def tensors(name="llama"):
    return load_file(tiny_checkpoint(name) / "model.safetensors")


@functools.cache
def changed(name="llama", only=""):
    """A folder in which the tensors whose names hold `only` are others, and those tensors."""
    old = tensors(name)
    new = {key: np.ascontiguousarray(np.flip(array)) for key, array in old.items() if only in key}
    folder = shutil.copytree(tiny_checkpoint(name), scratch_folder() / "changed")
    save_file(old | new, folder / "model.safetensors")
    return folder, new


def result(model):
    (completion,) = model.generate([PROMPT], max_new_tokens=3, temperature=0, ignore_eos=True, top_logprobs=2)
    return completion.token_ids, completion.top_logprobs


def fresh(folder, **options):
    with tomlm.load(folder, **SMALL, **options) as model:
        return result(model)


@pytest.fixture(scope="module")
def loaded():
    with tomlm.load(tiny_checkpoint(), **SMALL) as model:
        yield model, result(model)


@pytest.fixture
def model(loaded):
    model, before = loaded
    yield model
    model.update_weights(tiny_checkpoint())
    assert result(model) == before


@pytest.mark.parametrize("form", ["params", "checkpoint's tree", "folder", full("orbax")])
def test_each_form_gives_a_fresh_loads_result_with_no_compiling_and_no_old_page(model, loaded, form, tmp_path):
    folder, new = changed()
    update = {"checkpoint's tree": new, "folder": str(folder)}.get(form) or tomlm.as_function(folder)[1]
    if form == "orbax":
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(update_folder := tmp_path / "params", update)
        update = update_folder
    programs = model._frontend.engine.stats().programs
    model.update_weights(update)
    ours = result(model)
    assert model._frontend.engine.stats().programs == programs
    assert ours == fresh(folder) != loaded[1]


@pytest.mark.parametrize(
    ("name", "only", "options"),
    [
        ("llama", "q_proj", {}),
        full("llama", "v_proj", {"quantize": "int4"}),
        full("qwen2", "k_proj", {"dtype": "bfloat16", "tp": 2}),
        full("mixtral", "w3", {"quantize": "int8"}),
    ],
)
def test_one_part_of_a_fused_weight(name, only, options):
    folder, new = changed(name, only)
    with tomlm.load(tiny_checkpoint(name), **SMALL, **options) as model:
        before = result(model)
        model.update_weights(new)
        assert result(model) == fresh(folder, **options) != before


def test_a_running_request_ends_on_its_own_weights_and_a_later_one_has_the_new(model, loaded):
    frontend, began, may_go_on = model._frontend, threading.Event(), threading.Event()
    request = frontend.prepare(PROMPT, RequestOptions.parse(max_new_tokens=3, temperature=0, top_logprobs=2))
    earlier = frontend.submit(request, lambda _: began.set() or may_go_on.wait())
    began.wait()
    update = threading.Thread(target=model.update_weights, args=[changed()[0]])
    update.start()
    while not frontend.engine._thread._inbox:
        update.join(0.01)
    later, cancelled = frontend.submit(request), frontend.submit(request)
    cancelled.cancel()
    may_go_on.set()
    update.join()
    assert earlier.future.result()[0].top_logprobs == loaded[1][1]
    assert later.future.result()[0].top_logprobs == result(model)[1] != loaded[1][1]
    assert cancelled.future.result()[0].finish_reason == "cancelled"


def test_the_callers_arrays_may_change_afterwards(model):
    params = jax.tree.map(np.array, tomlm.as_function(changed()[0])[1])
    model.update_weights(params)
    before = result(model)
    for array in params.values():
        array[...] = 0
    model.update_weights({"embedding.matrix": changed()[1]["model.embed_tokens.weight"]})  # It drops the cached pages.
    assert result(model) == before


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({QUERIES: np.zeros((3, 5), np.float32)}, r"has the shape \[3, 5\]"),
        ({"model.layers.9.mlp.up_proj.weight": np.zeros(2)}, "no weight of the model has this name"),
        ({"step": 3}, "Pass a tree of arrays alone"),
    ],
)
def test_a_tree_that_does_not_fit_changes_nothing(model, loaded, extra, message):
    with pytest.raises(TomlmError, match=message):
        model.update_weights(changed()[1] | extra)
    assert result(model) == loaded[1]


def test_other_mistakes_are_named(model, tmp_path):
    table = changed()[1]["model.embed_tokens.weight"]
    shutil.copytree(tiny_checkpoint(), tmp_path / "other")
    config = json.loads((tmp_path / "other/config.json").read_text())
    (tmp_path / "other/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    for update, message in [
        ({}, "holds none of the model's weights"),
        ({"embedding.matrix": table[1:]}, "Give it"),
        ({"embedding.matrix": table.astype(int)}, "floating-point"),
        ({"embedding.matrix": table, "embeding.matrix": table}, "Did you mean"),
        (tmp_path / "other", "describes another model"),
    ]:
        with pytest.raises(TomlmError, match=message):
            model.update_weights(update)


@pytest.mark.full
def test_offloaded_experts_are_refused_by_name():
    with tomlm.load(tiny_checkpoint("mixtral"), expert_memory=1000, **SMALL) as model:
        with pytest.raises(TomlmError, match="Offloaded experts cannot be updated"):
            model.update_weights(changed("mixtral")[0])
        model.update_weights(changed("mixtral", "q_proj")[1])
        assert result(model) == fresh(changed("mixtral", "q_proj")[0])


def test_a_config_that_changes_only_a_block_outside_the_layers_is_another_model():
    name = "modernbert-decoder"
    compiled = tiny_compiled(name)
    assert match_updates(compiled, Source.of(tiny_checkpoint(name)), CompileOptions())
    with pytest.raises(TomlmError, match="describes another model"):
        match_updates(compiled, Source.of(tiny_checkpoint(name, classifier_activation="tanh")), CompileOptions())
