"""The flags that commands share, written as the signatures that Typer reads. Each has its Python option's name."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _flag(panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


def _model(help: str, *names: str, metavar: str | None = None) -> Any:
    return _flag("Compile options", help, *names, metavar=metavar)


def _request(help: str, *names: str, metavar: str | None = None) -> Any:
    return _flag("Request options", help, *names, metavar=metavar)


def _hosts(help: str, metavar: str | None = None) -> Any:
    return _flag("Several hosts", help, metavar=metavar)


def compile_options(
    spec: Annotated[str | None, _model("A spec file, or a shipped spec's name.", metavar="FILE")] = None,
    dtype: Annotated[str | None, _model("float32 or bfloat16. By default, as stored.")] = None,
    quantize: Annotated[str | None, _model("int8, int4 or fp8.")] = None,
    kv_layout: Annotated[str | None, _model("paged, contiguous or ring. By default, as in the spec.")] = None,
    kv_dtype: Annotated[str | None, _model("The dtype of cached keys and values.")] = None,
    max_context: Annotated[int | None, _model("The most tokens in a sequence.")] = None,
    max_sequences: Annotated[int | None, _model("The most sequences in one step.")] = None,
    max_step_tokens: Annotated[int | None, _model("The most tokens in one step.")] = None,
    kv_memory: Annotated[str | None, _model("The size of the KV pool, such as 4GiB.", metavar="SIZE")] = None,
    tp: Annotated[int | None, _model("Devices that share each layer.")] = None,
    ep: Annotated[int | None, _model("Devices that share the experts.")] = None,
    draft: Annotated[str | None, _model("Speculate with ngram, or with a smaller MODEL.")] = None,
    draft_quantize: Annotated[str | None, _model("Quantise the draft model.")] = None,
    max_adapters: Annotated[int | None, _model("LoRA adapters that can share a batch.")] = None,
    adapter_rank: Annotated[int | None, _model("The highest rank of an adapter.")] = None,
    random_weights: Annotated[bool, _model("Draw the weights instead of reading them.", "--random-weights")] = False,
    target: Annotated[str | None, _model("Compile for a GPU that need not be here, such as h100.")] = None,
    config: Annotated[Path | None, _model("The config.json for an Orbax folder.", metavar="FILE")] = None,
    tokenizer: Annotated[str | None, _model("A folder or hub id to take the tokenizer from.")] = None,
    relower: Annotated[bool, _model("Open an artifact without reading its programs.", "--relower")] = False,
) -> None: ...


def request_options(
    max_new_tokens: Annotated[int | None, _request("By default, until a chat ends; 256 for a raw prompt.")] = None,
    n: Annotated[int | None, _request("Samples for each prompt.", "--n")] = None,
    temperature: Annotated[float | None, _request("0 is greedy. Sampling defaults are the checkpoint's.")] = None,
    top_k: Annotated[int | None, _request("Keep the likeliest K tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _request("Keep the likeliest tokens that add up to P.")] = None,
    min_p: Annotated[float | None, _request("Keep tokens at least P times as likely as the best.")] = None,
    repetition_penalty: Annotated[float | None, _request("Divides the logits of tokens seen so far.")] = None,
    presence_penalty: Annotated[float | None, _request("Subtracted from each token generated so far.")] = None,
    frequency_penalty: Annotated[float | None, _request("Subtracted for each time a token was generated.")] = None,
    no_repeat_ngram_size: Annotated[int | None, _request("Never repeat a run of this many tokens.")] = None,
    logit_bias: Annotated[list[str] | None, _request("Add to a token's logit. Repeats.", metavar="ID=BIAS")] = None,
    seed: Annotated[int | None, _request("Make sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, _request("End before this text. Repeats.")] = None,
    ignore_eos: Annotated[bool, _request("Go on past end-of-sequence tokens.", "--ignore-eos")] = False,
    logprobs: Annotated[bool, _request("Report log-probs of prompt and output, as JSON.", "--logprobs")] = False,
    crop_prompt: Annotated[bool, _request("Drop the start of an overlong prompt.", "--crop-prompt")] = False,
    adapter: Annotated[Path | None, _request("A PEFT LoRA folder.", metavar="DIR")] = None,
    json_schema: Annotated[str | None, _request("Hold the output to a schema: a file, or the JSON itself.")] = None,
    regex: Annotated[str | None, _request("Hold the output to a regular expression.")] = None,
    choice: Annotated[list[str] | None, _request("Hold the output to one of these. Repeats.")] = None,
    system: Annotated[str | None, _request("The system message.")] = None,
    template_arg: Annotated[list[str] | None, _request("For the chat template. Repeats.", metavar="KEY=VALUE")] = None,
) -> None: ...


def host_index(
    coordinator: Annotated[str | None, _hosts("Where the first host listens for the others.", "ADDRESS:PORT")] = None,
    hosts: Annotated[int | None, _hosts("How many hosts run this command.")] = None,
    host_index: Annotated[int | None, _hosts("This host's number, from 0. Host 0 writes the output.")] = None,
) -> None: ...
