"""What the commands that run over a file have in common: their paths, progress and summary."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import MofNCompleteColumn, Progress

from tomlm.cli.console import stderr
from tomlm.options import LoadOptions

if TYPE_CHECKING:
    from tomlm.frontend import Frontend
    from tomlm.serve.jobs.runner import Job, Tally, Work

InputOption = Annotated[Path, typer.Option("--input", "-i", help="A JSONL file.", show_default=False)]
OutputOption = Annotated[
    Path, typer.Option("--output", "-o", help="The JSONL file to write, or to resume.", show_default=False)
]

_SECONDS_BETWEEN_LOG_LINES = 30


def frontend_identity(frontend: "Frontend", options: LoadOptions) -> dict[str, Any]:
    """What a job's results depend on that the manifest does not show.

    A note in format 1 has none of this, so it is compared only if it was noted. "chat_template_flag" is always
    compared, since no such job can have begun with `--chat-template`.
    """
    from tomlm.core.contract.drafter import DRAFTER_PLAN

    plan = json.loads(frontend.any_engine.plan)
    plan.pop(DRAFTER_PLAN, None)  # A drafter changes only the speed.
    template = frontend.chat_template if frontend.has_chat_template else None
    identity: dict[str, Any] = {
        "plan": plan,
        "tokenizer": frontend.tokenizer.json if frontend.has_tokenizer else None,
        "chat_template": template and [template.source, template.tool_source],
    }
    if options.chat_template:
        identity["chat_template_flag"] = True
    return identity


def batch_identity(frontend: "Frontend", options: LoadOptions, chat_format: str | None) -> dict[str, Any]:
    """All that the answers to a file of requests depend on."""
    from tomlm.chat.chat_format import read_format
    from tomlm.serve.jobs.runner import model_identity

    chosen_format = None if chat_format is None else read_format(chat_format).model_dump(exclude_unset=True)
    identity = {"command": "batch", **model_identity(frontend.manifest), "chat_format": chosen_format}
    return identity | frontend_identity(frontend, options) | {"defaults": frontend.defaults}


def run_with_progress(job: "Job", identity: dict[str, Any], work: "Work") -> None:
    start = last_logged = time.monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        task = bar.add_task("Running", total=job.input.size)

        def show(tally: "Tally") -> None:
            nonlocal last_logged
            bar.update(task, completed=tally.done)
            if bar.disable and time.monotonic() - last_logged > _SECONDS_BETWEEN_LOG_LINES:
                last_logged = time.monotonic()
                stderr.print(f"{tally.done:,} of {tally.total:,} lines done")

        tally = job.run(identity, work, show)
    resumed = f", {tally.resumed:,} of them from an earlier run" if tally.resumed else ""
    stderr.print(
        f"{tally.results:,} results and {tally.errors:,} errors are in {job.journal.path}{resumed}. "
        f"This run took {time.monotonic() - start:.1f} s.",
        markup=False,
    )
