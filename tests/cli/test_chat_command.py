"""`tomlm chat`. Run as a script, this file is that command over a model that plays a part."""

import contextlib
import json
import signal
import stat
import sys
import tempfile
import time
import types
from pathlib import Path

import pexpect
import pyte
import pytest
from PIL import Image
from typer.testing import CliRunner

from tests.support_text import CHATML, EOS, frontend_over, tiny_frontend, tiny_text_checkpoint, write_tokenizer
from tomlm import TomlmError
from tomlm.cli import app, main
from tomlm.frontend import Frontend
from tomlm.runtime.request import Token, Update
from tomlm.text.assets import TextAssets

UP, LEFT, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x1b\r", "\x03", "\x04"


class Parrot:
    """An engine that thinks, and then repeats the last message in capitals. Told to ramble, it never finishes."""

    max_context = 400
    together = contextlib.nullcontext

    def __init__(self, tokenizer):
        self.manifest = types.SimpleNamespace(stop_ids=(EOS,), vocab_size=tokenizer.size, programs={}, pooler=None)
        self.prompts, self._tokenizer, self._is_rambling = [], tokenizer, False

    def submit(self, request, listener):
        assert not self._is_rambling, "The last request was never cancelled."
        self.prompts.append(self._tokenizer.decode(request.prompt_ids, keep_special_tokens=True))
        said = self.prompts[-1].split("user\n")[-1].partition("<|im_end|>")[0]
        self._is_rambling = said == "ramble"
        for id in self._tokenizer.encode(f"<think>hmm</think>{said.upper()}({self.prompts[-1].count('user')})."):
            listener(Update(0, (Token(id, -1.0),)))
        if not self._is_rambling:
            listener(Update(0, (Token(EOS, -1.0),), finish_reason="stop"))
        return self

    def cancel(self):
        self._is_rambling = False

    def close(self):
        pass


def parrot():
    with tempfile.TemporaryDirectory() as folder:
        text = TextAssets.read(write_tokenizer(Path(folder), CHATML + "{# <think></think> #}"))
    return frontend_over(Parrot(text.tokenizer), text, "parrot")


def open_when_told(model, options, progress):
    """The load lasts until the test makes a file that is named as the model. Any text in it is an error."""
    progress("Reading weights", 0, 1)
    while not Path(model).exists():
        time.sleep(0.02)
    if fault := Path(model).read_text():
        raise TomlmError(fault)
    return parrot()


@pytest.fixture(scope="module")
def frontend():
    return parrot()


@pytest.fixture
def piped(frontend, monkeypatch):
    frontend.engine.prompts.clear()
    monkeypatch.setattr(Frontend, "open", lambda *arguments: frontend)
    return lambda lines, *flags: CliRunner().invoke(app, ["chat", *flags], input=lines, catch_exceptions=False)


@pytest.mark.parametrize("lines", ["é\n\nb", "é\r\nb\r\n".encode("utf-16"), "é\nb\n/exit\nc".encode("utf-8-sig")])
def test_each_piped_line_is_a_turn_and_only_content_is_output(piped, frontend, lines):
    result = piped(lines)
    assert (result.exit_code, result.stdout) == (0, "É(1).\nB(2).\n")
    assert result.stderr.count("hmm") == 2
    assert "assistant\nÉ(1).<|im_end|>" in frontend.engine.prompts[-1]


def test_commands_set_the_system_message_and_clear(piped, frontend):
    result = piped("a\n/system Be brief.\nb\n/clear\nc\n/system\n /clear\n", "--system=Be kind.")
    assert result.stdout == "A(1).\nB(2).\nC(1).\n/CLEAR(2).\n"
    openings = [prompt.removeprefix("<|im_start|>").partition("<")[0] for prompt in frontend.engine.prompts]
    assert openings == ["system\nBe kind.", "system\nBe brief.", "system\nBe brief.", "user\nc"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/image photo.png", "parrot has no image tower"),
        ("/image", "needs a file"),
        ("/claer", "Did you mean '/clear'?"),
        ("/clear the table", "takes nothing"),
        ("x" * 400, "exceed the context of 400 tokens. The conversation has outgrown it. Type /clear"),
    ],
    ids=lambda value: value[:20],
)
def test_a_line_that_is_refused_leaves_the_conversation_going(piped, line, message):
    result = piped(f"a\n{line}\nb\n")
    assert (result.exit_code, result.stdout) == (2, "A(1).\nB(2).\n")
    assert message in result.stderr


