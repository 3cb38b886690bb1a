"""`tomlm batch`."""

import functools

from tomlm.cli.hosts import host_flags
from tomlm.cli.job import InputOption, OutputOption, run_with_progress
from tomlm.cli.shared import ChatFormatOption, ModelArgument, load_flags, open_frontend
from tomlm.options import DEFAULT_MODEL, LoadOptions


@load_flags
@host_flags
def batch(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    input_path: InputOption,
    output_path: OutputOption,
    chat_format: ChatFormatOption = None,
    load_options: LoadOptions,
) -> None:
    """Answer a file of requests in OpenAI's batch format. Run it again to resume."""
    from tomlm.chat.chat_format import read_format
    from tomlm.serve.jobs.batch import REQUEST_KEY, answer_lines, warn_of_repeated_ids, window_for
    from tomlm.serve.jobs.identity import batch_identity
    from tomlm.serve.jobs.reader import InputFile
    from tomlm.serve.jobs.runner import open_job
    from tomlm.serve.protocol import Service

    if chat_format is not None:
        read_format(chat_format)  # Find a mistake before the model loads.
    with open_job(InputFile(input_path, REQUEST_KEY), output_path) as job:
        warn_of_repeated_ids(job.input)
        with open_frontend(model, load_options) as frontend:
            answer = Service(frontend, chat_format=chat_format).answer
            work = functools.partial(answer_lines, answer=answer, window=window_for(frontend.manifest))
            run_with_progress(job, batch_identity(frontend, load_options, chat_format), work)
