"""Each drafter's logits and confidences, against those of its reference."""

import numpy as np
import pytest

from tests.compiler.drafters.driver import SMALL, drafts_of
from tests.compiler.drafters.goldens import NAMES, STRIDE, expected, target_and_drafter
from tomlm.compiler.pipeline import compile_model
from tomlm.core.options import CompileOptions

QUICK = ("mtp.deepseek_v3", "eagle3", "dspark.rnn")
TOLERANCE = 2e-4


def assert_matches_golden(compiled, name):
    golden = expected(name)
    drafts = drafts_of(compiled, len(golden["best_ids"][0]))
    logits = np.nan_to_num(np.array(golden["logits"], float), nan=-np.inf)
    np.testing.assert_allclose(drafts["logits"][..., ::STRIDE], logits, atol=TOLERANCE)
    assert drafts["logits"].argmax(-1).tolist() == golden["best_ids"]
    assert ("confidence" in drafts) == ("confidence" in golden)
    np.testing.assert_allclose(drafts.get("confidence", 0), golden.get("confidence", 0), atol=TOLERANCE)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=() if each in QUICK else pytest.mark.full) for each in NAMES]
)
def test_a_drafter_matches_its_reference(name):
    target, drafter = target_and_drafter(name)
    assert_matches_golden(compile_model(target, CompileOptions(**SMALL), drafter=drafter), name)
