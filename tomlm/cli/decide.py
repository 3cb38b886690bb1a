"""`tomlm decide`."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

from tomlm.cli.job import InputOption, OutputOption, run_with_progress
from tomlm.cli.shared import DEFAULT_MODEL, ModelArgument, compile_flags, load_model
from tomlm.core.files import read_json

MAX_SCHEMA_BYTES = 16 * 2**20

SchemaOption = Annotated[Path, typer.Option(help="A JSON Schema of boolean, enum and multi-select fields.")]
OptionsOption = Annotated[
    Path | None, typer.Option(help="A JSON file of instructions, examples, constraints and other options.")
]


@compile_flags
def decide(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    schema: SchemaOption,
    input_path: InputOption,
    output_path: OutputOption,
    options: OptionsOption = None,
    compile_options: dict[str, Any],
) -> None:
    """Decide a schema's fields for the "text" of each line of a file. Run it again to resume."""
    from tomlm.decide import DecideOptions, Decider
    from tomlm.decide.fields import read_fields
    from tomlm.serve.jobs.decisions import decide_lines
    from tomlm.serve.jobs.runner import model_identity, open_job

    json_schema = read_json(schema, MAX_SCHEMA_BYTES)
    read_fields(json_schema)  # A mistake shows now, and not after the model has loaded.
    chosen = DecideOptions.parse(**(read_json(options, MAX_SCHEMA_BYTES) if options else {}))
    with open_job(input_path, output_path) as job, load_model(model, compile_options) as loaded:
        decider = Decider(loaded, json_schema, chosen)
        identity = {
            "command": "decide",
            **model_identity(loaded.manifest),
            "schema": json_schema,
            "options": chosen.model_dump(mode="json", include=chosen.model_fields_set - {"adapter"}),
            "adapter": chosen.adapter and loaded.adapter(chosen.adapter).digest,
        }
        run_with_progress(job, identity, functools.partial(decide_lines, decider=decider))
