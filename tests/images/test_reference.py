"""Towers beside transformers itself: the tools for authors, and the real SmolVLM."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from typer.testing import CliRunner

import tomlm
from tests.images.support import checkpoint, golden
from tomlm.authoring.golden import Golden
from tomlm.authoring.pictures import chat_about, draw_picture
from tomlm.cli import app

pytestmark = [pytest.mark.reference, pytest.mark.full]

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_record_makes_a_golden_with_pictures_again(tmp_path):
    CliRunner().invoke(
        app, ["spec", "record", f"{tmp_path}/new.json", "--from=llava", "--images"], catch_exceptions=False
    )
    new, old = Golden.read(tmp_path / "new.json"), golden("llava")
    assert (new.images, new.prompt_ids, new.greedy_ids) == (old.images, old.prompt_ids, old.greedy_ids)


@pytest.mark.parametrize(
    ("in_wrapper", "in_tower", "code", "message"),
    [
        ("", "", 0, "Two pictures against transformers"),
        ("", "position.base = 100.0", 1, "First divergence: the tower"),
        ("position.axes = []", "", 1, "The rows agree"),
        ("", "let.most = 1000", 1, "Look at image.steps"),
    ],
)
def test_verify_says_which_side_of_the_tower_is_wrong(tmp_path, in_wrapper, in_tower, code, message):
    (tmp_path / "tower.toml").write_text(f'extends = "qwen2_vl"\n{in_tower}\n')
    (tmp_path / "model.toml").write_text(f'extends = "qwen2_vl"\ntower = "tower.toml"\n{in_wrapper}\n')
    arguments = ["spec", "verify", str(checkpoint("qwen2_vl")), f"--spec={tmp_path}/model.toml"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert (result.exit_code, message in result.stdout) == (code, True), result.stdout


@pytest.mark.parametrize("name", ["idefics3", "qwen2_vl", "llava.padded", "llava", "mistral3", "gemma4"])
def test_pictures_of_any_shape_get_the_processors_ids(name):
    from tests.images.support import open_frontend
    from tomlm.authoring import image_reference
    from tomlm.options import RequestOptions

    processor = image_reference.load_processor(checkpoint(name))
    sizes = [(1, 1), (7, 90), (90, 7), (16, 16), *np.random.RandomState(0).randint(8, 130, (40, 2)).tolist()]
    with open_frontend(checkpoint(name)) as frontend:
        for size in sizes:
            chat = chat_about([draw_picture(*size)])
            expected = image_reference.model_inputs(processor, chat)["input_ids"][0].tolist()
            assert list(frontend.prepare(chat, RequestOptions.parse()).request.prompt_ids) == expected, size


def sign():
    picture = Image.new("RGBA", (300, 420))
    ImageDraw.Draw(picture).text((30, 150), "STOP", fill="red", font_size=96)
    return picture


@pytest.mark.parametrize(
    ("longest_edge", "pictures"),
    [
        (None, [draw_picture(100, 420)]),
        (1024, [draw_picture(200, 500)]),
        (512, [sign(), draw_picture(64, 48).convert("L")]),
    ],
    ids=["as published", "tiled", "two pictures"],
)
def test_smolvlm_gives_transformers_ids_tokens_and_logprobs(tmp_path, longest_edge, pictures):
    import torch
    import transformers

    torch.set_num_threads(1)  # Its spinning workers crawl on a busy machine.
    spec, sizes = None, {}
    if longest_edge:
        spec, sizes = tmp_path / "model.toml", {"size": {"longest_edge": longest_edge}}
        spec.write_text('extends = "llava"\ntower = "tower.toml"\n')
        (tmp_path / "tower.toml").write_text(f'extends = "idefics3"\nlet.longest = {longest_edge}\n')
    chat, processor = chat_about(pictures), transformers.AutoProcessor.from_pretrained(SMOLVLM, **sizes)
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=pictures, return_tensors="pt")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32, use_kernels=False)
    made = theirs.generate(
        **inputs, max_new_tokens=16, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    ids, logprobs = inputs["input_ids"][0].tolist(), torch.cat(made.logits).double().log_softmax(-1).amax(-1).tolist()

    with tomlm.load(SMOLVLM, spec=spec, dtype="float32", kv_memory="128MiB") as model:
        ours = model.chat(chat, max_new_tokens=16, temperature=0, logprobs=True)
    assert (ours.prompt_ids, ours.token_ids) == (ids, made.sequences[0, len(ids) :].tolist())
    assert ours.token_logprobs == pytest.approx(logprobs, abs=1e-3)


def test_the_example_sees_a_red_circle(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["picture.py"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "picture.py"), run_name="__main__")
    shape, colour, cached = capsys.readouterr().out.lower().splitlines()
    assert "circle" in shape
    assert "red" in colour
    assert int(cached.split()[0]) > 300
