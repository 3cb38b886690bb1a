"""The same answer in fewer passes, by drafting. Usage: speculative.py [MODEL [DRAFT]], where DRAFT may be a model."""

import sys

import tomlm

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
draft = sys.argv[2] if len(sys.argv) > 2 else "ngram"
prompt = "Monday: rain and wind. Tuesday: rain and wind. Wednesday: rain and wind. Thursday:"

answers = []
for choice in (None, draft):
    with tomlm.load(name, dtype="float32", draft=choice) as model:
        (completion,) = model.generate([prompt], temperature=0, max_new_tokens=40, ignore_eos=True)
        answers.append(completion.token_ids)

print(completion.text)
print(f"{completion.timings.accepted_tokens} of {len(completion.token_ids)} tokens came from a draft.")
print("The tokens are the same." if answers[0] == answers[1] else "The tokens differ.")
