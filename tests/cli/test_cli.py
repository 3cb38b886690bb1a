import codecs
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import tomllib
import types
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tomlm
from tests.support import golden, tiny_checkpoint
from tests.support_text import BOS, open_frontend, tiny_text_checkpoint
from tomlm.cli import app, console, stdin
from tomlm.options import RequestOptions
from tomlm.serve.protocol import Service

TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}|{% endfor %}{{ 'think' if thinking }}"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    source = tiny_text_checkpoint(chat_template=TEMPLATE, add_bos=True)
    folder = shutil.copytree(source, tmp_path_factory.mktemp("cli") / "a modèle")
    (folder / "generation_config.json").write_text('{"repetition_penalty": 0.5}')
    return folder


@pytest.fixture(scope="module")
def loaded(checkpoint):
    return open_frontend(checkpoint, kv_memory="16MiB")


@pytest.fixture
def run(loaded, monkeypatch):
    """`tomlm run` on a model that is already loaded."""
    monkeypatch.setattr("tomlm.frontend.Frontend.open", lambda *arguments: loaded)
    monkeypatch.setattr(loaded, "close", lambda: None)
    return lambda *arguments, **options: CliRunner().invoke(app, ["run", "--max-new-tokens=8", *arguments], **options)


def objects(result):
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_json_holds_transformers_ids_and_logprobs_and_nothing_else():
    reference = golden("llama")
    ids = ",".join(map(str, reference.prompt_ids))
    flags = ["--json", "--logprobs", "--ignore-eos", "--max-new-tokens=12", "--kv-memory=16MiB"]
    result = CliRunner().invoke(app, ["run", str(tiny_checkpoint()), "--prompt-ids", ids, *flags])
    [line] = objects(result)
    assert line.pop("timings")["total_seconds"] > 0
    assert line == {
        "prompt_ids": list(reference.prompt_ids),
        "token_ids": list(reference.greedy_ids),
        "text": None,
        "finish_reason": "length",
        "token_logprobs": pytest.approx(reference.greedy_logprobs, abs=1e-3),
        "prompt_logprobs": pytest.approx(reference.prompt_logprobs, abs=1e-3),
    }
    assert "llama.toml" in result.stderr


@pytest.mark.parametrize("penalty", [None, 1.0])
def test_every_entry_point_has_one_bos_and_the_checkpoints_defaults(run, loaded, penalty):
    result = run("--prompt", "Hello", "--json", *([f"--repetition-penalty={penalty}"] if penalty else []))
    [line] = objects(result)
    assert line["prompt_ids"] == [BOS, *b"Hello|"]
    assert ("repetition_penalty 0.5" in result.stderr) == (penalty is None)
    model = tomlm.Model(loaded)
    by_penalty = {each: model.chat(HELLO, max_new_tokens=8, repetition_penalty=each).text for each in (None, 0.5, 1.0)}
    assert line["text"] == by_penalty[penalty]
    assert by_penalty[None] == by_penalty[0.5] != by_penalty[1.0]
    body = {"messages": HELLO, "max_tokens": 8} | ({"repetition_penalty": penalty} if penalty else {})
    served = Service(loaded).answer("/v1/chat/completions", body).result()  # As for the server and for batch files.
    assert served["usage"]["prompt_tokens"] == len(line["prompt_ids"])
    assert served["choices"][0]["message"]["content"] == line["text"]


def test_raw_text_gets_the_tokenizers_bos_and_ids_get_none(run):
    lines = objects(run("--raw", "--json", "--prompt-ids", "[1, 2]", "--prompt", "a", "--prompt", "b"))
    assert [line["prompt_ids"] for line in lines] == [[BOS, 97], [BOS, 98], [1, 2]]


def test_streamed_text_equals_the_json(run):
    assert run("--prompt=Hello").stdout_bytes.decode() == objects(run("--prompt=Hello", "--json"))[0]["text"] + "\n"


@pytest.mark.parametrize(
    "data", ["é\nb".encode(), codecs.BOM_UTF8 + "\r\né\r\nb\r\n  \r\n".encode(), "é\r\nb\r\n".encode("utf-16")]
)
def test_standard_input_is_one_prompt_however_it_was_saved(run, data):
    assert objects(run("--json", input=data))[0]["prompt_ids"] == [BOS, *"é\nb|".encode()]


