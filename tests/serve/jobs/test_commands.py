import contextlib
import hashlib
import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from tests.support_text import CHATML, tiny_frontend, tiny_model, tiny_text_checkpoint
from tomlm.cli import app, batch, decide

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}
SCHEMA = {"properties": {"ok": {"type": "boolean"}, "tone": {"enum": ["gai", "sévère"]}}}


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Runs a command over some lines on the shared tiny model, and returns its result and records."""

    def open_frontend(name, options):
        return contextlib.nullcontext(tiny_frontend(name, **options.given()))

    def invoke(command, lines, *arguments, name="llama"):
        write_lines(tmp_path / "in.jsonl", lines)
        paths = ["-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl")]
        result = CliRunner().invoke(app, [command, name, *paths, *map(str, arguments)], catch_exceptions=False)
        return result, records(tmp_path / "out.jsonl")

    monkeypatch.setattr(batch, "open_frontend", open_frontend)
    monkeypatch.setattr(decide, "open_frontend", open_frontend)
    return invoke


def write_lines(path, values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))


def records(path):
    return sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda record: record["line"])


def request(custom_id, url="/v1/chat/completions", body=CHAT):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def test_bad_lines_become_error_records(invoke):
    completion = request("e", "/v1/completions", {"prompt": "Hi", "max_tokens": 4, "temperature": 0})
    lines = [request("a"), request("b", "/v1/nowhere"), request("c", body=CHAT | {"stream": True}), None, completion]
    result, (chat, url, stream, null, raw) = invoke("batch", lines)
    assert result.exit_code == 0
    assert "2 results and 3 errors" in result.stderr
    assert chat.keys() >= {"id", "custom_id", "line", "response", "error"}
    assert [record["custom_id"] for record in (chat, url, stream, null, raw)] == ["a", "b", "c", None, "e"]
    assert (null["line"], null["response"], chat["error"], chat["response"]["status_code"]) == (4, None, None, 200)
    assert "/v1/nowhere" in url["error"]["message"]
    assert "stream" in stream["error"]["message"]
    expected = tiny_model().generate([CHAT["messages"], "Hi"], max_new_tokens=4, temperature=0)
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == expected[0].text
    assert raw["response"]["body"]["choices"][0]["text"] == expected[1].text


def test_a_batch_reads_replies_in_the_chat_format_that_it_is_given(invoke):
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = CHAT | {"tools": tools, "response_format": {"type": "json_object"}}
    _, (record,) = invoke("batch", [request("a", body=body)], "--chat-format", "llama3")
    assert "response_format" in record["error"]["message"]  # The template's own format takes both.


def test_repeated_ids_are_reported_and_each_line_is_answered(invoke):
    result, done = invoke("batch", [request("a"), None, request("b"), request("a"), request("a")])
    assert 'Lines 1 and 4 have the same custom_id, "a" (repeats in all: 2)' in result.stderr
    assert [record["custom_id"] for record in done if not record["error"]] == ["a", "b", "a", "a"]


@pytest.mark.parametrize(
    ("arguments", "name", "cause"),
    [
        ((), "gpt_oss", "model"),
        (("--dtype", "bfloat16"), "llama", "dtype"),
        (("--chat-format", "llama3"), "llama", "--chat-format"),
    ],
)
def test_resuming_with_another_model_is_refused(invoke, arguments, name, cause):
    _, before = invoke("batch", [request("a")])
    result, after = invoke("batch", [request("a")], *arguments, name=name)
    assert (result.exit_code, after) == (2, before)
    assert f"different {cause}" in " ".join(result.stderr.split())


def test_resuming_with_another_template_is_refused(tmp_path, invoke):
    template = tmp_path / "template.jinja"
    template.write_text(f"Be brief.{CHATML}")
    _, before = invoke("batch", [None], "--chat-template", template)
    assert invoke("batch", [None], "--chat-template", template)[0].exit_code == 0
    result, after = invoke("batch", [None])
    assert (result.exit_code, after) == (2, before)
    assert "different chat template" in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"rope_theta": 123.0, "rope_parameters": None}, "model config"),
        ("generation_config.json", {"do_sample": True, "temperature": 0.3}, "generation config"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "tokenizer"),
    ],
)
def test_resuming_after_the_checkpoints_settings_changed_is_refused(tmp_path, file, change, cause):
    folder = shutil.copytree(tiny_text_checkpoint(), tmp_path / "model")
    write_lines(tmp_path / "in.jsonl", [None])
    arguments = f"batch {folder} -i {tmp_path}/in.jsonl -o {tmp_path}/out.jsonl --kv-memory 1MiB".split()
    assert CliRunner().invoke(app, arguments).exit_code == 0
    before = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(before | change))
    assert f"different {cause}" in " ".join(CliRunner().invoke(app, arguments).stderr.split())


def test_a_killed_job_resumes_with_nothing_lost_or_doubled(tmp_path, invoke):
    lines = [request(n, "/v1/completions", {"prompt": "Hi", "max_tokens": 1 + n % 9, "seed": n}) for n in range(1000)]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write_lines(source, lines)
    command = [sys.executable, "-m", "tomlm", "batch", tiny_text_checkpoint(), "-i", source, "-o", output]
    with subprocess.Popen([*command, "--kv-memory", "1MiB"]) as process:
        while process.poll() is None and not (output.exists() and output.read_bytes().count(b"\n") > 20):
            time.sleep(0.005)
        process.kill()
    written = output.read_bytes().rpartition(b"\n")[0]
    assert process.returncode == -signal.SIGKILL
    assert 20 <= written.count(b"\n") < 999
    _, done = invoke("batch", lines)
    assert output.read_bytes().startswith(written)
    assert [(record["custom_id"], record["error"]) for record in done] == [(n, None) for n in range(1000)]


def test_decide_carries_ids_and_resumes_only_with_the_same_schema_and_options(tmp_path, invoke):
    schema, options = tmp_path / "mon schéma.json", tmp_path / "options.json"
    schema.write_text(json.dumps(SCHEMA, indent=2, ensure_ascii=False), encoding="utf-16", newline="\r\n")
    options.write_text('{"instructions": "Be fair."}', encoding="utf-8-sig")
    lines = [{"id": "a", "text": "Fine."}, {"id": 7, "body": "No text."}, [], {"text": "Bad."}]
    arguments = ["--schema", schema, "--options", options]

    _, done = invoke("decide", lines, *arguments)
    assert [(r["id"], bool(r["error"])) for r in done] == [("a", False), (7, True), (None, True), (None, False)]
    expected = tiny_model().decide(SCHEMA, "Bad.", instructions="Be fair.")
    assert done[3]["value"] == expected.value
    assert done[3]["fields"]["tone"]["probabilities"] == pytest.approx(expected.fields["tone"].probabilities, abs=1e-5)

    note = json.loads((tmp_path / "out.jsonl.job").read_text())
    assert note.keys() == {
        "format",
        "command",
        "model",
        "dtypes",
        "schema",
        "options",
        "adapter",
        "chat_template",
        "plan",
        "tokenizer",
        "input",
    }
    # An option that a later release adds must not change this hash.
    assert (note["format"], note["options"]) == (2, hashlib.sha256(b'{"instructions": "Be fair."}').hexdigest())

    write_lines(tmp_path / "out.jsonl", done[:2])
    result, resumed = invoke("decide", lines, *arguments)
    assert "2 of them from an earlier run" in " ".join(result.stderr.split())
    assert [record["value"] for record in resumed] == [record["value"] for record in done]

    assert "options" in invoke("decide", lines, "--schema", schema)[0].stderr
    schema.write_text(json.dumps(SCHEMA | {"description": "Reviews."}))
    assert "different schema" in " ".join(invoke("decide", lines, *arguments)[0].stderr.split())
