"""The stages that time other engines, where they are installed."""

import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.card.stages import Result
from benchmarks.card.timing import PROMPT_TOKENS, best_seconds, decode_result, fresh_prompts

Generate = Callable[[list[list[int]]], object]
"""Continues each prompt greedily, by exactly the number of tokens that it was loaded for."""


def decode(engine: str, config: dict[str, Any], batches: list[int], new_tokens: int) -> Iterator[Result]:
    load = {"transformers": _load_transformers, "vllm": _load_vllm}[engine]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        generate = load(folder, max(batches), new_tokens)

        def run(batch: int) -> object:
            return generate(fresh_prompts(batch, PROMPT_TOKENS))

        for batch in batches:
            yield decode_result(batch, new_tokens, best_seconds(functools.partial(run, batch)))


def _load_transformers(folder: str, batch: int, new_tokens: int) -> Generate:
    import torch
    import transformers

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def generate(prompts: list[list[int]]) -> object:
        ids = torch.tensor(prompts, device=model.device)
        return model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache_implementation="static",  # On a GPU this turns on torch.compile, with CUDA graphs.
            do_sample=False,
            max_new_tokens=new_tokens,
            min_new_tokens=new_tokens,
            pad_token_id=0,
        ).tolist()

    return generate


def _load_vllm(folder: str, batch: int, new_tokens: int) -> Generate:
    import vllm

    context = PROMPT_TOKENS + new_tokens
    model = vllm.LLM(folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=context, max_num_seqs=batch)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    return lambda prompts: model.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