def test_piped_text_beside_a_prompt_gets_a_notice_or_is_joined_to_it(run):
    ignored, joined = (run("--prompt=a", "--json", *flags, input="b\n") for flags in ([], ["--stdin"]))
    assert [objects(each)[0]["prompt_ids"] for each in (ignored, joined)] == [[BOS, *b"a|"], [BOS, *b"a\n\nb|"]]
    assert "--stdin" in ignored.stderr
    assert "--stdin" not in joined.stderr + run("--prompt=a").stderr


def test_an_inherited_pipe_is_neither_waited_for_nor_drained(monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(reader) as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert stdin.may_hold_text()  # A slow writer may yet send some.
        os.write(writer, b"the script's next line")
        os.close(writer)
        assert stdin.may_hold_text()
        assert piped.read() == "the script's next line"
        assert not stdin.may_hold_text()


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert (result.exit_code, result.stdout) == (0, f"tomlm {project['version']}\n")


def test_flags_take_other_engines_names(run, loaded, monkeypatch):
    opened_with = []
    monkeypatch.setattr("tomlm.frontend.Frontend.open", lambda _, options, __: opened_with.append(options) or loaded)
    flags = ["--max-tokens=3", "--max-model-len=64", "--logit-bias=55=100"]
    assert CliRunner().invoke(app, ["run", "--prompt=a", *flags]).stdout == "777\n"
    assert opened_with[0].max_context == 64


def test_a_stop_token_id_ends_the_output_once_there_are_min_tokens(run):
    [line] = objects(run("--prompt=a", "--logit-bias=55=100", "--stop-token-ids=55", "--json"))
    assert (line["token_ids"], line["text"], line["finish_reason"]) == ([55], "", "stop")
    flags = ["--logit-bias=55=100", "--logit-bias=56=50", "--stop-token-ids=55", "--min-tokens=3"]
    assert run("--prompt=a", "--repetition-penalty=1", *flags).stdout == "888\n"


def test_a_chat_template_file_replaces_the_models(checkpoint, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("[{{ messages[0].content }}]")
    with open_frontend(checkpoint, kv_memory="16MiB", chat_template=template) as frontend:
        assert frontend.prepare(HELLO, RequestOptions()).request.prompt_ids == tuple(b"[Hello]")
    for model, path, message in [
        (checkpoint, "{{ a }}", "no file"),
        (tiny_checkpoint(), template, "needs a tokenizer"),
    ]:
        with pytest.raises(tomlm.TomlmError, match=message):
            open_frontend(model, chat_template=path)


@pytest.mark.full
def test_an_artifact_keeps_the_chat_template_that_it_was_compiled_with(checkpoint, tmp_path):
    template, artifact = tmp_path / "mine.jinja", tmp_path / "artifact"
    template.write_text("[{{ messages[0].content }}]")
    flags = ["-o", artifact, "--chat-template", template, "--max-step-tokens=8", "--max-sequences=1"]
    assert CliRunner().invoke(app, ["compile", *map(str, [checkpoint, *flags])]).exit_code == 0
    template.unlink()
    with open_frontend(artifact, kv_memory="16MiB") as frontend:
        assert frontend.prepare(HELLO, RequestOptions()).request.prompt_ids == tuple(b"[Hello]")


@pytest.mark.parametrize(("value", "ending"), [("true", b"think"), ("false", b""), ("False", b""), ("no", b"think")])
def test_system_and_template_arguments(run, value, ending):
    [line] = objects(run("--prompt=b", "--system=a", "--template-arg", f"thinking={value}", "--json"))
    assert line["prompt_ids"] == [BOS, *b"a|b|", *ending]


def test_a_template_argument_that_changes_nothing_is_named(run):
    notices = run("--prompt=a", "--template-arg=thinking=true", "--template-arg=tinking=true").stderr
    assert "never reads 'tinking'" in notices
    assert "'thinking'" not in notices


def test_flags_that_shape_the_output(run, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 7}', encoding="utf-16")
    for flags in (["--json-schema", str(tmp_path / "schema.json")], ['--json-schema={"const": 7}'], ["--choice=7"]):
        assert run("--prompt=a", *flags).stdout == "7\n"
    assert run("--prompt=a", "--logit-bias=55=100", "--n=2").stdout == "77777777\n\n77777777\n"


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        ([], b"\n", "There is no prompt"),
        ([], b"caf\xe9 noir", "not UTF-8"),
        (["--prompt=a", "--stdin"], b"", "Standard input is empty"),
        (["--prompt-ids=1", "--stdin"], b"a", "can't be joined"),
        (["--max-tokens=9"], b"a", "they differ"),
        (["--prompt-ids=1,x"], b"", "such as 1,2,3"),
        (["--prompt-ids=999"], b"", "999"),
        (["--top-p=2"], b"a", "top_p"),
        (["--template-arg=thinking"], b"a", "KEY=VALUE"),
        (["--json-schema={"], b"a", "not valid JSON"),
        (["--json-schema=nowhere.json"], b"a", "Cannot read nowhere.json"),
        (["--raw", "--system=a"], b"a", "need a chat"),
        ([], b"a" * 300, "--crop-prompt"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(run, arguments, given, message):
    result = run(*arguments, input=given)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("error", [MemoryError(), ValueError("RESOURCE_EXHAUSTED: tomlm: a kernel is out of memory")])
def test_running_out_of_memory_is_not_a_traceback(run, loaded, monkeypatch, error):
    def prepare(*arguments):
        raise error

    monkeypatch.setattr(loaded, "prepare", prepare)
    result = run("--prompt=a")
    assert result.exit_code == 2
    assert "Out of memory" in result.stderr


@pytest.mark.parametrize(
    ("ending", "status"), [("ctrl-c", 130), pytest.param("closed pipe", 141, marks=pytest.mark.full)]
)
def test_a_stream_that_is_cut_short_exits_quietly(checkpoint, ending, status):
    flags = ["--prompt=a", "--logit-bias=55=100", "--max-context=20000", "--kv-memory=64MiB"]
    command = [sys.executable, "-P", "-m", "tomlm", "run", checkpoint, *flags]
    # A background job ignores Ctrl-C, and so would its children. They do not inherit a handler.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, inherited)
    with process:
        assert process.stdout.read(3) == b"777"
        process.send_signal(signal.SIGINT) if ending == "ctrl-c" else process.stdout.close()
        complaints = process.stderr.read().decode()
    assert process.returncode == status
    assert "Traceback" not in complaints
    assert "Exception" not in complaints


def test_a_closed_standard_error_does_not_end_the_thread_that_reports_progress(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    monkeypatch.setattr(console, "stderr", type(console.stderr)())
    with os.fdopen(writer, "w") as console.stderr.file:  # Closing it flushes it, as Python does at exit.
        console.Progress()("Compiling", 0, 1)
    assert console.stderr.quiet


def test_a_table_sent_to_a_closed_pipe_ends_as_text_does(monkeypatch):
    def write(text):
        raise BrokenPipeError

    monkeypatch.setattr(console.ResultConsole, "file", types.SimpleNamespace(write=write))
    assert CliRunner().invoke(app, ["spec", "explain", str(tiny_checkpoint())]).exit_code == 141


@pytest.mark.parametrize(("fault", "is_closed"), [(KeyboardInterrupt, False), (tomlm.TomlmError, True)])
def test_only_ctrl_c_does_not_wait_for_the_engine(run, loaded, monkeypatch, fault, is_closed):
    def fail(*arguments):
        raise fault

    closed = threading.Event()
    monkeypatch.setattr(loaded, "close", closed.set)
    monkeypatch.setattr(loaded, "prepare", fail)
    assert (run("--prompt=a").exit_code, closed.is_set()) == (2 if is_closed else 130, is_closed)


def test_a_ctrl_c_that_lands_in_a_finaliser_still_ends_the_command():
    script = """
import signal, time, weakref
from tomlm import cli
signal.signal(signal.SIGINT, signal.default_int_handler)
@cli.app.command()
def work():
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
    time.sleep(30)
cli.main(["work"])
"""
    result = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (130, "")
