"""`tomlm spec`: tools for people who write specs."""

import functools
import json
import logging
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from tomlm.cli.console import ResultConsole, stderr
from tomlm.cli.flags import parse_pairs
from tomlm.cli.shared import load_flags
from tomlm.core.errors import TomlmError
from tomlm.core.options import CompileOptions, parse_size
from tomlm.options.load import LoadOptions

if TYPE_CHECKING:
    from tomlm.tools.gpu.report import PoolingReport, TargetReport

DIVERGES = 1

app = typer.Typer(no_args_is_help=True)

Checkpoint = typer.Argument(help="A hub id, a checkpoint folder, a golden or a config.json.", show_default=False)
Config = Annotated[str | None, typer.Option(metavar="FILE", help="The config.json for an Orbax folder.")]


@app.callback()
def _say_each_notice_once(context: typer.Context) -> None:
    """List, check, explain, verify and draft specs."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:  # Some commands compile one model several times.
        repeated = record.getMessage() in said
        said.add(record.getMessage())
        return not repeated

    for handler in logging.getLogger("tomlm").handlers:
        handler.addFilter(is_new)
        context.call_on_close(functools.partial(handler.removeFilter, is_new))


@app.command("list")
def list_specs(
    parts: Annotated[bool, typer.Option("--parts", help="Show the parts that specs can use.")] = False,
) -> None:
    """Show the shipped specs."""
    from tomlm.authoring.catalog import part_lines, spec_lines

    print(*(part_lines() if parts else spec_lines()), sep="\n")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a spec, with which editors complete and check one."""
    from tomlm.authoring.schema import spec_schema

    print(json.dumps(spec_schema(), indent=2))


@app.command()
def check(
    spec: Annotated[str, typer.Argument(help="A spec file, or a shipped spec's name.")],
    checkpoint: Annotated[str | None, Checkpoint] = None,
    config: Config = None,
) -> None:
    """Report each equation's axes, and every problem of a spec or its fit to a checkpoint. No weight is fetched."""
    from tomlm.authoring.check import check_spec
    from tomlm.authoring.outline import read_outline

    named = checkpoint or config
    findings = check_spec(spec, read_outline(named, config) if named else None)
    for line in findings.axes:
        print(line)
    for warning in findings.warnings:
        stderr.print(f"warning: {warning}", style="yellow", markup=False)
    unchecked = [findings.unchecked] if findings.unchecked else []
    if count := len(findings.problems):
        heading = f"{spec} has 1 problem:" if count == 1 else f"{spec} has {count} problems:"
        raise TomlmError("\n".join([heading, *findings.problems, *unchecked]))
    print(f"{spec}: no problems.", *unchecked)


