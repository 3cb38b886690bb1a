"""Tiny GGUF files with seeded weights, under the keys and names that llama.cpp's converter writes.

`python -m tests.gguf.files` has llama.cpp run each, and records its log-probs in logprobs.json.
"""

import functools
import json
import math
import zlib
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from tests.support import scratch_folder
from tests.support_text import CHATML, EOS, MARKER_IDS, SPECIAL_IDS, byte_tokenizer

RECORDED = Path(__file__).with_name("logprobs.json")
PROMPT = [*b"GGUF files hold all of a model."]
VOCAB, HIDDEN, WIDTH, HEADS, KV_HEADS, HEAD_DIM, EXPERTS = 256, 64, 96, 4, 2, 16, 4

SIZES = {
    "block_count": 2,
    "context_length": 512,
    "embedding_length": HIDDEN,
    "feed_forward_length": WIDTH,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 500.0,
}
WIDE_HEADS = {"attention.key_length": 32, "attention.value_length": 32}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
ROUTING = {"expert_count": EXPERTS, "expert_used_count": 2}
NARROW = ROUTING | {"expert_feed_forward_length": 32}


def attention(dim=HEAD_DIM, queries=1, biases=(), norms=False):
    shapes = {"q": (queries * HEADS * dim, HIDDEN), "k": (KV_HEADS * dim, HIDDEN), "v": (KV_HEADS * dim, HIDDEN)}
    shapes["output"] = (HIDDEN, HEADS * dim)
    tensors = {f"attn_{role}.weight": shape for role, shape in shapes.items()}
    tensors |= {f"attn_{role}.bias": shapes[role][:1] for role in biases}
    return tensors | ({"attn_q_norm.weight": (dim,), "attn_k_norm.weight": (dim,)} if norms else {})


def ffn(width=WIDTH, ending="", stack=(), biases=False):
    shapes = {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}
    tensors = {f"ffn_{role}{ending}.weight": (*stack, *shape) for role, shape in shapes.items()}
    return tensors | {f"ffn_{role}{ending}.bias": (*stack, shape[0]) for role, shape in shapes.items() if biases}


def experts(width=32, biases=False):
    router = {"ffn_gate_inp.weight": (EXPERTS, HIDDEN)} | ({"ffn_gate_inp.bias": (EXPERTS,)} if biases else {})
    return router | ffn(width, "_exps", (EXPERTS,), biases)


def norms(*names):
    return {f"{name}_norm.weight": (HIDDEN,) for name in ("attn", *names)}


def latent(query_rank, split):
    queries = {"attn_q.weight": (HEADS * 40, HIDDEN)}
    if query_rank:
        queries = {"attn_q_a.weight": (32, HIDDEN), "attn_q_a_norm.weight": (32,), "attn_q_b.weight": (HEADS * 40, 32)}
    up = {"attn_kv_b.weight": (HEADS * (32 + 16), 64)}
    if split:
        up = {"attn_k_b.weight": (HEADS, 64, 32), "attn_v_b.weight": (HEADS, 16, 64)}
    down = {"attn_kv_a_mqa.weight": (64 + 8, HIDDEN), "attn_kv_a_norm.weight": (64,)}
    return norms("ffn") | queries | down | up | {"attn_output.weight": (HIDDEN, HEADS * 16)}


DELTA_RULE = {
    "attn_qkv.weight": (2 * 64 + 192, HIDDEN),
    "attn_gate.weight": (192, HIDDEN),
    "ssm_out.weight": (HIDDEN, 192),
    "ssm_alpha.weight": (6, HIDDEN),
    "ssm_beta.weight": (6, HIDDEN),
    "ssm_conv1d.weight": (2 * 64 + 192, 4),
    "ssm_a": (6,),
    "ssm_dt.bias": (6,),
    "ssm_norm.weight": (32,),
}
HYBRID = WIDE_HEADS | {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 192,
    "full_attention_interval": 2,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
}
DEEPSEEK = NARROW | YARN | {"leading_dense_block_count": 1, "expert_shared_count": 2, "expert_weights_scale": 2.5}
DEEPSEEK |= {"attention.kv_lora_rank": 64, "rope.dimension_count": 8, "rope.scaling.yarn_log_multiplier": 0.0707}
GEMMA = norms("ffn", "post_attention", "post_ffw") | ffn()
GATED_SHARED = experts() | ffn(64, "_shexp") | {"ffn_gate_inp_shexp.weight": (HIDDEN,)}
HEAD = {"output.weight": (VOCAB, HIDDEN)}
PHI = norms("ffn") | {"attn_qkv.weight": (128, HIDDEN), "attn_output.weight": (HIDDEN, HIDDEN)}
PHI |= {"ffn_up.weight": (2 * WIDTH, HIDDEN), "ffn_down.weight": (HIDDEN, WIDTH)}


