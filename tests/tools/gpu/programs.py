"""Compile steps for a GPU, and look inside the result."""

import json
import math
import re
from pathlib import Path

import pytest

from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.formats.matrix import Matrix
from tomlm.core.options import CompileOptions
from tomlm.tools.gpu.report import pool_on
from tomlm.tools.gpu.steps import bucket_for, compile_step

CONFIGS = Path(__file__).parents[3] / "benchmarks/configs"
LAUNCHES_OUTSIDE_LAYERS = 90
"""The most that the embedding, the head and the sampler take."""
INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?\S+ = (?P<type>.*?) (?P<opcode>[a-z][\w-]*)\(", re.MULTILINE)
FREE = {"parameter", "bitcast", "get-tuple-element", "tuple", "while", "conditional", "call", "opt-barrier"}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def real_config(name, **changes):
    """A change to None removes the key."""
    config = json.loads((CONFIGS / name / "config.json").read_text()) | changes
    return {key: value for key, value in config.items() if value is not None}


def real_model(name, layers=None, target="h100", changes=(), drafter=None, **options):
    config = real_config(name, **dict(changes))
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    return compile_model(Source(config), CompileOptions(random_weights=True, target=target, **options), drafter=drafter)


def step(model, phase, tokens=None, target="h100", drafts=False):
    """The report, and the optimised HLO. By default the step is the largest that the engine would use."""
    pool = pool_on(target, model.manifest)
    bucket = bucket_for(model.manifest, phase, tokens or (pool.max_step_tokens if phase == "prefill" else None))
    report, program = compile_step(model, target, bucket, pool.pages, drafts)
    return report, program.as_text()


def buffers(hlo):
    """The opcode and the dimensions of each array that is written to memory, and not only passed along in a fusion."""
    fused = set(re.findall(r" fusion\(.*? calls=%?([\w.-]+)", hlo))
    for name, body in re.findall(r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL):
        for match in () if name in fused else INSTRUCTION.finditer(body):
            for dimensions in () if match["opcode"] in FREE else re.findall(r"\w\[([\d,]+)\]", match["type"]):
                yield match["opcode"], tuple(int(size) for size in dimensions.split(",") if size != "1")


def weight_copies(model, hlo):
    """Buffers with as many elements as a large matrix, packed or unpacked, or as one expert of a stack."""
    manifest, sizes = model.manifest, set()
    for share in (info.share(manifest.tp, manifest.ep) for info in manifest.weights.values()):
        if isinstance(share, Matrix):
            stored = manifest.kernels.restore().tile(share).values.shape
            sizes |= {math.prod(shape[-rank:]) for shape in (share.shape, stored) for rank in (2, 3)}
    return [
        (opcode, shape)
        for opcode, shape in buffers(hlo)
        # cuBLAS's workspace has one dimension, and activations have a bucket's few rows.
        if len(shape) > 1 and math.prod(shape) in sizes and math.prod(shape) > 2**22 and min(shape[-2:]) > 32
    ]


def largest_constant(hlo):
    found = re.findall(r"\[([\d,]+)\]\S* constant\(", hlo)
    return max((math.prod(map(int, dimensions.split(","))) for dimensions in found), default=1)
