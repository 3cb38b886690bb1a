"""Pickled weights are never opened, and the command that the refusal prints converts them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tomlm import TomlmError
from tomlm.core.formats.safetensors import SafetensorsStore


def printed_command(folder):
    with pytest.raises(TomlmError, match="only as a pickle") as refusal:
        SafetensorsStore.in_folder(folder)
    return str(refusal.value).splitlines()[-1]


def test_a_pickle_is_refused_with_a_command(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(b"never read")
    assert printed_command(tmp_path).startswith(f"cd {tmp_path} && python -c")


@pytest.mark.full
def test_the_command_converts_shards_with_tied_tensors(tmp_path):
    torch = pytest.importorskip("torch")
    (folder := tmp_path / "a model").mkdir()
    tied = torch.arange(6.0).reshape(2, 3)
    torch.save({"embedding": tied, "head": tied}, folder / "pytorch_model-00001-of-00002.bin")
    torch.save({"transposed": tied.T}, folder / "pytorch_model-00002-of-00002.bin")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(printed_command(folder), shell=True, check=True, env=os.environ | {"PATH": path})
    store = SafetensorsStore.in_folder(folder)
    assert store.headers.keys() == {"embedding", "head", "transposed"}
    np.testing.assert_array_equal(store.read("transposed"), tied.T.numpy())
