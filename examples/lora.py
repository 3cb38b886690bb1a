"""A base model and its adapters, answering side by side in one batch. Usage: lora.py MODEL PEFT_FOLDER..."""

import sys
from concurrent.futures import ThreadPoolExecutor

import tomlm

base, *adapters = sys.argv[1:]

with tomlm.load(base) as model, ThreadPoolExecutor() as threads:

    def continue_with(adapter: str | None) -> str:
        (completion,) = model.generate(["Once upon a time"], adapter=adapter, temperature=0, max_new_tokens=24)
        return f"{adapter or 'base'}: {completion.text!r}"

    print(*threads.map(continue_with, [None, *adapters]), sep="\n")