def test_an_image_goes_with_the_next_message(piped, frontend, monkeypatch, tmp_path):
    photo, chats = tmp_path / "a photo.png", []
    Image.new("RGB", (3, 2), "red").save(photo)
    prepare_chat = frontend.prepare_chat

    def without_the_image(messages, *rest):
        chats.append(messages)
        return prepare_chat([{"role": "user", "content": "a"}], *rest)

    monkeypatch.setattr(frontend, "require_image_tower", lambda: None)
    monkeypatch.setattr(frontend, "prepare_chat", without_the_image)
    assert "There is no file 'absent.png'" in piped(f"/image absent.png\n/image '{photo}'\na\nb\n").stderr
    parts = [{"type": "image", "image": Image.new("RGB", (3, 2), "red")}, {"type": "text", "text": "a"}]
    assert [message["content"] for message in chats[-1] if message["role"] == "user"] == [parts, "b"]


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [(b"a", ["--n=2"], "one new reply"), (b"a", ["--regex=("], "cannot be enforced"), (b"caf\xe9 a", [], "not UTF-8")],
)
def test_bad_input_ends_the_command(piped, lines, flags, message):
    result = piped(lines, *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_each_turn_reuses_the_cache(monkeypatch):
    frontend = tiny_frontend()
    monkeypatch.setattr(Frontend, "open", lambda *arguments: frontend)
    monkeypatch.setattr(frontend, "close", lambda: None)
    flags = ["--json", "--max-tokens=24", "--logit-bias=55=100"]
    result = CliRunner().invoke(app, ["chat", *flags], input="Tell me of something new.\nb\n", catch_exceptions=False)
    first, second = map(json.loads, result.stdout.splitlines())
    assert first["content"] == "7" * 24
    assert second["timings"]["cached_tokens"] > len(first["prompt_ids"])  # Some of the reply is reused too.


class Terminal:
    """A command in a pseudo-terminal, and the screen that its output draws."""

    def __init__(self, *arguments):
        # A background job ignores Ctrl-C, and so would its children. They do not inherit a handler.
        inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.process = pexpect.spawn(sys.executable, ["-P", *map(str, arguments)], dimensions=(60, 120), timeout=120)
        signal.signal(signal.SIGINT, inherited)
        self.output = b""
        self._screen = pyte.Screen(120, 60)
        self._emulator = pyte.ByteStream(self._screen)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def type(self, keys, until):
        """Send keys, and wait until `until` has been drawn once more."""
        count = self.text.count(until)
        self.process.send(keys)
        self.wait(lambda: self.text.count(until) > count)

    def enter(self, keys, until):
        """The same, but also wait for the next prompt."""
        self.type(keys, until)
        self.wait(lambda: self.text.endswith("\n>"))

    def wait(self, is_done):
        while not is_done():
            try:
                data = self.process.read_nonblocking(4096, timeout=120)
            except pexpect.ExceptionPexpect:
                pytest.fail(f"The screen stayed at:\n{self.text}")
            self.output += data
            self._emulator.feed(data)

    def exit_status(self):
        self._emulator.feed(self.process.read())
        return self.process.wait()


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TOMLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    opened = []

    def start(*arguments):
        opened.append(Terminal(*arguments))
        return opened[-1]

    yield start
    for each in opened:
        each.process.close(force=True)


# The child of the fork starts another program at once.
in_terminal = pytest.mark.filterwarnings("ignore:.*fork")


@in_terminal
def test_a_conversation_in_a_terminal(terminal, tmp_path):
    history, model = tmp_path / "cache/chat-history", tmp_path / "model"
    chat = terminal(__file__, "chat", model)
    chat.wait(lambda: "Reading weights" in chat.text)
    chat.type(f"helo{LEFT}l", until="> hello")  # The model has not loaded.
    model.touch()
    chat.enter("\r", until="hmm\n\nHELLO(1).")
    assert b"\x1b[2mh" in chat.output
    assert b"\x1b[2mH" not in chat.output.partition(b"hello")[2]

    chat.enter(f"{UP}!\r", until="HELLO!(2).")
    chat.type("ramble\r", until="RAMBLE(3).")
    chat.enter(CTRL_C, until="Stopped.")
    chat.enter(f"never mind{CTRL_C}", until="never mind")
    chat.enter("/image a.png\r", until="has no image tower")
    chat.enter(f"a{ALT_ENTER}b\r", until="A\nB(4).")
    chat.type("/cl\t", until="/clear")
    chat.enter("\r", until="cleared")
    chat.enter("c\r", until="C(1).")
    chat.process.send(CTRL_D)
    assert chat.exit_status() == 0
    assert "Traceback" not in chat.text
    assert "+hello!" in history.read_text()
    assert stat.S_IMODE(history.stat().st_mode) == 0o600


@pytest.mark.full
@in_terminal
@pytest.mark.parametrize(("ending", "status"), [("ctrl-d", 0), ("failure", 2)])
def test_the_end_does_not_wait_for_the_load_or_for_a_line(terminal, tmp_path, ending, status):
    chat = terminal(__file__, "chat", tmp_path / "model")
    chat.wait(lambda: "Reading weights" in chat.text)
    if ending == "ctrl-d":
        chat.process.send(CTRL_D)
    else:
        (tmp_path / "fault").write_text("The weights are torn.")
        (tmp_path / "fault").rename(tmp_path / "model")
    assert chat.exit_status() == status
    assert ("error: The weights are torn." in chat.text) == (ending == "failure")
    assert "Traceback" not in chat.text


@pytest.mark.full
@in_terminal
def test_ctrl_c_stops_a_real_models_reply_and_the_next_turn_reuses_it(terminal):
    flags = ["--logit-bias=55=100", "--max-context=20000", "--kv-memory=64MiB", "--max-step-tokens=16"]
    chat = terminal("-m", "tomlm", "chat", tiny_text_checkpoint(), *flags, "--max-tokens=3000", "--max-sequences=1")
    chat.wait(lambda: "\n>" in chat.text)
    chat.type("a\r", until="7777")
    chat.enter(CTRL_C, until="Stopped.")
    chat.enter("b\r", until="cached")
    chat.process.send(CTRL_D)
    assert chat.exit_status() == 0


if __name__ == "__main__":
    Frontend.open = open_when_told
    main()
