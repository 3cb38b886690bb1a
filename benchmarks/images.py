"""How soon the first token comes after a picture, here and in transformers, side by side on the same cores.

Each time runs from a decoded picture to the first token, so it covers preprocessing, the tower and the prefill. Every
run has a new picture, so that nothing is cached.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import tomlm
from tomlm.authoring.pictures import draw_picture

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this picture?"


def chat(picture: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]}]


def ours(dtype: str, longest_edge: int, folder: Path) -> Callable[[Any], int]:
    (folder / "tower.toml").write_text(f'extends = "idefics3"\nlet.longest = {longest_edge}\n')
    (folder / "model.toml").write_text('extends = "llava"\ntower = "tower.toml"\n')
    model = tomlm.load(MODEL, spec=folder / "model.toml", dtype=dtype, kv_memory="512MiB")
    return lambda picture: model.chat(chat(picture), max_new_tokens=1, temperature=0).token_ids[0]


def theirs(dtype: str, longest_edge: int) -> Callable[[Any], int]:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    processor = transformers.AutoProcessor.from_pretrained(MODEL, size={"longest_edge": longest_edge})
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype, use_kernels=False)

    def first_token(picture: Any) -> int:
        text = processor.apply_chat_template(chat(picture), add_generation_prompt=True)
        inputs = processor(text=text, images=[picture], return_tensors="pt")
        return int(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1])

    return first_token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--longest-edge", type=int, default=2048, help="2048 makes 13 tiles, 1024 makes 5, 512 one.")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        engines = {
            "tomlm": ours(arguments.dtype, arguments.longest_edge, Path(folder)),
            "transformers": theirs(arguments.dtype, arguments.longest_edge),
        }
        seconds: dict[str, list[float]] = {name: [] for name in engines}
        for run in range(1 + arguments.runs):  # The first compiles and warms, and does not count.
            picture = draw_picture(480 - run, 640)
            for name, first_token in engines.items():
                start = time.perf_counter()
                token = first_token(picture)
                seconds[name].append(time.perf_counter() - start)
                print(f"run {run}: {name} gave {token} after {seconds[name][-1]:.2f} s", flush=True)
    here, there = (statistics.median(times[1:]) for times in seconds.values())
    print(f"Median: tomlm {here:.2f} s, transformers {there:.2f} s, ratio {there / here:.2f}")


if __name__ == "__main__":
    main()
