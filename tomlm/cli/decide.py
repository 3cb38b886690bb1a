"""`tomlm decide`."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from tomlm.cli.hosts import host_flags
from tomlm.cli.job import InputOption, OutputOption, frontend_identity, run_with_progress
from tomlm.cli.shared import ModelArgument, load_flags, open_frontend
from tomlm.core.files import read_json
from tomlm.options import DEFAULT_MODEL, DecideOptions, LoadOptions

MAX_SCHEMA_BYTES = 16 * 2**20

SchemaOption = Annotated[Path, typer.Option(help="A JSON Schema of boolean, enum and multi-select fields.")]
OptionsOption = Annotated[
    Path | None, typer.Option(help="A JSON file of instructions, examples, constraints and other options.")
]


@load_flags
@host_flags
def decide(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    schema: SchemaOption,
    input_path: InputOption,
    output_path: OutputOption,
    options: OptionsOption = None,
    load_options: LoadOptions,
) -> None:
    """Decide a schema's fields for the "text" of each line of a file. Run it again to resume."""
    from tomlm.decide import Decider
    from tomlm.decide.fields import read_fields
    from tomlm.serve.jobs.decisions import decide_lines
    from tomlm.serve.jobs.runner import model_identity, open_job

    json_schema = read_json(schema, MAX_SCHEMA_BYTES)
    read_fields(json_schema)  # A mistake shows now, and not after the model has loaded.
    chosen = DecideOptions.parse(**(read_json(options, MAX_SCHEMA_BYTES) if options else {}))
    with open_job(input_path, output_path) as job, open_frontend(model, load_options) as frontend:
        decider = Decider(frontend, json_schema, chosen)
        identity = {
            "command": "decide",
            **model_identity(frontend.manifest),
            "schema": json_schema,
            "options": chosen.model_dump(mode="json", include=chosen.model_fields_set - {"adapter"}),
            "adapter": chosen.adapter and frontend.adapter(chosen.adapter).digest,
            **frontend_identity(frontend, load_options),
        }
        run_with_progress(job, identity, functools.partial(decide_lines, decider=decider))
