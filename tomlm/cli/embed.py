"""`tomlm embed`."""

import functools

from tomlm.cli.flags import with_flags
from tomlm.cli.job import InputOption, OutputOption, run_with_progress
from tomlm.cli.shared import ModelArgument, load_flags, open_frontend
from tomlm.core.errors import TomlmError
from tomlm.options import LoadOptions
from tomlm.options.pooling import DEFAULT_EMBEDDER, EmbedOptions


@load_flags
@with_flags(EmbedOptions, "options", panel="Embedding options")
def embed(
    model: ModelArgument = DEFAULT_EMBEDDER,
    *,
    input_path: InputOption,
    output_path: OutputOption,
    options: EmbedOptions,
    load_options: LoadOptions,
) -> None:
    """Embed the "text" of each line or row of a file. Run it again to resume."""
    from tomlm.serve.jobs.embeddings import embed_lines
    from tomlm.serve.jobs.identity import frontend_identity, model_identity
    from tomlm.serve.jobs.runner import open_job
    from tomlm.serve.jobs.spreadsheet import is_spreadsheet, open_texts

    if is_spreadsheet(output_path):
        raise TomlmError(f"Vectors are written as JSON lines, so {output_path.name} is the wrong name. Use .jsonl.")
    with open_job(open_texts(input_path, "text"), output_path) as job, open_frontend(model, load_options) as frontend:
        embedder = frontend.pooling("embed")
        embedder.embed([], options)  # Options that the model refuses show now, and not as an error on every line.
        identity = {
            "command": "embed",
            **model_identity(embedder.engine.manifest),
            "options": options.model_dump(mode="json"),
            **frontend_identity(frontend, load_options),
            "plan": embedder.engine.plan,  # A model that also generates has another plan for that.
        }
        run_with_progress(job, identity, functools.partial(embed_lines, embedder=embedder, options=options))
