"""Drafters that were trained outside tomlm guess well in it only if their taps and positions line up."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tomlm

EXAMPLE = Path(__file__).parents[2] / "examples/train_drafter"


@pytest.mark.full
def test_the_examples_drafters_give_several_tokens_a_round_and_need_their_own_taps(tmp_path, monkeypatch):
    optimised = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    printed = subprocess.check_output([sys.executable, EXAMPLE / "train.py", tmp_path], env=optimised, text=True)
    rates = dict(re.findall(r"(\w+) on sentences: ([\d.]+) tokens a round", printed))
    assert float(rates["dspark"]) >= 2.5
    assert float(rates["eagle3"]) >= 2.5

    config = json.loads((tmp_path / "dspark/config.json").read_text())
    config["aux_hidden_state_layer_ids"] = [0, 0]
    (tmp_path / "dspark/config.json").write_text(json.dumps(config))
    monkeypatch.syspath_prepend(EXAMPLE)
    example = runpy.run_path(str(EXAMPLE / "train.py"))
    with tomlm.load(tmp_path / "target", draft=tmp_path / "dspark") as model:
        prompts = example["unseen_prompts"](example["sentences"])
        completions = [example["complete"](model, prompt, seed) for seed, prompt in enumerate(prompts)]
    assert example["tokens_a_round"](completions) < 2
