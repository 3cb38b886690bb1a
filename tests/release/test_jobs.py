"""Jobs that the release began."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from tomlm.cli import app

COMMANDS = {
    "batch": "batch -i requests.jsonl",
    "batch_own_spec": "batch -i requests.jsonl --spec mine.toml --chat-format qwen --quantize int8",
    "decide": "decide -i texts.jsonl --schema schema.json --options options.json",
}


@pytest.fixture
def jobs(release, tmp_path, monkeypatch):
    folder = shutil.copytree(release / "jobs", tmp_path / "jobs")
    monkeypatch.chdir(folder)
    return folder


def resume(name):
    arguments = f"{COMMANDS[name]} checkpoint -o {name}.out.jsonl --max-step-tokens 16 --max-sequences 1"
    return CliRunner().invoke(app, arguments.split(), catch_exceptions=False)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_job_resumes(jobs, name):
    output = jobs / f"{name}.out.jsonl"
    *finished, _torn = output.read_text().splitlines()
    assert resume(name).exit_code == 0
    lines = output.read_text().splitlines()
    assert lines[: len(finished)] == finished
    records = [json.loads(line) for line in lines]
    assert sorted(record["line"] for record in records) == [1, 2, 3, 4]
    assert not any(record.get("error") for record in records)


def test_a_job_does_not_resume_under_another_spec(jobs):
    (jobs / "mine.toml").write_text('extends = "mistral"\n\n[config]\nsliding_window = 9\n')
    result = resume("batch_own_spec")
    assert result.exit_code != 0
    assert "begun with a different model" in " ".join(result.stderr.split())
