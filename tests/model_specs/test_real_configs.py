"""Published models' configs, at their whole size. No weight is made."""

import math

import pytest

from tests.tools.gpu.programs import real_config
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.options import CompileOptions

pytestmark = pytest.mark.full


def manifest_of(name):
    return compile_model(Source(real_config(name)), CompileOptions(random_weights=True, dtype="bfloat16")).manifest


@pytest.mark.reference
@pytest.mark.parametrize("name", ["deepseek-v3.2", "glm-5", "deepseek-v4-flash"])
def test_the_weights_number_what_transformers_stores(name):
    import torch
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**real_config(name, quantization_config=None))
        theirs = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    ours = manifest_of(name).weights
    assert sum(math.prod(info.shape) for info in ours.values()) == sum(each.numel() for each in theirs.values())


def test_deepseek_v4s_cache_grows_by_its_compressed_keys_alone():
    # 21 layers keep a key and an index key for each 4 tokens. In 20 more, a group of 128 takes a row in each page.
    assert manifest_of("deepseek-v4-flash").kv_bytes_per_token == 2 * (21 * (512 + 128) // 4 + 20 * 512 // 16)