@app.command()
@load_flags
def explain(
    model: Annotated[str, typer.Argument(help="A hub id, a folder, a spec file, a golden or a config.json.")],
    load_options: LoadOptions,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="One device's memory, such as 80GiB.")] = None,
    context: Annotated[int | None, typer.Option(min=1, help="Tokens in each sequence; by default 4,096.")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Sequences in the decode step of --target.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the resolved layers, their kernels, and the memory that the model needs, from its config alone."""
    from tomlm.authoring.explain import Explanation, Room

    kv_memory, target = load_options.kv_memory, load_options.target
    for name in load_options.given():
        if name not in (*CompileOptions.model_fields, "config", "kv_memory"):
            raise TomlmError(f"explain shows the model alone, and takes no --{name.replace('_', '-')}. Leave it out.")
    if memory and kv_memory:
        raise TomlmError("Give --memory, which also holds the weights, or --kv-memory, which does not.")
    if batch and not target:
        raise TomlmError("--batch sizes the report on a GPU. Add --target h100.")
    room = Room(context, parse_size(memory, "--memory"), kv_memory)
    explanation = Explanation(str(load_options.config or model), load_options.for_compiler(), room)
    report: PoolingReport | TargetReport | None = None
    if target:
        from tomlm.tools.gpu.report import pooling_report, target_report

        compiled, context = explanation.compiled, explanation.context
        if compiled.manifest.pooler is None:
            report = target_report(compiled, target, batch=batch or 1, context=context, kv_memory=kv_memory)
        elif batch:
            raise TomlmError("--batch sizes a decode step, and a model that embeds or scores has none. Leave it out.")
        else:
            report = pooling_report(compiled, target, context)
    if as_json:
        print(json.dumps(explanation.to_json() | ({"target": report.to_json()} if report else {})))
        return
    console = ResultConsole(markup=False, highlight=False, emoji=False)
    sections = list(explanation.sections())
    if report:
        sections.append((f"Compiled for {target}", report.rows()))
    for title, rows in sections:
        table = Table.grid(padding=(0, 2))
        for label, text in rows:
            table.add_row(f"  {label}", text)
        console.print(title, style="bold")
        console.print(table)


@app.command()
def verify(
    model: Annotated[str, typer.Argument(help="A hub id, a checkpoint folder or a golden; with --tiny, or a config.")],
    spec: Annotated[str | None, typer.Option(metavar="FILE", help="A spec file, or a shipped spec's name.")] = None,
    tiny: Annotated[bool, typer.Option("--tiny", help="Shrink the config to a random model, and record it.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Where --tiny writes its golden.")] = None,
    images: Annotated[bool, typer.Option("--images", help="With --tiny, put two pictures in the prompt.")] = False,
    prompt: Annotated[str | None, typer.Option(help="The text to run, in place of a built-in one.")] = None,
    kv_layout: Annotated[str | None, typer.Option(help="paged, contiguous or ring.")] = None,
    tolerance: Annotated[float | None, typer.Option(min=0, help="The largest log-prob gap that passes.")] = None,
) -> None:
    """Run beside transformers in float32, and name the first sublayer that diverges. Exit with 1 if one does."""
    from tomlm.authoring.golden import read_golden
    from tomlm.authoring.outline import is_golden, read_source
    from tomlm.authoring.verify import verify_checkpoint, verify_golden
    from tomlm.compiler.spec.lookup import find_spec
    from tomlm.loading.locating import locate

    if output and not tiny:
        raise TomlmError("--output names the golden that --tiny writes. Add --tiny.")
    if images and not tiny:
        raise TomlmError("--images is for the golden that --tiny writes. A checkpoint's tower is verified without it.")
    if (tiny or is_golden(model)) and (prompt, tolerance) != (None, None):
        raise TomlmError("A golden has its own prompt and tolerance. Leave out --prompt and --tolerance.")
    options = CompileOptions.parse(spec=spec, kv_layout=kv_layout)
    if tiny:
        from tomlm.authoring import remake

        source = read_source(model)
        found = find_spec(source.config, spec, source.folder)
        path = output or Path(f"{source.config.get('model_type')}.json".replace("/", "_"))
        config = remake.starting_with_images(model) if images else remake.shrunk(source.config)
        golden = remake.make(path, config, {}, None)
        print(f"Wrote {path}.")
        with tempfile.TemporaryDirectory() as folder:
            agrees = verify_checkpoint(golden.write_checkpoint(folder), options.replace(spec=found.path), print)
    elif is_golden(model):
        agrees = verify_golden(read_golden(model), options, print)
    else:
        agrees = verify_checkpoint(locate(model, weights=True, options=options), options, print, prompt, tolerance)
    if not agrees:
        raise typer.Exit(DIVERGES)


@app.command()
def new(
    checkpoint: Annotated[str, typer.Argument(help="A hub id, a checkpoint folder or a golden.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the draft to this new file.")] = None,
    config: Config = None,
) -> None:
    """Draft a spec that extends the nearest shipped one, and list what is left to explain. No weight is downloaded."""
    from tomlm.authoring.draft import draft_spec
    from tomlm.authoring.outline import read_outline

    if output and output.exists():
        raise TomlmError(f"{output} exists already. Remove it, or name another file.")
    draft = draft_spec(read_outline(checkpoint, config))
    if output is None:
        print(draft, end="")
        return
    output.write_text(draft, encoding="utf-8")
    command = shlex.join(["tomlm", "spec", "check", str(output), checkpoint, *(["--config", config] if config else [])])
    print(f"Wrote {output}. Edit it until `{command}` finds nothing.")


@app.command()
def record(
    goldens: Annotated[list[Path], typer.Argument(help="Goldens to make again, or folders of them; or a new file.")],
    start: Annotated[
        str | None, typer.Option("--from", help="A model type, a hub id, a folder, a config.json or a golden.")
    ] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change the tiny config. Repeats.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31, help="The first seed to try.")] = None,
    images: Annotated[bool, typer.Option("--images", help="With --from, put two pictures in the prompt.")] = False,
) -> None:
    """Record goldens from transformers. Each is made again from its own config, unless --from gives another."""
    paths = [each for path in goldens for each in (sorted(path.glob("*.json")) if path.is_dir() else [path])]
    if start and len(paths) != 1:
        raise TomlmError(f"Name one golden with --from, not {len(paths)}.")
    if not paths:
        raise TomlmError("Name at least one golden, not 0.")
    if images and not start:
        raise TomlmError("--images makes a new golden, so it needs --from. One that has pictures keeps them.")
    settings = parse_pairs("--set", changes or [])
    from tomlm.authoring import remake

    begin = remake.starting_with_images if images else remake.starting_config
    config = begin(start) if start else None
    failures = []
    for path in paths:
        try:
            print(f"{path}: seed {remake.make(path, config, settings, seed).seed}", flush=True)
        except TomlmError as error:
            failures.append(f"{path}: {error}")
    if failures:
        raise TomlmError("\n".join(failures))