def hybrid(feed_forward):
    return [norms("post_attention") | mixer | feed_forward for mixer in (DELTA_RULE, attention(32, 2, norms=True))]


# For each case: the architecture, its keys, the tensors of each layer (a list is repeated to fit), and other tensors.
CASES = {
    "llama": ("llama", {"rope.dimension_count": 16}, [norms("ffn") | attention() | ffn()], {}),
    "llama3": ("llama", {}, [norms("ffn") | attention() | ffn()], HEAD | {"rope_freqs.weight": (8,)}),
    "llama_with_biases": (
        "llama",
        {"rope.scaling.type": "linear", "rope.scaling.factor": 2.0},
        [norms("ffn") | attention(biases=("q", "k", "v", "output")) | ffn(biases=True)],
        {},
    ),
    "mistral": ("llama", WIDE_HEADS | {"rope.dimension_count": 32}, [norms("ffn") | attention(32) | ffn()], HEAD),
    "mixtral": ("llama", ROUTING, [norms("ffn") | attention() | experts(WIDTH)], HEAD),
    "qwen2": ("qwen2", YARN, [norms("ffn") | attention(biases="qkv") | ffn()], {}),
    "qwen2moe": (
        "qwen2moe",
        NARROW | {"expert_shared_feed_forward_length": 64},
        [norms("ffn") | attention(biases="qkv") | GATED_SHARED],
        HEAD,
    ),
    "qwen3": ("qwen3", WIDE_HEADS, [norms("ffn") | attention(32, norms=True) | ffn()], HEAD),
    "qwen3moe": ("qwen3moe", WIDE_HEADS | NARROW, [norms("ffn") | attention(32, norms=True) | experts()], HEAD),
    "qwen3vl": (
        "qwen3vl",
        WIDE_HEADS | {"rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 1},
        [norms("ffn") | attention(32, norms=True) | ffn()],
        {},
    ),
    "qwen35": ("qwen35", HYBRID, hybrid(ffn()), {}),
    "qwen35moe": ("qwen35moe", HYBRID | NARROW | {"expert_shared_feed_forward_length": 64}, hybrid(GATED_SHARED), HEAD),
    "gemma": ("gemma", WIDE_HEADS, [norms("ffn") | attention(32) | ffn()], {}),
    "gemma2": (
        "gemma2",
        WIDE_HEADS | {"attention.sliding_window": 8, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        [GEMMA | attention(32)],
        {},
    ),
    "gemma3": (
        "gemma3",
        WIDE_HEADS
        | {"block_count": 6, "attention.sliding_window": 8, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
        [GEMMA | attention(32, norms=True)],
        {},
    ),
    "phi3": (
        "phi3",
        {"rope.dimension_count": 12, "attention.sliding_window": 0}
        | {"rope.scaling.original_context_length": 256, "rope.scaling.attn_factor": 1.2},
        [PHI],
        HEAD | {"rope_factors_long.weight": (6,), "rope_factors_short.weight": (6,)},
    ),
    "gpt-oss": (  # llama.cpp rounds the ends of YaRN's ramp, and the model does not.
        "gpt-oss",
        WIDE_HEADS | NARROW | YARN | {"attention.sliding_window": 8, "rope.scaling.yarn_truncate": True},
        [
            norms("post_attention")
            | attention(32, biases=("q", "k", "v", "output"))
            | {"attn_sinks.weight": (HEADS,)}
            | experts(biases=True)
        ],
        HEAD,
    ),
    "deepseek2_whole": (
        "deepseek2",
        DEEPSEEK
        | {"attention.head_count_kv": HEADS, "attention.key_length": 40, "attention.value_length": 16}
        | {"attention.q_lora_rank": 0},
        [latent(0, False) | ffn(), latent(0, False) | experts() | ffn(64, "_shexp")],
        HEAD,
    ),
    "deepseek2_split": (
        "deepseek2",
        DEEPSEEK
        | {"attention.head_count_kv": 1, "attention.key_length": 72, "attention.value_length": 64}
        | {"attention.key_length_mla": 40, "attention.value_length_mla": 16, "attention.q_lora_rank": 32}
        | {"expert_gating_func": 2, "expert_weights_norm": True, "expert_group_count": 2, "expert_group_used_count": 1},
        [latent(32, True) | ffn(), latent(32, True) | experts() | ffn(64, "_shexp") | {"exp_probs_b.bias": (EXPERTS,)}],
        HEAD,
    ),
}


def draw(name, shape):
    # The legacy generator's stream never changes, so the recorded log-probs stay true.
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)
    if name.endswith("ssm_a"):
        return -np.exp(values - 1)
    if "norm" in name or name.startswith("rope"):
        return np.exp(values / 4)
    return values / np.float32(math.sqrt(shape[-1]) if len(shape) > 1 or "shexp" in name else 2)


def byte_vocabulary():
    ids = byte_tokenizer().get_vocab()
    kinds = dict.fromkeys(SPECIAL_IDS, gguf.TokenType.CONTROL) | dict.fromkeys(MARKER_IDS, gguf.TokenType.USER_DEFINED)
    tokens = sorted(ids, key=ids.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(kinds.get(token, gguf.TokenType.NORMAL)) for token in tokens],
        "tokenizer.ggml.eos_token_id": EOS,
        "tokenizer.chat_template": CHATML,
    }


def contents(case):
    """A case's architecture, metadata and tensors."""
    architecture, keys, layers, others = CASES[case]
    keys = SIZES | keys
    shapes = {"token_embd.weight": (VOCAB, HIDDEN), "output_norm.weight": (HIDDEN,)} | others
    for index in range(keys["block_count"]):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layers[index % len(layers)].items()}
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    return architecture, metadata, {name: draw(name, shape) for name, shape in shapes.items()}


