"""Seconds and peak memory for a new process to print 16 tokens, when an earlier one has filled the caches."""

import argparse
import functools
import statistics
import sys
from pathlib import Path

from benchmarks.processes import TOMLM, run
from tomlm.loading.hub import fetch
from tomlm.options import DEFAULT_MODEL

PROMPT = "The capital of France is"
FLAGS = ("--raw", "--prompt", PROMPT, "--max-new-tokens", "16", "--ignore-eos", "--temperature", "0")
FORMATS = {"bf16": (), "int8": ("--quantize", "int8"), "int4": ("--quantize", "int4")}
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], use_kernels=False)
inputs = tokenizer(sys.argv[2], return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, min_new_tokens=16, max_new_tokens=16, do_sample=False)[0]))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16"])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="Another checkout, with its kernels built.")
    parser.add_argument("--transformers", action="store_true", help="Time transformers too.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    checkpoint, starts = fetch(DEFAULT_MODEL), {}
    for format in arguments.formats:
        command = [*TOMLM, "run", checkpoint, *FLAGS, *FORMATS[format]]
        starts[f"tomlm, {format}"] = functools.partial(run, command)
        if arguments.against:
            starts[f"The other checkout, {format}"] = functools.partial(run, command, arguments.against)
    if arguments.transformers:
        starts["transformers"] = functools.partial(run, [sys.executable, "-P", "-c", TRANSFORMERS, checkpoint, PROMPT])
    _, *rounds = [{name: start() for name, start in starts.items()} for _ in range(1 + arguments.rounds)]

    print("| Engine | Seconds | Peak MB |\n|---|---|---|")
    for name in starts:
        seconds = statistics.median(runs[name].seconds for runs in rounds)
        print(f"| {name} | {seconds:.2f} | {max(runs[name].peak_megabytes for runs in rounds):,.0f} |")


if __name__ == "__main__":
    main()
