"""Run the main job from an installed package: with its C++ kernels, with no torch, and then offline."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from tomlm.core.kernels.choice import choose_kernels

assert importlib.util.find_spec("torch") is None, "torch was installed"
assert choose_kernels("bfloat16").name != "xla", "the C++ kernels were not built"

command = [Path(sys.executable).with_name("compile-and-run"), "--prompt", "What is the capital of France?", "--json"]
for environment in ({}, {"HF_HUB_OFFLINE": "1"}):
    output = subprocess.check_output([*command, "--max-new-tokens=16", "--temperature=0"], env=os.environ | environment)
    text = json.loads(output)["text"]
    assert "Paris" in text, text
    print(text)
