"""`tomlm bench`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from tomlm.cli.console import ResultConsole
from tomlm.cli.shared import load_flags, open_frontend
from tomlm.core.errors import TomlmError
from tomlm.options import DEFAULT_MODEL, LoadOptions
from tomlm.tools.bench.workload import VOCABULARY, Workload, parse_workload

if TYPE_CHECKING:
    from tomlm.tools.bench.results import BenchRun

_SERVER = "For a URL"


@load_flags
def bench(
    model: Annotated[
        str, typer.Argument(help="A model to load, a server's URL, or the .json of an earlier run to show again.")
    ] = DEFAULT_MODEL,
    *,
    preset: Annotated[
        str | None, typer.Option(help="cpu (the default), 1k/1k, 1k/8k, 8k/1k, or input/output lengths: 512/128.")
    ] = None,
    concurrency: Annotated[str | None, typer.Option(help="Numbers of users, such as 1,4,16.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the results as JSON.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw the curve, as .png, .svg or .pdf.")] = None,
    compare: Annotated[list[Path] | None, typer.Option(help="An earlier run's JSON to show too. Repeatable.")] = None,
    label: Annotated[str | None, typer.Option(help="This run's name on a chart.")] = None,
    vocab_size: Annotated[
        int | None, typer.Option(min=1, help=f"Prompts use ids below this. By default, {VOCABULARY}.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model to ask for.", rich_help_panel=_SERVER)] = None,
    api_key: Annotated[str | None, typer.Option(help="The server's key.", rich_help_panel=_SERVER)] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="How many it uses.", rich_help_panel=_SERVER)] = None,
    load_options: LoadOptions,
) -> None:
    """Measure latency and throughput as the number of users grows."""
    from tomlm.tools.bench.chart import draw
    from tomlm.tools.bench.results import BenchRun
    from tomlm.tools.bench.sweep import sweep
    from tomlm.tools.bench.targets import over_http

    workload = parse_workload("cpu" if preset is None else preset, concurrency)
    others = [BenchRun.read(path) for path in compare or ()]
    if chart and chart.suffix not in (".png", ".svg", ".pdf"):
        raise TomlmError(f"Cannot draw {chart}. End its name with .png, .svg or .pdf.")
    for path in filter(None, (output, chart)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise TomlmError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
    is_url, is_earlier_run = model.startswith(("http://", "https://")), model.endswith(".json")
    if not is_url and (name, api_key, devices) != (None, None, None):
        raise TomlmError("--name, --api-key and --devices describe a server. Give its URL, or leave them out.")
    if is_earlier_run and (preset, concurrency, vocab_size) != (None, None, None):
        raise TomlmError("An earlier run is only shown again. Leave out --preset, --concurrency and --vocab-size.")
    if (is_url or is_earlier_run) and (given := load_options.given()):
        flag = "--" + next(iter(given)).replace("_", "-")
        raise TomlmError(f"{flag} applies only to a model that this command loads. Leave it out.")

    if is_earlier_run:
        run = BenchRun.read(Path(model))
    elif is_url:
        run = sweep(over_http(model, name, api_key, devices or 1), workload, vocab_size or VOCABULARY)
    else:
        run = _measure_model(model, load_options, workload, vocab_size or VOCABULARY)
    run = run.model_copy(update={"label": label or run.label})

    if output:
        output.write_text(run.model_dump_json(indent=2) + "\n", encoding="utf-8")
    for shown in (run, *others):
        ResultConsole().print(_table(shown))
    if chart:
        draw([run, *others], chart)


def _measure_model(model: str, load_options: LoadOptions, workload: Workload, vocabulary: int) -> "BenchRun":
    from tomlm.tools.bench.sweep import sweep
    from tomlm.tools.bench.targets import in_process

    with open_frontend(model, load_options) as frontend:
        longest, context = workload.input_tokens + workload.output_tokens, frontend.engine.max_context
        if longest > context:
            raise TomlmError(
                f"This preset needs a context of {longest:,} tokens, and the model has {context:,}. "
                "Choose a shorter one, or raise --max-context or --kv-memory."
            )
        frontend.engine.warm_up()
        return sweep(in_process(frontend), workload, min(vocabulary, frontend.manifest.vocab_size))


def _table(run: "BenchRun") -> Table:
    title = f"{run.label}: {run.input_tokens} tokens in, {run.output_tokens} out"
    table = Table(title=Text(title), caption="Times are in ms: median / p99.", box=box.SIMPLE_HEAD)
    for heading in ("Users", "In tok/s", "Out tok/s", "First token", "Per token", "End to end"):
        table.add_column(heading, justify="right")
    for point in run.points:
        rates = (point.input_tokens_per_second, point.output_tokens_per_second)
        spreads = (point.first_token_seconds, point.output_token_seconds, point.latency_seconds)
        times = (f"{_milliseconds(spread.median)} / {_milliseconds(spread.p99)}" for spread in spreads)
        table.add_row(str(point.concurrency), *(f"{rate:.1f}" for rate in rates), *times)
    return table


def _milliseconds(seconds: float) -> str:
    decimals = 1 if seconds < 0.1 else 0
    return f"{1000 * seconds:.{decimals}f}"
