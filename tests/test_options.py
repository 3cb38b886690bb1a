import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pydantic
import pytest
import typer
from typer.testing import CliRunner

import tomlm
from tomlm import TomlmError
from tomlm.cli.flags import with_flags
from tomlm.core.options import option, parse_size
from tomlm.options import LoadOptions, RequestOptions
from tomlm.options.request import Share
from tomlm.serve.protocol.bodies import Body, with_fields_of
from tomlm.serve.protocol.errors import RequestError

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        ({"max_new_tokens": 3, "max_tokens": 4}, "max_new_tokens and max_tokens name one option"),
        ({"skip_special_tokens": True, "keep_special_tokens": True}, "contradict"),
        ({"skip_special_tokens": "no"}, "skip_special_tokens"),
        ({"temperature": -1}, "temperature: -1"),
        ({"temperature": math.nan}, "finite"),
        ({"top_p": 1.5}, "top_p: 1.5"),
        ({"max_new_tokens": 1.5}, "max_new_tokens"),
        ({"repetition_penalty": 0}, "greater than 0"),
        ({"stop": [""]}, "stop"),
        ({"n": 0}, "for n"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices"),
        ({"regex": "a", "ignore_eos": True}, "Leave out ignore_eos"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(TomlmError, match=message):
        RequestOptions.parse(**options)


def test_convenient_spellings():
    class Answer(pydantic.BaseModel):
        sure: bool

    options = RequestOptions.parse(stop="END", n=None, logit_bias={"7": -1}, json_schema=Answer)
    assert (options.stop, options.n, options.logit_bias) == (("END",), 1, {7: -1.0})
    assert options.constraint == {"json_schema": Answer.model_json_schema()}


def test_other_engines_names_mean_what_ours_do():
    theirs = RequestOptions.parse(max_tokens=3, skip_special_tokens=False, structured_outputs={"choice": ["a"]})
    assert theirs.given() == {"max_new_tokens": 3, "keep_special_tokens": True, "choices": ("a",)}
    assert LoadOptions.parse(max_model_len=64).for_compiler().given() == {"max_context": 64}


@pytest.mark.parametrize(
    ("size", "count"),
    [("4GiB", 2**32), ("1.5 gb", 1_500_000_000), ("512M", 2**29), ("64Ki", 2**16), (4096, 4096), (2e9, 2 * 10**9)],
)
def test_sizes(size, count):
    assert parse_size(size, "kv_memory") == count


@pytest.mark.parametrize("size", ["", "GiB", "4 bananas", "-1GB", 0, 0.9, True, math.inf])
def test_bad_sizes(size):
    with pytest.raises(TomlmError, match="such as 4GiB"):
        parse_size(size, "kv_memory")


def test_a_copy_with_changes_is_checked_and_remembers_what_was_given():
    options = LoadOptions.parse(tp=1, quantize="int8", dtype=None, relower=False, kv_memory="1KiB")
    assert options.given() == {"quantize": "int8", "tp": 1, "kv_memory": 1024}
    assert options.replace(quantize=None, ep=2).for_compiler().given() == {"tp": 1, "ep": 2}
    with pytest.raises(TomlmError, match="ep must be a whole number from 1 up, not True"):
        options.replace(ep=True)


def test_a_new_option_gets_its_flag_and_its_http_field_from_its_declaration():
    class Extended(RequestOptions):
        typical_p: Share | None = option("Keep the most typical tokens.", over_http=True)
        dump_to: Path | None = option("A path, which no client may set.")

    app, seen = typer.Typer(), []

    @app.command()
    @with_flags(Extended, "options", panel="Options")
    def command(options: Extended) -> None:
        seen.append(options.given())

    assert "Keep the most typical tokens." in CliRunner().invoke(app, ["--help"]).stdout
    CliRunner().invoke(app, ["--typical-p=0.5", "--dump-to=here"], catch_exceptions=False)
    assert seen == [{"typical_p": 0.5, "dump_to": Path("here")}]

    body = with_fields_of(Extended)(Body)
    assert Extended.parse(**body.parse({"typical_p": 0.5}).fields_for(Extended)).given() == {"typical_p": 0.5}
    for refused in ({"typical_p": "0.5"}, {"dump_to": "here"}, {"adapter": "here"}):
        with pytest.raises(RequestError):
            body.parse(refused)


RIGHT_CALLS = """\
from pathlib import Path
import pydantic
import tomlm
class Answer(pydantic.BaseModel): ...
model = tomlm.load(Path("a"), quantize="int8", kv_memory="4GiB", tp=None, config={"a": 1})
model.generate(["a", [1]], stop="END", max_tokens=3, temperature=1, logit_bias={7: -1}, adapter="folder")
model.chat([{"role": "user"}], json_schema=Answer, stop=["a", "b"], tools=[{}])
model.decide(Answer, "a", constraints=[tomlm.AtMost(count=1, of={"a": True}), {"type": "implies"}])
"""
WRONG_CALLS = """\
tomlm.load(quantise="int8")
tomlm.load(quantize="int3")
model.generate("a", max_length=3)
model.chat([], temprature=1)
model.stream("a", top_k="many")
model.decide(Answer, "a", instruction="b")
model.decide_many(Answer, ["a"], temperature=1)
model.engine
"""


def test_a_type_checker_refuses_a_misspelt_option_and_nothing_else(tmp_path):
    (tmp_path / "calls.py").write_text(RIGHT_CALLS + WRONG_CALLS)
    # Only the modules that shape these calls are read. With JAX and its kin, this would take a minute.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\nignore_missing_imports = True\n"
        "[mypy-tomlm,tomlm.model,tomlm.options.*,tomlm.frontend.prompts,pydantic.*]\nfollow_imports = silent\n"
    )
    command = [sys.executable, "-m", "mypy", "--config-file=mypy.ini", "calls.py"]
    environment = os.environ | {"MYPYPATH": str(Path(tomlm.__file__).parents[1])}
    report = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False).stdout
    lines = (RIGHT_CALLS + WRONG_CALLS).splitlines()
    refused = [lines[int(number) - 1] for number in re.findall(r"^calls\.py:(\d+): error", report, re.MULTILINE)]
    assert refused == WRONG_CALLS.splitlines(), report
