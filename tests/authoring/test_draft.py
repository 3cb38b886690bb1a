import json
import tomllib
from pathlib import Path

import numpy as np

from tests.support import golden
from tomlm.authoring.golden import draw, save_checkpoint
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec


def test_a_renamed_model_gets_a_draft_that_needs_no_edit(spec_command):
    known = golden("gpt_oss")
    config = known.config | {"model_type": "novel"}
    folder = save_checkpoint(Path("novel"), config, draw(known.tensors, 0))
    assert "tomlm spec new" in spec_command("explain", folder).err

    assert spec_command("new", folder, "-o", "novel.toml").status == 0
    assert tomllib.loads(Path("novel.toml").read_text()) == {"extends": "gpt_oss", "model_types": ["novel"]}
    assert bind(find_spec(config, "novel.toml"), config).plan == bind(find_spec(known.config), known.config).plan
    assert spec_command("check", "novel.toml", folder).status == 0
    assert "exists already" in spec_command("new", folder, "-o", "novel.toml").err


def test_a_draft_finds_a_wrapped_decoder_and_lists_what_is_left(spec_command):
    known = golden("llama")
    tensors = {f"text.{name}": tensor for name, tensor in draw(known.tensors, 0).items()}
    tensors |= {f"text.model.layers.{layer}.wobble": np.ones(3, np.float32) for layer in range(2)}
    decoder = known.config | {"wobble_rate": 0.5, "odd\nformat = 7": 1}
    folder = save_checkpoint(Path("novel"), {"model_type": "novel", "text_config": decoder}, tensors)
    draft = spec_command("new", folder).out
    assert tomllib.loads(draft) == {
        "extends": "llama",
        "model_types": ["novel"],
        "wraps": "text_config",
        "weights": {"prefixes": ["text.", "text.model."]},
    }
    assert "#   wobble_rate = 0.5\n" in draft
    assert "#   text.model.layers.{0..1}.wobble [3]\n" in draft


def test_of_specs_that_fit_alike_the_draft_extends_the_plainest(spec_command):
    known = golden("hunyuan_v1_dense")
    tensors = {name: tensor for name, tensor in draw(known.tensors, 0).items() if "y_layernorm" not in name}
    folder = save_checkpoint(Path("novel"), known.config | {"model_type": "novel"}, tensors)
    assert tomllib.loads(spec_command("new", folder).out)["extends"] == "llama"


def test_a_draft_uses_a_part_that_explains_tensors(spec_command):
    known = golden("gpt_oss")
    norms = [
        f"model.layers.{layer}.self_attn.{role}_norm.weight"
        for layer in range(known.config["num_hidden_layers"])
        for role in "qk"
    ]
    tensors = draw(known.tensors, 0) | dict.fromkeys(norms, np.ones(known.config["head_dim"], np.float32))
    folder = save_checkpoint(Path("novel"), known.config | {"model_type": "novel"}, tensors)
    spec_command("new", folder, "-o", "novel.toml")
    draft = tomllib.loads(Path("novel.toml").read_text())
    assert draft == {"extends": "gpt_oss", "use": ["qk_norm"], "model_types": ["novel"]}
    assert spec_command("check", "novel.toml", folder).status == 0


def test_a_hybrid_extends_the_relative_that_refuses_its_new_layers_and_hears_of_inert_keys(spec_command):
    known = golden("mixtral")
    layer_types = ["novel_attention"] + ["full_attention"] * (known.config["num_hidden_layers"] - 1)
    config = known.config | {"model_type": "novel", "layer_types": layer_types, "router_jitter_noise": 0.01}
    tensors = {name.replace("0.self_attn.", "0.lightning."): each for name, each in draw(known.tensors, 0).items()}
    draft = spec_command("new", save_checkpoint(Path("novel"), config, tensors)).out
    assert tomllib.loads(draft)["extends"] == "mixtral"
    assert "`allowed`.\n#   layer_types = " in draft
    assert "output either.\n#   router_jitter_noise = 0.01\n" in draft


def test_a_draft_needs_tensors(spec_command):
    Path("config.json").write_text(json.dumps(golden("llama").config))
    ended = spec_command("new", ".")
    assert ended.status == 2
    assert "needs the tensors' names" in ended.err
