import gc
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import pytest
import tokenizers
from flax.traverse_util import unflatten_dict
from safetensors.numpy import load_file

import tomlm
from tests.loading.test_lora import write_adapter
from tests.support import golden, tiny_checkpoint
from tests.support_text import open_frontend, tiny_text_checkpoint, write_tokenizer
from tomlm import TomlmError
from tomlm.core.kernels.checks import first_use
from tomlm.core.kernels.cuda import targets
from tomlm.loading import caches
from tomlm.options import RequestOptions

LLAMA = golden("llama")
EXAMPLES = Path(__file__).parents[2] / "examples"
POOL = {"kv_memory": "16MiB"}


def greedy(model):
    return tuple(model.generate(LLAMA.prompt_ids, max_new_tokens=len(LLAMA.greedy_ids), ignore_eos=True)[0].token_ids)


@pytest.fixture(scope="module")
def tree():
    return unflatten_dict(load_file(tiny_checkpoint() / "model.safetensors"), sep=".")


def test_a_pytree_loads_with_its_config_and_tokenizer_given_apart(tree, tmp_path):
    arrays = jax.tree.map(jax.numpy.asarray, tree)
    frontend = open_frontend(arrays, config=LLAMA.config, tokenizer=write_tokenizer(tmp_path), **POOL)
    assert greedy(tomlm.Model(frontend)) == LLAMA.greedy_ids
    assert frontend.has_chat_template
    assert frontend.manifest.identity.tokenizer


def test_a_checkpoints_defaults_outlast_a_tokenizer_from_elsewhere(tmp_path):
    checkpoint = shutil.copytree(tiny_checkpoint(), tmp_path / "checkpoint")
    tokenizer = write_tokenizer(tmp_path / "tokenizer")
    (checkpoint / "generation_config.json").write_text('{"repetition_penalty": 1.1, "eos_token_id": 7}')
    (tokenizer / "generation_config.json").write_text('{"repetition_penalty": 2}')
    request = open_frontend(checkpoint, tokenizer=tokenizer, **POOL).prepare("a", RequestOptions()).request
    assert request.sampling.repetition_penalty == 1.1
    assert 7 in request.stop_ids


def test_an_orbax_folder_loads_with_a_config_file(tree, tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "step", tree)
    with pytest.raises(TomlmError, match="config"):
        tomlm.load(tmp_path / "step")
    assert greedy(tomlm.load(tmp_path / "step", config=tiny_checkpoint() / "config.json", **POOL)) == LLAMA.greedy_ids


def test_a_spec_file_runs_with_random_weights(tmp_path):
    sizes = "vocab_size = 50\nhidden_size = 32\nintermediate_size = 32\nnum_hidden_layers = 1\nnum_attention_heads = 2"
    (tmp_path / "mine.toml").write_text(f'extends = "llama"\n[config]\n{sizes}')
    with pytest.raises(TomlmError, match="random-weights"):
        tomlm.load(tmp_path / "mine.toml")
    frontend = open_frontend(str(tmp_path / "mine.toml"), random_weights=True, **POOL)
    assert frontend.manifest.vocab_size == 50
    assert len(tomlm.Model(frontend).generate([1, 2], max_new_tokens=1)[0].token_ids) == 1


