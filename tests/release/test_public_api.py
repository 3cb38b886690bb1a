"""What no release may take away. Adding to these lists is fine; changing or removing an entry breaks users."""

import dataclasses
import inspect
import subprocess
import sys

import typer

import tomlm
from tests.serve.protocol.scripted import scripted
from tomlm import authoring
from tomlm.cli import app
from tomlm.decide import Telemetry
from tomlm.options import DecideOptions, LoadOptions, RequestOptions
from tomlm.options.keywords import RequestKeywords
from tomlm.serve.http.app import create_app

COMPILE = {
    *("spec", "dtype", "quantize", "kv_layout", "kv_dtype", "max_context", "max_sequences", "max_step_tokens"),
    *("kv_memory", "tp", "ep", "draft", "draft_quantize", "max_adapters", "adapter_rank", "random_weights", "target"),
    *("config", "tokenizer", "relower", "chat_template"),
}
REQUEST = {
    *("max_new_tokens", "n", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty"),
    *("frequency_penalty", "no_repeat_ngram_size", "logit_bias", "seed", "stop", "ignore_eos", "logprobs"),
    *("crop_prompt", "adapter", "json_schema", "regex", "system", "min_tokens", "stop_token_ids"),
    "continue_final_message",
}


def flags(names):
    return {f"--{name.replace('_', '-')}" for name in names}


def test_names():
    constraints = ["AtLeast", "AtMost", "Excludes", "Implies"]
    others = [
        "Completion",
        "Decision",
        "DecisionSummary",
        "FieldDecision",
        "Model",
        "Timings",
        "TomlmError",
        "as_function",
        "load",
    ]
    assert tomlm.__all__ == sorted(constraints + others)
    assert all(getattr(tomlm, name).__name__ == name for name in tomlm.__all__)
    assert authoring.__all__ == ["Golden", "GoldenMismatch", "check_golden", "record_golden"]


def test_methods_and_results():
    expected = {
        "generate": ["prompts", "per_prompt", "options"],
        "agenerate": ["prompts", "per_prompt", "options"],
        "achat": ["messages", "tools", "options"],
        "astream": ["prompt", "options"],
        "tokenize": ["prompt", "add_special_tokens"],
        "detokenize": ["ids", "keep_special_tokens"],
        "update_weights": ["weights"],
        "chat": ["messages", "tools", "options"],
        "stream": ["prompt", "options"],
        "decide": ["schema", "context", "options"],
        "decide_many": ["schema", "contexts", "options"],
        "embed": ["texts", "options"],
        "rerank": ["query", "documents", "options"],
        "classify": ["texts", "options"],
        "close": [],
    }
    assert {name: list(inspect.signature(getattr(tomlm.Model, name)).parameters)[1:] for name in expected} == expected
    assert [name for name in dir(tomlm.Model(None)) if not name.startswith("_")] == sorted(expected)
    assert [field.name for field in dataclasses.fields(tomlm.Completion)] == [
        *("prompt_ids", "token_ids", "text", "finish_reason", "timings"),
        *("token_logprobs", "prompt_logprobs", "top_logprobs"),
    ]
    assert [field.name for field in dataclasses.fields(tomlm.Timings)] == [
        *("first_token_seconds", "total_seconds", "decode_tokens_per_second", "cached_tokens", "accepted_tokens")
    ]


def test_a_chats_reply():
    tools = [{"type": "function", "function": {"name": "now"}}]
    frontend = scripted('<tool_call>{"name": "now", "arguments": {}}</tool_call>').frontend
    reply = tomlm.Model(frontend).chat([{"role": "user", "content": "Hi"}], tools=tools)
    assert isinstance(reply, tomlm.Completion)
    assert set(dir(reply)) >= {"content", "reasoning", "tool_calls", "message"}
    assert set(dir(reply.tool_calls[0])) >= {"id", "name", "arguments", "arguments_text"}
    assert reply.to_dict().keys() == {"prompt_ids", "token_ids", "text", "finish_reason", "timings"}


def test_decisions():
    def names(result):
        return [field.name for field in dataclasses.fields(result)]

    assert names(tomlm.Decision) == ["value", "fields", "telemetry", "abstained"]
    assert names(tomlm.FieldDecision) == ["value", "probabilities", "margin", "allowed_mass"]
    assert names(Telemetry) == [
        *("rows_seconds", "prefill_seconds", "score_seconds", "assemble_seconds", "contexts_per_pass"),
        *("prompt_tokens", "cached_tokens", "scored_tokens"),
    ]
    assert tomlm.Implies.model_fields.keys() == tomlm.Excludes.model_fields.keys() == {"type", "when", "then"}
    assert tomlm.AtMost.model_fields.keys() == tomlm.AtLeast.model_fields.keys() == {"type", "count", "of"}
    assert DecideOptions.model_fields.keys() == {
        *("instructions", "examples", "constraints", "depends_on", "subtract_prior", "adapter", "chat_template_kwargs"),
        *("debias", "min_margin"),
    }


def test_routes():
    routes = {route.path for route in create_app(scripted(""), api_key=None, max_requests=1).routes}
    assert routes >= {"/v1/completions", "/v1/chat/completions", "/v1/decide", "/v1/models", "/health", "/metrics"}
    assert routes >= {"/v1/responses", "/v1/responses/{id}", "/v1/messages", "/v1/messages/count_tokens"}
    assert routes >= {"/v1/files", "/v1/files/{id}/content", "/v1/batches", "/v1/batches/{id}/cancel"}
    assert routes >= {"/tokenize", "/detokenize"}


def test_options():
    only_in_python = {"choices", "chat_template_kwargs", "top_logprobs", "keep_special_tokens"}
    assert LoadOptions.model_fields.keys() >= COMPILE
    assert RequestOptions.model_fields.keys() >= REQUEST | only_in_python
    others = RequestKeywords.__annotations__.keys()
    assert others >= {"max_tokens", "skip_special_tokens", "structured_outputs", "add_generation_prompt"}


def test_commands_and_flags():
    program = typer.main.get_command(app)
    assert "--version" in {flag for option in program.params for flag in option.opts}
    commands = program.commands
    assert commands.keys() >= {"run", "chat", "compile", "serve", "batch", "decide", "bench", "spec"}
    assert commands["spec"].commands.keys() >= {"list", "check", "explain", "verify", "new", "schema", "record"}
    taken = {name: {flag for option in command.params for flag in option.opts} for name, command in commands.items()}
    assert taken["run"] >= flags({*COMPILE, *REQUEST, "prompt", "prompt_ids", "raw", "json", "template_arg", "choice"})
    assert taken["run"] >= flags({"stdin", "max_tokens", "max_model_len"})
    assert taken["chat"] >= flags({*COMPILE, *REQUEST, "chat_format", "json"})
    assert taken["compile"] >= flags(COMPILE) | {"-o"}
    assert taken["serve"] >= flags(
        {
            *COMPILE,
            "host",
            "port",
            "api_key",
            "name",
            "adapter",
            "chat_format",
            "max_requests",
            "allow_origin",
            "data_dir",
        }
    )
    assert taken["batch"] >= flags(COMPILE) | {"-i", "-o", "--chat-format"}
    assert taken["decide"] >= flags(COMPILE) | {"--schema", "--options", "-i", "-o", "--text-column", "--encoding"}
    assert taken["bench"] >= flags({*COMPILE, "preset", "concurrency", "output", "chart", "compare", "label"})
    assert taken["bench"] >= flags({"vocab_size", "name", "api_key", "devices"})
    assert taken["run"] & taken["batch"] & taken["serve"] & taken["decide"] >= flags(
        {"coordinator", "hosts", "host_index"}
    )


def test_import_and_help_start_no_back_end():
    script = """
import contextlib, sys
import tomlm.cli
with contextlib.suppress(SystemExit):
    tomlm.cli.main(["run", "--help"])
assert "jax" not in sys.modules
from tomlm import *
from jax._src import xla_bridge
assert not xla_bridge.backends_are_initialized()
"""
    result = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "Usage" in result.stdout
