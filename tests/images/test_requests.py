"""Images on the request path: batches, caches and refusals, and each way in which a user can send one."""

import base64
import json
import subprocess
import sys

import anthropic
import openai
import pytest
from typer.testing import CliRunner

from tests.images.support import checkpoint, complete, data_url, encoded, golden, open_frontend, shared_frontend
from tests.runtime.toy_drafter import always_drafting
from tests.serve.http.loopback import serving
from tests.tiny_drafters import tiny_drafter
from tomlm import Model, TomlmError
from tomlm.authoring.pictures import chat_about, draw_picture
from tomlm.chat.style import ChatStyle
from tomlm.cli import app
from tomlm.frontend import Frontend
from tomlm.options import RequestOptions
from tomlm.serve.protocol.service import Service
from tomlm.text.template import ChatTemplate

PICTURE, QUESTION = draw_picture(24, 24), "What is it?"


@pytest.fixture
def frontend():
    return shared_frontend()


@pytest.fixture(scope="module")
def answer():
    """What the model says of the picture, which is not what it says of another."""
    frontend = shared_frontend()
    question = [{"role": "user", "content": QUESTION}]
    said, other = (complete(frontend, question, image=each)[0] for each in (PICTURE, PICTURE.rotate(90)))
    assert said.text != other.text
    return said


def test_images_and_text_share_a_batch(frontend):
    recipe = golden("qwen2_vl")
    (alone,) = complete(frontend, "Hello there")
    first, text, second = complete(frontend, recipe.images.chat(), "Hello there", recipe.images.chat(), logprobs=True)
    assert text.token_ids == alone.token_ids
    for done in (first, second):
        assert (tuple(done.prompt_ids), tuple(done.token_ids)) == (recipe.prompt_ids, recipe.greedy_ids)
        expected = recipe.prompt_logprobs + recipe.greedy_logprobs
        assert done.prompt_logprobs + done.token_logprobs == pytest.approx(expected, abs=1e-3)


def test_pages_are_shared_only_by_the_same_image_and_the_tower_runs_once_for_it(frontend):
    picture = draw_picture(40, 48)
    changed = picture.copy()
    changed.putpixel((47, 39), (0, 0, 0))
    (first,) = complete(frontend, chat_about([picture]))
    tiles = frontend.engine.tower.tiles_run
    (again,) = complete(frontend, chat_about([picture]))
    (moved,) = complete(frontend, chat_about([picture]), system="Be brief.")
    assert (again.token_ids, again.timings.cached_tokens, moved.timings.cached_tokens) == (first.token_ids, 48, 0)
    assert frontend.engine.tower.tiles_run == tiles
    assert complete(frontend, chat_about([changed]))[0].timings.cached_tokens == 0
    assert complete(frontend, first.prompt_ids)[0].timings.cached_tokens == 0  # The placeholders with no image.


def test_a_raw_prompt_says_where_its_image_goes(frontend, answer):
    (done,) = complete(frontend, f"<|image_pad|>{QUESTION}\n", image=PICTURE)
    assert done.token_ids == answer.token_ids


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [{"kv_memory": "160KiB", "max_sequences": 2}, {"draft": "ngram", "max_sequences": 8}]
)
def test_preemption_and_drafting_change_no_token(frontend, options):
    chats = [chat_about([draw_picture(40, 48 + index)]) for index in range(2)]
    expected = [done.token_ids for done in complete(frontend, *chats, max_new_tokens=70)]
    with open_frontend(checkpoint("qwen2_vl"), **options) as other:
        assert [done.token_ids for done in complete(other, *chats, max_new_tokens=70)] == expected
        stats = other.engine.stats()
    assert stats.drafted_tokens if "draft" in options else stats.preemptions


@pytest.mark.full
def test_a_drafter_that_reads_hidden_states_changes_no_token(frontend):
    chat, request = chat_about([PICTURE]), {"max_new_tokens": 30, "temperature": 3, "seed": 1, "ignore_eos": True}
    draft = tiny_drafter("eagle3", "qwen2_vl", layers={"vocab_size": frontend.engine.manifest.vocab_size})
    with open_frontend(checkpoint("qwen2_vl"), draft=draft, max_sequences=8) as other:
        always_drafting(other.engine._loop.speculator)
        (done,) = complete(other, chat, **request)
    assert done.token_ids == complete(frontend, chat, **request)[0].token_ids
    assert done.timings.accepted_tokens > 0


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ([{"type": "video", "video": "clip.mp4"}], {}, "holds video"),
        ([{"type": "input_audio", "input_audio": {}}], {}, "holds audio"),
        ([{"type": "image"}], {}, "holds no image"),
        ("Two <|image_pad|>", {"image": PICTURE}, "stands for an image"),
        ("Hi", {"image": [PICTURE] * 65}, "limit is 64"),
        ("Hi", {"image": [PICTURE] * 30, "crop_prompt": True}, "crop_prompt can't cut images"),
        ("Hi", {"image": [PICTURE] * 64}, "far exceed the context"),
    ],
)
def test_what_cannot_be_shown_to_the_model_is_refused(frontend, content, options, message):
    with pytest.raises(TomlmError, match=message):
        Model(frontend).chat([{"role": "user", "content": content}], **options)