def test_rows_past_the_tokenizer_are_never_sampled(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({str(digit): digit for digit in range(9)}, []))
    backend.add_special_tokens(["<end>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    model = tomlm.load(tiny_checkpoint(), tokenizer=tmp_path / "tokenizer.json", **POOL)
    [completion] = model.generate("1", max_new_tokens=100, temperature=50, seed=0, ignore_eos=True, logit_bias={12: 99})
    assert set(completion.token_ids) == set(range(10))


def test_slots_come_and_grow_only_for_an_adapter_that_fits(tmp_path):
    for rank in (4, 40):
        write_adapter(tmp_path / str(rank), tiny_checkpoint(), ["q_proj"], rank)
    write_adapter(tmp_path / "boastful", tiny_checkpoint(), ["q_proj"], r=1000)
    frontend = open_frontend(tiny_checkpoint(), **POOL)
    with pytest.raises(TomlmError, match="q_proj"):
        frontend.adapter(tmp_path / "boastful")
    assert frontend.manifest.adapter_slots == 0
    assert frontend.adapter(tmp_path / "4") is frontend.adapter(tmp_path / "4")
    assert (frontend.manifest.adapter_slots, frontend.manifest.adapter_rank) == (4, 32)
    frontend.adapter(tmp_path / "40")
    assert frontend.manifest.adapter_rank == 64
    with pytest.raises(TomlmError, match="adapter_rank=40"):
        open_frontend(tiny_checkpoint(), adapter_rank=8, **POOL).adapter(tmp_path / "40")


def test_a_target_that_this_gpu_cannot_run_is_refused(monkeypatch):
    monkeypatch.setattr(targets, "local_card", lambda: targets.TARGETS["a100"])
    with pytest.raises(TomlmError, match=r"A100.*can't run code for the h100"):
        tomlm.load(tiny_checkpoint(), target="h100")


def test_another_card_of_the_target_s_generation_gets_its_own_kernels_and_checks(monkeypatch):
    here = targets.TARGETS["rtx4090"].card

    def failures(kernels, checks):
        raise RuntimeError(f"checked on the {kernels.card.device_kind}")

    monkeypatch.setattr(targets, "local_card", lambda: here)
    monkeypatch.setattr(first_use, "failures", failures)
    with pytest.raises(RuntimeError, match=f"checked on the {here.device_kind}"):
        tomlm.load(tiny_checkpoint(), target="l4")


def test_a_draft_model_must_share_the_tokenizer():
    with pytest.raises(TomlmError, match="tokenizer differs"):
        tomlm.load(tiny_text_checkpoint(), draft=tiny_checkpoint(), **POOL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantise": "int8"}, "Did you mean 'quantize'"),
        ({"dtype": "float16"}, "one of float32, bfloat16"),
        ({"spec": 3}, "name or a path"),
        ({"target": "h100"}, "no GPU here"),
        ({"kv_memory": "1000TiB"}, "Lower it"),
        ({"kv_memory": 10}, "Raise --kv-memory"),
        ({"draft_quantize": "int8"}, "needs a draft model"),
        ({"tokenizer": EXAMPLES}, "has no tokenizer.json"),
        ({"config": 3}, "config is a dict"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(TomlmError, match=message):
        tomlm.load(tiny_checkpoint(), **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (str(EXAMPLES) + "s", "Did you mean 'examples'"),
        ("./nowhere", "no file or folder"),
        ("nowhere.toml", "no file or folder"),
        ("", "no file or folder"),
        ("/a\0b", "no file or folder"),
        (EXAMPLES, "has no config.json"),
        (EXAMPLES / "python_api.py", "is a file"),
        ({"weight": 1}, "needs config="),
        (None, "not a NoneType"),
    ],
)
def test_bad_models_are_named(model, message):
    with pytest.raises(TomlmError, match=message):
        tomlm.load(model)


def test_too_little_memory_is_found_before_any_weight_is_read():
    huge = {"model_type": "llama", "hidden_size": 2**20, "intermediate_size": 2**20, "num_hidden_layers": 2}
    with pytest.raises(TomlmError, match=r"weights take .* --quantize"):
        tomlm.load({}, config=huge, random_weights=True)


def test_the_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["python_api.py", str(tiny_text_checkpoint())])
    runpy.run_path(str(EXAMPLES / "python_api.py"))
    chat, stream = capsys.readouterr().out.removeprefix("Chat: ").partition("\nGenerate: ")[0].split("\nStream: ")
    assert chat == stream != ""


def test_a_second_start_hits_the_cache_and_a_damaged_one_costs_only_a_compile(tmp_path):
    script = """
import json, sys, jax
from tomlm.loading import caches
hits = []
jax.monitoring.register_event_listener(lambda event: hits.append(event.endswith("/cache_hits")))
jax.jit(lambda x: -x)(1)  # JAX has now seen that there is no cache.
caches.SLOW_COMPILE_SECONDS = 0
caches.keep_compiled_programs()
def start():
    hits.clear()
    jax.clear_caches()
    return [int(jax.jit(lambda x: x * 3)(2)), sum(hits)]
results = [start()]
if "damage" in sys.argv:
    for path in caches.cache_folder().rglob("*-cache"):
        path.write_bytes(b"damaged")
    results.append(start())
print(json.dumps(results))
"""
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}

    def start(*arguments):
        command = [sys.executable, "-P", "-c", script, *arguments]
        return json.loads(subprocess.check_output(command, env=environment | {"TOMLM_CACHE": str(tmp_path)}))

    assert start() == [[6, 0]]
    assert start("damage") == [[6, 1], [6, 0]]


def test_folders_are_apart_by_jaxlib_and_hardware_and_may_be_unusable(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TOMLM_CACHE", str(tmp_path))
    folders = [caches.programs_folder()]
    monkeypatch.setattr("jaxlib.version.__version__", "0.0.1")
    folders.append(caches.programs_folder())
    monkeypatch.setattr("platform.machine", lambda: "another")
    assert len({*folders, caches.programs_folder()}) == 3
    shutil.rmtree(tmp_path)
    tmp_path.write_text("not a folder")
    assert caches.programs_folder() is None
    assert "Set TOMLM_CACHE" in caplog.text


def test_a_model_that_is_dropped_leaves_no_program_behind():
    def programs_after_a_model():
        with tomlm.load(tiny_checkpoint(), max_step_tokens=8, max_sequences=1, **POOL) as model:
            model.generate([[1, 2, 3]], max_new_tokens=2, logprobs=True)
        del model
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    first = programs_after_a_model()
    assert programs_after_a_model() <= first
