import dataclasses

import pytest
from typer.testing import CliRunner

from tomlm.cli import app


@dataclasses.dataclass
class Ended:
    status: int
    out: str
    err: str


@pytest.fixture
def spec_command(tmp_path, monkeypatch):
    """Run `tomlm spec ...` in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        result = CliRunner().invoke(app, ["spec", *map(str, arguments)], catch_exceptions=False)
        return Ended(result.exit_code, result.stdout, result.stderr)

    return run
