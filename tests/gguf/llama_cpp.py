"""llama.cpp itself, as a reference. Its llama-quantize must be on the PATH, in a bin/ beside include/ and lib/."""

import functools
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.special

from tests.support import scratch_folder

QUANTIZE = shutil.which("llama-quantize")
needed = pytest.mark.skipif(QUANTIZE is None, reason="llama.cpp is not on the PATH")


@functools.cache
def _program():
    prefix, program = Path(QUANTIZE).resolve().parents[1], scratch_folder() / "llama_cpp"
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-Wl,--allow-shlib-undefined"]
    subprocess.run(["c++", Path(__file__).with_suffix(".cc"), "-o", program, *flags, "-lllama"], check=True)
    return program


def _ask(mode, path, lines):
    given = "".join(f"{line}\n" for line in lines)
    done = subprocess.run([_program(), mode, path], input=given, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-1500:]
    return [line.split() for line in done.stdout.splitlines()]


def logprobs(path, ids):
    """The log-prob of each token but the first."""
    (logits,) = _ask("logits", path, [" ".join(map(str, ids))])
    rows = scipy.special.log_softmax(np.array(logits, float).reshape(len(ids), -1), axis=-1)
    return rows[range(len(ids) - 1), ids[1:]]


def tokenize(path, texts):
    return [[int(id) for id in ids] for ids in _ask("tokenize", path, [text.encode().hex() for text in texts])]


def quantize(source, destination, kind):
    subprocess.run([QUANTIZE, source, destination, kind, "1"], check=True, capture_output=True)
    return destination