def write(path, architecture, metadata, tensors, kind=Type.F32, **splitting):
    """Matrices are stored as `kind`. A tensor may also be given as its type and its bytes."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in metadata.items():
        plain = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        plain.get(type(value), writer.add_array)(key, value)
    for name, tensor in tensors.items():
        if not isinstance(tensor, tuple):
            fits = tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and "gate_inp" not in name
            tensor = (kind, gguf.quantize(tensor, kind)) if fits else (Type.F32, tensor)
        writer.add_tensor(name, tensor[1], raw_dtype=tensor[0])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_case(path, case="llama", kind=Type.F32, changes=None, **splitting):
    """`changes` sets metadata, and None removes a key."""
    architecture, metadata, tensors = contents(case)
    metadata = metadata | byte_vocabulary() | (changes or {})
    kept = {key: value for key, value in metadata.items() if value is not None}
    return write(path, architecture, kept, tensors, kind, **splitting)


@functools.cache
def tiny_gguf(case="llama", kind=Type.F32):
    """Shared between tests: copy it before you change it."""
    return write_case(scratch_folder() / f"{case}.gguf", case, kind)


def record():
    from tests.gguf import llama_cpp

    lines = []
    for case in CASES:
        architecture, metadata, tensors = contents(case)
        metadata |= {"tokenizer.ggml.model": "none", f"{architecture}.vocab_size": VOCAB}
        path = write(scratch_folder() / "model.gguf", architecture, metadata, tensors)
        lines.append(f'"{case}": {json.dumps(llama_cpp.logprobs(path, PROMPT).round(5).tolist())}')
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
