import pytest

import tomlm
from tomlm.options import DEFAULT_MODEL

pytestmark = pytest.mark.reference


@pytest.mark.parametrize("name", [DEFAULT_MODEL, "openai-community/gpt2", "EleutherAI/pythia-160m"])
def test_greedy_tokens_text_and_logprobs_equal_transformers(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)  # Its spinning workers crawl on a busy machine.
    text, tokenizer = "Explain why the sky is blue, and why sunsets are red.", AutoTokenizer.from_pretrained(name)
    if tokenizer.chat_template:
        prompt = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
    else:
        prompt, ids = text, tokenizer.encode(text)
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    with torch.no_grad():
        [whole] = theirs.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)
        logprobs = (
            theirs(whole[None]).logits[0, :-1].double().log_softmax(-1).gather(-1, whole[1:, None])[:, 0].tolist()
        )
    new = whole[len(ids) :].tolist()

    with tomlm.load(name, dtype="float32", kv_memory="64MiB") as model:
        [ours] = model.generate(prompt, max_new_tokens=32, logprobs=True)
    assert (ours.prompt_ids, ours.token_ids, len(new)) == (ids, new, 32)
    assert ours.text == tokenizer.decode(new, skip_special_tokens=True)
    assert ours.prompt_logprobs + ours.token_logprobs == pytest.approx(logprobs, abs=1e-3)
