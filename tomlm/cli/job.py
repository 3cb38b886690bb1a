"""What the commands that run over a file have in common: their paths, progress and summary."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.progress import MofNCompleteColumn, Progress

from tomlm.cli.console import stderr

if TYPE_CHECKING:
    from tomlm.serve.jobs.runner import Job, Tally, Work

InputOption = Annotated[Path, typer.Option("--input", "-i", help="A JSONL file.", show_default=False)]
OutputOption = Annotated[
    Path, typer.Option("--output", "-o", help="The JSONL file to write, or to resume.", show_default=False)
]

_SECONDS_BETWEEN_LOG_LINES = 30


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