def test_an_image_that_a_tool_returns_reaches_a_template_with_no_role_for_tools(frontend):
    source = (
        "{% for m in messages if m.role != 'tool' %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ MARKER if part.type == 'image' else part.text }}{% endfor %}"
        "{% endif %}{% endfor %}"
    ).replace("MARKER", repr(frontend.require_image_tower().preprocessing.marker))
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    parts = [{"type": "text", "text": "Seen"}, {"type": "image", "image": PICTURE}]
    messages = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": parts},
    ]
    style = ChatStyle(ChatTemplate(source, {}, "a test"))
    request = frontend.prepare_chat(messages, RequestOptions(), style=style).request
    (tile,) = request.images.tiles
    assert "Seen" in frontend.tokenizer.decode(request.prompt_ids[: tile.span.start])


@pytest.mark.full
def test_text_alone_reads_no_tower_and_imports_no_pillow():
    script = f"""
import sys, tomlm
from tomlm.compiler.spec import tower
tower.shipped_towers = None
model = tomlm.load({str(checkpoint("qwen2_vl"))!r}, max_step_tokens=8, max_sequences=1, kv_memory="1MiB")
model.generate("Hello", max_new_tokens=1)
print(model._frontend.engine.tower, "PIL.Image" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "None False\n"


def test_each_sdk_sends_an_image_and_the_server_reads_no_path(frontend, answer, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (path := tmp_path / "picture.png").write_bytes(encoded(PICTURE))
    greedy = {"model": "tiny", "extra_body": {"temperature": 0}}

    def user(*parts):
        return [{"role": "user", "content": list(parts)}]

    with (
        serving(Service(frontend, name="tiny")) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client,
        anthropic.Anthropic(base_url=url, api_key="none") as claude,
    ):

        def chat(image_url):
            messages = user({"type": "image_url", "image_url": {"url": image_url}}, {"type": "text", "text": QUESTION})
            return client.chat.completions.create(messages=messages, max_tokens=12, **greedy)

        assert chat(data_url(PICTURE)).choices[0].message.content == answer.text
        large = base64.b64encode(encoded(PICTURE) + bytes(4 * 2**20)).decode()  # Past the limit for text alone.
        assert chat(f"data:image/png;base64,{large}").usage.prompt_tokens == len(answer.prompt_ids)
        with pytest.raises(openai.BadRequestError, match="must hold the image"):
            chat(str(path))

        parts = user({"type": "input_image", "image_url": data_url(PICTURE)}, {"type": "input_text", "text": QUESTION})
        assert client.responses.create(input=parts, max_output_tokens=12, **greedy).output_text == answer.text

        source = {"type": "base64", "media_type": "image/png", "data": data_url(PICTURE).partition(",")[2]}
        blocks = user({"type": "image", "source": source}, {"type": "text", "text": QUESTION})
        assert claude.messages.create(messages=blocks, max_tokens=12, **greedy).content[0].text == answer.text


def test_each_command_takes_an_image(frontend, answer, tmp_path, monkeypatch):
    monkeypatch.setattr(Frontend, "open", lambda *arguments: frontend)
    monkeypatch.setattr(frontend, "close", lambda: None)
    (path := tmp_path / "picture.png").write_bytes(encoded(PICTURE))

    def tokens(command, *flags, lines=None):
        arguments = [command, "tiny", "--json", "--temperature=0", "--max-new-tokens=12", "--ignore-eos", *flags]
        output = CliRunner().invoke(app, arguments, input=lines, catch_exceptions=False).stdout
        return [json.loads(line)["token_ids"] for line in output.splitlines()]

    assert tokens("run", f"--image={path}", f"--prompt={QUESTION}") == [answer.token_ids]
    first, later = tokens("chat", lines=f"/image {path}\n{QUESTION}\nAnd?\n")
    assert [first, later] == tokens("chat", f"--image={path}", lines=f"{QUESTION}\nAnd?\n")
    assert first == answer.token_ids

    parts = [{"type": "image_url", "image_url": {"url": data_url(PICTURE)}}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 12, "temperature": 0}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line) + "\n")
    CliRunner().invoke(app, ["batch", "tiny", "-i", f"{tmp_path}/in.jsonl", "-o", f"{tmp_path}/out.jsonl"])
    (choice,) = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == answer.text
