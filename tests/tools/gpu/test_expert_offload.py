"""Experts in host memory, compiled for a card that is not here. Nothing runs."""

import re

import pytest

from tests.tools.gpu.programs import real_model, step
from tomlm.tools.gpu.report import target_report

pytestmark = [pytest.mark.cuda, pytest.mark.full]
GIB = 2**30


def test_gpt_oss_120b_fits_an_rtx_4090():
    report = target_report(real_model("gpt-oss-120b", target="rtx4090", expert_memory=8 * GIB), "rtx4090")
    assert report.fits
    assert report.offload.host_bytes > 48 * GIB
    assert report.decode.aliased_bytes >= report.decode.cache_bytes
    # A lone token takes 4 of each layer's 128 experts, and a long prompt takes them all.
    assert report.offload.prefill_floor_seconds == pytest.approx(32 * report.offload.decode_floor_seconds)


def test_a_large_step_holds_two_layers_of_experts_and_copies_one_while_another_runs():
    model = real_model("gpt-oss-120b", layers=5, target="rtx4090", expert_memory=4 * GIB)
    report, hlo = step(model, "prefill", 256, "rtx4090")
    assert report.scratch_bytes < model.manifest.expert_buffer_bytes + GIB // 4
    events = re.findall(r"\[128,\d+,\d+\].* (copy-start|copy-done)\(|(triton_kernel_call)", hlo[hlo.index("ENTRY") :])
    in_flight, overlapped = 0, 0
    for copy, kernel in events:
        in_flight += {"copy-start": 1, "copy-done": -1, "": 0}[copy]
        overlapped += bool(kernel and in_flight)
    assert overlapped >= 4 * 2  # Both products of every layer but the last.


def test_a_small_step_fetches_only_as_many_experts_as_it_has_rows():
    model = real_model("gpt-oss-120b", layers=3, target="rtx4090", expert_memory=4 * GIB)
    report, _ = step(model, "decode", 1, "rtx4090")
    assert report.scratch_bytes < model.manifest.expert_buffer_bytes // 4
