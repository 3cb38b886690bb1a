"""`tomlm serve`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from tomlm.cli.hosts import host_flags
from tomlm.cli.shared import ChatFormatOption, ModelArgument, load_flags, open_frontend
from tomlm.core.errors import TomlmError
from tomlm.options import DEFAULT_MODEL, LoadOptions


@load_flags
@host_flags
def serve(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="TOMLM_API_KEY", help="Require this key everywhere but /health.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Let web pages from here use the server. Repeatable.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What requests call the model. By default, MODEL.")] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME=DIR", help="Serve a LoRA adapter as the model NAME. Repeatable.")
    ] = None,
    chat_format: ChatFormatOption = None,
    max_requests: Annotated[int, typer.Option(min=1, help="Open requests beyond this many get a 429.")] = 512,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Offer /v1/files and /v1/batches, and keep them here.")
    ] = None,
    load_options: LoadOptions,
) -> None:
    """Serve OpenAI's and Anthropic's APIs over HTTP."""
    from tomlm.chat.chat_format import read_format
    from tomlm.serve.batches.folder import claim_data_folder
    from tomlm.serve.batches.store import BatchStore
    from tomlm.serve.batches.worker import BatchWorker
    from tomlm.serve.http.origins import parse_origin
    from tomlm.serve.http.process import claim, run
    from tomlm.serve.jobs.identity import batch_identity
    from tomlm.serve.protocol import Service

    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise TomlmError("The API key is empty, or has white space at an end, so no client could send it. Set another.")
    adapters = _parse_adapters(adapter or [])
    origins = [parse_origin(origin) for origin in allow_origin or []]
    if chat_format is not None:
        read_format(chat_format)  # Find a mistake before the model loads.
    data_dir = data_dir and data_dir.expanduser()
    with claim(host, port) as socket, claim_data_folder(data_dir) if data_dir else contextlib.nullcontext():
        store = BatchStore(data_dir) if data_dir else None
        with open_frontend(model, load_options) as frontend:
            service = Service(
                frontend, name=name or model, adapters=adapters, chat_format=chat_format, keeps_responses=True
            )
            batches = None
            if store:
                names = [service.name, {name: frontend.adapter(adapters[name]).digest for name in sorted(adapters)}]
                identity = batch_identity(frontend, load_options, chat_format) | {"names": names}
                batches = BatchWorker(store, service, identity)
            run(service, socket, api_key=api_key, max_requests=max_requests, origins=origins, batches=batches)


def _parse_adapters(pairs: list[str]) -> dict[str, Path]:
    adapters: dict[str, Path] = {}
    for pair in pairs:
        name, _, folder = pair.partition("=")
        if not name or not folder:
            raise TomlmError(f"--adapter takes NAME=DIR, such as sql=./adapters/sql, not '{pair}'.")
        if name in adapters:
            raise TomlmError(f"Two adapters are named '{name}'. Give each its own name.")
        adapters[name] = Path(folder).expanduser()
    return adapters
