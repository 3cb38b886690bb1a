import socket

import pytest
from typer.testing import CliRunner

from tomlm.cli import app


def refusal(tmp_path, *flags):
    result = CliRunner().invoke(app, ["serve", str(tmp_path), *flags])
    assert result.exit_code == 2
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--adapter=folder"], "NAME=DIR"),
        (["--adapter=a=x", "--adapter=a=y"], "Two adapters"),
        (["--chat-format=quen"], "Did you mean 'qwen'"),
        (["--api-key="], "API key is empty"),
    ],
)
def test_bad_flags_are_found_before_the_model_loads(tmp_path, flags, message):
    assert message in refusal(tmp_path, "--port=0", *flags)


def test_a_taken_port_is_found_before_the_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another" in refusal(tmp_path, f"--port={taken.getsockname()[1]}")
