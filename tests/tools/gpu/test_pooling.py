"""Encoders, at their real head sizes, compiled for cards that are not there."""

import pytest

from tests.support_pooling import pooling_golden
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.options import CompileOptions
from tomlm.tools.gpu.report import pooling_report

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("name", "head_dim", "target", "backend"),
    [
        ("bert.reranker", 32, "rtx4090", "triton"),
        pytest.param("bert.reranker", 32, "h100", "triton", marks=pytest.mark.full),
        pytest.param("modernbert", 64, "h100", "mosaic", marks=pytest.mark.full),
        pytest.param("mpnet", 64, "h100", "triton", marks=pytest.mark.full),
        pytest.param("mpnet", 80, "rtx4090", "triton", marks=pytest.mark.full),
    ],
)
def test_an_encoder_compiles_with_our_attention(name, head_dim, target, backend):
    config = pooling_golden(name).config | {"hidden_size": 2 * head_dim, "num_attention_heads": 2}
    options = CompileOptions(random_weights=True, dtype="bfloat16", target=target, max_step_tokens=256, max_sequences=8)
    model = compile_model(Source(config), options)
    assert {kernel.partition(":")[0] for kernel in model.manifest.attention_kernels["pool"]} == {backend}
    report = pooling_report(model, target, context=128)
    assert (report.fits, report.step.tokens) == (True, 256)
