"""The README and the manual: their links lead somewhere, and their Python and shell blocks work.

Every block is run, page by page and on the real default model, unless `NOT_RUN` gives a reason. Then its Python is only
compiled, and its tomlm commands are only parsed.
"""

import re
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import tomlm
from docs.generate_api import generated_files
from tomlm import authoring
from tomlm.cli import app
from tomlm.frontend import Frontend
from tomlm.loading import models as loading
from tomlm.options import DEFAULT_MODEL, LoadOptions

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
DATA = ("", "json", "pyi", "text", "toml")
NOT_RUN = {
    r"^# (compiler|core|tests)/": "it quotes the source, with which tests/authoring compares it",
    r"^(make|pip) ": "it installs, as .ci/run does",
    r"^(python|pytest|lm_eval) ": "it is a benchmark or another program",
    r"^tomlm bench": "it is a benchmark",
    r"^tomlm serve|127\.0\.0\.1:8000": "it starts a server that never ends, or needs one",
    r"--target|--tp": "it needs CUDA or several devices",
    r"Qwen/|openai-community/|360M|MiniLM": "it needs another model",
    r"photo\.jpg": "it needs a picture and a model with a tower; tests/images runs the same calls",
    r"gpt-oss-120b": "it needs a very large model",
    r"as_function": "the real model's gradient takes minutes; tests/loading runs the example that trains",
    r"\bMODEL\b|my_model|adapters/|tomlm\.load\(param": "it stands for files of the reader's",
    r"^tomlm spec \w+ .*(bart|echo)": "the tutorial's files change as it goes; tests/authoring runs the finished ones",
}
SMALL = {"max_step_tokens": 8, "max_sequences": 1, "max_context": 512}
"""Added to each snippet's options, so that it builds two programs and not a dozen, and no chat runs on for long."""


def name(page):
    return page.relative_to(ROOT).as_posix()


def snippets(page):
    """Each Python block and each shell command, with its language."""
    for language, text in FENCE.findall(page.read_text("utf-8")):
        assert language in ("python", "sh", "console", *DATA), f"{name(page)} has a block of unknown kind: {language}"
        if language == "python":
            yield "python", text
        elif language not in DATA:
            lines = re.findall(r"(?:\\\n|'[^']*'|[^\n])+", text)
            commands = [line[2:] for line in lines if line.startswith("$ ")] if language == "console" else lines
            yield from (("sh", command.replace("\\\n", "")) for command in commands if not command.startswith("#"))


def runnable(page):
    return [(language, text) for language, text in snippets(page) if not re.search("|".join(NOT_RUN), text)]


def tomlm_arguments(command):
    """None for another program. Square brackets mark what is optional."""
    program, *arguments = (word.strip("[]") for word in shlex.split(command, comments=True))
    return {"tomlm": arguments, "compile-and-run": ["run", *arguments]}.get(program)


def parse(arguments):
    command, arguments = typer.main.get_command(app), list(arguments)
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    command.make_context("tomlm", arguments)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def relative_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text("utf-8")))
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose)


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / link.partition("#")[0] for link in relative_links(index)}
    assert sorted(map(name, set(ROOT.glob("docs/**/*.md")) - listed - {index})) == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_resolve(page):
    for link in relative_links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_snippets_parse(page):
    for language, text in snippets(page):
        if language == "python":
            compile(text.replace(", ...}", "}"), name(page), "exec")
        elif arguments := tomlm_arguments(text):
            parse(arguments)
        elif text.startswith("make "):
            assert f"\n{text.split()[1]}:" in (ROOT / "Makefile").read_text(), text
        else:
            assert all((ROOT / script).exists() for script in re.findall(r"\S+\.py\b", text)), text


def test_generated_files_are_up_to_date():
    for path, text in generated_files().items():
        assert path.read_text("utf-8") == text, f"Run `python -m docs.generate_api` to rewrite {name(path)}."


def test_the_python_reference_has_every_public_name():
    listed = re.findall(r"^### `(tomlm\..*)`", (ROOT / "docs/reference/python.md").read_text("utf-8"), re.MULTILINE)
    public = [f"{module.__name__}.{each}" for module in (tomlm, authoring) for each in module.__all__]
    assert sorted(listed) == sorted(public), "Change SECTIONS in docs/generate_api/python_reference.py."


def test_a_misspelt_flag_would_not_parse():
    with pytest.raises(Exception, match="No such option"):
        parse(["run", "--quantise", "int8"])


def test_every_reason_not_to_run_is_still_needed():
    texts = [text for page in PAGES for _, text in snippets(page)]
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, text) for text in texts)] == []


@pytest.fixture(scope="module")
def default_frontend():
    with Frontend.open(DEFAULT_MODEL, LoadOptions(**SMALL)) as frontend:
        yield frontend


@pytest.mark.reference
def test_snippets_run(default_frontend, tmp_path, monkeypatch):
    """One test, so that one process compiles the default model once, and lends it to each snippet that loads it."""
    really_open, really_save = Frontend.open, loading.save_artifact

    def small(options):
        return LoadOptions.parse(**SMALL | options.given())

    def open_frontend(model, options, *rest):
        is_default = model == DEFAULT_MODEL and not options.given()
        return default_frontend if is_default else really_open(model, small(options), *rest)

    def save_artifact(model, destination, options, *rest):
        really_save(model, destination, small(options), *rest)

    monkeypatch.setattr(Frontend, "open", open_frontend)
    monkeypatch.setattr(loading, "save_artifact", save_artifact)
    monkeypatch.setattr(default_frontend, "close", lambda: None)
    monkeypatch.chdir(tmp_path)
    requests = next(
        text for kind, text in FENCE.findall((ROOT / "docs/guides/batch.md").read_text("utf-8")) if kind == "json"
    )
    (tmp_path / "requests.jsonl").write_text(requests)

    # What a page takes for granted.
    given = {"tomlm": tomlm, "model": tomlm.Model(default_frontend)}
    for page in PAGES:
        names = dict(given)
        for language, text in runnable(page):
            if language == "python":
                exec(compile(text, name(page), "exec"), names)
            else:
                arguments = tomlm_arguments(text)
                assert arguments, f"{name(page)}: say in NOT_RUN why `{text}` is not run."
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert result.exit_code == 0, f"{name(page)}: {text}\n{result.stderr}"
