"""`tomlm batch`."""

import functools
from typing import Any

from tomlm.cli.hosts import host_flags
from tomlm.cli.job import InputOption, OutputOption, run_with_progress
from tomlm.cli.shared import DEFAULT_MODEL, ChatFormatOption, ModelArgument, compile_flags, load_model


@host_flags
@compile_flags
def batch(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    input_path: InputOption,
    output_path: OutputOption,
    chat_format: ChatFormatOption = None,
    compile_options: dict[str, Any],
    host_index: int | None,
) -> None:
    """Answer a file of requests in OpenAI's batch format. Run it again to resume."""
    from tomlm.chat.chat_format import read_format
    from tomlm.serve.jobs import lockstep
    from tomlm.serve.jobs.batch import answer_lines, warn_of_repeated_ids
    from tomlm.serve.jobs.runner import model_identity, open_job
    from tomlm.serve.protocol import Service

    chosen_format = None if chat_format is None else read_format(chat_format).model_dump(exclude_unset=True)
    if host_index:  # Only host 0 has the files.
        with load_model(model, compile_options) as loaded:
            lockstep.follow(Service(loaded, chat_format=chat_format).answer, loaded.engine)
        return
    with open_job(input_path, output_path) as job:
        warn_of_repeated_ids(job.input)
        with load_model(model, compile_options) as loaded:
            answer = Service(loaded, chat_format=chat_format).answer
            # With a second batch waiting, the engine never has to run short.
            window = 2 * max(bucket.sequences for bucket in loaded.manifest.buckets)
            if host_index is None:
                work = functools.partial(answer_lines, answer=answer, window=window)
            else:
                work = functools.partial(lockstep.lead, answer=answer, engine=loaded.engine, window=window)
            identity = {"command": "batch", **model_identity(loaded.manifest), "chat_format": chosen_format}
            run_with_progress(job, identity, work)
