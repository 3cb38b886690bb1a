"""`tomlm decide`."""

import functools
import logging
from pathlib import Path
from typing import Annotated

import typer

from tomlm.cli.console import stderr
from tomlm.cli.flags import with_flags
from tomlm.cli.hosts import host_flags
from tomlm.cli.job import run_with_progress
from tomlm.cli.shared import ModelArgument, load_flags, open_frontend
from tomlm.core.files import read_json
from tomlm.options import DEFAULT_MODEL, DecideOptions, LoadOptions

logger = logging.getLogger(__name__)

MAX_SCHEMA_BYTES = 16 * 2**20

SchemaOption = Annotated[Path, typer.Option(help="A JSON Schema of boolean, enum and multi-select fields.")]
OptionsOption = Annotated[
    Path | None, typer.Option(help="A JSON file of instructions, examples, constraints and other options.")
]
AnswerOption = Annotated[
    list[str] | None,
    typer.Option(metavar="[FIELD=]COLUMN", help="A column, or a line's key, of right answers to measure by. Repeats."),
]


@load_flags
@with_flags(DecideOptions, "decide_options", panel="Decision options")
@host_flags
def decide(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    schema: SchemaOption,
    input_path: Annotated[Path, typer.Option("--input", "-i", help="A JSONL, .csv or .tsv file.")],
    output_path: Annotated[Path, typer.Option("--output", "-o", help="The JSONL, .csv or .tsv file to write.")],
    text_column: Annotated[str, typer.Option(help="The column, or the key of a line, that holds the text.")] = "text",
    encoding: Annotated[str | None, typer.Option(help="A CSV file's encoding, if it is not Unicode: cp1252.")] = None,
    answer_column: AnswerOption = None,
    options: OptionsOption = None,
    decide_options: DecideOptions,
    load_options: LoadOptions,
) -> None:
    """Decide a schema's fields for the text of each line or row of a file. Run it again to resume."""
    from tomlm.decide import Decider, DecisionSummary
    from tomlm.decide.fields import read_fields
    from tomlm.serve.jobs.decision_answers import AnswerColumns
    from tomlm.serve.jobs.decision_sheet import records_path, write_sheet
    from tomlm.serve.jobs.decisions import decide_lines
    from tomlm.serve.jobs.identity import frontend_identity, model_identity
    from tomlm.serve.jobs.runner import open_job
    from tomlm.serve.jobs.spreadsheet import is_spreadsheet, open_texts

    json_schema = read_json(schema, MAX_SCHEMA_BYTES)
    fields = read_fields(json_schema)  # A mistake shows now, and not after the model has loaded.
    chosen = DecideOptions.parse(**(read_json(options, MAX_SCHEMA_BYTES) if options else {}) | decide_options.given())
    source = open_texts(input_path, text_column, encoding)
    answers = AnswerColumns(source, fields, answer_column or ())
    records = records_path(output_path, input_path) if is_spreadsheet(output_path) else output_path
    with open_job(source, records) as job, open_frontend(model, load_options) as frontend:
        decider = Decider(frontend, json_schema, chosen)
        identity = {
            "command": "decide",
            **model_identity(frontend.manifest),
            "schema": json_schema,
            "options": chosen.model_dump(mode="json", include=chosen.model_fields_set - {"adapter"}),
            "adapter": chosen.adapter and frontend.adapter(chosen.adapter).digest,
            **frontend_identity(frontend, load_options),
        }
        if text_column != "text" or encoding:  # Other jobs keep the note that they have always had.
            identity["command"] = ["decide", text_column, encoding]
        run_with_progress(job, identity, functools.partial(decide_lines, decider=decider, key=text_column))
        summary = DecisionSummary(json_schema)
        for line, record in job.in_order():  # These include the records of earlier runs.
            if not record["error"]:
                summary.add(record, answers.of(line))
        stderr.print(str(summary), markup=False)
        summary.warn(chosen.debias)
        if is_spreadsheet(output_path):
            write_sheet(output_path, job, list(fields), text_column, may_abstain=chosen.min_margin is not None)
            logger.info("Wrote %s", output_path)
