"""`tomlm batch`."""

import functools

from tomlm.cli.hosts import host_flags
from tomlm.cli.job import InputOption, OutputOption, frontend_identity, run_with_progress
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
    from tomlm.serve.jobs.batch import answer_lines, warn_of_repeated_ids
    from tomlm.serve.jobs.runner import model_identity, open_job
    from tomlm.serve.protocol import Service

    chosen_format = None if chat_format is None else read_format(chat_format).model_dump(exclude_unset=True)
    with open_job(input_path, output_path) as job:
        warn_of_repeated_ids(job.input)
        with open_frontend(model, load_options) as frontend:
            answer = Service(frontend, chat_format=chat_format).answer
            # With a second batch waiting, the engine never has to run short.
            window = 2 * max(bucket.sequences for bucket in frontend.manifest.buckets)
            work = functools.partial(answer_lines, answer=answer, window=window)
            identity = {"command": "batch", **model_identity(frontend.manifest), "chat_format": chosen_format}
            identity |= frontend_identity(frontend, load_options) | {"defaults": frontend.defaults}
            run_with_progress(job, identity, work)
